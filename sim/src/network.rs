//! The simulated network. It may lose, repeat, delay and reorder messages, and cut any link in
//! either direction. It never changes a message.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

/// The coordinator's place in the network.
pub(crate) const COORDINATOR: u64 = 0;

pub(crate) struct Network {
    pub cut: BTreeSet<(u64, u64)>,
    pub micros: Range<u64>,
    /// Of a thousand messages, how many are lost, how many repeated and how many very late.
    pub unruliness: u32,
    /// Extra delay on single links.
    pub slow: BTreeMap<(u64, u64), Duration>,
    /// When the last orderly message on each link arrives.
    last: BTreeMap<(u64, u64), Duration>,
}

impl Network {
    pub fn new() -> Self {
        Self {
            cut: BTreeSet::new(),
            micros: 100..1000,
            unruliness: 0,
            slow: BTreeMap::new(),
            last: BTreeMap::new(),
        }
    }

    pub fn is_open(&self, from: u64, to: u64) -> bool {
        !self.cut.contains(&(from, to))
    }

    pub fn misbehaves(&self, rng: &mut Rng) -> bool {
        self.unruliness > 0 && rng.u32(..1000) < self.unruliness
    }

    /// When a message that is sent now arrives, if it does.
    pub fn arrival(&mut self, rng: &mut Rng, now: Duration, link: (u64, u64)) -> Option<Duration> {
        if self.cut.contains(&link) || self.misbehaves(rng) {
            return None;
        }
        let delay = Duration::from_micros(rng.u64(self.micros.clone()));
        let at = now + delay + self.slow.get(&link).copied().unwrap_or_default();
        if self.misbehaves(rng) {
            let longest = 1 << rng.u32(1..12);
            return Some(at + Duration::from_millis(rng.u64(..longest)));
        }
        let last = self.last.entry(link).or_default();
        *last = at.max(*last);
        Some(*last)
    }
}
