//! How a change to a log asks for background work. A log that nothing changes has none scheduled,
//! unless something in it is going to expire.

use std::time::Duration;

use crate::SyncMode;
use crate::workers::{Task, Timer};

/// How long after a change the marks are synced, and entries that nobody waits for are written.
pub(crate) const TICK: Duration = Duration::from_millis(500);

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
        }
    }

    pub fn stop(&self) {
        [&self.flush, &self.interval.task, &self.tick.task, &self.retention, &self.compaction]
            .into_iter()
            .for_each(Task::stop);
    }
}
