//! The write workloads. Each contender writes for a fixed time, and is then reopened and read back.

use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::data::{Tally, value};
use crate::report::{RATE, Report, Table};
use crate::stores::{self, Contender, KEPT_BYTES, Setup, Store};
use crate::{Run, hooks};

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    about: &'static str,
    pub threads: u64,
    pub batch: u64,
    pub size: usize,
    pub setup: Setup,
    has_slow_syncs: bool,
}

pub const W1: Workload = Workload {
    name: "W1",
    about: "one writer, 1 KB, each durable",
    threads: 1,
    batch: 1,
    size: 1000,
    setup: Setup::Durable,
    has_slow_syncs: false,
};
const W2: Workload =
    Workload { name: "W2", about: "64 threads, 1 KB, each durable", threads: 64, ..W1 };
pub const W4: Workload = Workload {
    name: "W4",
    about: "durable batches of 1,000 x 100 B",
    batch: 1000,
    size: 100,
    ..W1
};
const W5: Workload =
    Workload { name: "W5", about: "durable batches of 1,000 x 1 KB", batch: 1000, ..W1 };

pub const WORKLOADS: [Workload; 8] = [
    W1,
    W2,
    Workload { name: "W3", about: "W2 with 1 ms added to each sync", has_slow_syncs: true, ..W2 },
    W4,
    Workload { name: "W4r", about: "W4 with retention on", setup: Setup::Retained, ..W4 },
    W5,
    Workload { name: "W5r", about: "W5 with retention on", setup: Setup::Retained, ..W5 },
    Workload {
        name: "W6",
        about: "100 B one by one, one sync at the end",
        size: 100,
        setup: Setup::Unsynced,
        ..W1
    },
];

pub fn run(run: &Run, report: &mut Report) {
    for workload in WORKLOADS.iter().filter(|workload| run.wants(workload.name)) {
        let mut table = Table::new(workload.name, workload.about, RATE);
        let contenders = stores::for_setup(workload.setup).filter(|it| run.includes(it.name));
        let contenders: Vec<_> = contenders.collect();
        for _ in 0..run.rounds {
            for contender in &contenders {
                table.add(contender.name, workload.measure(run, contender));
            }
            if run.includes("disk") && workload.setup == Setup::Unsynced {
                let bytes = stores::bare::streamed_per_second(run.scratch().path(), run.time());
                table.add("disk, new blocks", bytes / workload.size as f64);
            } else if run.includes("disk") {
                let entries = workload.threads * workload.batch;
                // A growing log has only new blocks, unless it pays for writing them first.
                let is_small = entries as usize * workload.size < 16 << 10;
                let may_reuse = workload.setup == Setup::Retained || is_small;
                for disk in stores::bare::SETTINGS.iter().filter(|disk| disk.reuses == may_reuse) {
                    let (dir, bytes) = (run.scratch(), entries as usize * workload.size);
                    let file = disk.open(dir.path(), bytes);
                    let writes =
                        workload.slowed(|| disk.writes_per_second(&file, bytes, run.time() / 2));
                    table.add(disk.name, writes * entries as f64);
                }
            }
        }
        report.add(table);
    }
}

impl Workload {
    fn slowed<T>(&self, work: impl FnOnce() -> T) -> T {
        hooks::SLOW_SYNCS.store(self.has_slow_syncs, Ordering::Relaxed);
        let outcome = work();
        hooks::SLOW_SYNCS.store(false, Ordering::Relaxed);
        outcome
    }

    /// Writes batches from entry `from` on until `is_done`, and says how far it got.
    pub fn write(
        &self,
        store: &dyn Store,
        thread: u64,
        from: u64,
        is_done: impl Fn(u64) -> bool,
    ) -> u64 {
        let (mut append, mut values, mut next) = (store.writer(thread), Vec::new(), from);
        // Reading the clock would show beside an append that does not sync.
        let between_looks = if self.setup == Setup::Unsynced { 256 } else { 1 };
        while !is_done(next) {
            for _ in 0..between_looks {
                values.clear();
                values
                    .extend((next..next + self.batch).map(|index| value(thread, index, self.size)));
                append(next, &values);
                next += self.batch;
            }
        }
        next
    }

    /// The entries that each thread wrote, and how long it all took with the last sync.
    pub fn timed(&self, store: &dyn Store, from: u64, time: Duration) -> (Vec<u64>, Duration) {
        let barrier = Barrier::new(self.threads as usize);
        let ends: Vec<_> = std::thread::scope(|scope| {
            let work = |thread| {
                barrier.wait();
                let start = Instant::now();
                (start, self.write(store, thread, from, |_| start.elapsed() >= time))
            };
            let threads: Vec<_> =
                (0..self.threads).map(|thread| scope.spawn(move || work(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        if self.setup == Setup::Unsynced {
            store.sync();
        }
        let elapsed = ends.iter().map(|(start, _)| start.elapsed()).max().unwrap();
        (ends.into_iter().map(|(_, end)| end).collect(), elapsed)
    }

    fn measure(&self, run: &Run, contender: &Contender) -> f64 {
        let dir = run.scratch();
        let store = (contender.open)(dir.path(), self.setup);
        // Retention is measured once it has begun to drop files.
        let warm =
            if self.setup == Setup::Retained { 2 * KEPT_BYTES / self.size as u64 } else { 0 };
        let from = self.write(&*store, 0, 0, |next| next >= warm);
        let (ends, elapsed) = self.slowed(|| self.timed(&*store, from, run.time()));
        drop(store);

        let (mut found, mut expected) = (Tally::default(), Tally::default());
        (contender.open)(dir.path(), self.setup).replay(&mut |value| found.add(value));
        let dropped = if self.setup == Setup::Retained { ends[0] - found.count } else { 0 };
        for (thread, &end) in (0..).zip(&ends) {
            (dropped..end).for_each(|index| expected.add(value(thread, index, self.size)));
        }
        assert_eq!(found, expected, "{} does not hold what {} wrote", contender.name, self.name);
        ends.iter().map(|end| end - from).sum::<u64>() as f64 / elapsed.as_secs_f64()
    }
}
