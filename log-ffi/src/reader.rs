//! Reading in order and by offset, without a copy and, in order, without an allocation.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use tidelog::{Error, ErrorKind, Offset, Reader, Result};

use crate::entry::{Held, TIDELOG_NO_OFFSET, tidelog_bytes, tidelog_entry};
use crate::log::{opened, tidelog_log};
use crate::pointer::{cleared, given, put, room};
use crate::status::{guard, guard_some, invalid, release, tidelog_status};

/// Committed entries in order. Free it with tidelog_reader_free.
pub struct tidelog_reader {
    source: Reader,
    stop: Offset,
    current: Held,
    /// The source follows an error with one `None`, which C would take for the end.
    has_failed: bool,
}

impl tidelog_reader {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<*mut tidelog_entry>> {
        loop {
            match self.source.next_ref() {
                Some(Ok(entry)) => return Ok(Some(self.current.show(entry))),
                Some(Err(error)) => {
                    self.has_failed = true;
                    return Err(error);
                }
                None if std::mem::take(&mut self.has_failed) => {}
                None => return Ok(None),
            }
        }
    }
}

pub(crate) fn optional(offset: u64) -> Option<Offset> {
    (offset != TIDELOG_NO_OFFSET).then_some(Offset(offset))
}

/// Reads from offset `from` up to, but without, `to`. TIDELOG_NO_OFFSET stands for wherever the log
/// starts, and for no end. A `from` below the start of the log is TIDELOG_GONE.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_read(
    log: Option<&tidelog_log>,
    from: u64,
    to: u64,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_reader>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, stop) = (out?, Offset(to).min(Offset::MAX));
        let source = opened(log)?.read((optional(from), Some(stop)))?;
        let reader = tidelog_reader { source, stop, current: Held::empty(), has_failed: false };
        *out = Some(Box::new(reader));
        Ok(())
    })
}

/// Gives the next entry, or TIDELOG_NONE if there is none yet or the range has ended. The entry is
/// the reader's: it lives until the reader is asked for more entries or is freed, even if the
/// log is closed. After a failure it tries the same offset again, and so never skips damage.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_reader_next(
    reader: Option<&mut tidelog_reader>,
    entry: Option<&mut MaybeUninit<*const tidelog_entry>>,
) -> tidelog_status {
    guard_some(|| {
        let entry = given(entry, "entry")?.write(ptr::null());
        Ok(given(reader, "reader")?.next()?.map(|next| *entry = next))
    })
}

/// The fastest way to replay: gives the values of the next 1 to `capacity` entries, which have
/// consecutive offsets from `*first_offset` on. A tombstone's `data` is NULL. Fewer than `capacity`
/// does not mean the end. In all else, and in how long the bytes live, it is as tidelog_reader_next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_reader_next_values(
    reader: Option<&mut tidelog_reader>,
    values: *mut tidelog_bytes,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    first_offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard_some(|| {
        let (count, handle) = (given(count, "count")?.write(0), given(reader, "reader")?);
        // SAFETY: the header asks for room for `capacity` of them.
        let [head, rest @ ..] = (unsafe { room(values, capacity, "values") })? else {
            return Err(invalid("values must have room for at least one"));
        };
        let Some(first) = handle.next()? else { return Ok(None) };
        // SAFETY: `next` has just filled this entry.
        let tidelog_entry { offset, value, .. } = unsafe { first.read() };
        put(first_offset, offset);
        head.write(value);
        *count = 1 + handle.source.local().map_or(0, |reader| adjoining_values(reader, rest));
        Ok(Some(()))
    })
}

/// In a function of its own, the compiler knows that `values` is no part of `reader`.
#[inline(never)]
fn adjoining_values(
    reader: &mut tidelog::local::Reader,
    values: &mut [MaybeUninit<tidelog_bytes>],
) -> usize {
    for (count, value) in values.iter_mut().enumerate() {
        let Some(entry) = reader.next_adjoining() else { return count };
        value.write(tidelog_bytes::of(entry.value()));
    }
    values.len()
}

/// Tails the log: blocks until there is more to read. It gives TIDELOG_TIMED_OUT after `timeout_ms`,
/// which may be TIDELOG_FOREVER, and TIDELOG_NONE at the end of the range. A signal does not end
/// the wait; tidelog_close from another thread does.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_reader_wait(
    reader: Option<&mut tidelog_reader>,
    timeout_ms: u64,
) -> tidelog_status {
    guard_some(|| {
        let (handle, timeout) = (given(reader, "reader")?, Duration::from_millis(timeout_ms));
        if handle.source.wait(timeout)? {
            return Ok(Some(()));
        }
        if handle.source.next_offset() >= handle.stop {
            return Ok(None);
        }
        Err(Error::new(ErrorKind::TimedOut, format!("no entry came within {timeout_ms} ms")))
    })
}

/// The offset that it reads next, which is what to commit to a cursor. TIDELOG_NO_OFFSET for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_reader_next_offset(reader: Option<&tidelog_reader>) -> u64 {
    reader.map_or(TIDELOG_NO_OFFSET, |reader| reader.source.next_offset().0)
}

/// Frees the reader and its current entry.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_reader_free(reader: Option<Box<tidelog_reader>>) {
    release(reader);
}

/// The entry at `offset`, or TIDELOG_NONE if that is not committed or was compacted away. Free it
/// with tidelog_entry_free.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_get(
    log: Option<&tidelog_log>,
    offset: u64,
    out: Option<&mut MaybeUninit<*mut tidelog_entry>>,
) -> tidelog_status {
    guard_some(|| {
        let out = given(out, "out")?.write(ptr::null_mut());
        let offset = Offset(offset).min(Offset::MAX);
        Ok(opened(log)?.get(offset)?.map(|entry| *out = Held::boxed(entry)))
    })
}
