//! The newest offset of each key, within a budget of memory. Whole keys are compared, so no
//! collision of hashes can drop an entry.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use log_core::Offset;

/// A key's record is its offset, its length, then the key.
const PREFIX_BYTES: usize = 12;
/// What the table may take for each key, at the moment when it grows.
const SLOT_BYTES: usize = 18;

#[derive(Debug)]
pub(super) struct Keys {
    records: Vec<u8>,
    /// Where each record starts.
    table: HashTable<u32>,
    hasher: RandomState,
    budget: usize,
}

fn key_at(records: &[u8], start: u32) -> &[u8] {
    let mut record = log_core::Take(&records[start as usize + 8..]);
    record.sized().unwrap_or_default()
}

impl Keys {
    pub fn new(budget: usize) -> Self {
        let (records, table) = (Vec::new(), HashTable::new());
        Self { records, table, hasher: RandomState::new(), budget: budget.min(2 << 30) }
    }

    fn find(&self, hash: u64, key: &[u8]) -> Option<usize> {
        let start = self.table.find(hash, |&start| key_at(&self.records, start) == key);
        start.map(|&start| start as usize)
    }

    /// Records `offset` as the newest of `key`, unless that would pass the budget. There is always
    /// room for one key.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let hash = self.hasher.hash_one(key);
        if let Some(start) = self.find(hash, key) {
            self.records[start..start + 8].copy_from_slice(&offset.0.to_le_bytes());
            return true;
        }
        let (start, end) = (self.records.len(), self.records.len() + PREFIX_BYTES + key.len());
        if start > 0 && end + self.table.len() * SLOT_BYTES > self.budget {
            return false;
        }
        if end > self.records.capacity() {
            self.records.reserve_exact((end + end / 4).min(self.budget).max(end) - start);
        }
        self.records.extend(offset.0.to_le_bytes());
        self.records.extend((key.len() as u32).to_le_bytes());
        self.records.extend_from_slice(key);
        let (records, hasher) = (&self.records, &self.hasher);
        self.table.insert_unique(hash, start as u32, |&at| hasher.hash_one(key_at(records, at)));
        true
    }

    pub fn newest(&self, key: &[u8]) -> Option<Offset> {
        let start = self.find(self.hasher.hash_one(key), key)?;
        log_core::Take(&self.records[start..]).u64().map(Offset)
    }
}
