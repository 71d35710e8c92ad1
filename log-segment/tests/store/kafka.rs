//! Batches as Kafka's producers send them, and the rules for their sequence numbers.

use log_core::{EncodedBatch, KafkaBatch, KafkaProducer};

use crate::fixture::*;

/// Two records, with lengths and deltas as zigzag varints. The first has neither a key nor a value.
/// The second comes 1 ms later, has the value `v`, and has a header `h` whose value is null.
const RECORDS: &[u8] = b"\x0c\0\0\0\x01\x01\0\x14\0\x02\x02\x01\x02v\x02\x02h\x01";

pub fn sent(producer: i64, epoch: i16, sequence: i32) -> Batch {
    let mut batch = KafkaBatch::new(RECORDS, 2, Compression::None, NOW);
    batch.producer = KafkaProducer::new(producer, epoch, sequence);
    Batch::from_kafka(&batch, &Limits::default()).unwrap()
}

#[test]
fn a_kafka_batch_is_ordinary_entries_and_is_served_as_it_was_sent_also_from_a_pack() {
    let log = simulated().1.compression(Compression::Zstd).open(DIR).unwrap();
    log.append_batch(&sent(1, 3, 40)).unwrap();
    for _ in 0..2 {
        let (first, second) = (log.get(0).unwrap().unwrap(), log.get(1).unwrap().unwrap());
        assert_eq!((first.key(), first.value(), first.timestamp()), (None, None, NOW));
        assert_eq!((second.value(), second.timestamp()), (Some(&b"v"[..]), NOW + 1));
        assert_eq!(second.headers().nullable().collect::<Vec<_>>(), [(&b"h"[..], None)]);
        let stored = log.read_batches(Offset(0), 1).unwrap();
        let served = EncodedBatch::decode(&stored, log.id()).unwrap().to_kafka().unwrap();
        assert_eq!((&*served.records, served.compression), (RECORDS, Compression::None));
        assert_eq!(served.producer, KafkaProducer::new(1, 3, 40));
        log.pack().unwrap();
    }
}

#[test]
fn a_kafka_producers_last_five_batches_are_stored_once_across_a_wrap_a_pack_and_a_restart() {
    let options = simulated().1;
    let sequences = [i32::MAX - 4, i32::MAX - 2, i32::MAX, 1, 3];
    for round in 0..3 {
        let log = options.open(DIR).unwrap();
        for (offset, sequence) in (0..).step_by(2).zip(sequences) {
            assert_eq!(log.append_batch(&sent(1, 0, sequence)).unwrap(), span(offset..offset + 2));
        }
        assert_eq!(kind(log.append_batch(&sent(1, 0, 6))), ErrorKind::Conflict);
        assert_eq!(log.next_offset(), Offset(10));
        if round == 1 {
            log.pack().unwrap();
        }
    }
}

#[test]
fn a_later_epoch_of_a_kafka_producer_starts_at_zero_and_shuts_out_the_earlier() {
    let log = simulated().1.open(DIR).unwrap();
    log.append_batch(&sent(1, 0, 0)).unwrap();
    assert_eq!(kind(log.append_batch(&sent(1, 1, 2))), ErrorKind::Conflict);
    assert_eq!(log.append_batch(&sent(1, 1, 0)).unwrap(), span(2..4));
    assert_eq!(kind(log.append_batch(&sent(1, 0, 2))), ErrorKind::ProducerExpired);
}

#[test]
fn a_kafka_producer_that_the_log_has_forgotten_goes_on_at_any_sequence() {
    let log = simulated().1.max_producers(2).open(DIR).unwrap();
    (1..10).for_each(|producer| _ = log.append_batch(&sent(producer, 0, 0)).unwrap());
    assert_eq!(log.append_batch(&sent(1, 0, 700)).unwrap(), span(18..20));
    assert_eq!(log.append_batch(&sent(1, 0, 700)).unwrap(), span(18..20));
}
