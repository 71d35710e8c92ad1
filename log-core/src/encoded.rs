//! A stored batch, borrowed: a header, a table with one row per entry, then the entries.
//!
//! The header vouches for the table, and the table for each entry's place and checksum. So any
//! entry is found in constant time, and damage to one entry leaves its neighbours readable.
//! That is format 1. A batch of format 2 has to be inflated first.

mod format2;

use alloc::vec::Vec;
use core::ops::Range;

pub(crate) use format2::put_body;

use crate::batch::MAX_ENCODED_BYTES;
use crate::{BatchHeader, EntryRef, FormatError, LogId, Offset};

/// A batch whose header and table have passed their checksums. Entries are checked as they are
/// asked for.
#[derive(Clone, Copy, Debug)]
pub struct EncodedBatch<'a> {
    header: BatchHeader,
    table: Table,
    bytes: &'a [u8],
}

/// Where one entry lies in its batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot {
    /// The entry's offset.
    pub offset: Offset,
    /// Its bytes, counted from the start of the batch.
    pub bytes: Range<usize>,
    checksum: u32,
}

impl Slot {
    /// Checks and parses the entry in `batch`, the bytes of the whole batch.
    #[inline]
    pub fn entry<'a>(&self, batch: &'a [u8]) -> Result<EntryRef<'a>, FormatError> {
        let bytes = batch.get(self.bytes.clone()).ok_or(FormatError::Malformed)?;
        if crc32fast::hash(bytes) != self.checksum {
            return Err(FormatError::EntryChecksum);
        }
        EntryRef::parse(bytes)
    }
}

/// Where a batch's rows and entries lie. It borrows nothing, so it suits readers that own the bytes
/// of an [`EncodedBatch`] and cannot keep that.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    first_offset: Offset,
    count: u32,
    span: u32,
    /// Where the rows start, where the entries start, and how many bytes those have.
    rows: usize,
    entries: usize,
    entry_bytes: usize,
}

impl Table {
    #[inline]
    fn of(header: &BatchHeader) -> Option<Self> {
        let BatchHeader { first_offset, count, span, length, .. } = *header;
        let rows = header.bytes();
        let count = if header.format() == 1 { count } else { 0 };
        let entries = (count as usize).checked_mul(header.row_bytes())?.checked_add(rows)?;
        let entry_bytes = (length as usize).checked_sub(entries)?;
        Some(Self { first_offset, count, span, rows, entries, entry_bytes })
    }

    /// Where entry number `index` lies in `batch`, the bytes of the whole batch.
    #[inline]
    pub fn slot(&self, batch: &[u8], index: u32) -> Result<Slot, FormatError> {
        let row = if self.count == self.span {
            self.row::<2>(batch, index)
        } else {
            self.row::<3>(batch, index)
        };
        row.ok_or(FormatError::Malformed)
    }

    /// The table of a batch without gaps that starts at `start` in a larger buffer.
    #[inline]
    pub fn dense(&self, start: usize) -> Option<DenseTable> {
        let (rows, entries) = (start + self.rows, start + self.entries);
        (self.count == self.span).then_some(DenseTable {
            rows,
            entries,
            entry_bytes: self.entry_bytes,
        })
    }

    /// A row has a checksum and an end; and as a third field its offset, if the batch has gaps.
    #[inline]
    fn row<const FIELDS: usize>(&self, batch: &[u8], index: u32) -> Option<Slot> {
        let rows: &[[[u8; 4]; FIELDS]] =
            batch.get(self.rows..self.entries)?.as_chunks().0.as_chunks().0;
        let row = rows.get(index as usize)?.map(u32::from_le_bytes);
        let before =
            rows.get((index as usize).wrapping_sub(1)).map(|row| row.map(u32::from_le_bytes));
        let (start, end) = (before.map_or(0, |before| before[1] as usize), row[1] as usize);
        let delta = row.get(2).copied().unwrap_or(index);
        let is_in_order =
            FIELDS == 2 || delta < self.span && before.is_none_or(|it| it[FIELDS - 1] < delta);
        (is_in_order && start < end && end <= self.entry_bytes).then(|| Slot {
            offset: self.first_offset + u64::from(delta),
            bytes: self.entries + start..self.entries + end,
            checksum: row[0],
        })
    }
}

/// A [`Table`] for going through entries in order, where each starts at the end of the last.
#[derive(Clone, Copy, Debug, Default)]
pub struct DenseTable {
    rows: usize,
    entries: usize,
    entry_bytes: usize,
}

impl DenseTable {
    /// Where in `buffer` entry number `index` ends. The batch must have such an entry.
    #[inline(always)]
    pub fn end(&self, buffer: &[u8], index: u32) -> Option<usize> {
        let field = self.rows + index as usize * 8 + 4;
        let end = u32::from_le_bytes(buffer.get(field..field + 4)?.try_into().ok()?) as usize;
        (end <= self.entry_bytes).then_some(self.entries + end)
    }

    /// How far it is from an entry to the same place in a batch of the same size that follows.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.entries - self.rows + self.entry_bytes
    }
}

impl<'a> EncodedBatch<'a> {
    /// Checks the header and table of the batch at the front of `bytes`.
    pub fn decode(bytes: &'a [u8], log: LogId) -> Result<Self, FormatError> {
        Self::with_header(BatchHeader::decode(bytes, log)?, bytes)
    }

    /// As [`Self::decode`], given the header that was already decoded from `bytes`.
    #[inline]
    pub fn with_header(header: BatchHeader, bytes: &'a [u8]) -> Result<Self, FormatError> {
        let bytes = bytes.get(..header.length as usize).ok_or(FormatError::Incomplete)?;
        let batch =
            Self { header, table: Table::of(&header).ok_or(FormatError::Malformed)?, bytes };
        if header.format() == 2 {
            return Ok(batch);
        }
        if crc32fast::hash(batch.parts().0) != header.table_digest {
            return Err(FormatError::TableChecksum);
        }
        match header.count.checked_sub(1) {
            Some(last) if batch.slot(last)?.bytes.end != bytes.len() => Err(FormatError::Malformed),
            _ => Ok(batch),
        }
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// Where its rows and entries lie.
    #[inline]
    pub fn table(&self) -> Table {
        self.table
    }

    /// The whole batch.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The table and the entries.
    #[inline]
    pub(crate) fn parts(&self) -> (&'a [u8], &'a [u8]) {
        (&self.bytes[self.table.rows..self.table.entries], &self.bytes[self.table.entries..])
    }

    /// Where entry number `index` lies.
    #[inline]
    pub fn slot(&self, index: u32) -> Result<Slot, FormatError> {
        self.table.slot(self.bytes, index)
    }

    /// The number of entries below `offset`, which is the index of the first at or after it. A
    /// batch of format 2 that has gaps must be [inflated](Self::inflate) first.
    #[inline]
    pub fn index_of(&self, offset: Offset) -> u32 {
        let delta = offset - self.header.first_offset;
        if self.header.count == self.header.span {
            return delta.min(self.header.count.into()) as u32;
        }
        let rows: &[[u8; 12]] = self.parts().0.as_chunks().0;
        rows.partition_point(|&[.., a, b, c, d]| {
            u64::from(u32::from_le_bytes([a, b, c, d])) < delta
        }) as u32
    }

    /// Whether every entry is as it was written. One pass over all of them is several times
    /// faster than a checksum for each.
    #[inline]
    pub fn is_intact(&self) -> bool {
        crc32fast::hash(self.parts().1) == self.header.entries_checksum
    }

    /// Checks every entry against its own checksum, and that it parses.
    pub fn verify(&self) -> Result<(), FormatError> {
        if self.header.format() == 2 {
            return self.records()?.for_each(|_, _| {});
        }
        for index in 0..self.header.count {
            self.slot(index)?.entry(self.bytes)?;
        }
        if self.is_intact() { Ok(()) } else { Err(FormatError::EntryChecksum) }
    }

    /// Every entry with its offset. A damaged one is an error, and the next may be whole. A
    /// batch of format 2 must be [inflated](Self::inflate) first, or each is an error.
    pub fn entries(
        &self,
    ) -> impl Iterator<Item = Result<(Offset, EntryRef<'a>), FormatError>> + use<'a> {
        let (batch, intact) = (*self, self.is_intact());
        (0..batch.header.count).map(move |index| {
            if batch.header.format() == 2 {
                return Err(FormatError::NotInflated);
            }
            let slot = batch.slot(index)?;
            let entry = match intact {
                true => EntryRef::parse(&batch.bytes[slot.bytes]),
                false => slot.entry(batch.bytes),
            };
            Ok((slot.offset, entry?))
        })
    }

    /// Appends to `out` the part of this batch that covers `offsets`, with only the entries whose
    /// index passes `keep`. It fails, and adds nothing, if an entry to be kept is damaged.
    ///
    /// A batch that loses part of its span loses its producer too: a retry could not be answered
    /// with the first offsets.
    pub fn rewrite(
        &self,
        offsets: Range<Offset>,
        mut keep: impl FnMut(u32) -> bool,
        log: LogId,
        out: &mut Vec<u8>,
    ) -> Result<BatchHeader, FormatError> {
        let mut header = self.header;
        header.first_offset = offsets.start.max(self.header.first_offset);
        header.span = (offsets.end.min(self.header.next_offset()) - header.first_offset) as u32;
        if header.span != self.header.span {
            header.forgets_producers |= header.producer.take().is_some();
        }
        if header.format() == 2 {
            return self.rewrite_records(header, keep, log, out);
        }
        let indexes = self.index_of(offsets.start)..self.index_of(offsets.end);
        let kept = indexes.filter(|&index| keep(index)).map(|index| self.slot(index));
        let kept = kept.collect::<Result<Vec<_>, _>>()?;
        header.count = kept.len() as u32;

        let (mut table, mut checksum, mut end) = (Vec::new(), crc32fast::Hasher::new(), 0);
        for slot in &kept {
            slot.entry(self.bytes)?;
            checksum.update(&self.bytes[slot.bytes.clone()]);
            end += slot.bytes.len();
            table.extend(slot.checksum.to_le_bytes());
            table.extend((end as u32).to_le_bytes());
            if header.count != header.span {
                table.extend(((slot.offset - header.first_offset) as u32).to_le_bytes());
            }
        }
        header.table_digest = crc32fast::hash(&table);
        header.entries_checksum = checksum.finalize();
        header.length = (header.bytes() + table.len() + end) as u32;
        header.encode(log, out);
        out.extend_from_slice(&table);
        for slot in kept {
            out.extend_from_slice(&self.bytes[slot.bytes]);
        }
        Ok(header)
    }
}

/// Appends a batch of format 1 with these entries, given the offset and length of each. It works
/// out the length and the checksums.
pub(crate) fn put_plain(
    mut header: BatchHeader,
    log: LogId,
    rows: &[(Offset, usize)],
    entries: &[u8],
    out: &mut Vec<u8>,
) -> Result<BatchHeader, FormatError> {
    let length = header.bytes() + rows.len() * header.row_bytes() + entries.len();
    if length > MAX_ENCODED_BYTES {
        return Err(FormatError::Malformed);
    }
    // The header holds the table's checksum, so it is written last and then moved to the front.
    let (start, mut end, mut checksum) = (out.len(), 0, 0);
    out.reserve(length + header.bytes());
    out.resize(start + header.bytes(), 0);
    for &(offset, bytes) in rows {
        checksum = crc32fast::hash(&entries[end..end + bytes]);
        end += bytes;
        out.extend(checksum.to_le_bytes());
        out.extend((end as u32).to_le_bytes());
        if header.count != header.span {
            out.extend(((offset - header.first_offset) as u32).to_le_bytes());
        }
    }
    header.length = length as u32;
    header.table_digest = crc32fast::hash(&out[start + header.bytes()..]);
    header.entries_checksum = if rows.len() == 1 { checksum } else { crc32fast::hash(entries) };
    let table_end = out.len();
    header.encode(log, out);
    out.copy_within(table_end.., start);
    out.truncate(table_end);
    out.extend_from_slice(entries);
    Ok(header)
}

/// The batches that lie end to end in `bytes`. It ends after the first error.
pub fn batches(
    mut bytes: &[u8],
    log: LogId,
) -> impl Iterator<Item = Result<EncodedBatch<'_>, FormatError>> {
    core::iter::from_fn(move || {
        let batch = (!bytes.is_empty()).then(|| EncodedBatch::decode(bytes, log))?;
        bytes = batch.map_or(&[], |batch| &bytes[batch.bytes.len()..]);
        Some(batch)
    })
}
