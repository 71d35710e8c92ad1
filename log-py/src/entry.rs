//! An entry as Python sees it.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};

/// One entry of a log. It stays valid after the log is closed.
#[pyclass(module = "tidelog", frozen)]
pub struct Entry(pub log_segment::Entry);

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
    /// Its place in the log.
    #[getter]
    fn offset(&self) -> u64 {
        self.0.offset().0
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

    /// Its headers exactly as they are stored.
    #[getter]
    fn header_items(&self) -> Vec<(&[u8], &[u8])> {
        self.0.headers().collect()
    }

    fn __eq__(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a.offset(), a.timestamp(), a.key(), a.value())
            == (b.offset(), b.timestamp(), b.key(), b.value())
            && a.headers().eq(b.headers())
    }

    fn __hash__(&self) -> u64 {
        self.0.offset().0
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (key, value) = (show(py, self.0.key())?, show(py, self.0.value())?);
        Ok(format!("Entry(offset={}, key={key}, value={value})", self.0.offset()))
    }
}
