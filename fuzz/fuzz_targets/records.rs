//! The records of a batch of format 2, as a Kafka producer sends them, in every codec.

#![no_main]

use log_core::{Batch, Compression, EncodedBatch, KafkaBatch, Limits, LogId, Offset, Position};

const LOG: LogId = LogId(0);

fn stored(batch: &Batch) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.prepare().encode(LOG, Position::default(), 0, &mut bytes);
    bytes
}

/// Every entry of a stored batch, as text.
fn entries(stored: &[u8]) -> Vec<String> {
    let (batch, mut scratch) = (EncodedBatch::decode(stored, LOG).unwrap(), Vec::new());
    let plain = batch.inflate(LOG, &mut scratch).unwrap();
    plain.entries().map(|entry| format!("{:?}", entry.unwrap())).collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [codec, count, records @ ..] = bytes else { return };
    let codec = Compression::from_code(*codec).unwrap_or_default();
    let mut limits = Limits::default();
    (limits.entry_bytes, limits.batch_bytes) = (1 << 16, 1 << 20);
    let sent = KafkaBatch::new(records, (*count).into(), codec, 0);
    let Ok(batch) = Batch::from_kafka(&sent, &limits) else { return };

    // Whatever is taken crosses the wire, is served as it was sent, and can be compacted.
    let (bytes, mut wire, mut compacted) = (stored(&batch), Vec::new(), Vec::new());
    batch.to_wire(&mut wire);
    assert_eq!(Batch::from_wire_within(&wire, &limits).as_ref(), Ok(&batch));
    let (encoded, all) = (EncodedBatch::decode(&bytes, LOG).unwrap(), entries(&bytes));
    assert_eq!((&*encoded.to_kafka().unwrap().records, all.len()), (records, batch.len()));
    encoded.rewrite(Offset(0)..Offset::MAX, |index| index % 2 == 0, LOG, &mut compacted).unwrap();
    assert!(entries(&compacted).iter().eq(all.iter().step_by(2)));
    if let Some(plain) = batch.to_plain() {
        assert_eq!(entries(&stored(&plain)), all);
    }
});
