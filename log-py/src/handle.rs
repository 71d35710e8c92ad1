//! What a local log and a group have in common. A local call is done at once, without the GIL; a
//! group's is left under way.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use log_replica::{Ack, Client, ClientOptions, Security, blocking};
use log_segment::{Error, ErrorKind, Log, Offset, Result, Retention};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::entry::Entry;
use crate::errors::{raise, to_json, unblocked};
use crate::pending::Pending;
use crate::reader::{Reader, Source};

#[derive(Clone)]
pub enum Target {
    Local(Log),
    Group(Client),
}

#[pyclass(module = "tidelog._native", frozen)]
pub struct Handle(pub Target);

/// Makes the same call on either target, and converts its result. On a local log the call gives
/// the result itself, and on a group a future of it.
macro_rules! either {
    ($py:ident, $handle:expr, |$log:ident| $call:expr, $convert:expr) => {
        match &$handle.0 {
            Target::Local($log) => Pending::now($py, || $call.and_then($convert)),
            Target::Group(client) => {
                let $log = client.clone();
                Ok(Pending::new(async move { $call.await.and_then($convert) }))
            }
        }
    };
}

fn pair(offsets: Range<Offset>) -> (u64, u64) {
    (offsets.start.0, offsets.end.0)
}

fn nothing((): ()) -> Result<Option<u8>> {
    Ok(None)
}

impl Handle {
    pub fn local(&self, py: Python<'_>) -> PyResult<&Log> {
        match &self.0 {
            Target::Local(log) => Ok(log),
            Target::Group(_) => {
                Err(raise(py, Error::new(ErrorKind::InvalidInput, "this needs a local log")))
            }
        }
    }

    fn group(&self, py: Python<'_>) -> PyResult<Client> {
        match &self.0 {
            Target::Group(client) => Ok(client.clone()),
            Target::Local(_) => {
                Err(raise(py, Error::new(ErrorKind::InvalidInput, "this needs a group")))
            }
        }
    }

    fn admin<F>(&self, py: Python<'_>, call: impl FnOnce(Client) -> F) -> PyResult<Pending>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let call = call(self.group(py)?);
        Ok(Pending::new(async { call.await.and_then(nothing) }))
    }

    pub fn with_source<T>(&self, work: impl FnOnce(&dyn log_segment::Source) -> T) -> T {
        match &self.0 {
            Target::Local(log) => work(log),
            Target::Group(client) => work(&blocking::Client::from(client.clone())),
        }
    }
}

#[pyfunction]
pub fn connect(
    py: Python<'_>,
    url: &str,
    timeout: Duration,
    leader_only: bool,
    stop_on_error: bool,
    tls: (Option<PathBuf>, Option<PathBuf>, Option<PathBuf>, bool),
) -> PyResult<Pending> {
    crate::logging::start();
    let client = unblocked(py, || {
        let security = Security::from_settings(tls.0, tls.1, tls.2, tls.3)?;
        let ack = if leader_only { Ack::Leader } else { Ack::Committed };
        let options = ClientOptions::new().security(security).timeout(timeout).ack(ack);
        let options = options.stop_on_error(stop_on_error);
        Ok(blocking::Client::unconnected(url, options)?.as_async().clone())
    })?;
    Ok(Pending::new(async move { client.reach().await.map(|()| Handle(Target::Group(client))) }))
}

#[pymethods]
impl Handle {
    fn batch(&self) -> Batch {
        Batch::new(match &self.0 {
            Target::Local(log) => log.limits(),
            Target::Group(client) => client.limits(),
        })
    }

    /// Appends on the calling thread, as the sync mode says. Local logs only.
    fn append(&self, py: Python<'_>, batch: &Batch) -> PyResult<(u64, u64)> {
        let (log, batch) = (self.local(py)?, &batch.inner);
        unblocked(py, || log.append_batch(batch).map(pair))
    }

    /// Makes a batch and appends it, in one call. Local logs only.
    fn append_items(
        &self,
        py: Python<'_>,
        items: &Bound<'_, PyAny>,
        parts: &Bound<'_, PyAny>,
    ) -> PyResult<(u64, u64)> {
        let mut batch = self.batch();
        batch.extend(py, items, parts)?;
        let offsets = self.append(py, &batch);
        batch.recycle();
        offsets
    }

    /// Queues a batch. The result is its offsets, if they are known yet, and the wait for them to be
    /// acknowledged.
    fn submit(
        &self,
        py: Python<'_>,
        batch: &mut Batch,
        timeout: Option<Duration>,
    ) -> PyResult<Pending> {
        let batch = std::mem::take(&mut batch.inner);
        match &self.0 {
            Target::Local(log) => Pending::now(py, || {
                let ticket = log.submit_batch(&batch)?;
                Ok((Some(pair(ticket.offsets())), Pending::new(async { ticket.await.map(pair) })))
            }),
            Target::Group(client) => {
                let client = timeout.map_or_else(|| client.clone(), |it| client.with_timeout(it));
                Ok(Pending::new(async move {
                    let ticket = client.submit_batch(&batch).await?;
                    Ok((None::<(u64, u64)>, Pending::new(async { ticket.await.map(pair) })))
                }))
            }
        }
    }

    fn sync(&self, py: Python<'_>) -> PyResult<Pending> {
        either!(py, self, |log| log.sync(), nothing)
    }

    /// With `other_way` a local log includes what is uncommitted, and a group reads linearizably.
    fn read(
        &self,
        py: Python<'_>,
        range: (Option<u64>, Option<u64>),
        follow: bool,
        timeout: Option<Duration>,
        other_way: bool,
    ) -> PyResult<Pending> {
        let range = (range.0.map(Offset), range.1.map(Offset));
        match &self.0 {
            Target::Local(log) => Pending::now(py, || {
                let reader = if other_way { log.read_uncommitted(range) } else { log.read(range) };
                Ok(Reader::new(Source::Local(reader?), follow, timeout))
            }),
            Target::Group(client) => {
                let reader =
                    if other_way { client.read_linearizable(range) } else { client.read(range) };
                Ok(Pending::new(async move {
                    Ok(Reader::new(Source::Group(reader.await?), follow, timeout))
                }))
            }
        }
    }

    fn get(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        either!(py, self, |log| log.get(offset), |entry| Ok(entry.map(Entry)))
    }

    fn offset_at(&self, py: Python<'_>, time: i64) -> PyResult<Pending> {
        either!(py, self, |log| log.offset_at(time), |offset| Ok(offset.0))
    }

    /// The first offset for 0, the high-water mark for 1, and the next offset for 2.
    fn mark(&self, py: Python<'_>, which: u8) -> PyResult<Pending> {
        let which = usize::from(which.min(2));
        match &self.0 {
            Target::Local(log) => {
                let mark = [Log::first_offset, Log::high_watermark, Log::next_offset][which];
                Pending::now(py, || log.check().map(|()| mark(log).0))
            }
            Target::Group(client) => {
                let call = [Client::first_offset, Client::high_watermark, Client::next_offset]
                    [which](client);
                Ok(Pending::new(async { call.await.map(u64::from) }))
            }
        }
    }

    fn last_sequence(&self, py: Python<'_>, producer: u64) -> PyResult<Pending> {
        either!(py, self, |log| log.last_sequence(producer), Ok)
    }

    fn stats(&self, py: Python<'_>) -> PyResult<Pending> {
        either!(py, self, |log| log.stats(), |stats| to_json(&stats))
    }

    fn trim_before(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        either!(py, self, |log| log.trim_before(offset), nothing)
    }

    fn retain(
        &self,
        py: Python<'_>,
        rule: (Option<u64>, Option<Duration>, bool, bool),
    ) -> PyResult<Pending> {
        let rule = retention(rule);
        either!(py, self, |log| log.retain(&rule), nothing)
    }

    fn cursors(&self, py: Python<'_>) -> PyResult<Pending> {
        let plain = |cursors: Vec<(String, Offset)>| {
            Ok(cursors.into_iter().map(|(name, at)| (name, at.0)).collect::<Vec<_>>())
        };
        either!(py, self, |log| log.cursors(), plain)
    }

    #[staticmethod]
    fn check_cursor_name(py: Python<'_>, name: &str) -> PyResult<()> {
        log_segment::Cursor::check_name(name).map_err(|error| raise(py, error))
    }

    fn cursor_offset(&self, py: Python<'_>, name: String) -> PyResult<Pending> {
        either!(py, self, |log| log.cursor(&name)?.offset(), |offset| Ok(offset.map(u64::from)))
    }

    fn cursor_commit(&self, py: Python<'_>, name: String, offset: u64) -> PyResult<Pending> {
        either!(py, self, |log| log.cursor(&name)?.commit(offset), nothing)
    }

    fn cursor_commit_if(
        &self,
        py: Python<'_>,
        name: String,
        expected: Option<u64>,
        offset: u64,
    ) -> PyResult<Pending> {
        either!(py, self, |log| log.cursor(&name)?.commit_if(expected.map(Offset), offset), nothing)
    }

    fn cursor_delete(&self, py: Python<'_>, name: String) -> PyResult<Pending> {
        either!(py, self, |log| log.cursor(&name)?.delete(), nothing)
    }

    fn backup(&self, dir: PathBuf) -> PyResult<Pending> {
        let source = Self(self.0.clone());
        let options = log_segment::Options::new();
        Pending::spawn(move || {
            log_segment::check_directory(&dir)?;
            source.with_source(|it| log_segment::backup(it, dir, &options)).map(pair)
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        unblocked(py, || match &self.0 {
            Target::Local(log) => log.close(),
            Target::Group(client) => {
                client.close();
                Ok(())
            }
        })
    }

    fn sync_to(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        let log = self.local(py)?;
        Pending::now(py, || log.sync_to(offset).and_then(nothing))
    }

    fn truncate_from(&self, py: Python<'_>, offset: u64, discard: bool) -> PyResult<Pending> {
        let log = self.local(py)?;
        let truncate =
            || if discard { log.truncate_discarding(offset) } else { log.truncate_from(offset) };
        Pending::now(py, || truncate().and_then(nothing))
    }

    fn restart_at(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        let log = self.local(py)?;
        Pending::now(py, || log.restart_at(offset).and_then(nothing))
    }

    fn compact(&self, py: Python<'_>) -> PyResult<Pending> {
        let log = self.local(py)?.clone();
        Pending::spawn(move || log.compact().and_then(nothing))
    }

    fn verify(&self, py: Python<'_>) -> PyResult<Pending> {
        let log = self.local(py)?.clone();
        Pending::spawn(move || to_json(&log.verify()?))
    }

    fn checkpoint(&self, py: Python<'_>, offset: u64) -> PyResult<crate::local::CheckpointWriter> {
        let log = self.local(py)?;
        unblocked(py, || log.checkpoint(offset).map(Into::into))
    }

    fn latest_checkpoint(&self, py: Python<'_>) -> PyResult<Pending> {
        let log = self.local(py)?;
        Pending::now(py, || Ok(log.latest_checkpoint()?.map(crate::local::Checkpoint)))
    }

    fn status(&self, py: Python<'_>, wait_healthy: bool) -> PyResult<Pending> {
        let client = self.group(py)?;
        let call = if wait_healthy { client.wait_healthy() } else { client.status() };
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn add_member(&self, py: Python<'_>, id: u64, address: &str) -> PyResult<Pending> {
        self.admin(py, |client| client.add_member(id, address))
    }

    fn move_member(&self, py: Python<'_>, id: u64, address: &str) -> PyResult<Pending> {
        self.admin(py, |client| client.move_member(id, address))
    }

    fn remove_member(&self, py: Python<'_>, id: u64) -> PyResult<Pending> {
        self.admin(py, |client| client.remove_member(id))
    }

    fn transfer_leader(&self, py: Python<'_>, to: u64) -> PyResult<Pending> {
        self.admin(py, |client| client.transfer_leader(to))
    }
}

pub fn retention(parts: (Option<u64>, Option<Duration>, bool, bool)) -> Retention {
    let mut rule = Retention::new();
    (rule.max_bytes, rule.max_age, rule.drop_applied, rule.pass_cursors) = parts;
    rule
}
