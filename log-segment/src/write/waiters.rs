//! Who waits for which batch to be durable. Batches are numbered from 1 as they are queued.
//!
//! Threads that wait for the same sync share a gate, so that one system call wakes them all. The
//! first of them has a gate of its own, since it alone is woken to do that sync.

use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub(super) type Gate = Arc<OnceLock<()>>;

#[derive(Debug)]
struct Crowd {
    /// The last batch that any of them waits for.
    number: u64,
    size: u64,
    gate: Gate,
}

#[derive(Debug, Default)]
pub(super) struct Waiters {
    /// In order of arrival.
    crowds: Vec<Crowd>,
    /// These rely on the flush task.
    tasks: Vec<(u64, Waker)>,
    /// The last batch that a sync has begun for.
    pub syncing: u64,
}

/// Those who are to be woken once the queue's lock is let go.
#[must_use]
pub(super) struct Woken {
    /// Threads whose batches are not durable yet, and who will see to that.
    heir: Option<Crowd>,
    crowds: Vec<Crowd>,
    tasks: Vec<(u64, Waker)>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.crowds.is_empty() && self.tasks.is_empty()
    }

    pub fn threads(&self) -> u64 {
        self.crowds.iter().map(|crowd| crowd.size).sum()
    }

    /// The gate opens when the batch is durable, or when the thread must look again.
    pub fn add_thread(&mut self, number: u64) -> Gate {
        let syncing = self.syncing;
        let is_later = number > syncing;
        let mut alike = self.crowds.iter_mut().filter(|it| (it.number > syncing) == is_later);
        if let Some(crowd) = alike.nth(is_later.into()) {
            (crowd.number, crowd.size) = (crowd.number.max(number), crowd.size + 1);
            return crowd.gate.clone();
        }
        let gate = Gate::default();
        self.crowds.push(Crowd { number, size: 1, gate: gate.clone() });
        gate
    }

    pub fn add_task(&mut self, number: u64, waker: Waker) {
        self.tasks.push((number, waker));
    }

    /// Takes out those that wait for no batch after `synced`, and the first threads that do.
    pub fn take(&mut self, synced: u64) -> Woken {
        let crowds = self.crowds.extract_if(.., |crowd| crowd.number <= synced).collect();
        let tasks = self.tasks.extract_if(.., |(number, _)| *number <= synced).collect();
        Woken { heir: (!self.crowds.is_empty()).then(|| self.crowds.remove(0)), crowds, tasks }
    }
}

impl Woken {
    pub fn has_heir(&self) -> bool {
        self.heir.is_some()
    }

    pub fn wake(self) {
        for crowd in self.heir.into_iter().chain(self.crowds) {
            let _ = crowd.gate.set(());
        }
        self.tasks.into_iter().for_each(|(_, waker)| waker.wake());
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
        assert_eq!((waiters.crowds.len(), waiters.threads()), (3, 5));
        waiters.take(2).wake();
        assert_eq!(open(&gates), [true, true, false, true, false]);
    }

    #[test]
    fn threads_are_never_left_without_one_that_will_sync() {
        let mut waiters = Waiters::default();
        let gates = [1, 2, 3].map(|number| waiters.add_thread(number));
        let woken = waiters.take(2);
        assert!(woken.has_heir());
        woken.wake();
        assert_eq!(open(&gates), [true; 3]);
    }
}
