//! Everything that changes the log.
//!
//! A submit copies its batch into the queue under a short lock. Whoever first needs it durable
//! becomes the flusher, and writes and syncs the whole queue with no lock held. Changes of shape
//! (roll, cut, trim, swap) are made durable by one edit of the manifest.

mod allocate;
mod background;
mod cached_file;
mod claim;
mod close;
mod commit;
mod evict;
mod flush;
mod loose;
mod new_segment;
mod nonblocking;
mod queue;
mod recent;
mod reshape;
mod retry;
mod spare;
mod ticket;
mod waiters;
mod wakeups;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use background::{Background, RECHECK};
pub(crate) use cached_file::CachedFile;
pub(crate) use claim::{Claim, NewFile};
pub(crate) use commit::{ManifestFile, MarksFile};
pub(crate) use new_segment::NewSegment;
pub(crate) use queue::{Queue, Queued};
pub(crate) use reshape::Exclusive;
pub(crate) use spare::{Dropping, Removed};
pub use ticket::Ticket;
pub(crate) use wakeups::{TICK, Wakeups};

use crate::clean::Punching;
use crate::format::Producers;
use crate::locks::{Condvar, Mutex};

#[derive(Debug)]
pub(crate) struct Writer {
    pub claim: Arc<Claim>,
    pub queue: Mutex<Queue>,
    /// The queue's table of producers, for those who must not wait for the queue.
    pub producers: Arc<Mutex<Producers>>,
    pub recent: Mutex<recent::Recent>,
    pub background: Background,
    pub wakeups: Wakeups,
    pub punching: Punching,
    /// How many times appended entries have been synced.
    pub syncs: AtomicU64,
    /// Whether the holder of the queue's lock may be in a disk call.
    is_queue_on_disk: AtomicBool,
    /// Signals, under the queue's lock, that a flush has ended.
    flushed: Condvar,
    /// Signals, under the queue's lock, that the flush task has work.
    wanted: Condvar,
    /// Signals, under the queue's lock, that the batch which the flusher waits for has come.
    gathered: Condvar,
    /// Batches are numbered from 1 as they are queued. These say how many were, and are durable.
    submitted: AtomicU64,
    synced: AtomicU64,
    /// Both are `None` once the log is closed.
    manifest: Mutex<Option<ManifestFile>>,
    marks: Mutex<Option<MarksFile>>,
}

impl Writer {
    pub fn new(
        claim: Arc<Claim>,
        queue: Queue,
        manifest: ManifestFile,
        marks: MarksFile,
        wakeups: Wakeups,
    ) -> Self {
        Self {
            claim,
            producers: queue.producers.clone(),
            queue: Mutex::new(queue),
            is_queue_on_disk: AtomicBool::new(false),
            recent: Mutex::default(),
            background: Background::default(),
            wakeups,
            punching: Punching::default(),
            syncs: AtomicU64::new(0),
            flushed: Condvar::default(),
            wanted: Condvar::default(),
            gathered: Condvar::default(),
            submitted: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            manifest: Mutex::new(Some(manifest)),
            marks: Mutex::new(Some(marks)),
        }
    }
}
