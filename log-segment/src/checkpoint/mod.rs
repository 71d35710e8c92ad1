//! The application's state at an offset, streamed into a file of checksummed blocks.
//!
//! A checkpoint exists from the moment the manifest lists it.

mod read;

use log_core::Take;
pub use read::Checkpoint;
pub(crate) use read::{
    checked_checkpoint, is_checkpoint_damaged, latest_checkpoint, open_checkpoint,
};

use crate::format::{CheckpointInfo, PREAMBLE_BYTES, take_frame};

pub(crate) const BLOCK_BYTES: u64 = 64 << 10;
/// A frame's checksum and length, then the file's generation and the block's number.
const FRAME_BYTES: u64 = BLOCK_BYTES + 24;

pub(crate) fn block_position(block: u64) -> u64 {
    PREAMBLE_BYTES as u64 + block * FRAME_BYTES
}

/// How much state a file of `size` bytes holds, if it is whole.
pub(crate) fn length_of(size: u64) -> u64 {
    let frames = size.saturating_sub(PREAMBLE_BYTES as u64);
    frames.saturating_sub(frames.div_ceil(FRAME_BYTES) * (FRAME_BYTES - BLOCK_BYTES))
}

/// The state in one block, which must be exactly the block that is expected.
pub(crate) fn decode_block<'a>(
    frame: &'a [u8],
    saved: &CheckpointInfo,
    block: u64,
) -> Option<&'a [u8]> {
    let mut payload = take_frame(&mut Take(frame))?;
    let length = saved.length.checked_sub(block.checked_mul(BLOCK_BYTES)?)?.min(BLOCK_BYTES);
    let is_this = (payload.u64()?, payload.u64()?) == (saved.generation, block);
    (is_this && payload.0.len() as u64 == length).then_some(payload.0)
}
