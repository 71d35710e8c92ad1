//! Group commit. The first thread that needs a sync becomes the flusher: it takes all that is
//! queued, and writes and syncs it with no lock held. Threads that come meanwhile sleep, until a
//! sync has covered their batch or they are woken to flush next.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use log_core::LogId;

use super::Appender;
use super::flusher::Flusher;
use super::queue::{FlushTask, Queue};
use crate::files::padded;
use crate::format::{LogKind, Point, Segment};
use crate::journal::Member;
use crate::options::SyncMode;
use crate::segments::OpenSegment;
use crate::wakeups::TICK;
use crate::{Error, ErrorKind, Result};

/// A restart reads the headers of at most this much of the active segment.
const INDEX_EVERY: u64 = 32 << 20;
/// Below this size a write's sync is mostly metadata, and zeros written ahead pay off.
const SMALL_WRITE: usize = 16 << 10;
const PREPARE_BYTES: u64 = 256 << 10;
/// The longest that a flusher delays its sync so that more batches can join the group.
const MAX_GROUP_WAIT: Duration = Duration::from_millis(1);
/// A writer looks at most this often, in milliseconds, whether the manifest and the marks are still
/// in place. Entries do not go into those, and a busy writer cannot afford two more calls a sync.
const METADATA_CHECK_INTERVAL: u64 = 10;

/// The flush task keeps its worker this long for more work. A busy log then never goes through the
/// pool, and shares no lock with other logs.
const LINGER: Duration = Duration::from_millis(5);

/// The work that a flusher has taken from the queue.
pub(super) struct PendingWrite {
    open: Option<Arc<OpenSegment>>,
    tail: Segment,
    number: u64,
    allocated: u64,
    sync: bool,
    /// The producers at `tail`, if it is time to save the index.
    producers: Option<Vec<u8>>,
    /// Set if the log has a lease on a journal, and so seldom syncs its segment.
    member: Option<Arc<Member>>,
}

impl Queue {
    pub(super) fn take_pending(
        &mut self,
        flusher: &mut Flusher,
        id: LogId,
        number: u64,
        sync: bool,
    ) -> PendingWrite {
        self.seal_open_batch(id);
        std::mem::swap(&mut self.buffer, &mut flusher.buffer);
        std::mem::swap(&mut self.points, &mut flusher.points);
        let producers = (sync && self.tail.bytes - flusher.indexed >= INDEX_EVERY).then(|| {
            let mut bytes = Vec::new();
            self.producers.lock().encode(&mut bytes);
            bytes
        });
        if sync {
            self.waiters.syncing = number;
        }
        PendingWrite {
            open: self.open.clone(),
            tail: self.tail,
            number,
            allocated: self.allocated,
            sync,
            producers,
            member: self.journaling.member.clone(),
        }
    }
}

impl Appender {
    /// `None` while the batch with this number is neither durable nor lost to a failed write.
    #[inline]
    pub(super) fn outcome(&self, number: u64) -> Option<Result<()>> {
        if self.synced.load(Ordering::Acquire) >= number {
            return Some(Ok(()));
        }
        self.writer_lock.failure().map(|cause| Err(self.writer_lock.fail(cause)))
    }

    pub(super) fn last_number(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    /// Wakes the flush task, and asks it to make the batches up to `number` durable. If a flush is
    /// running, its end wakes the task instead.
    pub(super) fn request_flush(&self, queue: &mut Queue, number: u64) {
        queue.sync_requested = queue.sync_requested.max(number);
        if queue.may_flush() {
            match std::mem::replace(&mut queue.flush_task, FlushTask::Running) {
                FlushTask::Off => self.wakeups.flush.run_now(),
                FlushTask::Lingering => self.flush_requested.notify_all(),
                FlushTask::Running => {}
            }
        }
    }

    /// Waits for a submit that is under way. A timer calls this after it has been cleared: a submit
    /// that found it still set did not set it again, so this run must see that batch.
    pub fn await_submits(&self) {
        drop(self.queue.lock());
    }

    /// Waits briefly until as many batches are queued as the last sync had threads. Threads that
    /// append in a loop submit again right after their sync. Without this wait they would miss the
    /// next one, and split into two groups that take turns, each at half the throughput.
    fn await_group<'a>(
        &self,
        mut queue: MutexGuard<'a, Queue>,
        flusher: &Flusher,
    ) -> MutexGuard<'a, Queue> {
        let target = self.synced.load(Ordering::Relaxed) + flusher.last_group_size;
        let (start, max_wait) = (Instant::now(), flusher.last_sync_time.min(MAX_GROUP_WAIT));
        queue.group_end = target;
        loop {
            let seen = self.last_number();
            queue = self
                .group_complete
                .wait_while(queue, max_wait / 2, |_| self.last_number() < target);
            let number = self.last_number();
            if number >= target || number == seen || start.elapsed() > max_wait {
                queue.group_end = 0;
                return queue;
            }
        }
    }

    /// Unlocks the queue, and wakes the waiters whose batches are durable. If others are left, it
    /// wakes one of their threads, or else the flush task, to flush next.
    pub(super) fn unlock_and_wake(&self, mut queue: MutexGuard<'_, Queue>) {
        let has_failed = self.writer_lock.failure().is_some();
        let synced = if has_failed { u64::MAX } else { self.synced.load(Ordering::Relaxed) };
        let woken = queue.waiters.take(synced);
        if !woken.has_next_flusher() && queue.sync_requested > synced {
            self.request_flush(&mut queue, 0);
        }
        if queue.flush_waiters > 0 {
            self.flush_ended.notify_all();
        }
        drop(queue);
        woken.wake();
    }

    pub(super) fn await_flush<'a>(
        &self,
        mut queue: MutexGuard<'a, Queue>,
    ) -> MutexGuard<'a, Queue> {
        queue.flush_waiters += 1;
        queue = self.flush_ended.wait(queue);
        queue.flush_waiters -= 1;
        queue
    }
}

/// Runs `work` for whoever holds the flusher. If a caller's own `Disk` panicked past here, everyone
/// would wait for the flusher for ever.
pub(super) fn catch_disk_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let panicked = |_| Err(Error::new(ErrorKind::Io, "the disk panicked during a write"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

impl Appender {
    /// Blocks until the batch with this number is durable.
    pub fn wait_for(&self, number: u64) -> Result<()> {
        loop {
            if let Some(Ok(())) = self.outcome(number) {
                return Ok(());
            }
            let mut queue = self.queue.lock();
            if let Some(outcome) = self.outcome(number) {
                // This thread may have been woken to flush next. It will not, so it must wake the
                // other waiters, or they would sleep for ever.
                if outcome.is_err() {
                    self.unlock_and_wake(queue);
                }
                return outcome;
            }
            if queue.may_flush() {
                self.flush(queue, true);
            } else {
                queue.sync_requested = queue.sync_requested.max(number);
                let gate = queue.waiters.add_thread(number);
                drop(queue);
                gate.wait();
            }
        }
    }

    /// The flush task. It returns once nothing has been asked of it for a while.
    pub fn flush_on_demand(&self) {
        let mut queue = self.queue.lock();
        while !self.segments.is_closed() {
            if queue.may_flush() && self.outcome(queue.sync_requested).is_none() {
                self.flush(queue, true);
            } else if self.is_write_due(&queue) {
                self.flush(queue, false);
            } else if self.writer_lock.failure().is_some() && !queue.waiters.is_empty() {
                self.unlock_and_wake(queue);
            } else {
                let linger =
                    if self.wakeups.flush.is_pool_busy() { Duration::ZERO } else { LINGER };
                queue.flush_task = FlushTask::Lingering;
                let is_idle = |queue: &mut Queue| queue.flush_task == FlushTask::Lingering;
                queue = self.flush_requested.wait_while(queue, linger, is_idle);
                if is_idle(&mut queue) {
                    queue.flush_task = FlushTask::Off;
                    return;
                }
                continue;
            }
            queue = self.queue.lock();
        }
    }

    /// Makes all that has been submitted durable.
    pub fn sync(&self) -> Result<()> {
        self.check_writable()?;
        self.wait_for(self.last_number())
    }

    /// Puts all that has been submitted into the file, without a sync.
    pub fn write_out(&self) -> Result<()> {
        self.segments.check()?;
        let target = self.segments.next_offset();
        loop {
            let queue = self.queue.lock();
            if self.segments.state().written.next_offset >= target.min(queue.tail.next_offset) {
                return Ok(());
            }
            self.check_writable()?;
            match queue.may_flush() {
                true => self.flush(queue, false),
                false => drop(self.await_flush(queue)),
            }
        }
    }

    /// Empties a full queue, or waits for whoever is doing so.
    pub(super) fn write_or_wait(&self, queue: MutexGuard<'_, Queue>) {
        match queue.may_flush() {
            true => self.flush(queue, self.segments.options.sync_mode == SyncMode::Always),
            false => drop(self.await_flush(queue)),
        }
    }

    /// Writes the queue, and syncs it if `sync`. A failure fails the log, which every waiter then
    /// sees.
    pub(super) fn flush<'a>(&self, mut queue: MutexGuard<'a, Queue>, sync: bool) {
        let Some(mut flusher) = queue.flusher.take() else { return };
        // If anyone waits for a sync, do it now. A stream of writes without one would starve them.
        let sync = sync || queue.sync_requested > self.synced.load(Ordering::Relaxed);
        if sync && flusher.last_group_size > 1 {
            queue = self.await_group(queue, &flusher);
        }
        let pending = queue.take_pending(&mut flusher, self.segments.id, self.last_number(), sync);
        self.write_unlocked(queue, flusher, pending);
    }

    /// Writes what `flusher` has taken with the queue unlocked, and then hands the flusher on.
    pub(super) fn write_unlocked(
        &self,
        queue: MutexGuard<'_, Queue>,
        mut flusher: Flusher,
        pending: PendingWrite,
    ) {
        drop(queue);
        self.write_or_fail(&mut flusher, pending);
        let mut queue = self.queue.lock();
        flusher.last_group_size = queue.waiters.threads() + 1;
        queue.flusher = Some(flusher);
        self.unlock_and_wake(queue);
    }

    /// Makes all durable in the segment itself, without letting go of the queue. No flush may be
    /// running.
    pub(super) fn drain(&self, queue: &mut Queue) -> Result<()> {
        let number = self.last_number();
        let relied_on_journal = queue.relies_on_journal();
        if (self.outcome(number).is_none() || relied_on_journal)
            && let Some(mut flusher) = queue.flusher.take()
        {
            let pending =
                queue.take_pending(&mut flusher, self.segments.id, self.last_number(), true);
            self.write_or_fail(&mut flusher, pending);
            queue.flusher = Some(flusher);
        }
        match self.writer_lock.failure().filter(|_| relied_on_journal) {
            Some(cause) => Err(self.writer_lock.fail(cause)),
            None => self.outcome(number).unwrap_or(Ok(())),
        }
    }

    fn write_or_fail(&self, flusher: &mut Flusher, pending: PendingWrite) {
        if self.writer_lock.failure().is_none()
            && let Err(error) = catch_disk_panic(|| self.write_pending(flusher, &pending))
        {
            self.writer_lock.fail(&error);
        }
        flusher.buffer.clear();
        flusher.buffer.shrink_to(2 * self.segments.options.queue_bytes.min(64 << 20));
        flusher.points.clear();
    }

    fn check_metadata(&self, flusher: &mut Flusher, is_leased: bool) -> Result<()> {
        // Of many logs that share a sync, each is written too seldom for the usual pause to save a call.
        let pause = if is_leased { TICK.as_millis() as u64 } else { METADATA_CHECK_INTERVAL };
        let now = self.segments.dir.disk.now();
        if now.abs_diff(flusher.metadata_checked_at) >= pause
            && self.manifest.try_check_in_place()?
        {
            flusher.metadata_checked_at = now;
        }
        Ok(())
    }

    /// The sync after zeros have been written is a slow one. Replicas hold the same bytes, so each
    /// takes steps of its own, or all would be slow for the same entry.
    fn prepare_bytes(&self) -> u64 {
        match self.segments.state().layout.head.kind {
            LogKind::Replica => PREPARE_BYTES + self.segments.dir.disk.random() % PREPARE_BYTES,
            _ => PREPARE_BYTES,
        }
    }

    fn write_pending(&self, flusher: &mut Flusher, pending: &PendingWrite) -> Result<()> {
        let open = pending.open.as_ref().ok_or_else(Error::closed)?;
        let file = open.file.as_ref().ok_or_else(Error::closed)?;
        let (end, length) = (pending.tail.bytes, flusher.buffer.len());
        // If someone has shortened the file, a write would make it long again and hide the loss.
        file.check_in_place(pending.allocated)?;
        self.check_metadata(flusher, pending.member.is_some())?;
        self.segments.dir.cache.note_use();
        if length > 0 {
            let zeros = padded(end).min(flusher.reused_end).saturating_sub(end);
            flusher.buffer.resize(length + zeros as usize, 0);
            file.write(end - length as u64, &flusher.buffer)?;
            if let Some(index) = &mut open.index.write().index {
                index.points.extend(&flusher.points);
                index.end = Point::end_of(&pending.tail);
            }
            self.segments.set_written(pending.tail);
        }
        if !pending.sync {
            if length >= SMALL_WRITE && pending.member.is_none() {
                file.raw.start_writeback(end - length as u64..end);
            }
            return Ok(());
        }
        if length < SMALL_WRITE && end >= flusher.prepared && pending.member.is_none() {
            flusher.prepared = (end + self.prepare_bytes()).min(pending.allocated);
            file.raw.prepare(end..flusher.prepared);
        }
        let start = Instant::now();
        file.sync()?;
        pending.member.iter().for_each(|member| member.release());
        flusher.last_sync_time = start.elapsed();
        self.syncs.fetch_add(1, Ordering::Relaxed);
        self.segments.set_durable(pending.tail);
        // Once an append has returned, readers in other processes must find it.
        self.manifest.write_marks()?;
        self.synced.store(pending.number, Ordering::Release);
        if let (Some(producers), Some(index)) = (&pending.producers, &open.index.read().index) {
            self.segments.save_index(&pending.tail, index, Some(producers));
            flusher.indexed = end;
        }
        Ok(())
    }
}
