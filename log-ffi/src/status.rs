//! How a call ends: its status, and the thread's last failure. No panic gets past `guard`.

#![allow(dead_code, reason = "most statuses come from `ErrorKind::code`, and are named for C")]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tidelog::{Error, ErrorKind, Result};

use crate::entry::TIDELOG_NO_OFFSET;
use crate::logger;

/// How a call ended. 1 to 7 are also the exit codes of the `tidelog` command. Later versions may
/// add failures.
pub type tidelog_status = c_int;

/// Done.
pub const TIDELOG_OK: tidelog_status = 0;
/// No failure, but there is no such entry, checkpoint, cursor or producer.
pub const TIDELOG_NONE: tidelog_status = -1;
/// A call to the operating system failed.
pub const TIDELOG_IO: tidelog_status = 1;
/// An argument makes no sense.
pub const TIDELOG_INVALID_INPUT: tidelog_status = 2;
/// The offset is below the start of the log.
pub const TIDELOG_GONE: tidelog_status = 3;
/// Stored data is missing or fails its checksum.
pub const TIDELOG_DAMAGED: tidelog_status = 4;
/// Another writer has the directory.
pub const TIDELOG_LOCKED: tidelog_status = 5;
/// A cluster had no leader or quorum in time. Nothing was stored.
pub const TIDELOG_UNAVAILABLE: tidelog_status = 6;
/// The append may or may not have been stored.
pub const TIDELOG_OUTCOME_UNKNOWN: tidelog_status = 7;
/// The log was closed.
pub const TIDELOG_CLOSED: tidelog_status = 8;
/// A condition did not hold, or something stands in the way of the change.
pub const TIDELOG_CONFLICT: tidelog_status = 9;
/// The log no longer knows whether it has stored this numbered batch.
pub const TIDELOG_PRODUCER_EXPIRED: tidelog_status = 10;
/// An entry, key or batch is past its limit.
pub const TIDELOG_TOO_LARGE: tidelog_status = 11;
/// The directory holds no log, or the cluster has no such topic.
pub const TIDELOG_NOT_A_LOG: tidelog_status = 12;
/// The data or the peer is of a newer version.
pub const TIDELOG_UNSUPPORTED: tidelog_status = 13;
/// The handle may not write.
pub const TIDELOG_READ_ONLY: tidelog_status = 14;
/// Entries that this reader had seen were truncated.
pub const TIDELOG_TRUNCATED: tidelog_status = 15;
/// The handle was opened by the parent of this process.
pub const TIDELOG_FORKED: tidelog_status = 16;
/// The disk is full. Nothing was stored.
pub const TIDELOG_FULL: tidelog_status = 17;
/// The time given for a wait ran out.
pub const TIDELOG_TIMED_OUT: tidelog_status = 18;
/// A bug in tidelog. The call may or may not have taken effect. Free the handle.
pub const TIDELOG_INTERNAL: tidelog_status = 255;

struct Failure {
    message: CString,
    os_error: c_int,
    first_offset: u64,
}

thread_local!(static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) });

pub(crate) fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Makes `error` this thread's last failure.
#[cold]
pub(crate) fn report(error: &Error) -> tidelog_status {
    let failure = Failure {
        message: c_text(&error.to_string()),
        os_error: error.os_error().unwrap_or(0),
        first_offset: error.first_offset().map_or(TIDELOG_NO_OFFSET, u64::from),
    };
    // A thread that is ending has nowhere to keep it.
    let _ = LAST.try_with(|last| last.replace(Some(failure)));
    error.kind().code().into()
}

#[cold]
fn report_panic(panic: Box<dyn std::any::Any + Send>) -> tidelog_status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    report(&Error::new(ErrorKind::Io, format!("a bug in tidelog: {text}")));
    TIDELOG_INTERNAL
}

/// Runs the body of a function that may find nothing.
#[inline(always)]
pub(crate) fn guard_some(call: impl FnOnce() -> Result<Option<()>>) -> tidelog_status {
    match catch_unwind(AssertUnwindSafe(|| logger::check_outside().and_then(|()| call()))) {
        Ok(Ok(Some(()))) => TIDELOG_OK,
        Ok(Ok(None)) => TIDELOG_NONE,
        Ok(Err(error)) => report(&error),
        Err(panic) => report_panic(panic),
    }
}

/// Runs the body of a function.
#[inline(always)]
pub(crate) fn guard(call: impl FnOnce() -> Result<()>) -> tidelog_status {
    guard_some(|| call().map(Some))
}

/// Frees a handle. One that may not be freed here is leaked, which cannot deadlock.
pub(crate) fn release<T>(handle: T) {
    let handle = std::mem::ManuallyDrop::new(handle);
    guard(move || {
        drop(std::mem::ManuallyDrop::into_inner(handle));
        Ok(())
    });
}

fn last<T>(part: impl FnOnce(&Failure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().map(part)).ok().flatten()
}

/// What went wrong in this thread's last failed call, or "". The string is the library's, and
/// lives until the thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_error_message() -> *const c_char {
    last(|failure| failure.message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The errno behind this thread's last failure, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_error_errno() -> c_int {
    last(|failure| failure.os_error).unwrap_or(0)
}

/// Where the log starts, if this thread's last failure was TIDELOG_GONE; else TIDELOG_NO_OFFSET.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_error_first_offset() -> u64 {
    last(|failure| failure.first_offset).unwrap_or(TIDELOG_NO_OFFSET)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_error_has_its_status() {
        let named = [
            (ErrorKind::Io, TIDELOG_IO),
            (ErrorKind::InvalidInput, TIDELOG_INVALID_INPUT),
            (ErrorKind::Gone, TIDELOG_GONE),
            (ErrorKind::Damaged, TIDELOG_DAMAGED),
            (ErrorKind::Locked, TIDELOG_LOCKED),
            (ErrorKind::Unavailable, TIDELOG_UNAVAILABLE),
            (ErrorKind::OutcomeUnknown, TIDELOG_OUTCOME_UNKNOWN),
            (ErrorKind::Closed, TIDELOG_CLOSED),
            (ErrorKind::Conflict, TIDELOG_CONFLICT),
            (ErrorKind::ProducerExpired, TIDELOG_PRODUCER_EXPIRED),
            (ErrorKind::TooLarge, TIDELOG_TOO_LARGE),
            (ErrorKind::NotALog, TIDELOG_NOT_A_LOG),
            (ErrorKind::Unsupported, TIDELOG_UNSUPPORTED),
            (ErrorKind::ReadOnly, TIDELOG_READ_ONLY),
            (ErrorKind::Truncated, TIDELOG_TRUNCATED),
            (ErrorKind::Forked, TIDELOG_FORKED),
            (ErrorKind::Full, TIDELOG_FULL),
            (ErrorKind::TimedOut, TIDELOG_TIMED_OUT),
        ];
        assert_eq!(named.len(), (0..=u8::MAX).filter_map(ErrorKind::from_code).count());
        for (kind, status) in named {
            assert_eq!(guard(|| Err(Error::new(kind, "failed"))), status);
        }
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("a\0b")), TIDELOG_INTERNAL);
        let message = last(|failure| failure.message.clone());
        assert_eq!(message.as_deref(), Some(c"a bug in tidelog: a\\0b"));
    }
}
