//! A topic's calls. Each may wait for the network, so it is left under way.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tidelog::cluster::{Call, blocking};
use tidelog::{Limits, Offset, Record, Result, TopicOptions, TopicStart, TopicTicket, aio};

use crate::batch::Batch;
use crate::consumer::{self, Consumer};
use crate::errors::{raise, to_json};
use crate::handle::{Handle, nothing};
use crate::pending::Pending;
use crate::topic_reader::TopicReader;

/// Partitions, replicas and settings.
pub type Shape = (Option<u32>, Option<u32>, Vec<(String, String)>);

pub fn options((partitions, replicas, settings): Shape) -> TopicOptions {
    let options = partitions.into_iter().fold(TopicOptions::new(), TopicOptions::partitions);
    let options = replicas.into_iter().fold(options, TopicOptions::replicas);
    settings.into_iter().fold(options, |options, (name, value)| options.set(name, value))
}

#[pyclass(module = "tidelog._native", frozen)]
pub struct Topic {
    topic: aio::Topic,
    limits: Limits,
}

impl Topic {
    pub fn opening(call: Call<aio::Topic>, limits: Limits) -> Pending {
        Pending::new(async move { Ok(Self { topic: call.await?, limits }) })
    }
}

async fn submit(topic: &aio::Topic, entry: tidelog::Entry) -> Result<TopicTicket> {
    let headers: Vec<_> = entry.headers().collect();
    let record = match entry.value() {
        Some(value) => entry.key().into_iter().fold(Record::new(value), Record::key),
        None => Record::tombstone(entry.key().unwrap_or_default()),
    };
    let record = entry.parts().timestamp().into_iter().fold(record, Record::timestamp);
    topic.submit(record.headers(&headers)).await
}

#[pymethods]
impl Topic {
    #[getter]
    fn name(&self) -> &str {
        self.topic.name()
    }

    #[getter]
    fn partitions(&self) -> u32 {
        self.topic.partitions()
    }

    fn partition(&self, py: Python<'_>, index: u32) -> PyResult<Handle> {
        let client = self.topic.partition(index).map_err(|error| raise(py, error))?;
        Ok(Handle(blocking::Client::from(client).into(), Some(index)))
    }

    fn batch(&self) -> Batch {
        Batch::new(self.limits)
    }

    /// Queues the one entry of `batch`. The result is its partition, and the wait for its offset.
    fn submit(&self, batch: &Batch, timeout: Option<Duration>) -> PyResult<Pending> {
        let topic = timeout.map_or_else(|| self.topic.clone(), |it| self.topic.with_timeout(it));
        let entry = batch.entries(Offset(0)).next();
        let entry = entry.ok_or_else(|| PyValueError::new_err("there is no entry to submit"))?;
        Ok(Pending::new(async move {
            let ticket = submit(&topic, entry?).await?;
            Ok((ticket.partition(), Pending::new(async { Ok(ticket.await?.offset.0) })))
        }))
    }

    fn sync(&self) -> Pending {
        let topic = self.topic.clone();
        Pending::new(async move { topic.sync().await.and_then(nothing) })
    }

    fn consume(
        &self,
        py: Python<'_>,
        group: &str,
        options: consumer::Options,
    ) -> PyResult<Pending> {
        Consumer::joining(py, options, |options| self.topic.consume(group, options))
    }

    fn describe(&self) -> Pending {
        let call = self.topic.describe();
        Pending::new(async { to_json(&call.await?) })
    }

    /// It starts at `since` if that is given, or else at `offsets`, or else at the end.
    fn read(
        &self,
        offsets: Option<Vec<u64>>,
        since: Option<i64>,
        follow: bool,
        timeout: Option<Duration>,
    ) -> Pending {
        let call = self.topic.read(match (since, offsets) {
            (Some(time), _) => TopicStart::Time(time),
            (None, Some(offsets)) => TopicStart::Offsets(offsets.into_iter().map(Offset).collect()),
            (None, None) => TopicStart::End,
        });
        Pending::new(async move { Ok(TopicReader::new(call.await?, follow, timeout)) })
    }
}
