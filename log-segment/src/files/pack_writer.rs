//! Turns batches into the bytes of a pack.
//!
//! The pack will replace the only copy of its batches on this disk. So each block is inflated again
//! as soon as it is made, and must give back exactly what went in.

use log_core::{BatchHeader, BlockBuilder, Compression, EncodedBatch, FormatError};

use crate::format::{PackBlock, PackIndex};
use crate::pack::restore;

/// A block holds this much, or one larger batch. A larger one would shrink a little more, and make
/// every random read slower.
const BLOCK_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub(crate) struct PackWriter {
    compression: Compression,
    index: PackIndex,
    builder: BlockBuilder,
    /// The block that is being built, as far as it is known.
    open: PackBlock,
    /// The checksum of its batches.
    given: crc32fast::Hasher,
    /// The first thing that went wrong. Nothing is added after it.
    failure: Option<FormatError>,
}

impl PackWriter {
    pub fn new(index: PackIndex, compression: Compression) -> Self {
        let (open, (builder, given, failure)) = (index.last(), Default::default());
        Self { compression, index, builder, open, given, failure }
    }

    /// Takes the next batch, and appends to `out` any block that is complete.
    pub fn push(&mut self, header: &BatchHeader, batch: &[u8], out: &mut Vec<u8>) {
        if self.failure.is_none() {
            self.failure = self.try_push(header, batch, out).err();
        }
    }

    fn try_push(
        &mut self,
        header: &BatchHeader,
        batch: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), FormatError> {
        if header.epoch != self.open.epoch || self.builder.bytes() + batch.len() > BLOCK_BYTES {
            self.end_block(out)?;
        }
        self.builder.push(&EncodedBatch::with_header(*header, batch)?)?;
        self.given.update(batch);
        let open = &mut self.open;
        (open.epoch, open.offsets.end) = (header.epoch, header.next_offset());
        open.positions.end += batch.len() as u64;
        open.last_append = open.last_append.max(header.append_time);
        open.max_timestamp = open.max_timestamp.max(header.max_timestamp);
        Ok(())
    }

    fn end_block(&mut self, out: &mut Vec<u8>) -> Result<(), FormatError> {
        if self.open.offsets.is_empty() {
            return Ok(());
        }
        let (mut block, mut data, start) = (self.open.clone(), Vec::new(), out.len());
        (block.compression, block.inflated_bytes) =
            self.builder.finish(self.compression, &mut data)?;
        block.checksum = crc32fast::hash(&data);
        block.stored.end += (PackBlock::FRAME_BYTES + data.len()) as u64;
        block.put_frame(out);
        out.extend_from_slice(&data);
        let restored = restore(self.index.id, &block, out[start..].to_vec())?;
        if crc32fast::hash(&restored) != std::mem::take(&mut self.given).finalize() {
            return Err(FormatError::Malformed);
        }
        self.open = PackBlock {
            stored: block.stored.end..block.stored.end,
            ..PackBlock::before(block.end())
        };
        self.index.blocks.push(block);
        Ok(())
    }

    /// Appends the last block and the index to `out`.
    pub fn finish(mut self, out: &mut Vec<u8>) -> Result<(), FormatError> {
        self.failure.map_or_else(|| self.end_block(out), Err)?;
        out.extend(self.index.encode());
        Ok(())
    }
}
