//! The coordinators, their topic and the network, and one random history among them.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use log_replica::groups::{GroupCoordinator, Now, Record, Reply, Request, Round, Snapshot};
use log_replica::protocol::{Bug, RequestId};
use log_replica::topics::TopicId;

use super::ledger::Ledger;
use super::worker::Worker;
use crate::{Run, Tally};

const GROUP: &str = "group";
const TOPICS: [TopicId; 2] = [TopicId(1), TopicId(2)];
const STEP: Duration = Duration::from_millis(10);

/// A worker's number, and its number for a request.
type Origin = (u64, u64);

enum Message {
    /// With its connection.
    Request(Origin, u64, Request),
    Reply(Origin, Option<Reply>),
    Disconnected(u64),
}

struct Leader {
    coordinator: GroupCoordinator,
    askers: BTreeMap<RequestId, (Origin, Request)>,
    /// The round that is being committed, and when that will be done.
    round: Option<(Round, Duration)>,
}

pub(super) struct World {
    run: Run,
    rng: Rng,
    now: Duration,
    serial: u64,
    /// Of a thousand messages, how many are lost, late or repeated.
    unruliness: u32,
    messages: BTreeMap<(Duration, u64), Message>,
    log: Vec<Record>,
    leader: Option<Leader>,
    elect_at: Duration,
    workers: BTreeMap<u64, Worker>,
    ledger: Ledger,
    tally: Tally,
}

impl World {
    pub fn new(run: Run) -> Self {
        let mut rng = Rng::with_seed(run.seed);
        let mut ledger = Ledger::default();
        for id in TOPICS {
            (0..rng.u32(1..5)).for_each(|index| _ = ledger.0.entry(id.log(index)).or_default());
        }
        Self {
            run,
            unruliness: [0, 10, 100][rng.usize(..3)],
            rng,
            now: Duration::ZERO,
            serial: 0,
            messages: BTreeMap::new(),
            log: Vec::new(),
            leader: None,
            elect_at: Duration::ZERO,
            workers: BTreeMap::new(),
            ledger,
            tally: Tally::default(),
        }
    }

    fn say(&self, what: impl FnOnce() -> String) {
        if self.run.trace {
            println!("{:>8.3} {}", self.now.as_secs_f64(), what());
        }
    }

    fn up_to(&mut self, millis: u64) -> Duration {
        self.now + Duration::from_millis(self.rng.u64(..=millis))
    }

    fn post(&mut self, message: impl Fn() -> Message) {
        let is_unruly = self.rng.u32(..1000) < self.unruliness;
        for _ in 0..if is_unruly { self.rng.u8(..3) } else { 1 } {
            let at = self.up_to(if is_unruly { 3000 } else { 15 });
            self.serial += 1;
            self.messages.insert((at, self.serial), message());
        }
    }

    fn partitions(ledger: &Ledger) -> impl Fn(TopicId) -> u32 {
        |id| ledger.0.range(id.logs()).count() as u32
    }

    /// Replays the topic, which may have been compacted meanwhile.
    fn elect(&mut self) {
        let compacted = self.rng.usize(..=self.log.len());
        let last: BTreeMap<_, _> =
            self.log[..compacted].iter().enumerate().map(|(at, it)| (it.key.clone(), at)).collect();
        let mut places = 0..;
        self.log
            .retain(|it| places.next().is_some_and(|at| at >= compacted || last[&it.key] == at));
        let mut snapshot = Snapshot::default();
        self.log.iter().for_each(|it| snapshot.apply(&it.key, it.value.as_deref()).unwrap());
        let coordinator =
            GroupCoordinator::new(self.now, snapshot, Self::partitions(&self.ledger), self.run.bug);
        self.leader = Some(Leader { coordinator, askers: BTreeMap::new(), round: None });
        self.tally.count("coordinators");
    }

    /// Any prefix of the round under way may have been committed.
    fn depose(&mut self) {
        if let Some((Round { mut records, .. }, _)) = self.leader.take().and_then(|it| it.round) {
            records.truncate(self.rng.usize(..=records.len()));
            self.log.extend(records);
            self.tally.count("rounds cut short");
        }
        self.elect_at = self.up_to(1500);
    }

    fn deliver(&mut self, message: Message, now: Now) {
        match (message, &mut self.leader) {
            (Message::Reply((number, serial), reply), _) => match self.workers.get_mut(&number) {
                Some(worker) if worker.frozen_until > self.now => {
                    self.serial += 1;
                    let message = Message::Reply((number, serial), reply);
                    self.messages.insert((worker.frozen_until, self.serial), message);
                }
                Some(worker) => worker.on_reply(serial, reply, &mut self.tally),
                None => {}
            },
            (Message::Request(origin, connection, mut request), Some(leader)) => {
                if let Request::Join(join) = &mut request {
                    join.topics
                        .iter_mut()
                        .for_each(|it| it.partitions = Self::partitions(&self.ledger)(it.id));
                }
                self.serial += 1;
                let id = RequestId(self.serial);
                leader.askers.insert(id, (origin, request.clone()));
                leader.coordinator.handle_request(
                    now,
                    (id, connection),
                    GROUP,
                    request,
                    |_| Ok(()),
                );
            }
            (Message::Disconnected(connection), Some(leader)) => {
                leader.coordinator.handle_disconnected(self.now, GROUP, connection);
            }
            (_, None) => {}
        }
    }

    fn lead(&mut self, now: Now) {
        let done_at = self.up_to(if self.unruliness > 10 { 200 } else { 20 });
        let Some(leader) = &mut self.leader else { return };
        leader.coordinator.handle_timeout(now);
        let mut replies = Vec::new();
        if let Some((round, _)) = leader.round.take_if(|(_, done_at)| *done_at <= now.elapsed) {
            self.log.extend(round.records);
            replies = round.replies;
        }
        if leader.round.is_none() {
            leader.round = leader.coordinator.poll_round(self.now).map(|round| (round, done_at));
        }
        if self.run.bug == Some(Bug::AnswerBeforeCommit) {
            leader.round.iter_mut().for_each(|(round, _)| replies.append(&mut round.replies));
        }
        let answered =
            replies.into_iter().map(|(id, reply)| (leader.askers.remove(&id).unwrap(), reply));
        for ((origin, request), reply) in answered.collect::<Vec<_>>() {
            self.say(|| format!("{request:?} gives {reply:?}"));
            let reply = reply.ok().inspect(|reply| self.ledger.on_reply(&request, reply));
            self.post(|| Message::Reply(origin, reply.clone()));
        }
    }

    fn step(&mut self) {
        self.now += STEP;
        let now = Now { elapsed: self.now, unix_millis: self.now.as_millis() as i64 };
        if self.leader.is_none() && self.now >= self.elect_at {
            self.elect();
        }
        while let Some(next) = self.messages.first_entry().filter(|it| it.key().0 <= self.now) {
            let message = next.remove();
            self.deliver(message, now);
        }
        self.lead(now);
        let mut sent = Vec::new();
        for (&number, worker) in
            self.workers.iter_mut().filter(|(_, it)| it.frozen_until <= self.now)
        {
            worker.step(self.now, &mut self.rng, &mut self.ledger, &mut self.tally);
            sent.extend(worker.outbox.drain(..).map(|it| (number, worker.connection, it)));
        }
        for (number, connection, (serial, request)) in sent {
            self.post(|| Message::Request((number, serial), connection, request.clone()));
        }
    }

    fn add_worker(&mut self, topics: &[TopicId]) {
        self.serial += 1;
        self.workers.insert(self.serial, Worker::new(self.serial, topics.to_vec()));
    }

    fn disturb(&mut self) {
        let (choice, until) = (self.rng.u8(..12), self.up_to(3500));
        let number = self.rng.choice(self.workers.keys().copied()).unwrap_or(0);
        self.say(|| format!("fault {choice} for worker {number}, until {until:?}"));
        let has_room = self.workers.len() < 5;
        match (choice, self.workers.get_mut(&number)) {
            (0, _) => self.depose(),
            (1, _) if self.ledger.0.len() < 12 => {
                let id = TOPICS[self.rng.usize(..2)];
                let added = id.log(Self::partitions(&self.ledger)(id));
                self.ledger.0.entry(added).or_default();
                let count = Self::partitions(&self.ledger);
                self.leader
                    .iter_mut()
                    .for_each(|it| it.coordinator.handle_partitions(self.now, &count));
            }
            (2 | 3, Some(worker)) => worker.frozen_until = until,
            (4, Some(worker)) => worker.busy_until = until,
            (5, Some(worker)) => {
                let ended = worker.connection;
                worker.reconnect();
                self.post(|| Message::Disconnected(ended));
            }
            (6..=8, Some(worker)) => {
                let (connection, id) = (worker.connection, worker.membership.id().clone());
                self.workers.remove(&number);
                match choice {
                    6 => self.post(|| {
                        Message::Request((number, 0), connection, Request::Leave(id.clone()))
                    }),
                    7 => self.post(|| Message::Disconnected(connection)),
                    _ => {}
                }
            }
            _ if has_room => {
                let topics =
                    [&TOPICS[..], &TOPICS, &TOPICS[..1], &TOPICS[1..]][self.rng.usize(..4)];
                self.add_worker(topics);
            }
            _ => {}
        }
    }

    /// Whether all is committed, each partition is read, and no member could relieve another.
    fn is_settled(&self) -> bool {
        let reads = |worker: &Worker| Vec::from_iter(worker.membership.active().map(|it| it.0));
        let could_relieve = |a: &Worker, b: &Worker| {
            reads(a).len() + 1 < reads(b).len()
                && reads(b).iter().any(|it| a.topics.contains(&it.topic))
        };
        let workers = || self.workers.values();
        self.ledger.0.values().all(|it| it.committed == it.end)
            && workers().map(|it| reads(it).len()).sum::<usize>() == self.ledger.0.len()
            && !workers().any(|a| workers().any(|b| could_relieve(a, b)))
    }

    pub fn play(mut self) -> Tally {
        for _ in 0..self.rng.u32(10..50) {
            self.disturb();
            let longest = 1 << self.rng.u32(1..8);
            for _ in 0..self.rng.u32(..longest) {
                let partition = self.rng.choice(self.ledger.0.values_mut());
                partition.into_iter().for_each(|it| it.end += self.rng.u64(..2));
                self.step();
            }
        }
        self.unruliness = 0;
        self.add_worker(&TOPICS);
        let deadline = self.now + Duration::from_secs(60);
        while !self.is_settled() {
            assert!(self.now < deadline, "Live: the group does not come to rest");
            self.step();
        }
        self.tally
    }
}
