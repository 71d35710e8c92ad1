//! The async readers that wait at the end of a log. Each is woken once, when it has cause to look
//! again, and is forgotten when its reader goes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Instant;

use log_core::Offset;

use super::{ReadLimit, Segments};
use crate::dir::poll_pause;
use crate::locks::Mutex;
use crate::{Result, spawn_thread};

/// Where a reader stands, and as of which revision of the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReaderPlace {
    pub next: Offset,
    pub read_limit: ReadLimit,
    pub revision: u64,
}

#[derive(Debug, Default)]
pub(super) struct Wakers {
    state: Mutex<State>,
    /// Whether a reader of uncommitted entries waits. Every submit asks, so it takes no lock.
    awaits_submit: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    waiting: BTreeMap<u64, (ReaderPlace, Waker)>,
    next_id: u64,
    /// Whether a thread watches the directory for them.
    is_polling: bool,
}

impl Wakers {
    #[inline]
    pub fn awaits_submit(&self) -> bool {
        self.awaits_submit.load(Ordering::Relaxed)
    }

    pub fn wake_if(&self, mut is_due: impl FnMut(&ReaderPlace) -> bool) {
        let (mut state, mut due, mut awaits_submit) = (self.state.lock(), Vec::new(), false);
        state.waiting.retain(|_, (place, waker)| {
            if is_due(place) {
                due.push(std::mem::replace(waker, Waker::noop().clone()));
                return false;
            }
            awaits_submit |= place.read_limit == ReadLimit::Written;
            true
        });
        self.awaits_submit.store(awaits_submit, Ordering::Relaxed);
        // A waker may own a reader, whose drop takes this lock.
        drop(state);
        due.into_iter().for_each(Waker::wake);
    }
}

/// One reader's wait. Dropping it withdraws the waker.
#[derive(Debug)]
pub(crate) struct Registration {
    segments: Arc<Segments>,
    id: u64,
}

impl Registration {
    /// The caller must look at the log once more afterwards: a change before this wakes nobody.
    pub fn new(segments: &Arc<Segments>, place: ReaderPlace, waker: &Waker) -> Result<Self> {
        let (wakers, waker) = (&segments.wakers, waker.clone());
        let mut state = wakers.state.lock();
        if segments.writer_lock().is_none() && !state.is_polling {
            let segments = segments.clone();
            spawn_thread("tidelog-tail", move || poll_directory(&segments))?;
            state.is_polling = true;
        }
        if place.read_limit == ReadLimit::Written {
            wakers.awaits_submit.store(true, Ordering::Relaxed);
        }
        let id = state.next_id;
        state.next_id += 1;
        state.waiting.insert(id, (place, waker));
        Ok(Self { segments: segments.clone(), id })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // In a forked child, a thread that is no longer there may hold the lock.
        if !self.segments.process.is_forked() {
            let withdrawn = self.segments.wakers.state.lock().waiting.remove(&self.id);
            drop(withdrawn);
        }
    }
}

/// A read-only log learns of its writer's progress only from the directory. One thread looks there
/// for all its readers, for as long as any waits, so that their executors can sleep.
fn poll_directory(segments: &Segments) {
    let start = Instant::now();
    loop {
        std::thread::sleep(poll_pause(start));
        // Catching up wakes those who have news. After an error, each reader meets it for itself.
        if segments.current().is_err() {
            segments.wakers.wake_if(|_| true);
        }
        let mut state = segments.wakers.state.lock();
        if state.waiting.is_empty() {
            state.is_polling = false;
            return;
        }
    }
}
