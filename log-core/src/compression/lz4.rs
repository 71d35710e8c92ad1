//! One LZ4 frame. It is written in independent blocks of 64 KiB, which every Kafka client reads.

use alloc::vec::Vec;
use std::io::Write;

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::stream::read_within;
use super::{Codec, InflateError};

pub(super) const CODEC: Codec = Codec { compress, inflate };

fn compress(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(bytes).ok()?;
    encoder.try_finish().ok()
}

fn inflate(mut bytes: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    // Java's client reads neither legacy frames nor linked blocks, and would stop at this batch.
    if !matches!(bytes, [] | [0x04, 0x22, 0x4d, 0x18, 0x60..0x80, ..]) {
        return Err(InflateError::Corrupt);
    }
    let mut out = Vec::new();
    read_within(FrameDecoder::new(&mut bytes), limit, &mut out)?;
    if bytes.is_empty() { Ok(out) } else { Err(InflateError::Corrupt) }
}
