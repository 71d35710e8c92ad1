//! What only a directory has: its options, its checkpoints and its repair.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tidelog::local::{Compaction, Options, ReadMode, SyncMode};
use tidelog::{Compression, Error, ErrorKind, Limits, Log, Result};

use crate::batch::bytes_of;
use crate::errors::{raise, to_json, unblocked};
use crate::handle::{Handle, retention};
use crate::pending::{Pending, in_slices};

/// The arguments of `tidelog.open`, checked. `None` leaves the store's default.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    readonly: bool,
    create: bool,
    lock_timeout: Duration,
    segment_bytes: Option<u64>,
    segment_age: Option<Duration>,
    manual_sync: bool,
    sync_interval: Option<Duration>,
    mmap: bool,
    retention: (Option<u64>, Option<Duration>, bool, bool),
    compact: bool,
    tombstone_grace: Option<Duration>,
    entry_bytes: Option<usize>,
    batch_bytes: Option<usize>,
    key_bytes: Option<usize>,
    queue_bytes: Option<usize>,
    max_producers: Option<usize>,
    compression: Option<String>,
    bucket: Option<String>,
    local_bytes: Option<u64>,
    local_age: Option<Duration>,
    upload_interval: Option<Duration>,
}

pub fn codec(name: Option<&str>) -> Result<Option<Compression>> {
    let parsed = name.map(str::parse::<Compression>).transpose();
    parsed.map_err(|unknown| Error::new(ErrorKind::InvalidInput, unknown))
}

impl Settings {
    fn options(&self) -> Result<Options> {
        let mut limits = Limits::default();
        limits.entry_bytes = self.entry_bytes.unwrap_or(limits.entry_bytes);
        limits.batch_bytes = self.batch_bytes.unwrap_or(limits.batch_bytes);
        limits.key_bytes = self.key_bytes.unwrap_or(limits.key_bytes);
        let otherwise = if self.manual_sync { SyncMode::Manual } else { SyncMode::Always };
        let options = Options::new()
            .read_only(self.readonly)
            .create(self.create)
            .sync_mode(self.sync_interval.map_or(otherwise, SyncMode::Interval))
            .read_mode(if self.mmap { ReadMode::Map } else { ReadMode::Pread })
            .retention(retention(self.retention))
            .limits(limits);
        let options = self.segment_bytes.into_iter().fold(options, Options::segment_bytes);
        let options = self.segment_age.into_iter().fold(options, Options::segment_age);
        let options = self.queue_bytes.into_iter().fold(options, Options::queue_bytes);
        let options = self.max_producers.into_iter().fold(options, Options::max_producers);
        let options = self.bucket.iter().fold(options, Options::bucket);
        let options = self.local_bytes.into_iter().fold(options, Options::local_bytes);
        let options = self.local_age.into_iter().fold(options, Options::local_age);
        let options = self.upload_interval.into_iter().fold(options, Options::upload_interval);
        let rule =
            self.tombstone_grace.into_iter().fold(Compaction::new(), Compaction::tombstone_grace);
        let options =
            codec(self.compression.as_deref())?.into_iter().fold(options, Options::compression);
        Ok(options.compaction(rule.background(self.compact)))
    }
}

#[pyfunction]
pub fn open(py: Python<'_>, dir: PathBuf, settings: Settings) -> PyResult<Handle> {
    crate::logging::start();
    if !dir.to_str().is_some_and(tidelog::local::is_bucket_url) {
        unblocked(py, || tidelog::local::check_directory(&dir))?;
    }
    let (options, mut locked) = (settings.options().map_err(|error| raise(py, error))?, None);
    let opened = in_slices(py, Some(settings.lock_timeout), |slice| {
        match tidelog::Options::new().local(options.clone().lock_timeout(slice)).open(&dir) {
            Err(error) if error.kind() == ErrorKind::Locked => locked = Some(Err(error)),
            opened => return Some(opened),
        }
        None
    })?;
    let opened = opened
        .or(locked)
        .unwrap_or_else(|| Err(Error::new(ErrorKind::Locked, "the log is locked")));
    opened.map(|log| Handle(log, None)).map_err(|error| raise(py, error))
}

#[pyfunction]
pub fn repair(dir: PathBuf, source: Option<&Handle>, accept_loss: bool) -> PyResult<Pending> {
    crate::logging::start();
    let source = source.map(|handle| handle.0.clone());
    Pending::spawn(move || {
        tidelog::local::check_directory(&dir)?;
        let source = source.as_ref().map(Log::as_source);
        let options = tidelog::bucket::enable_local(Options::new());
        let done = tidelog::local::repair(dir, source, accept_loss, &options)?;
        let kept_aside: Vec<_> = done.kept_aside.iter().map(|it| it.to_string_lossy()).collect();
        to_json(&(done.damage, done.lost, kept_aside, done.lost_checkpoints, done.state_lost_below))
    })
}

#[pyclass(module = "tidelog._native")]
pub struct CheckpointWriter(Option<tidelog::local::CheckpointWriter>);

impl From<tidelog::local::CheckpointWriter> for CheckpointWriter {
    fn from(writer: tidelog::local::CheckpointWriter) -> Self {
        Self(Some(writer))
    }
}

fn finished() -> Error {
    Error::new(ErrorKind::Closed, "the checkpoint is finished")
}

#[pymethods]
impl CheckpointWriter {
    fn write(&mut self, py: Python<'_>, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let state = bytes_of("a checkpoint", state)?;
        let state = state.as_bytes();
        unblocked(py, || Ok(self.0.as_mut().ok_or_else(finished)?.write_all(state)?))
    }

    fn commit(&mut self, py: Python<'_>) -> PyResult<()> {
        unblocked(py, || self.0.take().ok_or_else(finished)?.commit())
    }

    fn discard(&mut self) {
        self.0 = None;
    }
}

#[pyclass(module = "tidelog._native", frozen)]
pub struct Checkpoint(pub tidelog::local::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[getter]
    fn offset(&self) -> u64 {
        self.0.offset().0
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at<'py>(
        &self,
        py: Python<'py>,
        position: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &unblocked(py, || self.0.read_at(position, size))?))
    }
}
