//! The iterator over entries, of a local log or a cluster.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, TryLockError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyStopAsyncIteration, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};
use tidelog::cluster::blocking::wait_timeout;
use tidelog::{Error, ErrorKind, Reader as Source, Result};

use crate::arrow::{self, Columns};
use crate::entry::Entry;
use crate::errors::raise;
use crate::pending::{Notifier, in_slices};
use crate::spares::Spares;

/// A loop in C, such as `list()`, runs no signal handlers by itself.
pub const ENTRIES_BETWEEN_SIGNALS: u64 = 1 << 14;
/// A list of values ends once it has this size, whatever its limit.
const VALUES_BYTES: usize = 4 << 20;
pub const IN_USE: &str = "this reader is in use: open one for each loop";

type Next = Result<Option<tidelog::Entry>>;
type Value<'py> = Option<Bound<'py, PyBytes>>;

/// The entries of a range, in order. After it has stopped at the end of the log, iterating again
/// gives what has been appended since.
#[pyclass(module = "tidelog", frozen)]
pub struct Reader {
    shared: Arc<Shared>,
    partition: Option<u32>,
    follow: bool,
    timeout: Option<Duration>,
    calls: AtomicU64,
}

/// What a reader has in common with its Arrow streams, which may outlive it.
struct Shared {
    state: Mutex<State>,
    /// Apart from the source, so that a signal's handler can read it during a wait.
    next_offset: AtomicU64,
}

struct State {
    source: Source,
    spares: Spares,
}

/// After an error the source gives `None` once, which must not pass for the end of the log.
#[cold]
fn pass_over_end(source: &mut Source, error: Error) -> Error {
    source.next_ref();
    error
}

/// A directory is read on this thread, and its bucket on another. If it has nothing yet it wakes
/// nobody: see [`poll_or_wake`].
#[inline]
fn poll(source: &mut Source, follow: bool, context: &mut Context<'_>) -> Poll<Next> {
    let Some(reader) = source.local() else {
        let reader = source.as_async();
        if follow && !ready!(pin!(reader.wait()).poll(context))? {
            return Poll::Ready(Ok(None));
        }
        return pin!(reader.next()).poll(context).map(Option::transpose);
    };
    if reader.needs_fetch() {
        ready!(reader.poll_fetch(context))?;
    }
    match reader.next() {
        None if follow && !reader.is_done() => Poll::Pending,
        Some(Err(error)) => Poll::Ready(Err(pass_over_end(source, error))),
        next => Poll::Ready(next.transpose()),
    }
}

/// As [`poll`], and a directory too wakes the task when it has more.
fn poll_or_wake(source: &mut Source, follow: bool, context: &mut Context<'_>) -> Poll<Next> {
    loop {
        match (poll(source, follow, context), source.local()) {
            (Poll::Pending, Some(reader)) if !reader.needs_fetch() => {
                ready!(reader.poll_wait(context))?
            }
            (next, _) => return next,
        };
    }
}

fn wait(source: &mut Source, follow: bool, mut time: Duration) -> Option<Next> {
    let on_disk = source.local().filter(|reader| !reader.needs_fetch());
    if let Some(Err(error)) = on_disk.map(|reader| reader.wait(std::mem::take(&mut time))) {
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

impl Shared {
    /// `None` if another call is using the source.
    #[inline]
    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        let outcome = work(&mut state);
        self.next_offset.store(state.source.next_offset().0, Ordering::Relaxed);
        Some(outcome)
    }

    /// It drops the spares, which would keep the space of a segment that the source has left.
    fn with_source<T>(&self, work: impl FnOnce(&mut Source) -> T) -> Option<T> {
        self.with_state(|state| {
            state.spares = Spares::default();
            work(&mut state.source)
        })
    }
}

impl arrow::Source for Arc<Shared> {
    fn fill(&mut self, columns: &mut Columns) -> Result<()> {
        let filled = self.with_source(|source| {
            while !columns.is_full()
                && let Some(entry) = source.next_ref()
            {
                match entry {
                    Ok(entry) => columns.push(entry),
                    Err(error) => return Err(pass_over_end(source, error)),
                }
            }
            Ok(())
        });
        filled.unwrap_or_else(|| Err(Error::new(ErrorKind::InvalidInput, IN_USE)))
    }
}

impl Reader {
    pub fn new(
        source: impl Into<Source>,
        partition: Option<u32>,
        follow: bool,
        timeout: Option<Duration>,
    ) -> Self {
        let source: Source = source.into();
        let next_offset = source.next_offset().0.into();
        let shared =
            Shared { next_offset, state: State { source, spares: Spares::default() }.into() };
        Self { shared: shared.into(), partition, follow, timeout, calls: 0.into() }
    }

    #[inline]
    fn with_source<T>(&self, work: impl FnOnce(&mut Source) -> PyResult<T>) -> PyResult<T> {
        self.shared.with_source(work).unwrap_or_else(|| Err(PyRuntimeError::new_err(IN_USE)))
    }

    #[inline]
    fn next_of(&self, py: Python<'_>, source: &mut Source) -> PyResult<Option<tidelog::Entry>> {
        let (follow, timeout) = (self.follow, self.timeout.filter(|_| self.follow));
        let next = match poll(source, follow, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                // Entries that are on their way from a bucket are no pause in the log.
                let timeout =
                    timeout.filter(|_| !source.local().is_some_and(|it| it.needs_fetch()));
                in_slices(py, timeout, |slice| wait(source, follow, slice))?.unwrap_or(Ok(None))
            }
        };
        next.map_err(|error| raise(py, error))
    }

    /// The next entry of a cluster, or of a directory whose end has been reached.
    #[inline(never)]
    fn next_slowly(
        &self,
        py: Python<'_>,
        source: &mut Source,
        spares: &mut Spares,
    ) -> PyResult<Option<Py<Entry>>> {
        *spares = Spares::default();
        self.next_of(py, source)?
            .map(|entry| Py::new(py, Entry::of_partition(entry, self.partition)))
            .transpose()
    }
}

#[pymethods]
impl Reader {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Py<Entry>>> {
        let calls = self.calls.load(Ordering::Relaxed) + 1;
        self.calls.store(calls, Ordering::Relaxed);
        if calls.is_multiple_of(ENTRIES_BETWEEN_SIGNALS) {
            py.check_signals()?;
        }
        let next = self.shared.with_state(|State { source, spares }| {
            match source.local().filter(|it| !it.needs_fetch()).and_then(|it| it.next_ref()) {
                Some(Ok(entry)) => spares.wrap(py, entry).map(Some),
                Some(Err(error)) => Err(raise(py, pass_over_end(source, error))),
                None => self.next_slowly(py, source, spares),
            }
        });
        next.unwrap_or_else(|| Err(PyRuntimeError::new_err(IN_USE)))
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

    /// The remaining entries for pyarrow, polars, DuckDB and the like, in batches of about 4 MiB.
    /// The reader moves on as they are taken. The columns are offset, timestamp, key, value and
    /// headers, whatever schema is requested.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let _ = requested_schema;
        arrow::stream(py, self.shared.clone(), self.follow)
    }

    /// As `next_values`, of those that take no wait.
    fn _ready_values<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Vec<Value<'py>>> {
        self.with_source(|source| Ok(Values::new(py, limit).fill(source)))
    }

    /// The next entry, or None if that takes a wait.
    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> PyResult<Option<Entry>> {
        let waker = notifier.waker(token);
        self.with_source(|source| {
            match poll_or_wake(source, self.follow, &mut Context::from_waker(&waker)) {
                Poll::Pending => Ok(None),
                Poll::Ready(Ok(Some(entry))) => {
                    Ok(Some(Entry::of_partition(entry, self.partition)))
                }
                Poll::Ready(Ok(None)) => Err(PyStopAsyncIteration::new_err(())),
                Poll::Ready(Err(error)) => Err(raise(py, error)),
            }
        })
    }

    /// The offset that it reads next: what to commit to a cursor.
    #[getter]
    fn next_offset(&self) -> u64 {
        self.shared.next_offset.load(Ordering::Relaxed)
    }

    fn __repr__(&self) -> String {
        let following = if self.follow { ", following" } else { "" };
        format!("<tidelog.Reader at offset {}{following}>", self.next_offset())
    }
}
