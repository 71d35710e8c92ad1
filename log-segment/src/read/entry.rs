//! Entries that share the bytes they were read from, and are made only once they have passed a
//! checksum.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{
    BatchHeader, EncodedBatch, EntryRef, Epoch, FormatError, Headers, LogId, Offset, Slot, Table,
};

use crate::{Damage, Error, ErrorKind, Result};

/// One entry. Its bytes stay valid for as long as it lives, whatever happens to the log; until
/// then it also holds on to the space of a deleted segment.
#[derive(Clone)]
pub struct Entry {
    window: Arc<Bytes>,
    bytes: Range<usize>,
    offset: Offset,
    append_time: i64,
}

impl Entry {
    #[inline]
    fn parts(&self) -> EntryRef<'_> {
        EntryRef::parse(&self.window[self.bytes.clone()]).unwrap_or_default()
    }

    /// Its offset.
    #[inline]
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// Its value, or `None` for a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.parts().value()
    }

    /// Its key, if it has one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.parts().key()
    }

    /// Its headers, in the order given.
    pub fn headers(&self) -> Headers<'_> {
        self.parts().headers()
    }

    /// The timestamp that it was given, or else its append time, in Unix milliseconds.
    #[inline]
    pub fn timestamp(&self) -> i64 {
        self.parts().timestamp().unwrap_or(self.append_time)
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| bytes.escape_ascii().to_string());
        f.debug_struct("Entry")
            .field("offset", &self.offset.0)
            .field("key", &text(self.key()))
            .field("value", &text(self.value()))
            .finish_non_exhaustive()
    }
}

/// Some of the entries of one batch.
#[derive(Debug)]
pub(super) struct Rows {
    window: Arc<Bytes>,
    /// Where the batch starts in the window.
    start: usize,
    table: Table,
    append_time: i64,
    pub epoch: Epoch,
    /// All that the batch covers.
    span: Range<Offset>,
    indexes: Range<u32>,
    /// Whether the entries have passed their joint checksum, and so need not pass their own.
    is_intact: bool,
    /// The offset after the last one that these rows cover.
    pub end: Offset,
}

impl Rows {
    #[inline]
    pub fn new(
        batch: &EncodedBatch<'_>,
        window: Arc<Bytes>,
        start: usize,
        offsets: Range<Offset>,
    ) -> Self {
        let header = batch.header();
        let indexes = batch.index_of(offsets.start)..batch.index_of(offsets.end);
        let is_intact = indexes.len() > header.count as usize / 4 && batch.is_intact();
        let end = offsets.end.min(header.next_offset());
        let (table, span) = (batch.table(), header.first_offset..header.next_offset());
        let BatchHeader { append_time, epoch, .. } = *header;
        Self { window, start, table, append_time, epoch, span, indexes, is_intact, end }
    }

    #[inline]
    fn take_entry(&mut self, slot: Slot) -> Entry {
        self.indexes.start += 1;
        let bytes = self.start + slot.bytes.start..self.start + slot.bytes.end;
        Entry {
            window: self.window.clone(),
            bytes,
            offset: slot.offset,
            append_time: self.append_time,
        }
    }

    /// Where the next entry lies, if it needs no further checksum. This is the path of a replay, so
    /// it leaves every other case to `next`.
    #[inline(always)]
    fn intact_slot(&self) -> Option<Slot> {
        let batch =
            self.window.get(self.start..).filter(|_| self.is_intact && !self.indexes.is_empty())?;
        let slot = self.table.slot(batch, self.indexes.start).ok()?;
        EntryRef::parse(batch.get(slot.bytes.clone())?).ok().map(|_| slot)
    }

    #[inline]
    pub fn next_if_intact(&mut self) -> Option<Entry> {
        self.intact_slot().map(|slot| self.take_entry(slot))
    }

    /// As [`Self::next_if_intact`], in place of an entry that shares the same bytes.
    #[inline(always)]
    pub fn move_on(&mut self, entry: &mut Entry) -> Option<()> {
        let slot = self.intact_slot().filter(|_| Arc::ptr_eq(&entry.window, &self.window))?;
        self.indexes.start += 1;
        entry.bytes = self.start + slot.bytes.start..self.start + slot.bytes.end;
        (entry.offset, entry.append_time) = (slot.offset, self.append_time);
        Some(())
    }
}

impl Iterator for Rows {
    type Item = Result<Entry, (Range<Offset>, FormatError)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let Some(entry) = self.next_if_intact() {
            return Some(Ok(entry));
        }
        let (index, batch) = (self.indexes.clone().next()?, &self.window[self.start..]);
        let slot = self.table.slot(batch, index).map_err(|flaw| (self.span.clone(), flaw));
        let checked = slot.and_then(|slot| match slot.entry(batch) {
            Ok(_) => Ok(slot),
            Err(flaw) => Err((slot.offset..slot.offset + 1, flaw)),
        });
        self.indexes.start += u32::from(checked.is_err());
        Some(checked.map(|slot| self.take_entry(slot)))
    }
}

/// The entries in what [`Source::read_batches`](crate::Source::read_batches) gave, checked as they
/// are handed out. It ends after an error.
#[derive(Debug)]
pub struct Entries {
    id: LogId,
    window: Arc<Bytes>,
    position: usize,
    offsets: Range<Offset>,
    rows: Option<Rows>,
}

impl Entries {
    /// Those entries of `batches`, from the log `id`, that are within `offsets`.
    pub fn new(id: LogId, batches: Bytes, offsets: Range<Offset>) -> Self {
        Self { id, window: Arc::new(batches), position: 0, offsets, rows: None }
    }

    /// Where to go on reading: past all that was handed out, and past any gap behind that.
    pub fn next_offset(&self) -> Offset {
        self.offsets.start
    }

    #[inline]
    fn advance(&mut self) -> Result<Option<Entry>, FormatError> {
        loop {
            if let Some(rows) = &mut self.rows {
                if let Some(entry) = rows.next().transpose().map_err(|(_, flaw)| flaw)? {
                    self.offsets.start = entry.offset + 1;
                    return Ok(Some(entry));
                }
                self.offsets.start = self.offsets.start.max(rows.end);
            }
            if self.offsets.is_empty() || self.position == self.window.len() {
                return Ok(None);
            }
            let batch = EncodedBatch::decode(&self.window[self.position..], self.id)?;
            if batch.header().first_offset > self.offsets.start {
                return Err(FormatError::Malformed);
            }
            self.rows =
                Some(Rows::new(&batch, self.window.clone(), self.position, self.offsets.clone()));
            self.position += batch.as_bytes().len();
        }
    }
}

impl Iterator for Entries {
    type Item = Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Result<Entry>> {
        let entry = self.advance().map_err(|flaw| {
            (self.rows, self.position) = (None, self.window.len());
            received_flaw(self.offsets.start, flaw)
        });
        entry.transpose()
    }
}

/// The error for batches from another copy that do not decode at `offset`.
pub(crate) fn received_flaw(offset: Offset, flaw: FormatError) -> Error {
    match flaw {
        FormatError::Unsupported => Error::new(ErrorKind::Unsupported, flaw),
        _ => Error::damaged(Damage::new("what was received", offset..offset + 1, flaw)),
    }
}
