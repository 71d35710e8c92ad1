//! Feeds the protocol and carries out its actions. It decides nothing itself.
//!
//! All inputs that are ready go in before any action comes out, which is what lets many appends
//! share a sync and a message.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Leadership;
use super::coordination::{Coordination, Joined};
use super::peers::Peers;
use super::shared::{Asker, Event, Shared};
use crate::api::{Response, unexpected};
use crate::net::handshake::GroupId;
use crate::protocol::{Action, Job, Protocol, Refusal, Reply, Request, RequestId, Store};
use crate::runtime::closed;

/// Inputs taken in one turn, so that a flood does not hold back the answers.
const TURN_EVENTS: usize = 256;

pub(super) struct Driver {
    shared: Arc<Shared>,
    protocol: Protocol,
    store: Store,
    started: Instant,
    askers: HashMap<RequestId, Asker>,
    last_request: u64,
    peers: Peers,
    coordination: Coordination,
    /// Syncs and other writes have a thread of their own: they are on every commit's path.
    writes: std::sync::mpsc::Sender<Job>,
}

/// Blocks. The protocol waits for the end of every job, so one that panics must stop the node.
fn run(store: &Store, job: Job) -> Event {
    let name = job.name();
    match catch_unwind(AssertUnwindSafe(|| store.run(job))) {
        Ok(done) => Event::Done(done),
        Err(_) => {
            let message = format!("internal error: the disk job \"{name}\" panicked");
            Event::Failed(Error::new(ErrorKind::Io, message))
        }
    }
}

impl Driver {
    /// `syncing` is dropped when the thread for syncs has ended.
    pub fn new(
        shared: Arc<Shared>,
        store: Store,
        coordination: Coordination,
        syncing: oneshot::Sender<()>,
    ) -> Result<Self> {
        // These are the cluster's to decide, and this node's settings are only its say in that.
        let mut config = shared.config.protocol.clone();
        (config.retention, config.compaction) = (None, None);
        let protocol = Protocol::new(config, &store, OsDisk.random(), Default::default())?;
        let (writes, queue) = std::sync::mpsc::channel::<Job>();
        let (on_store, on_shared) = (store.clone(), shared.clone());
        log_segment::spawn_thread("tidelog-sync", move || {
            for job in queue {
                let (began, is_sync) = (std::time::Instant::now(), job.is_sync());
                let ended = run(&on_store, job);
                if is_sync {
                    on_shared.measures.sync_seconds.observe(began.elapsed().as_secs_f64());
                }
                on_shared.tell(ended);
            }
            drop((on_store, on_shared, syncing));
        })?;
        Ok(Self {
            peers: Peers::new(shared.clone()),
            shared,
            protocol,
            store,
            started: Instant::now(),
            askers: HashMap::new(),
            last_request: 0,
            coordination,
            writes,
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
                    false => self.answer(asker, Err(Refusal::NotLeader { leader: None })),
                }
            }
            Event::Done(done) => self.protocol.handle_done(now, done),
            Event::Record(record) => self.protocol.handle_record(now, record),
            // A greeting to an address that the peer has left says nothing about the peer.
            Event::Unreachable(peer, Some(at)) if self.protocol.address_of(peer) != Some(&at) => {}
            Event::Unreachable(peer, _) => self.protocol.handle_unreachable(now, peer),
            Event::Transfer(peer) => self.protocol.handle_transfer(now, peer),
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

    fn answer(&self, asker: Asker, result: Result<Reply, Refusal>) {
        match asker {
            Asker::Append(responder, since) => responder.send(match result {
                Ok(Reply::Appended { offsets, .. }) => {
                    self.shared.measures.commit_seconds.observe(since.elapsed().as_secs_f64());
                    Ok(Response::Appended(offsets))
                }
                Ok(_) => Err(unexpected().into()),
                Err(refusal) => Err(refusal.into()),
            }),
            Asker::Task(asker) => drop(asker.send(result)),
        }
    }

    fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Send { to, address, message } => self.peers.send(to, address, message),
            Action::Run(job) if job.is_write() => self.writes.send(job).map_err(|_| closed())?,
            Action::Run(job) => {
                let (store, shared) = (self.store.clone(), self.shared.clone());
                tokio::task::spawn_blocking(move || shared.tell(run(&store, job)));
            }
            Action::Reply { id, result } => {
                if let Some(asker) = self.askers.remove(&id) {
                    self.answer(asker, result);
                }
            }
            Action::ReadRecord => {
                self.coordination.read(self.protocol.record().map_or(0, |known| known.version));
            }
            Action::SwapRecord { expected, record } => self.coordination.swap(expected, record),
            Action::Joined { cluster, log, founders } => {
                let group = GroupId { cluster: cluster.0, log };
                let held = self.store.log().ok_or_else(closed)?;
                tracing::info!(
                    "holds offsets {} to {} of log {log}, and fetches any later ones from the group",
                    held.first_offset(),
                    held.next_offset()
                );
                let _ = self.shared.log.set(held);
                self.shared.view.send_modify(|view| view.group = Some(group));
                let founders =
                    founders.map(|all| all.into_iter().map(|(id, at)| (id.0, at)).collect());
                self.coordination.join(Joined {
                    group,
                    identity: self.store.identity().0,
                    founders,
                });
                self.publish_view();
            }
            Action::RecordChanged | Action::LeaderChanged { .. } => self.publish_view(),
            Action::Suspect(leader) => self.coordination.suspect(leader),
            Action::Installed { .. } => {
                self.shared.resets.store(self.protocol.status().counters.resets, Ordering::SeqCst);
                self.shared.installs.send_modify(|count| *count += 1);
            }
            Action::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn publish_mark(&self) {
        let is_accepted = !self.shared.is_on_trial.load(Ordering::SeqCst);
        if let Some(log) = self.shared.log.get().filter(|_| is_accepted) {
            let now = log.high_watermark();
            self.shared.mark.send_if_modified(|mark| std::mem::replace(mark, now) != now);
        }
    }

    fn publish_view(&self) {
        let mut record = self.protocol.record().map(|stored| stored.record.clone());
        for (&id, member) in record.iter_mut().flat_map(|record| &mut record.members) {
            member.address = self.protocol.address_of(id).unwrap_or(&member.address).to_owned();
        }
        let (leader, is_leader) = (self.protocol.leader(), self.protocol.is_leader());
        let now = Leadership { leader, epoch: self.protocol.status().epoch, is_leader };
        self.shared.view.send_modify(|view| {
            (view.epoch, view.leads, view.has_leader) = (now.epoch, is_leader, leader.is_some());
            if let Some(record) = &record {
                view.addresses = record.members.values().map(|m| m.address.clone()).collect();
            }
        });
        self.shared.leadership.send_if_modified(|known| std::mem::replace(known, now) != now);
        let own = record.as_ref().and_then(|it| it.members.get(&self.shared.config.protocol.id));
        let is_on_trial = own.is_some_and(|own| own.identity != Some(self.store.identity()));
        self.shared.is_on_trial.store(is_on_trial, Ordering::SeqCst);
        self.shared.record.send_replace(record);
    }
}
