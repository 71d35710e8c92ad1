//! Bounded: what a node holds or sends at once does not grow with its log.

use log_replica::protocol::{Config, Message};

use crate::ledger::Ledger;

/// A write, two kinds of cleaning, a scrub, a repair and a requested trim, and a read for each
/// peer's catching up and repair, with room for the reads of an epoch that has just ended.
const MAX_JOBS: usize = 32;

pub(crate) fn jobs_are_few(node: u64, outstanding: usize) {
    assert!(outstanding <= MAX_JOBS, "Bounded: node {node} has {outstanding} jobs outstanding");
}

/// A message is no larger than the fetch size and one batch, or the store's snapshot.
pub(crate) fn message_is_small(config: &Config, largest_batch: usize, message: &Message) {
    let (size, limit) = (message.payload_len(), config.fetch_bytes + largest_batch + 4096);
    assert!(size <= limit, "Bounded: a message carries {size} bytes, and {limit} are allowed");
}

/// A leader stops taking appends when too much is uncommitted.
pub(crate) fn backlog_is_limited(config: &Config, node: u64, bytes: usize, largest_batch: usize) {
    let limit = config.max_pending_bytes + largest_batch;
    assert!(bytes <= limit, "Bounded: node {node} has {bytes} bytes of appends waiting");
}

/// A settled node has kept no leftovers: few files besides its segments and their indexes.
pub(crate) fn files_are_accounted_for(ledger: &Ledger, node: u64, files: usize, segments: usize) {
    assert!(
        files <= 2 * segments + 16,
        "Bounded: node {node} has {files} files for {segments} segments and {} entries",
        ledger.end()
    );
}
