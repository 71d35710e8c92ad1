//! Gives batches their offsets, in call order, and queues their bytes.

use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use log_core::{Batch, BatchHeader, EncodedBatch, Offset, Position, Prepared};

use super::Appender;
use super::open_batch::OpenBatch;
use super::queue::Queue;
use super::retry::{check_retry, other_entries};
use crate::disk::millis;
use crate::format::{LogKind, Segment};
use crate::options::SyncMode;
use crate::{Damage, Error, ErrorKind, Result};

/// When appends do not wait for a sync, this much is queued before each write.
const WRITE_BYTES: usize = 1 << 20;

/// What a submit did.
#[derive(Clone, Debug)]
pub(crate) struct Queued {
    pub offsets: Range<Offset>,
    /// It is durable once the batch with this number is.
    pub number: u64,
    pub is_duplicate: bool,
}

impl Appender {
    pub fn submit(&self, batch: &Batch) -> Result<Queued> {
        self.check_writable()?;
        batch.check(&self.segments.options.limits)?;
        let options = &self.segments.options;
        if options.compresses() || batch.format() == 2 {
            return self.submit_as_is(self.as_stored(batch)?.as_ref().unwrap_or(batch));
        }
        self.submit_as_is(batch)
    }

    /// The batch in the form that this log stores, unless it has that form already.
    #[inline(never)]
    fn as_stored(&self, batch: &Batch) -> Result<Option<Batch>> {
        let options = &self.segments.options;
        if !options.plain_batches {
            return Ok(batch.compressed(options.compression.unwrap_or_default(), &options.limits)?);
        }
        let message = "this log takes no Kafka producer and no nulls: append to a topic";
        let plain = (batch.format() == 2).then(|| batch.to_plain());
        plain.map(|it| it.ok_or_else(|| Error::new(ErrorKind::Unsupported, message))).transpose()
    }

    fn submit_as_is(&self, batch: &Batch) -> Result<Queued> {
        let may_merge =
            self.segments.options.sync_mode != SyncMode::Always && OpenBatch::accepts(batch);
        // Checksums are computed before the lock is taken. A batch that is merged gets them later.
        let (prepared, now) = ((!may_merge).then(|| batch.prepare()), self.segments.dir.disk.now());
        let bytes = prepared.map_or(BatchHeader::MAX_BYTES + batch.bytes(), |it| it.bytes());
        let mut queue = loop {
            let queue = self.queue.lock();
            self.check_writable()?;
            if let Some(known) = self.admit(&queue, batch)? {
                if !known.is_duplicate {
                    return Ok(known);
                }
                let end = queue.position();
                drop(queue);
                let checked = check_retry(self, batch, &known.offsets);
                // After a cut meanwhile, those offsets may hold other entries, or none.
                if self.segments.state().layout.history.contains(end, self.segments.next_offset()) {
                    return checked.map(|()| known);
                }
                continue;
            }
            if queue.kind == LogKind::Backup {
                self.exclusive_from(queue)
                    .and_then(|mut log| log.make_local())
                    .map_err(not_stored)?;
            } else if batch.format() > queue.format {
                self.exclusive_from(queue)
                    .and_then(|mut log| log.raise_format())
                    .map_err(not_stored)?;
            } else if let Some(queue) = self.make_room(queue, bytes, now)? {
                break queue;
            }
        };
        // A replica never merges, since its followers get each batch as soon as it is queued.
        let offsets = if may_merge && queue.kind == LogKind::Local {
            let start = queue.tail.next_offset;
            queue.add_to_open_batch(batch, self.segments.id, now);
            start..queue.tail.next_offset
        } else {
            self.push(&mut queue, prepared.unwrap_or_else(|| batch.prepare()), now)
        };
        let number = self.finish_submit(queue);
        Ok(Queued { offsets, number, is_duplicate: false })
    }

    /// Encodes a batch for which there is room at the end of the queue.
    #[inline]
    pub(super) fn push(&self, queue: &mut Queue, batch: Prepared<'_>, now: i64) -> Range<Offset> {
        queue.seal_open_batch(self.segments.id);
        let (start, position) = (queue.buffer.len(), queue.position());
        let header = batch.encode(self.segments.id, position, now, &mut queue.buffer);
        queue.record(&header);
        let offsets = position.offset..header.next_offset();
        if queue.kind == LogKind::Replica {
            let copy = Bytes::copy_from_slice(&queue.buffer[start..]);
            self.tail_cache.lock().push(offsets.clone(), copy);
        }
        offsets
    }

    /// As [`Self::push`], for a batch from another copy of the log.
    pub(super) fn push_encoded(&self, queue: &mut Queue, batch: &EncodedBatch) {
        self.tail_cache.lock().clear();
        queue.seal_open_batch(self.segments.id);
        queue.buffer.extend_from_slice(batch.as_bytes());
        queue.record(batch.header());
    }

    /// Checks the producer's sequence and the batch's condition. It gives `Some` for a batch that
    /// need not be stored, being empty or a retry. The caller must compare a retry with the first
    /// attempt.
    #[inline]
    pub(super) fn admit(&self, queue: &Queue, batch: &Batch) -> Result<Option<Queued>> {
        let next = queue.tail.next_offset;
        let known = |offsets, is_duplicate| Queued {
            offsets,
            number: self.submitted.load(Ordering::Relaxed),
            is_duplicate,
        };
        if let Some(producer) = batch.producer() {
            if batch.is_empty() {
                return Err(Error::invalid("a batch with a producer needs at least one entry"));
            }
            let producers = queue.producers.lock();
            if let Some(offsets) = producers.find(producer, batch.kafka_producer().is_some()) {
                return match offsets.end - offsets.start == batch.len() as u64 {
                    true => Ok(Some(known(offsets, true))),
                    false => Err(other_entries(batch, &offsets)),
                };
            }
            if let Some(from) = producers.unknown_from {
                let cause = "a retry cannot be told from a new batch while these are unreadable";
                return Err(Error::damaged(Damage::new(
                    &self.segments.dir.path,
                    from..from + 1,
                    cause,
                )));
            }
            match batch.kafka_producer() {
                Some(producer) => producers.admit_of_kafka(producer)?,
                None => producers.admit(producer, batch.seen())?,
            }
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
        self.check_writable()?;
        let header = batch.header();
        let mut queue = loop {
            let queue = self.queue.lock();
            self.check_writable()?;
            let end = queue.position();
            check_follows(header, end)?;
            let (bytes, time) = (header.length as usize, header.append_time);
            if header.epoch > end.epoch {
                self.exclusive_from(queue)?.begin_epoch(header.epoch)?;
            } else if header.is_marker() {
                return Ok(());
            } else if header.format() > queue.format {
                self.exclusive_from(queue)?.raise_format()?;
            } else if let Some(queue) = self.make_room(queue, bytes, time)? {
                break queue;
            }
        };
        self.push_encoded(&mut queue, batch);
        self.finish_submit(queue);
        Ok(())
    }

    /// Numbers the batch that was just queued, and has the flush task write it if that is due.
    #[inline]
    pub(super) fn assign_number(&self, queue: &mut Queue) -> u64 {
        let number = self.submitted.load(Ordering::Relaxed) + 1;
        // In this order, whoever sees the offset and then asks for a sync gets this batch synced.
        self.submitted.store(number, Ordering::Release);
        self.segments.set_next_offset(queue.tail.next_offset);
        self.segments.note_submit();
        if number == queue.group_end {
            self.group_complete.notify_all();
        }
        self.wakeups.tick.set();
        self.wakeups.interval.set();
        if self.segments.options.background && self.is_write_due(queue) {
            self.request_flush(queue, 0);
        }
        number
    }

    /// As [`Self::assign_number`]. Where there is no flush task, it does the write itself.
    #[inline]
    fn finish_submit(&self, mut queue: MutexGuard<Queue>) -> u64 {
        let number = self.assign_number(&mut queue);
        if !self.segments.options.background && self.is_write_due(&queue) {
            self.flush(queue, false);
        }
        number
    }

    /// Whether enough is queued to write it, though nobody has asked for a sync.
    #[inline]
    pub(super) fn is_write_due(&self, queue: &Queue) -> bool {
        self.segments.options.sync_mode != SyncMode::Always
            && queue.buffer.len() >= WRITE_BYTES
            && queue.may_flush()
    }

    /// Gives the queue back once it can take `bytes` more. With `None` the lock was let go to roll
    /// or to wait, and the caller must look again.
    #[inline]
    fn make_room<'a>(
        &'a self,
        mut queue: MutexGuard<'a, Queue>,
        bytes: usize,
        now: i64,
    ) -> Result<Option<MutexGuard<'a, Queue>>> {
        if self.must_roll(&queue.tail, bytes as u64, now) {
            let mut log = self.exclusive_from(queue).map_err(not_stored)?;
            if self.must_roll(&log.queue().tail, bytes as u64, now) {
                log.roll().map_err(not_stored).inspect_err(|error| {
                    if error.kind() == ErrorKind::Full {
                        self.wakeups.request_punch();
                    }
                })?;
            }
            return Ok(None);
        }
        if self.would_overflow(&queue, bytes) {
            self.write_or_wait(queue);
            return Ok(None);
        }
        if queue.evicted.is_some() {
            self.reopen_files(&mut queue)?;
        }
        let end = queue.tail.bytes + bytes as u64;
        if end > queue.allocated {
            self.allocate(&mut queue, end)?;
        }
        Ok(Some(queue))
    }

    /// Whether the queue must be written before it takes `bytes` more.
    #[inline]
    pub(super) fn would_overflow(&self, queue: &Queue, bytes: usize) -> bool {
        let queued = queue.buffer.len() + queue.open_batch.bytes();
        queued > 0 && queued + bytes > self.segments.options.queue_bytes
    }

    /// A clock that has jumped either way also seals the segment, so that one wrong time does not
    /// stand for all its entries.
    #[inline]
    pub fn must_roll(&self, tail: &Segment, more_bytes: u64, now: i64) -> bool {
        !tail.is_empty()
            && (tail.bytes + more_bytes
                > self.segments.options.seal_bytes().max(2 * tail.header_bytes)
                || now.abs_diff(tail.first_time)
                    >= millis(self.segments.options.seal_age()).max(1) as u64)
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

/// A roll whose outcome is unknown came before the batch was queued, so the batch's own outcome is
/// known: it was not stored.
fn not_stored(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => error.leading_to(ErrorKind::Io, "an earlier write failed"),
        _ => error,
    }
}
