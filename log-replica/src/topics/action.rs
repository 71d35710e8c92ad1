//! What a [`Machine`](super::Machine) and its driver tell each other.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalog::Change;
use super::liveness::Heartbeat;
use super::records::LogKey;
use super::shelf::Job;
use crate::protocol::{self, Message, NodeId, Refusal, Reply, RequestId};

#[derive(Clone, Debug)]
pub struct Config {
    /// For every replica. Of its peers only this node counts.
    pub protocol: protocol::Config,
    pub zone: Option<String>,
    /// Where Kafka's clients reach this node.
    pub kafka: Option<Arc<str>>,
    /// How long a node may be dead before its replicas are rebuilt elsewhere.
    pub replace_after: Duration,
    /// How long an idle log stays open.
    pub park_after: Duration,
    /// How many replicas get attention at a time, when many need it.
    pub max_visits: usize,
}

/// What one node sends to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Packet {
    Heartbeat(Heartbeat),
    Log(LogKey, Message),
}

impl Packet {
    pub fn from(&self) -> NodeId {
        match self {
            Self::Heartbeat(heartbeat) => heartbeat.from,
            Self::Log(_, message) => message.from(),
        }
    }
}

/// Something for the driver to do or to know.
pub enum Action {
    /// The packet may be lost, repeated or overtaken.
    Send(NodeId, Packet),
    /// Give this to [`Shelf::run`](super::Shelf::run), and the result to `handle_done`.
    Run(Job),
    Reply(RequestId, Result<Reply, Refusal>),
    /// Ask the coordinator for this, and then call `handle_swapped` whatever came of it.
    Swap(Change),
    /// The partition's [view](super::Machine::view) may have changed.
    Changed(LogKey),
    /// This node seems dead.
    Lost(NodeId),
}
