//! The newest batches of a leader, in memory, so that followers get them before they are written.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use log_core::Offset;

const MAX_BYTES: usize = 4 << 20;

/// The batches join up, and the last is the last of the log.
#[derive(Debug, Default)]
pub(super) struct TailCache {
    batches: VecDeque<(Range<Offset>, Bytes)>,
    bytes: usize,
}

impl TailCache {
    pub fn push(&mut self, offsets: Range<Offset>, batch: Bytes) {
        self.bytes += batch.len();
        self.batches.push_back((offsets, batch));
        while self.bytes > MAX_BYTES && self.batches.len() > 1 {
            self.bytes -= self.batches.pop_front().map_or(0, |(_, batch)| batch.len());
        }
    }

    pub fn drop_below(&mut self, offset: Offset) {
        let below = self.batches.partition_point(|(at, _)| at.end <= offset);
        self.bytes -= self.batches.drain(..below).map(|(_, batch)| batch.len()).sum::<usize>();
    }

    pub fn clear(&mut self) {
        self.batches.clear();
        self.bytes = 0;
    }

    /// The batches within `offsets`, if one starts where that does, and where they end. They take
    /// `max_bytes` at most, unless the first alone is larger.
    pub fn get(&self, offsets: Range<Offset>, max_bytes: usize) -> Option<(Vec<Bytes>, Offset)> {
        let first = self.batches.binary_search_by_key(&offsets.start, |(at, _)| at.start).ok()?;
        let (mut found, mut bytes, mut end) = (Vec::new(), 0, offsets.start);
        for (at, batch) in self.batches.range(first..) {
            bytes += batch.len();
            if at.end > offsets.end || (bytes > max_bytes && !found.is_empty()) {
                break;
            }
            found.push(batch.clone());
            end = at.end;
        }
        Some((found, end))
    }
}
