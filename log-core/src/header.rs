//! The header that opens every batch.
//!
//! Its checksum is salted with the log's id, so zeros and another log's bytes never pass, and no
//! field is believed before that checksum holds. Both formats have headers of the same size, so a
//! release that knows only the first takes the second for newer, and not for damaged.

use alloc::vec::Vec;

use crate::batch::MAX_ENCODED_BYTES;
use crate::records::{Encoding, PREFIX_BYTES};
use crate::{
    Compression, Epoch, FormatError, KafkaProducer, LogId, Offset, Position, Producer, Take,
};

pub(crate) const PRODUCER: u16 = 1;
pub(crate) const TIMESTAMP: u16 = 2;
const FORGETS_PRODUCERS: u16 = 4;
// Only format 2 has these. It reserves 32 for a transaction's batch, and 64 for a control batch.
const COUNTS_RECORDS: u16 = 8;
const LOG_APPEND_TIME: u16 = 16;

/// What a batch says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchHeader {
    /// The first offset that the batch covers.
    pub first_offset: Offset,
    /// How many offsets it covers. Zero makes it an epoch marker.
    pub span: u32,
    /// How many entries it holds: fewer than `span` after compaction.
    pub count: u32,
    /// Its size in bytes, this header included.
    pub length: u32,
    /// The epoch in which it was appended.
    pub epoch: Epoch,
    /// When it was appended, in Unix milliseconds.
    pub append_time: i64,
    /// No entry in it has a later timestamp.
    pub max_timestamp: i64,
    /// Who appended it, if they numbered it.
    pub producer: Option<Producer>,
    /// It stands where numbered batches once stood, whose producers are no longer on record.
    pub forgets_producers: bool,
    /// `None` in format 1.
    pub(crate) encoding: Option<Encoding>,
    /// Format 2 has no table, and keeps the size of its inflated records here.
    pub(crate) table_digest: u32,
    pub(crate) entries_checksum: u32,
}

impl BatchHeader {
    /// The size of the shortest header.
    pub const MIN_BYTES: usize = 52;
    /// The size of the longest header.
    pub const MAX_BYTES: usize = Self::MIN_BYTES + 24;

    /// The marker that begins the epoch of `start` at its offset.
    pub fn marker(start: Position) -> Self {
        Self::gap(start, 0, 0)
    }

    /// A batch without entries that covers `span` offsets from `start`.
    #[inline]
    pub fn gap(start: Position, span: u32, append_time: i64) -> Self {
        Self {
            first_offset: start.offset,
            span,
            length: Self::MIN_BYTES as u32,
            epoch: start.epoch,
            append_time,
            max_timestamp: append_time,
            ..Self::default()
        }
    }

    /// Checks and decodes the header at the front of `bytes`.
    pub fn decode(bytes: &[u8], log: LogId) -> Result<Self, FormatError> {
        let mut front = Take(bytes);
        let (Some(checksum), Some(version), Some(codec), Some(flags)) =
            (front.u32(), front.u8(), front.u8(), front.u16())
        else {
            return Err(FormatError::Incomplete);
        };
        let covered = bytes.get(4..size(flags)).ok_or(FormatError::Incomplete)?;
        if version == 0 || checksum != salted_checksum(covered, log) {
            return Err(FormatError::HeaderChecksum);
        }
        let mut header = Self::fields(front, flags).ok_or(FormatError::Malformed)?;
        header.set_kind(version, codec, flags).ok_or(FormatError::Unsupported)?;
        let is_whole = header.bytes() == size(flags) && header.is_consistent();
        if is_whole { Ok(header) } else { Err(FormatError::Malformed) }
    }

    /// Sets what the version, the codec and the flags say. `None` if any of them is unknown.
    #[inline(always)]
    pub(crate) fn set_kind(&mut self, version: u8, codec: u8, flags: u16) -> Option<()> {
        self.forgets_producers = flags & FORGETS_PRODUCERS != 0;
        self.encoding = match (version, codec) {
            (1, 0) if flags < 2 * FORGETS_PRODUCERS => None,
            (2, _) if flags < 2 * LOG_APPEND_TIME => Some(Encoding {
                compression: Compression::from_code(codec)?,
                log_append_time: flags & LOG_APPEND_TIME != 0,
                counts_records: flags & COUNTS_RECORDS != 0,
            }),
            _ => return None,
        };
        Some(())
    }

    /// Whether a header could start here: a test of two bytes, for searching past damage.
    pub fn may_start(bytes: &[u8]) -> bool {
        matches!(bytes.get(4..6), Some([1, 0] | [2, 0..=4]))
    }

    fn fields(mut rest: Take<'_>, flags: u16) -> Option<Self> {
        let mut header = Self {
            length: rest.u32()?,
            count: rest.u32()?,
            first_offset: Offset(rest.u64()?),
            epoch: Epoch(rest.u64()?),
            append_time: rest.i64()?,
            span: rest.u32()?,
            table_digest: rest.u32()?,
            entries_checksum: rest.u32()?,
            ..Self::default()
        };
        if flags & PRODUCER != 0 {
            header.producer = Some(Producer { id: rest.u64()?, sequence: rest.u64()? });
        }
        header.max_timestamp =
            if flags & TIMESTAMP == 0 { header.append_time } else { rest.i64()? };
        Some(header)
    }

    #[inline]
    pub(crate) fn is_consistent(&self) -> bool {
        let (count, length) = (u64::from(self.count), u64::from(self.length));
        let has_room = if self.encoding.is_none() {
            // Each entry has a row and at least its byte of flags.
            let least = self.bytes() as u64 + count * (self.row_bytes() as u64 + 1);
            length >= least && (count > 0 || length == least)
        } else {
            // No record is shorter than seven bytes.
            let inflated = 7 * count..=MAX_ENCODED_BYTES as u64;
            length >= (self.bytes() + PREFIX_BYTES) as u64
                && inflated.contains(&self.table_digest.into())
                && !self.is_marker()
        };
        has_room
            && self.count <= self.span
            && self.next_offset() <= Offset::MAX
            && self.length as usize <= MAX_ENCODED_BYTES
    }

    /// Appends the header to `out`. For a marker or a gap, that is the whole batch.
    pub fn encode(&self, log: LogId, out: &mut Vec<u8>) {
        let mut bytes = [0; Self::MAX_BYTES];
        let mut end = 4;
        let mut put = |field: &[u8]| {
            bytes[end..end + field.len()].copy_from_slice(field);
            end += field.len();
        };
        put(&[self.format(), self.compression().code()]);
        put(&self.flags().to_le_bytes());
        put(&self.length.to_le_bytes());
        put(&self.count.to_le_bytes());
        put(&self.first_offset.0.to_le_bytes());
        put(&self.epoch.0.to_le_bytes());
        put(&self.append_time.to_le_bytes());
        put(&self.span.to_le_bytes());
        put(&self.table_digest.to_le_bytes());
        put(&self.entries_checksum.to_le_bytes());
        if let Some(producer) = self.producer {
            put(&producer.id.to_le_bytes());
            put(&producer.sequence.to_le_bytes());
        }
        if self.flags() & TIMESTAMP != 0 {
            put(&self.max_timestamp.to_le_bytes());
        }
        let checksum = salted_checksum(&bytes[4..end], log);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        out.extend_from_slice(&bytes[..end]);
    }

    /// The flags that decide its size.
    #[inline]
    fn optional_fields(&self) -> u16 {
        flag(PRODUCER, self.producer.is_some())
            | flag(TIMESTAMP, self.max_timestamp != self.append_time)
    }

    #[inline]
    pub(crate) fn flags(&self) -> u16 {
        let of_format_2 = |it: Encoding| {
            flag(COUNTS_RECORDS, it.counts_records) | flag(LOG_APPEND_TIME, it.log_append_time)
        };
        self.optional_fields()
            | flag(FORGETS_PRODUCERS, self.forgets_producers)
            | self.encoding.map_or(0, of_format_2)
    }

    /// 1 for a batch with a table of entries, and 2 for one with Kafka's records.
    #[inline]
    pub fn format(&self) -> u8 {
        if self.encoding.is_some() { 2 } else { 1 }
    }

    /// How its entries are compressed.
    #[inline]
    pub fn compression(&self) -> Compression {
        self.encoding.map_or(Compression::None, |it| it.compression)
    }

    /// The size of its entries once they are inflated, as it states it.
    #[inline]
    pub fn inflated_bytes(&self) -> usize {
        match self.encoding {
            Some(_) => self.table_digest as usize,
            None => (self.length as usize).saturating_sub(self.bytes()),
        }
    }

    /// Its producer, if that is Kafka's.
    #[inline]
    #[doc(hidden)]
    pub fn kafka_producer(&self) -> Option<KafkaProducer> {
        self.producer.filter(|_| self.encoding.is_some_and(|it| it.counts_records)).map(Into::into)
    }

    /// The size of this header.
    #[inline]
    pub fn bytes(&self) -> usize {
        size(self.optional_fields())
    }

    /// A row is a checksum and an end, and also an offset once the batch has gaps.
    #[inline]
    #[doc(hidden)]
    pub fn row_bytes(&self) -> usize {
        if self.count == self.span { 8 } else { 12 }
    }

    /// The first offset after the batch.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.first_offset + u64::from(self.span)
    }

    /// The position of a log that ends with this batch.
    pub fn end(&self) -> Position {
        Position::new(self.epoch, self.next_offset())
    }

    /// Whether this is an epoch marker.
    pub fn is_marker(&self) -> bool {
        self.span == 0
    }
}

#[inline]
fn flag(flag: u16, is_set: bool) -> u16 {
    if is_set { flag } else { 0 }
}

#[inline]
fn size(flags: u16) -> usize {
    let field = |flag, bytes| if flags & flag != 0 { bytes } else { 0 };
    BatchHeader::MIN_BYTES + field(PRODUCER, 16) + field(TIMESTAMP, 8)
}

/// The id is folded into the checksum's starting value, so salting costs nothing.
fn salted_checksum(bytes: &[u8], LogId(id): LogId) -> u32 {
    let salt = (id ^ (id >> 32) ^ (id >> 64) ^ (id >> 96)) as u32;
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize()
}
