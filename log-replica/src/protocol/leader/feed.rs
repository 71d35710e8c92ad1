//! All that a leader sends to one follower: batches, a snapshot if it needs one, and heartbeats.
//!
//! A fetch opens a stream of batches and keeps it open. The leader then sends whatever it appends,
//! without being asked again, until a window's worth is unsynced at the follower. Heartbeats are
//! messages of their own, so that a driver can send them past a stream that is slow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_core::{Offset, Position};
use log_segment::{Error, ErrorKind};

use super::appends::Appends;
use super::throttle::Throttle;
use super::upload::Upload;
use crate::protocol::bugs::Bug;
use crate::protocol::context::Context;
use crate::protocol::history::Relation;
use crate::protocol::job::Work;
use crate::protocol::message::{Body, Entries, Fetch, SnapshotChunk};
use crate::protocol::record::NodeId;
use crate::protocol::snapshot::OpenSnapshot;

/// How many messages of the fetch size may be unsynced at a follower.
pub(crate) const WINDOW: usize = 8;

struct Stream {
    session: u64,
    sent: Position,
    sent_at: Option<Duration>,
    /// Where each message that is not synced yet ends, and its size.
    in_flight: VecDeque<(Position, usize)>,
    in_flight_bytes: usize,
}

impl Stream {
    fn new(fetch: &Fetch) -> Self {
        let (session, sent) = (fetch.session, fetch.received);
        Self { session, sent, sent_at: None, in_flight: VecDeque::new(), in_flight_bytes: 0 }
    }

    fn on_fetch(&mut self, fetch: &Fetch) {
        self.sent = self.sent.max(fetch.received);
        while let Some(&(end, bytes)) = self.in_flight.front()
            && end <= fetch.synced
        {
            self.in_flight.pop_front();
            self.in_flight_bytes -= bytes;
        }
    }
}

pub(super) struct Feed {
    to: NodeId,
    stream: Option<Stream>,
    upload: Upload,
    throttle: Throttle,
    /// Whether a job is reading for this follower.
    is_reading: bool,
    /// After a failed read, when to try again.
    retry_at: Duration,
    sent_round: u64,
    sent_mark: Offset,
}

impl Feed {
    pub fn new(now: Duration, to: NodeId) -> Self {
        Self {
            to,
            stream: None,
            upload: Upload::default(),
            throttle: Throttle::new(now),
            is_reading: false,
            retry_at: Duration::ZERO,
            sent_round: 0,
            sent_mark: Offset(0),
        }
    }

    pub fn is_sending_snapshot(&self) -> bool {
        self.upload.is_active()
    }

    /// Takes a fetch, and how its position relates to the leader's log. Returns whether the stream
    /// is open, which means that the follower's log is a prefix of the leader's.
    pub fn on_fetch(&mut self, cx: &mut Context, fetch: &Fetch, relation: Relation) -> bool {
        self.stream.take_if(|stream| stream.session != fetch.session);
        let is_too_short = match relation {
            Relation::Prefix => self.upload.is_needed_by(fetch),
            Relation::Forgotten => true,
            Relation::Diverged(at) => {
                cx.send(self.to, Body::Diverged { of: fetch.received, at });
                return false;
            }
        };
        match is_too_short || fetch.is_stranded {
            true => self.upload.request(cx, fetch),
            false => self.upload = Upload::default(),
        }
        if !is_too_short {
            self.stream.get_or_insert_with(|| Stream::new(fetch)).on_fetch(fetch);
        }
        !is_too_short
    }

    pub fn on_activity(&mut self, now: Duration) {
        self.upload.on_activity(now);
    }

    /// Sends what the follower lacks, then the mark and the round if those are news.
    pub fn advance(&mut self, cx: &mut Context, appends: &Appends, round: u64) {
        self.send_missing(cx, appends, round);
        if let Some(stream) = &self.stream {
            // A follower learns that a message of the stream was lost only from the next one.
            let is_quiet = stream.sent_at.is_none_or(|at| cx.since(at) >= cx.config.heartbeat());
            if is_quiet || cx.mark() > self.sent_mark {
                self.send(cx, round, Bytes::new(), stream.sent);
            }
        }
        if round > self.sent_round && !cx.config.planted(Bug::BeatBehindEntries) {
            self.sent_round = round;
            cx.send(self.to, Body::Heartbeat { round });
        }
    }

    /// Sends batches or starts a read, as far as the window and the throttle allow.
    fn send_missing(&mut self, cx: &mut Context, appends: &Appends, round: u64) {
        let (max_bytes, end) = (cx.config.fetch_bytes, cx.log.position());
        while !self.is_reading && self.retry_at <= cx.now {
            if self.upload.is_requested() && self.throttle.allows(cx, appends) {
                self.is_reading = true;
                return self.upload.read(cx, self.to);
            }
            let Some(stream) = &self.stream else { return };
            let after = stream.sent;
            if after >= end || stream.in_flight_bytes >= WINDOW * max_bytes {
                return;
            }
            let is_recent = after.epoch == end.epoch && appends.is_recent(after.offset);
            if is_recent && let Some(read) = cx.log.read_recent(after, max_bytes) {
                self.deliver(cx, round, after, Ok(read));
            } else if is_recent || after.offset >= cx.mark() || self.throttle.allows(cx, appends) {
                self.is_reading = true;
                cx.start(Work::Read { epoch: end.epoch, peer: self.to, after, max_bytes });
            } else {
                return;
            }
        }
    }

    /// Takes the batches that a job has read after a position, and the position after them.
    pub fn on_read(
        &mut self,
        cx: &mut Context,
        round: u64,
        after: Position,
        result: Result<(Bytes, Position), Error>,
    ) {
        self.is_reading = false;
        if self.stream.as_ref().is_some_and(|stream| stream.sent == after) {
            self.deliver(cx, round, after, result);
        }
    }

    pub fn on_chunk_read(
        &mut self,
        cx: &mut Context,
        result: Result<(Arc<OpenSnapshot>, SnapshotChunk), Error>,
    ) {
        self.is_reading = false;
        match result {
            Ok((snapshot, chunk)) => {
                self.upload.on_read(cx.now, Some(snapshot));
                self.throttle.spend(chunk.bytes.len());
                cx.send(self.to, Body::Snapshot(chunk));
            }
            Err(error) => {
                tracing::warn!(follower = %self.to, %error, "cannot read the checkpoint");
                self.upload.on_read(cx.now, None);
                self.retry_at = cx.now + cx.config.failure_timeout;
            }
        }
    }

    fn deliver(
        &mut self,
        cx: &mut Context,
        round: u64,
        after: Position,
        result: Result<(Bytes, Position), Error>,
    ) {
        match result {
            Ok((batches, end)) if end > after => {
                self.throttle.spend(batches.len());
                self.send(cx, round, batches, end);
            }
            Err(error) if error.kind() == ErrorKind::Gone => {
                self.stream = None;
                self.upload.require(after);
            }
            other => {
                if let Err(error) = other {
                    tracing::warn!(follower = %self.to, %error, "cannot read for a follower");
                }
                cx.damages.refresh(&*cx.log);
                self.retry_at = cx.now + cx.config.heartbeat();
            }
        }
    }

    /// Sends batches that continue the stream and end at `end`, with the mark and the round.
    fn send(&mut self, cx: &mut Context, round: u64, batches: Bytes, end: Position) {
        let Some(stream) = &mut self.stream else { return };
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
            mark: cx.mark(),
            applied: cx.limits.applied_by_all,
        };
        (stream.sent, stream.sent_at, self.sent_mark) = (end, Some(cx.now), cx.mark());
        cx.send(self.to, Body::Entries(entries));
    }
}
