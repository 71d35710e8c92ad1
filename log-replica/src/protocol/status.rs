//! The report of how a member and its cluster are doing.

use std::fmt;
use std::time::Duration;

use log_core::{Epoch, Offset};
use serde::{Deserialize, Serialize};

use super::record::NodeId;

/// What a node is to its cluster.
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

/// How one node sees itself and its cluster.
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
    /// Whether the cluster has topics to ask about, in a report that it sends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_topics: bool,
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
