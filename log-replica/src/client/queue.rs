//! Appends that wait to be sent, in the order of their submission.
//!
//! Nothing in the queue can be in the log, so whatever leaves it unsent was surely not stored.
//! Small appends that meet here are merged into one batch.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Batch, Compression, Record};
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::Instant;

use super::ClientOptions;
use super::ticket::Outcome;
use crate::net::budget::Budget;
use crate::protocol::Ack;
use crate::runtime::{closed, deadline_in};

/// Merging stops at this size, so that one batch can be on the wire while another is being synced.
pub(super) const MERGED_BYTES: usize = 128 << 10;
/// Merged appends share a deadline, so theirs may differ by no more than this.
const DEADLINE_SLACK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    One(Record<'a>),
    Many(&'a Batch),
}

impl Payload<'_> {
    /// What it counts for in the queue, bookkeeping included.
    pub fn bytes(&self) -> usize {
        64 + match self {
            Self::One(record) => record.bytes(),
            Self::Many(batch) => batch.bytes(),
        }
    }
}

/// One batch on its way, with all who wait for it.
pub(super) struct Submission {
    pub batch: Batch,
    pub ack: Ack,
    pub timeout: Duration,
    pub deadline: Instant,
    /// Numbered by the caller rather than by this client.
    pub foreign: bool,
    pub outcome: Arc<Outcome>,
    /// Whether an attempt may have stored it.
    pub in_doubt: bool,
    pub takes_more: bool,
    room: OwnedSemaphorePermit,
}

impl Drop for Submission {
    fn drop(&mut self) {
        if !self.outcome.is_settled() {
            let message = "the client was closed while an append was on its way";
            let unknown = Error::new(ErrorKind::OutcomeUnknown, message);
            self.outcome.settle(Err(if self.in_doubt { unknown } else { closed() }));
        }
    }
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<Submission>,
    newest: Option<Arc<Outcome>>,
    /// Why nothing more is taken.
    stopped: Option<Error>,
}

pub(super) struct SendQueue {
    line: Mutex<Line>,
    pub room: Budget,
    pub arrived: Notify,
    pub stop_on_error: bool,
    /// The client's own choice, if it has made one.
    pub compression: Option<Compression>,
}

impl SendQueue {
    pub fn new(options: &ClientOptions) -> Self {
        let ClientOptions { queue_bytes, stop_on_error, compression, .. } = *options;
        let (line, arrived) = Default::default();
        Self { line, room: Budget::new(queue_bytes), arrived, stop_on_error, compression }
    }

    /// An empty queue for another log, which shares this one's room.
    pub fn beside(&self) -> Self {
        Self { line: Mutex::default(), room: self.room.clone(), arrived: Notify::new(), ..*self }
    }

    /// Returns the outcome to wait for, and the payload's place in its batch.
    pub fn push(
        &self,
        payload: Payload<'_>,
        ack: Ack,
        timeout: Duration,
        batch_limit: usize,
        room: OwnedSemaphorePermit,
    ) -> Result<(Arc<Outcome>, Range<u64>)> {
        let deadline = deadline_in(timeout);
        let (foreign, conditional) = match payload {
            Payload::One(_) => (false, false),
            Payload::Many(batch) => (batch.producer().is_some(), batch.if_next_offset().is_some()),
        };
        let is_compressed = matches!(payload, Payload::Many(batch) if batch.format() > 1);
        let plain = !foreign && !conditional && !is_compressed;
        let mut line = self.line.lock();
        if let Some(error) = &line.stopped {
            return Err(error.clone());
        }
        if let Some(last) = line.waiting.back_mut()
            && plain
            && last.takes_more
            && (last.ack, last.timeout) == (ack, timeout)
            && deadline < last.deadline + DEADLINE_SLACK
            && last.batch.bytes() + payload.bytes() <= MERGED_BYTES.min(batch_limit)
        {
            let start = last.batch.len() as u64;
            match payload {
                Payload::One(record) => last.batch.push(record),
                Payload::Many(batch) => last.batch.extend(batch),
            }
            last.room.merge(room);
            return Ok((last.outcome.clone(), start..last.batch.len() as u64));
        }
        let mut batch = Batch::new();
        match payload {
            Payload::One(record) => batch.push(record),
            Payload::Many(whole) => batch.clone_from(whole),
        }
        let (outcome, part) = (Outcome::new(), 0..batch.len() as u64);
        line.newest = Some(outcome.clone());
        line.waiting.push_back(Submission {
            batch,
            ack,
            timeout,
            deadline,
            foreign,
            outcome: outcome.clone(),
            in_doubt: false,
            takes_more: plain,
            room,
        });
        drop(line);
        self.arrived.notify_one();
        Ok((outcome, part))
    }

    pub fn pop_if(&self, ready: impl FnOnce(&Submission) -> bool) -> Option<Submission> {
        let mut line = self.line.lock();
        if line.waiting.front().is_some_and(ready) { line.waiting.pop_front() } else { None }
    }

    /// Takes back a submission that was refused.
    pub fn put_back(&self, mut submission: Submission) {
        (submission.in_doubt, submission.takes_more) = (false, false);
        let mut line = self.line.lock();
        match line.stopped.clone() {
            Some(error) => {
                drop(line);
                submission.outcome.settle(Err(error));
            }
            None => line.waiting.push_front(submission),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.line.lock().waiting.is_empty()
    }

    pub fn newest(&self) -> Option<Arc<Outcome>> {
        self.line.lock().newest.clone()
    }

    /// Removes the submissions that `pick` chooses.
    pub fn remove(&self, pick: impl Fn(&Submission) -> bool) -> VecDeque<Submission> {
        let mut line = self.line.lock();
        if !line.waiting.iter().any(&pick) {
            return VecDeque::new();
        }
        let (picked, kept) = line.waiting.drain(..).partition(pick);
        line.waiting = kept;
        picked
    }

    /// Fails a submission, and with `stop_on_error` all that come after it.
    pub fn fail(&self, submission: &Submission, error: Error) {
        if self.stop_on_error {
            let message = format!("not sent, because an earlier append failed: {error}");
            self.stop(Error::new(ErrorKind::Unavailable, message));
        }
        submission.outcome.settle(Err(error));
    }

    pub fn stop(&self, error: Error) {
        let mut line = self.line.lock();
        let error = line.stopped.get_or_insert(error).clone();
        let waiting = std::mem::take(&mut line.waiting);
        drop(line);
        for submission in waiting {
            submission.outcome.settle(Err(error.clone()));
        }
    }
}
