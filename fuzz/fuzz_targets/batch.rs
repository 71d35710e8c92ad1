//! Batches, as they come and with their checksums made to hold.

#![no_main]

use log_core::{Batch, EncodedBatch, LogId, Offset, batches};
use log_segment::Entries;

/// With this id the header's checksum has no salt.
const LOG: LogId = LogId(0);

fn field(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn set(bytes: &mut [u8], at: usize, value: u32) -> Option<()> {
    *bytes.get_mut(at..)?.first_chunk_mut()? = value.to_le_bytes();
    Some(())
}

/// Sets the length and every checksum, following `docs/format.md`.
fn seal(bytes: &mut [u8]) -> Option<()> {
    let (flags, count, span) = (*bytes.get(6)?, field(bytes, 12)?, field(bytes, 40)?);
    let header = 52 + 16 * usize::from(flags & 1) + 4 * usize::from(flags & 2);
    if bytes[4] == 2 {
        set(bytes, 8, bytes.len() as u32)?;
        set(bytes, 48, crc32fast::hash(bytes.get(header..)?))?;
        return set(bytes, 0, crc32fast::hash(&bytes[4..header]));
    }
    let row = if count == span { 8 } else { 12 };
    let (entries, mut start) = (header + count * row, 0);
    bytes.get(entries..)?;
    for at in (header..entries).step_by(row) {
        let end = field(bytes, at + 4)?;
        let checksum = bytes.get(entries + start..entries + end).map_or(0, crc32fast::hash);
        set(bytes, at, checksum)?;
        start = end;
    }
    set(bytes, 8, bytes.len() as u32)?;
    set(bytes, 44, crc32fast::hash(&bytes[header..entries]))?;
    set(bytes, 48, crc32fast::hash(&bytes[entries..]))?;
    set(bytes, 0, crc32fast::hash(&bytes[4..header]))
}

fn exercise(bytes: &[u8]) {
    let _ = Batch::from_wire(&[&[0xFF; 16], bytes].concat());
    for batch in batches(bytes, LOG).flatten() {
        let all = batch.header().first_offset..Offset::MAX;
        let read = Entries::new(LOG, bytes.to_vec().into(), all.clone());
        read.flatten().for_each(|entry| _ = (entry.value(), entry.headers().count()));
        if batch.verify().is_err() {
            continue;
        }
        // Whatever passes can be rewritten, and then holds the entries that were kept.
        let (keep, mut out) = (|index: u32| index % 3 != 1, Vec::new());
        batch.rewrite(all, keep, LOG, &mut out).unwrap();
        let (rewritten, mut scratch) = (EncodedBatch::decode(&out, LOG).unwrap(), [vec![], vec![]]);
        let [before, after] = &mut scratch;
        let kept = (0..).zip(batch.inflate(LOG, before).unwrap().entries());
        let kept = kept.filter(|(index, _)| keep(*index)).map(|(_, entry)| entry);
        assert!(rewritten.inflate(LOG, after).unwrap().entries().eq(kept));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    exercise(bytes);
    let mut sealed = bytes.to_vec();
    if seal(&mut sealed).is_some() {
        exercise(&sealed);
    }
});
