//! Running a world, and looking at it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use log_core::Position;
use log_replica::protocol::{ClusterRecord, NodeId, Request, Standing, Status};
use log_segment::{Error, Replica};

use crate::app::App;
use crate::check::{bounded, ordered, stable};
use crate::ledger::Item;
use crate::machine::Process;
use crate::setup::{DIR, Setup};
use crate::tally::Tally;
use crate::world::World;

/// How long a world may take over anything that it is bound to do.
const PATIENCE: Duration = Duration::from_secs(90);

impl World {
    /// A world whose cluster has formed and settled.
    pub fn formed(setup: Setup) -> Self {
        let mut world = Self::new(setup);
        (1..=world.setup.nodes).for_each(|node| world.start(node));
        world.settle();
        world
    }

    /// The simulated time.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Lets time pass.
    pub fn run_for(&mut self, time: Duration) {
        let limit = self.now + time;
        while self.step(limit) {}
    }

    /// Runs to the very step after which `is_met` holds, and panics if that takes too long.
    #[track_caller]
    pub fn run_until(&mut self, what: &str, mut is_met: impl FnMut(&Self) -> bool) {
        let limit = self.now + PATIENCE;
        while !is_met(self) {
            assert!(self.step(limit), "Progress: waited in vain until {what}\n{}", self.describe());
        }
    }

    fn describe(&self) -> String {
        let line = |(node, machine): (u64, &crate::machine::Machine)| match &machine.process {
            Some(process) => format!("{:?} {:?}\n", process.protocol.status(), process.app),
            None => format!("node {node} is down: {:?}\n", machine.failure),
        };
        self.machines.iter().map(line).chain([format!("{:?}", self.stored)]).collect()
    }

    #[track_caller]
    fn process(&self, node: u64) -> &Process {
        self.machines[node].process.as_ref().expect("the node is not running")
    }

    /// Whether a node's process exists.
    pub fn is_running(&self, node: u64) -> bool {
        self.machines[node].process.is_some()
    }

    /// Why a node last stopped by itself, or would not start.
    pub fn failure(&self, node: u64) -> Option<&Error> {
        self.machines[node].failure.as_ref()
    }

    /// The report of a running node.
    #[track_caller]
    pub fn status(&self, node: u64) -> Status {
        self.process(node).protocol.status()
    }

    /// The log of a running node that has joined.
    #[track_caller]
    pub fn replica(&self, node: u64) -> &Replica {
        self.process(node).store.replica().expect("the node has no log yet")
    }

    /// Where a running node's log ends, or the origin if it has none.
    pub fn end(&self, node: u64) -> Position {
        self.process(node).store.replica().map(Replica::position).unwrap_or_default()
    }

    /// A running node's high-water mark.
    pub fn mark(&self, node: u64) -> u64 {
        self.process(node).mark
    }

    /// The coordinator's record.
    #[track_caller]
    pub fn record(&self) -> &ClusterRecord {
        &self.stored.as_ref().expect("no cluster has formed").record
    }

    /// Whether the coordinator has a record.
    pub fn has_formed(&self) -> bool {
        self.stored.is_some()
    }

    /// The node that leads the newest epoch, with its marker committed.
    pub fn leader(&self) -> Option<u64> {
        let record = &self.stored.as_ref()?.record;
        let node = record.owner()?.0;
        let protocol = &self.machines[node].process.as_ref()?.protocol;
        (protocol.is_leader() && protocol.record()?.record.epoch == record.epoch).then_some(node)
    }

    /// The entries that a reader of this node gets, each with its offset.
    pub fn read(&self, node: u64) -> Vec<(u64, Item)> {
        let entries = self.replica(node).log().read(self.replica(node).log().first_offset()..);
        let item = |entry: Result<log_segment::Entry, Error>| {
            let entry = entry.expect("the log can be read");
            let (id, index) = crate::check::honest::entry_is_as_written(&self.ledger, node, &entry);
            (entry.offset().0, self.ledger.batches[id.0].items[index])
        };
        entries.expect("the log can be read").map(item).collect()
    }

    /// The file that holds an entry on a running node, and how many of its bytes are in use.
    pub fn segment_of(&self, node: u64, offset: u64) -> Option<(PathBuf, u64)> {
        let segments = self.replica(node).log().stats().ok()?.segments;
        let mut segments = segments.iter();
        let found = segments.find(|s| (s.first_offset.0..s.next_offset.0).contains(&offset))?;
        Some((Path::new(DIR).join(&found.file), found.bytes))
    }

    /// What has happened so far.
    pub fn tally(&self) -> Tally {
        let mut tally = self.tally.clone();
        tally.add("steps", self.steps);
        for process in self.machines.0.iter().filter_map(|machine| machine.process.as_ref()) {
            process.protocol.status().counters.iter().for_each(|(name, n)| tally.add(name, n));
        }
        tally
    }

    /// The members whose nodes run.
    fn running_members(&self) -> impl Iterator<Item = u64> {
        let members = self.stored.iter().flat_map(|stored| stored.record.members.keys());
        members.map(|id| id.0).filter(|&node| self.is_running(node))
    }

    fn is_settled(&self) -> bool {
        let (Some(leader), Some(stored)) = (self.leader(), &self.stored) else { return false };
        let (end, record) = (self.end(leader), &stored.record);
        let is_level = |node| {
            let process = self.process(node);
            let id = NodeId(node);
            process.mark == end.offset.0
                && self.end(node) == end
                && process.protocol.leader() == Some(NodeId(leader))
                && process.app.as_ref().is_some_and(|app| app.next == end.offset.0)
                && record.members[&id].identity == Some(process.store.identity())
                && record.members[&id].standing == Standing::Voter
                && (record.in_sync.is_empty() || record.in_sync.contains(&id))
                && self.replica(node).damage().is_empty()
        };
        self.clients.are_done() && self.running_members().all(is_level)
    }

    /// Runs until the producers are answered and every running member is a sound voter with the
    /// leader's whole log. Then checks all that they hold, and returns the leader.
    #[track_caller]
    pub fn settle(&mut self) -> u64 {
        self.clients.are_writing = false;
        loop {
            self.run_until("the cluster settles", Self::is_settled);
            let members: Vec<_> = self.running_members().collect();
            // A read may be the first to find damage, which then has to be repaired.
            if members.into_iter().all(|node| self.audit(node).is_ok()) {
                break;
            }
            assert!(self.now < PATIENCE * 100, "Progress: reads go on failing");
            self.run_for(Duration::from_millis(100));
        }
        let leader = self.leader().expect("a settled cluster has a leader");
        self.request(leader, Request::ConfirmMark);
        leader
    }

    /// A member that was added and has not joined is let in only at the address that it was added
    /// with. If it has another by now, the operator must say so.
    pub(crate) fn move_members_that_have_not_joined(&mut self) {
        let misplaced = |world: &Self| {
            let mut members = world.stored.iter().flat_map(|stored| &stored.record.members);
            members.find_map(|(&id, member)| {
                let address = &world.machines[id.0].address;
                let is_lost = member.identity.is_none() && member.address != *address;
                is_lost.then(|| Request::MoveMember { id, address: address.clone() })
            })
        };
        for _ in 0..10 {
            let is_due = |world: &Self| world.leader().zip(misplaced(world));
            self.run_until("the cluster settles", |it| it.is_settled() || is_due(it).is_some());
            let Some((leader, request)) = is_due(self) else { return };
            self.request(leader, request);
            self.run_for(Duration::from_secs(1));
        }
    }

    fn audit(&mut self, node: u64) -> Result<(), Error> {
        let log = self.replica(node).log().clone();
        let (first, mark) = (log.first_offset().0, log.high_watermark().0);
        let mut fresh = App::default();
        fresh.next = first;
        if let Err(error) = fresh.apply(node, &log, &mut self.ledger, &self.setup) {
            let was_harmed = self.machines[node].was_harmed;
            crate::check::honest::error_has_a_cause(node, &error, was_harmed);
            return Err(error);
        }
        stable::settled_log_has_everything(node, self.ledger.end(), mark);
        ordered::state_is_right(node, &fresh.state, self.ledger.state(first..mark));
        if let (Some(app), Some(_)) = (&self.process(node).app, self.setup.checkpoint_every) {
            ordered::state_is_right(node, &app.state, self.ledger.state(0..mark));
        }
        let files = self.machines[node].disk.files().len();
        bounded::files_are_accounted_for(&self.ledger, node, files, log.stats()?.segments.len());
        Ok(())
    }
}
