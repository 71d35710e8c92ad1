//! Keeps a follower that is far behind from slowing the appends of the others.

use std::time::Duration;

use super::appends::Appends;
use crate::protocol::context::Context;

/// Lets a follower read as fast as the log grows, plus the configured rate.
pub(super) struct Throttle {
    credit: i64,
    filled_at: Duration,
    /// The leader's count of appended bytes at that time.
    appended: u64,
}

impl Throttle {
    pub fn new(now: Duration) -> Self {
        Self { credit: 0, filled_at: now, appended: 0 }
    }

    pub fn allows(&mut self, cx: &mut Context, appends: &Appends) -> bool {
        let rate = cx.config.catch_up_bytes_per_second as f64;
        let earned = |time: Duration| (rate * time.as_secs_f64()) as i64;
        let grown = (appends.total_bytes() - self.appended) as i64;
        let most = earned(cx.config.heartbeat()).saturating_add(cx.config.fetch_bytes as i64);
        let credit = self.credit.saturating_add(earned(cx.since(self.filled_at)));
        self.credit = credit.saturating_add(grown).min(most);
        (self.filled_at, self.appended) = (cx.now, appends.total_bytes());
        if !appends.are_flowing(cx) {
            self.credit = self.credit.max(0);
        }
        cx.counters.throttled += u64::from(self.credit < 0);
        self.credit >= 0
    }

    pub fn spend(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_sub(bytes as i64);
    }
}
