//! The application's state at an offset, written and read in pieces.

use std::ffi::c_void;
use std::io::Write;
use std::mem::MaybeUninit;

use tidelog::Error;
use tidelog::local::{Checkpoint, CheckpointWriter};

use crate::entry::TIDELOG_NO_OFFSET;
use crate::log::{local, tidelog_log};
use crate::pointer::{bytes, cleared, copy_out, given, put};
use crate::status::{guard, guard_some, release, tidelog_status};

/// A checkpoint that is being written. tidelog_checkpoint_commit or tidelog_checkpoint_abort
/// frees it.
pub struct tidelog_checkpoint_writer {
    writer: CheckpointWriter,
    /// After a failed write the state has a hole, and must not be installed.
    failure: Option<Error>,
}

/// An installed checkpoint, readable even after newer ones have replaced it. Free it with
/// tidelog_checkpoint_free.
pub struct tidelog_checkpoint(Checkpoint);

/// Starts a checkpoint of your state after every entry below `offset`. Local only: a node takes
/// its own.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_begin(
    log: Option<&tidelog_log>,
    offset: u64,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_checkpoint_writer>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, writer) = (out?, local(log, "take a checkpoint")?.checkpoint(offset)?);
        *out = Some(Box::new(tidelog_checkpoint_writer { writer, failure: None }));
        Ok(())
    })
}

/// Adds bytes to the state. Once this has failed, so does the commit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_checkpoint_write(
    writer: Option<&mut tidelog_checkpoint_writer>,
    data: *const c_void,
    length: usize,
) -> tidelog_status {
    guard(|| {
        let handle = given(writer, "writer")?;
        // SAFETY: the header asks for `length` bytes.
        unsafe { bytes(data, length, "data") }
            .and_then(|data| Ok(handle.writer.write_all(data)?))
            .inspect_err(|error| handle.failure = Some(error.clone()))
    })
}

/// Installs the checkpoint, atomically and durably. It frees the writer, even if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_commit(
    writer: Option<Box<tidelog_checkpoint_writer>>,
) -> tidelog_status {
    guard(|| {
        let handle = *given(writer, "writer")?;
        handle.failure.map_or_else(|| handle.writer.commit(), Err)
    })
}

/// Frees the writer, and installs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_abort(writer: Option<Box<tidelog_checkpoint_writer>>) {
    release(writer);
}

/// The newest checkpoint that is whole, or TIDELOG_NONE if none was ever taken. Local only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_latest_checkpoint(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_checkpoint>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard_some(|| {
        let (out, latest) = (out?, local(log, "read a checkpoint")?.latest_checkpoint()?);
        Ok(latest.map(|latest| *out = Some(Box::new(tidelog_checkpoint(latest)))))
    })
}

/// The offset to replay from. TIDELOG_NO_OFFSET for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_offset(checkpoint: Option<&tidelog_checkpoint>) -> u64 {
    checkpoint.map_or(TIDELOG_NO_OFFSET, |checkpoint| checkpoint.0.offset().0)
}

/// The size of the state in bytes. 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_size(checkpoint: Option<&tidelog_checkpoint>) -> u64 {
    checkpoint.map_or(0, |checkpoint| checkpoint.0.size())
}

/// Copies the state from `position` on into `buffer`, and gives the `length` copied. That is less
/// than `capacity` only at the end of the state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_checkpoint_read(
    checkpoint: Option<&tidelog_checkpoint>,
    position: u64,
    buffer: *mut c_void,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
) -> tidelog_status {
    guard(|| {
        let checkpoint = &given(checkpoint, "checkpoint")?.0;
        // SAFETY: the header asks for room for `capacity` bytes.
        unsafe { copy_out(buffer, capacity, |room| checkpoint.read_at(position, room)) }
            .map(|copied| put(length, copied))
    })
}

/// Frees the handle. The checkpoint stays installed.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_checkpoint_free(checkpoint: Option<Box<tidelog_checkpoint>>) {
    release(checkpoint);
}
