//! Snappy. librdkafka sends one raw block, and Java's client the framing of xerial's library: a
//! magic, two version numbers, then raw blocks that each follow their big-endian length.

use alloc::vec::Vec;

use super::{Codec, InflateError};
use crate::Take;

pub(super) const CODEC: Codec = Codec { compress, inflate };

const MAGIC: &[u8] = b"\x82SNAPPY\0";
const VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const BLOCK_BYTES: usize = 32 << 10;
/// The densest element takes three bytes to copy 64, so a block that claims more is lying.
const MAX_RATIO: usize = 22;

fn compress(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    out.extend(MAGIC.iter().chain(&VERSIONS));
    let mut encoder = snap::raw::Encoder::new();
    for block in bytes.chunks(BLOCK_BYTES) {
        let block = encoder.compress_vec(block).ok()?;
        out.extend((block.len() as u32).to_be_bytes());
        out.extend_from_slice(&block);
    }
    Some(())
}

fn inflate(bytes: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut out = Vec::new();
    let Some(framed) = bytes.strip_prefix(MAGIC) else {
        return inflate_block(bytes, limit, &mut out).map(|()| out);
    };
    let mut rest = Take(framed);
    // Java's client reads no version below 1, and would stop at this batch.
    let version = rest.u32().map(|it| it.swap_bytes().cast_signed());
    version.filter(|it| *it >= 1).and(rest.u32()).ok_or(InflateError::Corrupt)?;
    while !rest.0.is_empty() {
        let block = rest.u32().and_then(|length| rest.bytes(length.swap_bytes() as usize));
        inflate_block(block.ok_or(InflateError::Corrupt)?, limit, &mut out)?;
    }
    Ok(out)
}

fn inflate_block(block: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), InflateError> {
    let size = snap::raw::decompress_len(block).map_err(|_| InflateError::Corrupt)?;
    let start = out.len();
    if size > limit - start {
        return Err(InflateError::PastLimit);
    }
    if size > block.len().saturating_mul(MAX_RATIO) {
        return Err(InflateError::Corrupt);
    }
    out.resize(start + size, 0);
    let inflated = snap::raw::Decoder::new().decompress(block, &mut out[start..]);
    inflated.map(drop).map_err(|_| InflateError::Corrupt)
}
