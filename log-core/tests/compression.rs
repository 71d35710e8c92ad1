//! Batches of format 2 and the blocks of packs, against an encoder of Kafka's records that follows
//! that protocol's specification alone.

use std::io::Write;

use log_core::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

const LOG: LogId = LogId(0);
const START: Position = Position::new(Epoch(3), Offset(100));
const NOW: i64 = 1_700_000_000_000;
const CODECS: [Compression; 4] =
    [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

type Nullable = Option<Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq)]
struct Sent {
    timestamp: i64,
    key: Nullable,
    value: Nullable,
    headers: Vec<(Vec<u8>, Nullable)>,
}

fn varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = ((number << 1) ^ (number >> 63)) as u64;
    while rest > 127 {
        out.push(rest as u8 | 128);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn nullable(out: &mut Vec<u8>, bytes: Option<&Vec<u8>>) {
    varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend(bytes.into_iter().flatten());
}

fn section<'a>(base: i64, records: impl IntoIterator<Item = (i64, &'a Sent)>) -> Vec<u8> {
    let mut out = Vec::new();
    for (offset_delta, sent) in records {
        let mut record = vec![0];
        varint(&mut record, sent.timestamp.wrapping_sub(base));
        varint(&mut record, offset_delta);
        nullable(&mut record, sent.key.as_ref());
        nullable(&mut record, sent.value.as_ref());
        varint(&mut record, sent.headers.len() as i64);
        for (name, value) in &sent.headers {
            nullable(&mut record, Some(name));
            nullable(&mut record, value.as_ref());
        }
        nullable(&mut out, Some(&record));
    }
    out
}

/// Every way in which Kafka's clients compress.
fn variants(bytes: &[u8]) -> Vec<(Compression, Vec<u8>)> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(bytes).unwrap();
    let raw = |bytes| snap::raw::Encoder::new().compress_vec(bytes).unwrap();
    let mut xerial = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in bytes.chunks(bytes.len() / 3 + 1).map(raw) {
        xerial.extend((block.len() as u32).to_be_bytes());
        xerial.extend(block);
    }
    let mut zstd = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
    zstd_safe::compress(&mut zstd, bytes, 1).unwrap();
    vec![
        (Compression::None, bytes.to_vec()),
        (Compression::Gzip, gzip.finish().unwrap()),
        (Compression::Snappy, raw(bytes)),
        (Compression::Snappy, xerial),
        (Compression::Lz4, lz4.finish().unwrap()),
        (Compression::Zstd, zstd),
    ]
}

fn encode(batch: &Batch) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.prepare().encode(LOG, START, NOW, &mut bytes);
    bytes
}

fn wire(batch: &Batch) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.to_wire(&mut bytes);
    bytes
}

fn read(bytes: &[u8]) -> Vec<(i64, Sent)> {
    let (stored, mut scratch) = (EncodedBatch::decode(bytes, LOG).unwrap(), Vec::new());
    stored.verify().unwrap();
    let plain = stored.inflate(LOG, &mut scratch).unwrap();
    let own = |(offset, entry): (Offset, EntryRef<'_>)| {
        let headers = entry.headers().nullable();
        let sent = Sent {
            timestamp: entry.timestamp().unwrap_or(NOW),
            key: entry.key().map(Vec::from),
            value: entry.value().map(Vec::from),
            headers: headers.map(|(name, value)| (name.into(), value.map(Vec::from))).collect(),
        };
        ((offset - START.offset) as i64, sent)
    };
    plain.entries().map(Result::unwrap).map(own).collect()
}

fn any_sent() -> impl Strategy<Value = Sent> {
    let bytes = || vec(0..3u8, 0..150);
    let headers = vec((vec(0..2u8, 0..2), option::of(bytes())), 0..4);
    (any::<i64>(), option::of(bytes()), option::of(bytes()), headers)
        .prop_map(|(timestamp, key, value, headers)| Sent { timestamp, key, value, headers })
}

fn clicks(count: usize, timestamp: Option<i64>) -> Batch {
    let mut batch = Batch::new();
    for index in 0..count {
        let value = format!(r#"{{"event":"click","page":"/products/{}"}}"#, index % 7);
        let record =
            Record::new(value.as_bytes()).key(b"user").headers(&[(b"a", b""), (b"a", b"1")]);
        batch.push(timestamp.map_or(record, |time| record.timestamp(time - index as i64)));
    }
    batch
}

/// Sets four bytes of the header of a batch without a producer, and makes its checksums hold.
fn forge(bytes: &mut [u8], at: usize, value: u32) {
    let size = 52 + 4 * usize::from(bytes[6] & 2);
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
    let checksum = crc32fast::hash(&bytes[4..size]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn a_kafka_batch_comes_back_as_it_was_sent(sent in vec(any_sent(), 1..12), base: i64) {
        let numbered: Vec<_> = (0..).zip(sent.clone()).collect();
        for (codec, records) in variants(&section(base, (0..).zip(&sent))) {
            let mut kafka = KafkaBatch::new(&records, sent.len() as u32, codec, base);
            kafka.producer = KafkaProducer::new(i64::MAX, i16::MAX, i32::MAX);
            let batch = Batch::from_kafka(&kafka, &Limits::default()).unwrap();
            prop_assert_eq!(Batch::from_wire(&wire(&batch)), Ok(batch.clone()));
            let bytes = encode(&batch);
            prop_assert_eq!(&read(&bytes), &numbered);
            kafka.max_timestamp = sent.iter().map(|it| it.timestamp).max().unwrap();
            prop_assert_eq!(EncodedBatch::decode(&bytes, LOG).unwrap().to_kafka(), Ok(kafka));
        }
    }

    #[test]
    fn a_thinned_batch_keeps_its_codec_its_offsets_and_its_producer(
        sent in vec((any_sent(), any::<bool>()), 1..12),
    ) {
        let (sent, keeps): (Vec<_>, Vec<_>) = sent.into_iter().unzip();
        let kept: Vec<_> = (0..).zip(sent.clone()).filter(|(at, _)| keeps[*at as usize]).collect();
        for (codec, records) in variants(&section(5, (0..).zip(&sent))) {
            let mut kafka = KafkaBatch::new(&records, sent.len() as u32, codec, 5);
            kafka.producer = KafkaProducer::new(1, 2, 3);
            let bytes = encode(&Batch::from_kafka(&kafka, &Limits::default()).unwrap());
            let (stored, mut thinned) = (EncodedBatch::decode(&bytes, LOG).unwrap(), Vec::new());
            let all = START.offset..Offset::MAX;
            stored.rewrite(all, |index| keeps[index as usize], LOG, &mut thinned).unwrap();
            prop_assert_eq!(&read(&thinned), &kept);
            let served = EncodedBatch::decode(&thinned, LOG).unwrap().to_kafka().unwrap();
            prop_assert_eq!(served.compression, if kept.is_empty() { Compression::None } else { codec });
            prop_assert_eq!(served.producer, kafka.producer);
        }
    }

    #[test]
    fn a_block_gives_the_same_batches_back(shapes in vec((1..9usize, 0..6u8, any::<i64>()), 1..20)) {
        let (mut bytes, mut builder, mut end) = (Vec::new(), BlockBuilder::default(), START);
        for &(count, shape, time) in &shapes {
            let mut batch = clicks(count, (shape == 1).then_some(time));
            if shape == 2 {
                batch.set_producer(Producer { id: time as u64, sequence: !time as u64 });
            }
            let codec = if shape == 3 { Compression::Lz4 } else { Compression::None };
            let batch = batch.compressed(codec, &Limits::default()).unwrap().unwrap_or(batch);
            let (mut whole, start) = (Vec::new(), bytes.len());
            batch.prepare().encode(LOG, end, time, &mut whole);
            let keep = |index| shape < 4 || shape == 4 && index % 2 == 1;
            let whole = EncodedBatch::decode(&whole, LOG).unwrap();
            end = whole.rewrite(end.offset..Offset::MAX, keep, LOG, &mut bytes).unwrap().end();
            builder.push(&EncodedBatch::decode(&bytes[start..], LOG).unwrap()).unwrap();
        }
        let mut stored = Vec::new();
        let made = builder.finish(Compression::Zstd, &mut stored).unwrap();
        let block = Block::inflate(stored, made, START).unwrap();
        prop_assert_eq!(block.batches(LOG, bytes.len()), Ok((bytes.clone(), end.offset)));
        prop_assert!(block.batches(LOG, bytes.len() - 1).is_err());

        let mut rows = Vec::new();
        let listed = block.entries(|offset, time, at| rows.push((offset, time, at)));
        let stored = || batches(&bytes, LOG).map(Result::unwrap);
        prop_assert_eq!(listed.is_some(), stored().all(|it| it.header().format() == 1));
        if listed.is_some() {
            let window = block.into_bytes();
            let found = rows.into_iter().map(|(offset, time, at)| {
                (time, (offset, EntryRef::parse(&window[at]).unwrap()))
            });
            let expected = stored().flat_map(|batch| {
                batch.entries().map(move |entry| (batch.header().append_time, entry.unwrap()))
            });
            prop_assert!(found.eq(expected));
        }
    }
}

#[test]
fn a_compressed_batch_is_smaller_and_has_the_same_entries() {
    for (codec, timestamp) in CODECS.into_iter().flat_map(|it| [(it, None), (it, Some(-1))]) {
        let mut plain = clicks(3000, timestamp);
        plain.set_producer(Producer { id: 1, sequence: 2 });
        plain.set_if_next_offset(Offset(4));
        let small = plain.compressed(codec, &Limits::default()).unwrap().unwrap();
        assert!(small.bytes() < plain.bytes() / 3, "{codec}");
        assert_eq!(Batch::from_wire(&wire(&small)).as_ref(), Ok(&small));
        assert_eq!(small.to_plain().as_ref(), Some(&plain));
        let (bytes, mut scratch) = (encode(&small), Vec::new());
        let stored = EncodedBatch::decode(&bytes, LOG).unwrap();
        assert_eq!(stored.inflate(LOG, &mut scratch).unwrap().as_bytes(), encode(&plain));
        assert_eq!(stored.entries().next(), Some(Err(FormatError::NotInflated)));

        let mut grown = small.clone();
        grown.push(b"more");
        grown.extend(&small);
        plain.push(b"more");
        plain.extend(&clicks(3000, timestamp));
        assert_eq!(grown, plain);
    }
}

#[test]
fn a_batch_that_would_not_shrink_or_has_timestamps_on_only_some_entries_stays_plain() {
    let (mut noise, mut mixed) = (Batch::new(), clicks(100, None));
    let mut random = 1u64;
    let mut bytes = std::iter::repeat_with(|| {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (random >> 56) as u8
    });
    noise.push(&bytes.by_ref().take(20_000).collect::<Vec<_>>());
    let mut small = Batch::new();
    small.push(&bytes.take(2000).map(|byte| byte % 16).collect::<Vec<_>>());
    mixed.extend(&clicks(100, Some(0)));
    for batch in [noise, small, mixed, clicks(1, None)] {
        assert_eq!(batch.compressed(Compression::Zstd, &Limits::default()), Ok(None));
    }
}

#[test]
fn a_batch_of_format_1_is_served_to_kafka_uncompressed() {
    for timestamp in [None, Some(i64::MIN + 9)] {
        let bytes = encode(&clicks(5, timestamp));
        let served = EncodedBatch::decode(&bytes, LOG).unwrap().to_kafka().unwrap();
        let (entries, first) = (read(&bytes), timestamp.unwrap_or(NOW));
        assert_eq!(served.records, section(first, entries.iter().map(|(at, sent)| (*at, sent))));
        assert_eq!((served.base_timestamp, served.max_timestamp), (first, first));
        assert_eq!((served.compression, served.count), (Compression::None, 5));
        assert_eq!(served.log_append_time, timestamp.is_none());
    }
}

#[test]
fn under_log_append_time_the_records_own_timestamps_do_not_count() {
    let records = section(0, [(0, &Sent { timestamp: i64::MAX, ..Sent::default() })]);
    let mut kafka = KafkaBatch::new(&records, 1, Compression::None, 0);
    kafka.log_append_time = true;
    let batch = Batch::from_kafka(&kafka, &Limits::default()).unwrap();
    let bytes = encode(&batch);
    assert_eq!(read(&bytes)[0].1.timestamp, NOW);
    assert_eq!(BatchHeader::decode(&bytes, LOG).unwrap().max_timestamp, NOW);
    assert_eq!(batch.to_plain(), None, "format 1 has no entry without a key and a value");
}

#[test]
fn records_that_contradict_their_header_or_are_cut_short_are_refused() {
    let sent = Sent { value: Some(b"value".into()), ..Sent::default() };
    let take = |records: &[u8], count, codec| {
        Batch::from_kafka(&KafkaBatch::new(records, count, codec, 0), &Limits::default())
    };
    let two = section(0, [(0, &sent), (1, &sent)]);
    for count in [0, 1, 3, u32::MAX] {
        assert_eq!(take(&two, count, Compression::None), Err(FormatError::Malformed));
    }
    for deltas in [[0, 0], [1, 0], [0, 2], [-1, 0]] {
        assert!(take(&section(0, deltas.map(|it| (it, &sent))), 2, Compression::None).is_err());
    }
    for (codec, records) in variants(&two) {
        assert!(take(&records, 2, codec).is_ok());
        assert!(take(&[&records[..], b"more!"].concat(), 2, codec).is_err(), "{codec}");
        for length in 0..records.len() {
            assert!(take(&records[..length], 2, codec).is_err(), "{codec} cut to {length}");
        }
    }
}

#[test]
fn a_frame_that_javas_client_cannot_read_is_refused() {
    use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
    let records = section(0, [(0, &Sent { value: Some(b"value".into()), ..Sent::default() })]);
    let info = FrameInfo::new().block_mode(BlockMode::Linked);
    let mut linked = FrameEncoder::with_frame_info(info, Vec::new());
    linked.write_all(&records).unwrap();
    let block = lz4_flex::block::compress(&records);
    let legacy = [&[0x02, 0x21, 0x4c, 0x18, block.len() as u8, 0, 0, 0], &block[..]].concat();
    for frame in [linked.finish().unwrap(), legacy] {
        let batch = KafkaBatch::new(&frame, 1, Compression::Lz4, 0);
        assert!(Batch::from_kafka(&batch, &Limits::default()).is_err());
    }
    let block = snap::raw::Encoder::new().compress_vec(&records).unwrap();
    for version in [-1, 0, 1] {
        let numbers = [version, 1, block.len() as i32].map(i32::to_be_bytes);
        let frame = [b"\x82SNAPPY\0", numbers.as_flattened(), &block].concat();
        let batch = KafkaBatch::new(&frame, 1, Compression::Snappy, 0);
        assert_eq!(Batch::from_kafka(&batch, &Limits::default()).is_ok(), version == 1);
    }
}

#[test]
fn a_batch_that_inflates_past_the_limit_or_lies_about_its_size_is_refused() {
    let mut limits = Limits::default();
    (limits.entry_bytes, limits.batch_bytes) = (50_000, 100_000);
    let is_too_large = |outcome| matches!(outcome, Err(FormatError::TooLarge(_)));
    for (entries, bytes) in [(1, 1 << 20), (1, 50_001), (3, 40_000)] {
        let sent = Sent { value: Some(vec![0; bytes]), ..Sent::default() };
        for (codec, records) in variants(&section(0, (0..entries).map(|at| (at, &sent)))) {
            let kafka = KafkaBatch::new(&records, entries as u32, codec, 0);
            assert!(is_too_large(Batch::from_kafka(&kafka, &limits)), "{codec}");
            let mut wire = wire(&Batch::from_kafka(&kafka, &Limits::default()).unwrap());
            assert!(Batch::wire_work(&wire) > bytes);
            assert!(is_too_large(Batch::from_wire_within(&wire, &limits)), "{codec}");
            for stated in [1000, 99_999] {
                forge(&mut wire[16..], 44, stated);
                assert_eq!(Batch::from_wire_within(&wire, &limits), Err(FormatError::WrongSize));
            }
        }
    }
}

#[test]
fn the_flags_of_transactions_and_unknown_codecs_are_refused_as_newer() {
    let small = clicks(50, None).compressed(Compression::Lz4, &Limits::default()).unwrap();
    for (codec, flags) in [(3, 16 | 32), (3, 16 | 64), (5, 16)] {
        let mut bytes = encode(small.as_ref().unwrap());
        forge(&mut bytes, 4, u32::from_le_bytes([2, codec, flags, 0]));
        assert_eq!(BatchHeader::decode(&bytes, LOG), Err(FormatError::Unsupported));
    }
}

#[test]
fn a_sequence_wraps_past_the_largest_int32() {
    let producer = KafkaProducer::new(1, 2, i32::MAX - 1).unwrap();
    assert_eq!(Some(producer.advanced_by(5)), KafkaProducer::new(1, 2, 3));
    assert_eq!(producer.advanced_by(5).advanced_by(-5), producer);
    assert_eq!(KafkaProducer::new(-1, -1, -1), None);
}
