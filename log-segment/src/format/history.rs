//! Where each epoch of a log starts.
//!
//! The history is kept in the manifest, not among the entries, so a log knows its position even
//! when its segments are damaged. It always holds the epoch of the entry before the log's first.

use log_core::{Epoch, Offset, Position, Take};

use super::{Put, Splice};

/// Never empty. Epochs rise, and offsets never fall.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct History(pub Vec<Position>);

impl History {
    pub fn is_valid(&self) -> bool {
        !self.0.is_empty() && self.0.is_sorted_by(|a, b| a.epoch < b.epoch && a.offset <= b.offset)
    }

    pub fn last(&self) -> Epoch {
        self.0.last().map_or(Epoch(0), |start| start.epoch)
    }

    /// The index of the last epoch that starts below `offset`, or else of the first.
    fn index_before(&self, offset: Offset) -> usize {
        self.0.partition_point(|start| start.offset < offset).saturating_sub(1)
    }

    /// The position of a log that ends with the entry before `offset`.
    pub fn position_at(&self, offset: Offset) -> Position {
        Position::new(self.0[self.index_before(offset)].epoch, offset)
    }

    /// The epoch of the entry at `offset`.
    pub fn epoch_of(&self, offset: Offset) -> Epoch {
        self.position_at(offset + 1).epoch
    }

    /// The start of the first epoch after `epoch`.
    pub fn after(&self, epoch: Epoch) -> Option<Position> {
        self.0.get(self.0.partition_point(|start| start.epoch <= epoch)).copied()
    }

    /// Whether a log that now ends at `end` has passed through `position`.
    pub fn contains(&self, position: Position, end: Offset) -> bool {
        let end = self.after(position.epoch).map_or(end, |next| next.offset);
        let found = self.0.binary_search_by_key(&position.epoch, |start| start.epoch);
        found.is_ok_and(|index| (self.0[index].offset..=end).contains(&position.offset))
    }

    /// Begins an epoch, in place of those that start later.
    pub fn begin(&self, start: Position) -> Splice<Position> {
        let at = self.0.partition_point(|known| known.offset <= start.offset);
        Splice::new(at..self.0.len(), vec![start])
    }

    /// Drops the epochs that a log starting at `first_offset` no longer needs.
    pub fn trim(&self, first_offset: Offset) -> Splice<Position> {
        Splice::new(0..self.index_before(first_offset), vec![])
    }

    /// The epochs of a copy that ends with the entry before `offset`.
    pub fn until(&self, offset: Offset) -> Self {
        Self(self.0[..=self.index_before(offset)].into())
    }

    pub fn put_start(out: &mut Vec<u8>, start: &Position) {
        out.put(&[start.epoch.0, start.offset.0]);
    }

    pub fn take_start(rest: &mut Take<'_>) -> Option<Position> {
        Some(Position::new(Epoch(rest.u64()?), Offset(rest.u64()?)))
    }
}
