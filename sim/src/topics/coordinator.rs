//! The coordinator: linearizable records, and the list of their changes that each node follows.

use std::collections::BTreeMap;

use log_replica::topics::{Catalog, Change, Key};

#[derive(Default)]
pub(super) struct Coordinator {
    records: BTreeMap<Key, Change>,
    pub history: Vec<Change>,
    /// The records, decoded.
    pub catalog: Catalog,
}

impl Coordinator {
    pub fn all(&self) -> Vec<Change> {
        self.records.values().cloned().collect()
    }

    pub fn get(&self, key: &Key) -> Option<&Change> {
        self.records.get(key)
    }

    pub fn would_take(&self, swap: &Change) -> bool {
        self.get(&swap.key).map_or(0, |stored| stored.version) == swap.version
    }

    /// Stores the value if the version is still the one expected.
    pub fn swap(&mut self, swap: Change) {
        if !self.would_take(&swap) {
            return;
        }
        let version = if swap.value.is_some() { self.history.len() as u64 + 1 } else { 0 };
        let change = Change { version, ..swap };
        match version {
            0 => self.records.remove(&change.key),
            _ => self.records.insert(change.key.clone(), change.clone()),
        };
        self.catalog.apply(&change).expect("every record can be read");
        self.history.push(change);
    }
}
