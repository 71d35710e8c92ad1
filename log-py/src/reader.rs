//! The iterator over entries, of a local log or a cluster.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, TryLockError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyStopAsyncIteration, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tidelog::cluster::blocking::wait_timeout;
use tidelog::{Reader as Source, Result};

use crate::entry::Entry;
use crate::errors::raise;
use crate::pending::{Notifier, in_slices};

/// A loop in C, such as `list()`, runs no signal handlers by itself.
const ENTRIES_BETWEEN_SIGNALS: u64 = 1 << 14;
/// A list of values ends once it has this size, whatever its limit.
const VALUES_BYTES: usize = 4 << 20;

type Next = Result<Option<tidelog::Entry>>;
type Value<'py> = Option<Bound<'py, PyBytes>>;

/// The entries of a range, in order. After it has stopped at the end of the log, iterating again
/// gives what has been appended since.
#[pyclass(module = "tidelog", frozen)]
pub struct Reader {
    source: Mutex<Box<Source>>,
    /// Apart from the source, so that a signal's handler can read it during a wait.
    next_offset: AtomicU64,
    follow: bool,
    timeout: Option<Duration>,
    calls: AtomicU64,
}

/// A directory is read on this thread. If it has nothing yet it wakes nobody, and must be asked
/// again.
#[inline]
fn poll(source: &mut Source, follow: bool, context: &mut Context<'_>) -> Poll<Next> {
    let Some(reader) = source.local() else {
        let reader = source.as_async();
        if follow && !ready!(pin!(reader.wait()).poll(context))? {
            return Poll::Ready(Ok(None));
        }
        return pin!(reader.next()).poll(context).map(Option::transpose);
    };
    match reader.next() {
        None if follow && !reader.is_done() => Poll::Pending,
        // After an error the reader gives `None` once, which must not pass for the end.
        Some(Err(error)) => {
            reader.next();
            Poll::Ready(Err(error))
        }
        next => Poll::Ready(next.transpose()),
    }
}

fn wait(source: &mut Source, follow: bool, mut time: Duration) -> Option<Next> {
    if let Some(Err(error)) = source.local().map(|reader| reader.wait(std::mem::take(&mut time))) {
        return Some(Err(error));
    }
    wait_timeout(poll_fn(|context| poll(source, follow, context)), time)
}

/// A list of values in the making.
struct Values<'py> {
    py: Python<'py>,
    list: Vec<Value<'py>>,
    limit: usize,
    bytes: usize,
}

impl<'py> Values<'py> {
    fn new(py: Python<'py>, limit: usize) -> Self {
        Self { py, list: Vec::with_capacity(limit.min(1024)), limit, bytes: 0 }
    }

    #[inline]
    fn push(&mut self, entry: &tidelog::Entry) {
        let value = entry.value();
        self.bytes += value.map_or(0, <[u8]>::len) + size_of::<usize>();
        self.list.push(value.map(|value| PyBytes::new(self.py, value)));
    }

    /// Adds what takes no wait. A reader tries a failed offset again, so its next call raises an
    /// error that is dropped here.
    fn fill(mut self, source: &mut Source) -> Vec<Value<'py>> {
        let mut context = Context::from_waker(Waker::noop());
        while self.list.len() < self.limit && self.bytes < VALUES_BYTES {
            if let Some(reader) = source.local()
                && let Some(entry) = reader.next_adjoining()
            {
                self.push(entry);
            } else if let Poll::Ready(Ok(Some(entry))) = poll(source, false, &mut context) {
                self.push(&entry);
            } else {
                break;
            }
        }
        self.list
    }
}

impl Reader {
    pub fn new(source: impl Into<Source>, follow: bool, timeout: Option<Duration>) -> Self {
        let source: Source = source.into();
        let next_offset = source.next_offset().0.into();
        Self { source: Mutex::new(source.into()), next_offset, follow, timeout, calls: 0.into() }
    }

    #[inline]
    fn with_source<T>(&self, work: impl FnOnce(&mut Source) -> PyResult<T>) -> PyResult<T> {
        let mut source = match self.source.try_lock() {
            Ok(source) => source,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(PyRuntimeError::new_err(
                    "this reader is in use: open one for each loop",
                ));
            }
        };
        let outcome = work(&mut source);
        self.next_offset.store(source.next_offset().0, Ordering::Relaxed);
        outcome
    }

    #[inline]
    fn next_of(&self, py: Python<'_>, source: &mut Source) -> PyResult<Option<tidelog::Entry>> {
        let (follow, timeout) = (self.follow, self.timeout.filter(|_| self.follow));
        let next = match poll(source, follow, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                in_slices(py, timeout, |slice| wait(source, follow, slice))?.unwrap_or(Ok(None))
            }
        };
        next.map_err(|error| raise(py, error))
    }
}

#[pymethods]
impl Reader {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Entry>> {
        let calls = self.calls.load(Ordering::Relaxed) + 1;
        self.calls.store(calls, Ordering::Relaxed);
        if calls.is_multiple_of(ENTRIES_BETWEEN_SIGNALS) {
            py.check_signals()?;
        }
        self.with_source(|source| Ok(self.next_of(py, source)?.map(Entry)))
    }

    /// The values of the next entries, `limit` at most, without an Entry for each. It waits as
    /// `next()` does for the first, and for no other. At the end the list is empty.
    #[pyo3(signature = (limit = 1000))]
    fn next_values<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Vec<Value<'py>>> {
        if limit == 0 {
            return Err(PyValueError::new_err("limit must be at least 1"));
        }
        self.with_source(|source| {
            let Some(first) = self.next_of(py, source)? else { return Ok(Vec::new()) };
            let mut values = Values::new(py, limit);
            values.push(&first);
            Ok(values.fill(source))
        })
    }

    /// As `next_values`, of those that take no wait.
    fn _ready_values<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Vec<Value<'py>>> {
        self.with_source(|source| Ok(Values::new(py, limit).fill(source)))
    }

    /// The next entry, or None if that takes a wait.
    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> PyResult<Option<Entry>> {
        let waker = notifier.waker(token);
        self.with_source(|source| {
            match poll(source, self.follow, &mut Context::from_waker(&waker)) {
                Poll::Pending => Ok(None),
                Poll::Ready(Ok(Some(entry))) => Ok(Some(Entry(entry))),
                Poll::Ready(Ok(None)) => Err(PyStopAsyncIteration::new_err(())),
                Poll::Ready(Err(error)) => Err(raise(py, error)),
            }
        })
    }

    /// The offset that it reads next: what to commit to a cursor.
    #[getter]
    fn next_offset(&self) -> u64 {
        self.next_offset.load(Ordering::Relaxed)
    }

    fn __repr__(&self) -> String {
        let following = if self.follow { ", following" } else { "" };
        format!("<tidelog.Reader at offset {}{following}>", self.next_offset())
    }
}
