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
        }
    }

    /// An empty segment and its header, which holds the producers as they are at its start.
    pub fn with_header(
        id: LogId,
        generation: u64,
        first_offset: Offset,
        producers: &Producers,
    ) -> (Self, Vec<u8>) {
        let header = FileKind::Segment.encode(id, |out| {
            out.put(&[generation, first_offset.0]);
            producers.encode(out);
        });
        (Self::new(generation, first_offset, header.len() as u64), header)
    }

    pub fn decode_header(&self, file: &[u8], id: LogId, limit: usize) -> Result<Producers, Flaw> {
        FileKind::Segment.decode(file, id, |rest| {
            let is_this = (rest.u64()?, rest.u64()?) == (self.generation, self.first_offset.0);
            Producers::decode(rest, limit).filter(|_| is_this)
        })
    }

    pub fn name(&self, kind: Extension) -> String {
        kind.name(self.first_offset, self.generation)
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
        Self { bytes: end.position, next_offset: end.offset, ..*self }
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
    }

    pub fn encode(out: &mut Vec<u8>, it: &Self) {
        out.put(&[it.generation, it.first_offset.0, it.next_offset.0, it.header_bytes, it.bytes]);
        out.put(&[it.first_time, it.last_time, it.max_timestamp].map(i64::cast_unsigned));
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
        };
        let offsets = [it.first_offset, it.next_offset, Offset::MAX];
        (offsets.is_sorted() && [it.header_bytes, it.bytes, 1 << 48].is_sorted()).then_some(it)
    }
}
