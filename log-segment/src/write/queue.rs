//! What the appender keeps under its lock: the batches that have offsets but are not written yet,
//! and who is writing or waiting.

use std::ops::Range;
use std::sync::Arc;

use log_core::{Batch, BatchHeader, Epoch, LogId, Position};

use super::flusher::Flusher;
use super::journaled::Journaling;
use super::open_batch::OpenBatch;
use super::waiters::Waiters;
use crate::files::ClosedFile;
use crate::format::{Layout, LogKind, Point, Producers, Segment};
use crate::locks::Mutex;
use crate::segments::OpenSegment;

/// The active segment grows by steps that double within these bounds.
pub(super) const STEP: Range<u64> = 64 << 10..32 << 20;

/// The state of the task that flushes for those who do not wait on a thread of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlushTask {
    Off,
    /// It has a worker, and waits for a signal.
    Lingering,
    /// It will look at the queue again without being told.
    Running,
}

#[derive(Debug)]
pub(super) struct Queue {
    /// The active segment, with all that is queued.
    pub tail: Segment,
    pub epoch: Epoch,
    pub kind: LogKind,
    /// The newest format of batches that the manifest allows.
    pub format: u8,
    /// Changed only under the queue's lock. Its own is never held across a disk call.
    pub producers: Arc<Mutex<Producers>>,
    /// The active segment's file. `None` once the log is closed.
    pub open: Option<Arc<OpenSegment>>,
    /// How to find that file again, while the file cache has it closed. The queue is empty then.
    pub evicted: Option<ClosedFile>,
    /// Whether opening had to read past the end of the saved index.
    pub has_stale_index: bool,
    /// The end of `tail`, and its index points, that no flusher has taken yet.
    pub buffer: Vec<u8>,
    pub points: Vec<Point>,
    pub open_batch: OpenBatch,
    /// The size of the active segment's file, and by how much it grows next.
    pub allocated: u64,
    pub allocation_step: u64,
    /// Whoever takes this out writes the file, and nobody else does. `None` during a flush.
    pub flusher: Option<Flusher>,
    pub journaling: Journaling,
    pub waiters: Waiters,
    /// Someone wants the batches up to this number durable.
    pub sync_requested: u64,
    /// The flusher is delaying its sync until the batch with this number is queued. 0 if it is not.
    pub group_end: u64,
    pub flush_task: FlushTask,
    /// How many threads wait for the running flush to end.
    pub flush_waiters: usize,
    /// How many of those want exclusive use of the log. No other flush starts until they have it.
    pub exclusive_waiters: usize,
}

impl Queue {
    pub fn new(layout: &Layout, open: Arc<OpenSegment>, producers: Producers) -> Self {
        let tail = *layout.active();
        Self {
            tail,
            epoch: layout.history.last(),
            kind: layout.head.kind,
            format: layout.head.format(),
            producers: Arc::new(Mutex::new(producers)),
            open: Some(open),
            evicted: None,
            has_stale_index: false,
            buffer: Vec::new(),
            points: Vec::new(),
            open_batch: OpenBatch::default(),
            allocated: tail.bytes,
            allocation_step: STEP.start,
            flusher: Some(Flusher::new(&tail, 0)),
            journaling: Journaling::default(),
            waiters: Waiters::default(),
            sync_requested: 0,
            group_end: 0,
            flush_task: FlushTask::Off,
            flush_waiters: 0,
            exclusive_waiters: 0,
        }
    }

    pub fn position(&self) -> Position {
        Position::new(self.epoch, self.tail.next_offset)
    }

    pub fn may_flush(&self) -> bool {
        self.flusher.is_some() && self.exclusive_waiters == 0
    }

    #[inline]
    pub fn add_to_open_batch(&mut self, batch: &Batch, id: LogId, now: i64) {
        if self.open_batch.is_due(now) {
            self.seal_open_batch(id);
        }
        self.open_batch.add(batch, &mut self.tail, self.epoch, now);
    }

    /// Encodes the open batch into the buffer. This must come before any other use of the buffer.
    pub fn seal_open_batch(&mut self, id: LogId) {
        if let Some((before, header)) = self.open_batch.seal(id, self.epoch, &mut self.buffer) {
            self.tail = before;
            self.record(&header);
        }
    }

    /// Accounts for the batch that was just added to the buffer.
    #[inline]
    pub fn record(&mut self, header: &BatchHeader) {
        self.tail.add(header);
        if header.producer.is_some() || header.forgets_producers {
            self.producers.lock().add(header);
        }
        let end = Point::end_of(&self.tail);
        if end.is_due(header.length) {
            self.points.push(end);
        }
    }
}
