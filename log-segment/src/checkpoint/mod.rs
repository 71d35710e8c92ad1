//! The application's state at an offset, streamed into a file of checksummed blocks.
//!
//! A checkpoint exists from the moment the manifest lists it.

mod read;
mod write;

use log_core::{Offset, Take};
pub use read::Checkpoint;
pub use write::CheckpointWriter;

use crate::format::{FileKind, PREAMBLE_BYTES, Saved, put_frame, take_frame};

const BLOCK_BYTES: u64 = 64 << 10;
/// A frame's checksum and length, then the file's generation and the block's number.
const FRAME_BYTES: u64 = BLOCK_BYTES + 24;

fn block_position(block: u64) -> u64 {
    PREAMBLE_BYTES as u64 + block * FRAME_BYTES
}

/// How much state a file of `size` bytes holds, if it is whole.
pub(crate) fn length_of(size: u64) -> u64 {
    let frames = size.saturating_sub(PREAMBLE_BYTES as u64);
    frames.saturating_sub(frames.div_ceil(FRAME_BYTES) * (FRAME_BYTES - BLOCK_BYTES))
}

/// The state in one block, which must be exactly the block that is expected.
fn decode_block<'a>(frame: &'a [u8], saved: &Saved, block: u64) -> Option<&'a [u8]> {
    let mut payload = take_frame(&mut Take(frame))?;
    let length = saved.length.checked_sub(block.checked_mul(BLOCK_BYTES)?)?.min(BLOCK_BYTES);
    let is_this = (payload.u64()?, payload.u64()?) == (saved.generation, block);
    (is_this && payload.0.len() as u64 == length).then_some(payload.0)
}

pub(crate) fn fuzz(bytes: &[u8]) {
    let mut rest = Take(bytes);
    let (Some(length), Some(block)) = (rest.u64(), rest.u64()) else { return };
    let saved = Saved { offset: Offset(0), generation: 0, length };
    let mut framed = Vec::new();
    put_frame(&mut framed, |out| out.extend(rest.0));
    let _ = FileKind::Checkpoint.open(rest.0);
    for frame in [rest.0, &framed] {
        assert!(
            decode_block(frame, &saved, block).is_none_or(|state| state.len() as u64 <= length)
        );
    }
}
