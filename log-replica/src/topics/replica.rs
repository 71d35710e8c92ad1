//! One replica whose protocol runs: what it knows of its peers, how it follows its topic's target,
//! and when it may do without a timer.

use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset};
use log_segment::Error;

use super::liveness::Liveness;
use super::records::{Label, LogKey, Topic, decode};
use crate::protocol::partition_store::PartitionStore;
use crate::protocol::{
    self, Action, Bug, ClusterRecord, Identity, Member, NodeId, Request, RequestId, Supervised,
    VersionedRecord,
};

/// The id of the requests that a replica makes of itself.
const OWN_REQUEST: RequestId = RequestId(u64::MAX);

/// Whether a replica needs a timer.
pub(super) enum Rest {
    Awake(Duration),
    /// Nothing is left to do.
    Asleep,
    /// It gets nowhere, and is to try again later.
    Stalled,
}

pub(super) struct Replica {
    pub key: LogKey,
    pub store: PartitionStore,
    pub identity: Identity,
    pub topic: Arc<Topic>,
    /// The one in its directory. It is newer than the topic's only if the coordinator has gone back.
    pub label: Label,
    id: NodeId,
    protocol: Supervised,
    /// How many jobs are out.
    pub jobs: usize,
    /// When its log was last needed.
    pub used_at: Duration,
    /// Whether the protocol has stopped, so that it only waits for its jobs.
    pub has_stopped: bool,
    requests: usize,
    is_moving: bool,
    /// After a step of a move has failed, when to try the next.
    moves_at: Duration,
    is_retiring: bool,
    has_timer: bool,
    /// Since when it has been awake with no work to show for it.
    idle_since: Option<Duration>,
    /// The count of changes to the liveness that the protocol knows of.
    peers_as_of: u64,
    published: (Option<NodeId>, Epoch, (Offset, Offset)),
    span: tracing::Span,
}

impl Replica {
    pub fn new(
        config: protocol::Config,
        key: LogKey,
        topic: Arc<Topic>,
        (store, saved): (PartitionStore, protocol::partition_store::Saved),
        seed: u64,
        now: Duration,
    ) -> Self {
        let span = tracing::warn_span!("partition", name = %format_args!("{}/{}", topic.label.name, key.index));
        let (id, identity) = (config.id, saved.identity);
        let label = decode(&saved.label).expect("the job that opened it has read or written this");
        Self {
            protocol: span.in_scope(|| Supervised::new(config, &store, saved, seed, now)),
            key,
            store,
            identity,
            topic,
            label,
            id,
            jobs: 0,
            used_at: now,
            has_stopped: false,
            requests: 0,
            is_moving: false,
            moves_at: Duration::ZERO,
            is_retiring: false,
            has_timer: false,
            idle_since: None,
            peers_as_of: 0,
            published: Default::default(),
            span,
        }
    }

    pub fn protocol(&self) -> &Supervised {
        &self.protocol
    }

    pub fn versioned(&self) -> &VersionedRecord {
        self.protocol.record().expect("a partition has a record from its start")
    }

    pub fn record(&self) -> &ClusterRecord {
        &self.versioned().record
    }

    pub fn is_awake(&self) -> bool {
        self.has_timer
    }

    /// Gives the protocol an input, after all that it has missed.
    pub fn input(
        &mut self,
        now: Duration,
        liveness: &Liveness,
        input: impl FnOnce(&mut Supervised),
    ) {
        if !self.has_timer {
            self.protocol.resume(now);
        }
        if self.peers_as_of != liveness.changes() {
            self.tell_peers(now, liveness);
        }
        self.span.in_scope(|| input(&mut self.protocol));
    }

    fn tell_peers(&mut self, now: Duration, liveness: &Liveness) {
        let peers: Vec<_> =
            self.record().members.keys().copied().filter(|&id| id != self.id).collect();
        for id in peers {
            let has_returned = liveness.has_returned_since(id, self.peers_as_of);
            self.protocol.handle_peer(now, id, liveness.has_replica_up(id, self.key), has_returned);
        }
        self.peers_as_of = liveness.changes();
    }

    /// Notes that something real has happened, which earns it more time awake.
    pub fn on_progress(&mut self) {
        self.idle_since = None;
    }

    pub fn request(&mut self, now: Duration, liveness: &Liveness, id: RequestId, request: Request) {
        self.requests += 1;
        self.on_progress();
        self.input(now, liveness, |protocol| protocol.handle_request(now, id, request));
    }

    pub fn halt(&mut self, now: Duration, liveness: &Liveness, cause: Error) {
        self.input(now, liveness, |protocol| protocol.halt(now, cause));
    }

    /// Has it pass leadership on and campaign no more.
    pub fn retire(&mut self, now: Duration, liveness: &Liveness) {
        if !std::mem::replace(&mut self.is_retiring, true) {
            self.is_moving = true;
            self.request(now, liveness, OWN_REQUEST, Request::HandOver);
        }
    }

    /// Whether it has retired, and waits to hear that its successor leads. It steps down before
    /// that, as soon as the successor campaigns.
    pub fn is_handing_over(&self) -> bool {
        self.is_retiring && self.is_moving
    }

    /// The protocol's next action that concerns the node.
    pub fn next_action(
        &mut self,
        now: Duration,
        liveness: &Liveness,
        config: &protocol::Config,
    ) -> Option<Action> {
        loop {
            match self.span.in_scope(|| self.protocol.poll_action()) {
                Some(Action::RecordChanged) => {
                    self.on_progress();
                    self.tell_peers(now, liveness);
                    return Some(Action::RecordChanged);
                }
                Some(Action::Reply { id: OWN_REQUEST, result }) => {
                    (self.requests, self.is_moving) = (self.requests - 1, false);
                    if result.is_err() {
                        self.moves_at = now + config.failure_timeout;
                    }
                }
                Some(action @ Action::Reply { .. }) => {
                    self.requests -= 1;
                    return Some(action);
                }
                Some(action) => return Some(action),
                None => {
                    let may_move = !self.is_moving && !self.is_retiring && now >= self.moves_at;
                    let step = may_move.then(|| self.next_step(liveness, config))??;
                    self.is_moving = true;
                    self.request(now, liveness, OWN_REQUEST, step);
                }
            }
        }
    }

    /// What a leader should do next to bring the members in line with the target. A voter that is
    /// sound goes only once every node of the target is a sound voter too.
    fn next_step(&self, liveness: &Liveness, config: &protocol::Config) -> Option<Request> {
        let (target, record) = (self.topic.target(self.key.index), self.record());
        if !self.protocol.is_leader() || target.is_empty() {
            return None;
        }
        let is_sound = |id: NodeId| self.protocol.is_sound(id);
        let is_hasty = config.planted(Bug::DropTooSoon);
        let may_go = |id| {
            let is_replaced = |id: &NodeId| is_sound(*id) || is_hasty;
            let has_no_seat = record.seats().all(|seat| seat != id);
            has_no_seat
                || target.iter().all(is_replaced)
                || !is_sound(id) && target.iter().all(|&id| record.is_voter(id))
        };
        let mut extra = record.members.keys().copied().filter(|id| !target.contains(id));
        if let Some(id) = extra.find(|&id| id != self.id && may_go(id)) {
            return Some(Request::RemoveMember { id });
        }
        let mut missing = target.iter().copied().filter(|id| !record.members.contains_key(id));
        if let Some(id) = missing.find(|&id| liveness.is_up(id)) {
            return Some(Request::AddMember { id, address: Member::by_id(id) });
        }
        // While the preferred node is down, whoever leads stays, unless it is to leave.
        let choices = if target.contains(&self.id) { &target[..1] } else { target };
        let to = choices.iter().copied().find(|&id| is_sound(id))?;
        (to != self.id).then_some(Request::TransferLeader { to })
    }

    /// Whether the leader, the epoch, the start or the mark has changed since the last call.
    pub fn has_news(&mut self) -> bool {
        let now = (self.protocol.leader(), self.record().epoch, self.store.bounds());
        std::mem::replace(&mut self.published, now) != now
    }

    /// Decides whether it keeps a timer. `patience` is how long it may be awake to no effect.
    pub fn rest(&mut self, now: Duration, patience: Duration) -> Rest {
        let is_quiet = self.protocol.is_quiet();
        if is_quiet || self.jobs > 0 || self.requests > 0 {
            self.on_progress();
        }
        let waits_to_move = self.moves_at > now;
        let is_stalled = !is_quiet && now >= *self.idle_since.get_or_insert(now) + patience;
        self.has_timer = !is_quiet && !is_stalled;
        match self.has_timer {
            true => Rest::Awake(self.protocol.poll_timeout()),
            false if is_stalled || waits_to_move => Rest::Stalled,
            false => Rest::Asleep,
        }
    }

    pub fn shrink(&mut self) {
        self.protocol.shrink();
    }
}
