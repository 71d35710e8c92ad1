//! All that the protocol asks of its log directly.
//!
//! These calls look at memory or add to a write queue, on a log that is open. None of them calls
//! the disk or waits for a thread that does: such work is a [`Job`](super::Job).

use std::ops::Range;

use bytes::Bytes;
use log_core::{Batch, Offset, Position};
use log_segment::{Damage, Error, Ticket};

use super::history::History;

/// Copying and checking more than this at once would hold up the heartbeats, so a job does it.
pub(super) const INLINE_BYTES: usize = 4 << 20;

/// Where a client's batch is in the log.
pub(super) struct Placed {
    pub offsets: Range<Offset>,
    /// Whether an earlier attempt had put it there.
    pub duplicate: bool,
}

impl From<Ticket> for Placed {
    fn from(ticket: Ticket) -> Self {
        Self { offsets: ticket.offsets(), duplicate: ticket.is_duplicate() }
    }
}

pub(super) trait Storage: Send {
    fn first_offset(&self) -> Offset;
    /// The mark that readers see, which never passes the synced end.
    fn high_watermark(&self) -> Offset;
    fn position(&self) -> Position;
    fn synced(&self) -> Position;
    fn history(&self) -> History;
    fn damage(&self) -> Vec<Damage>;
    /// Whether a segment may be waiting to be packed.
    fn is_packing_due(&self) -> bool;
    fn last_sequence(&self, producer: u64) -> Option<u64>;
    /// Lets this process's readers go as far as `mark`. A job records it in the directory.
    fn raise_high_watermark(&self, mark: Offset) -> Result<(), Error>;
    /// Queues a client's batch, unless that needs the disk.
    fn try_submit(&self, batch: &Batch) -> Result<Option<Placed>, Error>;
    /// Queues the leader's batches, up to the first that needs the disk. Returns the bytes taken.
    fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize, Error>;
    /// The batches after a position and the position after them, if they are in memory.
    fn read_recent(&self, after: Position, max_bytes: usize) -> Option<(Bytes, Position)>;
}
