//! Ordered: an offset names the same entry on every replica, and an epoch has one leader.

use std::collections::BTreeMap;

use log_core::Epoch;

use crate::ledger::{BatchId, Ledger, State};

pub(crate) fn offsets_are_free(ledger: &Ledger, id: BatchId, first: u64) {
    for offset in (first..).take(ledger.batches[id.0].items.len()) {
        if let Some((other, _)) = ledger.batch_at(offset) {
            panic!("Ordered: offset {offset} names an entry of {other:?} and one of {id:?}");
        }
    }
}

pub(crate) fn reader_moves_forward(node: u64, next: u64, offset: u64) {
    assert!(offset >= next, "Ordered: node {node} gave entry {offset} when {next} was due");
}

/// Replicas that apply the same entries in the same order reach the same state.
pub(crate) fn state_is_right(node: u64, state: &State, expected: Option<State>) {
    assert!(
        expected.is_none_or(|expected| expected == *state),
        "Ordered: node {node} has the state {state:?}, not {expected:?}"
    );
}

/// The process that has led each epoch.
#[derive(Default)]
pub(crate) struct Leaders(BTreeMap<Epoch, u64>);

impl Leaders {
    pub fn note(&mut self, epoch: Epoch, process: u64) {
        let first = *self.0.entry(epoch).or_insert(process);
        assert!(first == process, "Ordered: two processes have led epoch {epoch}");
    }
}
