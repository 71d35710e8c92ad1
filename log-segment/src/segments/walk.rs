//! Goes through one segment, batch by batch.
//!
//! A batch counts only at the place where one is expected. Where none is, the walk reports damage
//! and goes on at the next batch that it can find, so both sides of damage stay readable.

mod packed;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{BatchHeader, EncodedBatch, FormatError, LogId, Offset};

use super::cache::OpenSegment;
use super::prefetch::prefetch;
use crate::format::{Flaw, Place, Producers, Segment};
use crate::options::ReadMode;
use crate::pack::Pack;
use crate::{Damage, Error, Result};

/// A walk that goes on reads ever more at a time, within these bounds.
const READ_AHEAD: Range<usize> = 20 << 10..256 << 10;

static ZEROS: [u8; 4096] = [0; 4096];

/// A batch, the window that it is in, and where in that it starts.
type InWindow<'a> = (EncodedBatch<'a>, &'a Arc<Bytes>, usize);

#[derive(Debug)]
pub(crate) enum Step {
    /// A header that has passed its checksum. The rest of the batch has not been looked at.
    Batch(BatchHeader),
    Damaged(Damage),
    End,
}

#[derive(Clone, Debug)]
pub(crate) struct Walk {
    pub open: Arc<OpenSegment>,
    pub segment: Segment,
    /// Where the next step starts.
    pub at: Place,
    id: LogId,
    mode: ReadMode,
    /// Some of the file's bytes: all that are mapped, or the last that were read.
    window: Arc<Bytes>,
    window_start: u64,
    read_ahead: usize,
    /// Whether an I/O error fails the walk. Otherwise the page reads as zeros, and so as damage.
    is_strict: bool,
    /// Where the latest read that met an I/O error first met one.
    pub unreadable: Option<u64>,
    /// For a pack: its index once that is needed, and what was wrong with the last bad block.
    pack: Option<Arc<Pack>>,
    block_flaw: FormatError,
}

impl Walk {
    pub fn new(open: Arc<OpenSegment>, segment: Segment, id: LogId, mode: ReadMode) -> Self {
        let may_map = mode == ReadMode::Map && !segment.is_packed();
        let map = if may_map { open.map(segment.bytes) } else { None };
        let (window, at) = (map.unwrap_or_default(), segment.start());
        let (read_ahead, is_strict, unreadable) = (READ_AHEAD.start, false, None);
        Self {
            open,
            segment,
            at,
            id,
            mode,
            window,
            window_start: 0,
            read_ahead,
            is_strict,
            unreadable,
            pack: None,
            block_flaw: FormatError::Malformed,
        }
    }

    /// For finding where a log ends: bytes that cannot be read must not pass for a torn write.
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Goes on in the same segment, which has grown.
    pub fn extend(&mut self, segment: Segment) {
        *self = Self { at: self.at, ..Self::new(self.open.clone(), segment, self.id, self.mode) };
    }

    /// Where in the window these bytes are. There are fewer where the segment or its file ends.
    #[inline]
    fn load(&mut self, position: u64, length: usize) -> Result<Range<usize>> {
        let left = self.segment.bytes.saturating_sub(position);
        let length = (length as u64).min(left);
        let window_end = self.window_start + self.window.len() as u64;
        if position < self.window_start || position + length > window_end {
            self.read(position, length.max(self.read_ahead as u64).min(left) as usize)?;
        }
        let start = (position - self.window_start) as usize;
        Ok(start..(start + length as usize).min(self.window.len()))
    }

    fn read(&mut self, position: u64, length: usize) -> Result<()> {
        if self.segment.is_packed() {
            return self.read_block(position);
        }
        let bytes = self.read_bytes(position, length)?;
        (self.window, self.window_start) = (Arc::new(bytes.into()), position);
        self.read_ahead = (self.read_ahead * 2).min(READ_AHEAD.end);
        Ok(())
    }

    fn read_bytes(&mut self, position: u64, length: usize) -> Result<Vec<u8>> {
        let (bytes, unreadable) = match &self.open.file {
            None => (Vec::new(), None),
            Some(file) if self.is_strict => (file.read(position, length)?, None),
            Some(file) => file.read_past_errors(position, length)?,
        };
        self.unreadable = unreadable.or(self.unreadable);
        Ok(bytes)
    }

    /// The next `length` bytes, from one read. `None` in a pack, or if the segment has fewer.
    pub fn read_run(&mut self, length: usize) -> Result<Option<Bytes>> {
        let left = self.segment.bytes.saturating_sub(self.at.position);
        if left < length as u64 || self.segment.is_packed() {
            return Ok(None);
        }
        self.load(self.at.position, length).map(|range| Some(self.window.slice(range)))
    }

    fn fits(&self, header: &BatchHeader, position: u64) -> bool {
        !header.is_marker()
            && header.next_offset() <= self.segment.next_offset
            && position + u64::from(header.length) <= self.segment.bytes
    }

    /// The header that the next step would find, or why there is none.
    #[inline]
    pub fn peek(&mut self) -> Result<Result<BatchHeader, FormatError>> {
        let bytes = self.load(self.at.position, BatchHeader::MAX_BYTES)?;
        Ok(BatchHeader::decode(&self.window[bytes], self.id).and_then(|header| {
            let is_next = header.first_offset == self.at.offset;
            let is_next = is_next && self.fits(&header, self.at.position);
            if is_next { Ok(header) } else { Err(FormatError::Malformed) }
        }))
    }

    #[inline]
    pub fn pass(&mut self, header: &BatchHeader) {
        let position = self.at.position + u64::from(header.length);
        self.at = Place { position, offset: header.next_offset() };
    }

    #[inline]
    pub fn step(&mut self) -> Result<Step> {
        if self.at.offset >= self.segment.next_offset {
            return Ok(Step::End);
        }
        match self.peek()? {
            Ok(header) => {
                self.pass(&header);
                Ok(Step::Batch(header))
            }
            Err(flaw) => self.skip_damage(flaw).map(Step::Damaged),
        }
    }

    /// A batch of a newer version is not damage: nothing may cross it or cut it off.
    pub fn refuse_newer(&self, flaw: FormatError) -> Result<()> {
        Error::if_unsupported(flaw, &self.open.path).map_or(Ok(()), Err)
    }

    #[cold]
    fn skip_damage(&mut self, flaw: FormatError) -> Result<Damage> {
        self.refuse_newer(flaw)?;
        if self.segment.is_packed() {
            return self.skip_block();
        }
        let from = self.at;
        self.at = self.search()?;
        let cause = match (&self.open.file, flaw) {
            (None, _) => Flaw::MISSING_CAUSE.to_owned(),
            (_, FormatError::Incomplete) => "the file is shorter than it was written".to_owned(),
            _ => format!("{flaw}, at byte {}", from.position),
        };
        Ok(self.damage(from.offset..self.at.offset, cause))
    }

    /// The next header that fits. A batch that an entry happens to contain was written before that
    /// entry, so its offsets are too low to be taken for it.
    fn search(&mut self) -> Result<Place> {
        let mut position = self.at.position + 1;
        loop {
            let range = self.load(position, READ_AHEAD.end + BatchHeader::MAX_BYTES)?;
            let bytes = &self.window[range];
            // A hole that was punched into the file can be large, and no header is all zeros.
            let is_blank = bytes.chunks(ZEROS.len()).all(|page| *page == ZEROS[..page.len()]);
            for skipped in 0..if is_blank { 0 } else { bytes.len().min(READ_AHEAD.end) } {
                let position = position + skipped as u64;
                if BatchHeader::may_start(&bytes[skipped..])
                    && let Ok(header) = BatchHeader::decode(&bytes[skipped..], self.id)
                    && header.first_offset > self.at.offset
                    && self.fits(&header, position)
                {
                    return Ok(Place { position, offset: header.first_offset });
                }
            }
            if bytes.len() <= READ_AHEAD.end {
                return Ok(self.segment.end());
            }
            position += READ_AHEAD.end as u64;
        }
    }

    /// Moves on until the next step is the one that covers `offset`.
    pub fn advance_to(&mut self, offset: Offset) -> Result<()> {
        while self.at.offset < offset.min(self.segment.next_offset) {
            let before = self.at;
            let step = self.step()?;
            if self.at.offset > offset {
                self.at = before;
                if let Step::Batch(header) = step {
                    self.prefetch_entry(&header, offset);
                }
                break;
            }
        }
        Ok(())
    }

    /// Asks for where the entry would be if all of the next batch had one size. It then comes from
    /// memory while the table is checked.
    fn prefetch_entry(&self, header: &BatchHeader, offset: Offset) {
        let table = header.bytes() as u64 + header.row_bytes() as u64 * u64::from(header.count);
        let entries = u64::from(header.length).saturating_sub(table);
        let guess = entries * (offset - header.first_offset) / u64::from(header.span);
        prefetch(&self.window, (self.at.position - self.window_start + table + guess) as usize);
    }

    /// The batch that the last step passed, with its table checked, and the bytes that it is in.
    #[inline]
    pub fn batch_in_window(&mut self, header: BatchHeader) -> Result<Result<InWindow<'_>, Damage>> {
        let position = self.at.position - u64::from(header.length);
        let range = self.load(position, header.length as usize)?;
        Ok(match EncodedBatch::with_header(header, &self.window[range.clone()]) {
            Ok(batch) => Ok((batch, &self.window, range.start)),
            Err(flaw) => Err(self.damage(header.first_offset..header.next_offset(), flaw)),
        })
    }

    /// The batch that the last step passed, with its table checked.
    pub fn batch(&mut self, header: BatchHeader) -> Result<Result<EncodedBatch<'_>, Damage>> {
        Ok(self.batch_in_window(header)?.map(|(batch, ..)| batch))
    }

    /// The producers in the segment's header.
    pub fn producers(&mut self, limit: usize) -> Result<Result<Producers, Damage>> {
        let header = self.read_file(0..self.segment.header_bytes)?;
        let decoded = self.segment.decode_header(&header, self.id, limit);
        let nothing = self.segment.first_offset..self.segment.first_offset;
        match decoded.map_err(|flaw| if self.open.file.is_some() { flaw } else { Flaw::MISSING }) {
            Ok(producers) => Ok(Ok(producers)),
            Err(Flaw::Damaged(cause)) => Ok(Err(self.damage(nothing, format!("header: {cause}")))),
            Err(newer) => Err(newer.in_file(&self.open.path)),
        }
    }

    pub fn damage(&self, offsets: Range<Offset>, cause: impl ToString) -> Damage {
        let cause = match self
            .unreadable
            .filter(|&at| at <= self.at.position || self.segment.is_packed())
        {
            Some(_) => Flaw::UNREADABLE_CAUSE.to_owned(),
            None => cause.to_string(),
        };
        Damage::new(&self.open.path, offsets, cause)
    }
}

/// The runs of entries in `batch` that cannot be read.
pub(crate) fn damaged_entries(batch: &EncodedBatch<'_>) -> Vec<Range<Offset>> {
    let mut runs: Vec<Range<Offset>> = Vec::new();
    if batch.is_intact() {
        return runs;
    }
    for slot in (0..batch.header().count).map_while(|index| batch.slot(index).ok()) {
        match runs.last_mut() {
            _ if slot.entry(batch.as_bytes()).is_ok() => {}
            Some(run) if run.end == slot.offset => run.end += 1,
            _ => runs.push(slot.offset..slot.offset + 1),
        }
    }
    if runs.is_empty() {
        runs.push(batch.header().first_offset..batch.header().next_offset());
    }
    runs
}
