//! The map of records behind the in-memory and the openraft coordinator.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Swap, Versioned};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Table {
    records: BTreeMap<String, Versioned>,
    /// One counter for all names, so that a record made anew never repeats a version.
    last_version: u64,
}

impl Table {
    pub fn read(&self, name: &str) -> Versioned {
        self.records.get(name).cloned().unwrap_or_default()
    }

    pub fn list(&self, prefix: &str) -> Vec<(String, Versioned)> {
        self.records
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(name, _)| name.starts_with(prefix))
            .map(|(name, record)| (name.clone(), record.clone()))
            .collect()
    }

    pub fn swap(&mut self, name: &str, expected: u64, value: Option<Bytes>) -> Swap {
        let current = self.read(name);
        if current.version != expected {
            return Swap::Stale(current);
        }
        let Some(value) = value else {
            self.records.remove(name);
            return Swap::Done(0);
        };
        self.last_version += 1;
        self.records.insert(name.to_owned(), Versioned::new(self.last_version, value));
        Swap::Done(self.last_version)
    }
}
