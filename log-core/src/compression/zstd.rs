//! zstd. It inflates in one call, since a stream would allocate the window that a frame asks for.

use alloc::vec::Vec;
use std::sync::Mutex;

use zstd_safe::zstd_sys::ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall;
use zstd_safe::{CCtx, DCtx};

use super::{Codec, InflateError};

pub(super) const CODEC: Codec = Codec { compress, inflate };

const LEVEL: i32 = 3;

/// Making a context costs more than a small batch does. A few are kept for the process, rather
/// than one for each thread, and nobody waits for one, so a fork cannot leave them stuck.
struct Contexts<T>([Mutex<Option<T>>; 4]);

static COMPRESSORS: Contexts<CCtx<'static>> = Contexts([const { Mutex::new(None) }; 4]);
static INFLATERS: Contexts<DCtx<'static>> = Contexts([const { Mutex::new(None) }; 4]);

impl<T: Default> Contexts<T> {
    fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        match self.0.iter().find_map(|slot| slot.try_lock().ok()) {
            Some(mut slot) => work(slot.get_or_insert_default()),
            None => work(&mut T::default()),
        }
    }
}

fn compress(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
    COMPRESSORS.with(|context| context.compress(&mut frame, bytes, LEVEL)).ok()?;
    out.extend_from_slice(&frame);
    Some(())
}

fn inflate(bytes: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut room = bytes.len().saturating_mul(32).max(256 << 10);
    loop {
        let mut out = Vec::with_capacity(room.min(limit));
        match INFLATERS.with(|context| context.decompress(&mut out, bytes)) {
            Ok(size) if size <= limit => return Ok(out),
            Err(code) if !zstd_safe::is_error_kind(code, ZSTD_error_dstSize_tooSmall) => {
                return Err(InflateError::Corrupt);
            }
            _ if room >= limit => return Err(InflateError::PastLimit),
            _ => room = room.saturating_mul(4),
        }
    }
}
