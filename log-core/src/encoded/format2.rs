//! Reads a stored batch of format 2. It has no table, so its entries are checked all together, and
//! are inflated into the layout that entries have in format 1.

use alloc::vec::Vec;
use core::ops::Range;

use super::EncodedBatch;
use crate::records::{Records, body_of};
use crate::{BatchHeader, Compression, FormatError, LogId, Offset};

impl<'a> EncodedBatch<'a> {
    pub(crate) fn checked_body(&self) -> Result<&'a [u8], FormatError> {
        if self.is_intact() { Ok(self.parts().1) } else { Err(FormatError::EntryChecksum) }
    }

    pub(super) fn records(&self) -> Result<Records<'a>, FormatError> {
        Records::of(&self.header, self.checked_body()?)
    }

    /// Appends the entries of a batch of either format to `out`, as [`EntryRef::parse`] takes them,
    /// and tells `found` the offset of each and where in `out` it lies. It fails if any is damaged.
    ///
    /// [`EntryRef::parse`]: crate::EntryRef::parse
    #[doc(hidden)]
    pub fn inflate_entries(
        &self,
        out: &mut Vec<u8>,
        mut found: impl FnMut(Offset, Range<usize>),
    ) -> Result<(), FormatError> {
        if self.header.format() == 1 {
            return (0..self.header.count).try_for_each(|index| {
                let (slot, start) = (self.slot(index)?, out.len());
                slot.entry(self.bytes)?;
                out.extend_from_slice(&self.bytes[slot.bytes]);
                found(slot.offset, start..out.len());
                Ok(())
            });
        }
        let records = self.records()?;
        out.reserve(records.section.len());
        records.for_each(|record, timestamp| {
            let start = out.len();
            record.put_entry(timestamp, true, out);
            found(self.header.first_offset + u64::from(record.offset_delta), start..out.len());
        })
    }

    /// The same batch with a table, so that [`Self::entries`] and [`Self::slot`] work. One of format
    /// 1 is given back as it is, and one of format 2 is built in `scratch`.
    ///
    /// A Kafka producer is left out. The result may be stored only if every entry
    /// [fits format 1](crate::EntryRef::fits_format_1).
    pub fn inflate<'b>(
        &self,
        log: LogId,
        scratch: &'b mut Vec<u8>,
    ) -> Result<EncodedBatch<'b>, FormatError>
    where
        'a: 'b,
    {
        if self.header.format() == 1 {
            return Ok(*self);
        }
        let (mut entries, mut rows) = (Vec::new(), Vec::new());
        self.inflate_entries(&mut entries, |offset, bytes| rows.push((offset, bytes.len())))?;
        let mut header = self.header;
        if header.kafka_producer().is_some() {
            (header.producer, header.forgets_producers) = (None, true);
        }
        header.encoding = None;
        scratch.clear();
        let header = super::put_plain(header, log, &rows, &entries, scratch)?;
        EncodedBatch::with_header(header, scratch)
    }

    /// Appends a batch under `header`, with those records within its span whose index passes
    /// `keep`, in the codec that they had.
    pub(super) fn rewrite_records(
        &self,
        mut header: BatchHeader,
        mut keep: impl FnMut(u32) -> bool,
        log: LogId,
        out: &mut Vec<u8>,
    ) -> Result<BatchHeader, FormatError> {
        let (records, mut section, mut index) = (self.records()?, Vec::new(), 0);
        header.count = 0;
        records.for_each(|record, _| {
            let offset = self.header.first_offset + u64::from(record.offset_delta);
            if (header.first_offset..header.next_offset()).contains(&offset) && keep(index) {
                record.put_at((offset - header.first_offset) as u32, &mut section);
                header.count += 1;
            }
            index += 1;
        })?;
        if (header.span, header.count) == (self.header.span, self.header.count) {
            self.header.encode(log, out);
            out.extend_from_slice(self.parts().1);
            return Ok(self.header);
        }
        let encoding = header.encoding.get_or_insert_default();
        encoding.counts_records &= header.producer.is_some();
        if header.count == 0 {
            encoding.compression = Compression::None;
        }
        let body = body_of(records.base_timestamp, &section, encoding.compression)?;
        header.table_digest = section.len() as u32;
        Ok(put_body(header, log, &body, out))
    }
}

/// Appends a batch of format 2, with the length and the checksum that `body` has.
pub(crate) fn put_body(
    mut header: BatchHeader,
    log: LogId,
    body: &[u8],
    out: &mut Vec<u8>,
) -> BatchHeader {
    header.entries_checksum = crc32fast::hash(body);
    header.length = (header.bytes() + body.len()) as u32;
    header.encode(log, out);
    out.extend_from_slice(body);
    header
}
