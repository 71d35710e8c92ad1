//! Reads a pack through ranged reads alone, wherever its file is.

use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;
use log_core::{Block, FormatError, LogId, Offset, Position, Take};

use crate::format::{Flaw, Index, PREAMBLE_BYTES, PackBlock, PackIndex, Place, Point};
use crate::{Damage, Error, Result};

/// The end of the file that is read first. It holds the index of a segment of the usual size.
const TAIL_BYTES: u64 = 128 << 10;
/// A header's producers take no more than this.
const MAX_HEADER_BYTES: u64 = 1 << 30;

/// The index of a `.pack` file: a sealed segment that has been compressed in blocks.
///
/// The file stands alone, and this type does no I/O of its own, so it can be read from anywhere
/// that gives ranges of bytes. [`Self::open`] usually takes one read, and each block one more.
/// Blocks lie end to end, so one read can also fetch many.
///
/// ```
/// # #[cfg(feature = "zstd")] {
/// use log_segment::{Entries, Log, Offset, Pack};
///
/// # let dir = tempfile::tempdir()?;
/// let log = Log::open(&dir)?;
/// log.append(b"deposit 100")?;
/// log.pack()?;
///
/// let name = &log.stats()?.segments[0].file;
/// let file = std::fs::read(log.path().join(name))?;
/// let read = |at: std::ops::Range<u64>| Ok(file[at.start as usize..at.end as usize].to_vec());
/// let pack = Pack::open(name, file.len() as u64, read)?;
/// let block = pack.block_at(Offset(0)).unwrap();
/// let batches = pack.batches(block, read(block.stored.clone())?)?;
/// let entry = Entries::new(pack.id(), batches, block.offsets.clone()).next().unwrap()?;
/// assert_eq!(entry.value(), Some(&b"deposit 100"[..]));
/// # }
/// # Ok::<(), log_segment::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pack {
    name: PathBuf,
    pub(crate) index: PackIndex,
    /// A point at the start and at the end of every block.
    pub(crate) points: Index,
    /// Whether the index was damaged, so that the blocks were found one by one. Those after a
    /// damaged frame are then missing.
    pub(crate) was_scanned: bool,
}

impl Pack {
    /// Reads the index of a pack of `size` bytes. `read` gives a range of the file, or less where
    /// that ends early. `name` is for errors.
    pub fn open(
        name: impl Into<PathBuf>,
        size: u64,
        mut read: impl FnMut(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let name = name.into();
        let index = read_index(size, &mut read)?.map_err(|flaw| flaw.in_file(&name))?;
        Ok(Self::new(name, index, false))
    }

    /// As [`Self::open`], but it makes do without the index. `None` if the header is lost too.
    pub(crate) fn salvage(
        name: PathBuf,
        size: u64,
        mut read: impl FnMut(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Option<Self>> {
        match read_index(size, &mut read)? {
            Ok(index) => Ok(Some(Self::new(name, index, false))),
            Err(Flaw::Damaged(_)) => Ok(scan(size, &mut read)?.map(|it| Self::new(name, it, true))),
            Err(newer) => Err(newer.in_file(&name)),
        }
    }

    fn new(name: PathBuf, index: PackIndex, was_scanned: bool) -> Self {
        let mut end = Point { place: index.start, max_timestamp: i64::MIN };
        let mut points = vec![end];
        for block in &index.blocks {
            let max_timestamp = end.max_timestamp.max(block.max_timestamp);
            end = Point { place: block.end(), max_timestamp };
            points.push(end);
        }
        Self { name, index, points: Index { points, end }, was_scanned }
    }

    /// The log that it belongs to.
    pub fn id(&self) -> LogId {
        self.index.id
    }

    /// The offsets in the file. The log may have been trimmed or cut within them since.
    pub fn offsets(&self) -> Range<Offset> {
        self.index.start.offset..self.points.end.place.offset
    }

    /// Its blocks, in order.
    pub fn blocks(&self) -> &[PackBlock] {
        &self.index.blocks
    }

    /// The block that covers `offset`.
    pub fn block_at(&self, offset: Offset) -> Option<&PackBlock> {
        let at = self.blocks().partition_point(|block| block.offsets.end <= offset);
        self.blocks().get(at).filter(|block| block.offsets.contains(&offset))
    }

    /// The block that a walk at `place` is in.
    pub(crate) fn block_around(&self, place: Place) -> Option<&PackBlock> {
        self.block_at(place.offset).filter(|block| block.positions.contains(&place.position))
    }

    /// The batches of `block` as they were appended, given the file's bytes at
    /// [`stored`](PackBlock::stored).
    pub fn batches(&self, block: &PackBlock, stored: Vec<u8>) -> Result<Bytes> {
        restore(self.id(), block, stored).map(Bytes::from).map_err(|flaw| {
            let damage = || Damage::new(&self.name, block.offsets.clone(), cause(block, flaw));
            Error::if_unsupported(flaw, &self.name).unwrap_or_else(|| Error::damaged(damage()))
        })
    }
}

/// What a [`Damage`] to `block` says.
pub(crate) fn cause(block: &PackBlock, flaw: FormatError) -> String {
    let what =
        if flaw == FormatError::EntryChecksum { "fails its checksum" } else { "is malformed" };
    format!("the block at byte {} {what}", block.stored.start)
}

pub(crate) fn inflate(block: &PackBlock, mut stored: Vec<u8>) -> Result<Block, FormatError> {
    if !block.matches(&stored) {
        return Err(FormatError::EntryChecksum);
    }
    stored.drain(..PackBlock::FRAME_BYTES);
    let start = Position::new(block.epoch, block.offsets.start);
    Block::inflate(stored, (block.compression, block.inflated_bytes), start)
}

pub(crate) fn batches_of(id: LogId, at: &PackBlock, block: &Block) -> Result<Vec<u8>, FormatError> {
    let (batches, end) = block.batches(id, (at.positions.end - at.positions.start) as usize)?;
    if end == at.offsets.end { Ok(batches) } else { Err(FormatError::Malformed) }
}

pub(crate) fn restore(id: LogId, at: &PackBlock, stored: Vec<u8>) -> Result<Vec<u8>, FormatError> {
    batches_of(id, at, &inflate(at, stored)?)
}

fn read_index(
    size: u64,
    read: &mut impl FnMut(Range<u64>) -> Result<Vec<u8>>,
) -> Result<Result<PackIndex, Flaw>> {
    let start = size.saturating_sub(TAIL_BYTES);
    let tail = read(start..size)?;
    let trailer = tail.len().saturating_sub(PackIndex::TRAILER_BYTES as usize);
    let is_whole = tail.len() as u64 == size - start;
    let Some(at) = PackIndex::locate(&tail[trailer..], size).filter(|_| is_whole) else {
        return Ok(Err(Flaw::CHECKSUM));
    };
    Ok(match at.start.checked_sub(start) {
        Some(within) => PackIndex::decode(&tail[within as usize..trailer], at.start),
        None => PackIndex::decode(&read(at.clone())?, at.start),
    })
}

/// Finds the blocks by their own frames.
fn scan(
    size: u64,
    read: &mut impl FnMut(Range<u64>) -> Result<Vec<u8>>,
) -> Result<Option<PackIndex>> {
    let mut within = |range: Range<u64>| read(range.start.min(size)..range.end.min(size));
    let front = within(0..PREAMBLE_BYTES as u64 + 8)?;
    let length = Take(front.get(PREAMBLE_BYTES + 4..).unwrap_or_default()).u32().unwrap_or(0);
    let header = within(0..(front.len() as u64 + u64::from(length)).min(MAX_HEADER_BYTES))?;
    let Ok(mut index) = PackIndex::from_header(&header) else { return Ok(None) };
    loop {
        let last = index.last();
        let frame = within(last.stored.end..last.stored.end + PackBlock::FRAME_BYTES as u64)?;
        match last.next_from_frame(&frame).filter(|block| block.stored.end <= size) {
            Some(block) => index.blocks.push(block),
            None => return Ok(Some(index)),
        }
    }
}
