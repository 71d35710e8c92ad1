//! Appending, with the wait for durability now or later.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use tidelog::{Log, Result, Ticket};

use crate::batch::tidelog_batch;
use crate::completion::tidelog_completion;
use crate::entry::TIDELOG_NO_OFFSET;
use crate::log::{opened, tidelog_log};
use crate::pointer::{Context, bytes, given, put};
use crate::status::{guard, tidelog_status};

/// Makes a submit, gives its offset if that is known, and queues the callback.
#[inline]
fn submit(
    log: Option<&tidelog_log>,
    (done, context): (tidelog_completion, *mut c_void),
    offset: Option<&mut MaybeUninit<u64>>,
    submit: impl FnOnce(&Log) -> Result<Ticket>,
) -> Result<()> {
    let pending = given(log, "log")?.completions.prepare(done, Context::new(context))?;
    let ticket = submit(opened(log)?)?;
    put(offset, ticket.offsets().map_or(TIDELOG_NO_OFFSET, |offsets| offsets.start.0));
    if let Some(pending) = pending {
        pending.after(|| Ok(ticket.wait()?.start));
    }
    Ok(())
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
        opened(log)?.append(value).map(|at| put(offset, at))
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
        opened(log)?.append_batch(batch).map(|offsets| put(offset, offsets.start))
    })
}

/// Copies one entry into the queue, blocking only while that is full. It is durable once
/// tidelog_sync_to or `done` says so. `done` may be NULL; otherwise it is called exactly once if
/// this returns TIDELOG_OK, and never if not.
///
/// A local log gives the offset at once. A cluster gives TIDELOG_NO_OFFSET, and the offset to
/// `done`.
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
        submit(log, (done, context), offset, |log| log.submit(value))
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
        submit(log, (done, context), offset, |log| log.submit_batch(batch))
    })
}

/// Makes all that has been submitted durable. On a cluster it reports only how the last submit
/// ended: learn of the others by callback, or set TIDELOG_OPTION_STOP_ON_ERROR.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_sync(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| opened(log)?.sync())
}

/// Makes the entry at `offset` and all before it durable, and returns at once if they are. Local
/// only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_sync_to(log: Option<&tidelog_log>, offset: u64) -> tidelog_status {
    guard(|| crate::log::local(log, "sync to an offset")?.sync_to(offset))
}
