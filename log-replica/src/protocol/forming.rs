//! Forming a group, or finding the one that the listed peers belong to.
//!
//! Only the lowest listed id forms a group, and only when every listed peer has told this very
//! process that it belongs to none. A directory joins one group, once, and says nothing of it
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
use super::message::{Body, Greeting, Held, Message, Sender};
use super::node_file::Former;
use super::record::{
    ClusterId, CommitRule, GroupRecord, Identity, Member, NodeId, Standing, VersionedRecord,
};

/// A recovered group skips this many epochs, which the lost members may have used unseen.
const RECOVERY_GAP: u64 = 1 << 20;

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// A node whose directory belongs to no group yet.
pub(super) struct Newcomer {
    pub config: Config,
    pub actions: VecDeque<Action>,
    pub failure: Option<Error>,
    pub held: Option<Held>,
    identity: Identity,
    run: u64,
    former: Option<Former>,
    /// The peers that belong to no group.
    free: BTreeMap<NodeId, (Identity, Option<Held>)>,
    /// A group that exists and does not list this node.
    found: Option<ClusterId>,
    coordinator_is_empty: bool,
    joining: bool,
}

impl Newcomer {
    pub fn new(
        config: Config,
        identity: Identity,
        run: u64,
        held: Option<Held>,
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
                let greeting = Greeting { run, group: None, held: self.held };
                self.send(sender.id, address.into(), Body::Greeting(greeting.into()));
                if sender.cluster.is_some() {
                    self.greet(sender.id);
                }
            }
            Body::Greeting(greeting) if greeting.run == self.run => match greeting.group {
                Some(group) => self.join(group),
                None if sender.id != self.config.id
                    && self.config.peers.contains_key(&sender.id) =>
                {
                    self.free.insert(sender.id, (sender.identity, greeting.held));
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
            Some(group) if Some(group.record.cluster) != former => self.join(group),
            _ => {
                self.coordinator_is_empty = true;
                self.try_to_form();
            }
        }
    }

    fn join(&mut self, group: VersionedRecord) {
        let (id, record) = (self.config.id, &group.record);
        let cluster = record.cluster;
        if let Some(log) = self.held.map(|held| held.log).filter(|&log| log != record.log) {
            self.failure = Some(mismatch(format!(
                "this directory holds log {log}, but group {cluster} keeps log {}: \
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
                "id {id} of group {cluster} belongs to the node at {}, not {}: \
                 choose another id, or move that member here first",
                member.address.escape_debug(),
                self.config.address()
            )));
            return;
        }
        self.joining = true;
        let save = Work::Write(Write::Save(Arc::new(group)));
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

    fn founding_record(&self) -> Result<GroupRecord, Error> {
        let mut found = Vec::new();
        for (&id, &(_, held)) in &self.free {
            let Some(Held { log, end }) = held else { continue };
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
                 a group starts from one log, so empty one of the directories"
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
        Ok(GroupRecord {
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

    pub fn has_heard(&self, id: NodeId) -> bool {
        self.free.contains_key(&id)
    }

    /// What this node is waiting for.
    pub fn problem(&self) -> String {
        let id = self.config.id;
        let silent = self.config.peers.keys().find(|&&id| !self.has_heard(id));
        match (self.found, silent) {
            (Some(cluster), _) => format!("group {cluster} has no member {id} yet: add it"),
            (_, Some(peer)) => format!("no group has formed: waiting for node {peer}"),
            _ if !self.coordinator_is_empty => "the coordinator has not answered".into(),
            _ => "the group is forming".into(),
        }
    }
}

/// A member's check, at start, that its listed peers are of its own group.
#[derive(Default)]
pub(super) struct Introduction {
    /// Whether anybody of this group has been heard.
    pub is_done: bool,
    greeted_at: Option<Duration>,
    strangers: BTreeMap<NodeId, ClusterId>,
}

impl Introduction {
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
            cx.greet(id, address, cx.run);
        }
        true
    }

    /// Notes that a listed peer belongs to another group. If most do, the directory is foreign.
    pub fn on_stranger(&mut self, cx: &mut Context, id: NodeId, cluster: ClusterId) {
        if self.is_done || !cx.config.peers.contains_key(&id) {
            return;
        }
        self.strangers.insert(id, cluster);
        if self.strangers.len() * 2 > cx.config.peers.len() - 1 {
            let error = self.problem(cx).map(mismatch);
            cx.failure = cx.failure.take().or(error);
        }
    }

    pub fn problem(&self, cx: &Context) -> Option<String> {
        let (id, cluster) = self.strangers.first_key_value().filter(|_| !self.is_done)?;
        Some(format!(
            "this directory belongs to group {}, but node {id} belongs to group {cluster}: \
             give this node its own directory, or an empty one",
            cx.record().cluster
        ))
    }
}
