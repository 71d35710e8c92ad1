//! Runs the partitions' disk work on a bounded number of threads.
//!
//! Each kind has threads of its own, so that a commit never waits behind a thousand directories
//! that are being opened, and a call that hangs holds up one thread and no other log.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log_segment::{Error, ErrorKind};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::mpsc;

use crate::topics::{Done, Job, Lane, Shelf};

#[derive(Default)]
struct Line {
    waiting: VecDeque<Job>,
    threads: usize,
}

pub(super) struct Jobs {
    /// Absent once stopped.
    shelf: Mutex<Option<Arc<Shelf>>>,
    lines: [Mutex<Line>; 4],
    done: mpsc::UnboundedSender<Done>,
    sync_seconds: Histogram,
}

fn max_threads(lane: Lane) -> usize {
    match lane {
        Lane::Writes => 16,
        Lane::Reads => 4,
        Lane::Directories => 6,
        Lane::Compactions => 1,
    }
}

impl Jobs {
    pub fn new(shelf: Shelf, done: mpsc::UnboundedSender<Done>, sync_seconds: Histogram) -> Self {
        Self { shelf: Some(Arc::new(shelf)).into(), lines: Default::default(), done, sync_seconds }
    }

    pub fn run(self: &Arc<Self>, job: Job) {
        let lane = job.lane();
        let mut line = self.lines[lane as usize].lock();
        line.waiting.push_back(job);
        if line.threads < max_threads(lane)
            && let Some(shelf) = self.shelf.lock().clone()
        {
            line.threads += 1;
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.work(shelf, lane));
        }
    }

    fn work(&self, shelf: Arc<Shelf>, lane: Lane) {
        loop {
            let mut line = self.lines[lane as usize].lock();
            let Some(job) = line.waiting.pop_front() else {
                drop(shelf);
                return line.threads -= 1;
            };
            drop(line);
            let (key, is_sync, began) = (job.key(), job.is_sync(), Instant::now());
            let done = catch_unwind(AssertUnwindSafe(|| shelf.run(job))).unwrap_or_else(|_| {
                Done::crashed(key, Error::new(ErrorKind::Io, "internal error: a disk job panicked"))
            });
            if is_sync {
                self.sync_seconds.observe(began.elapsed().as_secs_f64());
            }
            let _ = self.done.send(done);
        }
    }

    /// Drops the jobs that wait, and waits for those that run, except compactions: closing its log
    /// ends one. The folder stays locked while the result, or any such job, lives.
    pub async fn stop(&self) -> Option<Arc<Shelf>> {
        let shelf = self.shelf.lock().take();
        self.lines.iter().for_each(|line| line.lock().waiting.clear());
        while self.lines[..Lane::Compactions as usize].iter().any(|line| line.lock().threads > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        shelf
    }
}
