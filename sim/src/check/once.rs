//! Once: a batch is stored at one place however often it is sent, and a refusal means what it says.

use crate::ledger::{BatchId, Ledger};

pub(crate) fn is_first_placement(ledger: &Ledger, id: BatchId, first: u64) {
    let written = &ledger.batches[id.0];
    if let Some(earlier) = written.first {
        panic!("Once: {id:?} is stored at {earlier} and again at {first}");
    }
    assert!(written.open_attempts > 0, "Once: {id:?} was refused as not stored, but is at {first}");
    if let Some(expected) = written.if_next_offset {
        assert!(expected == first, "Once: {id:?} was for offset {expected}, but is at {first}");
    }
}

pub(crate) fn refusal_is_true(ledger: &Ledger, id: BatchId) {
    let written = &ledger.batches[id.0];
    assert!(
        written.first.is_none() || written.open_attempts > 0,
        "Once: {id:?} is stored, but every attempt was refused as not stored"
    );
}

pub(crate) fn keeps_producer_order(ledger: &Ledger, id: BatchId) {
    let written = &ledger.batches[id.0];
    let Some(producer) = written.producer else { return };
    for other in ledger.batches.iter().filter(|other| other.first.is_some()) {
        if let Some(theirs) = other.producer.filter(|theirs| theirs.id == producer.id) {
            assert!(
                theirs.sequence.cmp(&producer.sequence) == other.first.cmp(&written.first),
                "Once: {producer:?} and {theirs:?} are stored out of order"
            );
        }
    }
}
