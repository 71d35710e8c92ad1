//! A member of a consumer group. The package's class calls the program's callbacks.

use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tidelog::cluster::Call;
use tidelog::cluster::blocking::wait_timeout;
use tidelog::{ConsumerEvent, ConsumerOptions, GroupStart, Offset, Result, aio};

use crate::entry::Entry;
use crate::errors::raise;
use crate::handle::{done, nothing};
use crate::pending::{Pending, in_slices};

/// A time, or else an offset, or else whether it is the end rather than the first entry.
pub type Start = (Option<i64>, Option<u64>, bool);

/// Where to start, and the other options as text.
pub type Options = (Start, Vec<(String, String)>);

pub fn start(start: Start) -> GroupStart {
    match start {
        (Some(time), ..) => GroupStart::Time(time),
        (_, Some(offset), _) => GroupStart::Offset(Offset(offset)),
        (.., true) => GroupStart::End,
        _ => GroupStart::First,
    }
}

#[pyclass(module = "tidelog._native", frozen)]
pub struct Consumer(aio::Consumer);

impl Consumer {
    pub fn joining(
        py: Python<'_>,
        (from, settings): Options,
        join: impl FnOnce(&ConsumerOptions) -> Call<aio::Consumer>,
    ) -> PyResult<Pending> {
        let mut options = ConsumerOptions::new().start(start(from));
        let set: Result<()> = settings.iter().try_for_each(|(name, text)| options.set(name, text));
        let call = set.map(|()| join(&options)).map_err(|error| raise(py, error))?;
        Ok(Pending::new(async { call.await.map(Self) }))
    }
}

#[pymethods]
impl Consumer {
    #[getter]
    fn group(&self) -> &str {
        self.0.group()
    }

    fn assignment(&self, py: Python<'_>) -> PyResult<Vec<(String, u32)>> {
        let all = self.0.assignment().map_err(|error| raise(py, error))?;
        Ok(all.into_iter().map(|(topic, index)| (topic.to_string(), index)).collect())
    }

    /// An entry, or a change as its kind and its partition's fields, or None if that takes a wait.
    fn poll(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (kind, it) = loop {
            break match self.0.try_next_event().map_err(|error| raise(py, error))? {
                None => return Ok(py.None()),
                Some(ConsumerEvent::Entry(entry)) => return Entry::from(entry).into_py_any(py),
                Some(ConsumerEvent::Assigned(it)) => ("assigned", it),
                Some(ConsumerEvent::Revoked(it)) => ("revoked", it),
                Some(ConsumerEvent::Lost(it)) => ("lost", it),
                Some(_) => continue,
            };
        };
        (kind, Arc::as_ref(&it.topic), it.partition, it.offset.map(u64::from), it.metadata)
            .into_py_any(py)
    }

    /// Blocks until `poll` may have something. False after `timeout`.
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<bool> {
        let waited = in_slices(py, timeout, |slice| wait_timeout(self.0.wait(), slice))?;
        Ok(waited.transpose().map_err(|error| raise(py, error))?.is_some())
    }

    /// The same wait, for asyncio. The program does not count as hung until this ends or is cancelled.
    fn ready(&self) -> Pending {
        let consumer = self.0.clone();
        Pending::new(async move { consumer.wait().await.and_then(nothing) })
    }

    fn commit_offset(&self, topic: &str, partition: u32, offset: u64, metadata: &str) -> Pending {
        done(self.0.commit_offset(topic, partition, offset, metadata))
    }

    fn commit_all(&self) -> Pending {
        done(self.0.commit_all())
    }

    fn close(&self) -> Pending {
        done(self.0.close())
    }
}
