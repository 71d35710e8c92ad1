//! The handle on a log, be that a directory or a cluster: opening, closing and its offsets.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use tidelog::{Log, Result};

use crate::completion::Completions;
use crate::logger::silence_panics;
use crate::options::tidelog_options;
use crate::pointer::{cleared, given, path, put};
use crate::status::{guard, guard_some, invalid, tidelog_status};

/// A log in a directory, or a client of a cluster. Free it with tidelog_free.
pub struct tidelog_log {
    log: Log,
    pub(crate) completions: Completions,
    /// A node proposes through its log, which must stay open for as long as the node runs.
    belongs_to_node: bool,
}

impl tidelog_log {
    pub(crate) fn new(log: Log, belongs_to_node: bool) -> Self {
        Self { log, completions: Completions::default(), belongs_to_node }
    }

    fn close(&self) -> Result<()> {
        if self.belongs_to_node {
            return Err(invalid("this log belongs to a node: stop the node instead"));
        }
        self.log.close()
    }
}

/// The log behind a handle that must not be NULL.
#[inline]
pub(crate) fn opened(handle: Option<&tidelog_log>) -> Result<&Log> {
    Ok(&given(handle, "log")?.log)
}

/// The log, for what only a directory can do.
pub(crate) fn local<'a>(
    log: Option<&'a tidelog_log>,
    action: &str,
) -> Result<&'a tidelog::local::Log> {
    opened(log)?
        .local()
        .ok_or_else(|| invalid(format!("only a log from tidelog_open can {action}")))
}

/// Opens the log in `dir`, makes it if there is none, and recovers it after a crash. `options`
/// may be NULL. A directory has one writer at a time; another gets TIDELOG_LOCKED. A name that
/// looks like a network address is refused, unless it starts with "./".
///
/// With "s3://BUCKET/PREFIX" or "file:///PATH" as `dir`, it opens what that bucket holds of one
/// log, read-only. A cluster's partitions are at "/TOPIC/N" below its prefix.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_open(
    dir: *const c_char,
    options: Option<&tidelog_options>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_log>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        silence_panics();
        // SAFETY: the header asks for a string.
        let (out, dir) = (out?, unsafe { path(dir, "dir") }?);
        if dir.starts_with("tidelog:") {
            return Err(invalid(format!("{dir:?} names a cluster: use tidelog_connect")));
        }
        // Of a cluster's URL in capitals, this says that it is no directory.
        if !dir.to_str().is_some_and(tidelog::local::is_bucket_url) {
            tidelog::local::check_directory(dir)?;
        }
        let options = options.unwrap_or(&tidelog_options::default()).for_open()?;
        let log = tidelog::Options::new().local(options).open(dir)?;
        *out = Some(Box::new(tidelog_log::new(log, false)));
        Ok(())
    })
}

/// Connects to the cluster at "tidelog://HOST:PORT[,HOST:PORT...]", where one live member is
/// enough. `options` may be NULL. Calls follow the leader and retry across failovers, storing
/// nothing twice. Those marked "Local only" are TIDELOG_INVALID_INPUT. The log is the cluster's
/// default log; or, with "/TOPIC/N" after the addresses, that partition of a topic.
#[cfg(feature = "replication")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_connect(
    url: *const c_char,
    options: Option<&tidelog_options>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_log>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        silence_panics();
        // SAFETY: the header asks for a string.
        let (out, url) = (out?, unsafe { crate::pointer::text(url, "url") }?);
        let options = options.unwrap_or(&tidelog_options::default()).for_connect()?;
        let client = tidelog::cluster::blocking::Client::connect(url, options)?;
        *out = Some(Box::new(tidelog_log::new(client.into(), false)));
        Ok(())
    })
}

/// Closes the log, and leaves the handle valid. Calls on it and its readers, waiting ones too,
/// then give TIDELOG_CLOSED; entries stay valid. Closing again does nothing.
///
/// A local log first makes all that was submitted durable. A client does not wait, so its appends
/// in flight end as TIDELOG_OUTCOME_UNKNOWN: call tidelog_sync first.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_close(log: Option<&tidelog_log>) -> tidelog_status {
    guard(|| given(log, "log")?.close())
}

/// Closes the log, waits for its completion callbacks, and frees the handle. No other thread of
/// yours may be in a call on it: to end such calls, use tidelog_close and then join the threads.
/// Its readers, entries and checkpoints may be freed later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_free(log: *mut tidelog_log) {
    guard(|| {
        // SAFETY: it is null or a live handle. It is only shared, as callbacks may still use it.
        let Some(shared) = (unsafe { log.as_ref() }).filter(|log| !log.belongs_to_node) else {
            return Ok(());
        };
        if let Err(error) = shared.close() {
            tracing::error!("closing a log: {error}");
        }
        shared.completions.finish();
        // SAFETY: it came from a box, and now nobody else uses it.
        drop(unsafe { Box::from_raw(log) });
        Ok(())
    });
}

/// The first offset that can be read.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_first_offset(
    log: Option<&tidelog_log>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| opened(log)?.first_offset().map(|at| put(offset, at)))
}

/// Every entry below this offset is committed, and only those are read.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_high_watermark(
    log: Option<&tidelog_log>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| opened(log)?.high_watermark().map(|at| put(offset, at)))
}

/// The offset that the next entry gets.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_next_offset(
    log: Option<&tidelog_log>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| opened(log)?.next_offset().map(|at| put(offset, at)))
}

/// The offset of the first entry whose timestamp is `time` or later, in Unix milliseconds; or else
/// the high-water mark.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_offset_at(
    log: Option<&tidelog_log>,
    time: i64,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| opened(log)?.offset_at(time).map(|at| put(offset, at)))
}

/// The sequence number of the last batch from `producer`, or TIDELOG_NONE.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_last_sequence(
    log: Option<&tidelog_log>,
    producer: u64,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard_some(|| Ok(opened(log)?.last_sequence(producer)?.map(|last| put(sequence, last))))
}
