//! What is known of one segment, and the header that opens its file.

use log_core::{BatchHeader, LogId, Offset, Take};

use super::{Extension, FileKind, Flaw, Producers, Put};

/// A boundary between batches: a byte position in a segment, and the offset that starts there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub position: u64,
    pub offset: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub generation: u64,
    pub first_offset: Offset,
    pub next_offset: Offset,
    /// The size of the file's header, after which the batches start.
    pub header_bytes: u64,
    /// Where the batches end. Whatever the file holds past this is not part of the log.
    pub bytes: u64,
    /// The append time of the first batch.
    pub first_time: i64,
    /// No batch has a later append time.
    pub last_time: i64,
    /// No entry has a later timestamp.
    pub max_timestamp: i64,
    /// The size of its file if that is a pack, and otherwise 0. Positions in a pack, and `bytes`,
    /// are those that its batches would have in a plain segment.
    pub packed_bytes: u64,
    /// How much larger its compressed batches would be if they were not. After a cut it is a guess.
    pub saved_bytes: u64,
}

impl Segment {
    pub fn new(generation: u64, first_offset: Offset, header_bytes: u64) -> Self {
        Self {
            generation,
            first_offset,
            next_offset: first_offset,
            header_bytes,
            bytes: header_bytes,
            first_time: i64::MIN,
            last_time: i64::MIN,
            max_timestamp: i64::MIN,
            packed_bytes: 0,
            saved_bytes: 0,
        }
    }

    /// An empty segment and its header, which holds the producers as they are at its start.
    pub fn with_header(
        kind: FileKind,
        id: LogId,
        generation: u64,
        first_offset: Offset,
        producers: &Producers,
    ) -> (Self, Vec<u8>) {
        let header = kind.encode(id, |out| {
            out.put(&[generation, first_offset.0]);
            producers.encode(out);
        });
        (Self::new(generation, first_offset, header.len() as u64), header)
    }

    pub fn decode_header(&self, file: &[u8], id: LogId, limit: usize) -> Result<Producers, Flaw> {
        let kind = if self.is_packed() { FileKind::Pack } else { FileKind::Segment };
        kind.decode(file, id, |rest| {
            let is_this = (rest.u64()?, rest.u64()?) == (self.generation, self.first_offset.0);
            Producers::decode(rest, limit).filter(|_| is_this)
        })
    }

    pub fn name(&self, kind: Extension) -> String {
        kind.name(self.first_offset, self.generation)
    }

    /// That of the file that holds its batches.
    pub fn extension(&self) -> Extension {
        if self.is_packed() { Extension::Pack } else { Extension::Segment }
    }

    /// The name of the file that holds its batches.
    pub fn file_name(&self) -> String {
        self.name(self.extension())
    }

    #[inline]
    pub fn is_packed(&self) -> bool {
        self.packed_bytes > 0
    }

    /// The part of its file that is in use.
    pub fn disk_bytes(&self) -> u64 {
        if self.is_packed() { self.packed_bytes } else { self.bytes }
    }

    /// About how much of the disk its entries from `offset` on take.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        let wanted = self.next_offset.0.saturating_sub(self.first_offset.max(offset).0);
        let all = (self.next_offset - self.first_offset).max(1);
        (u128::from(self.disk_bytes()) * u128::from(wanted) / u128::from(all)) as u64
    }

    /// The share of `total` that falls to what lies before `position`.
    pub fn share_before(&self, position: u64, total: u64) -> u64 {
        let share = u128::from(total) * u128::from(position.min(self.bytes));
        (share / u128::from(self.bytes.max(1))) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.first_offset == self.next_offset
    }

    pub fn start(&self) -> Place {
        Place { position: self.header_bytes, offset: self.first_offset }
    }

    pub fn end(&self) -> Place {
        Place { position: self.bytes, offset: self.next_offset }
    }

    /// The same segment with another end.
    pub fn ending_at(&self, end: Place) -> Self {
        let saved_bytes = self.share_before(end.position, self.saved_bytes);
        Self { bytes: end.position, next_offset: end.offset, saved_bytes, ..*self }
    }

    #[inline]
    pub fn add(&mut self, batch: &BatchHeader) {
        if self.is_empty() {
            self.first_time = batch.append_time;
        }
        self.next_offset = batch.next_offset();
        self.bytes += u64::from(batch.length);
        self.last_time = self.last_time.max(batch.append_time);
        self.max_timestamp = self.max_timestamp.max(batch.max_timestamp);
        if batch.format() == 2 {
            let inflated = (batch.bytes() + batch.inflated_bytes()) as u64;
            let saved = inflated.saturating_sub(batch.length.into());
            self.saved_bytes = self.saved_bytes.saturating_add(saved);
        }
    }

    pub fn encode(out: &mut Vec<u8>, it: &Self) {
        out.put(&[it.generation, it.first_offset.0, it.next_offset.0, it.header_bytes, it.bytes]);
        out.put(&[it.first_time, it.last_time, it.max_timestamp].map(i64::cast_unsigned));
    }

    /// As [`Self::encode`], with the sizes that a manifest of format 2 adds.
    pub fn encode_2(out: &mut Vec<u8>, it: &Self) {
        Self::encode(out, it);
        out.put(&[it.packed_bytes, it.saved_bytes]);
    }

    pub fn decode_2(rest: &mut Take<'_>) -> Option<Self> {
        let it = Self::decode(rest)?;
        let packed_bytes = rest.u64().filter(|&bytes| bytes <= 1 << 48)?;
        Some(Self { packed_bytes, saved_bytes: rest.u64()?, ..it })
    }

    pub fn decode(rest: &mut Take<'_>) -> Option<Self> {
        let it = Self {
            generation: rest.u64()?,
            first_offset: Offset(rest.u64()?),
            next_offset: Offset(rest.u64()?),
            header_bytes: rest.u64()?,
            bytes: rest.u64()?,
            first_time: rest.i64()?,
            last_time: rest.i64()?,
            max_timestamp: rest.i64()?,
            packed_bytes: 0,
            saved_bytes: 0,
        };
        let offsets = [it.first_offset, it.next_offset, Offset::MAX];
        (offsets.is_sorted() && [it.header_bytes, it.bytes, 1 << 48].is_sorted()).then_some(it)
    }
}
