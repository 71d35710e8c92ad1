//! What must hold once the faults have ended.

use std::collections::BTreeSet;
use std::time::Duration;

use log_replica::protocol::{CommitRule, NodeId, Standing};
use log_replica::topics::LogKey;
use log_replica::topics::rebuild::Inventory;

use super::world::World;

const STEP: Duration = Duration::from_millis(400);

/// A replica that gets nowhere rests for up to 24 s, and a few things may have to follow each other.
const PATIENCE: Duration = Duration::from_secs(150);

impl World {
    /// Whether too few of a partition's voters still have their directories to elect a leader.
    fn has_lost_quorum(&self, key: LogKey, inventory: &Inventory) -> bool {
        let Some(record) = self.coordinator.catalog.logs.get(&key).map(|it| &it.record) else {
            return false;
        };
        let is_intact = |id: &NodeId| {
            let (member, mut copies) =
                (&record.members[id], inventory.get(id).into_iter().flatten());
            member.standing == Standing::Voter
                && copies.any(|it| it.key == key && Some(it.identity) == member.identity)
        };
        let seats = record.members.values().filter(|it| it.standing != Standing::Learner).count();
        record.owner().is_some()
            && match record.commit {
                CommitRule::InSync => !record.in_sync.iter().any(is_intact),
                _ => record.members.keys().filter(|id| is_intact(id)).count() <= seats / 2,
            }
    }

    /// The first thing that is not as it should be in the end.
    fn unsettled(&mut self) -> Option<String> {
        let catalog = &self.coordinator.catalog;
        for (topic, key) in
            catalog.topics().flat_map(|topic| topic.logs().map(move |key| (topic, key)))
        {
            let Some(leader) = self.leader(key) else {
                return Some(format!("Live: {key:?} has no leader"));
            };
            if !catalog.is_in_place(topic, key.index)
                || topic.target(key.index)[0] != NodeId(leader)
            {
                return Some(format!("Placed: {key:?} is not where it should be"));
            }
        }
        if catalog.logs.len() > self.logs().len()
            || catalog.names.len() > catalog.topics().count()
            || catalog.names.values().any(|it| !it.value.tombstones.is_empty())
        {
            return Some("Tidy: the records of a deleted topic are left".into());
        }
        self.members().into_iter().find_map(|id| {
            let Some(machine) = self.machine(id) else {
                return Some(format!("Live: node {id} does not start"));
            };
            let held =
                catalog.logs.iter().filter(|(_, it)| it.record.members.contains_key(&NodeId(id)));
            let held: BTreeSet<_> =
                held.map(|(key, _)| format!("{}-{}", key.index, key.topic)).collect();
            let partition = |name: &String| {
                name.split_once('-').and_then(|it| it.1.split('.').next()).map(String::from)
            };
            let mut dirs: BTreeSet<_> = self.dirs(id).iter().filter_map(partition).collect();
            // A copy that a forced recovery went on without is kept, for the operator to look at.
            let recovered =
                self.ledger.recovered.iter().filter(|key| catalog.logs.contains_key(key));
            for name in recovered.map(|key| format!("{}-{}", key.index, key.topic)) {
                dirs.retain(|dir| *dir != name || held.contains(dir));
            }
            match dirs {
                _ if self.nodes[&id].process.iter().any(|it| it.is_feed_due) => {
                    Some("Live: a catalog is behind".into())
                }
                _ if machine.report().unwell > 0 => {
                    Some(format!("Live: {}", machine.report().problems[0]))
                }
                _ if !machine.moves().is_empty() => Some("Placed: moves are left to make".into()),
                dirs if dirs != held => {
                    Some(format!("Tidy: node {id} has {dirs:?}, and should have {held:?}"))
                }
                _ if machine.activity() != (0, 0) => Some(format!(
                    "Asleep: node {id} has {:?} logs awake and open",
                    machine.activity()
                )),
                _ => None,
            }
        })
    }

    /// Ends every fault, and waits until all is in place, tidy and asleep. A partition that has lost
    /// most of its directories is recovered by force.
    pub fn settle(&mut self) {
        let deadline = self.now + PATIENCE;
        self.heal();
        self.run_for(self.late_until.saturating_sub(self.now));
        loop {
            self.run_for(STEP);
            self.remove_drained();
            self.tend_bucket();
            let Some(complaint) = self.unsettled() else { break };
            assert!(self.now < deadline, "{complaint}");
            if self
                .members()
                .into_iter()
                .any(|id| self.machine(id).is_none_or(|_| self.nodes[&id].disk.has_crashed()))
            {
                self.heal();
            }
            let is_stuck = |key: &LogKey| self.leader(*key).is_none();
            if self.now + PATIENCE > deadline + 4 * STEP
                && self.logs().iter().any(is_stuck)
                && let Some(inventory) = self.inventory()
                && let Some(key) = self
                    .logs()
                    .into_iter()
                    .filter(is_stuck)
                    .find(|key| self.has_lost_quorum(*key, &inventory))
            {
                self.recover(key);
            }
        }
        for (id, key) in self
            .members()
            .into_iter()
            .flat_map(|id| self.logs().into_iter().map(move |key| (id, key)))
            .collect::<Vec<_>>()
        {
            let Some(view) = self.machine(id).map(|machine| machine.view(key)) else { continue };
            assert!(
                view.leader.map(|it| it.0) == self.leader(key),
                "Live: node {id} cannot name the leader of {key:?}"
            );
            let committed = self.ledger.end(key);
            assert!(
                view.served.is_none() || view.mark.0 >= committed,
                "Durable: node {id} serves {} of {committed} entries of {key:?}",
                view.mark
            );
            self.check(id, key);
        }
    }

    /// Lets time pass, in which no log may send a message.
    pub fn assert_silent_for(&mut self, time: Duration) {
        let before = self.tally.get("messages of logs");
        self.run_for(time);
        assert!(self.tally.get("messages of logs") == before, "Asleep: a log has sent a message");
    }
}
