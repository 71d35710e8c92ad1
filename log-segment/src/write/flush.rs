//! Group commit. The first thread that needs a sync does it, for everyone, with no lock held; the
//! others sleep until theirs is done or it is their turn.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use log_core::LogId;

use super::spare::padded;
use super::{Queue, Writer};
use crate::format::{Point, Segment};
use crate::read::OpenSegment;
use crate::store::Store;
use crate::{Error, ErrorKind, Result, SyncMode};

/// A restart reads the headers of at most this much of the active segment.
const INDEX_EVERY: u64 = 32 << 20;
/// Below this size a write's sync is mostly metadata, and zeros written ahead pay off.
const SMALL_WRITE: usize = 16 << 10;
const PREPARE_BYTES: u64 = 256 << 10;
/// A lone submitter that has been told to wait for others waits no longer than this.
const MAX_GATHER: Duration = Duration::from_millis(1);
/// A writer looks at most this often, in milliseconds, whether the manifest and the marks are still
/// in place. Entries do not go into those, and a busy writer cannot afford two more calls a sync.
const METADATA_CHECK_INTERVAL: u64 = 10;

/// The flush task keeps its worker this long for more work. A busy log then never goes through the
/// pool, and shares no lock with other logs.
const LINGER: Duration = Duration::from_millis(5);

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
pub(super) struct Flusher {
    buffer: Vec<u8>,
    points: Vec<Point>,
    /// The file has been written, with batches or zeros, up to here.
    prepared: u64,
    /// Up to here the file holds the bytes of the segment that it used to be.
    stale: u64,
    /// The end of the segment when its index was last saved.
    indexed: u64,
    /// How many threads took part in or waited during the last sync, and how long it took.
    crowd: u64,
    sync_time: Duration,
    /// When the manifest and the marks were last seen in place.
    metadata_checked_at: i64,
}

impl Flusher {
    pub fn new(active: &Segment, stale: u64) -> Self {
        let (prepared, indexed) = (active.bytes, active.bytes);
        Self {
            buffer: vec![],
            points: vec![],
            prepared,
            stale,
            indexed,
            crowd: 0,
            sync_time: Duration::ZERO,
            metadata_checked_at: i64::MIN,
        }
    }
}

/// The work that a flusher has taken from the queue.
struct Job {
    open: Option<Arc<OpenSegment>>,
    tip: Segment,
    number: u64,
    allocated: u64,
    sync: bool,
    /// The producers at `tip`, if it is time to save the index.
    producers: Option<Vec<u8>>,
}

impl Queue {
    pub(super) fn may_flush(&self) -> bool {
        self.flusher.is_some() && self.reshapers == 0
    }

    fn take_job(&mut self, writer: &Writer, flusher: &mut Flusher, id: LogId, sync: bool) -> Job {
        self.seal_loose(id);
        std::mem::swap(&mut self.buffer, &mut flusher.buffer);
        std::mem::swap(&mut self.points, &mut flusher.points);
        let producers = (sync && self.tip.bytes - flusher.indexed >= INDEX_EVERY).then(|| {
            let mut bytes = Vec::new();
            self.producers.lock().encode(&mut bytes);
            bytes
        });
        let number = writer.submitted.load(Ordering::Relaxed);
        if sync {
            self.waiters.syncing = number;
        }
        Job {
            open: self.open.clone(),
            tip: self.tip,
            number,
            allocated: self.allocated,
            sync,
            producers,
        }
    }
}

impl Writer {
    /// `Some` once the fate of the batch with this number is known.
    #[inline]
    pub(super) fn outcome(&self, number: u64) -> Option<Result<()>> {
        if self.synced.load(Ordering::Acquire) >= number {
            return Some(Ok(()));
        }
        self.claim.failure().map(|cause| Err(self.claim.fail(cause)))
    }

    pub fn last_number(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    /// Has the flush task make the batches up to `number` durable.
    pub(super) fn demand(&self, queue: &mut Queue, number: u64) {
        queue.demand = queue.demand.max(number);
        if queue.may_flush() {
            match std::mem::replace(&mut queue.flush_task, FlushTask::Running) {
                FlushTask::Off => self.wakeups.flush.run_now(),
                FlushTask::Lingering => self.wanted.notify_all(),
                FlushTask::Running => {}
            }
        }
    }

    /// Waits for a submit that is under way. The caller then sees every batch whose submit has found
    /// a timer set.
    pub fn await_submits(&self) {
        drop(self.queue.lock());
    }

    pub fn note_full_disk(&self) {
        self.punching.note_full_disk();
        self.wakeups.tick.set();
    }

    /// Threads that append in a loop come back right after their sync. Waiting briefly for them
    /// makes one group of what would otherwise be two that take turns.
    fn gather<'a>(
        &self,
        mut queue: MutexGuard<'a, Queue>,
        flusher: &Flusher,
    ) -> MutexGuard<'a, Queue> {
        let goal = self.synced.load(Ordering::Relaxed) + flusher.crowd;
        let (start, patience) = (Instant::now(), flusher.sync_time.min(MAX_GATHER));
        queue.gathering = goal;
        loop {
            let seen = self.last_number();
            queue = self.gathered.wait_while(queue, patience / 2, |_| self.last_number() < goal);
            let number = self.last_number();
            if number >= goal || number == seen || start.elapsed() > patience {
                queue.gathering = 0;
                return queue;
            }
        }
    }

    /// Lets go of the queue, wakes those that are done, and sees to it that someone flushes next.
    pub(super) fn release(&self, mut queue: MutexGuard<'_, Queue>) {
        let has_failed = self.claim.failure().is_some();
        let synced = if has_failed { u64::MAX } else { self.synced.load(Ordering::Relaxed) };
        let woken = queue.waiters.take(synced);
        if !woken.has_heir() && queue.demand > synced {
            self.demand(&mut queue, 0);
        }
        if queue.blocked > 0 {
            self.flushed.notify_all();
        }
        drop(queue);
        woken.wake();
    }

    pub(super) fn await_flush<'a>(
        &self,
        mut queue: MutexGuard<'a, Queue>,
    ) -> MutexGuard<'a, Queue> {
        queue.blocked += 1;
        queue = self.flushed.wait(queue);
        queue.blocked -= 1;
        queue
    }
}

/// Runs `work` for whoever holds the flusher. If a caller's own `Disk` panicked past here, everyone
/// would wait for the flusher for ever.
pub(super) fn catch_disk_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let panicked = |_| Err(Error::new(ErrorKind::Io, "the disk panicked during a write"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

impl Store {
    /// Blocks until the batch with this number is durable.
    pub fn wait_for(&self, writer: &Writer, number: u64) -> Result<()> {
        loop {
            if let Some(Ok(())) = writer.outcome(number) {
                return Ok(());
            }
            let mut queue = writer.queue.lock();
            if let Some(outcome) = writer.outcome(number) {
                // This thread may have been woken to flush, and the others rely on it.
                if outcome.is_err() {
                    writer.release(queue);
                }
                return outcome;
            }
            if queue.may_flush() {
                self.flush(writer, queue, true);
            } else {
                queue.demand = queue.demand.max(number);
                let gate = queue.waiters.add_thread(number);
                drop(queue);
                gate.wait();
            }
        }
    }

    /// The flush task. It returns once nothing has been asked of it for a while.
    pub(super) fn flush_on_demand(&self, writer: &Writer) {
        let mut queue = writer.queue.lock();
        while !self.is_closed() {
            if queue.may_flush() && writer.outcome(queue.demand).is_none() {
                self.flush(writer, queue, true);
            } else if self.is_write_due(&queue) {
                self.flush(writer, queue, false);
            } else if writer.claim.failure().is_some() && !queue.waiters.is_empty() {
                writer.release(queue);
            } else {
                let linger =
                    if writer.wakeups.flush.is_pool_busy() { Duration::ZERO } else { LINGER };
                queue.flush_task = FlushTask::Lingering;
                let is_idle = |queue: &mut Queue| queue.flush_task == FlushTask::Lingering;
                queue = writer.wanted.wait_while(queue, linger, is_idle);
                if is_idle(&mut queue) {
                    queue.flush_task = FlushTask::Off;
                    return;
                }
                continue;
            }
            queue = writer.queue.lock();
        }
    }

    /// Makes all that has been submitted durable.
    pub fn sync(&self) -> Result<()> {
        let writer = self.writable()?;
        self.wait_for(writer, writer.last_number())
    }

    /// Puts all that has been submitted into the file, without a sync.
    pub fn write_out(&self) -> Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        self.check()?;
        let goal = self.next_offset.get();
        loop {
            let queue = writer.queue.lock();
            if self.view().written.next_offset >= goal.min(queue.tip.next_offset) {
                return Ok(());
            }
            self.writable()?;
            match queue.may_flush() {
                true => self.flush(writer, queue, false),
                false => drop(writer.await_flush(queue)),
            }
        }
    }

    /// Empties a full queue, or waits for whoever is doing so.
    pub(super) fn write_or_wait(&self, writer: &Writer, queue: MutexGuard<'_, Queue>) {
        match queue.may_flush() {
            true => self.flush(writer, queue, self.options.sync_mode == SyncMode::Always),
            false => drop(writer.await_flush(queue)),
        }
    }

    /// Writes the queue. A failure is left with the claim, where every waiter finds it.
    pub(super) fn flush<'a>(
        &self,
        writer: &'a Writer,
        mut queue: MutexGuard<'a, Queue>,
        sync: bool,
    ) {
        let Some(mut flusher) = queue.flusher.take() else { return };
        // One write after another must not keep those who wait for a sync from their turn.
        let sync = sync || queue.demand > writer.synced.load(Ordering::Relaxed);
        if sync && flusher.crowd > 1 {
            queue = writer.gather(queue, &flusher);
        }
        let job = queue.take_job(writer, &mut flusher, self.id, sync);
        drop(queue);
        self.run(writer, &mut flusher, job);
        let mut queue = writer.queue.lock();
        flusher.crowd = queue.waiters.threads() + 1;
        queue.flusher = Some(flusher);
        writer.release(queue);
    }

    /// Makes the queue durable without letting go of it. No flush may be running.
    pub(super) fn drain(&self, writer: &Writer, queue: &mut Queue) -> Result<()> {
        let number = writer.last_number();
        if writer.outcome(number).is_none()
            && let Some(mut flusher) = queue.flusher.take()
        {
            let job = queue.take_job(writer, &mut flusher, self.id, true);
            self.run(writer, &mut flusher, job);
            queue.flusher = Some(flusher);
        }
        writer.outcome(number).unwrap_or(Ok(()))
    }

    fn run(&self, writer: &Writer, flusher: &mut Flusher, job: Job) {
        if writer.claim.failure().is_none()
            && let Err(error) = catch_disk_panic(|| self.write_job(writer, flusher, &job))
        {
            writer.claim.fail(&error);
        }
        flusher.buffer.clear();
        flusher.buffer.shrink_to(2 * self.options.queue_bytes.min(64 << 20));
        flusher.points.clear();
    }

    fn check_metadata(&self, writer: &Writer, flusher: &mut Flusher) -> Result<()> {
        let now = self.dir.disk.now();
        // An edit that is under way makes the same check.
        if now.abs_diff(flusher.metadata_checked_at) >= METADATA_CHECK_INTERVAL
            && let Some(Some(manifest)) = writer.manifest.try_lock().as_deref_mut()
        {
            manifest.check_in_place(&writer.claim)?;
            flusher.metadata_checked_at = now;
        }
        Ok(())
    }

    fn write_job(&self, writer: &Writer, flusher: &mut Flusher, job: &Job) -> Result<()> {
        let open = job.open.as_ref().ok_or_else(Error::closed)?;
        let file = open.file.as_ref().ok_or_else(Error::closed)?;
        let (end, length) = (job.tip.bytes, flusher.buffer.len());
        // This comes before the write, which could make a shortened file long again.
        file.check_in_place(job.allocated)?;
        self.check_metadata(writer, flusher)?;
        self.dir.cache.note_use();
        if length > 0 {
            let zeros = padded(end).min(flusher.stale).saturating_sub(end);
            flusher.buffer.resize(length + zeros as usize, 0);
            file.write(end - length as u64, &flusher.buffer)?;
            if let Some(index) = &mut open.index.write().index {
                index.points.extend(&flusher.points);
                index.end = Point::end_of(&job.tip);
            }
            self.set_written(job.tip);
        }
        if !job.sync {
            if length >= SMALL_WRITE {
                file.raw.start_writeback(end - length as u64..end);
            }
            return Ok(());
        }
        if length < SMALL_WRITE && end >= flusher.prepared {
            flusher.prepared = (end + PREPARE_BYTES).min(job.allocated);
            file.raw.prepare(end..flusher.prepared);
        }
        let start = Instant::now();
        file.sync()?;
        flusher.sync_time = start.elapsed();
        writer.syncs.fetch_add(1, Ordering::Relaxed);
        self.update(|view| *view.layout.active_mut() = job.tip);
        // Once an append has returned, readers in other processes must find it.
        self.publish(writer)?;
        writer.synced.store(job.number, Ordering::Release);
        if let (Some(producers), Some(index)) = (&job.producers, &open.index.read().index) {
            self.save_index(&job.tip, index, Some(producers));
            flusher.indexed = end;
        }
        Ok(())
    }
}
