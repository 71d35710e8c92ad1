//! Submits for a caller that must never wait for the disk, such as an event loop. They take a batch
//! only if queueing it is all there is to do, and otherwise change nothing.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};

use log_core::{Batch, BatchHeader, FormatError};

use super::Appender;
use super::queue::Queue;
use super::retry::check_retry_of;
use super::submit::{Queued, check_follows};
use crate::Result;
use crate::format::LogKind;
use crate::options::SyncMode;
use crate::read::received_flaw;

/// Says, until it is dropped, that the holder of the queue's lock may be in a disk call.
pub(super) struct InDiskCall<'a>(&'a AtomicBool);

impl Drop for InDiskCall<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl Appender {
    /// The caller holds the queue's lock, and drops the guard before the lock.
    pub(super) fn enter_disk_call(&self) -> InDiskCall<'_> {
        self.is_queue_in_disk_call.store(true, Ordering::Release);
        InDiskCall(&self.is_queue_in_disk_call)
    }

    /// Locks the queue, unless its holder is in a disk call. It spins rather than sleeps: asleep,
    /// it could not notice that the lock has passed to a thread that calls the disk.
    pub(super) fn try_queue(&self) -> Option<MutexGuard<'_, Queue>> {
        loop {
            match self.queue.try_lock() {
                None if !self.is_queue_in_disk_call.load(Ordering::Acquire) => {
                    std::thread::yield_now()
                }
                queue => return queue,
            }
        }
    }
}

impl Appender {
    /// As [`Self::submit`], or `None` where that would call the disk, wait, or inflate a batch. It
    /// compresses none.
    pub fn try_submit(&self, batch: &Batch) -> Result<Option<Queued>> {
        self.check_writable()?;
        batch.check(&self.segments.options.limits)?;
        if batch.format() == 2 && self.segments.options.plain_batches {
            return Ok(None);
        }
        let now = self.segments.dir.disk.now();
        let Some(mut queue) = self.try_queue() else { return Ok(None) };
        self.check_writable()?;
        let queued = match self.admit(&queue, batch)? {
            Some(known) if known.is_duplicate && batch.format() == 2 => return Ok(None),
            Some(known) => known,
            None if queue.kind == LogKind::Backup || batch.format() > queue.format => {
                return Ok(None);
            }
            None if !self.has_room(&queue, BatchHeader::MAX_BYTES + batch.bytes(), now) => {
                return Ok(None);
            }
            None => {
                let offsets = self.push(&mut queue, batch.prepare(), now);
                Queued { offsets, number: self.assign_number(&mut queue), is_duplicate: false }
            }
        };
        let first = match queued.is_duplicate.then(|| self.cached_batch(&queued.offsets)) {
            Some(None) => return Ok(None),
            first => first.flatten(),
        };
        if self.segments.options.sync_mode == SyncMode::Always && self.segments.options.background {
            self.request_flush(&mut queue, queued.number);
        }
        drop(queue);
        first.map_or(Ok(()), |first| {
            check_retry_of(self.segments.id, batch, &queued.offsets, &first)
        })?;
        Ok(Some(queued))
    }

    /// Queues batches from the front of `batches` until one is a marker, begins an epoch, is of a
    /// newer format or lacks room. Returns how many bytes it took.
    pub fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize> {
        self.check_writable()?;
        let Some(mut queue) = self.try_queue() else { return Ok(0) };
        self.check_writable()?;
        let mut taken = 0;
        for batch in log_core::batches(batches, self.segments.id) {
            let next = queue.tail.next_offset;
            let batch = batch.map_err(|flaw| received_flaw(next, flaw))?;
            let (header, bytes) = (batch.header(), batch.as_bytes().len());
            check_follows(header, queue.position())?;
            let is_plain = !header.is_marker()
                && header.epoch == queue.epoch
                && header.format() <= queue.format;
            if !is_plain || !self.has_room(&queue, bytes, header.append_time) {
                break;
            }
            if !batch.is_intact() {
                return Err(received_flaw(next, FormatError::EntryChecksum));
            }
            self.push_encoded(&mut queue, &batch);
            self.assign_number(&mut queue);
            taken += bytes;
        }
        Ok(taken)
    }

    fn has_room(&self, queue: &Queue, bytes: usize, now: i64) -> bool {
        !self.must_roll(&queue.tail, bytes as u64, now)
            && !self.would_overflow(queue, bytes)
            && queue.evicted.is_none()
            && queue.tail.bytes + bytes as u64 <= queue.allocated
    }
}
