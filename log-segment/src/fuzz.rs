//! The entry point of the fuzzers.

use log_core::{Offset, Take};

use crate::checkpoint::decode_block;
use crate::format::{CheckpointInfo, FileKind, Index, Layout, Marks, Segment, put_frame};

/// Gives `bytes` to the parser of one kind of file, for fuzzing. Checksums are first made to hold,
/// since a fuzzer could not get past them. `kind` is `manifest`, `index` or `checkpoint`.
pub fn fuzz(kind: &str, bytes: &[u8]) {
    let id = log_core::LogId(1);
    let framed = |kind: FileKind, payloads: &mut dyn Iterator<Item = &[u8]>| {
        let mut file = kind.preamble(id);
        payloads.for_each(|payload| put_frame(&mut file, |out| out.extend(payload)));
        file
    };
    let whole = |kind| framed(kind, &mut [bytes].into_iter());
    match kind {
        "manifest" => {
            let edits = framed(FileKind::Manifest, &mut bytes.split(|&byte| byte == 0xA5));
            for file in [bytes, &edits] {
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
