//! Merges small appends into one batch, in the sync modes where nobody waits for each to be
//! durable. An entry then costs 9 bytes rather than 61, and a replay checks many at once.
//!
//! Only appends of the same millisecond are merged, so each keeps its append time. While the batch
//! is open, the queue's tail counts the largest size that it can have once it is encoded.

use log_core::{Batch, BatchHeader, Epoch, LogId, Position};

use crate::format::Segment;

/// An open batch is sealed once it has reached this size.
const MAX_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct OpenBatch {
    batch: Batch,
    /// The queue's tail before this batch, and the batch's append time. `None` while it is empty.
    start: Option<(Segment, i64)>,
}

impl OpenBatch {
    pub fn accepts(batch: &Batch) -> bool {
        batch.producer().is_none() && batch.format() == 1 && batch.bytes() <= MAX_BYTES / 16
    }

    pub fn bytes(&self) -> usize {
        self.batch.bytes()
    }

    /// Whether it must be sealed before an append of the time `now` is added.
    #[inline]
    pub fn is_due(&self, now: i64) -> bool {
        self.start.is_some_and(|(_, time)| time != now) || self.bytes() >= MAX_BYTES
    }

    /// Adds the entries of `batch`, and moves `tail` past them.
    #[inline]
    pub fn add(&mut self, batch: &Batch, tail: &mut Segment, epoch: Epoch, now: i64) {
        let (before, _) = *self.start.get_or_insert((*tail, now));
        self.batch.extend(batch);
        let start = Position::new(epoch, before.next_offset);
        let mut header = BatchHeader::gap(start, self.batch.len() as u32, now);
        header.length = (BatchHeader::MAX_BYTES + self.bytes()) as u32;
        *tail = before;
        tail.add(&header);
    }

    /// Encodes the batch into `out`, and empties it. It gives the tail from before the batch, and
    /// the batch's header.
    pub fn seal(
        &mut self,
        id: LogId,
        epoch: Epoch,
        out: &mut Vec<u8>,
    ) -> Option<(Segment, BatchHeader)> {
        let (before, time) = self.start.take()?;
        let header =
            self.batch.prepare().encode(id, Position::new(epoch, before.next_offset), time, out);
        self.batch.clear();
        Some((before, header))
    }
}
