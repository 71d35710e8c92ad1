//! The [`Appender`]: everything that changes the end of the log.
//!
//! A submit copies its batch into the queue under a short lock. Whoever first needs it durable
//! becomes the flusher, and writes and syncs the whole queue with no lock held. A roll, a cut or a
//! new epoch first drains the queue, and is then committed by one edit of the manifest.

mod allocate;
mod close;
mod evict;
mod exclusive;
mod flush;
mod flusher;
mod journaled;
mod nonblocking;
mod open_batch;
mod queue;
mod resume;
mod retry;
mod submit;
mod tail_cache;
mod ticket;
mod waiters;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard};

use bytes::Bytes;
pub(crate) use exclusive::Exclusive;
pub use journaled::Staged;
use log_core::Offset;
use queue::Queue;
pub(crate) use submit::Queued;
use tail_cache::TailCache;
pub use ticket::Ticket;

use crate::Result;
use crate::files::WriterLock;
use crate::format::{Producers, Segment};
use crate::locks::{Condvar, Mutex};
use crate::manifest::{Manifest, ManifestFile, MarksFile};
use crate::segments::{OpenSegment, Segments};
use crate::wakeups::Wakeups;

#[derive(Debug)]
pub(crate) struct Appender {
    pub segments: Arc<Segments>,
    pub manifest: Manifest,
    pub writer_lock: Arc<WriterLock>,
    pub wakeups: Arc<Wakeups>,
    queue: Mutex<Queue>,
    /// The queue's table of producers, for those who must not wait for the queue.
    producers: Arc<Mutex<Producers>>,
    tail_cache: Mutex<TailCache>,
    /// How many times appended entries have been synced.
    syncs: AtomicU64,
    /// Whether the holder of the queue's lock may be in a disk call.
    is_queue_in_disk_call: AtomicBool,
    /// Signals, under the queue's lock, that a flush has ended.
    flush_ended: Condvar,
    /// Signals, under the queue's lock, that the flush task has work.
    flush_requested: Condvar,
    /// Signals, under the queue's lock, that the group which the flusher waits for is complete.
    group_complete: Condvar,
    /// Batches are numbered from 1 as they are queued. These say how many were, and are durable.
    submitted: AtomicU64,
    synced: AtomicU64,
}

impl Appender {
    /// `active` is the active segment, open for writing. [`Self::resume`] comes before any append.
    pub fn new(
        segments: Arc<Segments>,
        writer_lock: Arc<WriterLock>,
        active: Arc<OpenSegment>,
        manifest: ManifestFile,
        marks: MarksFile,
    ) -> Self {
        segments.set_active(Some(active.clone()));
        let queue = Queue::new(&segments.state().layout, active, Producers::new(0, Offset(0)));
        let wakeups = Arc::new(Wakeups::new(segments.options.sync_mode));
        Self {
            manifest: Manifest::new(
                segments.clone(),
                writer_lock.clone(),
                wakeups.clone(),
                manifest,
                marks,
            ),
            segments,
            writer_lock,
            wakeups,
            producers: queue.producers.clone(),
            queue: Mutex::new(queue),
            tail_cache: Mutex::default(),
            syncs: AtomicU64::new(0),
            is_queue_in_disk_call: AtomicBool::new(false),
            flush_ended: Condvar::default(),
            flush_requested: Condvar::default(),
            group_complete: Condvar::default(),
            submitted: AtomicU64::new(0),
            synced: AtomicU64::new(0),
        }
    }

    /// Fails if the log is closed, belongs to the parent process, or has had a write fail.
    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        self.segments.check()?;
        self.writer_lock.check()
    }

    /// The table of producers, with all that is queued. Hold it only for a look.
    pub fn producers(&self) -> MutexGuard<'_, Producers> {
        self.producers.lock()
    }

    /// The batches at `offsets` and where they end, if memory still holds the first.
    pub fn cached_batches(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
    ) -> Option<(Vec<Bytes>, Offset)> {
        self.tail_cache.lock().get(offsets, max_bytes)
    }

    /// Lets go of the cached batches below `offset`.
    pub fn uncache_below(&self, offset: Offset) {
        self.tail_cache.lock().drop_below(offset);
    }

    /// The active segment, with all that is queued.
    pub fn tail(&self) -> Segment {
        self.queue.lock().tail
    }

    pub fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}
