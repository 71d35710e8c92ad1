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
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::mpsc;

use crate::topics::{Done, Group, Job, Lane, LogKey, Shelf};

/// A thread of a quick lane counts as stuck once its job has taken this long.
const STUCK: Duration = Duration::from_millis(10);

/// So many jobs are worth a thread that stages them while another syncs.
const MIN_OVERLAP: usize = 8;

/// A group is synced at this size, even if more jobs wait.
const MAX_GROUP: usize = 256;

#[derive(Default)]
struct Line {
    waiting: VecDeque<Job>,
    /// For each thread, its number and when it started or took its job.
    threads: Vec<(u64, Instant)>,
    started: u64,
    /// For the journal: what has been staged, and whether a thread is syncing the group before.
    group: Group,
    is_syncing: bool,
    /// Results that go out together, since the event loop wakes for each message.
    results: Vec<Done>,
}

impl Line {
    fn can_sync(&self) -> bool {
        !self.is_syncing && !self.group.jobs().is_empty()
    }

    fn has_work(&self) -> bool {
        !self.waiting.is_empty() || self.can_sync() || !self.results.is_empty()
    }

    /// From when on it should have one more thread, if it should.
    fn needs_thread_at(&self, lane: Lane, now: Instant) -> Option<Instant> {
        let (most, is_quick) = match lane {
            Lane::Writes => (16, false),
            Lane::Journal | Lane::Marks => (8, true),
            Lane::Reads => (4, false),
            Lane::Directories => (6, false),
            Lane::Compactions => (1, false),
        };
        let overlaps =
            self.is_syncing && self.threads.len() == 1 && self.waiting.len() >= MIN_OVERLAP;
        let all_stuck_at = self.threads.iter().map(|(_, since)| *since + STUCK).max();
        (self.has_work() && self.threads.len() < most)
            .then(|| all_stuck_at.filter(|_| is_quick && !overlaps).unwrap_or(now))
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
    /// again at the time that it gives.
    pub fn start(self: &Arc<Self>) -> Option<Instant> {
        let staff = |lane| self.staff(lane, &mut self.line(lane).lock());
        [Lane::Journal, Lane::Marks].into_iter().filter_map(staff).min()
    }

    fn line(&self, lane: Lane) -> &Mutex<Line> {
        &self.lines[lane as usize]
    }

    fn run_in(self: &Arc<Self>, lane: Lane, job: Job) {
        let mut line = self.line(lane).lock();
        line.waiting.push_back(job);
        self.staff(lane, &mut line);
    }

    /// Starts a thread if one is needed, and says when to look again.
    fn staff(self: &Arc<Self>, lane: Lane, line: &mut Line) -> Option<Instant> {
        let now = Instant::now();
        let needed_at = line.needs_thread_at(lane, now)?;
        if needed_at > now {
            return Some(needed_at);
        }
        let (this, shelf, number) = (self.clone(), self.shelf.lock().clone()?, line.started);
        line.started += 1;
        line.threads.push((number, now));
        tokio::task::spawn_blocking(move || this.work(shelf, lane, number));
        Some(now + STUCK)
    }

    fn work(self: &Arc<Self>, shelf: Arc<Shelf>, lane: Lane, number: u64) {
        let mut line = self.line(lane).lock();
        loop {
            let began = Instant::now();
            line.threads.iter_mut().filter(|it| it.0 == number).for_each(|it| it.1 = began);
            let is_complete = |count| line.waiting.is_empty() || count >= MAX_GROUP;
            if line.can_sync() && is_complete(line.group.jobs().len()) {
                line.is_syncing = true;
                let group = std::mem::take(&mut line.group);
                MutexGuard::unlocked(&mut line, || self.sync(&shelf, group));
                line.is_syncing = false;
            } else if !line.results.is_empty()
                && (lane != Lane::Marks || is_complete(line.results.len()))
            {
                let results = std::mem::take(&mut line.results);
                let _ = MutexGuard::unlocked(&mut line, || self.done.send(results));
            } else if let Some(job) = line.waiting.pop_front() {
                self.run(&shelf, lane, job, &mut line);
            } else {
                drop(shelf);
                return line.threads.retain(|it| it.0 != number);
            }
        }
    }

    fn run(self: &Arc<Self>, shelf: &Shelf, lane: Lane, job: Job, line: &mut MutexGuard<Line>) {
        let (key, is_sync, began) = (job.key(), job.is_sync(), Instant::now());
        if lane != Lane::Journal {
            let done =
                MutexGuard::unlocked(line, || catch_unwind(AssertUnwindSafe(|| shelf.run(job))));
            if is_sync {
                self.sync_seconds.observe(began.elapsed().as_secs_f64());
            }
            return line.results.push(done.unwrap_or_else(|_| crashed(key)));
        }
        match MutexGuard::unlocked(line, || catch_unwind(AssertUnwindSafe(|| job.stage()))) {
            Ok(Some(write)) => line.group.push(job, write),
            Ok(None) => self.run_in(Lane::Writes, job),
            Err(_) => line.results.push(crashed(key)),
        }
    }

    fn sync(self: &Arc<Self>, shelf: &Shelf, group: Group) {
        let (keys, began) = (Vec::from_iter(group.jobs().iter().map(Job::key)), Instant::now());
        let outcomes = catch_unwind(AssertUnwindSafe(|| shelf.sync(group)));
        self.sync_seconds.observe(began.elapsed().as_secs_f64());
        let (done, refused) =
            outcomes.unwrap_or_else(|_| (keys.into_iter().map(crashed).collect(), Vec::new()));
        let _ = self.done.send(done);
        refused.into_iter().for_each(|job| self.run_in(Lane::Writes, job));
    }

    /// Drops the jobs that wait, and waits for those that run, except compactions: closing its log
    /// ends one. The folder stays locked while the result, or any such job, lives.
    pub async fn stop(&self) -> Option<Arc<Shelf>> {
        let shelf = self.shelf.lock().take();
        self.lines.iter().for_each(|line| line.lock().waiting.clear());
        while self.lines[..Lane::Compactions as usize]
            .iter()
            .any(|line| !line.lock().threads.is_empty())
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        // A group that has failed meanwhile has given its jobs back.
        self.line(Lane::Writes).lock().waiting.clear();
        shelf
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topics::TopicId;

    #[test]
    fn a_quick_lane_gets_another_thread_only_while_all_of_its_own_are_stuck() {
        let (start, mut line) = (Instant::now(), Line::default());
        let now = start + 100 * STUCK;
        assert_eq!(line.needs_thread_at(Lane::Marks, now), None);
        line.results.push(crashed(TopicId(1).log(0)));
        assert_eq!(line.needs_thread_at(Lane::Marks, now), Some(now));
        line.threads = vec![(0, start), (1, now)];
        assert_eq!(line.needs_thread_at(Lane::Marks, now), Some(now + STUCK));
        assert_eq!(line.needs_thread_at(Lane::Writes, now), Some(now));
        line.threads.pop();
        assert_eq!(line.needs_thread_at(Lane::Marks, now), Some(start + STUCK));
    }
}
