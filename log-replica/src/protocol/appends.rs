//! The appends that a leader has taken and not yet answered.
//!
//! An append is refused as *unavailable* only before anything is stored. Once it is in the log,
//! the only answers are its offsets or *outcome unknown*.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use log_core::{Batch, Offset};
use log_segment::{Error, ErrorKind};

use super::action::{Ack, Refusal, Reply, RequestId};
use super::bugs::Bug;
use super::context::Context;
use super::leader::Leader;
use super::record::NodeId;

/// The most appends that may wait, whatever their size.
const MAX_WAITING: usize = 1 << 18;

struct Waiting {
    id: RequestId,
    offsets: Range<Offset>,
    duplicate: bool,
    since: Duration,
}

/// The sizes of a run of batches that ends where the log does.
struct Tail {
    start: Offset,
    batches: VecDeque<(Offset, usize)>,
    bytes: usize,
}

impl Tail {
    fn new(start: Offset) -> Self {
        Self { start, batches: VecDeque::new(), bytes: 0 }
    }

    fn push(&mut self, end: Offset, bytes: usize) {
        self.batches.push_back((end, bytes));
        self.bytes += bytes;
    }

    /// Drops batches from the front while `goes(end, bytes of the run)` holds.
    fn shorten(&mut self, goes: impl Fn(Offset, usize) -> bool) {
        while let Some(&(end, bytes)) = self.batches.front()
            && goes(end, self.bytes)
        {
            self.batches.pop_front();
            self.start = end;
            self.bytes -= bytes;
        }
    }
}

pub(super) struct Appends {
    /// Each ordered by the offset that it waits for.
    for_commit: VecDeque<Waiting>,
    for_sync: VecDeque<Waiting>,
    uncommitted: Tail,
    recent: Tail,
    /// The bytes appended in this epoch, and when the last came.
    pub total_bytes: u64,
    appended_at: Option<Duration>,
}

impl Appends {
    pub fn new(cx: &Context) -> Self {
        let end = cx.log.position().offset;
        Self {
            for_commit: VecDeque::new(),
            for_sync: VecDeque::new(),
            uncommitted: Tail::new(end),
            recent: Tail::new(end),
            total_bytes: 0,
            appended_at: None,
        }
    }

    /// Whether the batches from `offset` on are so new that reading them cannot block.
    pub fn is_recent(&self, offset: Offset) -> bool {
        offset >= self.recent.start
    }

    /// Whether appends are arriving and being committed, so that catching up could slow them.
    pub fn are_flowing(&self, cx: &Context) -> bool {
        let is_stuck = |oldest: &Waiting| cx.since(oldest.since) > cx.config.failure_timeout;
        let is_recent = |at| cx.since(at) < cx.config.failure_timeout;
        self.appended_at.is_some_and(is_recent) && !self.for_commit.front().is_some_and(is_stuck)
    }

    fn store(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        batch: &Batch,
        ack: Ack,
    ) -> Result<(), Error> {
        let result = cx.log.submit(batch);
        if !matches!(result, Ok((_, true))) {
            cx.note_write(&result);
        }
        let (offsets, duplicate) = match result {
            Ok(stored) => stored,
            Err(error) if cx.failure.is_some() => {
                let message = format!("the append may or may not have been stored: {error}");
                return Err(Error::new(ErrorKind::OutcomeUnknown, message));
            }
            Err(error) => return Err(error),
        };
        if duplicate {
            cx.counters.duplicates += 1;
        } else {
            cx.counters.appends += 1;
            self.uncommitted.push(offsets.end, batch.bytes());
            self.recent.push(offsets.end, batch.bytes());
            self.recent.shorten(|_, bytes| bytes > 2 * cx.config.fetch_bytes);
            self.total_bytes += batch.bytes() as u64;
            self.appended_at = Some(cx.now);
        }
        let queue = match ack {
            Ack::Committed => &mut self.for_commit,
            Ack::Leader => &mut self.for_sync,
        };
        let place = queue.partition_point(|waiting| waiting.offsets.end <= offsets.end);
        let waiting = Waiting { id, offsets, duplicate, since: cx.now };
        queue.insert(place, waiting);
        Ok(())
    }

    pub fn answer(&mut self, cx: &mut Context, is_established: bool) {
        answer_up_to(cx, &mut self.for_sync, cx.log.synced().offset);
        if is_established {
            answer_up_to(cx, &mut self.for_commit, cx.mark);
        }
        self.uncommitted.shorten(|end, _| end <= cx.mark);
    }

    pub fn abandon(&mut self, cx: &mut Context) {
        for waiting in self.for_commit.drain(..).chain(self.for_sync.drain(..)) {
            cx.refuse(
                waiting.id,
                ErrorKind::OutcomeUnknown,
                "the leader stepped down before the append was committed: it may or may not \
                 have been stored",
            );
        }
    }
}

fn answer_up_to(cx: &mut Context, queue: &mut VecDeque<Waiting>, end: Offset) {
    let ready = queue.partition_point(|waiting| waiting.offsets.end <= end);
    for waiting in queue.drain(..ready) {
        let reply = Reply::Appended { offsets: waiting.offsets, duplicate: waiting.duplicate };
        cx.reply(waiting.id, Ok(reply));
    }
}

impl Leader {
    pub fn append(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        mut batch: Batch,
        ack: Ack,
        pipelined: bool,
    ) {
        if cx.config.planted(Bug::ForgetProducers)
            && let Some(mut producer) = batch.producer()
        {
            producer.id ^= cx.epoch().0 << 32;
            batch.set_producer(producer);
        }
        let checked = self.check_append(cx, &batch, pipelined);
        let Err(error) = checked.and_then(|()| self.appends.store(cx, id, &batch, ack)) else {
            return;
        };
        match error.kind() {
            // These are final, and judge by a log that is stale if this node has been deposed.
            ErrorKind::Conflict | ErrorKind::ProducerExpired => self.confirm(cx, id, Some(error)),
            // The producer table has a hole until the repair is done.
            ErrorKind::Damaged => cx.refuse(id, ErrorKind::Unavailable, error.to_string()),
            _ => cx.reply(id, Err(Refusal::Error(error))),
        }
    }

    fn check_append(&self, cx: &Context, batch: &Batch, pipelined: bool) -> Result<(), Error> {
        let unavailable = |message: String| Err(Error::new(ErrorKind::Unavailable, message));
        let record = cx.record();
        let follower = |id: NodeId| self.followers.get(&id);
        let alive = || {
            let voters = record.seats().filter(|&id| record.is_voter(id));
            voters.filter(|&id| follower(id).is_none_or(|f| f.is_alive(cx)))
        };
        let (count, needed) = (alive().count(), record.quorum());
        if count < needed {
            return unavailable(format!(
                "only {count} of the {needed} replicas that a commit needs are available"
            ));
        }
        let end = cx.log.position();
        let is_stuck = |id| follower(id).is_some_and(|f| f.condition.full && f.received < end);
        if alive().filter(|&id| !is_stuck(id)).count() < needed {
            return Err(Error::new(
                ErrorKind::Full,
                "too many replicas have full disks to commit: trim the log or make room",
            ));
        }
        let appends = &self.appends;
        if appends.uncommitted.bytes >= cx.config.max_pending_bytes
            || appends.for_commit.len() + appends.for_sync.len() >= MAX_WAITING
        {
            return unavailable("too many appends are waiting to be committed".into());
        }
        if let Some(producer) = batch.producer().filter(|_| pipelined)
            && cx.log.last_sequence(producer.id) < Some(producer.sequence.saturating_sub(1))
        {
            return unavailable("the producer's previous batch is not stored yet".into());
        }
        Ok(())
    }
}
