//! The threads that wait on behalf of a directory's async callers, whose executor is unknown.
//!
//! A thread lasts only while it has work, and holds no handle on the log once it has answered. So
//! a log that is idle or used only by blocking calls has none, and dropping a log frees its
//! directory at once.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use crate::{Result, local};

/// More than one, so that a long call does not hold up the others.
const MAX_THREADS: usize = 4;

#[derive(Default)]
pub(crate) struct Helpers(Mutex<State>);

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    /// How many threads are taking jobs.
    threads: usize,
}

impl std::fmt::Debug for Helpers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Helpers").finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Helpers {
    /// Makes a blocking call on `log`, away from the caller's thread.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        log: &local::Log,
        call: impl FnOnce(&local::Log) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A forked child lacks the threads that are counted here. Its calls fail without a wait.
        if log.check().is_err_and(|error| error.kind() == crate::ErrorKind::Forked) {
            return call(log);
        }
        let log = log.clone();
        self.run(move || call(&log)).await
    }

    /// Does `work` on a helper thread. A panic in it goes on in the caller.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let answer = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let reply = answer.clone();
        self.push(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(work));
            let (_, waker) =
                std::mem::replace(&mut *lock(&reply), (Some(outcome), Waker::noop().clone()));
            waker.wake();
        }))?;
        let outcome = poll_fn(|context| {
            let (outcome, waker) = &mut *lock(&answer);
            waker.clone_from(context.waker());
            outcome.take().map_or(Poll::Pending, Poll::Ready)
        });
        outcome.await.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn push(self: &Arc<Self>, job: Box<dyn FnOnce() + Send>) -> Result<()> {
        let mut state = lock(&self.0);
        if state.threads < MAX_THREADS {
            let helpers = self.clone();
            local::spawn_thread("tidelog-call", move || {
                while let Some(job) = helpers.next_job() {
                    job();
                }
            })?;
            state.threads += 1;
        }
        state.jobs.push_back(job);
        Ok(())
    }

    /// After `None` the calling thread no longer counts, and must end.
    fn next_job(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut state = lock(&self.0);
        let job = state.jobs.pop_front();
        state.threads -= usize::from(job.is_none());
        job
    }
}
