//! The thread that runs a node or a blocking client, and the ways to wait for it.
//!
//! Work that needs tokio is spawned, and callers hold only a [`Call`]. So every future that this
//! crate hands out can be polled by any executor, or waited for with none.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use log_segment::{Error, ErrorKind, ForkGuard, Result, spawn_thread};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinError, JoinHandle};

/// A request that is under way. Await it on any executor, or block on it.
///
/// Dropping it stops the waiting. What was already sent may still take effect.
#[derive(Debug)]
#[must_use = "dropping a call cancels it"]
pub struct Call<T> {
    /// `None` in a process that was forked from the one that runs the work.
    task: Option<JoinHandle<Result<T>>>,
    process: ForkGuard,
}

impl<T: Send + 'static> Call<T> {
    pub(crate) fn spawn(
        on: &Executor,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let task = on.process.check().is_ok().then(|| on.handle.spawn(work));
        Self { task, process: on.process }
    }

    /// Blocks until the answer is there.
    pub fn wait(self) -> Result<T> {
        block_on(self)
    }

    /// Blocks for at most `timeout`. After `None` the call goes on and can be waited for again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        block_on_timeout(self, timeout)
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.process.check()?;
        let task = self.task.as_mut().ok_or_else(closed)?;
        let joined = std::task::ready!(Pin::new(task).poll(cx));
        self.task = None;
        Poll::Ready(joined.unwrap_or_else(|cause| Err(ended(cause))))
    }
}

fn ended(cause: JoinError) -> Error {
    match cause.is_cancelled() {
        true => closed(),
        false => Error::new(ErrorKind::Io, format!("internal error: {cause}")),
    }
}

/// Where calls run, and in which process.
#[derive(Clone, Debug)]
pub(crate) struct Executor {
    pub handle: Handle,
    pub process: ForkGuard,
}

impl Executor {
    pub fn new(handle: Handle) -> Self {
        Self { handle, process: ForkGuard::new() }
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        match self.task.take() {
            Some(task) if self.process.check().is_ok() => task.abort(),
            task => std::mem::forget(task),
        }
    }
}

/// A background task that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Task(AbortHandle);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client or node has been closed")
}

/// Runs disk work away from the event loop.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|cause| Err(ended(cause)))
}

/// The moment `timeout` from now. Anything beyond a few decades counts as never.
pub(crate) fn deadline_in(timeout: Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + timeout.min(Duration::from_secs(1 << 30))
}

/// A single-threaded tokio runtime on a thread of its own. With one thread, passing a message
/// from a socket to the protocol and on to another socket wakes nobody.
///
/// The thread blocks the host's signals, and so does every thread that it starts, such as those of
/// the blocking pool. That includes the SIGPIPE of a write to a dead peer, which would end a C
/// host.
#[derive(Debug)]
pub(crate) struct EventLoop {
    executor: Executor,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl EventLoop {
    pub fn start(name: &str) -> Result<Self> {
        let failed = |cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}"));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name(format!("{name}-io"))
            .max_blocking_threads(80)
            .build()
            .map_err(failed)?;
        let executor = Executor::new(runtime.handle().clone());
        let (stop, stopped) = oneshot::channel();
        let thread = spawn_thread(name, move || {
            let _ = runtime.block_on(stopped);
            // A hung disk or name lookup must not keep the process from ending.
            runtime.shutdown_timeout(Duration::from_secs(5));
        });
        let thread = thread.map_err(failed)?;
        Ok(Self { executor, stop: Some(stop), thread: Some(thread) })
    }

    pub fn executor(&self) -> &Executor {
        &self.executor
    }

    pub fn is_current(&self) -> bool {
        self.thread.as_ref().is_some_and(|own| own.thread().id() == thread::current().id())
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        if self.executor.process.check().is_err() {
            // The thread belongs to the parent process, and so does all that it holds.
            return std::mem::forget((self.stop.take(), self.thread.take()));
        }
        drop(self.stop.take());
        if !self.is_current()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_on_timeout(future, Duration::MAX).expect("an endless wait ends only with its output")
}

pub(crate) fn block_on_timeout<F: Future>(future: F, timeout: Duration) -> Option<F::Output> {
    // On a thread of tokio's, a task that has used up its budget would never be woken.
    log_segment::park_for(tokio::task::unconstrained(future), timeout)
}
