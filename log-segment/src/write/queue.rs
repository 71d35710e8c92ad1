//! Gives batches their offsets, in call order, and queues their bytes.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};

use bytes::Bytes;
use log_core::{Batch, BatchHeader, EncodedBatch, Epoch, Offset, Position, Prepared};

use super::Writer;
use super::cached_file::ClosedFile;
use super::flush::{FlushTask, Flusher};
use super::loose::Loose;
use super::waiters::Waiters;
use crate::format::{Layout, Point, Producers, Role, Segment};
use crate::locks::Mutex;
use crate::options::millis;
use crate::read::OpenSegment;
use crate::store::Store;
use crate::{Damage, Error, ErrorKind, Result, SyncMode};

/// When appends do not wait for a sync, this much is gathered for each write.
const WRITE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Queue {
    /// The active segment, with all that is queued.
    pub tip: Segment,
    pub epoch: Epoch,
    pub role: Role,
    /// Changed only under the queue's lock. Its own is never held across a disk call.
    pub producers: Arc<Mutex<Producers>>,
    /// The active segment's file. `None` once the log is closed.
    pub open: Option<Arc<OpenSegment>>,
    /// How to find that file again, while the file cache has it closed. The queue is empty then.
    pub(super) evicted: Option<ClosedFile>,
    /// Whether opening had to read past the end of the saved index.
    pub has_stale_index: bool,
    /// The end of `tip`, and its index points, that no flusher has taken yet.
    pub(super) buffer: Vec<u8>,
    pub(super) points: Vec<Point>,
    pub(super) loose: Loose,
    pub(super) allocated: u64,
    pub(super) allocation_step: u64,
    /// Whoever takes this out writes the file, and nobody else does.
    pub(super) flusher: Option<Flusher>,
    pub(super) waiters: Waiters,
    /// Someone wants the batches up to this number durable.
    pub(super) demand: u64,
    /// The flusher is waiting for the batch with this number, if it is not 0.
    pub(super) gathering: u64,
    pub(super) flush_task: FlushTask,
    /// How many wait for the running flush to end, and how many of them will then flush themselves.
    pub(super) blocked: usize,
    pub(super) reshapers: usize,
}

/// What a submit did.
#[derive(Clone, Debug)]
pub(crate) struct Queued {
    pub offsets: Range<Offset>,
    /// It is durable once the batch with this number is.
    pub number: u64,
    pub is_duplicate: bool,
}

impl Queue {
    pub fn new(layout: &Layout, open: Arc<OpenSegment>, producers: Producers) -> Self {
        let tip = *layout.active();
        Self {
            tip,
            epoch: layout.history.last(),
            role: layout.head.role,
            producers: Arc::new(Mutex::new(producers)),
            open: Some(open),
            evicted: None,
            has_stale_index: false,
            buffer: Vec::new(),
            points: Vec::new(),
            loose: Loose::default(),
            allocated: tip.bytes,
            allocation_step: super::allocate::STEP.start,
            flusher: Some(Flusher::new(&tip, 0)),
            waiters: Waiters::default(),
            demand: 0,
            gathering: 0,
            flush_task: FlushTask::Off,
            blocked: 0,
            reshapers: 0,
        }
    }

    pub fn position(&self) -> Position {
        Position::new(self.epoch, self.tip.next_offset)
    }

    /// Accounts for the batch that was just added to the buffer.
    #[inline]
    pub(super) fn note(&mut self, header: &BatchHeader) {
        self.tip.add(header);
        if header.producer.is_some() || header.forgets_producers {
            self.producers.lock().add(header);
        }
        let end = Point::end_of(&self.tip);
        if end.is_due(header.length) {
            self.points.push(end);
        }
    }
}

impl Store {
    pub fn submit(&self, batch: &Batch) -> Result<Queued> {
        let writer = self.writable()?;
        batch.check(&self.options.limits)?;
        let may_gather = self.options.sync_mode != SyncMode::Always && Loose::takes(batch);
        // The checksums are taken before the lock, unless they would be of no use.
        let (prepared, now) = ((!may_gather).then(|| batch.prepare()), self.dir.disk.now());
        let bytes = prepared.map_or(BatchHeader::MAX_BYTES + batch.bytes(), |it| it.bytes());
        let mut queue = loop {
            let queue = writer.queue.lock();
            self.writable()?;
            if let Some(known) = self.admit(writer, &queue, batch)? {
                if !known.is_duplicate {
                    return Ok(known);
                }
                let end = queue.position();
                drop(queue);
                let checked = self.check_retry(batch, &known.offsets);
                // After a cut meanwhile, those offsets may hold other entries, or none.
                if self.view().layout.history.contains(end, self.next_offset.get()) {
                    return checked.map(|()| known);
                }
                continue;
            }
            if queue.role == Role::Backup {
                self.exclusive_from(writer, queue)
                    .and_then(|mut log| log.leave_origin())
                    .map_err(not_stored)?;
            } else if let Some(queue) = self.make_room(writer, queue, bytes, now)? {
                break queue;
            }
        };
        // A replica's batches are sent on at once.
        let offsets = if may_gather && queue.role == Role::Local {
            let start = queue.tip.next_offset;
            queue.add_loose(batch, self.id, now);
            start..queue.tip.next_offset
        } else {
            self.push(writer, &mut queue, prepared.unwrap_or_else(|| batch.prepare()), now)
        };
        let number = self.enqueued(writer, queue);
        Ok(Queued { offsets, number, is_duplicate: false })
    }

    /// Encodes a batch for which there is room at the end of the queue.
    #[inline]
    pub(super) fn push(
        &self,
        writer: &Writer,
        queue: &mut Queue,
        batch: Prepared<'_>,
        now: i64,
    ) -> Range<Offset> {
        queue.seal_loose(self.id);
        let (start, position) = (queue.buffer.len(), queue.position());
        let header = batch.encode(self.id, position, now, &mut queue.buffer);
        queue.note(&header);
        let offsets = position.offset..header.next_offset();
        if queue.role == Role::Replica {
            let copy = Bytes::copy_from_slice(&queue.buffer[start..]);
            writer.recent.lock().push(offsets.clone(), copy);
        }
        offsets
    }

    /// As [`Self::push`], for a batch from another copy of the log.
    pub(super) fn push_encoded(&self, writer: &Writer, queue: &mut Queue, batch: &EncodedBatch) {
        writer.recent.lock().clear();
        queue.seal_loose(self.id);
        queue.buffer.extend_from_slice(batch.as_bytes());
        queue.note(batch.header());
    }

    /// Whether `batch` may be stored. If there is no need to, it gives the answer. The caller
    /// compares a duplicate with the first batch.
    #[inline]
    pub(super) fn admit(
        &self,
        writer: &Writer,
        queue: &Queue,
        batch: &Batch,
    ) -> Result<Option<Queued>> {
        let next = queue.tip.next_offset;
        let known = |offsets, is_duplicate| Queued {
            offsets,
            number: writer.submitted.load(Ordering::Relaxed),
            is_duplicate,
        };
        if let Some(producer) = batch.producer() {
            if batch.is_empty() {
                return Err(Error::invalid("a batch with a producer needs at least one entry"));
            }
            let producers = queue.producers.lock();
            if let Some(offsets) = producers.find(producer) {
                return match offsets.end - offsets.start == batch.len() as u64 {
                    true => Ok(Some(known(offsets, true))),
                    false => Err(super::retry::other_entries(batch, &offsets)),
                };
            }
            if let Some(from) = producers.unknown_from {
                let cause = "a retry cannot be told from a new batch while these are unreadable";
                return Err(Error::damaged(Damage::new(&self.dir.path, from..from + 1, cause)));
            }
            producers.admit(producer, batch.seen())?;
        }
        if let Some(expected) = batch.if_next_offset().filter(|&expected| expected != next) {
            return Err(Error::conflict(format!("the next offset is {next}, not {expected}")));
        }
        if next + batch.len() as u64 > Offset::MAX {
            return Err(Error::invalid(format!("the log has run out of offsets at {next}")));
        }
        Ok(batch.is_empty().then(|| known(next..next, false)))
    }

    /// Queues a batch from another copy of the log, which must continue this one.
    pub fn submit_encoded(&self, batch: &EncodedBatch<'_>) -> Result<()> {
        let (writer, header) = (self.writable()?, batch.header());
        let mut queue = loop {
            let queue = writer.queue.lock();
            self.writable()?;
            let end = queue.position();
            check_follows(header, end)?;
            let (bytes, time) = (header.length as usize, header.append_time);
            if header.epoch > end.epoch {
                self.exclusive_from(writer, queue)?.begin_epoch(header.epoch)?;
            } else if header.is_marker() {
                return Ok(());
            } else if let Some(queue) = self.make_room(writer, queue, bytes, time)? {
                break queue;
            }
        };
        self.push_encoded(writer, &mut queue, batch);
        self.enqueued(writer, queue);
        Ok(())
    }

    /// Numbers the batch that was just queued, and has the flush task write it if that is due.
    #[inline]
    pub(super) fn number(&self, writer: &Writer, queue: &mut Queue) -> u64 {
        let number = writer.submitted.load(Ordering::Relaxed) + 1;
        // In this order, whoever sees the offset and then asks for a sync gets this batch synced.
        writer.submitted.store(number, Ordering::Release);
        self.next_offset.set(queue.tip.next_offset);
        if number == queue.gathering {
            writer.gathered.notify_all();
        }
        writer.wakeups.tick.set();
        writer.wakeups.interval.set();
        if self.options.background && self.is_write_due(queue) {
            writer.demand(queue, 0);
        }
        number
    }

    /// As [`Self::number`]. Where there is no flush task, it does the write itself.
    #[inline]
    fn enqueued(&self, writer: &Writer, mut queue: MutexGuard<Queue>) -> u64 {
        let number = self.number(writer, &mut queue);
        if !self.options.background && self.is_write_due(&queue) {
            self.flush(writer, queue, false);
        }
        number
    }

    /// Whether enough is queued to write it, though nobody has asked for a sync.
    #[inline]
    pub(super) fn is_write_due(&self, queue: &Queue) -> bool {
        self.options.sync_mode != SyncMode::Always
            && queue.buffer.len() >= WRITE_BYTES
            && queue.may_flush()
    }

    /// Gives the queue back once it can take `bytes` more. With `None` the lock was let go to roll
    /// or to wait, and the caller must look again.
    #[inline]
    fn make_room<'a>(
        &'a self,
        writer: &'a Writer,
        mut queue: MutexGuard<'a, Queue>,
        bytes: usize,
        now: i64,
    ) -> Result<Option<MutexGuard<'a, Queue>>> {
        if self.must_roll(&queue.tip, bytes as u64, now) {
            let mut log = self.exclusive_from(writer, queue).map_err(not_stored)?;
            if self.must_roll(&log.tip, bytes as u64, now) {
                log.roll().map_err(not_stored).inspect_err(|error| {
                    if error.kind() == ErrorKind::Full {
                        writer.note_full_disk();
                    }
                })?;
            }
            return Ok(None);
        }
        if self.would_overflow(&queue, bytes) {
            self.write_or_wait(writer, queue);
            return Ok(None);
        }
        if queue.evicted.is_some() {
            self.reopen_files(writer, &mut queue)?;
        }
        let end = queue.tip.bytes + bytes as u64;
        if end > queue.allocated {
            self.allocate(writer, &mut queue, end)?;
        }
        Ok(Some(queue))
    }

    /// Whether the queue must be written before it takes `bytes` more.
    #[inline]
    pub(super) fn would_overflow(&self, queue: &Queue, bytes: usize) -> bool {
        let queued = queue.buffer.len() + queue.loose.bytes();
        queued > 0 && queued + bytes > self.options.queue_bytes
    }

    /// A clock that has jumped either way also seals the segment, so that one wrong time does not
    /// stand for all its entries.
    #[inline]
    pub(super) fn must_roll(&self, tip: &Segment, more_bytes: u64, now: i64) -> bool {
        !tip.is_empty()
            && (tip.bytes + more_bytes > self.options.seal_bytes().max(2 * tip.header_bytes)
                || now.abs_diff(tip.first_time) >= millis(self.options.seal_age()).max(1) as u64)
    }
}

/// Checks that a batch from another copy continues a log that ends at `end`.
pub(super) fn check_follows(header: &BatchHeader, end: Position) -> Result<()> {
    if header.first_offset == end.offset && header.epoch >= end.epoch {
        return Ok(());
    }
    let start = Position::new(header.epoch, header.first_offset);
    Err(Error::conflict(format!("a batch at {start} does not follow {end}, where the log ends")))
}

/// Whatever became of a roll, the batch that waited for it was not stored.
fn not_stored(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => error.leading_to(ErrorKind::Io, "an earlier write failed"),
        _ => error,
    }
}
