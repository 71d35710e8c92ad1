//! The threads that call the disk, so that the event loop never does.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use log_segment::{Result, spawn_thread};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::oneshot;

use crate::net::budget::Budget;
use crate::node::partition::Partition;
use crate::protocol::Job;
use crate::runtime::{closed, unblock};

/// How many calls may run for clients at once. The rest of the pool is left for the protocol's
/// jobs.
const CLIENT_CALLS: usize = 8;
/// How many more may wait for a bucket.
const BUCKET_CALLS: usize = 8;

/// Syncs and other writes have a thread of their own, since every commit waits for them.
struct Writer {
    jobs: mpsc::Sender<(Arc<Partition>, Job)>,
    ended: oneshot::Receiver<()>,
}

pub(super) struct DiskThreads {
    /// Absent once stopped.
    writer: Mutex<Option<Writer>>,
    client_calls: Budget,
    bucket_calls: Budget,
}

impl DiskThreads {
    pub fn start(sync_seconds: Histogram) -> Result<Self> {
        let ((jobs, queue), (alive, ended)) = (mpsc::channel(), oneshot::channel());
        let writer = Mutex::new(Some(Writer { jobs, ended }));
        spawn_thread("tidelog-sync", move || {
            for (partition, job) in queue {
                let (began, is_sync) = (Instant::now(), job.is_sync());
                partition.work(job);
                if is_sync {
                    sync_seconds.observe(began.elapsed().as_secs_f64());
                }
            }
            drop(alive);
        })?;
        let (client_calls, bucket_calls) = (Budget::new(CLIENT_CALLS), Budget::new(BUCKET_CALLS));
        Ok(Self { writer, client_calls, bucket_calls })
    }

    pub fn run(&self, partition: Arc<Partition>, job: Job) -> Result<()> {
        if !job.is_write() {
            tokio::task::spawn_blocking(move || partition.work(job));
            return Ok(());
        }
        let writer = self.writer.lock();
        writer.as_ref().and_then(|it| it.jobs.send((partition, job)).ok()).ok_or_else(closed)
    }

    /// The call keeps its turn until it has ended, also if the client leaves meanwhile.
    pub async fn call_for_client<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.client_calls.take(1).await;
        unblock(move || (call(), turn).0).await
    }

    /// The same for a call that waits for a bucket, which must hold up no reader of the disk.
    pub async fn call_bucket_for_client<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.bucket_calls.take(1).await;
        unblock(move || (call(), turn).0).await
    }

    /// Takes no more writes. The future ends with the last of those that were started.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        let ended = self.writer.lock().take().map(|writer| writer.ended);
        async {
            if let Some(ended) = ended {
                let _ = ended.await;
            }
        }
    }
}
