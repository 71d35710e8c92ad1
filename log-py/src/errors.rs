//! Raises the store's errors as the exceptions of `tidelog._errors`.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use tidelog::{Error, ErrorKind, Result};

/// The thread that has begun to end the interpreter.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

/// Says that the interpreter is ending, and is about to stop the nodes that are still running.
#[pyfunction]
pub fn begin_exit() {
    EXITING.get_or_init(|| thread::current().id());
}

pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    // A daemon thread is about to be dropped anyway. This ends it without a traceback, and a later
    // exit handler can still join it.
    if EXITING.get().is_some_and(|&exiting| exiting != thread::current().id())
        && matches!(
            error.kind(),
            ErrorKind::Closed | ErrorKind::OutcomeUnknown | ErrorKind::Unavailable
        )
        && !crate::node::is_in_callback()
    {
        return PySystemExit::new_err(());
    }
    let damage =
        error.damage().map(|it| (it.file.as_os_str(), it.offsets.start.0, it.offsets.end.0));
    let kind = format!("{:?}", error.kind());
    let details =
        (kind, error.to_string(), error.os_error(), error.first_offset().map(u64::from), damage);
    let made =
        py.import("tidelog._errors").and_then(|errors| errors.call_method1("of_kind", details));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs a call that may block, without the GIL.
pub fn unblocked<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(call).map_err(|error| raise(py, error))
}

pub fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::new(ErrorKind::InvalidInput, error))
}
