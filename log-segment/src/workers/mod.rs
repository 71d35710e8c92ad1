//! The threads that all logs of a process share.
//!
//! A log registers a [`Task`] for each kind of background work. The pool starts with the first task
//! and is joined with the last, so a process without an open log has none of our threads. A forked
//! child starts a pool of its own.

mod pool;
mod schedule;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pool::WorkerPool;
pub(crate) use schedule::Priority;
use schedule::TaskId;

use crate::disk::PerProcess;
use crate::locks::Mutex;

static POOL: PerProcess<Mutex<Option<Arc<WorkerPool>>>> = PerProcess::new();

/// Work that runs on a shared thread when it is asked to, and never twice at once. Until it is
/// started, and after it is stopped, asking does nothing.
#[derive(Debug, Default)]
pub(crate) struct Task(OnceLock<(Arc<WorkerPool>, TaskId)>);

impl Task {
    /// Registers `work`, which returns how soon it wants to run again, if at all.
    pub fn start(
        &self,
        priority: Priority,
        work: impl Fn() -> Option<Duration> + Send + Sync + 'static,
    ) -> io::Result<()> {
        let mut current = POOL.get().lock();
        let pool = match &*current {
            Some(pool) => pool,
            None => current.insert(WorkerPool::start()?),
        };
        self.0.get_or_init(|| (pool.clone(), pool.add(priority, Arc::new(work))));
        Ok(())
    }

    pub fn is_started(&self) -> bool {
        self.0.get().is_some()
    }

    /// Has it run after `delay`, unless it is due earlier. If it is running, it runs once more.
    pub fn run_in(&self, delay: Duration) {
        if let Some((pool, id)) = self.0.get() {
            pool.run_in(*id, delay);
        }
    }

    pub fn run_now(&self) {
        self.run_in(Duration::ZERO);
    }

    /// Whether other tasks are waiting for a thread.
    pub fn is_pool_busy(&self) -> bool {
        self.0.get().is_some_and(|(pool, _)| pool.has_backlog())
    }

    /// Drops the work. It first waits for a run to end, unless it is called from within that run.
    pub fn stop(&self) {
        let Some((pool, id)) = self.0.get() else { return };
        pool.remove(*id);
        let unused = POOL.get().lock().take_if(|pool| pool.is_unused());
        if let Some(pool) = unused {
            pool.shut_down();
        }
    }
}

/// A task that runs a fixed time after a change. Setting it again meanwhile costs one load, so an
/// append can afford to.
///
/// No change is missed as long as it is made under a lock before [`Self::set`], and the task takes
/// that lock after [`Self::clear`].
#[derive(Debug)]
pub(crate) struct Timer {
    pub task: Task,
    delay: Duration,
    is_set: AtomicBool,
}

impl Timer {
    pub fn new(delay: Duration) -> Self {
        Self { task: Task::default(), delay, is_set: AtomicBool::new(false) }
    }

    #[inline]
    pub fn set(&self) {
        if !self.is_set.load(Ordering::SeqCst) && !self.is_set.swap(true, Ordering::SeqCst) {
            self.task.run_in(self.delay);
        }
    }

    /// The task calls this before it looks for changes.
    pub fn clear(&self) {
        self.is_set.store(false, Ordering::SeqCst);
    }
}
