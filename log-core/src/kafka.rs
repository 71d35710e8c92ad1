//! A batch in the terms of Kafka's protocol: what a producer sent, and what a consumer is served.

use alloc::borrow::Cow;
use alloc::vec::Vec;

use crate::records::{put_record, split_body};
use crate::{Compression, EncodedBatch, FormatError, Producer};

/// Who sent a Kafka batch. Its sequence numbers count records, and go from `i32::MAX` on to 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KafkaProducer {
    /// Any number that no other writer of this log uses.
    pub id: u64,
    /// A later one shuts out the earlier ones, and starts again at sequence 0.
    pub epoch: u16,
    /// The number of the batch's first record.
    pub base_sequence: u32,
}

const SEQUENCE_MASK: u32 = i32::MAX.cast_unsigned();

impl KafkaProducer {
    /// From the fields of a Kafka header. `None` if any is negative, as when there is no producer.
    pub fn new(id: i64, epoch: i16, base_sequence: i32) -> Option<Self> {
        let (id, epoch) = (id.try_into().ok()?, epoch.try_into().ok()?);
        Some(Self { id, epoch, base_sequence: base_sequence.try_into().ok()? })
    }

    /// The same producer, `records` further on or back.
    #[must_use]
    pub fn advanced_by(self, records: i64) -> Self {
        let base_sequence = self.base_sequence.wrapping_add(records as u32) & SEQUENCE_MASK;
        Self { base_sequence, ..self }
    }
}

/// As a header stores it: the epoch is the upper half of the sequence.
impl From<KafkaProducer> for Producer {
    fn from(KafkaProducer { id, epoch, base_sequence }: KafkaProducer) -> Self {
        Self { id, sequence: u64::from(epoch) << 32 | u64::from(base_sequence & SEQUENCE_MASK) }
    }
}

impl From<Producer> for KafkaProducer {
    fn from(Producer { id, sequence }: Producer) -> Self {
        Self { id, epoch: (sequence >> 32) as u16, base_sequence: sequence as u32 & SEQUENCE_MASK }
    }
}

/// The records section of a Kafka batch of magic 2, with the fields of its header that describe it.
///
/// [`Batch::from_kafka`](crate::Batch::from_kafka) takes one, and [`EncodedBatch::to_kafka`] gives
/// one. The rest of Kafka's header comes from the [`BatchHeader`](crate::BatchHeader): the base
/// offset is `first_offset`, and the last offset delta is `span - 1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KafkaBatch<'a> {
    /// All that follows the count of records.
    pub records: Cow<'a, [u8]>,
    /// How many there are.
    pub count: u32,
    /// How they are compressed.
    pub compression: Compression,
    /// What their timestamps are counted from.
    pub base_timestamp: i64,
    /// No record has a later timestamp. On the way in it is ignored, and worked out.
    pub max_timestamp: i64,
    /// Whether every record has the time of the append in place of its own.
    pub log_append_time: bool,
    /// Who sent it, if that was an idempotent Kafka producer.
    pub producer: Option<KafkaProducer>,
}

impl<'a> KafkaBatch<'a> {
    /// A batch without a producer, whose records keep their own timestamps.
    pub fn new(
        records: &'a [u8],
        count: u32,
        compression: Compression,
        base_timestamp: i64,
    ) -> Self {
        Self { records: records.into(), count, compression, base_timestamp, ..Self::default() }
    }
}

impl<'a> EncodedBatch<'a> {
    /// Checks the batch, and gives it as Kafka would serve it. A batch of format 2 lends its stored
    /// bytes, in whatever codec they have. One of format 1 is encoded anew, and not compressed.
    #[doc(hidden)]
    pub fn to_kafka(&self) -> Result<KafkaBatch<'a>, FormatError> {
        if self.header().format() == 2 {
            self.checked_body()?;
        }
        self.intact_to_kafka()
    }

    /// As [`Self::to_kafka`], for a batch that is known to be [intact](Self::is_intact). Unstable.
    #[doc(hidden)]
    pub fn intact_to_kafka(&self) -> Result<KafkaBatch<'a>, FormatError> {
        let header = self.header();
        let mut batch = KafkaBatch {
            count: header.count,
            compression: header.compression(),
            producer: header.kafka_producer(),
            ..KafkaBatch::default()
        };
        if let Some(encoding) = header.encoding {
            let (base_timestamp, records) = split_body(self.parts().1)?;
            (batch.base_timestamp, batch.records) = (base_timestamp, records.into());
            batch.log_append_time = encoding.log_append_time;
        } else {
            let (mut records, mut base) = (Vec::with_capacity(header.length as usize), None);
            batch.log_append_time = true;
            for entry in self.entries() {
                let (offset, entry) = entry?;
                let timestamp = entry.timestamp().unwrap_or(header.append_time);
                let delta = timestamp.wrapping_sub(*base.get_or_insert(timestamp));
                put_record(&mut records, &entry, delta, (offset - header.first_offset) as u32);
                batch.log_append_time &= entry.timestamp().is_none();
            }
            batch.base_timestamp = base.unwrap_or(header.append_time);
            batch.records = records.into();
        }
        batch.max_timestamp =
            if batch.log_append_time { header.append_time } else { header.max_timestamp };
        Ok(batch)
    }
}
