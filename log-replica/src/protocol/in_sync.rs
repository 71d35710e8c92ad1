//! Who is in sync, judged by time and not by entries.
//!
//! A burst puts every follower far behind, and none of them is at fault. So a follower is in sync
//! as long as it soon reaches where the leader's log ended a moment ago.

use std::collections::BTreeSet;
use std::time::Duration;

use log_core::Position;

use super::context::Context;
use super::leader::{Leader, committed};
use super::progress::Progress;
use super::record::{CommitRule, GroupRecord, NodeId};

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

impl Progress {
    /// Whether the follower is able to store more.
    fn is_working(&self, cx: &Context) -> bool {
        let is_stuck = self.condition.full && self.received < cx.log.position();
        self.is_alive(cx) && !self.condition.hung && !is_stuck
    }

    pub fn keeps_up(&self, cx: &Context) -> bool {
        self.is_working(cx) && self.lag.time(cx.now) <= cx.config.max_lag
    }

    /// Whether commits can wait for the follower without being held up for long.
    pub fn is_close(&self, cx: &Context) -> bool {
        let limit = cx.config.max_lag.min(cx.config.failure_timeout);
        self.is_working(cx) && self.lag.is_below(cx.now, limit)
    }
}

impl Leader {
    /// The record without the in-sync members that hold commits up, if there are any to drop.
    pub fn shrunk(&self, cx: &Context) -> Option<GroupRecord> {
        let record = cx.record();
        if record.commit != CommitRule::InSync {
            return None;
        }
        let is_sound = |id: &NodeId| {
            record.is_voter(*id) && self.followers.get(id).is_none_or(|f| f.keeps_up(cx))
        };
        if record.in_sync.iter().all(is_sound) {
            return None;
        }
        let mut set: BTreeSet<_> = record.in_sync.iter().copied().filter(is_sound).collect();
        // Whoever holds everything committed can take a place in the same swap.
        let is_ready = |id: &NodeId| is_sound(id) && self.synced(cx, *id) >= committed(cx);
        set.extend(record.seats().filter(is_ready));

        // Slow members stay if the set would be too small. Dead ones would gain it nothing.
        let mut slow: Vec<_> = (record.in_sync.difference(&set))
            .filter_map(|id| self.followers.get(id))
            .filter(|follower| follower.is_alive(cx))
            .collect();
        slow.sort_by_key(|follower| (follower.is_working(cx), follower.synced));
        while set.len() < record.quorum() {
            set.insert(slow.pop()?.id);
        }
        (set != record.in_sync).then(|| GroupRecord { in_sync: set, ..record.clone() })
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
