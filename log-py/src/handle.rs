//! A log's calls. A directory's call is done at once, without the GIL. Any other may wait for the
//! network, so it is left under way, where Ctrl-C or an event loop can take over.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use tidelog::cluster::{Ack, Call, Client, ClientOptions, Security, Url, blocking};
use tidelog::{Error, ErrorKind, Log, Offset, Result, Retention, Ticket};

use crate::batch::Batch;
use crate::consumer::{self, Consumer};
use crate::entry::Entry;
use crate::errors::{raise, to_json, unblocked};
use crate::local::codec;
use crate::pending::Pending;
use crate::reader::Reader;
use crate::topic::{self, Shape, Topic};

/// A log, and its number if it is a partition.
#[pyclass(module = "tidelog._native", frozen)]
pub struct Handle(pub Log, pub Option<u32>);

/// Makes a call, on the blocking log or on the async one, and converts its result.
macro_rules! call {
    ($py:ident, $handle:expr, |$log:ident| $call:expr, $convert:expr) => {
        if $handle.0.local().is_some() {
            let $log = &$handle.0;
            Pending::now($py, || $call.and_then($convert))
        } else {
            let $log = $handle.0.as_async().clone();
            Ok(Pending::new(async move { $call.await.and_then($convert) }))
        }
    };
}

fn pair(offsets: Range<Offset>) -> (u64, u64) {
    (offsets.start.0, offsets.end.0)
}

pub fn nothing((): ()) -> Result<Option<u8>> {
    Ok(None)
}

fn needs(py: Python<'_>, what: &str) -> PyErr {
    raise(py, Error::new(ErrorKind::InvalidInput, format!("this needs {what}")))
}

pub fn done(call: Call<()>) -> Pending {
    Pending::new(async { call.await.and_then(nothing) })
}

impl Handle {
    fn local(&self, py: Python<'_>) -> PyResult<&tidelog::local::Log> {
        self.0.local().ok_or_else(|| needs(py, "a local log"))
    }

    fn cluster(&self, py: Python<'_>) -> PyResult<&Client> {
        self.0.as_async().cluster().ok_or_else(|| needs(py, "a cluster"))
    }
}

#[pyfunction]
pub fn connect(
    py: Python<'_>,
    url: &str,
    timeout: Duration,
    leader_only: bool,
    stop_on_error: bool,
    compression: Option<&str>,
    tls: (Option<PathBuf>, Option<PathBuf>, Option<PathBuf>, bool),
) -> PyResult<Pending> {
    crate::logging::start();
    let client = unblocked(py, || {
        let security = Security::from_settings(tls.0, tls.1, tls.2, tls.3)?;
        let ack = if leader_only { Ack::Leader } else { Ack::Committed };
        let options = ClientOptions::new().security(security).timeout(timeout).ack(ack);
        let options = options.stop_on_error(stop_on_error);
        let options = codec(compression)?.into_iter().fold(options, ClientOptions::compression);
        blocking::Client::unconnected(url, options)
    })?;
    let partition = Url::parse(url).ok().and_then(|url| url.partition);
    Ok(Pending::new(async move {
        client.as_async().reach().await.map(|()| Handle(client.into(), partition))
    }))
}

#[pymethods]
impl Handle {
    fn batch(&self) -> Batch {
        Batch::new(self.0.limits())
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
        let mut batch = Batch::recycled(self.0.limits());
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
        let limited = self
            .0
            .cluster()
            .zip(timeout)
            .map(|(it, limit)| Self(it.with_timeout(limit).into(), self.1));
        let receipt = |ticket: Ticket| {
            Ok((ticket.offsets().map(pair), Pending::new(async { ticket.await.map(pair) })))
        };
        call!(py, limited.as_ref().unwrap_or(self), |log| log.submit_batch(&batch), receipt)
    }

    fn sync(&self, py: Python<'_>) -> PyResult<Pending> {
        call!(py, self, |log| log.sync(), nothing)
    }

    /// With `other_way` a local log includes what is uncommitted, and a cluster reads linearizably.
    fn read(
        &self,
        py: Python<'_>,
        range: (Option<u64>, Option<u64>),
        follow: bool,
        timeout: Option<Duration>,
        other_way: bool,
    ) -> PyResult<Pending> {
        let range = (range.0.map(Offset), range.1.map(Offset));
        let partition = self.1;
        match self.0.local() {
            _ if !other_way => {
                let pending = call!(py, self, |log| log.read(range), |it| Ok(Reader::new(
                    it, partition, follow, timeout
                )));
                Ok(pending?.started(py))
            }
            Some(log) => Pending::now(py, || {
                Ok(Reader::new(log.read_uncommitted(range)?, None, follow, timeout))
            }),
            None => {
                let reader = self.cluster(py)?.read_linearizable(range);
                Ok(Pending::new(async move {
                    Ok(Reader::new(reader.await?, partition, follow, timeout))
                }))
            }
        }
    }

    fn get(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        let partition = self.1;
        let wrap = move |entry: Option<_>| Ok(entry.map(|it| Entry::of_partition(it, partition)));
        match self.0.local().filter(|log| offset < log.local_offset().0).cloned() {
            Some(evicted) => Pending::spawn(move || evicted.get(offset).and_then(wrap)),
            None => call!(py, self, |log| log.get(offset), wrap),
        }
    }

    fn offset_at(&self, py: Python<'_>, time: i64) -> PyResult<Pending> {
        call!(py, self, |log| log.offset_at(time), |offset| Ok(offset.0))
    }

    /// The first offset for 0, the high-water mark for 1, and the next offset for 2.
    fn mark(&self, py: Python<'_>, which: u8) -> PyResult<Pending> {
        let plain = |offset: Offset| Ok(offset.0);
        let pending = match which {
            0 => call!(py, self, |log| log.first_offset(), plain),
            1 => call!(py, self, |log| log.high_watermark(), plain),
            _ => call!(py, self, |log| log.next_offset(), plain),
        };
        Ok(pending?.started(py))
    }

    fn last_sequence(&self, py: Python<'_>, producer: u64) -> PyResult<Pending> {
        call!(py, self, |log| log.last_sequence(producer), Ok)
    }

    fn stats(&self, py: Python<'_>) -> PyResult<Pending> {
        call!(py, self, |log| log.stats(), |stats| to_json(&stats))
    }

    fn trim_before(&self, py: Python<'_>, offset: u64) -> PyResult<Pending> {
        call!(py, self, |log| log.trim_before(offset), nothing)
    }

    fn retain(
        &self,
        py: Python<'_>,
        rule: (Option<u64>, Option<Duration>, bool, bool),
    ) -> PyResult<Pending> {
        let rule = retention(rule);
        call!(py, self, |log| log.retain(&rule), nothing)
    }

    fn cursors(&self, py: Python<'_>) -> PyResult<Pending> {
        let plain = |cursors: Vec<(String, Offset)>| {
            Ok(cursors.into_iter().map(|(name, at)| (name, at.0)).collect::<Vec<_>>())
        };
        call!(py, self, |log| log.cursors(), plain)
    }

    #[staticmethod]
    fn check_cursor_name(py: Python<'_>, name: &str) -> PyResult<()> {
        tidelog::local::Cursor::check_name(name).map_err(|error| raise(py, error))
    }

    fn cursor_offset(&self, py: Python<'_>, name: String) -> PyResult<Pending> {
        call!(py, self, |log| log.cursor(&name)?.offset(), |offset| Ok(offset.map(u64::from)))
    }

    fn cursor_commit(&self, py: Python<'_>, name: String, offset: u64) -> PyResult<Pending> {
        call!(py, self, |log| log.cursor(&name)?.commit(offset), nothing)
    }

    fn cursor_commit_if(
        &self,
        py: Python<'_>,
        name: String,
        expected: Option<u64>,
        offset: u64,
    ) -> PyResult<Pending> {
        call!(py, self, |log| log.cursor(&name)?.commit_if(expected.map(Offset), offset), nothing)
    }

    fn cursor_delete(&self, py: Python<'_>, name: String) -> PyResult<Pending> {
        call!(py, self, |log| log.cursor(&name)?.delete(), nothing)
    }

    fn backup(&self, dir: PathBuf) -> PyResult<Pending> {
        let source = self.0.clone();
        let options = tidelog::local::Options::new();
        Pending::spawn(move || {
            tidelog::local::check_directory(&dir)?;
            tidelog::local::backup(source.as_source(), dir, &options).map(pair)
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        unblocked(py, || self.0.close())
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

    fn pack(&self, py: Python<'_>) -> PyResult<Pending> {
        let log = self.local(py)?.clone();
        Pending::spawn(move || log.pack().and_then(nothing))
    }

    fn publish(&self, py: Python<'_>) -> PyResult<Pending> {
        let log = self.local(py)?.clone();
        Pending::spawn(move || log.publish().and_then(nothing))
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
        let client = self.cluster(py)?;
        let call = if wait_healthy { client.wait_healthy() } else { client.status() };
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn topic(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        Ok(Topic::opening(self.cluster(py)?.topic(name), self.0.limits()))
    }

    fn create_topic(&self, py: Python<'_>, name: &str, shape: Shape) -> PyResult<Pending> {
        let call = self.cluster(py)?.create_topic(name, &topic::options(shape));
        Ok(Topic::opening(call, self.0.limits()))
    }

    fn alter_topic(&self, py: Python<'_>, name: &str, shape: Shape) -> PyResult<Pending> {
        let call = self.cluster(py)?.alter_topic(name, &topic::options(shape));
        Ok(Topic::opening(call, self.0.limits()))
    }

    fn delete_topic(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.delete_topic(name)))
    }

    fn restore(&self, py: Python<'_>, bucket: &str) -> PyResult<Pending> {
        let call = self.cluster(py)?.restore(bucket);
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn topics(&self, py: Python<'_>) -> PyResult<Pending> {
        let call = self.cluster(py)?.topics();
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn consume(
        &self,
        py: Python<'_>,
        group: &str,
        topics: Vec<String>,
        options: consumer::Options,
    ) -> PyResult<Pending> {
        let (client, topics) =
            (self.cluster(py)?, Vec::from_iter(topics.iter().map(String::as_str)));
        Consumer::joining(py, options, |options| client.consume(group, &topics, options))
    }

    fn groups(&self, py: Python<'_>) -> PyResult<Pending> {
        let call = self.cluster(py)?.groups();
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn describe_group(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        let call = self.cluster(py)?.describe_group(name);
        Ok(Pending::new(async { to_json(&call.await?) }))
    }

    fn reset_group(
        &self,
        py: Python<'_>,
        name: &str,
        topic: &str,
        partition: Option<u32>,
        to: consumer::Start,
    ) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.reset_group(name, topic, partition, consumer::start(to))))
    }

    fn delete_group(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.delete_group(name)))
    }

    fn add_member(
        &self,
        py: Python<'_>,
        id: u64,
        address: &str,
        topics_only: bool,
    ) -> PyResult<Pending> {
        let add = if topics_only { Client::add_topics_only_member } else { Client::add_member };
        Ok(done(add(self.cluster(py)?, id, address)))
    }

    fn move_member(&self, py: Python<'_>, id: u64, address: &str) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.move_member(id, address)))
    }

    fn remove_member(&self, py: Python<'_>, id: u64) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.remove_member(id)))
    }

    fn transfer_leader(&self, py: Python<'_>, to: u64) -> PyResult<Pending> {
        Ok(done(self.cluster(py)?.transfer_leader(to)))
    }
}

pub fn retention(parts: (Option<u64>, Option<Duration>, bool, bool)) -> Retention {
    let mut rule = Retention::new();
    (rule.max_bytes, rule.max_age, rule.drop_applied, rule.pass_cursors) = parts;
    rule
}
