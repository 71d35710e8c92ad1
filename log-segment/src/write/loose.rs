//! Gathers small appends into one batch, when nobody waits for each to be durable. An entry then
//! costs 9 bytes rather than 61, and a replay checks many at once.
//!
//! They all have the same append time, so no reader can tell. While they gather, the queue's tip
//! counts the most that they can take.

use log_core::{Batch, BatchHeader, LogId, Position};

use super::Queue;
use crate::format::Segment;

/// A batch of gathered entries ends near this size, and a larger append is never part of one.
const MAX_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct Loose {
    batch: Batch,
    /// The segment before them, and their append time.
    start: Option<(Segment, i64)>,
}

impl Loose {
    pub fn takes(batch: &Batch) -> bool {
        batch.producer().is_none() && batch.bytes() <= MAX_BYTES / 16
    }

    pub fn bytes(&self) -> usize {
        self.batch.bytes()
    }
}

impl Queue {
    #[inline]
    pub(super) fn add_loose(&mut self, batch: &Batch, id: LogId, now: i64) {
        if self.loose.start.is_some_and(|(_, time)| time != now) || self.loose.bytes() >= MAX_BYTES
        {
            self.seal_loose(id);
        }
        let (before, _) = *self.loose.start.get_or_insert((self.tip, now));
        self.loose.batch.extend(batch);
        let start = Position::new(self.epoch, before.next_offset);
        let mut header = BatchHeader::gap(start, self.loose.batch.len() as u32, now);
        header.length = (BatchHeader::MAX_BYTES + self.loose.bytes()) as u32;
        self.tip = before;
        self.tip.add(&header);
    }

    /// Moves them into the buffer. This comes before anything else is added to it or taken from it.
    pub(super) fn seal_loose(&mut self, id: LogId) {
        let Some((before, time)) = self.loose.start.take() else { return };
        self.tip = before;
        let start = self.position();
        let header = self.loose.batch.prepare().encode(id, start, time, &mut self.buffer);
        self.loose.batch.clear();
        self.note(&header);
    }
}
