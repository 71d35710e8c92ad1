//! Goes through the entries of one batch, checking each, or all of them at once. Compressed ones
//! are inflated and listed first.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{
    BatchHeader, DenseTable, EncodedBatch, EntryRef, Epoch, FormatError, Offset, Table,
};

use super::entry::Entry;
use super::listed::{Listed, Row, list_batch, list_block};
use crate::Result;
use crate::segments::{Walk, prefetch};

/// The offsets that cannot be read, and why.
type Flawed = (Range<Offset>, FormatError);

#[derive(Debug)]
pub(crate) struct Rows {
    /// The one that it has last moved to. Before that, only its window and append time hold.
    pub entry: Entry,
    /// Where the batch starts in the window.
    start: usize,
    /// `None` if the entries are listed.
    table: Option<Table>,
    listed: std::vec::IntoIter<Row>,
    pub epoch: Epoch,
    /// All that the batch covers.
    span: Range<Offset>,
    indexes: Range<u32>,
    /// Whether the entries have passed their joint checksum, and so need not pass their own.
    is_intact: bool,
    /// Below this index, the next entry is intact and follows on from `entry`.
    run_end: u32,
    dense: DenseTable,
    /// The offset after the last one that these rows cover.
    pub end: Offset,
}

impl Rows {
    /// The entries of `batch`, which is at `start` in `window`, that are within `offsets`.
    #[inline]
    pub fn new(
        batch: &EncodedBatch<'_>,
        window: Arc<Bytes>,
        start: usize,
        offsets: Range<Offset>,
    ) -> Result<Self, FormatError> {
        let header = batch.header();
        if header.format() == 2 {
            let span = header.first_offset..header.next_offset();
            return Ok(Self::listed(list_batch(batch, &offsets)?, span, header.epoch, offsets));
        }
        let indexes = batch.index_of(offsets.start)..batch.index_of(offsets.end);
        let is_intact = indexes.len() > header.count as usize / 4 && batch.is_intact();
        let end = offsets.end.min(header.next_offset());
        let (table, span) = (Some(batch.table()), header.first_offset..header.next_offset());
        let BatchHeader { append_time, epoch, .. } = *header;
        let entry = Entry { window, bytes: 0..0, offset: offsets.start, append_time };
        let (run_end, dense, listed) = Default::default();
        Ok(Self {
            entry,
            start,
            table,
            listed,
            epoch,
            span,
            indexes,
            is_intact,
            run_end,
            dense,
            end,
        })
    }

    /// The entries within `offsets` of the block of a pack that `walk` is at the start of, if they
    /// can be had without its batches. The walk then moves past the block.
    #[cold]
    pub fn of_block(walk: &mut Walk, offsets: Range<Offset>) -> Result<Option<Self>> {
        walk.take_block(|at, block| {
            let listed = list_block(at, block, &offsets)?;
            Ok(Self::listed(listed, at.offsets.clone(), at.epoch, offsets))
        })
    }

    fn listed(
        (buffer, rows): Listed,
        span: Range<Offset>,
        epoch: Epoch,
        offsets: Range<Offset>,
    ) -> Self {
        let window = Arc::new(Bytes::from(buffer));
        Self {
            entry: Entry { window, bytes: 0..0, offset: offsets.start, append_time: 0 },
            start: 0,
            table: None,
            listed: rows.into_iter(),
            epoch,
            end: offsets.end.min(span.end),
            span,
            indexes: 0..0,
            is_intact: true,
            run_end: 0,
            dense: DenseTable::default(),
        }
    }

    /// As [`Self::run_on`], for listed entries. Until it has moved to one, none follows on.
    #[inline]
    fn run_on_listed(&mut self) -> Option<()> {
        let (row, entry) = (self.listed.as_slice().first()?, &mut self.entry);
        if row.offset.0 != entry.offset.0 + 1 || entry.bytes.is_empty() {
            return None;
        }
        EntryRef::parse(entry.window.get(row.bytes.clone())?).ok()?;
        let row = self.listed.next()?;
        (entry.bytes, entry.offset, entry.append_time) = (row.bytes, row.offset, row.append_time);
        Some(())
    }

    fn step_listed(&mut self) -> Option<Result<(), Flawed>> {
        let (Row { offset, append_time, bytes }, entry) = (self.listed.next()?, &mut self.entry);
        if let Err(flaw) = EntryRef::parse(&entry.window[bytes.clone()]) {
            return Some(Err((offset..offset + 1, flaw)));
        }
        (entry.bytes, entry.offset, entry.append_time) = (bytes, offset, append_time);
        Some(Ok(()))
    }

    /// Moves to the next entry, if that follows on from the last. This is the path of a replay, so
    /// it leaves every other case to [`Self::step`].
    #[inline(always)]
    pub fn run_on(&mut self) -> Option<()> {
        if self.indexes.start >= self.run_end {
            return self.run_on_listed();
        }
        let Entry { window, bytes, offset, .. } = &mut self.entry;
        let next = bytes.end..self.dense.end(window, self.indexes.start)?;
        EntryRef::parse(window.get(next.clone())?).ok()?;
        // The next batch then comes from memory while this one is handed out, and not while its
        // checksum waits.
        prefetch(window, next.start + self.dense.stride());
        (*bytes, offset.0) = (next, offset.0 + 1);
        self.indexes.start += 1;
        Some(())
    }

    /// Moves to the next entry, or past it if it is damaged.
    #[inline]
    pub fn step(&mut self) -> Option<Result<(), Flawed>> {
        if self.run_on().is_some() {
            return Some(Ok(()));
        }
        self.run_end = 0;
        let Some(table) = self.table else { return self.step_listed() };
        let index = self.indexes.next()?;
        Some(self.move_to(table, index))
    }

    #[inline]
    fn move_to(&mut self, table: Table, index: u32) -> Result<(), Flawed> {
        let batch = &self.entry.window[self.start..];
        let slot = table.slot(batch, index).map_err(|flaw| (self.span.clone(), flaw))?;
        let checked = match batch.get(slot.bytes.clone()).filter(|_| self.is_intact) {
            Some(bytes) => EntryRef::parse(bytes),
            None => slot.entry(batch),
        };
        checked.map_err(|flaw| (slot.offset..slot.offset + 1, flaw))?;
        self.entry.bytes = self.start + slot.bytes.start..self.start + slot.bytes.end;
        self.entry.offset = slot.offset;
        if let Some(dense) = table.dense(self.start).filter(|_| self.is_intact) {
            (self.dense, self.run_end) = (dense, self.indexes.end);
        }
        Ok(())
    }
}

impl Iterator for Rows {
    type Item = Result<Entry, Flawed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.step()?.map(|()| self.entry.clone()))
    }
}
