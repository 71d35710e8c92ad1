//! The iterator over entries, of a local log or a group.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use log_replica::blocking::wait_timeout;
use log_segment::Result;
use pyo3::exceptions::{PyStopAsyncIteration, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::entry::Entry;
use crate::errors::raise;
use crate::pending::{Notifier, in_slices};

/// A loop in C, such as `list()`, runs no signal handlers by itself.
const ENTRIES_BETWEEN_SIGNALS: u32 = 1 << 14;
/// A list of values ends once it has this size, whatever its limit.
const VALUES_BYTES: usize = 4 << 20;

type Next = Result<Option<log_segment::Entry>>;

pub enum Source {
    Local(log_segment::Reader),
    Group(log_replica::Reader),
}

/// The entries of a range, in order. After it has stopped at the end of the log, iterating again
/// gives what has been appended since.
#[pyclass(module = "tidelog")]
pub struct Reader {
    source: Mutex<Box<Source>>,
    follow: bool,
    timeout: Option<Duration>,
    count: u32,
}

impl Source {
    /// A local log that has nothing yet wakes nobody, and must be asked again.
    #[inline]
    fn poll(&mut self, follow: bool, context: &mut Context<'_>) -> Poll<Next> {
        match self {
            Self::Local(reader) => match reader.next() {
                None if follow && !reader.is_done() => Poll::Pending,
                // After an error the reader gives `None` once, which must not pass for the end.
                Some(Err(error)) => {
                    reader.next();
                    Poll::Ready(Err(error))
                }
                next => Poll::Ready(next.transpose()),
            },
            Self::Group(reader) => {
                if follow && !ready!(pin!(reader.wait()).poll(context))? {
                    return Poll::Ready(Ok(None));
                }
                pin!(reader.next()).poll(context).map(Option::transpose)
            }
        }
    }

    fn wait(&mut self, follow: bool, time: Duration) -> Option<Next> {
        let Self::Local(reader) = self else {
            return wait_timeout(poll_fn(|context| self.poll(follow, context)), time);
        };
        if let Err(error) = reader.wait(time) {
            return Some(Err(error));
        }
        wait_timeout(poll_fn(|context| self.poll(follow, context)), Duration::ZERO)
    }
}

impl Reader {
    pub fn new(source: Source, follow: bool, timeout: Option<Duration>) -> Self {
        Self { source: Mutex::new(source.into()), follow, timeout, count: 0 }
    }

    #[inline]
    fn source(&mut self) -> &mut Source {
        self.source.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn next_entry(&mut self, py: Python<'_>) -> PyResult<Option<log_segment::Entry>> {
        let (follow, timeout) = (self.follow, self.timeout.filter(|_| self.follow));
        let source = self.source();
        let next = match source.poll(follow, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                in_slices(py, timeout, |slice| source.wait(follow, slice))?.unwrap_or(Ok(None))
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

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Entry>> {
        self.count = self.count.wrapping_add(1);
        if self.count.is_multiple_of(ENTRIES_BETWEEN_SIGNALS) {
            py.check_signals()?;
        }
        Ok(self.next_entry(py)?.map(Entry))
    }

    /// The values of the next entries, `limit` at most, without an Entry for each. It waits as
    /// `next()` does for the first, and for no other. At the end the list is empty.
    #[pyo3(signature = (limit = 1000))]
    fn next_values<'py>(
        &mut self,
        py: Python<'py>,
        limit: usize,
    ) -> PyResult<Vec<Option<Bound<'py, PyBytes>>>> {
        if limit == 0 {
            return Err(PyValueError::new_err("limit must be at least 1"));
        }
        let (mut values, mut bytes, mut next) = (Vec::new(), 0, self.next_entry(py)?);
        while let Some(entry) = next {
            values.push(entry.value().map(|value| PyBytes::new(py, value)));
            bytes += entry.value().map_or(0, <[u8]>::len) + size_of::<usize>();
            if values.len() == limit || bytes >= VALUES_BYTES {
                break;
            }
            // A reader tries a failed offset again, so the next call raises what is dropped here.
            next = match self.source().poll(false, &mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(next)) => next,
                _ => None,
            };
        }
        Ok(values)
    }

    /// The next entry, or None if that takes a wait.
    fn _poll(
        &mut self,
        py: Python<'_>,
        notifier: &Notifier,
        token: u64,
    ) -> PyResult<Option<Entry>> {
        let follow = self.follow;
        match self.source().poll(follow, &mut Context::from_waker(&notifier.waker(token))) {
            Poll::Pending => Ok(None),
            Poll::Ready(Ok(Some(entry))) => Ok(Some(Entry(entry))),
            Poll::Ready(Ok(None)) => Err(PyStopAsyncIteration::new_err(())),
            Poll::Ready(Err(error)) => Err(raise(py, error)),
        }
    }

    /// The offset that it reads next: what to commit to a cursor.
    #[getter]
    fn next_offset(&mut self) -> u64 {
        match self.source() {
            Source::Local(reader) => reader.next_offset().0,
            Source::Group(reader) => reader.next_offset().0,
        }
    }

    fn __repr__(&mut self) -> String {
        format!(
            "<tidelog.Reader at offset {}{}>",
            self.next_offset(),
            if self.follow { ", following" } else { "" }
        )
    }
}
