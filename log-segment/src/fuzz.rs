//! The entry point of the fuzzers.

use log_core::{Block, Compression, EntryRef, LogId, Offset, Position, Take};

use crate::checkpoint::decode_block;
use crate::format::{
    CheckpointInfo, FileKind, Index, JournalHead, Layout, Marks, Put, Redo, Segment, put_frame,
};
use crate::pack::{Pack, restore};

/// Gives `bytes` to the parser of one kind of file, for fuzzing. Checksums are first made to hold,
/// since a fuzzer could not get past them. `kind` is `manifest`, `index`, `pack`,
/// `journal` or `checkpoint`.
pub fn fuzz(kind: &str, bytes: &[u8]) {
    let id = LogId(1);
    let framed = |kind: FileKind, payloads: &mut dyn Iterator<Item = &[u8]>| {
        let mut file = kind.preamble(id);
        payloads.for_each(|payload| put_frame(&mut file, |out| out.extend(payload)));
        file
    };
    let whole = |kind| framed(kind, &mut [bytes].into_iter());
    match kind {
        "manifest" => {
            let edits = framed(FileKind::Manifest, &mut bytes.split(|&byte| byte == 0xA5));
            let edits_2 = framed(FileKind::Manifest2, &mut bytes.split(|&byte| byte == 0xA5));
            for file in [bytes, &edits, &edits_2] {
                if let Ok((layout, _)) = Layout::decode(file) {
                    assert_eq!(Layout::decode(&layout.encode()).map(|read| read.0), Ok(layout));
                }
            }
            let _ = (Marks::decode(bytes, id), Marks::decode(&whole(FileKind::Marks), id));
        }
        "index" => {
            let segment = Segment { bytes: 1 << 20, ..Segment::new(0, log_core::Offset(0), 0) };
            for file in [bytes, &whole(FileKind::Index)] {
                if let Some((index, _)) = Index::decode(file, id, &segment, 8) {
                    assert!(index.before(log_core::Offset(9)).position <= segment.bytes);
                }
            }
            let _ = segment.decode_header(&whole(FileKind::Segment), id, 8);
        }
        "journal" => {
            let _ = (JournalHead::decode(bytes), JournalHead::decode(&whole(FileKind::Journal)));
            let head = JournalHead { id: 1, lap: 2, lap_bytes: 1 << 20, previous_bytes: 0 };
            head.decode_unclaimed(&whole(FileKind::Journal));
            let (mut group, mut found) = (Vec::new(), Vec::new());
            head.put_group(0, [bytes].into_iter(), &mut group);
            if head.take_groups(2, &group, &mut found) == Some(group.len() as u64) {
                assert_eq!(found.iter().flat_map(Redo::encode).collect::<Vec<_>>(), bytes);
            }
            head.take_groups(2, bytes, &mut found);
        }
        "pack" => fuzz_pack(bytes),
        _ => fuzz_checkpoint(bytes),
    }
}

fn fuzz_checkpoint(bytes: &[u8]) {
    let mut rest = Take(bytes);
    let (Some(length), Some(block)) = (rest.u64(), rest.u64()) else { return };
    let saved = CheckpointInfo { offset: Offset(0), generation: 0, length };
    let mut framed = Vec::new();
    put_frame(&mut framed, |out| out.extend(rest.0));
    let _ = FileKind::Checkpoint.open(rest.0);
    for frame in [rest.0, &framed] {
        assert!(
            decode_block(frame, &saved, block).is_none_or(|state| state.len() as u64 <= length)
        );
    }
}

/// Takes `bytes` for a whole pack, for its index, and for a block before and after inflating.
fn fuzz_pack(bytes: &[u8]) {
    let id = LogId(1);
    let mut indexed = vec![0; 4096];
    indexed.extend(FileKind::Pack.encode(id, |out| out.extend(bytes)));
    put_frame(&mut indexed, |out| out.put(&[4096]));
    for file in [bytes, &indexed] {
        let read = |at: std::ops::Range<u64>| Ok(file[at.start as usize..at.end as usize].to_vec());
        let Ok(Some(pack)) = Pack::salvage("pack".into(), file.len() as u64, read) else {
            continue;
        };
        for block in pack.blocks() {
            assert_eq!(pack.block_at(block.offsets.start), Some(block));
            let _ = read(block.stored.clone()).map(|stored| restore(id, block, stored));
        }
    }
    let mut rest = Take(bytes);
    let (Some(codec), Some(size)) = (rest.u8(), rest.u16().map(usize::from)) else { return };
    let codec = Compression::from_code(codec).unwrap_or_default();
    let inflated_bytes = if codec == Compression::None { rest.0.len() } else { size };
    let Ok(block) = Block::inflate(rest.0.into(), (codec, inflated_bytes), Position::default())
    else {
        return;
    };
    let mut listed = Vec::new();
    let end = block.entries(|offset, _, at| listed.push((offset, at)));
    let Ok((batches, _)) = block.batches(id, size) else { return };
    // Both ways of reading a block give the same entries.
    let batches: Vec<_> = log_core::batches(&batches, id).map(Result::unwrap).collect();
    let window = block.into_bytes();
    let listed = listed.into_iter().map(|(offset, at)| Ok((offset, EntryRef::parse(&window[at])?)));
    assert!(end.is_none() || listed.eq(batches.iter().flat_map(|batch| batch.entries())));
}
