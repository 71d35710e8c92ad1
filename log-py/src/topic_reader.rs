//! The iterator over the entries of all of a topic's partitions.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyStopAsyncIteration};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tidelog::cluster::blocking::wait_timeout;
use tidelog::{Error, ErrorKind, Result, TopicEntry, TopicReader as Source, aio};

use crate::arrow::{self, Columns};
use crate::entry::Entry;
use crate::errors::raise;
use crate::pending::{Notifier, in_slices};
use crate::reader::{ENTRIES_BETWEEN_SIGNALS, IN_USE};

/// The entries of a topic: each partition's in order, and in no order across partitions. After it
/// has stopped at the end, iterating again gives what has been appended since.
#[pyclass(module = "tidelog", frozen)]
pub struct TopicReader {
    source: Shared,
    follow: bool,
    timeout: Option<Duration>,
    calls: AtomicU64,
}

/// An Arrow stream may outlive its reader.
#[derive(Clone)]
struct Shared(Arc<Mutex<Source>>);

impl Shared {
    /// `None` if another call is using the source.
    fn try_lock(&self) -> Option<MutexGuard<'_, Source>> {
        match self.0.try_lock() {
            Ok(source) => Some(source),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl arrow::Source for Shared {
    const IS_TOPIC: bool = true;

    fn fill(&mut self, columns: &mut Columns) -> Result<()> {
        let mut source =
            self.try_lock().ok_or_else(|| Error::new(ErrorKind::InvalidInput, IN_USE))?;
        while !columns.is_full()
            && let Some(entry) = source.next()
        {
            columns.push_of_topic(&entry?);
        }
        Ok(())
    }
}

impl TopicReader {
    pub fn new(source: aio::TopicReader, follow: bool, timeout: Option<Duration>) -> Self {
        Self { source: Shared(Mutex::new(source.into()).into()), follow, timeout, calls: 0.into() }
    }

    fn source(&self) -> PyResult<MutexGuard<'_, Source>> {
        self.source.try_lock().ok_or_else(|| PyRuntimeError::new_err(IN_USE))
    }

    fn poll(
        &self,
        source: &mut Source,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<TopicEntry>>> {
        if self.follow {
            ready!(pin!(source.as_async().wait()).poll(context))?;
        }
        pin!(source.as_async().next()).poll(context).map(Option::transpose)
    }
}

#[pymethods]
impl TopicReader {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Entry>> {
        if self.calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(ENTRIES_BETWEEN_SIGNALS) {
            py.check_signals()?;
        }
        let source = &mut *self.source()?;
        let next = match self.poll(source, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                let wait =
                    |slice| wait_timeout(poll_fn(|context| self.poll(source, context)), slice);
                in_slices(py, self.timeout, wait)?.unwrap_or(Ok(None))
            }
        };
        Ok(next.map_err(|error| raise(py, error))?.map(Entry::from))
    }

    /// The remaining entries for pyarrow, polars, DuckDB and the like, with a log's columns and
    /// then `partition`.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let _ = requested_schema;
        arrow::stream(py, self.source.clone(), self.follow)
    }

    /// The next entry, or None if that takes a wait.
    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> PyResult<Option<Entry>> {
        match self.poll(&mut *self.source()?, &mut Context::from_waker(&notifier.waker(token))) {
            Poll::Pending => Ok(None),
            Poll::Ready(Ok(Some(entry))) => Ok(Some(entry.into())),
            Poll::Ready(Ok(None)) => Err(PyStopAsyncIteration::new_err(())),
            Poll::Ready(Err(error)) => Err(raise(py, error)),
        }
    }

    /// For each partition, the offset that it reads next: what to give `read` to go on from here.
    #[getter]
    fn next_offsets(&self) -> PyResult<Vec<u64>> {
        Ok(self.source()?.next_offsets().into_iter().map(u64::from).collect())
    }

    fn __repr__(&self) -> String {
        format!("<tidelog.TopicReader{}>", if self.follow { ", following" } else { "" })
    }
}
