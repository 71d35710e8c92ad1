//! A partition that this node leads, for one client.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::select_all;
use log_core::{Batch, Epoch, Offset, Position};
use log_segment::{Error, ErrorKind, Log, Result};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::super::log::TopicLog;
use super::Session;
use crate::api::{Failure, unexpected};
use crate::node::host::Host;
use crate::node::host::requests::on_entries;
use crate::node::hosted::Hosted;
use crate::protocol::{Ack, Reply, Request};
use crate::topics::{LogKey, TopicId};

/// Why a partition did not do what was asked.
#[derive(Debug)]
pub enum Refused {
    /// Nothing was done.
    NotLeader,
    Error(Error),
}

impl From<Failure> for Refused {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader => Self::NotLeader,
            failure => Self::Error(failure.into()),
        }
    }
}

/// A partition that this node led when it was looked up, and how it stood then.
pub struct Led {
    pub epoch: Epoch,
    pub first_offset: Offset,
    /// A new leader's may be behind its predecessor's. See [`Self::confirmed_mark`].
    pub mark: Offset,
    host: Arc<Host>,
    log: TopicLog,
}

/// Changes in the partitions of some topics.
pub struct News(Vec<watch::Receiver<()>>);

impl News {
    /// Waits for one that has come since this was made or last waited for.
    pub async fn changed(&mut self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let _ = select_all(self.0.iter_mut().map(|it| Box::pin(it.changed()))).await;
    }
}

impl Session {
    /// `None` unless this node leads the partition. It checks no right, and wakes no log.
    pub fn led(&self, key: LogKey) -> Option<Led> {
        let (view, trimmed) =
            self.driver.look(|it| (it.view(key), it.record(key).map(|it| it.first_offset)));
        if view.leader != Some(self.node_id()) || view.served.is_none() {
            self.driver.tell(|machine, _| machine.hasten(key));
            return None;
        }
        let (host, log) = (self.host.clone(), TopicLog { driver: self.driver.clone(), key });
        // A trim counts once it is in the record, which is before the files are dropped.
        let first_offset = view.first_offset.max(trimmed.unwrap_or_default());
        Some(Led { epoch: view.epoch, first_offset, mark: view.mark, host, log })
    }

    pub fn news(&self, topics: impl Iterator<Item = TopicId>) -> News {
        News(topics.map(|id| self.driver.watch_topic(id)).collect())
    }
}

impl Led {
    /// Queues a batch at once, behind those that were queued before. The future gives its offsets
    /// when it is committed. For `pipelined`, see [`Request::Append`].
    pub fn append(
        &self,
        batch: Batch,
        pipelined: bool,
    ) -> impl Future<Output = Result<Range<Offset>, Refused>> + Send + use<> {
        let (since, commit_seconds) = (Instant::now(), self.host.measures.commit_seconds.clone());
        let (asker, reply) = oneshot::channel();
        let answer = move |result: Result<Reply, _>| {
            result.iter().for_each(|_| commit_seconds.observe(since.elapsed().as_secs_f64()));
            let _ = asker.send(result);
        };
        let append = Request::Append { batch, ack: Ack::Committed, pipelined };
        self.log.submit(None, append, Box::new(answer));
        async move {
            let stopped = || Error::new(ErrorKind::OutcomeUnknown, "the node stopped meanwhile");
            match reply.await.map_err(|_| Refused::Error(stopped()))?.map_err(Failure::from)? {
                Reply::Appended { offsets, .. } => Ok(offsets),
                _ => Err(Refused::Error(unexpected())),
            }
        }
    }

    /// A mark that covers every append that was committed before this call.
    pub async fn confirmed_mark(&self) -> Result<Offset, Refused> {
        self.ask_offset(Request::ConfirmMark).await
    }

    /// Drops the entries below an offset on every replica. Gives the new first offset.
    pub async fn trim(&self, before: Offset) -> Result<Offset, Refused> {
        self.ask_offset(Request::Trim { before }).await
    }

    async fn ask_offset(&self, request: Request) -> Result<Offset, Refused> {
        match self.log.ask_in(Some(self.epoch), request).await? {
            Reply::Mark(offset) => Ok(offset),
            _ => Err(Refused::Error(unexpected())),
        }
    }

    /// Where each epoch starts, oldest first.
    pub async fn epochs(&self) -> Result<Vec<Position>> {
        self.log.epochs().await
    }

    /// Does `work`, which reads from `from` on, on a thread that may block.
    pub async fn visit<T: Send + 'static>(
        &self,
        from: Offset,
        work: impl Fn(&Log) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        on_entries(&self.host, &self.log, from, work).await
    }
}
