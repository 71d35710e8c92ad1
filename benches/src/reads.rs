//! The read workloads, on ten million entries of 100 bytes that were written in batches of 1,000.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::data::{Tally, value};
use crate::report::{RATE, Report, Table};
use crate::stores::{self, Setup, Store};
use crate::writes::W4;
use crate::{Run, hooks};

pub const ENTRIES: u64 = 10_000_000;

fn replay(store: &dyn Store, expected: Tally) -> f64 {
    let (mut found, start) = (Tally::default(), Instant::now());
    store.replay(&mut |value| found.touch(value));
    let elapsed = start.elapsed();
    assert_eq!(found, expected);
    ENTRIES as f64 / elapsed.as_secs_f64()
}

fn expected() -> Tally {
    let mut expected = Tally::default();
    (0..ENTRIES).for_each(|index| expected.touch(value(0, index, W4.size)));
    expected
}

/// Prints the rate of this process's first replay.
pub fn first_pass(contender: &str, dir: &Path) {
    let contender = stores::for_setup(Setup::Unsynced).find(|it| it.name == contender).unwrap();
    let expected = expected();
    println!("{}", replay(&*(contender.open)(dir, Setup::Unsynced), expected));
}

fn in_new_process(contender: &str, dir: &Path) -> f64 {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--replay", contender]).arg(dir).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

fn check(store: &dyn Store, index: u64) {
    store.get(index, &mut |found| assert_eq!(found, value(0, index, W4.size)));
}

fn random_reads(run: &Run, store: &dyn Store, seed: u32) -> f64 {
    let (mut rng, mut count, start) = (fastrand::Rng::with_seed(seed.into()), 0, Instant::now());
    while start.elapsed() < run.time() / 2 {
        (0..100).for_each(|_| check(store, rng.u64(..ENTRIES)));
        count += 100;
    }
    f64::from(count) / start.elapsed().as_secs_f64()
}

pub fn run(run: &Run, report: &mut Report) {
    if !["W7", "W7c", "W8", "W9"].iter().any(|name| run.wants(name)) {
        return;
    }
    let expected = expected();
    let contenders =
        stores::for_setup(Setup::Unsynced).filter(|it| it.has_offsets && run.includes(it.name));
    let fill = |contender: &'static stores::Contender| {
        let dir = run.scratch();
        let store = (contender.open)(dir.path(), Setup::Unsynced);
        W4.write(&*store, 0, 0, |next| next >= ENTRIES);
        store.sync();
        (contender, dir)
    };
    let filled: Vec<_> = contenders.map(fill).collect();

    let mut warm = Table::new("W7", "replay of 10 M x 100 B, warm, in a new process", RATE);
    let mut cold = Table::new("W7c", "replay of 10 M x 100 B, cold", RATE);
    let mut random = Table::new("W8", "random reads by offset", RATE);
    let mut opening = Table::new("W9", "reopen with 10 M entries and read the last", "ms");
    let mut heap = Table::new("W9", "heap to do so (Rust contenders)", "MiB");
    for round in 0..run.rounds {
        for (contender, dir) in &filled {
            let reopen = || {
                let store = (contender.open)(dir.path(), Setup::Unsynced);
                check(&*store, ENTRIES - 1);
                store
            };
            if run.wants("W7c") {
                hooks::evict(dir.path());
                // Opening may read everything, so what it has cached is dropped again.
                let store = reopen();
                hooks::evict(dir.path());
                cold.add(contender.name, replay(&*store, expected));
            } else if round == 0 {
                replay(&*reopen(), expected);
            }
            if run.wants("W9") && contender.is_rust {
                heap.add(contender.name, hooks::peak_heap(reopen).1);
            }
            if run.wants("W7") {
                warm.add(contender.name, in_new_process(contender.name, dir.path()));
            }
            let start = Instant::now();
            let store = reopen();
            opening.add(contender.name, start.elapsed().as_secs_f64() * 1e3);
            if run.wants("W8") {
                replay(&*store, expected);
                random.add(contender.name, random_reads(run, &*store, round));
            }
        }
    }
    for (name, table) in
        [("W7", warm), ("W7c", cold), ("W8", random), ("W9", opening), ("W9", heap)]
    {
        if run.wants(name) {
            report.add(table);
        }
    }
}
