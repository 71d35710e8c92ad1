//! A block of a pack: many batches, compressed together, that come back byte for byte.
//!
//! Checksums do not compress, and neither do offsets that rise. So a block leaves out all that can
//! be worked out again, and keeps three columns: what is left of the headers, the lengths of the
//! entries, and their bytes. Its own checksum is kept by whoever stores it.

use alloc::borrow::Cow;
use alloc::vec::Vec;
use core::ops::Range;

use crate::encoded::{put_body, put_plain};
use crate::header::{PRODUCER, TIMESTAMP};
use crate::varint::{put_signed, put_unsigned};
use crate::{
    BatchHeader, Compression, EncodedBatch, FormatError, LogId, Offset, Position, Producer, Take,
};

/// Collects batches that follow each other in one epoch.
#[derive(Clone, Debug, Default)]
pub struct BlockBuilder {
    headers: Vec<u8>,
    lengths: Vec<u8>,
    bodies: Vec<u8>,
    /// Times and sequences are stored as the difference from these.
    append_time: i64,
    sequence: u64,
}

impl BlockBuilder {
    /// The size of what it holds, before compression.
    pub fn bytes(&self) -> usize {
        self.headers.len() + self.lengths.len() + self.bodies.len()
    }

    /// Adds a batch that [is intact](EncodedBatch::is_intact). After an error it is of no more use.
    pub fn push(&mut self, batch: &EncodedBatch<'_>) -> Result<(), FormatError> {
        let (header, out) = (batch.header(), &mut self.headers);
        let codec = header.encoding.map_or(0, |it| it.compression.code() + 1);
        put_unsigned(out, u64::from(header.flags()) << 3 | u64::from(codec));
        put_unsigned(out, header.count.into());
        put_unsigned(out, (header.span - header.count).into());
        put_signed(out, header.append_time.wrapping_sub(self.append_time));
        self.append_time = header.append_time;
        if let Some(Producer { id, sequence }) = header.producer {
            out.extend(id.to_le_bytes());
            put_signed(out, sequence.wrapping_sub(self.sequence).cast_signed());
            self.sequence = sequence;
        }
        if header.flags() & TIMESTAMP != 0 {
            put_signed(out, header.max_timestamp.wrapping_sub(header.append_time));
        }
        let body = batch.parts().1;
        self.bodies.extend_from_slice(body);
        if header.format() == 2 {
            put_unsigned(&mut self.lengths, header.inflated_bytes() as u64);
            put_unsigned(&mut self.lengths, body.len() as u64);
            return Ok(());
        }
        let mut next = header.first_offset;
        for index in 0..header.count {
            let slot = batch.slot(index)?;
            put_unsigned(&mut self.lengths, slot.bytes.len() as u64);
            if header.count < header.span {
                put_unsigned(&mut self.lengths, slot.offset - next);
                next = slot.offset + 1;
            }
        }
        Ok(())
    }

    /// Appends the block to `out`, and starts the next. It gives the codec, which is none if the
    /// block would hardly shrink, and the size when inflated.
    pub fn finish(
        &mut self,
        compression: Compression,
        out: &mut Vec<u8>,
    ) -> Result<(Compression, usize), FormatError> {
        let mut block = Vec::with_capacity(8 + self.bytes());
        for column in [&self.headers, &self.lengths] {
            block.extend((column.len() as u32).to_le_bytes());
            block.extend_from_slice(column);
        }
        block.extend_from_slice(&self.bodies);
        [&mut self.headers, &mut self.lengths, &mut self.bodies].into_iter().for_each(Vec::clear);
        (self.append_time, self.sequence) = (0, 0);
        let start = out.len();
        compression.compress(&block, out)?;
        if out.len() - start < block.len() - block.len() / 32 {
            return Ok((compression, block.len()));
        }
        out.truncate(start);
        out.extend_from_slice(&block);
        Ok((Compression::None, block.len()))
    }
}

/// A block, inflated.
#[derive(Clone, Debug)]
pub struct Block {
    bytes: Vec<u8>,
    start: Position,
}

/// A place in each of a block's columns.
struct Columns<'a> {
    headers: Take<'a>,
    lengths: Take<'a>,
    bodies: Take<'a>,
    /// The header before, or at first one that ends where the block starts.
    last: BatchHeader,
    sequence: u64,
}

impl<'a> Columns<'a> {
    /// Moves on to the next header. Its length and checksums are not set.
    #[inline(always)]
    fn next_header(&mut self) -> Option<()> {
        let (rest, header) = (&mut self.headers, &mut self.last);
        let kind = rest.var_u32()?;
        let (flags, codec) = (u16::try_from(kind >> 3).ok()?, (kind & 7) as u8);
        let (version, codec) = codec.checked_sub(1).map_or((1, 0), |codec| (2, codec));
        header.set_kind(version, codec, flags)?;
        header.first_offset = header.next_offset();
        header.count = rest.var_u32()?;
        header.span = header.count.checked_add(rest.var_u32()?)?;
        header.append_time = header.append_time.wrapping_add(rest.var_i64()?);
        (header.producer, header.max_timestamp) = (None, header.append_time);
        if flags & PRODUCER != 0 {
            let id = rest.u64()?;
            self.sequence = self.sequence.wrapping_add_signed(rest.var_i64()?);
            header.producer = Some(Producer { id, sequence: self.sequence });
        }
        if flags & TIMESTAMP != 0 {
            header.max_timestamp = header.append_time.wrapping_add(rest.var_i64()?);
        }
        (header.span > 0 && header.next_offset() <= Offset::MAX).then_some(())
    }

    /// Gives `found` the offset and length of each entry of a batch of format 1, and then gives all
    /// their bytes.
    #[inline(always)]
    fn entries(&mut self, mut found: impl FnMut(Offset, usize)) -> Option<&'a [u8]> {
        let (header, mut bytes) = (&self.last, 0);
        let mut next = header.first_offset;
        for _ in 0..header.count {
            let length = self.lengths.var_u32()? as usize;
            if header.count < header.span {
                next += u64::from(self.lengths.var_u32()?);
            }
            bytes += length;
            if length == 0 || bytes > self.bodies.0.len() || next >= header.next_offset() {
                return None;
            }
            found(next, length);
            next += 1;
        }
        self.bodies.bytes(bytes)
    }

    /// Appends the next batch to `out`. `rows` is only for its memory.
    fn restore(
        &mut self,
        log: LogId,
        rows: &mut Vec<(Offset, usize)>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        self.next_header()?;
        if self.last.format() == 2 {
            let header = BatchHeader { table_digest: self.lengths.var_u32()?, ..self.last };
            let body = self.bodies.bytes(self.lengths.var_u32()? as usize)?;
            return put_body(header, log, body, out).is_consistent().then_some(());
        }
        rows.clear();
        let entries = self.entries(|offset, length| rows.push((offset, length)))?;
        put_plain(self.last, log, rows, entries, out).ok().map(drop)
    }

    fn end(&self) -> Option<Offset> {
        (self.lengths.0.is_empty() && self.bodies.0.is_empty()).then(|| self.last.next_offset())
    }
}

impl Block {
    /// Inflates what [`BlockBuilder::finish`] made of batches from `start` on, given what it
    /// returned.
    pub fn inflate(
        stored: Vec<u8>,
        (compression, inflated_bytes): (Compression, usize),
        start: Position,
    ) -> Result<Self, FormatError> {
        let bytes = match compression.inflate(&stored, inflated_bytes)? {
            Cow::Owned(bytes) => bytes,
            Cow::Borrowed(_) => stored,
        };
        Ok(Self { bytes, start })
    }

    fn columns(&self) -> Option<Columns<'_>> {
        let mut rest = Take(&self.bytes);
        let (headers, lengths) = (Take(rest.sized()?), Take(rest.sized()?));
        let last = BatchHeader::marker(self.start);
        Some(Columns { headers, lengths, bodies: rest, last, sequence: 0 })
    }

    /// The batches as they were given, and the offset after them. It fails unless they take exactly
    /// `bytes`, and stops at the first batch past that.
    pub fn batches(&self, log: LogId, bytes: usize) -> Result<(Vec<u8>, Offset), FormatError> {
        let mut columns = self.columns().ok_or(FormatError::Malformed)?;
        let (mut out, mut rows) = (Vec::with_capacity(bytes.min(2 * self.bytes.len())), Vec::new());
        while !columns.headers.0.is_empty() && out.len() < bytes {
            columns.restore(log, &mut rows, &mut out).ok_or(FormatError::Malformed)?;
        }
        let end = columns.end().filter(|_| columns.headers.0.is_empty() && out.len() == bytes);
        Ok((out, end.ok_or(FormatError::Malformed)?))
    }

    /// Tells `found` each entry's offset, its append time, and where it lies in
    /// [`Self::into_bytes`]. That is several times faster than [`Self::batches`]. It gives the
    /// offset after the block, or `None` if that is malformed or holds a batch of format 2.
    #[inline]
    pub fn entries(&self, mut found: impl FnMut(Offset, i64, Range<usize>)) -> Option<Offset> {
        let mut columns = self.columns()?;
        let mut end = self.bytes.len() - columns.bodies.0.len();
        while !columns.headers.0.is_empty() {
            columns.next_header().filter(|()| columns.last.format() == 1)?;
            let append_time = columns.last.append_time;
            columns.entries(|offset, length| {
                found(offset, append_time, end..end + length);
                end += length;
            })?;
        }
        columns.end()
    }

    /// Its bytes.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
