//! Named, durable offsets. A name is all the handle that they need.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::log::{on, tidelog_log};
use crate::pointer::{put, text};
use crate::reader::optional;
use crate::status::{guard, guard_some, tidelog_status};

/// Where the cursor `name` stands, or TIDELOG_NONE if it was never committed. A cursor is the
/// offset of the next entry that a consumer needs. Reading never moves it, and retention keeps
/// what it has not reached. A name has 1 to 80 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_cursor_offset(
    log: Option<&tidelog_log>,
    name: *const c_char,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard_some(|| {
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name") }?;
        Ok(on!(log, log => log.cursor(name)?.offset())?.map(|at| put(offset, at)))
    })
}

/// Moves the cursor, durably, to any offset up to the high-water mark.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_cursor_commit(
    log: Option<&tidelog_log>,
    name: *const c_char,
    offset: u64,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name") }?;
        on!(log, log => log.cursor(name)?.commit(offset))
    })
}

/// Moves the cursor if it stands at `expected`, where TIDELOG_NO_OFFSET means that it does not
/// exist. Otherwise TIDELOG_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_cursor_commit_if(
    log: Option<&tidelog_log>,
    name: *const c_char,
    expected: u64,
    offset: u64,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name") }?;
        on!(log, log => log.cursor(name)?.commit_if(optional(expected), offset))
    })
}

/// Removes the cursor, so that it no longer holds retention back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_cursor_delete(
    log: Option<&tidelog_log>,
    name: *const c_char,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name") }?;
        on!(log, log => log.cursor(name)?.delete())
    })
}
