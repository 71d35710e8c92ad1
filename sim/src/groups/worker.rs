//! One process with a consumer: its heartbeats, and a program that handles and commits entries.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use log_core::{Epoch, Offset, Position};
use log_replica::groups::{Change, Join, Membership, Reply, Request, Subscribed, Timeouts};
use log_replica::topics::TopicId;

use super::ledger::Ledger;
use crate::Tally;

pub(super) const TIMEOUTS: Timeouts =
    Timeouts { session: Duration::from_millis(1000), handler: Duration::from_millis(1500) };

/// How long it waits for an answer before it asks again.
const PATIENCE: Duration = Duration::from_millis(400);

pub(super) struct Worker {
    number: u64,
    pub membership: Membership,
    pub topics: Vec<TopicId>,
    /// Until then the whole process stands still, or only its program.
    pub frozen_until: Duration,
    pub busy_until: Duration,
    pub connection: u64,
    /// The requests that wait for an answer, and when each was sent.
    open: BTreeMap<u64, (Request, Duration)>,
    serial: u64,
    /// What it has to send.
    pub outbox: Vec<(u64, Request)>,
}

fn is_heartbeat(request: &Request) -> bool {
    matches!(request, Request::Join(_) | Request::Heartbeat(_))
}

impl Worker {
    pub fn new(number: u64, topics: Vec<TopicId>) -> Self {
        Self {
            number,
            membership: Membership::new(format!("{number}").into(), TIMEOUTS),
            topics,
            frozen_until: Duration::ZERO,
            busy_until: Duration::ZERO,
            connection: number << 32,
            open: BTreeMap::new(),
            serial: 0,
            outbox: Vec::new(),
        }
    }

    fn send(&mut self, now: Duration, request: Request) {
        self.serial += 1;
        self.open.insert(self.serial, (request.clone(), now));
        self.outbox.push((self.serial, request));
    }

    /// `None` is a refusal.
    pub fn on_reply(&mut self, serial: u64, reply: Option<Reply>, tally: &mut Tally) {
        match (self.open.remove(&serial), reply) {
            (Some((Request::Commit(id, commits), _)), reply) => {
                tally.count(if reply.is_some() { "commits" } else { "commits refused" });
                commits.iter().for_each(|it| self.membership.end_commit(&id, it, reply.is_some()));
            }
            (Some(_), Some(Reply::NotAMember)) => {
                self.membership.reset(format!("{}.{}", self.number, self.serial).into());
            }
            (Some((_, sent_at)), Some(reply)) => self.membership.on_reply(sent_at, reply),
            _ => {}
        }
    }

    /// Its connection has broken, and it knows.
    pub fn reconnect(&mut self) {
        self.membership.on_disconnected();
        self.open.retain(|_, (request, _)| !is_heartbeat(request));
        self.connection += 1;
    }

    pub fn step(&mut self, now: Duration, rng: &mut Rng, ledger: &mut Ledger, tally: &mut Tally) {
        let has_news = self.membership.has_new_releases();
        for (serial, (request, sent_at)) in std::mem::take(&mut self.open) {
            if now <= sent_at + PATIENCE && !(has_news && is_heartbeat(&request)) {
                self.open.insert(serial, (request, sent_at));
            } else if !is_heartbeat(&request) {
                self.send(now, request);
            }
        }
        if !self.open.values().any(|(request, _)| is_heartbeat(request)) {
            let request = match self.membership.is_member() {
                true => Request::Heartbeat(self.membership.heartbeat(now)),
                false => self.join(),
            };
            self.send(now, request);
        }
        if now >= self.busy_until {
            self.run_program(now, rng, ledger, tally);
        }
    }

    fn join(&self) -> Request {
        let topic = |&id: &TopicId| Subscribed {
            id,
            name: id.to_string(),
            partitions: 1,
            offsets: Vec::new(),
        };
        let (member, topics) =
            (self.membership.id().clone(), self.topics.iter().map(topic).collect());
        Request::Join(Join { member, topics, timeouts: TIMEOUTS, expire_after: None })
    }

    fn run_program(
        &mut self,
        now: Duration,
        rng: &mut Rng,
        ledger: &mut Ledger,
        tally: &mut Tally,
    ) {
        // After a freeze it may commit before it hears anything.
        if rng.u8(..4) == 0 {
            self.commit(now);
        }
        self.membership.on_poll();
        if let Some(notice) = self.membership.next_notice() {
            match notice.change {
                Change::Assigned(_) => tally.count("partitions assigned"),
                Change::Lost => tally.count("partitions lost"),
                Change::Revoked => {
                    tally.count("partitions revoked");
                    rng.bool().then(|| self.commit(now));
                }
            }
            return;
        }
        let unread = |&(key, _, next): &(_, u64, Option<Position>)| {
            ledger.0.get(&key).is_some_and(|it| next.unwrap_or_default().offset.0 < it.end)
        };
        let unread: Vec<_> = self.membership.active().filter(unread).collect();
        if let Some((key, epoch, next)) =
            rng.choice(unread).filter(|_| self.membership.has_lease(now))
        {
            let offset = next.unwrap_or_default().offset.0;
            ledger.on_given(self.membership.id(), key, epoch, offset);
            self.membership.on_given(key, Position::new(Epoch(1), Offset(offset + 1)));
        }
    }

    fn commit(&mut self, now: Duration) {
        let uncommitted = self.membership.uncommitted();
        let begin =
            |(key, offset)| self.membership.begin_commit(key, offset, String::new()).unwrap();
        let commits: Vec<_> = uncommitted.into_iter().filter_map(begin).collect();
        if !commits.is_empty() {
            self.send(now, Request::Commit(self.membership.id().clone(), commits));
        }
    }
}
