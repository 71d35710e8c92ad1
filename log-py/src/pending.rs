//! A call that is under way. The same object serves blocking code and asyncio.

use std::future::poll_fn;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;
use tidelog::Result;
use tidelog::cluster::blocking::wait_timeout;

use crate::errors::raise;

/// A wait looks for Ctrl-C this often.
const SLICE: Duration = Duration::from_millis(50);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `attempt` without the GIL, with a slice of time each, until it gives something, a signal's
/// handler raises, or `timeout` has passed.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let start = Instant::now();
    loop {
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        let found = py.detach(|| attempt(left.min(SLICE)));
        if found.is_some() || left <= SLICE {
            return Ok(found);
        }
        py.check_signals()?;
    }
}

/// A result that becomes a Python object once the GIL is held.
type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

enum State {
    Running(Pin<Box<dyn Future<Output = Result<Value>> + Send>>),
    Done(PyResult<Py<PyAny>>),
}

#[pyclass(module = "tidelog._native")]
pub struct Pending(Mutex<State>);

impl Pending {
    pub fn new<T>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let boxed = |value: T| Box::new(|py: Python<'_>| value.into_py_any(py)) as Value;
        Self(Mutex::new(State::Running(Box::pin(async move { future.await.map(boxed) }))))
    }

    /// Does `call` now, without the GIL.
    pub fn now<T>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send,
    {
        Ok(Self(Mutex::new(State::Done(crate::errors::unblocked(py, call)?.into_py_any(py)))))
    }

    /// Does long work on a thread of its own, so that the wait for it can be interrupted.
    pub fn spawn<T>(work: impl FnOnce() -> Result<T> + Send + 'static) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let shared = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let worker = shared.clone();
        tidelog::local::spawn_thread("tidelog-call", move || {
            let outcome = work();
            let (slot, waker) = &mut *lock(&worker);
            *slot = Some(outcome);
            waker.wake_by_ref();
        })?;
        Ok(Self::new(poll_fn(move |context| {
            let (slot, waker) = &mut *lock(&shared);
            waker.clone_from(context.waker());
            slot.take().map_or(Poll::Pending, Poll::Ready)
        })))
    }

    /// Sets the call off now, rather than at the first wait for it.
    pub fn started(mut self, py: Python<'_>) -> Self {
        self.poll_with(py, Waker::noop());
        self
    }

    fn poll_with(&mut self, py: Python<'_>, waker: &Waker) -> bool {
        if let State::Running(future) = self.state() {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(outcome) => self.finish(py, outcome),
                Poll::Pending => return false,
            }
        }
        true
    }

    fn state(&mut self) -> &mut State {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn finish(&mut self, py: Python<'_>, outcome: Result<Value>) {
        *self.state() =
            State::Done(outcome.map_err(|error| raise(py, error)).and_then(|value| value(py)));
    }
}

#[pymethods]
impl Pending {
    /// Blocks for the result. After a `TimeoutError` the call goes on.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&mut self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Py<PyAny>> {
        if let State::Running(future) = self.state() {
            let outcome = in_slices(py, timeout, |slice| wait_timeout(&mut *future, slice))?;
            self.finish(py, outcome.ok_or_else(|| PyTimeoutError::new_err("the wait timed out"))?);
        }
        self.result(py)
    }

    /// Says whether the result is there. If not, `notifier` will report `token` when it may be.
    fn poll(&mut self, py: Python<'_>, notifier: &Notifier, token: u64) -> bool {
        matches!(self.state(), State::Done(_)) || self.poll_with(py, &notifier.waker(token))
    }

    /// Drops a call that is under way now, where a traceback could keep it alive for long.
    fn cancel(&mut self) {
        if matches!(self.state(), State::Running(_)) {
            *self.state() = State::Done(Err(PyRuntimeError::new_err("the call was cancelled")));
        }
    }

    fn result(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.state() {
            State::Done(Ok(value)) => Ok(value.clone_ref(py)),
            State::Done(Err(error)) => Err(error.clone_ref(py)),
            State::Running(_) => Err(PyRuntimeError::new_err("the call has not finished")),
        }
    }
}

/// Wakes an event loop from any thread, through a descriptor that the loop watches.
#[pyclass(module = "tidelog._native", frozen)]
pub struct Notifier(Arc<Woken>);

struct Woken {
    tokens: Mutex<Vec<u64>>,
    /// Both ends live as long as any waker, so a write never meets a closed socket.
    ends: (UnixStream, UnixStream),
}

struct Token(Arc<Woken>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        let mut tokens = lock(&self.0.tokens);
        tokens.push(self.1);
        if tokens.len() == 1 {
            // If the socket is full, the loop has been woken already.
            let _ = (&self.0.ends.1).write(&[0]);
        }
    }
}

impl Notifier {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let ends = UnixStream::pair()?;
        ends.0.set_nonblocking(true)?;
        ends.1.set_nonblocking(true)?;
        Ok(Self(Arc::new(Woken { tokens: Mutex::default(), ends })))
    }

    fn fileno(&self) -> i32 {
        self.0.ends.0.as_raw_fd()
    }

    /// The tokens that have been woken since the last call.
    fn take(&self) -> Vec<u64> {
        let mut tokens = lock(&self.0.tokens);
        let _ = (&self.0.ends.0).read(&mut [0; 64]);
        std::mem::take(&mut tokens)
    }
}
