//! How a change to a log asks for background work. A log that nothing changes has none scheduled,
//! unless something in it is going to expire.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::disk::Disk;
use crate::options::SyncMode;
use crate::workers::{Task, Timer};

/// How long after a change the marks are synced, and entries that nobody waits for are written.
pub(crate) const TICK: Duration = Duration::from_millis(500);

/// A log with a cleaning rule looks this often for what no event announces: a clock that has been
/// set, or a disk that others have filled.
pub(crate) const RECHECK: Duration = Duration::from_secs(60);

/// How long it is until `time` on the clock of `disk`. It is never so short that a task would spin.
pub(crate) fn time_until(disk: &dyn Disk, time: i64) -> Duration {
    Duration::from_millis(time.saturating_sub(disk.now()).max(0) as u64).max(TICK / 4)
}

/// A log that is opened with `background(false)` starts none of these, so they do nothing.
#[derive(Debug)]
pub(crate) struct Wakeups {
    /// Writes and syncs the queue for those who do not do so themselves.
    pub flush: Task,
    /// Syncs in [`SyncMode::Interval`].
    pub interval: Timer,
    /// Syncs the marks, seals an old segment, and has the cleaning rules looked at.
    pub tick: Timer,
    pub retention: Task,
    pub compaction: Task,
    pub packing: Task,
    pub upload: Task,
    /// Closes files for the file cache.
    pub eviction: Task,
    is_punch_due: AtomicBool,
}

impl Wakeups {
    pub fn new(mode: SyncMode) -> Self {
        let interval = if let SyncMode::Interval(interval) = mode { interval } else { TICK };
        Self {
            flush: Task::default(),
            interval: Timer::new(interval),
            tick: Timer::new(TICK),
            retention: Task::default(),
            compaction: Task::default(),
            packing: Task::default(),
            upload: Task::default(),
            eviction: Task::default(),
            is_punch_due: AtomicBool::new(false),
        }
    }

    /// Asks the next tick to free the trimmed start of the first segment: an append has found the
    /// disk full, or the last attempt had to wait for a reader.
    pub fn request_punch(&self) {
        self.is_punch_due.store(true, Ordering::SeqCst);
        self.tick.set();
    }

    pub fn is_punch_due(&self) -> bool {
        self.is_punch_due.load(Ordering::SeqCst)
    }

    pub fn take_punch_request(&self) -> bool {
        self.is_punch_due.swap(false, Ordering::SeqCst)
    }

    pub fn stop(&self) {
        [
            &self.flush,
            &self.interval.task,
            &self.tick.task,
            &self.retention,
            &self.compaction,
            &self.packing,
            &self.upload,
            &self.eviction,
        ]
        .into_iter()
        .for_each(Task::stop);
    }
}
