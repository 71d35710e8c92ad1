//! The format keeps what it is given, and never passes off damaged bytes as entries.

use log_core::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LOG: LogId = LogId(0x1234_5678_9abc_def0);
const START: Position = Position::new(Epoch(3), Offset(1 << 40));

#[derive(Clone, Debug, PartialEq)]
struct Plain {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
    timestamp: Option<i64>,
}

fn plain() -> impl Strategy<Value = Plain> {
    let bytes = || vec(any::<u8>(), 0..20);
    let option = proptest::option::of;
    (option(bytes()), option(bytes()), vec((bytes(), bytes()), 0..3), any::<Option<i64>>())
        .prop_map(|(key, value, headers, timestamp)| Plain {
            value: value.or(key.is_none().then(Vec::new)),
            key,
            headers,
            timestamp,
        })
}

fn batch_of(entries: &[Plain]) -> Batch {
    let mut batch = Batch::new();
    for entry in entries {
        let headers: Vec<_> = entry.headers.iter().map(|(n, v)| (&n[..], &v[..])).collect();
        let record = match (&entry.key, &entry.value) {
            (Some(key), None) => Record::tombstone(key),
            (Some(key), Some(value)) => Record::new(value).key(key),
            (None, value) => Record::new(value.as_ref().unwrap()),
        };
        let record = record.headers(&headers);
        batch.push(entry.timestamp.map_or(record, |time| record.timestamp(time)));
    }
    batch
}

fn encode(batch: &Batch) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.prepare().encode(LOG, START, 1000, &mut bytes);
    bytes
}

fn decode(bytes: &[u8]) -> Result<Vec<(Offset, Plain)>, FormatError> {
    let entries = EncodedBatch::decode(bytes, LOG)?.entries();
    let to_plain = |entry: EntryRef<'_>| Plain {
        key: entry.key().map(Vec::from),
        value: entry.value().map(Vec::from),
        headers: entry.headers().map(|(name, value)| (name.into(), value.into())).collect(),
        timestamp: entry.timestamp(),
    };
    entries.map(|entry| entry.map(|(offset, entry)| (offset, to_plain(entry)))).collect()
}

fn numbered(entries: &[Plain]) -> Vec<(Offset, Plain)> {
    (START.offset.0..).map(Offset).zip(entries.iter().cloned()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn entries_come_back_as_given(entries in vec(plain(), 1..8)) {
        let bytes = encode(&batch_of(&entries));
        prop_assert_eq!(decode(&bytes), Ok(numbered(&entries)));
        let newest = entries.iter().map(|entry| entry.timestamp.unwrap_or(1000)).max();
        prop_assert_eq!(Some(BatchHeader::decode(&bytes, LOG).unwrap().max_timestamp), newest);
    }

    #[test]
    fn any_flipped_bit_or_missing_byte_is_an_error(entries in vec(plain(), 1..4), bit in 0..8u8) {
        let mut batch = batch_of(&entries);
        batch.set_producer(Producer { id: 7, sequence: 9 });
        let bytes = encode(&batch);
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << bit;
            prop_assert!(decode(&flipped).is_err(), "flip at {at}");
            prop_assert_eq!(decode(&bytes[..at]), Err(FormatError::Incomplete));
        }
    }

    #[test]
    fn a_rewrite_keeps_the_chosen_entries_under_their_offsets(
        entries in vec(plain(), 2..16), first: u16, second: u16, skip in 0..2u64,
    ) {
        let (mut bytes, mut expected) = (encode(&batch_of(&entries)), numbered(&entries));
        let offsets = START.offset + skip..START.offset + entries.len() as u64;
        for mask in [first, second] {
            let keep = |index: u32| mask >> index & 1 == 1;
            let mut out = Vec::new();
            let batch = EncodedBatch::decode(&bytes, LOG).unwrap();
            let header = batch.rewrite(offsets.clone(), keep, LOG, &mut out).unwrap();
            prop_assert_eq!(header.first_offset..header.next_offset(), offsets.clone());
            let kept = (0..).zip(expected).filter(|(i, e)| keep(*i) && offsets.contains(&e.0));
            expected = kept.map(|(_, entry)| entry).collect();
            bytes = out;
            prop_assert_eq!(&decode(&bytes).unwrap(), &expected);
            prop_assert_eq!(EncodedBatch::decode(&bytes, LOG).unwrap().verify(), Ok(()));
        }
    }

    #[test]
    fn merging_and_sending_change_nothing(a in vec(plain(), 0..5), b in vec(plain(), 0..5)) {
        let mut merged = batch_of(&a);
        merged.extend(&batch_of(&b));
        prop_assert_eq!(&merged, &batch_of(&[a, b].concat()));
        merged.set_producer(Producer { id: 1, sequence: 2 });
        merged.set_if_next_offset(Offset(0));
        let mut wire = Vec::new();
        merged.to_wire(&mut wire);
        prop_assert_eq!(Batch::from_wire(&wire), Ok(merged));
    }
}

fn values(values: &[&[u8]]) -> Batch {
    let mut batch = Batch::new();
    values.iter().for_each(|value| batch.push(value));
    batch
}

#[test]
fn an_entry_costs_9_bytes_in_a_batch_and_61_alone() {
    assert_eq!(encode(&values(&[b""])).len(), 61);
    assert_eq!(encode(&values(&[b"", b""])).len(), 70);
}

#[test]
fn zeros_and_another_logs_bytes_are_no_batch() {
    for log in [LogId(0), LOG] {
        assert_eq!(BatchHeader::decode(&[0; 100], log), Err(FormatError::HeaderChecksum));
    }
    let bytes = encode(&values(&[b"a"]));
    assert_eq!(BatchHeader::decode(&bytes, LogId(5)), Err(FormatError::HeaderChecksum));
}

#[test]
fn a_damaged_entry_leaves_its_neighbours_readable() {
    let mut bytes = encode(&values(&[b"a", b"b", b"c"]));
    let middle = bytes.len() - 3;
    bytes[middle] ^= 1;
    let entries = EncodedBatch::decode(&bytes, LOG).unwrap().entries();
    let read: Vec<_> = entries.map(|entry| entry.map(|(_, e)| e.value().unwrap()[0])).collect();
    assert_eq!(read, [Ok(b'a'), Err(FormatError::EntryChecksum), Ok(b'c')]);
}

#[test]
fn a_newer_version_codec_or_flag_is_refused() {
    for (at, value) in [(4, 3), (5, 1), (6, 8)] {
        let mut bytes = Vec::new();
        BatchHeader::marker(START).encode(LogId(0), &mut bytes);
        assert!(BatchHeader::decode(&bytes, LogId(0)).unwrap().is_marker());
        bytes[at] = value;
        let checksum = crc32fast::hash(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        assert_eq!(BatchHeader::decode(&bytes, LogId(0)), Err(FormatError::Unsupported));
    }
}

#[test]
fn limits_admit_the_exact_size_and_name_what_is_past_it() {
    let mut limits = Limits::default();
    (limits.entry_bytes, limits.key_bytes, limits.batch_bytes) = (4, 2, 26);
    let past = |batch: &Batch| batch.check(&limits).err().map(|error| error.what);
    assert_eq!(past(&values(&[b"1234", b"1234"])), None);
    assert_eq!(past(&values(&[b"12345"])), Some("entry"));
    assert_eq!(past(&values(&[b"", b"", b""])), Some("batch"));
    let mut keyed = Batch::new();
    keyed.push(Record::tombstone(b"123"));
    assert_eq!(past(&keyed), Some("key"));
}
