//! Entries that are stored together, and the conditions on storing them.

use std::ffi::c_void;

use tidelog::{Batch, Offset, Producer, Record, Result};

use crate::entry::{tidelog_bytes, tidelog_header};
use crate::pointer::{array, bytes, given, sized};
use crate::status::{guard, invalid, release, tidelog_status};

/// A flag of a record: it has no value, and says that its key is deleted.
pub const TIDELOG_RECORD_TOMBSTONE: u64 = 1;
/// A flag of a record: its `timestamp` is set.
pub const TIDELOG_RECORD_TIMESTAMP: u64 = 2;

/// An entry to append, with more than a value. Zero it, then set `size` and what you need.
#[repr(C)]
pub struct tidelog_record {
    /// sizeof(tidelog_record), which lets later versions add fields.
    pub size: usize,
    /// Any of TIDELOG_RECORD_*.
    pub flags: u64,
    /// Unix milliseconds.
    pub timestamp: i64,
    /// With `data` NULL it has no key. Compaction keeps the newest entry of each key.
    pub key: tidelog_bytes,
    pub value: tidelog_bytes,
    pub headers: *const tidelog_header,
    pub header_count: usize,
}

/// Entries that survive a crash together or not at all. Free it with tidelog_batch_free.
pub struct tidelog_batch(pub(crate) Batch);

fn change(batch: Option<&mut tidelog_batch>, edit: impl FnOnce(&mut Batch)) -> tidelog_status {
    guard(|| given(batch, "batch").map(|batch| edit(&mut batch.0)))
}

/// Calls `take` with the record that C has described.
///
/// # Safety
/// `record` is null or has `size` bytes, and every pointer in it is null or valid for its length.
pub(crate) unsafe fn with_record<T>(
    record: *const tidelog_record,
    take: impl FnOnce(Record<'_>) -> T,
) -> Result<T> {
    // SAFETY: the caller's promise.
    let given = unsafe { sized(record, "record") }?;
    if given.flags & !(TIDELOG_RECORD_TOMBSTONE | TIDELOG_RECORD_TIMESTAMP) != 0 {
        return Err(invalid(format!("the record has unknown flags: {:#x}", given.flags)));
    }
    // SAFETY: the caller's promise.
    let read = |part: tidelog_bytes, name| unsafe { bytes(part.data, part.length, name) };
    // SAFETY: the caller's promise.
    let headers = unsafe { array(given.headers, given.header_count, "headers") }?.iter();
    let headers = headers.map(|it| Ok((read(it.name, "name")?, read(it.value, "value")?)));
    let headers = headers.collect::<Result<Vec<_>>>()?;
    let (key, value) = (read(given.key, "key")?, read(given.value, "value")?);
    let record = match (given.flags & TIDELOG_RECORD_TOMBSTONE != 0, !given.key.data.is_null()) {
        (true, true) if value.is_empty() => Record::tombstone(key),
        (true, _) => return Err(invalid("a tombstone has a key and no value")),
        (false, true) => Record::new(value).key(key),
        (false, false) => Record::new(value),
    };
    let timed = given.flags & TIDELOG_RECORD_TIMESTAMP != 0;
    Ok(take(if timed { record.timestamp(given.timestamp) } else { record }.headers(&headers)))
}

/// An empty batch. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_batch_new() -> Box<tidelog_batch> {
    Box::new(tidelog_batch(Batch::new()))
}

/// Copies in an entry that has only a value. The log's limits are checked at the append.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_batch_push(
    batch: Option<&mut tidelog_batch>,
    value: *const c_void,
    length: usize,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for `length` bytes.
        given(batch, "batch")?.0.push(unsafe { bytes(value, length, "value") }?);
        Ok(())
    })
}

/// Copies in an entry with a key, headers or a timestamp, or a tombstone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_batch_push_record(
    batch: Option<&mut tidelog_batch>,
    record: *const tidelog_record,
) -> tidelog_status {
    guard(|| {
        let batch = &mut given(batch, "batch")?.0;
        // SAFETY: the header asks for a record of `size` bytes whose pointers are valid.
        unsafe { with_record(record, |record| batch.push(record)) }
    })
}

/// Makes the append idempotent: a retry is stored once, and gives the first offset. `producer` is
/// any number that no other writer uses, and `sequence` rises by one with each of its batches.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_batch_set_producer(
    batch: Option<&mut tidelog_batch>,
    producer: u64,
    sequence: u64,
) -> tidelog_status {
    change(batch, |batch| batch.set_producer(Producer { id: producer, sequence }))
}

/// Makes the append conditional: TIDELOG_CONFLICT unless the batch would start at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_batch_set_if_next_offset(
    batch: Option<&mut tidelog_batch>,
    offset: u64,
) -> tidelog_status {
    match offset {
        // A batch keeps this value for "no condition", which the caller did not ask for.
        u64::MAX => guard(|| Err(invalid("a condition needs an offset, not TIDELOG_NO_OFFSET"))),
        _ => change(batch, |batch| batch.set_if_next_offset(Offset(offset))),
    }
}

/// Removes the entries, the producer and the condition, and keeps the memory.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_batch_clear(batch: Option<&mut tidelog_batch>) -> tidelog_status {
    change(batch, Batch::clear)
}

/// Frees the batch.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_batch_free(batch: Option<Box<tidelog_batch>>) {
    release(batch);
}
