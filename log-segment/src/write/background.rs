//! The writer's threads: one writes and syncs for those who do not wait, one keeps time, and one
//! applies each rule of cleaning. They are apart so that none of these holds up another.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::Writer;
use crate::clean::Cleaning;
use crate::locks::{Condvar, Mutex};
use crate::store::Store;
use crate::{Error, Result, SyncMode, spawn_thread};

const TICK: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct Background {
    /// Held by whoever compacts. It says when tombstones that were too young are due.
    pub compaction: Mutex<Option<i64>>,
    /// For each kind of cleaning, why it last failed, if it did.
    errors: Mutex<[Option<Error>; 2]>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    news: Mutex<News>,
    told: Condvar,
}

#[derive(Debug, Default)]
struct News {
    is_stopped: bool,
    has_rolled: bool,
}

impl Background {
    pub fn cleaning_error(&self) -> Option<Error> {
        self.errors.lock().iter().flatten().next().cloned()
    }

    /// Sleeps, and says whether the log is still open.
    pub fn pause(&self, time: Duration) -> bool {
        !self.told.wait_while(self.news.lock(), time, |news| !news.is_stopped).is_stopped
    }

    /// As [`Self::pause`], but a roll ends it, since there may then be a segment to drop.
    fn pause_until_roll(&self, time: Duration) -> bool {
        let is_quiet = |news: &mut News| !news.is_stopped && !std::mem::take(&mut news.has_rolled);
        !self.told.wait_while(self.news.lock(), time, is_quiet).is_stopped
    }

    pub(super) fn note_roll(&self) {
        self.news.lock().has_rolled = true;
        self.told.notify_all();
    }

    pub(super) fn stop(&self) {
        self.news.lock().is_stopped = true;
        self.told.notify_all();
        let threads = std::mem::take(&mut *self.threads.lock());
        // A waker may close the log from the sync thread.
        for handle in threads.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }
}

impl Store {
    pub fn start_threads(self: &Arc<Self>) -> Result<()> {
        let writer = self.writable()?;
        let spawn = |name: &str, work: fn(&Store, &Writer)| -> Result<()> {
            let store = self.clone();
            let run = move || store.writer.iter().for_each(|writer| work(&store, writer));
            let handle = spawn_thread(name, run);
            let handle = handle.map_err(|e| Error::io("start a thread for", &self.dir.path, &e))?;
            writer.background.threads.lock().push(handle);
            Ok(())
        };
        spawn("tidelog-sync", Self::sync_on_demand)?;
        spawn("tidelog-timer", Self::keep_time)?;
        if self.cleans_itself(Cleaning::Retention) {
            spawn("tidelog-retain", |store, writer| store.keep_clean(writer, Cleaning::Retention))?;
        }
        if self.cleans_itself(Cleaning::Compaction) {
            spawn("tidelog-compact", |store, writer| {
                store.keep_clean(writer, Cleaning::Compaction)
            })?;
        }
        Ok(())
    }

    fn sync_on_demand(&self, writer: &Writer) {
        let mut queue = writer.queue.lock();
        while !self.is_closed() {
            if queue.may_flush() && writer.outcome(queue.demand).is_none() {
                self.flush(writer, queue, true);
                queue = writer.queue.lock();
            } else if self.is_write_due(&queue) {
                self.flush(writer, queue, false);
                queue = writer.queue.lock();
            } else if writer.claim.failure().is_some() && !queue.waiters.is_empty() {
                writer.release(queue);
                queue = writer.queue.lock();
            } else {
                queue.is_syncer_idle = true;
                queue = writer.wanted.wait(queue);
            }
        }
    }

    fn keep_time(&self, writer: &Writer) {
        let tick = match self.options.sync_mode {
            SyncMode::Interval(interval) => interval.min(TICK),
            _ => TICK,
        };
        let mut ticks = 0u64;
        while writer.background.pause(tick) {
            ticks += 1;
            let every = |period: Duration| {
                ticks.is_multiple_of((period.as_nanos() / tick.as_nanos()) as u64)
            };
            // A failed write stays with the claim, and a full disk shows at the next append.
            if matches!(self.options.sync_mode, SyncMode::Interval(interval) if every(interval)) {
                let _ = self.sync();
            }
            if every(TICK) {
                let _ = self.tick(writer);
            }
        }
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

    fn keep_clean(&self, writer: &Writer, cleaning: Cleaning) {
        let mut pause = TICK / 2;
        loop {
            // What failed once will likely fail again, and may be costly to find out.
            let is_open = if self.clean_and_report(writer, cleaning).is_ok() {
                pause = TICK / 2;
                match cleaning {
                    Cleaning::Retention => writer.background.pause_until_roll(TICK / 4),
                    Cleaning::Compaction => writer.background.pause(TICK / 4),
                }
            } else {
                pause = (pause * 2).min(60 * TICK);
                writer.background.pause(pause)
            };
            if !is_open {
                return;
            }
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

    /// One round of all that the threads would do.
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
