//! Who waits for which batch to be durable. Batches are numbered from 1 as they are queued.
//!
//! Threads that wait for the same sync share a gate, so that one system call wakes them all. The
//! first of them has a gate of its own, since it alone is woken to do that sync.

use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub(super) type Gate = Arc<OnceLock<()>>;

/// Threads that sleep at the same gate.
#[derive(Debug)]
struct WaitGroup {
    /// The last batch that any of them waits for.
    number: u64,
    size: u64,
    gate: Gate,
}

#[derive(Debug, Default)]
pub(super) struct Waiters {
    /// In order of arrival.
    groups: Vec<WaitGroup>,
    /// Futures, each with the number that it waits for. They cannot flush, so the flush task does.
    tasks: Vec<(u64, Waker)>,
    /// The last batch that a sync has begun for.
    pub syncing: u64,
}

/// Those who are to be woken once the queue's lock is let go.
#[must_use]
pub(super) struct Woken {
    /// Threads whose batches are not durable yet. They are woken so that one of them flushes next.
    next_flusher: Option<WaitGroup>,
    groups: Vec<WaitGroup>,
    tasks: Vec<(u64, Waker)>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.tasks.is_empty()
    }

    pub fn threads(&self) -> u64 {
        self.groups.iter().map(|group| group.size).sum()
    }

    /// The gate opens when the batch is durable, or when the thread must look again.
    pub fn add_thread(&mut self, number: u64) -> Gate {
        let syncing = self.syncing;
        let is_later = number > syncing;
        // Of those who wait for a later sync, the first stays alone, and all others share a gate.
        let mut same_sync = self.groups.iter_mut().filter(|it| (it.number > syncing) == is_later);
        if let Some(group) = same_sync.nth(is_later.into()) {
            (group.number, group.size) = (group.number.max(number), group.size + 1);
            return group.gate.clone();
        }
        let gate = Gate::default();
        self.groups.push(WaitGroup { number, size: 1, gate: gate.clone() });
        gate
    }

    pub fn add_task(&mut self, number: u64, waker: Waker) {
        self.tasks.push((number, waker));
    }

    /// Takes out those that wait for no batch after `synced`, and the first threads that do.
    pub fn take(&mut self, synced: u64) -> Woken {
        let groups = self.groups.extract_if(.., |group| group.number <= synced).collect();
        let tasks = self.tasks.extract_if(.., |(number, _)| *number <= synced).collect();
        Woken {
            next_flusher: (!self.groups.is_empty()).then(|| self.groups.remove(0)),
            groups,
            tasks,
        }
    }
}

impl Woken {
    pub fn has_next_flusher(&self) -> bool {
        self.next_flusher.is_some()
    }

    pub fn wake(self) {
        for group in self.next_flusher.into_iter().chain(self.groups) {
            let _ = group.gate.set(());
        }
        for (_, waker) in self.tasks {
            // A waker is the caller's code. If its panic ended the flush, no later one would start.
            let _ = std::panic::catch_unwind(|| waker.wake());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(gates: &[Gate]) -> Vec<bool> {
        gates.iter().map(|gate| gate.get().is_some()).collect()
    }

    #[test]
    fn a_sync_wakes_its_own_threads_and_one_to_do_the_next() {
        let mut waiters = Waiters { syncing: 2, ..Waiters::default() };
        let gates = [1, 3, 4, 2, 5].map(|number| waiters.add_thread(number));
        assert_eq!((waiters.groups.len(), waiters.threads()), (3, 5));
        waiters.take(2).wake();
        assert_eq!(open(&gates), [true, true, false, true, false]);
    }

    #[test]
    fn threads_are_never_left_without_one_that_will_sync() {
        let mut waiters = Waiters::default();
        let gates = [1, 2, 3].map(|number| waiters.add_thread(number));
        let woken = waiters.take(2);
        assert!(woken.has_next_flusher());
        woken.wake();
        assert_eq!(open(&gates), [true; 3]);
    }
}
