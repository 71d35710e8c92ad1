//! Tells a retry from another batch under the same producer and sequence.
//!
//! Keys and values are compared. Timestamps and headers are not, since a producer may set them anew
//! for each attempt. An entry that is trimmed, compacted away or damaged proves nothing.

use std::ops::Range;

use bytes::Bytes;
use log_core::{Batch, EncodedBatch, Epoch, LogId, Offset, Position};

use super::Writer;
use crate::read::Step;
use crate::store::{Reach, Store};
use crate::{Error, ErrorKind, ReadMode, Result};

/// The error for a batch that is no retry of the one at `offsets`.
pub(super) fn other_entries(batch: &Batch, Range { start, end }: &Range<Offset>) -> Error {
    let (id, sequence) = batch.producer().map(|it| (it.id, it.sequence)).unwrap_or_default();
    Error::conflict(format!(
        "producer {id} has stored other entries as batch {sequence}, at offsets {start}..{end}: \
         go on after its last sequence, or take a new producer id"
    ))
}

impl Writer {
    /// The batch at `offsets`, if memory still holds it.
    pub(super) fn recent_batch(&self, offsets: &Range<Offset>) -> Option<Bytes> {
        self.recent.lock().get(offsets.clone(), 0)?.0.pop()
    }
}

impl Store {
    /// Fails unless `batch` has the entries of `first`, the encoded batch at `offsets`.
    pub(super) fn check_retry_of(
        &self,
        batch: &Batch,
        offsets: &Range<Offset>,
        first: &[u8],
    ) -> Result<()> {
        let first = EncodedBatch::decode(first, self.id);
        match first.is_ok_and(|first| differ(&self.encoded_at(batch, offsets), &first, self.id)) {
            true => Err(other_entries(batch, offsets)),
            false => Ok(()),
        }
    }

    /// Fails unless `batch` has the entries that can still be read at `offsets`.
    pub(super) fn check_retry(&self, batch: &Batch, offsets: &Range<Offset>) -> Result<()> {
        if let Some(first) = self.writable()?.recent_batch(offsets) {
            return self.check_retry_of(batch, offsets, &first);
        }
        if self.view().end(Reach::Written) < offsets.end {
            self.write_out()?;
        }
        let (retry, mut next) = (self.encoded_at(batch, offsets), offsets.start);
        loop {
            next = next.max(self.first_offset.get());
            if next >= offsets.end {
                return Ok(());
            }
            let mut walk = match self.seek_with(next, Reach::Written, ReadMode::Pread) {
                Err(error) if error.kind() == ErrorKind::Gone => continue,
                walk => walk?,
            };
            match walk.step()? {
                Step::End => return Ok(()),
                Step::Hole(_) => {}
                Step::Batch(header) => {
                    if walk.batch(header)?.is_ok_and(|first| differ(&retry, &first, self.id)) {
                        return Err(other_entries(batch, offsets));
                    }
                }
            }
            next = walk.at.offset;
        }
    }

    fn encoded_at(&self, batch: &Batch, offsets: &Range<Offset>) -> Vec<u8> {
        let mut bytes = Vec::new();
        batch.prepare().encode(self.id, Position::new(Epoch(0), offsets.start), 0, &mut bytes);
        bytes
    }
}

/// Whether any readable entry of `first` has another key or value in the encoded batch `retry`.
fn differ(retry: &[u8], first: &EncodedBatch<'_>, id: LogId) -> bool {
    let Ok(batch) = EncodedBatch::decode(retry, id) else { return false };
    first.entries().flatten().any(|(offset, stored)| {
        let slot = batch.slot(batch.index_of(offset)).ok().filter(|slot| slot.offset == offset);
        let again = slot.and_then(|slot| slot.entry(retry).ok());
        again.is_some_and(|again| (again.key(), again.value()) != (stored.key(), stored.value()))
    })
}
