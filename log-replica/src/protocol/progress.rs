//! What a leader knows of one follower, and the stream of batches that it sends there.
//!
//! A fetch opens the stream and keeps it open. The leader then sends whatever it appends, without
//! being asked again, until a window's worth is unsynced at the follower. Heartbeats are messages
//! of their own, so that a driver can send them past a stream that is slow.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use log_core::{Offset, Position};

use super::bugs::Bug;
use super::catch_up::{Throttle, Upload};
use super::context::Context;
use super::in_sync::Lag;
use super::message::{Body, Condition, Entries, Fetch};
use super::record::{Identity, NodeId};

/// How many messages of the fetch size may be unsynced at a follower.
const WINDOW: usize = 8;

pub(super) struct Progress {
    pub id: NodeId,
    pub identity: Option<Identity>,
    /// A fetch under an older record was sent by an outsider, which has promised nothing.
    pub since_version: u64,
    /// What the follower has synced, counted only from the leader's marker on. A late report
    /// cannot be too high, since a follower cuts nothing of the current epoch.
    pub synced: Position,
    /// Whether it has lost what it had synced, as when an old copy of its directory is put back.
    pub has_forgotten: bool,
    pub received: Position,
    pub round: u64,
    /// The round of the last roll call. Until it has echoed that, it is reported as unreachable.
    pub owed_round: u64,
    pub wants_checkpoint: bool,
    pub condition: Condition,
    pub lag: Lag,
    pub stream: Option<Stream>,
    pub upload: Upload,
    pub throttle: Throttle,
    /// Whether a job is reading for this follower.
    pub is_reading: bool,
    /// After a failed read, when to try again.
    pub retry_at: Duration,
    /// When the follower last showed that it hears the leader.
    heard_at: Option<Duration>,
    fetched_at: Option<Duration>,
    sent_round: u64,
    sent_mark: Offset,
}

pub(super) struct Stream {
    pub session: u64,
    pub sent: Position,
    sent_at: Option<Duration>,
    in_flight: VecDeque<(Position, usize)>,
    in_flight_bytes: usize,
}

impl Stream {
    pub fn new(fetch: &Fetch) -> Self {
        Self {
            session: fetch.session,
            sent: fetch.received,
            sent_at: None,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
        }
    }

    pub fn on_fetch(&mut self, fetch: &Fetch) {
        self.sent = self.sent.max(fetch.received);
        while let Some(&(end, bytes)) = self.in_flight.front()
            && end <= fetch.synced
        {
            self.in_flight.pop_front();
            self.in_flight_bytes -= bytes;
        }
    }

    pub fn has_room(&self, cx: &Context) -> bool {
        self.in_flight_bytes < WINDOW * cx.config.fetch_bytes
    }
}

impl Progress {
    /// A follower that is presumed alive until it has had time to fetch.
    pub fn new(cx: &Context, id: NodeId, identity: Option<Identity>) -> Self {
        Self {
            id,
            identity,
            since_version: cx.group.version,
            synced: Position::default(),
            has_forgotten: false,
            received: Position::default(),
            round: 0,
            owed_round: 0,
            wants_checkpoint: false,
            condition: Condition::default(),
            lag: Lag::new(cx.now),
            stream: None,
            upload: Upload::default(),
            throttle: Throttle::new(cx.now),
            is_reading: false,
            retry_at: Duration::ZERO,
            heard_at: identity.map(|_| cx.now),
            fetched_at: None,
            sent_round: 0,
            sent_mark: Offset(0),
        }
    }

    pub fn on_fetch(&mut self, cx: &Context, fetch: &Fetch) {
        // A fetch alone proves nothing: the link may work in one direction only.
        if fetch.round > self.round || fetch.received > self.received {
            self.heard_at = Some(cx.now);
        }
        if fetch.round > self.round && fetch.synced.offset < self.synced.offset {
            tracing::warn!(follower = %self.id, "a follower has lost entries that it had synced");
            (self.synced, self.has_forgotten) = (Position::default(), true);
            self.lag = Lag::new(cx.now);
        }
        if fetch.round >= self.round {
            (self.condition, self.wants_checkpoint) = (fetch.condition, fetch.is_stranded);
        }
        self.fetched_at = Some(cx.now);
        self.round = self.round.max(fetch.round);
        self.received = fetch.received;
    }

    /// Takes the news that a large message is on its way to the follower, or from it. Heartbeats
    /// may be late on the link that it fills.
    pub fn on_transfer(&mut self, cx: &Context) {
        self.upload.on_transfer(cx.now);
        if self.is_polling(cx) {
            self.heard_at = Some(cx.now);
        }
    }

    pub fn has_fetched(&self) -> bool {
        self.fetched_at.is_some()
    }

    /// Whether the follower is alive and fetching, and has missed no roll call.
    pub fn is_present(&self, cx: &Context) -> bool {
        self.is_polling(cx) && self.is_alive(cx) && self.round >= self.owed_round
    }

    pub fn heard_within(&self, cx: &Context, time: Duration) -> bool {
        self.heard_at.is_some_and(|at| cx.since(at) < time)
    }

    /// Whether the follower and the leader hear each other.
    pub fn is_alive(&self, cx: &Context) -> bool {
        self.heard_within(cx, cx.config.failure_timeout) && !cx.unreachable.contains(&self.id)
    }

    /// Whether a fetch is waiting here.
    pub fn is_polling(&self, cx: &Context) -> bool {
        let is_recent = |at| cx.since(at) < cx.config.failure_timeout;
        self.fetched_at.is_some_and(is_recent) && !cx.unreachable.contains(&self.id)
    }

    /// Sends batches that continue the stream and end at `end`, with the mark and the round.
    pub fn send(&mut self, cx: &mut Context, round: u64, batches: Bytes, end: Position) {
        let Some(stream) = &mut self.stream else {
            return;
        };
        if !batches.is_empty() {
            stream.in_flight.push_back((end, batches.len()));
            stream.in_flight_bytes += batches.len();
        }
        let entries = Entries {
            session: stream.session,
            round,
            after: stream.sent,
            batches,
            has_marker: end.epoch != stream.sent.epoch,
            mark: cx.mark,
            applied: cx.group_applied,
        };
        (stream.sent, stream.sent_at, self.sent_mark) = (end, Some(cx.now), cx.mark);
        cx.send(self.id, Body::Entries(entries));
    }

    /// Tells the follower of a new round, and of a new mark unless batches have just carried it.
    pub fn send_news(&mut self, cx: &mut Context, round: u64) {
        if let Some(stream) = &self.stream {
            // A follower learns that a message of the stream was lost only from the next one.
            let is_quiet = stream.sent_at.is_none_or(|at| cx.since(at) >= cx.config.heartbeat());
            if is_quiet || cx.mark > self.sent_mark {
                self.send(cx, round, Bytes::new(), stream.sent);
            }
        }
        if round > self.sent_round && !cx.config.planted(Bug::BeatBehindEntries) {
            self.sent_round = round;
            cx.send(self.id, Body::Beat { round });
        }
    }
}
