//! Feeds the protocol and carries out its actions. It decides nothing itself.
//!
//! All inputs that are ready go in before any action comes out, which is what lets many appends
//! share a sync and a message.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::record::RecordCalls;
use super::{Event, Joined, Partition, Services};
use crate::node::Leadership;
use crate::node::hosted::Asker;
use crate::protocol::{Action, Protocol, Refusal, Request, RequestId};
use crate::runtime::closed;

/// Inputs taken in one turn, so that a flood does not hold back the answers.
const TURN_EVENTS: usize = 256;

pub(super) struct Driver {
    partition: Arc<Partition>,
    host: Arc<dyn Services>,
    protocol: Protocol,
    started: Instant,
    askers: HashMap<RequestId, Asker>,
    last_request: u64,
    record_calls: RecordCalls,
}

impl Driver {
    pub fn new(partition: Arc<Partition>, host: Arc<dyn Services>) -> Result<Self> {
        // These are the cluster's to decide, and this node's settings are only its say in that.
        let mut config = partition.config.protocol.clone();
        (config.retention, config.compaction) = (None, None);
        Ok(Self {
            protocol: Protocol::new(config, &partition.store, OsDisk.random(), Default::default())?,
            started: Instant::now(),
            askers: HashMap::new(),
            last_request: 0,
            record_calls: RecordCalls::new(partition.clone()),
            partition,
            host,
        })
    }

    /// Returns only if the protocol fails.
    pub async fn run(mut self, mut events: mpsc::UnboundedReceiver<Event>) -> Error {
        let mut alarm = pin!(sleep_until(self.started));
        let mut inputs = Vec::with_capacity(TURN_EVENTS);
        loop {
            while let Some(action) = self.protocol.poll_action() {
                if let Err(error) = self.act(action) {
                    return error;
                }
            }
            self.publish_mark();
            // An early alarm is harmless, and cheaper than moving it for every message.
            let due = self.started + self.protocol.poll_timeout();
            if due < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                _ = events.recv_many(&mut inputs, TURN_EVENTS) => {}
                () = &mut alarm => {}
            }
            let now = self.started.elapsed();
            if let Err(error) = inputs.drain(..).try_for_each(|event| self.feed(now, event)) {
                return error;
            }
            if now >= self.protocol.poll_timeout() {
                self.protocol.handle_timeout(now);
            }
        }
    }

    fn feed(&mut self, now: std::time::Duration, event: Event) -> Result<()> {
        match event {
            Event::Message(message, _share) => self.protocol.handle_message(now, message),
            Event::Request(request, asker) => self.ask(now, request, asker),
            Event::RequestIn(epoch, request, asker) => {
                match self.protocol.record().is_some_and(|it| it.record.epoch == epoch) {
                    true => self.ask(now, request, asker),
                    false => asker(Err(Refusal::NotLeader { leader: None })),
                }
            }
            Event::Done(done) => self.protocol.handle_done(now, done),
            Event::Record(record) => self.protocol.handle_record(now, record),
            // A greeting to an address that the peer has left says nothing about the peer.
            Event::Unreachable(peer, Some(at)) if self.protocol.address_of(peer) != Some(&at) => {}
            Event::Unreachable(peer, _) => self.protocol.handle_unreachable(now, peer),
            Event::Activity(peer) => self.protocol.handle_activity(now, peer),
            Event::Compaction(rule) => self.protocol.handle_compaction(now, rule),
            Event::LeastCursor(least) => self.protocol.handle_cursors(now, least),
            Event::Status(asker) => drop(asker.send(self.protocol.status())),
            Event::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn ask(&mut self, now: std::time::Duration, request: Request, asker: Asker) {
        self.last_request += 1;
        let id = RequestId(self.last_request);
        self.askers.insert(id, asker);
        self.protocol.handle_request(now, id, request);
    }

    fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Send { to, address, message } => self.host.send(to, address, message),
            Action::Run(job) => self.host.run(self.partition.clone(), job)?,
            Action::Reply { id, result } => {
                if let Some(asker) = self.askers.remove(&id) {
                    asker(result);
                }
            }
            Action::ReadRecord => {
                self.record_calls.read(self.protocol.record().map_or(0, |known| known.version));
            }
            Action::SwapRecord { expected, record } => self.record_calls.swap(expected, record),
            Action::Joined { log, founders, .. } => {
                let held = self.partition.store.log().ok_or_else(closed)?;
                tracing::info!(
                    "holds offsets {} to {} of log {log}, and fetches any later ones",
                    held.first_offset(),
                    held.next_offset()
                );
                let _ = self.partition.log.set(held);
                self.publish_view();
                let founders =
                    founders.map(|all| all.into_iter().map(|(id, at)| (id.0, at)).collect());
                self.partition.joined.send_replace(Some(Joined { founders }));
            }
            Action::RecordChanged | Action::LeaderChanged { .. } => self.publish_view(),
            Action::Suspect(leader) => self.record_calls.suspect(leader),
            Action::Installed { .. } => {
                self.partition
                    .resets
                    .store(self.protocol.status().counters.resets, Ordering::SeqCst);
                self.partition.installs.fetch_add(1, Ordering::SeqCst);
            }
            Action::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn publish_mark(&self) {
        let is_accepted = !self.partition.awaits_admission.load(Ordering::SeqCst);
        if let Some(log) = self.partition.log.get().filter(|_| is_accepted) {
            let now = log.high_watermark();
            self.partition.mark.send_if_modified(|mark| std::mem::replace(mark, now) != now);
        }
    }

    fn publish_view(&self) {
        let mut record = self.protocol.record().map(|stored| stored.record.clone());
        for (&id, member) in record.iter_mut().flat_map(|record| &mut record.members) {
            member.address = self.protocol.address_of(id).unwrap_or(&member.address).to_owned();
        }
        let (leader, is_leader) = (self.protocol.leader(), self.protocol.is_leader());
        let now = Leadership { leader, epoch: self.protocol.status().epoch, is_leader };
        self.partition.leadership.send_if_modified(|known| std::mem::replace(known, now) != now);
        let own = record.as_ref().and_then(|it| it.members.get(&self.partition.config.protocol.id));
        // A node that has been removed stays as it was: it serves its log only if it was admitted.
        if let Some(own) = own {
            let awaits_admission = own.identity != Some(self.partition.identity());
            self.partition.awaits_admission.store(awaits_admission, Ordering::SeqCst);
        }
        let version = self.protocol.record().map_or(0, |stored| stored.version);
        self.partition.version.store(version, Ordering::SeqCst);
        self.partition.record.send_replace(record);
    }
}
