//! The words that the scripts are written in.

use std::ops::Range;
use std::time::Duration;

pub use log_replica::protocol::CommitRule::{InSync, Majority};
use log_replica::protocol::{Ack, CommitRule, NodeId, Refusal, Reply, Request, RequestId};
pub use log_segment::ErrorKind;
pub use tidelog_sim::{Answer, Item, Setup, World};

pub const RULES: [CommitRule; 2] = [Majority, InSync];

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A settled cluster of three, its leader and its followers.
pub fn three(setup: Setup) -> (World, u64, [u64; 2]) {
    let world = World::formed(setup);
    let leader = world.leader().unwrap();
    (world, leader, others(leader))
}

pub fn cluster(rule: CommitRule) -> (World, u64, [u64; 2]) {
    three(Setup::new(3, rule))
}

pub fn others(node: u64) -> [u64; 2] {
    [node % 3 + 1, (node + 1) % 3 + 1]
}

#[track_caller]
pub fn offsets(answer: Answer) -> Range<u64> {
    match answer {
        Ok(Reply::Appended { offsets, .. }) => offsets.start.0..offsets.end.0,
        other => panic!("not appended: {other:?}"),
    }
}

/// The kind of a refusal; `None` for one that only names another leader.
#[track_caller]
pub fn refusal(answer: Answer) -> Option<ErrorKind> {
    match answer.expect_err("the request was not refused") {
        Refusal::Error(error) => Some(error.kind()),
        _ => None,
    }
}

pub trait Script {
    fn submit(&mut self, node: u64, items: &[Item]) -> RequestId;
    fn wait(&mut self, id: RequestId) -> Answer;
    /// Asks the leader, and waits for the answer.
    fn ask(&mut self, request: Request) -> Answer;
    fn commit(&mut self, items: &[Item]) -> Range<u64>;
    /// Commits so many entries of 100 bytes, one by one.
    fn fill(&mut self, entries: u64);
    fn await_leader(&mut self) -> u64;
    /// Runs until a node has taken a later epoch and written its marker, and no further.
    fn await_marker(&mut self) -> u64;
    fn add(&mut self, node: u64) -> RequestId;
    fn why_behind(&self, node: u64) -> String;
    fn in_sync(&self, node: u64) -> bool;
    /// Settles, and checks that the three first nodes have the same entries. Returns those.
    fn agreed_log(&mut self) -> Vec<Item>;
}

impl Script for World {
    fn submit(&mut self, node: u64, items: &[Item]) -> RequestId {
        let batch = self.batch(items, None, None);
        self.append(node, batch, Ack::Committed, false)
    }

    #[track_caller]
    fn wait(&mut self, id: RequestId) -> Answer {
        self.run_until("the request is answered", |world| world.answer(id).is_some());
        self.answer(id).unwrap().clone()
    }

    #[track_caller]
    fn ask(&mut self, request: Request) -> Answer {
        let leader = self.await_leader();
        let id = self.request(leader, request);
        self.wait(id)
    }

    #[track_caller]
    fn commit(&mut self, items: &[Item]) -> Range<u64> {
        let leader = self.await_leader();
        let id = self.submit(leader, items);
        offsets(self.wait(id))
    }

    #[track_caller]
    fn fill(&mut self, entries: u64) {
        for _ in 0..entries {
            self.commit(&[Item::Plain(100)]);
        }
    }

    #[track_caller]
    fn await_leader(&mut self) -> u64 {
        self.run_until("there is a leader", |world| world.leader().is_some());
        self.leader().unwrap()
    }

    #[track_caller]
    fn await_marker(&mut self) -> u64 {
        let before = self.record().epoch;
        let owner = |world: &World| world.record().owner().unwrap().0;
        self.run_until("a marker is written", |world| {
            world.record().epoch > before && world.end(owner(world)).epoch == world.record().epoch
        });
        owner(self)
    }

    fn add(&mut self, node: u64) -> RequestId {
        let leader = self.await_leader();
        let address = format!("node:{node}");
        self.request(leader, Request::AddMember { id: NodeId(node), address })
    }

    fn why_behind(&self, node: u64) -> String {
        let replicas = self.leader().map(|leader| self.status(leader).replicas).unwrap_or_default();
        let replica = replicas.into_iter().find(|replica| replica.id == NodeId(node));
        replica.and_then(|replica| replica.behind).unwrap_or_default()
    }

    fn in_sync(&self, node: u64) -> bool {
        self.record().in_sync.contains(&NodeId(node))
    }

    #[track_caller]
    fn agreed_log(&mut self) -> Vec<Item> {
        (1..=3).for_each(|node| self.start(node));
        self.settle();
        let log = self.read(1);
        assert_eq!(self.read(2), log);
        assert_eq!(self.read(3), log);
        log.into_iter().map(|(_, item)| item).collect()
    }
}
