//! gzip, of one member or several.

use alloc::vec::Vec;
use std::io::Write;

use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;

use super::stream::read_within;
use super::{Codec, InflateError};

pub(super) const CODEC: Codec = Codec { compress, inflate };

fn compress(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut encoder = GzEncoder::new(out, flate2::Compression::default());
    encoder.write_all(bytes).and_then(|()| encoder.try_finish()).ok()
}

fn inflate(bytes: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut out = Vec::new();
    read_within(MultiGzDecoder::new(bytes), limit, &mut out).map(|()| out)
}
