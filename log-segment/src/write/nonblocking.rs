//! Submits for a caller that must never wait for the disk, such as an event loop. They take a batch
//! only if queueing it is all there is to do, and otherwise change nothing.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};

use log_core::{Batch, BatchHeader, FormatError};

use super::queue::check_follows;
use super::{Queue, Queued, Writer};
use crate::format::Role;
use crate::read::received_flaw;
use crate::store::Store;
use crate::{Result, SyncMode};

/// Says, until it is dropped, that the holder of the queue's lock may be in a disk call.
pub(super) struct OnDisk<'a>(&'a AtomicBool);

impl Drop for OnDisk<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl Writer {
    /// The caller holds the queue's lock, and drops the mark before the lock.
    pub(super) fn mark_queue_on_disk(&self) -> OnDisk<'_> {
        self.is_queue_on_disk.store(true, Ordering::Release);
        OnDisk(&self.is_queue_on_disk)
    }

    /// Waits only for a holder that works in memory. It must not sleep on the lock, since the next
    /// holder might be one that goes to the disk.
    fn try_queue(&self) -> Option<MutexGuard<'_, Queue>> {
        loop {
            match self.queue.try_lock() {
                None if !self.is_queue_on_disk.load(Ordering::Acquire) => std::thread::yield_now(),
                queue => return queue,
            }
        }
    }
}

impl Store {
    /// As [`Self::submit`], or `None` where that would call the disk or wait.
    pub fn try_submit(&self, batch: &Batch) -> Result<Option<Queued>> {
        let writer = self.writable()?;
        batch.check(&self.options.limits)?;
        let now = self.dir.disk.now();
        let Some(mut queue) = writer.try_queue() else { return Ok(None) };
        self.writable()?;
        let queued = match self.admit(writer, &queue, batch)? {
            Some(known) => known,
            None if queue.role == Role::Backup => return Ok(None),
            None if !self.has_room(&queue, BatchHeader::MAX_BYTES + batch.bytes(), now) => {
                return Ok(None);
            }
            None => {
                let offsets = self.push(writer, &mut queue, batch.prepare(), now);
                Queued { offsets, number: self.number(writer, &mut queue), is_duplicate: false }
            }
        };
        let first = match queued.is_duplicate.then(|| writer.recent_batch(&queued.offsets)) {
            Some(None) => return Ok(None),
            first => first.flatten(),
        };
        if self.options.sync_mode == SyncMode::Always && self.options.background {
            writer.demand(&mut queue, queued.number);
        }
        drop(queue);
        first.map_or(Ok(()), |first| self.check_retry_of(batch, &queued.offsets, &first))?;
        Ok(Some(queued))
    }

    /// Queues batches from the front of `batches` until one is a marker, begins an epoch or lacks
    /// room. Returns how many bytes it took.
    pub fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize> {
        let writer = self.writable()?;
        let Some(mut queue) = writer.try_queue() else { return Ok(0) };
        self.writable()?;
        let mut taken = 0;
        for batch in log_core::batches(batches, self.id) {
            let next = queue.tip.next_offset;
            let batch = batch.map_err(|flaw| received_flaw(next, flaw))?;
            let (header, bytes) = (batch.header(), batch.as_bytes().len());
            check_follows(header, queue.position())?;
            let is_plain = !header.is_marker() && header.epoch == queue.epoch;
            if !is_plain || !self.has_room(&queue, bytes, header.append_time) {
                break;
            }
            if !batch.is_intact() {
                return Err(received_flaw(next, FormatError::EntryChecksum));
            }
            self.push_encoded(writer, &mut queue, &batch);
            self.number(writer, &mut queue);
            taken += bytes;
        }
        Ok(taken)
    }

    fn has_room(&self, queue: &Queue, bytes: usize, now: i64) -> bool {
        !self.must_roll(&queue.tip, bytes as u64, now)
            && !self.would_overflow(queue, bytes)
            && queue.evicted.is_none()
            && queue.tip.bytes + bytes as u64 <= queue.allocated
    }
}
