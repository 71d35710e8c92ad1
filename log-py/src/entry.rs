//! An entry as Python sees it.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use tidelog::Offset;

use crate::batch::Batch;
use crate::errors::raise;
use crate::spares::Contents;

/// One entry of a log. It stays valid after the log is closed, and can be copied and pickled.
///
/// Build one to test a state machine or a consumer. The arguments are those of `append`, and the
/// timestamp is 0 if none is given.
#[pyclass(module = "tidelog", frozen)]
pub struct Entry(pub Contents, Option<u32>, Option<Arc<str>>);

impl Entry {
    pub fn of_partition(entry: tidelog::Entry, partition: Option<u32>) -> Self {
        Self(entry.into(), partition, None)
    }
}

impl From<tidelog::TopicEntry> for Entry {
    fn from(entry: tidelog::TopicEntry) -> Self {
        Self::of_partition(entry.entry, Some(entry.partition))
    }
}

impl From<tidelog::ConsumedEntry> for Entry {
    fn from(entry: tidelog::ConsumedEntry) -> Self {
        Self(entry.entry.into(), Some(entry.partition), Some(entry.topic))
    }
}

impl From<tidelog::Entry> for Entry {
    fn from(entry: tidelog::Entry) -> Self {
        Self::of_partition(entry, None)
    }
}

fn show(py: Python<'_>, bytes: Option<&[u8]>) -> PyResult<String> {
    const SHOWN: usize = 40;
    let Some(bytes) = bytes else { return Ok("None".into()) };
    let start = PyBytes::new(py, &bytes[..bytes.len().min(SHOWN)]).repr()?;
    Ok(if bytes.len() > SHOWN {
        format!("{start}... ({} bytes)", bytes.len())
    } else {
        start.to_string()
    })
}

#[pymethods]
impl Entry {
    /// It is encoded and read back, so that it is in every way like one that was stored.
    #[new]
    #[pyo3(signature = (offset, value, *, key=None, headers=None, timestamp=None, partition=None, topic=None))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new<'py>(
        py: Python<'py>,
        offset: Bound<'py, PyAny>,
        value: Bound<'py, PyAny>,
        key: Option<Bound<'py, PyAny>>,
        headers: Option<Bound<'py, PyAny>>,
        timestamp: Option<Bound<'py, PyAny>>,
        partition: Option<Bound<'py, PyAny>>,
        topic: Option<&str>,
    ) -> PyResult<Self> {
        let arguments = py.import("tidelog._arguments")?;
        let offset = arguments.call_method1("whole", ("offset", offset, Offset::MAX.0 - 1))?;
        let offset = Offset(offset.extract()?);
        let partition =
            arguments.call_method1("optional_count", ("partition", partition))?.extract()?;
        let item = arguments.call_method1("one", (value, key, headers, timestamp))?.get_item(0)?;
        let batch = Batch::of_nullable(&arguments.call_method1("parts", (item,))?)?;
        let entry = batch.entries(offset).next().expect("the batch holds one entry");
        Ok(Self(entry.map_err(|error| raise(py, error))?.into(), partition, topic.map(Arc::from)))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let keywords = PyDict::new(py);
        keywords.set_item("key", self.key())?;
        keywords.set_item("headers", self.header_items())?;
        keywords.set_item("timestamp", self.timestamp())?;
        if let Some(partition) = self.1 {
            keywords.set_item("partition", partition)?;
        }
        if let Some(topic) = self.topic() {
            keywords.set_item("topic", topic)?;
        }
        let build = py.import("copyreg")?.getattr("__newobj_ex__")?;
        (build, (py.get_type::<Self>(), (self.offset(), self.value()), keywords)).into_pyobject(py)
    }

    /// Its place in the log.
    #[getter]
    fn offset(&self) -> u64 {
        self.0.offset().0
    }

    /// Its partition, if it was read from a topic or from one of its partitions; or else None.
    /// Entries are compared without it.
    #[getter]
    fn partition(&self) -> Option<u32> {
        self.1
    }

    /// Its topic, if a consumer was given it; or else None. Entries are compared without it.
    #[getter]
    fn topic(&self) -> Option<&str> {
        self.2.as_deref()
    }

    /// Its value, or None for a tombstone.
    #[getter]
    fn value(&self) -> Option<&[u8]> {
        self.0.value()
    }

    /// Its key, or None.
    #[getter]
    fn key(&self) -> Option<&[u8]> {
        self.0.key()
    }

    /// The timestamp that it was given, or else its append time, in Unix milliseconds.
    #[getter]
    fn timestamp(&self) -> i64 {
        self.0.timestamp()
    }

    /// The timestamp as a datetime in UTC.
    #[getter]
    fn time<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("tidelog._arguments")?.call_method1("to_datetime", (self.0.timestamp(),))
    }

    /// Its headers by name. Of a repeated name, it has the last value.
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let headers = PyDict::new(py);
        for (name, value) in self.0.headers() {
            let name = PyString::from_encoded_object(
                &PyBytes::new(py, name),
                Some(c"utf-8"),
                Some(c"surrogateescape"),
            )?;
            headers.set_item(name, value)?;
        }
        Ok(headers)
    }

    /// Its headers exactly as they are stored. A value is `None` if a Kafka producer has sent a null.
    #[getter]
    fn header_items(&self) -> Vec<(&[u8], Option<&[u8]>)> {
        self.0.headers().nullable().collect()
    }

    fn __eq__(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a.offset(), a.timestamp(), a.key(), a.value())
            == (b.offset(), b.timestamp(), b.key(), b.value())
            && a.headers().nullable().eq(b.headers().nullable())
    }

    fn __hash__(&self) -> u64 {
        self.0.offset().0
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (key, value) = (show(py, self.0.key())?, show(py, self.0.value())?);
        let partition = self.1.map_or(String::new(), |index| format!("partition={index}, "));
        Ok(format!("Entry({partition}offset={}, key={key}, value={value})", self.0.offset()))
    }
}
