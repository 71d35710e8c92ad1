//! Keeps what `apply` returned until the proposer comes for it.
//!
//! An entry can be applied before its proposer learns its offset. So while any proposal is open,
//! the outputs of all entries since it began are kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use log_core::Offset;
use parking_lot::Mutex;

/// Beyond this many the oldest go, so that a stuck proposal cannot use up the memory.
const MAX_KEPT: usize = 1 << 20;

struct Kept<T> {
    outputs: BTreeMap<Offset, T>,
    /// How many open proposals began at each applied offset.
    open: BTreeMap<Offset, usize>,
}

pub(in crate::node) struct Outputs<T>(Arc<Mutex<Kept<T>>>);

impl<T> Outputs<T> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Kept { outputs: BTreeMap::new(), open: BTreeMap::new() })))
    }

    /// Call it before the entry is submitted.
    pub fn open(&self, applied: Offset) -> PendingOutput<T> {
        *self.0.lock().open.entry(applied).or_default() += 1;
        PendingOutput { kept: self.0.clone(), since: applied }
    }

    /// Empties `applied`.
    pub fn offer(&self, applied: &mut Vec<(Offset, T)>) {
        let mut kept = self.0.lock();
        if !kept.open.is_empty() {
            kept.outputs.extend(applied.drain(..));
            while kept.outputs.len() > MAX_KEPT {
                kept.outputs.pop_first();
            }
        }
        drop(kept);
        applied.clear();
    }
}

/// One open proposal.
pub(in crate::node) struct PendingOutput<T> {
    kept: Arc<Mutex<Kept<T>>>,
    since: Offset,
}

impl<T> PendingOutput<T> {
    pub fn take(self, offset: Offset) -> Option<T> {
        self.kept.lock().outputs.remove(&offset)
    }
}

impl<T> Drop for PendingOutput<T> {
    fn drop(&mut self) {
        let mut kept = self.kept.lock();
        match kept.open.get_mut(&self.since) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                kept.open.remove(&self.since);
                let needed = kept.open.first_key_value().map_or(Offset::MAX, |(since, _)| *since);
                let rest = kept.outputs.split_off(&needed);
                let unclaimed = std::mem::replace(&mut kept.outputs, rest);
                // Dropping an output runs the application's code, which must not hold the lock.
                drop((kept, unclaimed));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_are_kept_only_while_a_proposal_could_want_them() {
        let outputs = Outputs::new();
        let held = || outputs.0.lock().outputs.values().copied().collect::<String>();
        outputs.offer(&mut vec![(Offset(0), 'a')]);
        let early = outputs.open(Offset(1));
        outputs.offer(&mut vec![(Offset(1), 'b'), (Offset(2), 'c')]);
        let late = outputs.open(Offset(3));
        outputs.offer(&mut vec![(Offset(3), 'd')]);
        assert_eq!(held(), "bcd");
        assert_eq!(early.take(Offset(2)), Some('c'));
        assert_eq!(held(), "d");
        drop(late);
        assert_eq!(held(), "");
    }
}
