//! Runs the partitions' disk work on a bounded number of threads.
//!
//! Each kind has threads of its own, so that a commit never waits behind a thousand directories
//! that are being opened, and a call that hangs holds up one thread and no other log.
//!
//! A write to the page cache takes less time than waking a thread. So the kinds that do no more than
//! that have one thread, and get another only while those that they have are stuck.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log_segment::{Error, ErrorKind};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::mpsc;

use crate::topics::{Done, Group, Job, Lane, LogKey, Shelf};

/// A thread of a quick lane counts as stuck once its job has taken this long.
const STUCK: Duration = Duration::from_millis(10);

/// A group is synced at this size, even if more jobs wait.
const MAX_GROUP: usize = 256;

#[derive(Default)]
struct Line {
    waiting: VecDeque<Job>,
    threads: usize,
    /// When a thread last started or took a job.
    moved_at: Option<Instant>,
    /// For the journal: what has been staged, and whether a thread is syncing the group before.
    group: Group,
    is_syncing: bool,
}

impl Line {
    fn can_sync(&self) -> bool {
        !self.is_syncing && !self.group.jobs().is_empty()
    }

    fn wants_thread(&self, lane: Lane) -> bool {
        let (most, is_quick) = match lane {
            Lane::Writes => (16, false),
            Lane::Journal | Lane::Marks => (8, true),
            Lane::Reads => (4, false),
            Lane::Directories => (6, false),
            Lane::Compactions => (1, false),
        };
        let is_stuck = || self.moved_at.is_some_and(|at| at.elapsed() > STUCK);
        (!self.waiting.is_empty() || self.can_sync())
            && self.threads < most
            && (!is_quick || self.threads == 0 || is_stuck())
    }
}

pub(super) struct Jobs {
    /// Absent once stopped.
    shelf: Mutex<Option<Arc<Shelf>>>,
    lines: [Mutex<Line>; Lane::Compactions as usize + 1],
    done: mpsc::UnboundedSender<Vec<Done>>,
    sync_seconds: Histogram,
}

fn crashed(key: LogKey) -> Done {
    Done::crashed(key, Error::new(ErrorKind::Io, "internal error: a disk job panicked"))
}

impl Jobs {
    pub fn new(
        shelf: Shelf,
        done: mpsc::UnboundedSender<Vec<Done>>,
        sync_seconds: Histogram,
    ) -> Self {
        Self { shelf: Some(Arc::new(shelf)).into(), lines: Default::default(), done, sync_seconds }
    }

    /// Queues a job. It may wait for [`Self::start`].
    pub fn add(self: &Arc<Self>, job: Job) {
        match job.lane() {
            lane @ (Lane::Journal | Lane::Marks) => self.line(lane).lock().waiting.push_back(job),
            lane => self.run_in(lane, job),
        }
    }

    /// Sees that the quick jobs have a thread. Call it after adding those that belong together, and
    /// from time to time.
    pub fn start(self: &Arc<Self>) {
        for lane in [Lane::Journal, Lane::Marks] {
            self.staff(lane, &mut self.line(lane).lock());
        }
    }

    fn line(&self, lane: Lane) -> &Mutex<Line> {
        &self.lines[lane as usize]
    }

    fn run_in(self: &Arc<Self>, lane: Lane, job: Job) {
        let mut line = self.line(lane).lock();
        line.waiting.push_back(job);
        self.staff(lane, &mut line);
    }

    fn staff(self: &Arc<Self>, lane: Lane, line: &mut Line) {
        if line.wants_thread(lane)
            && let Some(shelf) = self.shelf.lock().clone()
        {
            (line.threads, line.moved_at) = (line.threads + 1, Some(Instant::now()));
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.work(shelf, lane));
        }
    }

    fn work(self: &Arc<Self>, shelf: Arc<Shelf>, lane: Lane) {
        let mut line = self.line(lane).lock();
        loop {
            let began = Instant::now();
            line.moved_at = Some(began);
            if line.can_sync() && (line.waiting.is_empty() || line.group.jobs().len() >= MAX_GROUP)
            {
                line.is_syncing = true;
                let group = std::mem::take(&mut line.group);
                drop(line);
                self.sync(&shelf, group);
                line = self.line(lane).lock();
                line.is_syncing = false;
                continue;
            }
            let Some(job) = line.waiting.pop_front() else {
                drop(shelf);
                return line.threads -= 1;
            };
            drop(line);
            let (key, is_sync) = (job.key(), job.is_sync());
            if lane == Lane::Journal {
                match catch_unwind(AssertUnwindSafe(|| job.stage())) {
                    Ok(Some(write)) => self.line(lane).lock().group.push(job, write),
                    Ok(None) => self.run_in(Lane::Writes, job),
                    Err(_) => drop(self.done.send(vec![crashed(key)])),
                }
            } else {
                let done = catch_unwind(AssertUnwindSafe(|| shelf.run(job)));
                if is_sync {
                    self.sync_seconds.observe(began.elapsed().as_secs_f64());
                }
                let _ = self.done.send(vec![done.unwrap_or_else(|_| crashed(key))]);
            }
            line = self.line(lane).lock();
        }
    }

    fn sync(self: &Arc<Self>, shelf: &Shelf, group: Group) {
        let (keys, began) = (Vec::from_iter(group.jobs().iter().map(Job::key)), Instant::now());
        let outcomes = catch_unwind(AssertUnwindSafe(|| shelf.sync(group)));
        self.sync_seconds.observe(began.elapsed().as_secs_f64());
        let alone = |job| self.run_in(Lane::Writes, job);
        let _ = self.done.send(match outcomes {
            Ok(outcomes) => outcomes.filter_map(|it| it.map_err(alone).ok()).collect(),
            Err(_) => keys.into_iter().map(crashed).collect(),
        });
    }

    /// Drops the jobs that wait, and waits for those that run, except compactions: closing its log
    /// ends one. The folder stays locked while the result, or any such job, lives.
    pub async fn stop(&self) -> Option<Arc<Shelf>> {
        let shelf = self.shelf.lock().take();
        self.lines.iter().for_each(|line| line.lock().waiting.clear());
        while self.lines[..Lane::Compactions as usize].iter().any(|line| line.lock().threads > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        // A group that has failed meanwhile has given its jobs back.
        self.line(Lane::Writes).lock().waiting.clear();
        shelf
    }
}
