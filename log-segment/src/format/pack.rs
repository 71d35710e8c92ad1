//! The records by which a pack's blocks are found and checked.
//!
//! A pack opens as a segment does. Each block follows a frame that describes it, and an index at
//! the end repeats those frames' contents. So one read finds any block, and if the index is lost,
//! the blocks can still be found one after the other.

use std::ops::Range;

use log_core::{Compression, Epoch, LogId, Offset, Take};

use super::{FileKind, Flaw, Place, Put, put_frame, take_frame, take_list};

/// No block is larger, whether stored, inflated, or as batches.
const MAX_BLOCK_BYTES: u64 = 2 << 30;

/// One block of a [`Pack`](crate::Pack): whole batches of one epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PackBlock {
    /// The offsets that it covers.
    pub offsets: Range<Offset>,
    /// The epoch of its batches.
    pub epoch: Epoch,
    /// None of its batches has a later append time.
    pub last_append: i64,
    /// None of its entries has a later timestamp.
    pub max_timestamp: i64,
    /// Where it lies in the file.
    pub stored: Range<u64>,
    /// Where its batches would lie in a segment that is not packed.
    pub(crate) positions: Range<u64>,
    pub(crate) compression: Compression,
    pub(crate) inflated_bytes: usize,
    /// Of what follows its frame.
    pub(crate) checksum: u32,
}

impl PackBlock {
    /// The size of the frame before each block.
    pub(crate) const FRAME_BYTES: usize = 8 + 10 * 8;

    /// An empty block at the end of a header, for the first real one to follow.
    pub(crate) fn before(start: Place) -> Self {
        let at = start.position..start.position;
        Self {
            offsets: start.offset..start.offset,
            epoch: Epoch(0),
            last_append: i64::MIN,
            max_timestamp: i64::MIN,
            stored: at.clone(),
            positions: at,
            compression: Compression::None,
            inflated_bytes: 0,
            checksum: 0,
        }
    }

    pub(crate) fn start(&self) -> Place {
        Place { position: self.positions.start, offset: self.offsets.start }
    }

    pub(crate) fn end(&self) -> Place {
        Place { position: self.positions.end, offset: self.offsets.end }
    }

    fn put(out: &mut Vec<u8>, it: &Self) {
        out.put(&[it.offsets.start.0, it.offsets.end.0, it.epoch.0]);
        out.put(&[it.last_append, it.max_timestamp].map(i64::cast_unsigned));
        out.put(&[it.stored.end - it.stored.start, it.positions.end - it.positions.start]);
        out.put(&[it.compression.code().into(), it.inflated_bytes as u64, it.checksum.into()]);
    }

    pub(crate) fn put_frame(&self, out: &mut Vec<u8>) {
        put_frame(out, |out| Self::put(out, self));
    }

    /// Parses the record of the block that follows this one.
    fn take_next(&self, rest: &mut Take<'_>) -> Option<Self> {
        let size = |rest: &mut Take<'_>| rest.u64().filter(|&it| it <= MAX_BLOCK_BYTES);
        let next = Self {
            offsets: Offset(rest.u64()?)..Offset(rest.u64()?),
            epoch: Epoch(rest.u64()?),
            last_append: rest.i64()?,
            max_timestamp: rest.i64()?,
            stored: self.stored.end..self.stored.end.checked_add(size(rest)?)?,
            positions: self.positions.end..self.positions.end.checked_add(size(rest)?)?,
            compression: Compression::from_code(rest.u64()?.try_into().ok()?)?,
            inflated_bytes: size(rest)? as usize,
            checksum: rest.u64()?.try_into().ok()?,
        };
        let is_sound = next.offsets.start == self.offsets.end
            && !next.offsets.is_empty()
            && next.offsets.end <= Offset::MAX
            && !next.positions.is_empty()
            && next.positions.end <= 1 << 48
            && next.stored.end - next.stored.start > Self::FRAME_BYTES as u64;
        is_sound.then_some(next)
    }

    /// The block that follows this one, from the frame before it.
    pub(crate) fn next_from_frame(&self, frame: &[u8]) -> Option<Self> {
        self.take_next(&mut take_frame(&mut Take(frame))?)
    }

    /// Whether these are the bytes that were stored as this block, with its frame.
    pub(crate) fn matches(&self, stored: &[u8]) -> bool {
        let mut frame = Vec::with_capacity(Self::FRAME_BYTES);
        self.put_frame(&mut frame);
        stored.len() as u64 == self.stored.end - self.stored.start
            && stored
                .strip_prefix(&frame[..])
                .is_some_and(|it| crc32fast::hash(it) == self.checksum)
    }
}

/// What a pack says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PackIndex {
    pub id: LogId,
    pub generation: u64,
    /// Where the header ends, and the first offset.
    pub start: Place,
    pub blocks: Vec<PackBlock>,
}

impl PackIndex {
    /// The size of the frame that ends the file, and says where the index starts.
    pub const TRAILER_BYTES: u64 = 16;

    /// The last block, or else one for the first to follow.
    pub fn last(&self) -> PackBlock {
        self.blocks.last().cloned().unwrap_or_else(|| PackBlock::before(self.start))
    }

    /// The index and the trailer, which follow the last block.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = FileKind::Pack.encode(self.id, |out| {
            out.put(&[self.generation, self.start.offset.0, self.start.position]);
            out.put_list(self.blocks.iter(), PackBlock::put);
        });
        put_frame(&mut out, |out| out.put(&[self.last().stored.end]));
        out
    }

    /// Where the index lies in a file of `size` bytes that ends with `trailer`.
    pub fn locate(trailer: &[u8], size: u64) -> Option<Range<u64>> {
        let range =
            take_frame(&mut Take(trailer))?.u64()?..size.checked_sub(Self::TRAILER_BYTES)?;
        // Each block's record is also in the file before the index.
        (!range.is_empty() && range.end - range.start <= range.start + 256).then_some(range)
    }

    /// Parses an index that starts at `position`.
    pub fn decode(bytes: &[u8], position: u64) -> Result<Self, Flaw> {
        let (id, _) = FileKind::Pack.open(bytes)?;
        FileKind::Pack.decode(bytes, id, |rest| {
            let (generation, offset) = (rest.u64()?, Offset(rest.u64()?));
            let start = Place { position: rest.u64()?, offset };
            let mut last = PackBlock::before(start);
            let blocks = take_list(rest, |rest| {
                last = last.take_next(rest)?;
                Some(last.clone())
            })?;
            (last.stored.end == position).then_some(Self { id, generation, start, blocks })
        })
    }

    /// An index without blocks, from a pack's whole header.
    pub fn from_header(header: &[u8]) -> Result<Self, Flaw> {
        let (id, _) = FileKind::Pack.open(header)?;
        FileKind::Pack.decode(header, id, |rest| {
            let (generation, offset) = (rest.u64()?, Offset(rest.u64()?));
            let start = Place { position: header.len() as u64, offset };
            Some(Self { id, generation, start, blocks: Vec::new() })
        })
    }
}
