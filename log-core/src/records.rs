//! The body of a batch of format 2: a base timestamp, then the records section of a Kafka batch of
//! magic 2, compressed as a whole.
//!
//! Counts and lengths in it are only ever compared with the bytes that are there, so none of them
//! allocates.

use alloc::borrow::Cow;
use alloc::vec::Vec;

use crate::entry::put_entry;
use crate::varint::{put_signed, signed_bytes};
use crate::{BatchHeader, Compression, EntryRef, FormatError, Take};

/// The base timestamp's.
pub(crate) const PREFIX_BYTES: usize = 8;

/// What a header of format 2 says beyond one of format 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Encoding {
    pub compression: Compression,
    /// Every entry has the batch's append time, whatever its record says.
    pub log_append_time: bool,
    /// The producer, if there is one, is Kafka's.
    pub counts_records: bool,
}

/// One record, whose every length has been checked.
#[derive(Clone, Copy)]
pub(crate) struct KafkaRecord<'a> {
    attributes: u8,
    timestamp_delta: i64,
    pub offset_delta: u32,
    /// The key, the value and the headers, as they are encoded.
    encoded: &'a [u8],
    pub key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: Take<'a>,
    /// What the headers take in an entry.
    header_bytes: usize,
}

#[inline(always)]
fn take_nullable<'a>(rest: &mut Take<'a>) -> Option<Option<&'a [u8]>> {
    match rest.var_i32()? {
        -1 => Some(None),
        length => rest.bytes(length.try_into().ok()?).map(Some),
    }
}

#[inline(always)]
fn take_header<'a>(rest: &mut Take<'a>) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((take_nullable(rest)??, take_nullable(rest)?))
}

impl<'a> KafkaRecord<'a> {
    #[inline(always)]
    fn take(section: &mut Take<'a>) -> Option<Self> {
        let mut rest = Take(take_nullable(section)??);
        let (attributes, timestamp_delta) = (rest.u8()?, rest.var_i64()?);
        let (offset_delta, encoded) = (rest.var_i32()?.try_into().ok()?, rest.0);
        let (key, value) = (take_nullable(&mut rest)?, take_nullable(&mut rest)?);
        let (count, headers) = (u32::try_from(rest.var_i32()?).ok()?, rest);
        let mut header_bytes = 0;
        for _ in 0..count {
            let (name, value) = take_header(&mut rest)?;
            header_bytes += 8 + name.len() + value.map_or(0, <[u8]>::len);
        }
        rest.0.is_empty().then_some(Self {
            attributes,
            timestamp_delta,
            offset_delta,
            encoded,
            key,
            value,
            headers,
            header_bytes,
        })
    }

    /// The size that counts against the entry limit.
    pub fn bytes(&self) -> usize {
        self.key.map_or(0, <[u8]>::len) + self.header_bytes + self.value.map_or(0, <[u8]>::len)
    }

    /// The size of its row and its entry in a batch of format 1.
    pub fn plain_bytes(&self, has_timestamp: bool) -> usize {
        let part = |is_there, bytes| if is_there { bytes } else { 0 };
        9 + part(has_timestamp, 8)
            + part(self.key.is_some(), 4)
            + part(self.header_bytes > 0, 4)
            + self.bytes()
    }

    /// Appends it in the layout of an entry. Unless it `keeps_nulls`, those that format 1 cannot
    /// hold become empty.
    #[inline(always)]
    pub fn put_entry(&self, timestamp: Option<i64>, keeps_nulls: bool, out: &mut Vec<u8>) {
        let (mut rest, empty) = (self.headers, (!keeps_nulls).then_some(&[][..]));
        let headers = core::iter::from_fn(move || take_header(&mut rest));
        let headers = headers.map(|(name, value)| (name, value.or(empty)));
        let value = self.value.or(empty.filter(|_| self.key.is_none()));
        put_entry(out, timestamp, self.key, (headers, self.header_bytes), value);
    }

    /// Appends it as it is, but for its offset.
    pub fn put_at(&self, offset_delta: u32, out: &mut Vec<u8>) {
        put_front(out, self.attributes, self.timestamp_delta, offset_delta, self.encoded.len());
        out.extend_from_slice(self.encoded);
    }
}

#[inline]
fn put_front(out: &mut Vec<u8>, attributes: u8, time_delta: i64, offset_delta: u32, rest: usize) {
    let length = 1 + signed_bytes(time_delta) + signed_bytes(offset_delta.into()) + rest;
    put_signed(out, length as i64);
    out.push(attributes);
    put_signed(out, time_delta);
    put_signed(out, offset_delta.into());
}

/// Appends `entry` as a record.
#[inline]
pub(crate) fn put_record(out: &mut Vec<u8>, entry: &EntryRef<'_>, time_delta: i64, offset: u32) {
    let length = |part: Option<&[u8]>| part.map_or(-1, |bytes| bytes.len() as i64);
    let size = |part: Option<&[u8]>| signed_bytes(length(part)) + part.map_or(0, <[u8]>::len);
    let put = |out: &mut Vec<u8>, part: Option<&[u8]>| {
        put_signed(out, length(part));
        out.extend_from_slice(part.unwrap_or_default());
    };
    let (count, header_bytes) =
        entry.headers().nullable().fold((0, 0), |(count, bytes), (name, value)| {
            (count + 1, bytes + size(Some(name)) + size(value))
        });
    let rest = size(entry.key()) + size(entry.value()) + signed_bytes(count) + header_bytes;
    put_front(out, 0, time_delta, offset, rest);
    put(out, entry.key());
    put(out, entry.value());
    put_signed(out, count);
    for (name, value) in entry.headers().nullable() {
        put(out, Some(name));
        put(out, value);
    }
}

/// A records section that is not compressed, with what it takes to read it.
pub(crate) struct Records<'a> {
    pub section: Cow<'a, [u8]>,
    pub base_timestamp: i64,
    pub log_append_time: bool,
    pub count: u32,
    pub span: u32,
}

/// The base timestamp of a body, and its records as they are stored.
pub(crate) fn split_body(body: &[u8]) -> Result<(i64, &[u8]), FormatError> {
    let mut rest = Take(body);
    Ok((rest.i64().ok_or(FormatError::Malformed)?, rest.0))
}

/// A body with these records.
pub(crate) fn body_of(
    base_timestamp: i64,
    section: &[u8],
    compression: Compression,
) -> Result<Vec<u8>, FormatError> {
    let mut body = base_timestamp.to_le_bytes().to_vec();
    compression.compress(section, &mut body).map(|()| body)
}

impl<'a> Records<'a> {
    /// Inflates the body of a batch of format 2.
    pub fn of(header: &BatchHeader, body: &'a [u8]) -> Result<Self, FormatError> {
        let Encoding { compression, log_append_time, .. } = header.encoding.unwrap_or_default();
        let (base_timestamp, stored) = split_body(body)?;
        let section = compression.inflate(stored, header.inflated_bytes())?;
        Ok(Self {
            section,
            base_timestamp,
            log_append_time,
            count: header.count,
            span: header.span,
        })
    }

    /// Gives each record to `visit`, with its timestamp. It fails unless there are exactly as many
    /// as stated, with offsets that rise within the span.
    #[inline(always)]
    pub fn for_each(
        &self,
        mut visit: impl FnMut(&KafkaRecord<'_>, Option<i64>),
    ) -> Result<(), FormatError> {
        let (mut rest, mut least) = (Take(&self.section), 0);
        for _ in 0..self.count {
            let record = KafkaRecord::take(&mut rest)
                .filter(|record| (least..self.span).contains(&record.offset_delta))
                .ok_or(FormatError::Malformed)?;
            least = record.offset_delta + 1;
            let timestamp = self.base_timestamp.wrapping_add(record.timestamp_delta);
            visit(&record, (!self.log_append_time).then_some(timestamp));
        }
        if rest.0.is_empty() { Ok(()) } else { Err(FormatError::Malformed) }
    }
}
