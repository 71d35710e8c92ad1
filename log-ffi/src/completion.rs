//! Runs a log's completion callbacks, in order, on a thread that does nothing else.
//!
//! A ticket's waker runs on the thread that syncs or drives the network, where a callback that
//! used the log would wait for itself.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use tidelog::local::ForkGuard;
use tidelog::{Offset, Result};

use crate::entry::TIDELOG_NO_OFFSET;
use crate::pointer::Context;
use crate::status::{guard, tidelog_status};

/// Told how a submit ended: TIDELOG_OK once it is durable, with the offset of its first entry; or
/// a failure that tidelog_error_message explains, with TIDELOG_NO_OFFSET.
///
/// A log's callbacks run one at a time on a thread of its own, each thread's in the order of its
/// submits, perhaps before the submit has returned. They may use the log; a slow one delays only
/// later callbacks.
pub type tidelog_completion =
    Option<unsafe extern "C" fn(context: *mut c_void, status: tidelog_status, offset: u64)>;

/// `None` says that the log is being freed.
type Job = Option<Box<dyn FnOnce() + Send>>;

#[derive(Default)]
pub(crate) struct Completions {
    worker: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
    process: ForkGuard,
}

/// A callback with a running thread to call it on, so that queueing it cannot fail.
pub(crate) struct Pending {
    jobs: Sender<Job>,
    done: unsafe extern "C" fn(*mut c_void, tidelog_status, u64),
    context: Context,
}

fn work(jobs: &Receiver<Job>) {
    jobs.iter().map_while(|job| job).for_each(|job| job());
    // A callback may have submitted just before the log was closed.
    jobs.try_iter().flatten().for_each(|job| job());
}

impl Completions {
    fn worker(&self) -> MutexGuard<'_, Option<(Sender<Job>, JoinHandle<()>)>> {
        self.worker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn prepare(&self, done: tidelog_completion, context: Context) -> Result<Option<Pending>> {
        let Some(done) = done else { return Ok(None) };
        self.process.check()?;
        let mut worker = self.worker();
        if worker.is_none() {
            let (sender, jobs) = mpsc::channel();
            *worker =
                Some((sender, tidelog::local::spawn_thread("tidelog-done", move || work(&jobs))?));
        }
        Ok(worker.as_ref().map(|(jobs, _)| Pending { jobs: jobs.clone(), done, context }))
    }

    /// Waits for every callback, unless one of them is the caller. A log is closed first, but
    /// the appends of a topic or of one of its partitions go on to their end.
    pub fn finish(&self) {
        if self.process.is_forked() {
            return;
        }
        let Some((jobs, thread)) = self.worker().take() else { return };
        let _ = jobs.send(None);
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
        // One of the last callbacks may have started another thread, for a submit that then failed.
        self.finish();
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // Only a forked child has one left, and that thread is the parent's.
        std::mem::forget(std::mem::take(&mut self.worker));
    }
}

impl Pending {
    /// Calls back with what `wait` gives.
    pub fn after(self, wait: impl FnOnce() -> Result<Offset> + Send + 'static) {
        let Self { jobs, done, context } = self;
        let _ = jobs.send(Some(Box::new(move || {
            let mut offset = TIDELOG_NO_OFFSET;
            let status = guard(|| wait().map(|first| offset = first.0));
            // SAFETY: the caller gave this function for this context.
            unsafe { done(context.get(), status, offset) };
        })));
    }
}
