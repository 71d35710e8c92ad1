//! The simulated network. It may lose, repeat, delay and reorder messages, and cut any link in
//! either direction. It never changes a message.
//!
//! A link between nodes has two connections, as in the real node: one for entries and checkpoints,
//! and one for the rest. If the link has a rate, the former take time by their size, and the latter
//! wait behind them for as long as the link's buffer lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

/// The coordinator's place in the network.
pub(crate) const COORDINATOR: u64 = 0;

/// What a slow link can carry.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub bytes_per_second: u64,
    /// The longest that a small message waits behind a large one.
    pub buffer: Duration,
}

pub(crate) struct Network {
    pub cut: BTreeSet<(u64, u64)>,
    pub micros: Range<u64>,
    /// Of a thousand messages, how many are lost, how many repeated and how many very late.
    pub unruliness: u32,
    /// Extra delay on single links.
    pub slow: BTreeMap<(u64, u64), Duration>,
    /// The links that have a rate, and when each will have sent all the entries that it was given.
    pub limited: BTreeMap<(u64, u64), (Capacity, Duration)>,
    /// When the last orderly message arrives on each link's connection for entries, or its other.
    last: BTreeMap<((u64, u64), bool), Duration>,
}

impl Network {
    pub fn new() -> Self {
        Self {
            cut: BTreeSet::new(),
            micros: 100..1000,
            unruliness: 0,
            slow: BTreeMap::new(),
            limited: BTreeMap::new(),
            last: BTreeMap::new(),
        }
    }

    pub fn is_open(&self, from: u64, to: u64) -> bool {
        !self.cut.contains(&(from, to))
    }

    pub fn misbehaves(&self, rng: &mut Rng) -> bool {
        self.unruliness > 0 && rng.u32(..1000) < self.unruliness
    }

    /// Lifts every cut, delay and rate. What is still on a slow link is overtaken.
    pub fn heal(&mut self) {
        self.last.retain(|(link, _), _| !self.limited.contains_key(link));
        self.cut.clear();
        self.slow.clear();
        self.limited.clear();
    }

    /// The time during which the link sends a message: one of entries if it has a `size`.
    pub fn occupy(
        &mut self,
        now: Duration,
        link: (u64, u64),
        size: Option<usize>,
    ) -> Range<Duration> {
        let Some((capacity, busy_until)) = self.limited.get_mut(&link) else { return now..now };
        let start = now.max(*busy_until);
        let Some(size) = size else {
            let at = start.min(now + capacity.buffer);
            return at..at;
        };
        *busy_until =
            start + Duration::from_secs_f64(size as f64 / capacity.bytes_per_second as f64);
        start..*busy_until
    }

    /// When a message arrives whose last byte is sent at `now`, if it does.
    pub fn arrival(
        &mut self,
        rng: &mut Rng,
        now: Duration,
        link: (u64, u64),
        is_bulk: bool,
    ) -> Option<Duration> {
        if self.cut.contains(&link) || self.misbehaves(rng) {
            return None;
        }
        let delay = Duration::from_micros(rng.u64(self.micros.clone()));
        let at = now + delay + self.slow.get(&link).copied().unwrap_or_default();
        if self.misbehaves(rng) {
            let longest = 1 << rng.u32(1..12);
            return Some(at + Duration::from_millis(rng.u64(..longest)));
        }
        let last = self.last.entry((link, is_bulk)).or_default();
        *last = at.max(*last);
        Some(*last)
    }
}
