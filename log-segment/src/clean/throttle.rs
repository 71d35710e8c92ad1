//! Holds the rewriting of segments to a rate, so that appends keep their share of the disk.

use std::time::{Duration, Instant};

use crate::Result;
use crate::locks::{Condvar, Mutex};
use crate::segments::Segments;

/// A sleep that closing the log cuts short.
#[derive(Debug, Default)]
pub(super) struct Sleeper {
    is_stopped: Mutex<bool>,
    stopped: Condvar,
}

impl Sleeper {
    /// Wakes whoever sleeps, so that it finds the log closed.
    pub fn stop(&self) {
        *self.is_stopped.lock() = true;
        self.stopped.notify_all();
    }

    fn sleep(&self, time: Duration) {
        drop(self.stopped.wait_while(self.is_stopped.lock(), time, |is_stopped| !*is_stopped));
    }
}

/// Counts the bytes that a run moves, reports them, and holds it to its rate.
pub(super) struct Throttle<'a> {
    segments: &'a Segments,
    sleeper: &'a Sleeper,
    rate: Option<u64>,
    start: Instant,
    done: u64,
    total: u64,
}

impl<'a> Throttle<'a> {
    /// `rate` is in bytes a second.
    pub fn new(segments: &'a Segments, sleeper: &'a Sleeper, rate: Option<u64>) -> Self {
        Self { segments, sleeper, rate, start: Instant::now(), done: 0, total: 0 }
    }

    /// Says how many bytes are still to come.
    pub fn expect(&mut self, bytes: u64) {
        self.total = self.done + bytes;
    }

    pub fn spend(&mut self, bytes: u32) -> Result<()> {
        let before = self.done;
        self.done += u64::from(bytes);
        if before >> 18 != self.done >> 18 {
            self.segments.options.progress.report(self.done, self.total);
            if let Some(rate) = self.rate.filter(|_| self.segments.options.background) {
                let due = Duration::from_secs_f64(self.done as f64 / rate as f64);
                self.sleeper.sleep(due.saturating_sub(self.start.elapsed()));
            }
        }
        self.segments.check()
    }
}
