//! Copies Python's values into a batch. The copy is made under the GIL and checksummed afterwards,
//! so a buffer that changes later cannot change the entry.

use std::cell::Cell;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString};
use tidelog::local::{Entries, Epoch, LogId, Position};
use tidelog::{Limits, Offset, Producer, Record};

use crate::entry::Entry;
use crate::errors::raise;

type Headers<'py> = Vec<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)>;

/// No log's limits can be raised past this.
const MAX_BYTES: usize = 1 << 30;

/// A batch up to this size leaves its memory to the thread's next one.
const KEPT_BYTES: usize = 256 << 10;

thread_local!(static KEPT: Cell<tidelog::Batch> = Cell::default());

/// Any buffer, strided or not, as bytes.
#[inline]
pub fn bytes_of<'py>(what: &str, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = PyMemoryView::from(object).map_err(|error| {
        if !error.is_instance_of::<PyTypeError>(object.py()) {
            return error;
        }
        let kind = object.get_type().name().map_or_else(|_| "this".into(), |name| name.to_string());
        let hint = if object.is_instance_of::<PyString>() { ": call .encode() on it" } else { "" };
        PyTypeError::new_err(format!("{what} must be bytes or another buffer, not {kind}{hint}"))
    })?;
    Ok(view.call_method0(intern!(object.py(), "tobytes"))?.cast_into()?)
}

#[pyclass(module = "tidelog._native")]
pub struct Batch {
    pub inner: tidelog::Batch,
    limits: Limits,
}

impl Batch {
    pub fn new(limits: Limits) -> Self {
        Self { inner: tidelog::Batch::new(), limits }
    }

    /// With the memory that the thread has kept. The caller gives it back by [`Self::recycle`].
    pub fn recycled(limits: Limits) -> Self {
        Self { inner: KEPT.try_with(Cell::take).unwrap_or_default(), limits }
    }

    pub fn recycle(mut self) {
        if self.inner.bytes() <= KEPT_BYTES {
            self.inner.clear();
            let _ = KEPT.try_with(|kept| kept.set(self.inner));
        }
    }

    /// What it holds, as a log would give it back from `first` on.
    pub fn entries(&self, first: Offset) -> Entries {
        let mut encoded = Vec::new();
        if !self.inner.is_empty() {
            self.inner.prepare().encode(LogId(0), Position::new(Epoch(0), first), 0, &mut encoded);
        }
        Entries::new(LogId(0), encoded.into(), first..first + self.inner.len() as u64)
    }

    /// One entry from the result of `parts`, with any of the nulls that a Kafka producer can send.
    pub fn of_nullable<'py>(parts: &Bound<'py, PyAny>) -> PyResult<Self> {
        type Nullable<'py> = Option<Bound<'py, PyAny>>;
        let (value, key, headers, timestamp): (_, _, Vec<(Bound<'py, PyAny>, _)>, Option<i64>) =
            parts.extract()?;
        let convert = |what, part: Nullable<'py>| part.map(|it| bytes_of(what, &it)).transpose();
        let (value, key) = (convert("value", value)?, convert("key", key)?);
        let pair = |(name, value)| {
            Ok((bytes_of("a header's name", &name)?, convert("a header's value", value)?))
        };
        let headers: Vec<_> = headers.into_iter().map(pair).collect::<PyResult<_>>()?;
        let headers = Vec::from_iter(
            headers
                .iter()
                .map(|(name, value)| (name.as_bytes(), value.as_ref().map(|it| it.as_bytes()))),
        );
        let mut limits = Limits::default();
        (limits.entry_bytes, limits.batch_bytes, limits.key_bytes) =
            (MAX_BYTES, MAX_BYTES, MAX_BYTES);
        let [key, value] = [&key, &value].map(|part| part.as_ref().map(|it| it.as_bytes()));
        let inner =
            tidelog::Batch::of_nullable(timestamp.unwrap_or(0), (key, value), &headers, &limits);
        Ok(Self { inner: inner.map_err(|cause| PyValueError::new_err(cause.to_string()))?, limits })
    }

    /// It fails as soon as a limit is passed, so an endless iterable cannot fill the memory.
    #[inline]
    fn add(&mut self, py: Python<'_>, record: Record<'_>) -> PyResult<()> {
        let added = self.limits.check(&record).and_then(|()| {
            self.inner.push(record);
            self.inner.check(&self.limits)
        });
        added.map_err(|error| raise(py, error.into()))
    }

    fn add_parts(
        &mut self,
        py: Python<'_>,
        (value, key): (Option<&[u8]>, Option<&[u8]>),
        headers: &[(&[u8], &[u8])],
        timestamp: Option<i64>,
    ) -> PyResult<()> {
        let record = match (value, key) {
            (Some(value), key) => key.into_iter().fold(Record::new(value), Record::key),
            (None, Some(key)) => Record::tombstone(key),
            (None, None) => {
                return Err(PyValueError::new_err(
                    "a value of None deletes a key, so it needs a key",
                ));
            }
        };
        self.add(py, timestamp.into_iter().fold(record, Record::timestamp).headers(headers))
    }

    fn push(
        &mut self,
        py: Python<'_>,
        value: Option<&Bound<'_, PyAny>>,
        key: Option<&Bound<'_, PyAny>>,
        headers: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)>,
        timestamp: Option<i64>,
    ) -> PyResult<()> {
        let value = value.map(|value| bytes_of("a value", value)).transpose()?;
        let key = key.map(|key| bytes_of("a key", key)).transpose()?;
        let convert = |(name, value)| {
            Ok((bytes_of("a header's name", name)?, bytes_of("a header's value", value)?))
        };
        let headers: Headers<'_> =
            headers.iter().map(|(name, value)| convert((name, value))).collect::<PyResult<_>>()?;
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
        let parts = (value.as_ref().map(|it| it.as_bytes()), key.as_ref().map(|it| it.as_bytes()));
        self.add_parts(py, parts, &headers, timestamp)
    }
}

#[pymethods]
impl Batch {
    /// Adds bytes and entries itself, and asks `parts` for the arguments to push for anything else.
    pub fn extend(
        &mut self,
        py: Python<'_>,
        items: &Bound<'_, PyAny>,
        parts: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        for item in items.try_iter()? {
            let item = item?;
            if let Ok(bytes) = item.cast::<PyBytes>() {
                self.add(py, Record::new(bytes.as_bytes()))?;
            } else if let Ok(entry) = item.cast::<Entry>() {
                let entry = &entry.get().0;
                let headers: Vec<_> = entry.headers().collect();
                self.add_parts(
                    py,
                    (entry.value(), entry.key()),
                    &headers,
                    Some(entry.timestamp()),
                )?;
            } else {
                let (value, key, headers, timestamp): (
                    Option<Bound<'_, PyAny>>,
                    Option<Bound<'_, PyAny>>,
                    _,
                    _,
                ) = parts.call1((item,))?.extract()?;
                self.push(py, value.as_ref(), key.as_ref(), headers, timestamp)?;
            }
        }
        Ok(())
    }

    fn set_producer(&mut self, id: u64, sequence: u64) {
        self.inner.set_producer(Producer { id, sequence });
    }

    fn set_if_next_offset(&mut self, offset: u64) {
        self.inner.set_if_next_offset(Offset(offset));
    }
}
