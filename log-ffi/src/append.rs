//! Appending, with the wait for durability now or later.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::batch::tidelog_batch;
use crate::completion::tidelog_completion;
use crate::log::{on, tidelog_log};
use crate::pointer::{Context, bytes, given, put};
use crate::status::{guard, tidelog_status};

/// Calls the submit `$method` of either kind of log, and queues the callback.
macro_rules! submit {
    ($log:ident.$method:ident($what:expr), $done:expr, $context:expr, $offset:expr) => {{
        let pending = given($log, "log")?.completions.prepare($done, Context::new($context))?;
        on!($log, log => {
            let ticket = log.$method($what)?;
            put($offset, ticket.offset());
            if let Some(pending) = pending {
                pending.after(move || ticket.wait());
            }
        }, {
            let ticket = log.$method($what)?;
            put($offset, crate::entry::TIDELOG_NO_OFFSET);
            if let Some(pending) = pending {
                pending.after(move || ticket.wait());
            }
        });
        Ok(())
    }};
}

/// Appends one entry, which is durable on return, and gives its offset. Threads that append at the
/// same time share one sync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_append(
    log: Option<&tidelog_log>,
    value: *const c_void,
    length: usize,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for `length` bytes.
        let value = unsafe { bytes(value, length, "value") }?;
        on!(log, log => log.append(value)).map(|at| put(offset, at))
    })
}

/// Appends a batch, whole or not at all, and gives the offset of its first entry; the others
/// follow without a gap. The batch is unchanged and still yours.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_append_batch(
    log: Option<&tidelog_log>,
    batch: Option<&tidelog_batch>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        let batch = &given(batch, "batch")?.0;
        on!(log, log => log.append_batch(batch)).map(|offsets| put(offset, offsets.start))
    })
}

/// Copies one entry into the queue, blocking only while that is full. It is durable once
/// tidelog_sync_to or `done` says so. `done` may be NULL; otherwise it is called exactly once if
/// this returns TIDELOG_OK, and never if not.
///
/// A local log gives the offset at once. A group gives TIDELOG_NO_OFFSET, and the offset to `done`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_submit(
    log: Option<&tidelog_log>,
    value: *const c_void,
    length: usize,
    done: tidelog_completion,
    context: *mut c_void,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for `length` bytes.
        let value = unsafe { bytes(value, length, "value") }?;
        submit!(log.submit(value), done, context, offset)
    })
}

/// As tidelog_submit, for a batch, which may be changed or freed on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_submit_batch(
    log: Option<&tidelog_log>,
    batch: Option<&tidelog_batch>,
    done: tidelog_completion,
    context: *mut c_void,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        let batch = &given(batch, "batch")?.0;
        submit!(log.submit_batch(batch), done, context, offset)
    })
}

/// Makes all that has been submitted durable. On a group it reports only how the last submit
/// ended: learn of the others by callback, or set TIDELOG_OPTION_STOP_ON_ERROR.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_sync(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| on!(log, log => log.sync()))
}

/// Makes the entry at `offset` and all before it durable, and returns at once if they are. Local
/// only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_sync_to(log: Option<&tidelog_log>, offset: u64) -> tidelog_status {
    guard(|| crate::log::local(log, "sync to an offset")?.sync_to(offset))
}
