//! Turns a batch into format 2 and back. In format 2 it has no table, and its body takes the place
//! of the entries.

use alloc::borrow::Cow;
use alloc::vec::Vec;

use super::{Batch, Contents, Limits};
use crate::entry::put_entry;
use crate::records::{Encoding, Records, body_of, put_record};
use crate::{
    BatchHeader, Compression, EncodedBatch, EntryRef, FormatError, KafkaBatch, KafkaProducer,
    TooLarge,
};

/// A smaller batch hardly ever shrinks, and trying would cost more than appending it.
const MIN_BYTES: usize = 1 << 10;
/// A smaller batch stays plain unless it shrinks to a quarter. A pack compresses plain batches
/// together, which gains far more, and it can gain little on one that is compressed already.
const SMALL_BYTES: usize = 8 << 10;
/// The most that a record takes beside its key, headers and value.
const RECORD_OVERHEAD: usize = 36;

/// What a batch knows of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Body {
    pub encoding: Encoding,
    pub inflated_bytes: u32,
    /// What the entries would take in format 1, which is what counts against the batch limit.
    pub plain_bytes: usize,
    pub lacks_a_key: bool,
}

impl Limits {
    fn inflated_bytes(&self) -> usize {
        let alone = self.entry_bytes.saturating_add(RECORD_OVERHEAD);
        self.batch_bytes.max(alone).min(super::CEILING)
    }

    fn past_inflated(&self, bytes: usize) -> FormatError {
        let limit = self.inflated_bytes();
        FormatError::TooLarge(TooLarge { what: "inflated batch", bytes, limit })
    }
}

impl KafkaBatch<'_> {
    /// The same records in another codec. They are inflated no further than `limits` allow.
    pub fn recompressed(&self, to: Compression, limits: &Limits) -> Result<Self, FormatError> {
        let mut records = Vec::new();
        to.compress(&self.inflated(limits)?, &mut records)?;
        Ok(Self { records: records.into(), compression: to, ..*self })
    }

    fn inflated(&self, limits: &Limits) -> Result<Cow<'_, [u8]>, FormatError> {
        let limit = limits.inflated_bytes();
        let section = self.compression.inflate_within(&self.records, limit)?;
        section.ok_or_else(|| limits.past_inflated(limit + 1))
    }
}

impl Batch {
    /// The batch that a Kafka producer sent, which keeps its records as they are. They are inflated
    /// once, no further than `limits` allow, and checked.
    ///
    /// Adding entries to the result makes it a plain batch, in which a null header value, or a null
    /// value without a key, is empty.
    #[doc(hidden)]
    pub fn from_kafka(sent: &KafkaBatch<'_>, limits: &Limits) -> Result<Self, FormatError> {
        let KafkaBatch { count, compression, base_timestamp, log_append_time, .. } = *sent;
        let section = sent.inflated(limits)?;
        let records = Records { section, base_timestamp, log_append_time, count, span: count };
        let counts_records = sent.producer.is_some();
        let encoding = Encoding { compression, log_append_time, counts_records };
        let body = body_of(base_timestamp, &sent.records, Compression::None)?;
        let batch = Self::with_body(body, encoding, &records, limits)?;
        Ok(Self { producer: sent.producer.map(Into::into), ..batch })
    }

    /// A batch of one entry that may have the nulls which Kafka allows. Unstable: for bindings.
    #[doc(hidden)]
    pub fn of_nullable(
        timestamp: i64,
        (key, value): (Option<&[u8]>, Option<&[u8]>),
        headers: &[(&[u8], Option<&[u8]>)],
        limits: &Limits,
    ) -> Result<Self, FormatError> {
        let size =
            |(name, value): &(&[u8], Option<&[u8]>)| 8 + name.len() + value.map_or(0, <[u8]>::len);
        let (mut entry, mut record) = (Vec::new(), Vec::new());
        put_entry(
            &mut entry,
            None,
            key,
            (headers.iter().copied(), headers.iter().map(size).sum()),
            value,
        );
        put_record(&mut record, &EntryRef::parse(&entry)?, 0, 0);
        Self::from_kafka(&KafkaBatch::new(&record, 1, Compression::None, timestamp), limits)
    }

    /// The entries of a batch of format 2 that a client has sent.
    pub(super) fn from_body(sent: &EncodedBatch<'_>, limits: &Limits) -> Result<Self, FormatError> {
        let (header, body) = (sent.header(), sent.checked_body()?);
        if header.inflated_bytes() > limits.inflated_bytes() {
            return Err(limits.past_inflated(header.inflated_bytes()));
        }
        let encoding = header.encoding.unwrap_or_default();
        Self::with_body(body.to_vec(), encoding, &Records::of(header, body)?, limits)
    }

    fn with_body(
        entries: Vec<u8>,
        encoding: Encoding,
        records: &Records<'_>,
        limits: &Limits,
    ) -> Result<Self, FormatError> {
        let (mut contents, mut plain_bytes, mut lacks_a_key) = (Contents::default(), 0, false);
        records.for_each(|record, timestamp| {
            contents.add(Contents::of(record.bytes(), record.key, timestamp));
            plain_bytes += record.plain_bytes(timestamp.is_some());
            lacks_a_key |= record.key.is_none();
        })?;
        let inflated_bytes = records.section.len() as u32;
        let body = Body { encoding, inflated_bytes, plain_bytes, lacks_a_key };
        let batch = Self { entries, contents, body: Some(body), ..Self::default() };
        // Padding can make compressed records larger than they are when inflated.
        if batch.bytes() > limits.inflated_bytes().saturating_add(limits.inflated_bytes() / 4) {
            return Err(limits.past_inflated(batch.bytes()));
        }
        batch.check(limits).map_err(FormatError::TooLarge)?;
        if batch.is_empty() { Err(FormatError::Malformed) } else { Ok(batch) }
    }

    /// The same batch, compressed, for a log with these limits. `None` if it is to be stored as it
    /// is: it does not shrink, is small and shrinks little, is in format 2 already, or only some of
    /// its entries have a timestamp. It fails if this build lacks the codec.
    pub fn compressed(
        &self,
        compression: Compression,
        limits: &Limits,
    ) -> Result<Option<Self>, FormatError> {
        compression.check()?;
        let Contents { max_timestamp, takes_append_time, refused, .. } = self.contents;
        let is_mixed = max_timestamp.is_some() && takes_append_time;
        let is_worth_trying = compression != Compression::None && self.bytes() >= MIN_BYTES;
        if !is_worth_trying || self.body.is_some() || is_mixed || refused > 0 {
            return Ok(None);
        }
        let mut section = Vec::with_capacity(self.bytes() + 4 * self.len());
        let (mut base, mut lacks_a_key) = (None, false);
        for (index, entry) in (0..).zip(self.plain_entries()) {
            let entry = entry?;
            let timestamp = entry.timestamp().unwrap_or(0);
            let delta = timestamp.wrapping_sub(*base.get_or_insert(timestamp));
            put_record(&mut section, &entry, delta, index);
            lacks_a_key |= entry.key().is_none();
        }
        if section.len() > limits.inflated_bytes() {
            return Ok(None);
        }
        let entries = body_of(base.unwrap_or(0), &section, compression)?;
        let encoding =
            Encoding { compression, log_append_time: takes_append_time, counts_records: false };
        let (inflated_bytes, plain_bytes) = (section.len() as u32, self.bytes());
        let body = Body { encoding, inflated_bytes, plain_bytes, lacks_a_key };
        let shrinks = entries.len() * if self.bytes() < SMALL_BYTES { 4 } else { 1 } < self.bytes();
        Ok(shrinks.then(|| Self { table: Vec::new(), entries, body: Some(body), ..*self }))
    }

    /// The same batch in format 1, or `None` if that cannot hold its nulls or its producer.
    pub fn to_plain(&self) -> Option<Self> {
        let plain = self.inflated(true);
        let fits =
            plain.plain_entries().all(|entry| entry.is_ok_and(|entry| entry.fits_format_1()));
        (fits && self.kafka_producer().is_none()).then_some(plain)
    }

    /// The entries that its table lists.
    fn plain_entries(&self) -> impl Iterator<Item = Result<EntryRef<'_>, FormatError>> {
        self.table.iter().scan(0, |start, row| {
            let end = (u64::from_le_bytes(*row) >> 32) as usize;
            Some(EntryRef::parse(&self.entries[core::mem::replace(start, end)..end]))
        })
    }

    /// The same entries with a table.
    #[cold]
    pub(super) fn inflated(&self, keeps_nulls: bool) -> Self {
        let Some(body) = self.body else { return self.clone() };
        let producer = self.producer.filter(|_| !body.encoding.counts_records);
        let mut plain =
            Self { table: Vec::new(), entries: Vec::new(), body: None, producer, ..*self };
        let (count, encoding) = (self.len() as u32, Some(body.encoding));
        let table_digest = body.inflated_bytes;
        let header =
            BatchHeader { count, span: count, encoding, table_digest, ..BatchHeader::default() };
        let inflated = Records::of(&header, &self.entries).and_then(|records| {
            records.for_each(|record, timestamp| {
                let start = plain.entries.len();
                record.put_entry(timestamp, keeps_nulls, &mut plain.entries);
                plain.push_row(crc32fast::hash(&plain.entries[start..]), plain.entries.len());
            })
        });
        inflated.expect("this build has made or checked the body");
        plain
    }

    /// The format that it is stored in: 2 if it is compressed or came from Kafka, and otherwise 1.
    #[inline]
    pub fn format(&self) -> u8 {
        if self.body.is_some() { 2 } else { 1 }
    }

    /// Whether any of its entries has no key.
    #[doc(hidden)]
    pub fn lacks_a_key(&self) -> bool {
        match self.body {
            Some(body) => body.lacks_a_key,
            None => self.plain_entries().flatten().any(|entry| entry.key().is_none()),
        }
    }

    /// Its producer, if that is Kafka's.
    #[inline]
    #[doc(hidden)]
    pub fn kafka_producer(&self) -> Option<KafkaProducer> {
        self.producer
            .filter(|_| self.body.is_some_and(|it| it.encoding.counts_records))
            .map(Into::into)
    }
}
