//! Entries that have been inflated into a buffer of their own: those of a compressed batch, or of
//! a whole block of a pack. They have passed one checksum together.

use std::ops::Range;

use log_core::{Block, EncodedBatch, FormatError, Offset};

use crate::format::PackBlock;

/// Where one entry lies.
#[derive(Clone, Debug)]
pub(super) struct Row {
    pub offset: Offset,
    pub append_time: i64,
    pub bytes: Range<usize>,
}

/// The buffer, and its entries that were asked for.
pub(super) type Listed = (Vec<u8>, Vec<Row>);

pub(super) fn list_batch(
    batch: &EncodedBatch<'_>,
    offsets: &Range<Offset>,
) -> Result<Listed, FormatError> {
    let (mut buffer, mut rows, append_time) = (Vec::new(), Vec::new(), batch.header().append_time);
    batch.inflate_entries(&mut buffer, |offset, bytes| {
        if offsets.contains(&offset) {
            rows.push(Row { offset, append_time, bytes });
        }
    })?;
    Ok((buffer, rows))
}

/// It gives the block back if that has to be read batch by batch.
pub(super) fn list_block(
    at: &PackBlock,
    block: Block,
    offsets: &Range<Offset>,
) -> Result<Listed, Block> {
    let wanted = offsets.end.min(at.offsets.end) - offsets.start.max(at.offsets.start);
    let mut rows = Vec::with_capacity(wanted.min(4096) as usize);
    let end = block.entries(|offset, append_time, bytes| {
        if offsets.contains(&offset) {
            rows.push(Row { offset, append_time, bytes });
        }
    });
    if end == Some(at.offsets.end) { Ok((block.into_bytes(), rows)) } else { Err(block) }
}
