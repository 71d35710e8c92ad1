//! The appends that a leader has taken and not yet answered.
//!
//! An append is refused as *unavailable* only before anything is stored. Once it is in the log,
//! the only answers are its offsets or *outcome unknown*.
//!
//! Most batches go into the log's write queue at once. One that needs the disk for that, to roll a
//! segment say, is put there by a job, and those behind it wait their turn.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use log_core::{Batch, Offset, Producer};
use log_segment::{Error, ErrorKind};

use super::read_index::{Query, ReadIndex};
use crate::protocol::action::{Ack, Refusal, Reply, RequestId};
use crate::protocol::bugs::Bug;
use crate::protocol::context::Context;
use crate::protocol::job::Write;
use crate::protocol::storage::Placed;

/// The most appends that may wait, whatever their size.
const MAX_WAITING: usize = 1 << 18;

/// How long a Kafka producer's first batch may still be on its way to the leader before. Its clients
/// wait 30 s for an answer.
const FIRST_BATCH_PATIENCE: Duration = Duration::from_secs(45);

/// An append that has been accepted and is not in the log yet.
#[derive(Clone, Copy)]
struct Accepted {
    id: RequestId,
    ack: Ack,
    pipelined: bool,
    bytes: usize,
}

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
        // Only bytes push a batch out again, so those without any would pile up.
        if bytes > 0 {
            self.batches.push_back((end, bytes));
            self.bytes += bytes;
        }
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
    queue: VecDeque<(Accepted, Batch)>,
    /// The append whose batch a job is putting into the log.
    submitting: Option<Accepted>,
    /// The bytes of all that is queued or being submitted.
    accepted_bytes: usize,
    /// Whether a job has just ended. The next one lets a sync go first, or none might ever run.
    yields_to_sync: bool,
    /// Each ordered by the offset that it waits for.
    for_commit: VecDeque<Waiting>,
    for_sync: VecDeque<Waiting>,
    uncommitted: Tail,
    recent: Tail,
    /// The bytes appended in this epoch, and when the last came.
    total_bytes: u64,
    appended_at: Option<Duration>,
    leads_since: Duration,
}

impl Appends {
    pub fn new(cx: &Context) -> Self {
        let end = cx.log.position().offset;
        Self {
            queue: VecDeque::new(),
            submitting: None,
            accepted_bytes: 0,
            yields_to_sync: false,
            for_commit: VecDeque::new(),
            for_sync: VecDeque::new(),
            uncommitted: Tail::new(end),
            recent: Tail::new(end),
            total_bytes: 0,
            appended_at: None,
            leads_since: cx.now,
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Whether every append that has been accepted is in the log.
    pub fn are_all_stored(&self) -> bool {
        self.queue.is_empty() && self.submitting.is_none()
    }

    pub fn are_all_answered(&self) -> bool {
        self.are_all_stored() && self.for_commit.is_empty() && self.for_sync.is_empty()
    }

    /// Gives back the memory that a burst has left in the queues.
    pub fn shrink(&mut self) {
        self.recent.shorten(|_, _| true);
        self.queue.shrink_to_fit();
        self.for_commit.shrink_to_fit();
        self.for_sync.shrink_to_fit();
        self.uncommitted.batches.shrink_to_fit();
        self.recent.batches.shrink_to_fit();
    }

    /// Whether the batches from `offset` on are so new that sending them is no catching up.
    pub fn is_recent(&self, offset: Offset) -> bool {
        offset >= self.recent.start
    }

    /// Whether appends are arriving and being committed, so that catching up could slow them.
    pub fn are_flowing(&self, cx: &Context) -> bool {
        let is_stuck = |oldest: &Waiting| cx.since(oldest.since) > cx.config.failure_timeout;
        let is_recent = |at| cx.since(at) < cx.config.failure_timeout;
        self.appended_at.is_some_and(is_recent) && !self.for_commit.front().is_some_and(is_stuck)
    }

    /// Queues an append, unless too many are waiting. [`Self::submit`] takes it further.
    pub fn accept(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        mut batch: Batch,
        ack: Ack,
        pipelined: bool,
    ) {
        if self.uncommitted.bytes + self.accepted_bytes >= cx.config.max_pending_bytes
            || self.queue.len() + self.for_commit.len() + self.for_sync.len() >= MAX_WAITING
        {
            let message = "too many appends are waiting to be committed";
            return cx.refuse(id, ErrorKind::Unavailable, message);
        }
        if cx.config.planted(Bug::ForgetProducers)
            && let Some(mut producer) = batch.producer()
        {
            producer.id ^= cx.epoch().0 << 32;
            batch.set_producer(producer);
        }
        self.accepted_bytes += batch.bytes();
        self.queue.push_back((Accepted { id, ack, pipelined, bytes: batch.bytes() }, batch));
    }

    /// Puts the queued batches into the log, in order, until one has to wait for the disk.
    pub fn submit(&mut self, cx: &mut Context, read_index: &mut ReadIndex) {
        while cx.failure().is_none()
            && let Some((append, result)) = self.submit_next(cx)
        {
            self.on_outcome(cx, read_index, append, result);
        }
    }

    /// Takes the result of the job that had a batch.
    pub fn on_submitted(
        &mut self,
        cx: &mut Context,
        read_index: &mut ReadIndex,
        result: Result<Placed, Error>,
    ) {
        if let Some(append) = self.submitting.take() {
            self.yields_to_sync = true;
            self.on_outcome(cx, read_index, append, result);
        }
    }

    fn on_outcome(
        &mut self,
        cx: &mut Context,
        read_index: &mut ReadIndex,
        append: Accepted,
        result: Result<Placed, Error>,
    ) {
        self.accepted_bytes -= append.bytes;
        if !matches!(result, Ok(Placed { duplicate: true, .. })) {
            cx.note_write(&result);
        }
        let (id, error) = match result {
            Ok(placed) => return self.on_placed(cx, append, placed),
            Err(error) => (append.id, error),
        };
        match error.kind() {
            _ if cx.failure().is_some() => {
                let message = format!("the append may or may not have been stored: {error}");
                cx.refuse(id, ErrorKind::OutcomeUnknown, message);
            }
            // A client takes these as final. But they were judged by this node's log, which is
            // stale if it has been deposed.
            ErrorKind::Conflict | ErrorKind::ProducerExpired => {
                let end = cx.log.position().offset;
                read_index.add(cx, id, Query::Refusal(error, end));
            }
            // The table of producers lacks the damaged batches, so a retry could be stored twice.
            ErrorKind::Damaged => cx.refuse(id, ErrorKind::Unavailable, error.to_string()),
            _ => cx.reply(id, Err(Refusal::Error(error))),
        }
    }

    /// Whether a batch has to wait for an earlier one of its producer's.
    fn is_early(&self, cx: &Context, append: &Accepted, batch: &Batch) -> bool {
        let Some(Producer { id, sequence }) = batch.producer() else { return false };
        let Some(kafka) = batch.kafka_producer() else {
            return append.pipelined && cx.log.last_sequence(id) < Some(sequence.saturating_sub(1));
        };
        // The log checks the order itself once it holds a batch of this producer's. Before that it
        // takes any number, since it may have forgotten the producer, or be a topic made again.
        let has_just_taken_over =
            cx.epoch().0 > 1 && cx.since(self.leads_since) < FIRST_BATCH_PATIENCE;
        (append.pipelined || kafka.base_sequence > 0 && has_just_taken_over)
            && cx.log.last_sequence(id).is_none()
    }

    /// Moves the first queued batch towards the log. Returns it once it is in, or is refused.
    fn submit_next(&mut self, cx: &mut Context) -> Option<(Accepted, Result<Placed, Error>)> {
        let (append, batch) = self.queue.front().filter(|_| !cx.is_rewriting())?;
        let result = match self.is_early(cx, append, batch) {
            true => {
                let message = "the producer's previous batch is not stored yet";
                Some(Err(Error::new(ErrorKind::Unavailable, message)))
            }
            false => cx.log.try_submit(batch).transpose(),
        };
        let is_sync_due = self.yields_to_sync && cx.log.synced() < cx.log.position();
        if result.is_none() && (is_sync_due || !cx.can_write()) {
            self.yields_to_sync = false;
            return None;
        }
        let (append, batch) = self.queue.pop_front()?;
        if result.is_none() {
            self.submitting = Some(append);
            cx.write(Write::Submit(batch));
        }
        Some((append, result?))
    }

    /// Makes an append wait for its answer, now that its batch is in the log.
    fn on_placed(&mut self, cx: &mut Context, append: Accepted, placed: Placed) {
        let (Accepted { id, ack, bytes, .. }, Placed { offsets, duplicate }) = (append, placed);
        if duplicate {
            cx.counters.duplicates += 1;
        } else {
            cx.counters.appends += 1;
            self.uncommitted.push(offsets.end, bytes);
            self.recent.push(offsets.end, bytes);
            self.recent.shorten(|_, bytes| bytes > 2 * cx.config.fetch_bytes);
            self.total_bytes += bytes as u64;
            self.appended_at = Some(cx.now);
        }
        let queue = match ack {
            Ack::Committed => &mut self.for_commit,
            Ack::Leader => &mut self.for_sync,
        };
        let place = queue.partition_point(|waiting| waiting.offsets.end <= offsets.end);
        queue.insert(place, Waiting { id, offsets, duplicate, since: cx.now });
    }

    /// Answers the appends that are synced here, and those below `committed` that waited for more.
    pub fn answer(&mut self, cx: &mut Context, committed: Option<Offset>) {
        answer_up_to(cx, &mut self.for_sync, cx.log.synced().offset);
        if let Some(committed) = committed {
            answer_up_to(cx, &mut self.for_commit, committed);
        }
        self.uncommitted.shorten(|end, _| Some(end) <= committed);
    }

    pub fn abandon(self, cx: &mut Context) {
        let stored = self.for_commit.iter().chain(&self.for_sync).map(|waiting| waiting.id);
        for id in stored.chain(self.submitting.map(|append| append.id)) {
            cx.refuse(
                id,
                ErrorKind::OutcomeUnknown,
                "the leader stepped down before the append was committed: it may or may not \
                 have been stored",
            );
        }
        for (append, _) in self.queue {
            cx.reply(append.id, Err(Refusal::NotLeader { leader: None }));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_appends_leave_nothing_behind() {
        let mut tail = Tail::new(Offset(7));
        (0..1000).for_each(|_| tail.push(Offset(7), Batch::new().bytes()));
        assert_eq!(tail.batches.len(), 0);
    }
}
