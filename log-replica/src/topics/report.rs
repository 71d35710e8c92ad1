//! What a node can say of its partitions. Asking wakes none of them.

use std::sync::Arc;

use log_core::{Epoch, LogId, Offset, Position};
use serde::{Deserialize, Serialize};

use super::machine::{Entry, Machine, State};
use super::rebuild::Copy;
use super::records::{LogKey, TopicId};
use super::replica::Replica;
use crate::protocol::{NodeId, Status};

/// The most problems that a node names.
const MAX_NAMED: usize = 8;

/// One partition, as one node sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    /// The log, if this node has a replica that a leader has admitted.
    pub served: Option<LogId>,
    pub first_offset: Offset,
    pub mark: Offset,
}

/// What a replica says of its partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogReport {
    pub index: u32,
    pub leads: bool,
    pub epoch: Epoch,
    pub first_offset: Offset,
    pub high_watermark: Offset,
    /// The members that are voters and keep up, if it leads.
    pub in_sync: Vec<NodeId>,
}

/// A node's partitions in figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeReport {
    pub replicas: usize,
    pub leads: usize,
    /// Of its replicas, those that know of no leader.
    pub without_leader: usize,
    /// Of those that it leads, the ones with fewer replicas in sync than their topic asks for.
    pub under_replicated: usize,
    /// Of those that it leads, the ones whose members or leader are still to change.
    pub moving: usize,
    /// How many entries the replicas that are being added to those still lack.
    pub entries_to_copy: u64,
    /// How many of its replicas have a problem, and the first few in words.
    pub unwell: usize,
    pub problems: Vec<String>,
    /// Directories of partitions that the catalog does not give to it.
    pub strays: usize,
    /// What it gives a new topic, as text.
    pub topic_defaults: String,
    /// Its bucket's URL.
    pub bucket: Option<String>,
    /// The id of the cluster's deed, once the node has found that there.
    pub deed: Option<u64>,
    /// How much the bucket lacks of the partitions that it leads.
    pub bucket_lag_bytes: u64,
    /// How many uploads, or other uses of the bucket, have failed the last time; and why one has.
    pub bucket_failures: usize,
    pub bucket_error: Option<String>,
}

impl Machine {
    /// The leader that a replica follows, unless that is known to be down.
    fn leader_of(&self, replica: &Replica) -> Option<NodeId> {
        replica.protocol().leader().filter(|&id| self.liveness.has_replica_up(id, replica.key))
    }

    pub fn view(&self, key: LogKey) -> View {
        let Some(replica) = self.replica(key) else {
            let record = self.catalog.logs.get(&key).map(|stored| &stored.record);
            let is_up = |&id: &NodeId| id != self.id() && self.liveness.has_replica_up(id, key);
            let leader = record.and_then(|record| record.owner()).filter(is_up);
            return View {
                leader,
                epoch: record.map_or(Epoch(0), |it| it.epoch),
                ..View::default()
            };
        };
        let (record, (first_offset, mark)) = (replica.record(), replica.store.bounds());
        let served = record.admits(self.id(), replica.identity).then_some(record.log);
        let mark = if served.is_some() { mark } else { Offset(0) };
        View { leader: self.leader_of(replica), epoch: record.epoch, served, first_offset, mark }
    }

    /// The status of this node's replica, if it runs.
    pub fn status(&self, key: LogKey) -> Option<Status> {
        let mut status = self.replica(key)?.protocol().status();
        for replica in &mut status.replicas {
            let entry = self.catalog.nodes.value.entries.get(&replica.id);
            entry.into_iter().for_each(|entry| replica.address.clone_from(&entry.address));
            replica.reachable &= self.liveness.has_replica_up(replica.id, key);
        }
        Some(status)
    }

    fn in_sync(&self, replica: &Replica) -> Vec<NodeId> {
        let is_sound = |&id: &NodeId| {
            replica.protocol().is_sound(id) && self.liveness.has_replica_up(id, replica.key)
        };
        replica.record().members.keys().copied().filter(is_sound).collect()
    }

    /// The members that are not in sync, in the partitions that this node leads.
    pub fn lagging(&self) -> Vec<(LogKey, NodeId)> {
        let mut lagging = Vec::new();
        let replicas = self.entries.values().filter_map(Entry::replica);
        for replica in replicas.filter(|it| self.leader_of(it) == Some(self.id())) {
            let members = replica.record().members.keys();
            let behind = members.filter(|&&id| !replica.protocol().is_sound(id));
            lagging.extend(behind.map(|&id| (replica.key, id)));
        }
        lagging
    }

    /// Whether a node is a voter of a partition, and its replica is up.
    pub fn is_live_voter(&self, id: NodeId, key: LogKey) -> bool {
        self.record(key).is_some_and(|it| it.is_voter(id)) && self.liveness.has_replica_up(id, key)
    }

    /// Where Kafka's clients reach a node, as it last said.
    pub fn kafka_address(&self, id: NodeId) -> Option<&Arc<str>> {
        self.liveness.kafka_address(id)
    }

    /// This node's replicas of a topic that clients may see.
    fn served(&self, id: TopicId) -> impl Iterator<Item = &Replica> {
        let replicas = self.entries.range(id.logs()).filter_map(|(_, entry)| entry.replica());
        replicas.filter(|it| !it.has_stopped && it.record().admits(self.id(), it.identity))
    }

    /// The first offset of each of those, and its epoch and mark.
    pub fn marks(&self, id: TopicId) -> impl Iterator<Item = (u32, Offset, Position)> {
        self.served(id).map(|replica| {
            let (first_offset, mark) = replica.store.bounds();
            (replica.key.index, first_offset, Position::new(replica.record().epoch, mark))
        })
    }

    /// What this node's replicas of a topic say.
    pub fn describe(&self, id: TopicId) -> Vec<LogReport> {
        let replicas = self.served(id);
        let report = |replica: &Replica| {
            let View { leader, epoch, first_offset, mark, .. } = self.view(replica.key);
            let (index, in_sync) = (replica.key.index, self.in_sync(replica));
            LogReport {
                index,
                leads: leader == Some(self.id()),
                epoch,
                first_offset,
                high_watermark: mark,
                in_sync,
            }
        };
        replicas.map(report).collect()
    }

    /// Whether a running replica has seen a record or settings that the catalog lacks. That lasts
    /// only if the coordinator has lost them.
    pub fn is_ahead_of_catalog(&self, key: LogKey) -> bool {
        let (topic, stored) = (self.catalog.topic(key.topic), self.catalog.logs.get(&key));
        self.replica(key).is_some_and(|replica| {
            topic.is_none_or(|topic| topic.label.revision < replica.label.revision)
                || stored.is_none_or(|it| {
                    it.version < replica.versioned().version
                        || it.record.epoch < replica.record().epoch
                })
        })
    }

    fn problem(&self, key: LogKey, entry: &Entry) -> Option<String> {
        if let Some(error) = &entry.failure {
            return Some(error.to_string());
        }
        let Some(replica) = self.replica(key) else {
            return Some(
                if self.catalog.is_deleted(key.topic) {
                    "it is being deleted"
                } else {
                    "it is not open yet"
                }
                .into(),
            );
        };
        if self.is_ahead_of_catalog(key) {
            return Some(
                "the coordinator lacks its newest record: if that lasts, use `tidelog recover`"
                    .into(),
            );
        }
        let is_well = replica.protocol().is_quiet() && self.leader_of(replica).is_some();
        if is_well {
            return None;
        }
        let status = replica.protocol().status();
        let is_ready = status.ready && self.leader_of(replica).is_some();
        let is_voter = replica.record().admits(self.id(), replica.identity)
            && replica.record().is_voter(self.id());
        status.problem.or_else(|| (!is_ready || !is_voter).then(|| "it is not up to date".into()))
    }

    pub fn report(&self) -> NodeReport {
        let mut report = NodeReport::default();
        for (&key, entry) in &self.entries {
            let is_listed = self
                .catalog
                .logs
                .get(&key)
                .is_some_and(|it| it.record.members.contains_key(&self.id()));
            let is_known = is_listed && self.catalog.topic(key.topic).is_some();
            if !is_known
                && entry.replica().is_none()
                && !self.catalog.is_deleted(key.topic)
                && !matches!(entry.state, State::Working)
                && !self.visits.is_asked(key)
            {
                report.strays += 1;
                continue;
            }
            report.replicas += 1;
            let mut problem = self.problem(key, entry);
            match self.replica(key).map(|replica| (replica, self.leader_of(replica))) {
                Some((replica, Some(leader))) if leader == self.id() => {
                    let lack = self.report_led(replica, &mut report);
                    problem = problem.or(lack);
                }
                Some((_, Some(_))) => {}
                _ => report.without_leader += usize::from(is_known),
            }
            if let Some(problem) = problem {
                report.unwell += 1;
                if report.problems.len() < MAX_NAMED {
                    report.problems.push(format!(
                        "{} on node {}: {problem}",
                        self.catalog.name_of(key),
                        self.id()
                    ));
                }
            }
        }
        report
    }

    /// Counts a partition that this node leads. Returns what it lacks, if anything.
    fn report_led(&self, replica: &Replica, report: &mut NodeReport) -> Option<String> {
        let topic = self.catalog.topic(replica.key.topic).unwrap_or(&replica.topic);
        let (target, members) = (topic.target(replica.key.index), &replica.record().members);
        let in_sync = self.in_sync(replica);
        report.leads += 1;
        let is_in_place =
            members.len() == target.len() && target.iter().all(|&id| replica.record().is_voter(id));
        if !is_in_place || target.first().is_some_and(|id| *id != self.id() && in_sync.contains(id))
        {
            report.moving += 1;
            let status = replica.protocol().status();
            let new = status.replicas.iter().filter(|it| !replica.record().is_voter(it.id));
            report.entries_to_copy += new
                .map(|it| status.next_offset - it.next_offset.max(status.first_offset))
                .sum::<u64>();
        }
        let wanted = topic.label.replicas as usize;
        report.under_replicated += usize::from(in_sync.len() < wanted);
        (in_sync.len() < wanted)
            .then(|| format!("{} of its {wanted} replicas are in sync", in_sync.len()))
    }

    /// The partitions that have no record, or no member that is up. No replica speaks for those.
    pub fn unheld(&self) -> Vec<LogKey> {
        let logs =
            self.catalog.topics().flat_map(|topic| topic.logs().take(topic.founded as usize));
        let is_held = |key: &LogKey| {
            self.catalog
                .logs
                .get(key)
                .is_some_and(|it| it.record.seats().any(|id| self.liveness.is_up(id)))
        };
        logs.filter(|key| !is_held(key)).collect()
    }

    /// Every copy that this node holds. `None` while some directories have not been looked at.
    pub fn inventory(&self) -> Option<Vec<Copy>> {
        let mut copies = Vec::new();
        for (&key, entry) in &self.entries {
            match &entry.state {
                State::Idle(copy) => copies.push(Copy::clone(copy)),
                State::Running(replica) => {
                    let (identity, position) = (replica.identity, replica.store.end());
                    let (label, versioned) = (replica.label.clone(), replica.versioned().clone());
                    copies.push(Copy { key, identity, label, versioned, position });
                }
                _ if entry.failure.is_some() => {}
                State::Working => return None,
                State::Closed if self.visits.is_asked(key) => return None,
                State::Closed => {}
            }
        }
        Some(copies)
    }

    /// How many replicas keep a timer, and how many have their log open.
    pub fn activity(&self) -> (usize, usize) {
        let replicas = || self.entries.values().filter_map(Entry::replica);
        (
            replicas().filter(|it| it.is_awake()).count(),
            replicas().filter(|it| it.store.is_open()).count(),
        )
    }
}
