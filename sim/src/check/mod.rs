//! One checker for each guarantee. A checker that finds a violation panics with its name.

pub(crate) mod atomic;
pub(crate) mod bounded;
pub(crate) mod durable;
pub(crate) mod honest;
pub(crate) mod isolated;
pub(crate) mod once;
pub(crate) mod ordered;
pub(crate) mod stable;

use crate::ledger::{BatchId, Ledger};

/// Notes that a batch is committed at `first`, as an acknowledgement or a reader has shown.
pub(crate) fn place(ledger: &mut Ledger, id: BatchId, first: u64) {
    if ledger.batches[id.0].first == Some(first) {
        return;
    }
    ordered::offsets_are_free(ledger, id, first);
    once::is_first_placement(ledger, id, first);
    ledger.batches[id.0].first = Some(first);
    ledger.placed.insert(first, id);
    once::keeps_producer_order(ledger, id);
}
