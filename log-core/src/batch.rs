//! A batch under construction: entries that are encoded and checksummed, but have no offsets yet.

mod format2;

use alloc::vec::Vec;

use format2::Body;

use crate::entry::has_plain_flags;
use crate::{
    BatchHeader, EncodedBatch, FormatError, LogId, Offset, Position, Producer, Record, Take,
    TooLarge,
};

/// No limit can be raised past this, which keeps every length within 32 bits.
const CEILING: usize = 1 << 30;
/// Compaction may widen rows by half, so a stored batch can be larger than the ceiling.
pub(crate) const MAX_ENCODED_BYTES: usize = CEILING + CEILING / 2 + 4096;

/// Salts batches on their way to a leader, which belong to no log yet.
const IN_TRANSIT: LogId = LogId(0);
/// Stands for an option that is not set. No offset is this large.
const UNSET: u64 = u64::MAX;

/// The largest entry, key and batch that a log takes. None goes past 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Limits {
    /// An entry's key, headers and value together. Default 16 MiB.
    pub entry_bytes: usize,
    /// A batch of several entries, as [`Batch::bytes`] counts it. Default 64 MiB.
    pub batch_bytes: usize,
    /// A key. Default 64 KiB.
    pub key_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { entry_bytes: 16 << 20, batch_bytes: 64 << 20, key_bytes: 64 << 10 }
    }
}

impl Limits {
    /// Checks one entry, before anything is spent on copying it.
    #[inline]
    pub fn check(&self, record: &Record<'_>) -> Result<(), TooLarge> {
        within("key", record.key.map_or(0, <[u8]>::len), self.key_bytes)?;
        within("entry", record.bytes(), self.entry_bytes)
    }
}

#[inline]
fn within(what: &'static str, bytes: usize, limit: usize) -> Result<(), TooLarge> {
    let limit = limit.min(CEILING);
    if bytes <= limit { Ok(()) } else { Err(TooLarge { what, bytes, limit }) }
}

/// Entries that are stored together or not at all.
///
/// It can be cleared and filled again without allocating.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    table: Vec<[u8; 8]>,
    entries: Vec<u8>,
    /// `None` in format 1.
    body: Option<Body>,
    contents: Contents,
    producer: Option<Producer>,
    seen: Option<Offset>,
    if_next_offset: Option<Offset>,
}

/// What checking and encoding need to know of the entries, so that neither walks them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Contents {
    count: usize,
    largest_entry: usize,
    largest_key: usize,
    /// Bytes of entries that were past the ceiling and so were not copied.
    refused: usize,
    max_timestamp: Option<i64>,
    takes_append_time: bool,
}

impl Contents {
    #[inline]
    fn of(bytes: usize, key: Option<&[u8]>, timestamp: Option<i64>) -> Self {
        Self {
            count: 1,
            largest_entry: bytes,
            largest_key: key.map_or(0, <[u8]>::len),
            refused: 0,
            max_timestamp: timestamp,
            takes_append_time: timestamp.is_none(),
        }
    }

    #[inline]
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.largest_entry = self.largest_entry.max(other.largest_entry);
        self.largest_key = self.largest_key.max(other.largest_key);
        self.refused = self.refused.saturating_add(other.refused);
        self.max_timestamp = self.max_timestamp.max(other.max_timestamp);
        self.takes_append_time |= other.takes_append_time;
    }
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies an entry in. The checksum is taken from the copy, so it always matches.
    #[inline(always)]
    pub fn push<'a>(&mut self, record: impl Into<Record<'a>>) {
        let record = record.into();
        self.make_plain();
        let bytes = record.bytes();
        self.contents.add(Contents::of(bytes, record.key, record.timestamp));
        if self.has_room(bytes) {
            let start = self.entries.len();
            record.encode(&mut self.entries);
            self.push_row(crc32fast::hash(&self.entries[start..]), self.entries.len());
        }
    }

    /// Adds the entries of `other`, but not its producer or condition.
    #[inline]
    pub fn extend(&mut self, other: &Self) {
        if other.body.is_some() {
            return self.extend(&other.inflated(false));
        }
        self.make_plain();
        self.contents.add(other.contents);
        if self.has_room(other.bytes()) {
            let base = self.entries.len();
            self.entries.extend_from_slice(&other.entries);
            for row in &other.table {
                let row = u64::from_le_bytes(*row);
                self.push_row(row as u32, base + (row >> 32) as usize);
            }
        }
    }

    #[inline(always)]
    fn make_plain(&mut self) {
        if self.body.is_some() {
            *self = self.inflated(false);
        }
    }

    /// Past the ceiling nothing is copied, and [`Self::check`] fails.
    #[inline]
    fn has_room(&mut self, bytes: usize) -> bool {
        let fits = self.bytes().saturating_add(bytes) <= CEILING;
        if !fits {
            self.contents.refused = self.contents.refused.saturating_add(bytes.max(1));
        }
        fits
    }

    #[inline]
    fn push_row(&mut self, checksum: u32, end: usize) {
        self.table.push((u64::from(checksum) | (end as u64) << 32).to_le_bytes());
    }

    /// Removes the entries, the producer and the condition, and keeps the memory.
    #[inline]
    pub fn clear(&mut self) {
        self.table.clear();
        self.entries.clear();
        (self.contents, self.body) = (Contents::default(), None);
        (self.producer, self.seen, self.if_next_offset) = (None, None, None);
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.contents.count
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The encoded size, without the header. The batch limit counts it as it is before compression.
    #[inline]
    pub fn bytes(&self) -> usize {
        (self.table.len() * 8 + self.entries.len()).saturating_add(self.contents.refused)
    }

    /// Numbers the batch, so that a retry is stored once and returns the first offsets.
    pub fn set_producer(&mut self, producer: Producer) {
        self.producer = Some(producer);
        if let Some(body) = &mut self.body {
            body.encoding.counts_records = false;
        }
    }

    /// Gives the high-water mark seen before the first attempt. With it, a log that has forgotten
    /// the producer can still tell whether the batch is new.
    pub fn set_seen(&mut self, high_watermark: Offset) {
        self.seen = Some(high_watermark.min(Offset::MAX));
    }

    /// Stores the batch only if it would start at `offset`.
    pub fn set_if_next_offset(&mut self, offset: Offset) {
        self.if_next_offset = Some(offset.min(Offset::MAX));
    }

    /// See [`Self::set_producer`].
    pub fn producer(&self) -> Option<Producer> {
        self.producer
    }

    /// See [`Self::set_seen`].
    pub fn seen(&self) -> Option<Offset> {
        self.seen
    }

    /// See [`Self::set_if_next_offset`].
    pub fn if_next_offset(&self) -> Option<Offset> {
        self.if_next_offset
    }

    /// Checks the batch and every entry against the limits.
    #[inline]
    pub fn check(&self, limits: &Limits) -> Result<(), TooLarge> {
        within("key", self.contents.largest_key, limits.key_bytes)?;
        within("entry", self.contents.largest_entry, limits.entry_bytes)?;
        let bytes = self.body.map_or(self.bytes(), |body| body.plain_bytes);
        if self.len() > 1 { within("batch", bytes, limits.batch_bytes) } else { Ok(()) }
    }

    /// Takes the checksums that do not depend on offsets. Call [`Self::check`] first: a batch
    /// that fails it for passing 1 GiB has not kept all its entries.
    #[inline]
    pub fn prepare(&self) -> Prepared<'_> {
        let entries_checksum = match self.table[..] {
            [only] => u64::from_le_bytes(only) as u32,
            _ => crc32fast::hash(&self.entries),
        };
        let table_digest = match self.body {
            None => crc32fast::hash(self.table.as_flattened()),
            Some(body) => body.inflated_bytes,
        };
        Prepared { batch: self, table_digest, entries_checksum }
    }

    /// Appends the form in which a client sends the batch to a leader.
    #[doc(hidden)]
    pub fn to_wire(&self, out: &mut Vec<u8>) {
        for option in [self.seen, self.if_next_offset] {
            out.extend(option.map_or(UNSET, u64::from).to_le_bytes());
        }
        self.prepare().encode(IN_TRANSIT, Position::default(), 0, out);
    }

    /// How many bytes [`Self::from_wire`] will go through, once those of a compressed batch are
    /// inflated. It looks only at the header.
    #[doc(hidden)]
    pub fn wire_work(bytes: &[u8]) -> usize {
        let header = BatchHeader::decode(bytes.get(16..).unwrap_or_default(), IN_TRANSIT);
        bytes.len().max(header.map_or(0, |header| header.inflated_bytes()))
    }

    /// Checks and decodes what [`Self::to_wire`] wrote. A compressed batch may inflate as far as the
    /// default limits allow.
    #[doc(hidden)]
    pub fn from_wire(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::from_wire_within(bytes, &Limits::default())
    }

    /// As [`Self::from_wire`]. A compressed batch that states a size past `limits` is refused
    /// before it is inflated.
    #[doc(hidden)]
    pub fn from_wire_within(bytes: &[u8], limits: &Limits) -> Result<Self, FormatError> {
        let mut rest = Take(bytes);
        let mut option = || {
            let number = rest.u64().ok_or(FormatError::Incomplete)?;
            Ok((number != UNSET).then_some(Offset(number).min(Offset::MAX)))
        };
        let (seen, if_next_offset) = (option()?, option()?);
        let encoded = EncodedBatch::decode(rest.0, IN_TRANSIT)?;
        let header = encoded.header();
        if header.count != header.span || header.length as usize != rest.0.len() {
            return Err(FormatError::Malformed);
        }
        let producer = header.producer;
        if header.format() == 2 {
            return Ok(Self {
                producer,
                seen,
                if_next_offset,
                ..Self::from_body(&encoded, limits)?
            });
        }
        encoded.verify()?;
        let mut contents = Contents::default();
        for (index, entry) in (0..).zip(encoded.entries()) {
            let (_, entry) = entry?;
            if !has_plain_flags(&encoded.as_bytes()[encoded.slot(index)?.bytes]) {
                return Err(FormatError::Unsupported);
            }
            contents.add(Contents::of(entry.bytes(), entry.key(), entry.timestamp()));
        }
        let (table, entries) = encoded.parts();
        let (table, entries) = (table.as_chunks().0.to_vec(), entries.to_vec());
        Ok(Self { table, entries, body: None, contents, producer, seen, if_next_offset })
    }
}

/// A batch that lacks only its place in a log. Encoding it is a copy and one short checksum.
#[derive(Clone, Copy, Debug)]
pub struct Prepared<'a> {
    batch: &'a Batch,
    table_digest: u32,
    entries_checksum: u32,
}

impl Prepared<'_> {
    /// The most that [`Self::encode`] adds.
    #[inline]
    pub fn bytes(&self) -> usize {
        let Batch { producer, contents, .. } = self.batch;
        let max_timestamp = contents.max_timestamp.map_or(0, |_| 1);
        let header = BatchHeader { producer: *producer, max_timestamp, ..BatchHeader::default() };
        header.bytes() + self.batch.bytes()
    }

    /// Appends the batch to `out`, as it is stored at `start`, and returns its header.
    #[inline]
    pub fn encode(
        &self,
        log: LogId,
        start: Position,
        append_time: i64,
        out: &mut Vec<u8>,
    ) -> BatchHeader {
        let Batch { table, entries, body, contents, producer, .. } = self.batch;
        let count = if body.is_some() { contents.count } else { table.len() } as u32;
        let implied = contents.takes_append_time.then_some(append_time);
        let mut header = BatchHeader {
            count,
            encoding: body.map(|body| body.encoding),
            max_timestamp: contents.max_timestamp.max(implied).unwrap_or(append_time),
            producer: *producer,
            table_digest: self.table_digest,
            entries_checksum: self.entries_checksum,
            ..BatchHeader::gap(start, count, append_time)
        };
        header.length = (header.bytes() + table.len() * 8 + entries.len()) as u32;
        out.reserve(header.length as usize);
        header.encode(log, out);
        out.extend_from_slice(table.as_flattened());
        out.extend_from_slice(entries);
        header
    }
}
