//! Removing or packing entries, and checking those that stay.

use std::mem::MaybeUninit;

use tidelog::Error;

use crate::log::{local, opened, tidelog_log};
use crate::pointer::put;
use crate::status::{guard, tidelog_status};

/// Makes `offset` the first of the log, and deletes the segments wholly below it. It passes
/// cursors, but not the high-water mark or the newest checkpoint.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_trim_before(log: Option<&tidelog_log>, offset: u64) -> tidelog_status {
    guard(|| opened(log)?.trim_before(offset))
}

/// Removes the entries from `offset` on. It refuses to pass a checkpoint or a cursor. Local only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_truncate_from(log: Option<&tidelog_log>, offset: u64) -> tidelog_status {
    guard(|| local(log, "be truncated")?.truncate_from(offset))
}

/// Keeps only the newest entry of each key, now. Offsets do not change. Local only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_compact(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| local(log, "be compacted on demand")?.compact())
}

/// Seals the last segment and compresses all that the log holds, now, whatever its setting. Local
/// only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_pack(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| local(log, "be packed on demand")?.pack())
}

/// Publishes the cursors and all that is committed to the log's bucket now, and drops from the disk
/// what its limits allow. Local only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_publish(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| local(log, "be published on demand")?.publish())
}

/// Checks every entry, checkpoint and cursor, and gives the number of `entries` that are whole.
/// With TIDELOG_DAMAGED, the message names the first damage. Local only.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_verify(
    log: Option<&tidelog_log>,
    entries: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        let verified = local(log, "be verified")?.verify()?;
        put(entries, verified.entries);
        verified.damage.into_iter().next().map(Error::damaged).map_or(Ok(()), Err)
    })
}
