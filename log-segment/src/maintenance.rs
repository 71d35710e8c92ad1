//! The background work of one log. Each kind is a task of its own on the shared workers, so that
//! none holds up another. Without workers, the caller runs one round of all of them at a time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::bucket::Uploader;
use crate::clean::{Compactor, TombstoneHold, Trimmer, pack_next};
use crate::disk::millis;
use crate::file_cache::Evict;
use crate::format::LogKind;
use crate::locks::Mutex;
use crate::log::Log;
use crate::manifest::DropCause;
use crate::options::SyncMode;
use crate::segments::Segments;
use crate::store::{Store, Writer};
use crate::wakeups::{RECHECK, TICK, time_until};
use crate::workers::{Priority, Task};
use crate::write::Appender;
use crate::{Error, Result};

/// One of the cleaning rules that a log is opened with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Retention,
    Compaction,
    Packing,
    Upload,
}

/// How a rule failed the last time that it was applied.
#[derive(Clone, Debug)]
struct CleaningFailure {
    error: Error,
    at: Instant,
    /// The workers leave the rule alone for this long.
    backoff: Duration,
}

#[derive(Debug)]
pub(crate) struct Maintenance {
    pub trimmer: Trimmer,
    pub compactor: Compactor,
    pub uploader: Uploader,
    appender: Arc<Appender>,
    this: Weak<Self>,
    /// By rule.
    failures: Mutex<[Option<CleaningFailure>; 4]>,
    /// Whether the log has been opened in full, and not closed.
    is_running: AtomicBool,
}

impl Evict for Maintenance {
    fn evict(&self, at_once: bool) {
        match &self.appender.wakeups.eviction {
            task if task.is_started() && !at_once => task.run_now(),
            _ => self.appender.close_idle_files(),
        }
    }
}

impl Maintenance {
    pub fn new(appender: &Arc<Appender>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            trimmer: Trimmer::new(appender),
            compactor: Compactor::new(appender),
            appender: appender.clone(),
            uploader: Uploader::default(),
            this: this.clone(),
            failures: Mutex::default(),
            is_running: AtomicBool::new(false),
        })
    }

    /// The log, for work that needs all of it.
    pub fn log(&self) -> Log {
        let maintenance = self.this.upgrade().expect("it is only ever used through its Arc");
        Log { store: Store::borrowed(Writer { appender: self.appender.clone(), maintenance }) }
    }

    /// Publishes what is left before the log is closed, so that a program which ends at once leaves
    /// nothing behind. What fails here is done after the next open.
    pub fn publish_rest(&self) {
        if self.is_running.swap(false, Ordering::SeqCst) && self.applies(Rule::Upload) {
            let published =
                self.appender.sync().and_then(|()| self.uploader.run(&self.log(), true));
            if let Err(error) = published {
                tracing::warn!("the bucket lacks the end of the log until its next open: {error}");
            }
        }
    }

    /// Registers the log's tasks with the workers.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let Appender { segments, wakeups, .. } = &*self.appender;
        let start = |task: &Task, priority, work: fn(&Self) -> Option<Duration>| {
            let this = self.clone();
            let started = task.start(priority, move || work(&this));
            started.map_err(|error| Error::io("start a thread for", &segments.dir.path, &error))
        };
        start(&wakeups.flush, Priority::Urgent, |this| {
            this.appender.flush_on_demand();
            None
        })?;
        start(&wakeups.eviction, Priority::Urgent, |this| {
            this.appender.close_idle_files();
            None
        })?;
        if let SyncMode::Interval(_) = segments.options.sync_mode {
            start(&wakeups.interval.task, Priority::Urgent, |this| {
                this.appender.wakeups.interval.clear();
                this.appender.await_submits();
                // A failed sync fails the log, so the next append reports it.
                let _ = this.appender.sync();
                None
            })?;
        }
        if self.applies(Rule::Retention) {
            start(&wakeups.retention, Priority::Housekeeping, |this| {
                this.run_rule(Rule::Retention)
            })?;
        }
        if self.applies(Rule::Compaction) {
            start(&wakeups.compaction, Priority::Housekeeping, |this| {
                this.run_rule(Rule::Compaction)
            })?;
        }
        if self.applies(Rule::Packing) {
            start(&wakeups.packing, Priority::Housekeeping, |this| this.run_rule(Rule::Packing))?;
        }
        if self.applies(Rule::Upload) {
            start(&wakeups.upload, Priority::Housekeeping, |this| this.run_rule(Rule::Upload))?;
        }
        self.is_running.store(true, Ordering::SeqCst);
        start(&wakeups.tick.task, Priority::Housekeeping, Self::run_tick)?;
        wakeups.tick.task.run_in(TICK);
        wakeups.retention.run_now();
        wakeups.compaction.run_now();
        wakeups.packing.run_now();
        wakeups.upload.run_now();
        Ok(())
    }

    /// Waits for the tasks that are running, and removes them all. The log must have been closed.
    pub fn stop(&self) {
        self.compactor.stop();
        self.appender.wakeups.stop();
    }

    /// One round of all that the workers would do.
    pub fn run_once(&self) -> Result<()> {
        if self.appender.segments.options.sync_mode != SyncMode::Manual {
            self.appender.sync()?;
        }
        let ticked = self.tick();
        let clean = |rule| if self.applies(rule) { self.clean(rule) } else { Ok(()) };
        let rules = [Rule::Retention, Rule::Compaction, Rule::Packing, Rule::Upload];
        rules.map(clean).into_iter().chain([ticked]).collect()
    }

    pub fn cleaning_error(&self) -> Option<Error> {
        self.failures.lock().iter().flatten().next().map(|failure| failure.error.clone())
    }

    /// The tick task. It says how long it is until the active segment is too old.
    fn run_tick(&self) -> Option<Duration> {
        let appender = &*self.appender;
        let Appender { segments, wakeups, .. } = appender;
        wakeups.tick.clear();
        appender.await_submits();
        let ticked = self.tick();
        wakeups.retention.run_now();
        wakeups.compaction.run_now();
        wakeups.packing.run_now();
        wakeups.upload.run_now();
        if ticked.is_err() {
            // A full disk may pass. After a failed write, nothing is left to do until a reopen.
            return appender.check_writable().is_ok().then_some(TICK);
        }
        let first_time = Some(appender.tail()).filter(|it| !it.is_empty())?.first_time;
        let options = &segments.options;
        let left =
            time_until(&*options.disk, first_time.saturating_add(millis(options.seal_age())));
        let is_cleaned = options.retention.is_set() || options.compaction.is_some();
        Some(if is_cleaned { left.min(RECHECK) } else { left })
    }

    fn tick(&self) -> Result<()> {
        let appender = &*self.appender;
        // Bytes that were written out could not go to the journal any more.
        if !appender.tick_journaled() && appender.segments.options.sync_mode != SyncMode::Always {
            appender.write_out()?;
        }
        appender.manifest.write_marks()?;
        appender.manifest.sync_marks()?;
        if appender.wakeups.is_punch_due() {
            self.trimmer.free_trimmed();
        }
        let now = appender.segments.dir.disk.now();
        appender.roll_if(|active| appender.must_roll(active, 0, now))
    }

    /// Whether the log applies this rule by itself. A replica is told when to.
    fn applies(&self, rule: Rule) -> bool {
        let segments = &self.appender.segments;
        let is_set = match rule {
            Rule::Retention => segments.options.retention.is_set(),
            Rule::Compaction => {
                segments.options.compaction.as_ref().is_some_and(|it| it.background)
            }
            Rule::Packing => segments.options.compresses(),
            Rule::Upload => segments.options.bucket.is_bound,
        };
        is_set && segments.state().layout.head.kind != LogKind::Replica
    }

    /// The task of a rule. It says when to apply that again even if the log does not change.
    fn run_rule(&self, rule: Rule) -> Option<Duration> {
        let backoff_left = || {
            let failure = self.failures.lock()[rule as usize].clone()?;
            failure.backoff.checked_sub(failure.at.elapsed())
        };
        if let Some(left) = backoff_left() {
            return Some(left);
        }
        match (self.clean(rule), rule) {
            (Err(_), _) => Some(backoff_left().unwrap_or(TICK)),
            (Ok(()), Rule::Retention) => self.trimmer.next_retention(),
            (Ok(()), Rule::Compaction) => self.compactor.next_compaction(),
            (Ok(()), Rule::Packing) => None,
            (Ok(()), Rule::Upload) => {
                // Retention needs to know what the bucket holds.
                self.appender.wakeups.retention.run_now();
                self.uploader.next_run(&self.log())
            }
        }
    }

    /// Packs the segments that are ready, at the background's rate.
    pub fn pack_sealed(&self) -> Result<()> {
        while pack_next(&self.appender, &self.compactor)? {}
        Ok(())
    }

    /// Applies a rule, and records how that went.
    fn clean(&self, rule: Rule) -> Result<()> {
        let Segments { options, .. } = &*self.appender.segments;
        let outcome = match (rule, &options.compaction) {
            (Rule::Retention, _) => {
                self.trimmer.retain_local(&options.retention, DropCause::Retention)
            }
            (Rule::Compaction, Some(settings)) => {
                match self.compactor.is_compaction_due(settings.lag) {
                    Ok(true) => self.compactor.compact(settings, TombstoneHold::Cursors, true),
                    is_due => is_due.map(drop),
                }
            }
            (Rule::Compaction, None) => Ok(()),
            (Rule::Packing, _) => self.pack_sealed(),
            (Rule::Upload, _) => self.uploader.run(&self.log(), false),
        };
        if !self.appender.segments.is_closed() {
            let error = outcome.clone().err();
            error.iter().for_each(|error| tracing::error!("cleaning will be tried again: {error}"));
            // What failed once will likely fail again, and may be costly to find out.
            let failure = &mut self.failures.lock()[rule as usize];
            let most = if rule == Rule::Upload { 10 * TICK } else { 60 * TICK };
            let backoff = failure.as_ref().map_or(TICK, |last| (last.backoff * 2).min(most));
            *failure = error.map(|error| CleaningFailure { error, at: Instant::now(), backoff });
        }
        outcome
    }
}
