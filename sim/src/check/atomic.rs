//! Atomic: a batch is there whole or not at all.

use crate::ledger::Ledger;

/// A log's start aside, no mark falls inside a batch.
pub(crate) fn mark_is_between_batches(ledger: &Ledger, node: u64, mark: u64) {
    if let Some((id, offsets)) = ledger.batch_at(mark) {
        assert!(
            offsets.start == mark,
            "Atomic: node {node} has its mark at {mark}, inside {id:?} at {offsets:?}"
        );
    }
}

/// An acknowledgement covers exactly the entries of the batch.
pub(crate) fn whole_batch_is_acknowledged(entries: usize, offsets: &std::ops::Range<u64>) {
    assert!(
        offsets.end - offsets.start == entries as u64,
        "Atomic: a batch of {entries} entries was acknowledged at {offsets:?}"
    );
}
