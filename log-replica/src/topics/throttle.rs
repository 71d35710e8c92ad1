//! Holds back the reads for followers that are catching up, for all logs together.

use std::collections::VecDeque;
use std::time::Duration;

use super::shelf::Job;

#[derive(Default)]
pub(super) struct Throttle {
    /// How many bytes may still be read.
    credit: i64,
    held: VecDeque<Job>,
}

impl Throttle {
    pub fn hold(&mut self, job: Job) {
        self.held.push_back(job);
    }

    /// The next read, if there is credit.
    pub fn release(&mut self) -> Option<Job> {
        self.credit.is_positive().then(|| self.held.pop_front())?
    }

    /// A follower must be able to gain on a log, however fast that grows.
    pub fn on_appended(&mut self, bytes: usize) {
        self.credit += 2 * bytes as i64;
    }

    pub fn on_read(&mut self, bytes: usize) {
        self.credit -= bytes as i64;
    }

    /// Gives the credit of one `period`. What is not used is not saved up.
    pub fn refill(&mut self, bytes_per_second: u64, period: Duration) {
        let earned = ((bytes_per_second as f64 * period.as_secs_f64()) as i64).max(1);
        self.credit = self.credit.saturating_add(earned).min(earned);
    }
}
