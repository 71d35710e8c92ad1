//! Packs a run of a log's batches in memory, to be kept somewhere else.

use std::ops::Range;

use log_core::{Compression, EncodedBatch, FormatError, Offset, Position};

use crate::files::PackWriter;
use crate::format::{FileKind, PackIndex, Producers, Segment};
use crate::log::Log;
use crate::read::received_flaw;
use crate::source::{Source, Start};
use crate::{Error, ErrorKind, Result};

const READ_BYTES: usize = 1 << 20;

/// Some committed batches, as a file that [`Pack`](crate::Pack) reads.
#[derive(Debug)]
#[non_exhaustive]
pub struct Export {
    /// The file.
    pub bytes: Vec<u8>,
    /// The offsets in it.
    pub offsets: Range<Offset>,
    /// None of its batches has a later append time.
    pub last_append: i64,
    /// None of its entries has a later timestamp.
    pub max_timestamp: i64,
    /// Whether some of its offsets have no entry.
    pub has_gaps: bool,
    /// What a copy needs to go on from its end.
    pub end: Start,
}

impl Log {
    /// Packs the committed batches from `from` on, until the pack has `max_bytes` or the log ends.
    /// `known` is where an earlier export has ended, at `from` or later, or else the log's start.
    /// `None` if there is no whole batch. It fails as `Unavailable` if those batches are truncated
    /// meanwhile. It needs the feature `zstd`. Unstable.
    #[doc(hidden)]
    pub fn export(&self, from: Offset, known: &Start, max_bytes: usize) -> Result<Option<Export>> {
        let truncated =
            || Error::new(ErrorKind::Unavailable, "the log was truncated while it was being read");
        let (before, limit) = (self.outline()?, self.store.segments.options.max_producers);
        let (id, mut mark) = (before.id(), before.high_watermark());
        let (segment, bytes) =
            Segment::with_header(FileKind::Pack, id, 0, from, &Producers::new(limit, from));
        let index = PackIndex { id, generation: 0, start: segment.start(), blocks: Vec::new() };
        let mut writer = PackWriter::new(index, Compression::Zstd);
        let producers = known.producers.clone().for_copy(limit, from);
        let (end, mut reached) = (Start { producers, ..Start::at(known.position) }, None);
        let (last_append, max_timestamp) = (i64::MIN, i64::MIN);
        let mut export =
            Export { bytes, offsets: from..from, last_append, max_timestamp, has_gaps: false, end };
        let is_full = |it: &Export| it.bytes.len() >= max_bytes && !it.offsets.is_empty();
        while export.offsets.end < mark && !is_full(&export) {
            let next = export.offsets.end;
            for batch in log_core::batches(&self.read_batches(next, READ_BYTES)?, id) {
                let flawed = |flaw| received_flaw(next, flaw);
                let batch = batch.map_err(flawed)?;
                // A replica's mark can be inside a batch.
                if batch.header().next_offset() > mark || is_full(&export) {
                    mark = export.offsets.end;
                    break;
                }
                reached = Some(batch.header().end());
                export.add(self, &mut writer, batch).map_err(flawed)?;
            }
            if export.offsets.end == next && next < mark {
                return Err(truncated());
            }
        }
        // A truncation starts an epoch. If the last batch is of one that was there before, so are all.
        let Some(end) = reached.filter(|_| !export.offsets.is_empty()) else { return Ok(None) };
        if [before, self.outline()?].iter().any(|it| it.position_at(end.offset) != end) {
            return Err(truncated());
        }
        writer.finish(&mut export.bytes).map_err(|flaw| received_flaw(from, flaw))?;
        Ok(Some(export))
    }
}

impl Export {
    fn add(
        &mut self,
        log: &Log,
        writer: &mut PackWriter,
        batch: EncodedBatch<'_>,
    ) -> Result<(), FormatError> {
        let (next, mut clipped) = (self.offsets.end, Vec::new());
        let mut header = *batch.header();
        if header.next_offset() <= next {
            return Ok(());
        }
        // A trim can leave the log's start inside a batch.
        if header.first_offset < next {
            header = batch.rewrite(next..header.next_offset(), |_| true, log.id(), &mut clipped)?;
        }
        writer.push(
            &header,
            if clipped.is_empty() { batch.as_bytes() } else { &clipped },
            &mut self.bytes,
        );
        self.has_gaps |= header.next_offset().0 - next.0 > header.count.into();
        self.offsets.end = header.next_offset();
        self.last_append = self.last_append.max(header.append_time);
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        if header.next_offset() > self.end.position.offset {
            self.end.producers.add(&header);
            self.end.position = Position::new(header.epoch, header.next_offset());
        }
        Ok(())
    }
}
