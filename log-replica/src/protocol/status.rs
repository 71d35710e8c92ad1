//! The report of how a member and its group are doing.

use std::fmt;
use std::time::Duration;

use log_core::{Epoch, Offset};
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::forming::Newcomer;
use super::leader::Leader;
use super::message::Condition;
use super::participant::{Part, Participant};
use super::record::{CommitRule, Member, NodeId, Standing};

/// What a node is to its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// It takes appends.
    Leader,
    /// It has taken an epoch, and a quorum does not hold its marker yet.
    Candidate,
    /// It is a voter that does not lead.
    Follower,
    /// It is catching up, and is not counted yet.
    Learner,
    /// It is not a member, or not yet.
    Outsider,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Leader => "leader",
            Self::Candidate => "candidate",
            Self::Follower => "follower",
            Self::Learner => "learner",
            Self::Outsider => "outsider",
        })
    }
}

/// How one node sees itself and its group.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The node that reports.
    pub id: NodeId,
    /// What it is.
    pub role: Role,
    /// The leader, if it knows of one.
    pub leader: Option<NodeId>,
    /// The newest epoch that it knows.
    pub epoch: Epoch,
    /// Where its log starts.
    pub first_offset: Offset,
    /// The offset below which it serves reads.
    pub high_watermark: Offset,
    /// Where its log ends.
    pub next_offset: Offset,
    /// Whether it has a leader and is up to date.
    pub ready: bool,
    /// What is wrong with it, or what it is waiting for.
    pub problem: Option<String>,
    /// Every member. Only the leader knows how the others are doing.
    pub replicas: Vec<ReplicaStatus>,
    /// What has happened since it started.
    pub counters: Counters,
    /// What needs an operator's eye though the node works, such as settings that differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Its wall clock in Unix milliseconds, in a report that it sends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) clock: Option<i64>,
}

/// How one member is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// Its id.
    pub id: NodeId,
    /// Its address.
    pub address: String,
    /// What it is.
    pub role: Role,
    /// Whether it and the reporting node hear each other.
    pub reachable: bool,
    /// Whether it has damage to repair.
    pub repairing: bool,
    /// Where its log ended when it last said.
    pub next_offset: Offset,
    /// Whether it is a voter that keeps up; under `in-sync`, whether it is in the stored set.
    pub in_sync: bool,
    /// How long ago the leader's log ended where this one does, at most.
    pub lag: Duration,
    /// Why it is behind or unwell.
    pub behind: Option<String>,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// How often things have happened on one node.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Batches appended as leader.
    appends,
    /// Retried batches that the log had already.
    duplicates,
    /// Epochs that this node took.
    elections,
    /// Times that it gave an epoch up of its own accord.
    resignations,
    /// Times that it passed leadership on.
    transfers,
    /// Cuts of a diverged tail.
    truncations,
    /// Checkpoints or starts installed from a leader.
    installs,
    /// Times that it emptied an outdated log to start over.
    resets,
    /// Damaged stretches that it mended.
    repairs,
    /// Checks of the whole log.
    scrubs,
    /// Changes of the in-sync set that it saw as leader.
    in_sync_changes,
    /// Changes of the members that it saw as leader.
    member_changes,
    /// Times that it held back a follower which was catching up.
    throttled,
}

fn ailment(condition: &Condition) -> Option<&'static str> {
    [
        (condition.hung, "its disk hangs"),
        (condition.full, "its disk is full"),
        (condition.damaged, "it is repairing damage"),
        (condition.retiring, "it is stopping"),
    ]
    .into_iter()
    .find_map(|(applies, text)| applies.then_some(text))
}

impl Leader {
    pub fn why_behind(&self, cx: &Context, id: NodeId) -> Option<String> {
        let follower = self.followers.get(&id)?;
        let lacks = cx.log.position().offset - follower.received.offset;
        Some(match cx.record().members.get(&id)?.standing {
            _ if follower.identity.is_none() => "it has not joined yet".into(),
            _ if !follower.is_polling(cx) => "it is not fetching".into(),
            _ if !follower.is_alive(cx) => "it fetches but does not hear the leader".into(),
            _ if !follower.is_present(cx) => "it did not answer in time".into(),
            _ if !follower.condition.is_fit() => ailment(&follower.condition)?.into(),
            _ if follower.upload.is_active() => "it is receiving the checkpoint".into(),
            Standing::Learner => format!("it is new and catching up, {lacks} entries behind"),
            Standing::Replacing => {
                format!("it was wiped and is catching up, {lacks} entries behind")
            }
            _ if !follower.keeps_up(cx) => {
                let seconds = follower.lag.time(cx.now).as_secs();
                format!("it has not caught up for {seconds} s, and is {lacks} entries behind")
            }
            _ if !cx.record().counts(id) => "it has not rejoined the in-sync set yet".into(),
            Standing::Voter => return None,
        })
    }
}

impl Participant {
    pub fn status(&self) -> Status {
        let cx = &self.cx;
        let leader = self.leader();
        let role = match (&self.part, cx.record().members.get(&cx.id())) {
            (Part::Leader(leader), _) if leader.is_established => Role::Leader,
            (Part::Leader(_) | Part::Candidate(_), _) => Role::Candidate,
            (_, None) => Role::Outsider,
            _ if cx.is_admitted() && cx.record().is_voter(cx.id()) => Role::Follower,
            _ => Role::Learner,
        };
        let is_current = match &self.part {
            Part::Follower(follower) => role == Role::Follower && follower.is_current(cx),
            _ => true,
        };
        let members = cx.record().members.iter();
        Status {
            id: cx.id(),
            role,
            leader,
            epoch: cx.epoch(),
            first_offset: cx.log.first_offset(),
            high_watermark: cx.log.high_watermark(),
            next_offset: cx.log.position().offset,
            ready: leader.is_some() && is_current,
            problem: self.problem(role, leader),
            replicas: members.map(|(&id, member)| self.replica(id, member, role)).collect(),
            counters: cx.counters,
            warnings: Vec::new(),
            clock: None,
        }
    }

    fn problem(&self, role: Role, leader: Option<NodeId>) -> Option<String> {
        let cx = &self.cx;
        let is_ignored = cx.proposal.as_ref().map(|p| cx.since(p.since));
        let lack = match () {
            _ if role == Role::Outsider => Some("it has been removed from the group"),
            _ if is_ignored > Some(cx.config.failure_timeout) => {
                Some("the coordinator does not answer")
            }
            _ if role == Role::Candidate => Some("a quorum does not hold its epoch's marker yet"),
            _ if leader.is_none() => Some("there is no leader: too few up-to-date members answer"),
            _ => None,
        };
        (cx.failure.as_ref().map(ToString::to_string))
            .or_else(|| self.introduction.problem(cx))
            .or_else(|| cx.damage.first().map(ToString::to_string))
            .or_else(|| {
                cx.damaged_checkpoint.map(|at| format!("its checkpoint at {at} is damaged"))
            })
            .or_else(|| ailment(&cx.condition()).or(lack).map(String::from))
            .or_else(|| self.cleaner.problem())
    }

    fn replica(&self, id: NodeId, member: &Member, own_role: Role) -> ReplicaStatus {
        let cx = &self.cx;
        let is_counted = cx.record().counts(id);
        let is_stored = is_counted && cx.record().commit == CommitRule::InSync;
        let leads = self.leader() == Some(id);
        let mut status = ReplicaStatus {
            id,
            address: cx.addresses.get(id).map_or("", |at| at).to_owned(),
            role: match member.standing {
                _ if leads => Role::Leader,
                Standing::Voter => Role::Follower,
                Standing::Learner | Standing::Replacing => Role::Learner,
            },
            reachable: leads || self.canvass.as_ref().is_some_and(|c| c.has_heard(id)),
            repairing: false,
            next_offset: Offset(0),
            in_sync: is_stored || leads,
            lag: Duration::ZERO,
            behind: None,
        };
        if id == cx.id() {
            let condition = cx.condition();
            (status.role, status.reachable) = (own_role, true);
            status.repairing = condition.damaged || cx.wants_checkpoint();
            status.next_offset = cx.log.position().offset;
            status.behind = ailment(&condition).map(String::from);
            if let Part::Follower(follower) = &self.part {
                status.in_sync |= is_counted && follower.is_current(cx);
            }
        } else if let Part::Leader(leader) = &self.part
            && let Some(follower) = leader.followers.get(&id)
        {
            status.reachable = follower.is_present(cx);
            status.repairing = follower.condition.damaged || follower.wants_checkpoint;
            status.next_offset = follower.received.offset;
            let is_recent = follower.lag.is_below(cx.now, cx.config.max_lag);
            status.in_sync |= is_counted && is_recent && follower.keeps_up(cx);
            if follower.synced < cx.log.position() {
                status.lag = follower.lag.time(cx.now);
            }
            status.behind = leader.why_behind(cx, id);
        }
        status
    }
}

impl Newcomer {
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
        }
    }
}
