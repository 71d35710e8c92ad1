//! Tells a retry from another batch under the same producer and sequence.
//!
//! Keys and values are compared. Timestamps and headers are not, since a producer may set them anew
//! for each attempt. An entry that is trimmed, compacted away or damaged proves nothing.

use std::ops::Range;

use bytes::Bytes;
use log_core::{Batch, EncodedBatch, Epoch, LogId, Offset, Position};

use super::Appender;
use crate::options::ReadMode;
use crate::read::seek_with;
use crate::segments::{ReadLimit, Step};
use crate::{Error, ErrorKind, Result};

/// The error for a batch that is no retry of the one at `offsets`.
pub(super) fn other_entries(batch: &Batch, Range { start, end }: &Range<Offset>) -> Error {
    let (id, sequence) = batch.producer().map(|it| (it.id, it.sequence)).unwrap_or_default();
    Error::conflict(format!(
        "producer {id} has stored other entries as batch {sequence}, at offsets {start}..{end}: \
         go on after its last sequence, or take a new producer id"
    ))
}

impl Appender {
    /// The batch at `offsets`, if memory still holds it.
    pub(super) fn cached_batch(&self, offsets: &Range<Offset>) -> Option<Bytes> {
        self.tail_cache.lock().get(offsets.clone(), 0)?.0.pop()
    }
}

/// Fails unless `batch` has the entries of `first`, the encoded batch at `offsets`.
pub(super) fn check_retry_of(
    id: LogId,
    batch: &Batch,
    offsets: &Range<Offset>,
    first: &[u8],
) -> Result<()> {
    let first = EncodedBatch::decode(first, id);
    match first.is_ok_and(|first| differ(&encoded_at(id, batch, offsets), &first, id)) {
        true => Err(other_entries(batch, offsets)),
        false => Ok(()),
    }
}

/// Fails unless `batch` has the entries that can still be read at `offsets`.
pub(super) fn check_retry(
    appender: &Appender,
    batch: &Batch,
    offsets: &Range<Offset>,
) -> Result<()> {
    appender.check_writable()?;
    let (segments, id) = (&*appender.segments, appender.segments.id);
    if let Some(first) = appender.cached_batch(offsets) {
        return check_retry_of(id, batch, offsets, &first);
    }
    if segments.state().end(ReadLimit::Written) < offsets.end {
        appender.write_out()?;
    }
    let (retry, mut next) = (encoded_at(id, batch, offsets), offsets.start);
    loop {
        next = next.max(segments.first_offset());
        if next >= offsets.end {
            return Ok(());
        }
        let mut walk = match seek_with(segments, next, ReadLimit::Written, ReadMode::Pread) {
            Err(error) if error.kind() == ErrorKind::Gone => continue,
            walk => walk?,
        };
        match walk.step()? {
            Step::End => return Ok(()),
            Step::Damaged(_) => {}
            Step::Batch(header) => {
                if walk.batch(header)?.is_ok_and(|first| differ(&retry, &first, id)) {
                    return Err(other_entries(batch, offsets));
                }
            }
        }
        next = walk.at.offset;
    }
}

fn encoded_at(id: LogId, batch: &Batch, offsets: &Range<Offset>) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.prepare().encode(id, Position::new(Epoch(0), offsets.start), 0, &mut bytes);
    bytes
}

/// Whether any readable entry of `first` has another key or value in the encoded batch `retry`.
fn differ(retry: &[u8], first: &EncodedBatch<'_>, id: LogId) -> bool {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let batch = EncodedBatch::decode(retry, id).and_then(|it| it.inflate(id, &mut ours));
    let (Ok(batch), Ok(first)) = (batch, first.inflate(id, &mut theirs)) else { return false };
    first.entries().flatten().any(|(offset, stored)| {
        let slot = batch.slot(batch.index_of(offset)).ok().filter(|slot| slot.offset == offset);
        let again = slot.and_then(|slot| slot.entry(batch.as_bytes()).ok());
        again.is_some_and(|again| (again.key(), again.value()) != (stored.key(), stored.value()))
    })
}
