//! Inflates through a decoder that is a reader.

use alloc::vec::Vec;
use std::io::Read;

use super::InflateError;

/// Appends all that `decoder` gives to `out`, which may grow to `limit`.
pub(super) fn read_within(
    decoder: impl Read,
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), InflateError> {
    let room = limit.saturating_sub(out.len()) as u64;
    decoder.take(room + 1).read_to_end(out).map_err(|_| InflateError::Corrupt)?;
    if out.len() <= limit { Ok(()) } else { Err(InflateError::PastLimit) }
}
