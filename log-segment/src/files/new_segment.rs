//! Writes a segment that is not part of the log yet: for a roll, a cut, compaction, packing or
//! repair.

use std::sync::Arc;

use log_core::{BatchHeader, Compression, Epoch, LogId, Offset, Position};

use super::new_file::NewFile;
use super::pack_writer::PackWriter;
use super::writer_lock::WriterLock;
use crate::disk::PAGE;
use crate::format::{Extension, FileKind, Index, PackIndex, Point, Producers, Segment};
use crate::{Error, ErrorKind, Result};

const BUFFER_BYTES: usize = 256 << 10;

/// Where to write zeros up to, after what ends at `end`: a header's worth, so that the log visibly
/// ends there, and on to the end of the page, so that it need not be read first.
pub(crate) fn padded(end: u64) -> u64 {
    (end + log_core::BatchHeader::MIN_BYTES as u64).next_multiple_of(PAGE)
}

#[derive(Debug)]
pub(crate) struct NewSegment {
    pub file: NewFile,
    pub segment: Segment,
    pub index: Index,
    /// Whether it has a batch of format 2.
    pub has_format_2: bool,
    id: LogId,
    /// The end of the file, which is not written yet, and where that starts.
    buffer: Vec<u8>,
    written: u64,
    /// Set while a pack is being written.
    pack: Option<PackWriter>,
    /// Offsets without entries that have yet to be written, so that more can join them.
    gap: Option<BatchHeader>,
}

impl NewSegment {
    pub fn create(
        writer_lock: &Arc<WriterLock>,
        id: LogId,
        first_offset: Offset,
        producers: &Producers,
    ) -> Result<Self> {
        Self::create_as(writer_lock, id, first_offset, producers, None)
    }

    /// With a codec it makes a pack, which must get at least one batch.
    pub fn create_as(
        writer_lock: &Arc<WriterLock>,
        id: LogId,
        first_offset: Offset,
        producers: &Producers,
        codec: Option<Compression>,
    ) -> Result<Self> {
        let extension = if codec.is_some() { Extension::Pack } else { Extension::Segment };
        let file = NewFile::create(writer_lock, extension, first_offset)?;
        Ok(Self::in_file(file, id, first_offset, producers, codec))
    }

    /// As [`Self::create`], over the old bytes of the spare. It also says where those end.
    pub fn reuse(
        writer_lock: &Arc<WriterLock>,
        id: LogId,
        first_offset: Offset,
        producers: &Producers,
    ) -> Result<Option<(Self, u64)>> {
        let Some(file) = NewFile::reuse(writer_lock, first_offset)? else { return Ok(None) };
        let new = Self::in_file(file, id, first_offset, producers, None);
        let size = new.file.file.size()?;
        // The start of the old segment may have been freed.
        new.file.file.allocate(0..size.max(1))?;
        new.file.file.write(0, &vec![0; padded(new.segment.bytes).min(size) as usize])?;
        Ok(Some((new, size)))
    }

    fn in_file(
        file: NewFile,
        id: LogId,
        first_offset: Offset,
        producers: &Producers,
        codec: Option<Compression>,
    ) -> Self {
        let (kind, generation) =
            (if codec.is_some() { FileKind::Pack } else { FileKind::Segment }, file.generation);
        let (segment, buffer) = Segment::with_header(kind, id, generation, first_offset, producers);
        let blocks = PackIndex { id, generation, start: segment.start(), blocks: Vec::new() };
        let (pack, index) = (codec.map(|it| PackWriter::new(blocks, it)), Index::new(&segment));
        Self { file, segment, index, has_format_2: false, id, buffer, written: 0, pack, gap: None }
    }

    pub fn next_offset(&self) -> Offset {
        self.gap.map_or(self.segment.next_offset, |gap| gap.next_offset())
    }

    /// Adds a batch that starts at [`Self::next_offset`].
    pub fn push(&mut self, header: &BatchHeader, batch: &[u8]) -> Result<()> {
        self.end_gap();
        self.add(header, batch);
        if self.buffer.len() >= BUFFER_BYTES {
            let start = self.write()?;
            self.file.file.raw.start_writeback(start..self.written);
        }
        Ok(())
    }

    /// Adds the offsets of `header` without its entries or producer.
    pub fn push_gap(&mut self, header: &BatchHeader) {
        let joins = |gap: &BatchHeader| {
            gap.epoch == header.epoch && gap.span.checked_add(header.span).is_some()
        };
        if !self.gap.as_ref().is_some_and(joins) {
            self.end_gap();
        }
        let start = Position::new(header.epoch, header.first_offset);
        let gap = self.gap.get_or_insert(BatchHeader::gap(start, 0, header.append_time));
        gap.span += header.span;
        gap.append_time = gap.append_time.max(header.append_time);
        gap.max_timestamp = gap.append_time;
        gap.forgets_producers |= header.forgets_producers || header.producer.is_some();
    }

    /// Goes on to `end` with a gap in place of batches that cannot be read.
    pub fn push_lost(&mut self, epoch: Epoch, end: Offset, append_time: i64) {
        while self.next_offset() < end {
            let span = (end - self.next_offset()).min(u32::MAX.into()) as u32;
            let mut gap =
                BatchHeader::gap(Position::new(epoch, self.next_offset()), span, append_time);
            gap.forgets_producers = true;
            self.push_gap(&gap);
        }
    }

    fn end_gap(&mut self) {
        if let Some(gap) = self.gap.take() {
            let mut batch = Vec::new();
            gap.encode(self.id, &mut batch);
            self.add(&gap, &batch);
        }
    }

    fn add(&mut self, header: &BatchHeader, batch: &[u8]) {
        match &mut self.pack {
            Some(pack) => pack.push(header, batch, &mut self.buffer),
            None => self.buffer.extend_from_slice(batch),
        }
        self.has_format_2 |= header.format() == 2;
        self.segment.add(header);
        self.index.end = Point::end_of(&self.segment);
        if self.index.end.is_due(header.length) {
            self.index.points.push(self.index.end);
        }
    }

    fn write(&mut self) -> Result<u64> {
        let start = self.written;
        self.file.write(start, &self.buffer)?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(start)
    }

    /// Makes it durable, and ready to be listed in the manifest.
    pub fn finish(&mut self) -> Result<()> {
        self.sync_contents()?;
        self.file.sync_name()
    }

    /// As [`Self::finish`], for a caller that will sync the directory itself.
    pub fn sync_contents(&mut self) -> Result<()> {
        self.end_gap();
        if let Some(pack) = self.pack.take() {
            pack.finish(&mut self.buffer).map_err(|flaw| {
                let message = format!("cannot make {:?}: {flaw}", self.file.file.path);
                Error::new(ErrorKind::Damaged, message)
            })?;
            self.segment.packed_bytes = self.written + self.buffer.len() as u64;
        }
        self.write()?;
        self.file.sync_contents()
    }
}
