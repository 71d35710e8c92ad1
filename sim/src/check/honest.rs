//! Honest: an entry is what was written, and damage is neither skipped nor taken for the end.

use log_segment::{Entry, Error};

use crate::ledger::{BatchId, Item, Ledger, origin};

/// Returns the batch that the entry was written in, and its index there.
pub(crate) fn entry_is_as_written(ledger: &Ledger, node: u64, entry: &Entry) -> (BatchId, usize) {
    let stamp = entry.timestamp();
    let (id, index) = origin(stamp);
    let item = ledger.batches.get(id.0).and_then(|written| written.items.get(index));
    let is_same = |item: &Item| {
        entry.key() == item.key().as_ref().map(std::slice::from_ref)
            && entry.value() == item.value(stamp).as_deref()
    };
    let offset = entry.offset();
    assert!(item.is_some_and(is_same), "Honest: nobody wrote node {node}'s entry {offset}");
    (id, index)
}

/// Only compaction may hide an entry: one that a later entry overrides, or a tombstone.
pub(crate) fn gap_is_compacted(ledger: &Ledger, node: u64, offset: u64, compacts: bool) {
    if ledger.given_up.contains(&offset) {
        return;
    }
    let may_go = match ledger.item_at(offset) {
        None | Some(Item::Delete(_)) => true,
        Some(Item::Plain(_) | Item::Text(_)) => false,
        Some(Item::Put(key)) => (offset + 1..ledger.end())
            .any(|later| ledger.item_at(later).is_none_or(|item| item.key() == Some(key))),
    };
    assert!(compacts && may_go, "Honest: a reader of node {node} was not given entry {offset}");
}

/// A read fails only on a disk that has been tampered with.
pub(crate) fn error_has_a_cause(node: u64, error: &Error, was_harmed: bool) {
    assert!(was_harmed, "Honest: a read on the sound disk of node {node} failed: {error}");
}
