//! Runs the schedule: workers that come and go, and one timer thread.
//!
//! The timer thread runs no task, so no disk can block it. It starts workers while tasks wait, and
//! does not count those that are blocked. So a hung disk or a long compaction takes up one thread,
//! and delays other logs by [`BLOCKED_AFTER`] at most.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};
use std::thread::{self, JoinHandle, Thread, ThreadId};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::schedule::{Priority, Schedule, TaskId, Work};
use crate::locks::{Condvar, Mutex};
use crate::spawn::spawn_thread;

/// How many workers there may be, besides those that are blocked.
const MAX_UNBLOCKED: usize = 16;
/// A worker counts as blocked once it has been in one task for this long.
const BLOCKED_AFTER: Duration = Duration::from_millis(10);
/// A worker ends after this long without a task, unless it is the last.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct WorkerPool {
    state: Mutex<PoolState>,
    /// Whether any task is ready, for those who must not take the lock.
    has_backlog: AtomicBool,
    /// Tells the timer thread to look at the schedule again.
    rescheduled: Condvar,
    /// Tells [`Self::remove`] that a run has ended.
    run_ended: Condvar,
}

#[derive(Default)]
struct PoolState {
    schedule: Schedule,
    /// All workers: those that run a task, those that are idle, and those about to look for one.
    workers: usize,
    runs: Vec<Run>,
    /// The last is woken first, so that the workers which are not needed stay idle and end.
    idle: Vec<Thread>,
    worker_handles: Vec<JoinHandle<()>>,
    timer_handle: Option<JoinHandle<()>>,
    /// How many threads wait for `run_ended`.
    removers: usize,
    is_shut_down: bool,
}

struct Run {
    task: TaskId,
    thread: ThreadId,
    since: Instant,
}

impl PoolState {
    /// How many ready tasks no worker is about to take.
    fn unserved(&self) -> usize {
        self.schedule.ready_count().saturating_sub(self.workers - self.runs.len() - self.idle.len())
    }

    fn may_grow(&self, now: Instant) -> bool {
        let blocked = self.runs.iter().filter(|run| now - run.since >= BLOCKED_AFTER).count();
        self.workers - blocked < MAX_UNBLOCKED
    }
}

impl fmt::Debug for WorkerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pool")
    }
}

impl WorkerPool {
    /// Starts the timer thread and one worker. Tasks then run even if no more threads can be had.
    pub fn start() -> io::Result<Arc<Self>> {
        let pool = Arc::new(Self::default());
        pool.add_worker()?;
        let shared = pool.clone();
        let timer = spawn_thread("tidelog-timer", move || shared.keep_time());
        let timer = timer.inspect_err(|_| pool.shut_down())?;
        pool.state.lock().timer_handle = Some(timer);
        Ok(pool)
    }

    pub fn add(&self, priority: Priority, work: Work) -> TaskId {
        self.state.lock().schedule.add(priority, work)
    }

    pub fn run_in(&self, id: TaskId, delay: Duration) {
        let now = Instant::now();
        let Some(due) = now.checked_add(delay) else { return };
        self.reschedule(&mut self.state.lock(), |schedule| schedule.run_at(id, due, now));
    }

    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Ordering::Relaxed)
    }

    /// Waits for a run of the task on another thread to end.
    pub fn remove(&self, id: TaskId) {
        let mut state = self.state.lock();
        let work = state.schedule.remove(id);
        state.removers += 1;
        while state.runs.iter().any(|run| run.task == id && run.thread != thread::current().id()) {
            state = self.run_ended.wait(state);
        }
        state.removers -= 1;
        drop(state);
        drop(work);
    }

    pub fn is_unused(&self) -> bool {
        self.state.lock().schedule.is_empty()
    }

    /// Ends the threads, and joins them. A worker whose task has closed its own log may still be in
    /// the caller's code, or be this very thread, so it is left to end by itself.
    pub fn shut_down(&self) {
        let mut state = self.state.lock();
        state.is_shut_down = true;
        state.idle.drain(..).for_each(|worker| worker.unpark());
        let timer = state.timer_handle.take();
        drop(state);
        self.rescheduled.notify_all();
        // The timer thread goes first, since it may be starting a worker.
        let _ = timer.map(JoinHandle::join);
        let mut state = self.state.lock();
        let mut handles = std::mem::take(&mut state.worker_handles);
        handles.retain(|handle| state.runs.iter().all(|run| run.thread != handle.thread().id()));
        drop(state);
        handles.into_iter().for_each(|handle| _ = handle.join());
    }

    /// Changes the schedule, and wakes the threads that must act on the change.
    fn reschedule(&self, state: &mut PoolState, change: impl FnOnce(&mut Schedule)) {
        let next_due = state.schedule.next_due();
        change(&mut state.schedule);
        self.wake_workers(state);
        let is_sooner = |due| next_due.is_none_or(|before| due < before);
        if state.unserved() > 0 || state.schedule.next_due().is_some_and(is_sooner) {
            self.rescheduled.notify_all();
        }
    }

    fn wake_workers(&self, state: &mut PoolState) {
        while state.unserved() > 0
            && let Some(worker) = state.idle.pop()
        {
            worker.unpark();
        }
        self.has_backlog.store(state.unserved() > 0, Ordering::Relaxed);
    }

    fn add_worker(self: &Arc<Self>) -> io::Result<()> {
        self.state.lock().workers += 1;
        let pool = self.clone();
        let spawned = spawn_thread("tidelog-worker", move || pool.work());
        let mut state = self.state.lock();
        state.workers -= usize::from(spawned.is_err());
        spawned.map(|handle| state.worker_handles.push(handle))
    }

    fn keep_time(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.is_shut_down {
            let now = Instant::now();
            state.schedule.advance(now);
            self.wake_workers(&mut state);
            if state.unserved() > 0 && state.may_grow(now) {
                drop(state);
                if self.add_worker().is_err() {
                    thread::sleep(BLOCKED_AFTER);
                }
                state = self.state.lock();
                continue;
            }
            let until_due = state.schedule.next_due().map(|due| due - now);
            let until_blocked = (state.unserved() > 0).then_some(BLOCKED_AFTER / 2);
            state = match until_due.into_iter().chain(until_blocked).min() {
                Some(timeout) => self.rescheduled.wait_timeout(state, timeout),
                None => self.rescheduled.wait(state),
            };
        }
    }

    fn work(&self) {
        let (thread, mut state) = (thread::current().id(), self.state.lock());
        while !state.is_shut_down {
            let Some((task, work)) = state.schedule.take() else {
                let Some(woken) = self.idle(state) else { return };
                state = woken;
                continue;
            };
            state.runs.push(Run { task, thread, since: Instant::now() });
            self.wake_workers(&mut state);
            drop(state);
            // A panic in a caller's waker or `Disk` must not cost the other logs their thread.
            let delay = catch_unwind(AssertUnwindSafe(move || work())).unwrap_or_default();
            let now = Instant::now();
            state = self.state.lock();
            state.runs.retain(|run| run.thread != thread);
            self.reschedule(&mut state, |schedule| {
                schedule.finish(task, now);
                if let Some(due) = delay.and_then(|delay| now.checked_add(delay)) {
                    schedule.run_at(task, due, now);
                }
            });
            if state.removers > 0 {
                self.run_ended.notify_all();
            }
        }
    }

    /// Sleeps until this worker is needed. `None` if it is to end instead.
    fn idle<'a>(
        &'a self,
        mut state: MutexGuard<'a, PoolState>,
    ) -> Option<MutexGuard<'a, PoolState>> {
        let (this, since) = (thread::current(), Instant::now());
        state.idle.push(this.clone());
        while let Some(index) = state.idle.iter().rposition(|it| it.id() == this.id()) {
            let left = (state.workers > 1).then(|| KEEP_ALIVE.saturating_sub(since.elapsed()));
            if left == Some(Duration::ZERO) {
                state.idle.remove(index);
                state.workers -= 1;
                state.worker_handles.retain(|handle| handle.thread().id() != this.id());
                return None;
            }
            drop(state);
            left.map_or_else(thread::park, thread::park_timeout);
            state = self.state.lock();
        }
        Some(state)
    }
}
