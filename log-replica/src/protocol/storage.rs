//! All that the protocol asks of its log directly.
//!
//! These calls look at memory or add to a write queue, on a log that is open. Whatever waits for
//! the disk is a [`Job`](super::Job) instead.

use std::ops::Range;

use bytes::Bytes;
use log_core::{Batch, Offset, Position};
use log_segment::{Damage, Error};

use super::history::History;

pub(super) trait Storage: Send {
    fn first_offset(&self) -> Offset;
    /// The mark that readers see, which never passes the synced end.
    fn high_watermark(&self) -> Offset;
    fn position(&self) -> Position;
    fn synced(&self) -> Position;
    fn history(&self) -> History;
    fn damage(&self) -> Vec<Damage>;
    fn last_sequence(&self, producer: u64) -> Option<u64>;
    fn set_high_watermark(&self, mark: Offset) -> Result<(), Error>;
    /// Queues a client's batch. Returns its offsets and whether the log had it already.
    fn submit(&self, batch: &Batch) -> Result<(Range<Offset>, bool), Error>;
    /// Queues batches from the leader that hold no marker.
    fn submit_encoded(&self, batches: &[u8]) -> Result<(), Error>;
    /// Batches that were appended a moment ago, and the position after them.
    fn read_recent(&self, after: Position, max_bytes: usize) -> Result<(Bytes, Position), Error>;
}
