//! Named, durable offsets. A name is all the handle that they need.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::log::{opened, tidelog_log};
use crate::pointer::{cleared, given, put, text};
use crate::reader::optional;
use crate::status::{guard, guard_some, release, tidelog_status};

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
        Ok(opened(log)?.cursor(name)?.offset()?.map(|at| put(offset, at)))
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
        opened(log)?.cursor(name)?.commit(offset)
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
        opened(log)?.cursor(name)?.commit_if(optional(expected), offset)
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
        opened(log)?.cursor(name)?.delete()
    })
}

/// A log's cursors at one moment, in order of name. Free it with tidelog_cursor_list_free.
pub struct tidelog_cursor_list {
    /// Each name ends in NUL.
    cursors: Vec<(String, u64)>,
    next: usize,
}

/// Lists every cursor.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_cursors(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_cursor_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, cursors) = (out?, opened(log)?.cursors()?);
        let cursors = cursors.into_iter().map(|(name, offset)| (name + "\0", offset.0)).collect();
        *out = Some(Box::new(tidelog_cursor_list { cursors, next: 0 }));
        Ok(())
    })
}

/// The next cursor, or TIDELOG_NONE after the last. `name` ends in NUL and lives as long as the
/// list. Its `length` matters only for a name with a NUL inside, which other languages can give.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_cursor_list_next(
    list: Option<&mut tidelog_cursor_list>,
    name: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard_some(|| {
        let list = given(list, "list")?;
        Ok(list.cursors.get(list.next).map(|(text, at)| {
            list.next += 1;
            put(name, text.as_ptr().cast::<c_char>());
            put(length, text.len() - 1);
            put(offset, *at);
        }))
    })
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_cursor_list_free(list: Option<Box<tidelog_cursor_list>>) {
    release(list);
}
