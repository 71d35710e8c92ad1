//! The order in which a node's replicas get attention.
//!
//! When a node dies or returns, thousands of logs have something to do at once. If all of them ran
//! their timers, heartbeats would be late and healthy leaders deposed. So a replica is *visited* in
//! its turn, and only so many visits are open at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::records::LogKey;

/// Those that a peer waits for may go this many times beyond the usual limit.
const URGENT_FACTOR: usize = 4;

/// Keys, each with one time.
#[derive(Default)]
pub(super) struct Timers {
    by_key: BTreeMap<LogKey, Duration>,
    by_time: BTreeSet<(Duration, LogKey)>,
}

impl Timers {
    pub fn set(&mut self, key: LogKey, at: Option<Duration>) {
        let old = match at {
            Some(at) => self.by_key.insert(key, at),
            None => self.by_key.remove(&key),
        };
        if old != at {
            old.into_iter().for_each(|old| _ = self.by_time.remove(&(old, key)));
            self.by_time.extend(at.map(|at| (at, key)));
        }
    }

    pub fn contains(&self, key: LogKey) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn next(&self) -> Option<Duration> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Duration) -> Option<LogKey> {
        let &(_, key) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.set(key, None);
        Some(key)
    }
}

/// Keys in order of arrival, each at most once.
#[derive(Default)]
pub(super) struct Queue {
    order: VecDeque<LogKey>,
    waiting: BTreeSet<LogKey>,
}

impl Queue {
    pub fn push(&mut self, key: LogKey) {
        if self.waiting.insert(key) {
            self.order.push_back(key);
        }
    }

    pub fn pop(&mut self) -> Option<LogKey> {
        std::iter::from_fn(|| self.order.pop_front()).find(|key| self.waiting.remove(key))
    }

    fn remove(&mut self, key: LogKey) {
        self.waiting.remove(&key);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

/// Gives keys their turn one after another, round and round.
pub(super) struct Rota {
    last: Option<LogKey>,
    last_at: Duration,
}

impl Rota {
    pub fn new(now: Duration) -> Self {
        Self { last: None, last_at: now }
    }

    pub fn last(&self) -> Option<LogKey> {
        self.last
    }

    /// The key whose turn has come, if one round of all `keys` is to take `round`.
    pub fn take_due<T>(
        &mut self,
        now: Duration,
        round: Duration,
        keys: &BTreeMap<LogKey, T>,
    ) -> Option<LogKey> {
        if now < self.last_at + round / (keys.len() as u32).max(1) {
            return None;
        }
        let later = self.last.into_iter().flat_map(|last| keys.range((Excluded(last), Unbounded)));
        (self.last, self.last_at) = (later.chain(keys).map(|(&key, _)| key).next(), now);
        self.last
    }
}

#[derive(Default)]
pub(super) struct Visits {
    limit: usize,
    urgent: Queue,
    /// Those that have lost their leader.
    soon: Queue,
    ordinary: Queue,
    later: Timers,
    /// Each with when it stops counting, whether or not it has ended.
    open: Timers,
}

impl Visits {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn ask(&mut self, key: LogKey) {
        self.ordinary.push(key);
    }

    pub fn ask_soon(&mut self, key: LogKey) {
        self.soon.push(key);
    }

    pub fn ask_urgently(&mut self, key: LogKey) {
        self.urgent.push(key);
    }

    /// Asks for a visit at that time. Returns `false` if one is set for some time already.
    pub fn ask_at(&mut self, key: LogKey, at: Duration) -> bool {
        let is_new = !self.later.contains(key);
        if is_new {
            self.later.set(key, Some(at));
        }
        is_new
    }

    pub fn is_asked(&self, key: LogKey) -> bool {
        self.ordinary.waiting.contains(&key) || self.soon.waiting.contains(&key)
    }

    pub fn are_done(&self) -> bool {
        self.urgent.is_empty() && self.soon.is_empty() && self.ordinary.is_empty()
    }

    pub fn can_begin(&self) -> bool {
        match self.urgent.is_empty() {
            true => !self.are_done() && self.open.len() < self.limit,
            false => self.open.len() < self.limit * URGENT_FACTOR,
        }
    }

    /// The next to visit. Its visit counts as open until it ends, or until `until`.
    pub fn begin(&mut self, until: Duration) -> Option<LogKey> {
        self.can_begin().then_some(())?;
        let key = self.urgent.pop().or_else(|| self.soon.pop()).or_else(|| self.ordinary.pop())?;
        self.soon.remove(key);
        self.ordinary.remove(key);
        self.open.set(key, Some(until));
        Some(key)
    }

    pub fn end(&mut self, key: LogKey) {
        self.open.set(key, None);
    }

    pub fn tick(&mut self, now: Duration) {
        while self.open.pop_due(now).is_some() {}
        while let Some(key) = self.later.pop_due(now) {
            self.ordinary.push(key);
        }
    }
}
