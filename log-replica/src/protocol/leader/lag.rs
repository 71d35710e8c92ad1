//! How far a follower is behind, judged by time and not by entries.
//!
//! A burst puts every follower far behind, and none of them is at fault. So a follower keeps up as
//! long as it soon reaches where the leader's log ended a moment ago.

use std::time::Duration;

use log_core::Position;

/// How long ago the leader's log ended where a follower's does now, at most.
#[derive(Debug)]
pub(super) struct Lag {
    since: Duration,
    caught_up_at: Option<Duration>,
    /// An end of the leader's log that the follower has yet to reach, and its time.
    goal: Option<(Position, Duration)>,
}

impl Lag {
    pub fn new(now: Duration) -> Self {
        Self { since: now, caught_up_at: None, goal: None }
    }

    pub fn on_synced(&mut self, now: Duration, synced: Position, end: Position) {
        if let Some((_, at)) = self.goal.take_if(|(goal, _)| synced >= *goal) {
            self.caught_up_at = Some(at);
        }
        if synced >= end {
            self.caught_up_at = Some(now);
        } else {
            self.goal.get_or_insert((end, now));
        }
    }

    pub fn time(&self, now: Duration) -> Duration {
        now.saturating_sub(self.caught_up_at.unwrap_or(self.since))
    }

    /// Whether the follower has shown that it is less than `limit` behind.
    pub fn is_below(&self, now: Duration, limit: Duration) -> bool {
        self.caught_up_at.is_some() && self.time(now) < limit
    }
}

#[cfg(test)]
mod tests {
    use log_core::{Epoch, Offset};

    use super::*;

    /// The lag after a minute of 1,000 entries a second, of which the follower syncs `rate`.
    fn lag_after_a_minute(behind: u64, rate: u64) -> Duration {
        let at = |offset| Position::new(Epoch(1), Offset(offset));
        let mut lag = Lag::new(Duration::ZERO);
        for second in 1..=60 {
            let now = Duration::from_secs(second);
            lag.on_synced(now, at(second * rate), at(behind + second * 1000));
        }
        lag.time(Duration::from_secs(60))
    }

    #[test]
    fn follower_that_is_always_a_burst_behind_has_little_lag() {
        assert!(lag_after_a_minute(1000, 1000) <= Duration::from_secs(2));
    }

    #[test]
    fn follower_that_never_gains_has_growing_lag() {
        assert!(lag_after_a_minute(0, 500) >= Duration::from_secs(28));
    }
}
