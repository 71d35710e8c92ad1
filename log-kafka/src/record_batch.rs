//! The header of Kafka's record batches. The records behind it are stored and served as they are.

use bytes::{Buf, BufMut};
use log_core::{BatchHeader, Compression, KafkaBatch, KafkaProducer};

use crate::call::{kafka_offset, leader_epoch};
use crate::code::{Code, Outcome};

pub(crate) const HEADER_BYTES: usize = 61;
/// The base offset and the length, which the length does not count.
const PREFIX_BYTES: usize = 12;
/// Where the bytes start that the checksum covers. It lies just before.
const CHECKED_FROM: usize = 21;
const MAGIC_AT: usize = 16;
const PRODUCER_AT: usize = 43;
const MAGIC: u8 = 2;

const CODEC: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
const TRANSACTIONAL_OR_CONTROL: i16 = 0x30;

pub(crate) const NO_TRANSACTIONS: &str =
    "tidelog has no transactions: leave transactional.id unset, and use enable.idempotence";

fn checksum(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes)
}

/// The codec that a batch names, before anything of it is checked.
pub(crate) fn claimed_codec(bytes: &[u8]) -> Option<Compression> {
    Compression::from_code(bytes.get(CHECKED_FROM + 1)? & CODEC as u8)
}

/// The producer that a batch names, before anything of it is checked.
pub(crate) fn claimed_producer(bytes: &[u8]) -> Option<KafkaProducer> {
    let mut fields = bytes.get(PRODUCER_AT..HEADER_BYTES)?;
    KafkaProducer::new(fields.get_i64(), fields.get_i16(), fields.get_i32())
}

fn invalid<T>(cause: &str) -> Outcome<T> {
    Err(Code::INVALID_RECORD.because(cause))
}

/// Checks that these are exactly one batch, which this version of `Produce` may carry.
pub(crate) fn check_outline(bytes: &[u8], version: i16) -> Outcome<()> {
    if bytes.get(MAGIC_AT).is_some_and(|&magic| magic != MAGIC) {
        return invalid("only record batches of magic 2 are taken: upgrade the client");
    }
    let length = bytes.get(PREFIX_BYTES - 4..HEADER_BYTES).map(|mut it| it.get_u32() as usize);
    match length.and_then(|length| (bytes.len() - PREFIX_BYTES).checked_sub(length)) {
        None => invalid("the request holds no whole record batch"),
        Some(_) if claimed_codec(bytes) == Some(Compression::Zstd) && version < 7 => {
            Err(Code::UNSUPPORTED_COMPRESSION_TYPE.into())
        }
        Some(0) => Ok(()),
        Some(_) => invalid("a request must hold exactly one record batch for a partition"),
    }
}

/// Checks the header and the checksum of the one batch that a producer has sent.
pub(crate) fn parse(bytes: &[u8]) -> Outcome<KafkaBatch<'_>> {
    check_outline(bytes, i16::MAX)?;
    let (mut header, records) = bytes.split_at(HEADER_BYTES);
    let (base_offset, _length) = (header.get_i64(), header.get_i32());
    let (_epoch, _magic, stated) = (header.get_i32(), header.get_u8(), header.get_u32());
    if stated != checksum(&bytes[CHECKED_FROM..]) {
        return Err(Code::CORRUPT_MESSAGE.because("the record batch fails its checksum"));
    }
    let (attributes, last_delta) = (header.get_i16(), header.get_i32());
    let (base_timestamp, _max_timestamp) = (header.get_i64(), header.get_i64());
    let (id, epoch, sequence) = (header.get_i64(), header.get_i16(), header.get_i32());
    let (count, producer) = (header.get_i32(), KafkaProducer::new(id, epoch, sequence));
    let Some(compression) = Compression::from_code((attributes & CODEC) as u8) else {
        return Err(Code::UNSUPPORTED_COMPRESSION_TYPE.because("the batch names no known codec"));
    };
    if attributes & TRANSACTIONAL_OR_CONTROL != 0 {
        return invalid(NO_TRANSACTIONS);
    }
    if base_offset != 0 || count < 1 || last_delta != count - 1 {
        return invalid("the records of a batch must be numbered from 0, without gaps");
    }
    if id >= 0 && producer.is_none() {
        return invalid("a batch with a producer id needs an epoch and a sequence");
    }
    if attributes & LOG_APPEND_TIME != 0 {
        return Err(Code::INVALID_TIMESTAMP.because("only the server sets LogAppendTime"));
    }
    let mut batch = KafkaBatch::new(records, count.cast_unsigned(), compression, base_timestamp);
    batch.producer = producer;
    Ok(batch)
}

/// Appends the header under which a consumer gets the records of a stored batch.
pub(crate) fn put_header(stored: &BatchHeader, batch: &KafkaBatch<'_>, out: &mut Vec<u8>) {
    let start = out.len();
    out.put_i64(kafka_offset(stored.first_offset));
    out.put_u32(0);
    out.put_i32(leader_epoch(stored.epoch));
    out.put_u8(MAGIC);
    out.put_u32(0);
    let time_type = if batch.log_append_time { LOG_APPEND_TIME } else { 0 };
    out.put_i16(i16::from(batch.compression.code()) | time_type);
    // A gap can be wider than Kafka can say. The consumer then gets past it in several steps.
    out.put_i32((stored.span - 1).try_into().unwrap_or(i32::MAX));
    out.put_i64(batch.base_timestamp);
    out.put_i64(batch.max_timestamp);
    out.put_i64(batch.producer.map_or(-1, |it| it.id.cast_signed()));
    out.put_i16(batch.producer.map_or(-1, |it| it.epoch.cast_signed()));
    out.put_i32(batch.producer.map_or(-1, |it| it.base_sequence.cast_signed()));
    out.put_u32(batch.count);
    seal(&mut out[start..], &batch.records);
}

/// Fills in the length and the checksum of a batch that consists of `front` and `rest`.
pub(crate) fn seal(front: &mut [u8], rest: &[u8]) {
    let length = (front.len() + rest.len() - PREFIX_BYTES) as u32;
    let (front, checked) = front.split_at_mut(CHECKED_FROM);
    let checksum = crc32c::crc32c_append(checksum(checked), rest);
    front[PREFIX_BYTES - 4..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    front[CHECKED_FROM - 4..].copy_from_slice(&checksum.to_be_bytes());
}
