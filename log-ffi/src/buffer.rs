//! Bytes of any length that pass between a state machine and its node.

use std::ffi::c_void;

use tidelog::{Error, ErrorKind};

use crate::entry::tidelog_bytes;
use crate::pointer::{bytes, given};
use crate::status::{guard, release, tidelog_status};

/// Bytes that can grow. Free one from tidelog_buffer_new with tidelog_buffer_free; one that a
/// callback is given is the library's, and lives until the callback returns.
#[derive(Default)]
pub struct tidelog_buffer {
    pub(crate) bytes: Vec<u8>,
    /// After a failed append the bytes have a hole, and must not be taken for a state.
    pub(crate) failure: Option<Error>,
}

/// An empty buffer. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_buffer_new() -> Box<tidelog_buffer> {
    Box::default()
}

/// Copies bytes, which are not its own, to its end. If this fails, so does the callback that was
/// given the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_buffer_append(
    buffer: Option<&mut tidelog_buffer>,
    data: *const c_void,
    length: usize,
) -> tidelog_status {
    guard(|| {
        let buffer = given(buffer, "buffer")?;
        // SAFETY: the header asks for `length` bytes.
        let appended = unsafe { bytes(data, length, "data") }.and_then(|data| {
            buffer.bytes.try_reserve(length).map_err(|cause| Error::new(ErrorKind::Io, cause))?;
            buffer.bytes.extend_from_slice(data);
            Ok(())
        });
        appended.inspect_err(|error| buffer.failure = Some(error.clone()))
    })
}

/// Its bytes, which live until it is changed or freed. Empty for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_buffer_bytes(buffer: Option<&tidelog_buffer>) -> tidelog_bytes {
    tidelog_bytes::of(buffer.map(|buffer| buffer.bytes.as_slice()))
}

/// Frees the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_buffer_free(buffer: Option<Box<tidelog_buffer>>) {
    release(buffer);
}
