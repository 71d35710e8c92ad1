//! `tidelog._native`: what the Python package needs of the Rust crates. The package gives it its
//! names, defaults and documentation.
//!
//! Every wait lets go of the GIL, and no thread of the store or the network ever waits for it,
//! except to call a state machine.

mod arrow;
mod batch;
mod consumer;
mod entry;
mod errors;
mod handle;
mod local;
mod logging;
mod node;
mod pending;
mod reader;
mod spares;
mod topic;
mod topic_reader;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        batch::Batch,
        consumer::Consumer,
        entry::Entry,
        errors::begin_exit,
        handle::{Handle, connect},
        local::{Checkpoint, CheckpointWriter, open, repair},
        logging::end_logging,
        node::{Node, start_node},
        pending::{Notifier, Pending},
        reader::Reader,
        topic::Topic,
        topic_reader::TopicReader,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Unix milliseconds for a date and time with its offset, read as the command reads it.
    #[pyfunction]
    fn parse_timestamp(text: &str) -> PyResult<i64> {
        log_cli::parse_timestamp(text)
            .map_err(|advice| PyValueError::new_err(format!("{text:?} is not a time: {advice}")))
    }

    /// Runs the `tidelog` command, and gives its exit code.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| log_cli::run(arguments))
    }
}
