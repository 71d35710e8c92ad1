//! One budget of open files for all logs of a process.
//!
//! A log keeps its own handles, so using one takes no shared lock. The cache only lists the logs
//! that have files open. When a log opens one more and the process is over budget, the logs that
//! have not been used lately are told to close theirs. That is the clock algorithm, over logs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::disk::{PerProcess, descriptor_limit, open_files};
use crate::locks::Mutex;

/// One call looks at no more logs than this, however many cannot close their files.
const MAX_STEPS: usize = 16;

static RING: PerProcess<Mutex<Ring>> = PerProcess::new();
static BUDGET: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Whether the process has opened a log of a family. It is then a node, and can spare more files.
static HAS_FAMILY: AtomicBool = AtomicBool::new(false);

/// Whether so many files are open that no more should be kept from the cache.
pub(crate) fn is_far_over_budget() -> bool {
    open_files() / 5 * 4 > BUDGET.load(Ordering::Relaxed)
}

/// The logs that have files open. The first is the next to be looked at.
#[derive(Default)]
struct Ring {
    handles: BTreeMap<u64, Arc<CacheHandle>>,
    last_key: u64,
}

impl Ring {
    fn push(&mut self, handle: Arc<CacheHandle>) {
        self.last_key += 1;
        handle.key.store(self.last_key, Ordering::SeqCst);
        self.handles.insert(self.last_key, handle);
    }
}

/// A log, as the cache sees it.
pub(crate) trait Evict: Send + Sync {
    /// Closes the files that are not in use, and calls [`CacheHandle::keep_listed`] if any are
    /// left. It may leave that to another thread, unless `at_once`.
    fn evict(&self, at_once: bool);
}

/// One log's place in the cache. Until it has joined, and after it has left, it does nothing.
#[derive(Debug, Default)]
pub(crate) struct CacheHandle {
    log: OnceLock<Weak<dyn Evict>>,
    /// Its key in the ring, or 0 if it is not listed. Changed only under the ring's lock.
    key: AtomicU64,
    has_left: AtomicBool,
    was_used: AtomicBool,
}

impl CacheHandle {
    pub fn join(self: &Arc<Self>, log: Weak<dyn Evict>, in_family: bool) {
        let budget = match HAS_FAMILY.fetch_or(in_family, Ordering::Relaxed) || in_family {
            true => (descriptor_limit() / 4).clamp(64, 16_384),
            false => (descriptor_limit() / 8).clamp(64, 1024),
        };
        BUDGET.store(budget, Ordering::Relaxed);
        self.log.get_or_init(|| log);
        self.note_open();
    }

    pub fn leave(&self) {
        if self.log.get().is_some() {
            let mut ring = RING.get().lock();
            self.has_left.store(true, Ordering::Relaxed);
            ring.handles.remove(&self.key.swap(0, Ordering::SeqCst));
        }
    }

    /// Spares the log's files the next time that it is looked at.
    #[inline]
    pub fn note_use(&self) {
        if !self.was_used.load(Ordering::Relaxed) {
            self.was_used.store(true, Ordering::Relaxed);
        }
    }

    pub fn keep_listed(self: &Arc<Self>) {
        if self.log.get().is_some() && self.key.load(Ordering::SeqCst) == 0 {
            let mut ring = RING.get().lock();
            if self.key.load(Ordering::SeqCst) == 0 && !self.has_left.load(Ordering::Relaxed) {
                ring.push(self.clone());
            }
        }
    }

    /// Says that the log has opened a file which it will keep, and makes room for that.
    pub fn note_open(self: &Arc<Self>) {
        self.note_use();
        self.keep_listed();
        let budget = BUDGET.load(Ordering::Relaxed);
        let excess = open_files().saturating_sub(budget);
        if excess == 0 || self.log.get().is_none() {
            return;
        }
        let (mut ring, mut unused) = (RING.get().lock(), Vec::new());
        for _ in 0..MAX_STEPS.min(ring.handles.len()) {
            let Some((_, handle)) = ring.handles.pop_first() else { break };
            if Arc::ptr_eq(&handle, self) || handle.was_used.swap(false, Ordering::Relaxed) {
                ring.push(handle);
                continue;
            }
            handle.key.store(0, Ordering::SeqCst);
            unused.push(handle);
            if unused.len() == excess {
                break;
            }
        }
        drop(ring);
        // Closing a file can wait for its disk, so it is left to the workers while they keep up.
        for log in unused.iter().filter_map(|handle| handle.log.get()?.upgrade()) {
            log.evict(excess > budget);
        }
    }
}
