//! Forming a cluster, or finding the one that the listed peers belong to.
//!
//! Only the lowest listed id forms a cluster, and only when every listed peer has told this very
//! process that it belongs to none. A directory joins one cluster, once, and says nothing of it
//! until that is on its disk.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, LogId, Offset, Position};
use log_segment::{Error, ErrorKind};

use super::action::Action;
use super::config::Config;
use super::context::Context;
use super::job::{Job, Work, Write};
use super::message::{Body, HelloReply, LocalLog, Message, Sender};
use super::node_file::Former;
use super::record::{
    ClusterId, ClusterRecord, CommitRule, Identity, Member, NodeId, Standing, VersionedRecord,
};
use super::status::{Counters, ReplicaStatus, Role, Status};

/// A recovered cluster skips this many epochs. The lost members may have taken some that the
/// survivor never heard of, and an epoch that is used twice would make different logs look the
/// same.
const RECOVERY_GAP: u64 = 1 << 20;

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// A node whose directory belongs to no cluster yet.
pub(super) struct Joiner {
    pub config: Config,
    pub actions: VecDeque<Action>,
    pub failure: Option<Error>,
    held: Option<LocalLog>,
    identity: Identity,
    run: u64,
    former: Option<Former>,
    /// The peers that belong to no cluster.
    free: BTreeMap<NodeId, (Identity, Option<LocalLog>)>,
    /// A cluster that exists and does not list this node.
    found: Option<ClusterId>,
    coordinator_is_empty: bool,
    joining: bool,
}

impl Joiner {
    pub fn new(
        config: Config,
        identity: Identity,
        run: u64,
        held: Option<LocalLog>,
        former: Option<Former>,
    ) -> Self {
        Self {
            free: BTreeMap::from([(config.id, (identity, held))]),
            config,
            actions: VecDeque::new(),
            failure: None,
            held,
            identity,
            run,
            former,
            found: None,
            coordinator_is_empty: false,
            joining: false,
        }
    }

    fn send(&mut self, to: NodeId, address: Arc<str>, body: Body) {
        let sender = Sender {
            id: self.config.id,
            identity: self.identity,
            cluster: None,
            version: 0,
            epoch: Epoch(0),
        };
        self.actions.push_back(Action::Send { to, address, message: Message { sender, body } });
    }

    fn greet(&mut self, id: NodeId) {
        if let Some(address) = self.config.peers.get(&id) {
            let hello = Body::Hello { address: self.config.address().into(), run: self.run };
            self.send(id, address.as_str().into(), hello);
        }
    }

    pub fn tick(&mut self) {
        if self.joining {
            return;
        }
        self.actions.push_back(Action::ReadRecord);
        let own = self.config.id;
        let peers: Vec<_> = self.config.peers.keys().copied().collect();
        for id in peers.into_iter().filter(|&id| id != own) {
            self.greet(id);
        }
    }

    pub fn on_message(&mut self, Message { sender, body }: Message) {
        if self.joining || self.former.is_some() {
            return;
        }
        match body {
            Body::Hello { address, run } => {
                let answer = HelloReply { run, versioned: None, held: self.held };
                self.send(sender.id, address.into(), Body::HelloReply(answer.into()));
                if sender.cluster.is_some() {
                    self.greet(sender.id);
                }
            }
            Body::HelloReply(answer) if answer.run == self.run => match answer.versioned {
                Some(versioned) => self.join(versioned),
                None if sender.id != self.config.id
                    && self.config.peers.contains_key(&sender.id) =>
                {
                    self.free.insert(sender.id, (sender.identity, answer.held));
                    self.try_to_form();
                }
                None => {}
            },
            _ => {}
        }
    }

    pub fn on_record(&mut self, stored: Option<VersionedRecord>) {
        let former = self.former.map(|former| former.cluster);
        match stored {
            _ if self.joining => {}
            Some(versioned) if Some(versioned.record.cluster) != former => self.join(versioned),
            _ => {
                self.coordinator_is_empty = true;
                self.try_to_form();
            }
        }
    }

    fn join(&mut self, versioned: VersionedRecord) {
        let (id, record) = (self.config.id, &versioned.record);
        let cluster = record.cluster;
        if Some(cluster) == self.config.superseded {
            return;
        }
        if let Some(log) = self.held.map(|held| held.log).filter(|&log| log != record.log) {
            self.failure = Some(mismatch(format!(
                "this directory holds log {log}, but cluster {cluster} keeps log {}: \
                 start node {id} on an empty directory",
                record.log
            )));
            return;
        }
        let Some(member) = record.members.get(&id) else {
            self.found = Some(cluster);
            return;
        };
        let is_taken = member.identity.is_some_and(|held| held != self.identity);
        if is_taken && member.address != self.config.address() {
            self.failure = Some(mismatch(format!(
                "id {id} of cluster {cluster} belongs to the node at {}, not {}: \
                 choose another id, or move that member here first",
                member.address.escape_debug(),
                self.config.address()
            )));
            return;
        }
        self.joining = true;
        let save = Work::Write(Write::Save(Arc::new(versioned)));
        self.actions.push_back(Action::Run(Job(save)));
    }

    fn try_to_form(&mut self) {
        let peers = &self.config.peers;
        let is_founder = peers.keys().next() == Some(&self.config.id);
        let all_are_free = is_founder && self.free.len() == peers.len() && self.found.is_none();
        if self.coordinator_is_empty && (all_are_free || self.former.is_some()) {
            match self.founding_record() {
                Ok(record) => self.join(VersionedRecord { version: 0, record }),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    fn founding_record(&self) -> Result<ClusterRecord, Error> {
        let mut found = Vec::new();
        for (&id, &(_, held)) in &self.free {
            let Some(LocalLog { log, end }) = held else { continue };
            let damaged = || {
                let message = format!(
                    "the log of node {id} is damaged at its end: repair it, or empty its directory"
                );
                Error::new(ErrorKind::Damaged, message)
            };
            found.push((end.ok_or_else(damaged)?, log, id));
        }
        let logs = || found.iter().copied();
        let (a, b) = (u128::from(self.identity.0), u128::from(self.run));
        let fresh = (Position::default(), LogId(b << 64 | a), self.config.id);
        let (adopted, log, seed) = logs().max().unwrap_or(fresh);
        if let Some((_, other, id)) = logs().find(|&(_, other, _)| other != log) {
            return Err(mismatch(format!(
                "node {seed} holds log {log} and node {id} holds log {other}: \
                 a cluster starts from one log, so empty one of the directories"
            )));
        }
        let member = |(&id, address): (&NodeId, &String)| {
            let identity = self.free.get(&id).map(|&(identity, _)| identity);
            let member = Member {
                address: address.clone(),
                identity,
                standing: identity.map_or(Standing::Learner, |_| Standing::Voter),
            };
            (id, member)
        };
        let skipped = self.former.map(|f| f.epoch.max(adopted.epoch).0);
        Ok(ClusterRecord {
            cluster: ClusterId(a << 64 | b),
            log,
            epoch: skipped.map_or(adopted.epoch, |e| Epoch(e.saturating_add(RECOVERY_GAP))),
            owner: None,
            members: self.config.peers.iter().map(member).collect(),
            commit: self.config.commit,
            in_sync: match self.config.commit {
                CommitRule::InSync => self.free.keys().copied().collect(),
                CommitRule::Majority => BTreeSet::new(),
            },
            min_in_sync: self.config.min_in_sync,
            adopted,
            first_offset: Offset(0),
            tombstones_below: self.former.map_or(Offset(0), |f| f.tombstones_below),
        })
    }

    pub fn status(&self) -> Status {
        let replica = |(&id, address): (&NodeId, &String)| ReplicaStatus {
            id,
            address: address.clone(),
            role: Role::Outsider,
            reachable: self.has_heard(id),
            repairing: false,
            next_offset: Offset(0),
            in_sync: false,
            lag: Duration::ZERO,
            behind: None,
        };
        let failure = self.failure.as_ref().map(ToString::to_string);
        Status {
            id: self.config.id,
            role: Role::Outsider,
            leader: None,
            epoch: Epoch(0),
            first_offset: Offset(0),
            high_watermark: Offset(0),
            next_offset: self.held.and_then(|held| held.end).unwrap_or_default().offset,
            ready: false,
            problem: failure.or_else(|| Some(self.problem())),
            replicas: self.config.peers.iter().map(replica).collect(),
            counters: Counters::default(),
            warnings: Vec::new(),
            clock: None,
            has_topics: false,
        }
    }

    fn has_heard(&self, id: NodeId) -> bool {
        self.free.contains_key(&id)
    }

    /// What this node is waiting for.
    fn problem(&self) -> String {
        let id = self.config.id;
        let silent = self.config.peers.keys().find(|&&id| !self.has_heard(id));
        match (self.found, silent) {
            (Some(cluster), _) => format!("cluster {cluster} has no member {id} yet: add it"),
            (_, Some(peer)) => format!("no cluster has formed: waiting for node {peer}"),
            _ if !self.coordinator_is_empty => "the coordinator has not answered".into(),
            _ => "the cluster is forming".into(),
        }
    }
}

/// A member's check, at start, that its listed peers are of its own cluster.
#[derive(Default)]
pub(super) struct PeerCheck {
    /// Whether anybody of this cluster has been heard.
    is_done: bool,
    greeted_at: Option<Duration>,
    strangers: BTreeMap<NodeId, ClusterId>,
}

impl PeerCheck {
    pub fn on_member_heard(&mut self) {
        self.is_done = true;
    }

    /// Greets the peers now and then, at start and while there is no leader: a node that
    /// was removed or moved hears of it no other way. Returns whether it did.
    pub fn tick(&mut self, cx: &mut Context, is_lost: bool) -> bool {
        let pause = cx.config.failure_timeout / 2;
        if self.is_done && !is_lost || self.greeted_at.is_some_and(|at| cx.since(at) < pause) {
            return false;
        }
        self.greeted_at = Some(cx.now);
        // Members that were added later may not be listed, and must hear that this node has moved.
        let known =
            cx.peers().into_iter().filter_map(|id| Some((id, cx.addresses.get(id)?.clone())));
        let listed = cx.config.peers.iter().map(|(&id, address)| (id, address.as_str().into()));
        let all: BTreeSet<_> = listed.chain(known).filter(|(id, _)| *id != cx.id()).collect();
        for (id, address) in all {
            cx.greet(id, address, cx.as_owner().run);
        }
        true
    }

    /// Notes that a listed peer belongs to another cluster. If most do, the directory is foreign.
    pub fn on_stranger(&mut self, cx: &mut Context, id: NodeId, cluster: ClusterId) {
        if self.is_done || !cx.config.peers.contains_key(&id) {
            return;
        }
        self.strangers.insert(id, cluster);
        if self.strangers.len() * 2 > cx.config.peers.len() - 1 {
            self.problem(cx).map(mismatch).into_iter().for_each(|error| cx.fail(error));
        }
    }

    pub fn problem(&self, cx: &Context) -> Option<String> {
        let (id, cluster) = self.strangers.first_key_value().filter(|_| !self.is_done)?;
        Some(format!(
            "this directory belongs to cluster {}, but node {id} belongs to cluster {cluster}: \
             give this node its own directory, or an empty one",
            cx.record().cluster
        ))
    }
}
