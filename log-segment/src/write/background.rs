//! What the shared workers do for a log. Each kind of work is a task of its own, so that none holds
//! up another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Writer;
use super::wakeups::TICK;
use crate::clean::Cleaning;
use crate::file_cache::Evict;
use crate::locks::{Condvar, Mutex};
use crate::options::millis;
use crate::store::Store;
use crate::workers::{Priority, Task};
use crate::{Error, Result, SyncMode};

/// A log with a cleaning rule looks this often for what no event announces: a clock that has been
/// set, or a disk that others have filled.
pub(crate) const RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Background {
    /// Held by whoever compacts. It says when tombstones that were too young are due.
    pub compaction: Mutex<Option<i64>>,
    /// For each kind of cleaning, why it last failed, if it did.
    errors: Mutex<[Option<Error>; 2]>,
    /// For each kind of cleaning that has failed, when it did, and how long it then pauses.
    backoffs: [Mutex<Option<(Instant, Duration)>>; 2],
    eviction: Task,
    is_stopped: Mutex<bool>,
    stopped: Condvar,
}

impl Background {
    pub fn cleaning_error(&self) -> Option<Error> {
        self.errors.lock().iter().flatten().next().cloned()
    }

    /// Sleeps for `time`, or until the log is closed.
    pub fn pause(&self, time: Duration) {
        drop(self.stopped.wait_while(self.is_stopped.lock(), time, |is_stopped| !*is_stopped));
    }

    pub(super) fn stop(&self) {
        *self.is_stopped.lock() = true;
        self.stopped.notify_all();
        self.eviction.stop();
    }
}

impl Evict for Store {
    fn evict(&self, at_once: bool) {
        match self.writer.as_ref().map(|writer| &writer.background.eviction) {
            Some(task) if task.is_started() && !at_once => task.run_now(),
            _ => self.close_idle_files(),
        }
    }
}

impl Store {
    pub fn start_tasks(self: &Arc<Self>) -> Result<()> {
        let writer = self.writable()?;
        let start = |task: &Task, priority, work: fn(&Store, &Writer) -> Option<Duration>| {
            let store = self.clone();
            let started = task.start(priority, move || work(&store, store.writer.as_ref()?));
            started.map_err(|error| Error::io("start a thread for", &self.dir.path, &error))
        };
        let wakeups = &writer.wakeups;
        start(&wakeups.flush, Priority::Urgent, |store, writer| {
            store.flush_on_demand(writer);
            None
        })?;
        start(&writer.background.eviction, Priority::Urgent, |store, _| {
            store.close_idle_files();
            None
        })?;
        if let SyncMode::Interval(_) = self.options.sync_mode {
            start(&wakeups.interval.task, Priority::Urgent, |store, writer| {
                writer.wakeups.interval.clear();
                writer.await_submits();
                // A failed sync stays with the claim, where the next append finds it.
                let _ = store.sync();
                None
            })?;
        }
        if self.cleans_itself(Cleaning::Retention) {
            start(&wakeups.retention, Priority::Housekeeping, |store, writer| {
                store.keep_clean(writer, Cleaning::Retention)
            })?;
        }
        if self.cleans_itself(Cleaning::Compaction) {
            start(&wakeups.compaction, Priority::Housekeeping, |store, writer| {
                store.keep_clean(writer, Cleaning::Compaction)
            })?;
        }
        start(&wakeups.tick.task, Priority::Housekeeping, Self::keep_time)?;
        wakeups.tick.task.run_in(TICK);
        wakeups.retention.run_now();
        wakeups.compaction.run_now();
        Ok(())
    }

    /// Runs a tick, and says how long it is until the active segment is too old.
    fn keep_time(&self, writer: &Writer) -> Option<Duration> {
        let wakeups = &writer.wakeups;
        wakeups.tick.clear();
        writer.await_submits();
        let ticked = self.tick(writer);
        wakeups.retention.run_now();
        wakeups.compaction.run_now();
        if ticked.is_err() {
            // A full disk may pass. A failed write stays with the claim, and nothing is left to do.
            return self.writable().is_ok().then_some(TICK);
        }
        let first_time = Some(writer.queue.lock().tip).filter(|it| !it.is_empty())?.first_time;
        let left = self.time_until(first_time.saturating_add(millis(self.options.seal_age())));
        let is_cleaned = self.options.retention.is_set() || self.options.compaction.is_some();
        Some(if is_cleaned { left.min(RECHECK) } else { left })
    }

    /// How long it is until `time` on the log's clock, and at least a fraction of a tick.
    pub fn time_until(&self, time: i64) -> Duration {
        let left = time.saturating_sub(self.dir.disk.now()).max(0);
        Duration::from_millis(left as u64).max(TICK / 4)
    }

    fn tick(&self, writer: &Writer) -> Result<()> {
        if self.options.sync_mode != SyncMode::Always {
            self.write_out()?;
        }
        self.publish(writer)?;
        self.sync_marks(writer)?;
        if writer.punching.is_due() {
            self.free_trimmed();
        }
        let now = self.dir.disk.now();
        self.roll_if(|active| self.must_roll(active, 0, now))
    }

    /// Applies a rule, and says when to do so again even if the log does not change.
    fn keep_clean(&self, writer: &Writer, cleaning: Cleaning) -> Option<Duration> {
        let mut backoff = writer.background.backoffs[cleaning as usize].lock();
        if let Some(left) = backoff.and_then(|(since, pause)| pause.checked_sub(since.elapsed())) {
            return Some(left);
        }
        if self.clean_and_report(writer, cleaning).is_err() {
            // What failed once will likely fail again, and may be costly to find out.
            let pause = backoff.map_or(TICK, |(_, pause)| (pause * 2).min(60 * TICK));
            *backoff = Some((Instant::now(), pause));
            return Some(pause);
        }
        *backoff = None;
        match cleaning {
            Cleaning::Retention => self.next_retention(),
            Cleaning::Compaction => self.next_compaction(),
        }
    }

    fn clean_and_report(&self, writer: &Writer, cleaning: Cleaning) -> Result<()> {
        let outcome = self.clean(cleaning);
        if !self.is_closed() {
            let error = outcome.clone().err();
            error.iter().for_each(|error| tracing::error!("cleaning will be tried again: {error}"));
            writer.background.errors.lock()[cleaning as usize] = error;
        }
        outcome
    }

    /// One round of all that the workers would do.
    pub fn maintain(&self) -> Result<()> {
        let writer = self.writable()?;
        if self.options.sync_mode != SyncMode::Manual {
            self.sync()?;
        }
        let ticked = self.tick(writer);
        let clean = |cleaning| match self.cleans_itself(cleaning) {
            true => self.clean_and_report(writer, cleaning),
            false => Ok(()),
        };
        clean(Cleaning::Retention).and(clean(Cleaning::Compaction)).and(ticked)
    }
}
