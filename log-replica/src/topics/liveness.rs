//! Which nodes are up, by one heartbeat between each pair of them for all their logs.
//!
//! A heartbeat names its process, so a restart is noticed however short it was. A node is up only
//! while it also hears this one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::Config;
use super::records::LogKey;
use crate::protocol::{Clock, NodeId};

/// The most failed replicas that a heartbeat lists.
const MAX_LISTED: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    pub from: NodeId,
    pub run: u64,
    /// The process of the receiver that the sender hears.
    pub hears: Option<u64>,
    /// The sender's replicas that have failed, and so cannot speak for themselves.
    pub failed: BTreeSet<LogKey>,
    /// Where Kafka's clients reach the sender. It can change with every start.
    pub kafka: Option<Arc<str>>,
}

#[derive(Default)]
struct Peer {
    /// Its process, while it is heard.
    run: Option<u64>,
    heard_at: Duration,
    is_up: bool,
    down_since: Duration,
    /// The count of all changes when it last came up.
    up_at_change: u64,
    failed: BTreeSet<LogKey>,
    kafka: Option<Arc<str>>,
}

/// What a heartbeat, or the lack of one, has changed.
#[derive(Default)]
pub(super) struct News {
    /// Whether the node has gone down, come up or restarted.
    pub has_changed: bool,
    /// Whether it should be answered at once, since it waits to be heard.
    pub is_new: bool,
    /// Its replicas that have failed or are back.
    pub replicas: Vec<LogKey>,
}

pub(super) struct Liveness {
    id: NodeId,
    run: u64,
    kafka: Option<Arc<str>>,
    timeout: Duration,
    /// A node that was paused has not seen its peers fall silent.
    clock: Clock,
    now: Duration,
    peers: BTreeMap<NodeId, Peer>,
    changes: u64,
}

impl Liveness {
    pub fn new(config: &Config, run: u64, now: Duration) -> Self {
        let (id, timeout) = (config.protocol.id, config.protocol.failure_timeout);
        let (kafka, clock) = (config.kafka.clone(), Clock::new(now, timeout / 4));
        Self {
            id,
            run,
            kafka,
            timeout,
            clock,
            now: Duration::ZERO,
            peers: BTreeMap::new(),
            changes: 0,
        }
    }

    pub fn set_nodes(&mut self, nodes: impl Iterator<Item = NodeId>) {
        let mut known = std::mem::take(&mut self.peers);
        let fresh = || Peer { down_since: self.now, ..Peer::default() };
        let others = nodes.filter(|&id| id != self.id);
        self.peers = others.map(|id| (id, known.remove(&id).unwrap_or_else(fresh))).collect();
        self.changes += 1;
    }

    /// Rises whenever any answer of [`Self::has_replica_up`] may have changed.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn is_up(&self, id: NodeId) -> bool {
        id == self.id || self.peers.get(&id).is_some_and(|peer| peer.is_up)
    }

    pub fn has_replica_up(&self, id: NodeId, key: LogKey) -> bool {
        id == self.id || self.peers.get(&id).is_some_and(|it| it.is_up && !it.failed.contains(&key))
    }

    /// Where Kafka's clients reach a node, as it last said.
    pub fn kafka_address(&self, id: NodeId) -> Option<&Arc<str>> {
        match id == self.id {
            true => self.kafka.as_ref(),
            false => self.peers.get(&id)?.kafka.as_ref(),
        }
    }

    /// Whether the node has come up since [`Self::changes`] gave `changes`.
    pub fn has_returned_since(&self, id: NodeId, changes: u64) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.up_at_change > changes)
    }

    /// For how long this node has found the other down.
    pub fn down_for(&self, id: NodeId) -> Option<Duration> {
        let peer = self.peers.get(&id).filter(|peer| !peer.is_up)?;
        Some(self.now.saturating_sub(peer.down_since))
    }

    pub fn heartbeat(&self, to: NodeId, failed: &BTreeSet<LogKey>) -> Heartbeat {
        Heartbeat {
            from: self.id,
            run: self.run,
            hears: self.peers.get(&to).and_then(|peer| peer.run),
            failed: failed.iter().take(MAX_LISTED).copied().collect(),
            kafka: self.kafka.clone(),
        }
    }

    pub fn on_heartbeat(&mut self, now: Duration, heartbeat: Heartbeat) -> News {
        self.now = self.clock.advance(now);
        let Some(peer) = self.peers.get_mut(&heartbeat.from) else { return News::default() };
        let is_new = peer.run.replace(heartbeat.run) != Some(heartbeat.run);
        let is_up = heartbeat.hears == Some(self.run);
        let has_changed = peer.is_up != is_up || is_up && is_new;
        let replicas: Vec<_> =
            peer.failed.symmetric_difference(&heartbeat.failed).copied().collect();
        self.changes += u64::from(has_changed || !replicas.is_empty());
        if has_changed {
            (peer.up_at_change, peer.down_since) = (self.changes, self.now);
        }
        (peer.is_up, peer.heard_at, peer.failed) = (is_up, self.now, heartbeat.failed);
        peer.kafka = heartbeat.kafka;
        News { has_changed, is_new, replicas }
    }

    /// Takes the news that a large message is crossing the link, which may hold heartbeats up.
    pub fn on_activity(&mut self, now: Duration, id: NodeId) {
        self.now = self.clock.advance(now);
        self.peers.get_mut(&id).into_iter().for_each(|peer| peer.heard_at = self.now);
    }

    /// Takes the node for dead until its next heartbeat. Returns whether it was up.
    pub fn on_lost(&mut self, id: NodeId) -> bool {
        let Some(peer) = self.peers.get_mut(&id) else { return false };
        peer.run = None;
        if peer.is_up {
            (peer.down_since, self.changes) = (self.now, self.changes + 1);
        }
        std::mem::take(&mut peer.is_up)
    }

    /// The nodes that have been silent for too long, and have not been taken for dead yet.
    pub fn overdue(&mut self, now: Duration) -> Vec<NodeId> {
        self.now = self.clock.advance(now);
        let is_overdue =
            |peer: &Peer| peer.run.is_some() && self.now - peer.heard_at > self.timeout;
        self.peers.iter().filter(|(_, peer)| is_overdue(peer)).map(|(&id, _)| id).collect()
    }
}
