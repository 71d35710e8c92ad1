//! Stable: what a reader has seen is never taken back.
//!
//! That a later read finds the same entries is checked against the ledger, at every restart and
//! at the end. Here are the marks.

pub(crate) fn mark_does_not_fall(node: u64, before: u64, after: u64) {
    assert!(after >= before, "Stable: the mark of node {node} fell from {before} to {after}");
}

/// A linearizable read covers all that was acknowledged or read, anywhere, before it was asked.
pub(crate) fn confirmed_mark_is_current(node: u64, seen_before: u64, mark: u64) {
    assert!(
        mark >= seen_before,
        "Stable: node {node} confirmed the mark {mark} after entries up to {seen_before} were seen"
    );
}

pub(crate) fn settled_log_has_everything(node: u64, seen: u64, mark: u64) {
    assert!(mark >= seen, "Stable: node {node} settled at {mark}, but {seen} entries were seen");
}
