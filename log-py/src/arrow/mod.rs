//! Entries as a stream of Arrow record batches, handed over by the Arrow PyCapsule interface.
//!
//! The consumer pulls one batch at a time, on any thread and with or without the GIL, so nothing
//! here calls into Python after the capsule is made.

mod columns;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

pub use self::columns::Columns;

/// Where a stream's entries come from.
pub trait Source: Send + 'static {
    /// Whether it is a topic, whose rows have a partition.
    const IS_TOPIC: bool = false;

    /// Pushes entries until `columns` is full or there are no more. It must not step over an
    /// error: the next call gives that again.
    fn fill(&mut self, columns: &mut Columns) -> tidelog::Result<()>;
}

struct Stream<S> {
    source: S,
    columns: Columns,
}

impl<S: Source> Iterator for Stream<S> {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let outcome = self.source.fill(&mut self.columns);
        // The source has moved past these entries, so they go out before any error that follows.
        if !self.columns.is_empty() {
            return Some(self.columns.take());
        }
        // The message becomes a C string.
        let message = outcome.as_ref().err()?.to_string().replace('\0', "");
        Some(Err(ArrowError::IoError(message, std::io::ErrorKind::Other.into())))
    }
}

impl<S: Source> RecordBatchReader for Stream<S> {
    fn schema(&self) -> SchemaRef {
        columns::schema(S::IS_TOPIC)
    }
}

/// What `__arrow_c_stream__` returns. It reads nothing until a batch is asked for, since DuckDB
/// takes one stream for the schema and another for the rows.
pub fn stream(py: Python<'_>, source: impl Source, follow: bool) -> PyResult<Bound<'_, PyCapsule>> {
    if follow {
        return Err(PyValueError::new_err(
            "an Arrow stream cannot wait for entries: leave out follow=True, and pass the reader \
             again for what has come since",
        ));
    }
    let stream = Stream { source, columns: Columns::default() };
    PyCapsule::new_with_value(
        py,
        FFI_ArrowArrayStream::new(Box::new(stream)),
        c"arrow_array_stream",
    )
}
