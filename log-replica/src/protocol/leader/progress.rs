//! What a leader knows of one follower: how far its log goes, and whether it is alive.

use std::time::Duration;

use log_core::{Offset, Position};

use super::lag::Lag;
use crate::protocol::context::Context;
use crate::protocol::message::{Fetch, Health};
use crate::protocol::record::{Identity, NodeId};

pub(in crate::protocol) struct Progress {
    id: NodeId,
    identity: Option<Identity>,
    /// The record that admitted it. Under an older one it was an outsider, which promises nothing.
    since_version: u64,
    /// Counted only from the leader's marker on. A late report cannot be too high, since a
    /// follower cuts nothing of the current epoch.
    synced: Position,
    received: Position,
    mark: Offset,
    has_forgotten: bool,
    /// The newest round that it has echoed.
    round: u64,
    /// The round of the last roll call. Until it has echoed that, it is reported as unreachable.
    owed_round: u64,
    health: Health,
    wants_checkpoint: bool,
    lag: Lag,
    /// When it last showed that it hears the leader.
    heard_at: Option<Duration>,
    fetched_at: Option<Duration>,
}

impl Progress {
    /// A follower that is presumed alive until it has had time to fetch.
    pub(super) fn new(cx: &Context, id: NodeId, identity: Option<Identity>) -> Self {
        Self {
            id,
            identity,
            since_version: cx.records.version(),
            synced: Position::default(),
            received: Position::default(),
            mark: Offset(0),
            has_forgotten: false,
            round: 0,
            owed_round: 0,
            health: Health::default(),
            wants_checkpoint: false,
            lag: Lag::new(cx.now),
            heard_at: identity.map(|_| cx.now),
            fetched_at: None,
        }
    }

    /// Takes a fetch that was sent under this version of the record. Returns whether it counts.
    pub(super) fn on_fetch(&mut self, cx: &Context, version: u64, fetch: &Fetch) -> bool {
        if version < self.since_version {
            return false;
        }
        // The link may work only from the follower to us. So a fetch is a sign of life only if it
        // shows that something of ours has arrived.
        if fetch.round > self.round || fetch.received > self.received {
            self.heard_at = Some(cx.now);
        }
        if fetch.round > self.round && fetch.synced.offset < self.synced.offset {
            tracing::warn!(follower = %self.id, "a follower has lost entries that it had synced");
            (self.synced, self.has_forgotten) = (Position::default(), true);
            self.lag = Lag::new(cx.now);
        }
        if fetch.round >= self.round {
            (self.health, self.wants_checkpoint) = (fetch.health, fetch.is_stranded);
        }
        self.fetched_at = Some(cx.now);
        self.round = self.round.max(fetch.round);
        (self.received, self.mark) = (fetch.received, fetch.mark);
        true
    }

    /// Takes a position of the leader's own epoch that the follower has synced.
    pub(super) fn on_synced(&mut self, cx: &Context, synced: Position) {
        self.synced = self.synced.max(synced);
        self.lag.on_synced(cx.now, self.synced, cx.log.position());
    }

    /// Takes the news that a large message is on its way to the follower, or from it. Heartbeats
    /// may be late on the link that it fills.
    pub(super) fn on_activity(&mut self, cx: &Context) {
        if self.is_polling(cx) {
            self.heard_at = Some(cx.now);
        }
    }

    pub(super) fn owe(&mut self, round: u64) {
        self.owed_round = round;
    }

    /// Takes the news that its node is back. It is presumed alive until it has had time to fetch.
    pub(super) fn on_reachable(&mut self, cx: &Context) {
        (self.heard_at, self.fetched_at) = (self.identity.map(|_| cx.now), None);
    }

    /// Whether it has confirmed the leader's position and mark, and needs nothing else.
    pub fn is_settled(&self, cx: &Context) -> bool {
        cx.record().counts(self.id)
            && self.is_present(cx)
            && self.is_close(cx)
            && self.synced == cx.log.position()
            && self.mark >= cx.mark()
            && Health { retiring: false, ..self.health }.is_fit()
            && !self.wants_checkpoint
    }

    /// Whether it has lost what it had synced, as when an old copy of its directory is put back.
    pub fn has_forgotten(&self) -> bool {
        self.has_forgotten
    }

    pub(super) fn on_demoted(&mut self) {
        self.has_forgotten = false;
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    /// `None` until a directory has been admitted under its id.
    pub fn identity(&self) -> Option<Identity> {
        self.identity
    }

    pub fn synced(&self) -> Position {
        self.synced
    }

    pub fn received(&self) -> Position {
        self.received
    }

    pub fn round(&self) -> u64 {
        self.round
    }

    pub fn health(&self) -> Health {
        self.health
    }

    pub fn wants_checkpoint(&self) -> bool {
        self.wants_checkpoint
    }

    /// How long ago the leader's log ended where this one does now, at most.
    pub fn lag(&self, cx: &Context) -> Duration {
        self.lag.time(cx.now)
    }

    /// Whether it has shown that it is less than `limit` behind.
    pub fn lags_less_than(&self, cx: &Context, limit: Duration) -> bool {
        self.lag.is_below(cx.now, limit)
    }

    pub fn has_fetched(&self) -> bool {
        self.fetched_at.is_some()
    }

    pub fn heard_within(&self, cx: &Context, time: Duration) -> bool {
        self.heard_at.is_some_and(|at| cx.since(at) < time)
    }

    /// Whether the follower and the leader hear each other.
    pub fn is_alive(&self, cx: &Context) -> bool {
        self.heard_within(cx, cx.config.silence()) && !cx.addresses.is_unreachable(self.id)
    }

    /// Whether a fetch is waiting here.
    pub fn is_polling(&self, cx: &Context) -> bool {
        let is_recent = |at| cx.since(at) < cx.config.silence();
        self.fetched_at.is_some_and(is_recent) && !cx.addresses.is_unreachable(self.id)
    }

    /// Whether it is alive and fetching, and has missed no roll call.
    pub fn is_present(&self, cx: &Context) -> bool {
        self.is_polling(cx) && self.is_alive(cx) && self.round >= self.owed_round
    }

    /// Whether it lacks entries that its full disk cannot take.
    pub fn is_out_of_room(&self, cx: &Context) -> bool {
        self.health.full && self.received < cx.log.position()
    }

    /// Whether it is able to store more.
    pub fn is_working(&self, cx: &Context) -> bool {
        self.is_alive(cx) && !self.health.hung && !self.is_out_of_room(cx)
    }

    pub fn keeps_up(&self, cx: &Context) -> bool {
        self.is_working(cx) && self.lag(cx) <= cx.config.max_lag
    }

    /// Whether commits can wait for it without being held up for long.
    pub fn is_close(&self, cx: &Context) -> bool {
        let limit = cx.config.max_lag.min(cx.config.failure_timeout);
        self.is_working(cx) && self.lags_less_than(cx, limit)
    }

    /// Whether it could take over as leader at short notice.
    pub fn can_succeed(&self, cx: &Context) -> bool {
        cx.record().counts(self.id)
            && self.health.is_fit()
            && self.is_alive(cx)
            && self.lag(cx) < cx.config.failure_timeout
    }
}
