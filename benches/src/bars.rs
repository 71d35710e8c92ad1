//! What tidelog promises of itself at scale, with no peer beside it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use log_segment::{Batch, Compaction, Log, Offset, Options, Record, SyncMode};

use crate::data::value;
use crate::reads::ENTRIES;
use crate::report::{RATE, Report, Table};
use crate::{Run, hooks};

pub fn run(run: &Run, report: &mut Report) {
    type Bar = fn(&Run, &mut Report);
    let bars: [(_, Bar); 4] =
        [("B1", while_compacting), ("B2", many_keys), ("B3", restart), ("B4", many_segments)];
    bars.iter().filter(|(name, _)| run.wants(name)).for_each(|(_, bar)| bar(run, report));
}

fn unsynced() -> Options {
    Options::new().sync_mode(SyncMode::Manual)
}

/// Appends batches of 1,000 x 100 B up to offset `end`. With `keys`, entries take turns among them.
fn fill(log: &Log, end: u64, keys: Option<u64>) {
    let mut batch = Batch::new();
    for start in (log.next_offset().0..end).step_by(1000) {
        batch.clear();
        for index in start..start + 1000 {
            let (record, key) = (
                Record::new(value(0, index, 100)),
                keys.map(|keys| u128::from(index % keys).to_be_bytes()),
            );
            batch.push(key.iter().fold(record, |record, key| record.key(key)));
        }
        log.append_batch(&batch).unwrap();
    }
}

fn millis(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// Durable 1 KB appends, alone and while the background compacts. It starts once the compactor is
/// rewriting segments, which is when it competes for the disk.
fn while_compacting(run: &Run, report: &mut Report) {
    let mut table = Table::new("B1", "W1 while compaction runs, beside W1 alone", RATE);
    for _ in 0..run.rounds {
        let (dir, options) = (run.scratch(), Options::new().segment_bytes(16 << 20));
        fill(
            &options.clone().sync_mode(SyncMode::Manual).open(&dir).unwrap(),
            1_500_000,
            Some(1_000_000),
        );
        for (name, options) in
            [("alone", options.clone()), ("tidelog", options.compaction(Compaction::new()))]
        {
            let log = options.open(&dir).unwrap();
            let oldest = |index: usize| log.stats().unwrap().segments[index].file.clone();
            let first = oldest(0);
            while name == "tidelog" && oldest(0) == first {
                std::thread::sleep(run.time() / 100);
            }
            let (start, mut count) = (Instant::now(), 0);
            while start.elapsed() < run.time() {
                log.append(value(0, count, 1000)).unwrap();
                count += 1;
            }
            table.add(name, count as f64 / start.elapsed().as_secs_f64());
        }
    }
    report.add(table);
}

fn many_keys(run: &Run, report: &mut Report) {
    let dir = run.scratch();
    let log = unsynced().segment_bytes(128 << 20).open(&dir).unwrap();
    fill(&log, ENTRIES + ENTRIES / 10, Some(ENTRIES));
    let start = Instant::now();
    let ((), heap) = hooks::peak_heap(|| log.compact().unwrap());
    let mut table = Table::new("B2", "compacting 10 M distinct 16-byte keys", "once");
    table.add("peak heap, MiB", heap);
    table.add("seconds", start.elapsed().as_secs_f64());
    assert_eq!(log.read(..).unwrap().map(Result::unwrap).count() as u64, ENTRIES);
    report.add(table);
}

/// Appends durably and without end, and says so once it has added 30 MiB: nearly the most that
/// can lie past the saved index.
pub fn victim(dir: &Path) {
    let log = Log::open(dir).unwrap();
    fill(&log, log.next_offset().0 + 288_000, None);
    println!("ready");
    loop {
        log.append(value(0, 0, 100)).unwrap();
    }
}

fn restart(run: &Run, report: &mut Report) {
    let dir = run.scratch();
    let mut table = Table::new("B3", "opening and reading the last entry", "ms, MiB");
    for entries in [ENTRIES, 10 * ENTRIES] {
        fill(&unsynced().open(&dir).unwrap(), entries, None);
        hooks::settle(dir.path());
        for how in ["close", "kill"].repeat(run.rounds as usize) {
            if how == "kill" {
                let mut command = Command::new(std::env::current_exe().unwrap());
                let mut child =
                    command.arg("--victim").arg(dir.path()).stdout(Stdio::piped()).spawn().unwrap();
                BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
                child.kill().unwrap();
                child.wait().unwrap();
            }
            let start = Instant::now();
            let ((log, time), heap) = hooks::peak_heap(|| {
                let log = Log::open(&dir).unwrap();
                log.get(log.next_offset().0 - 1).unwrap().unwrap();
                (log, millis(start))
            });
            log.close().unwrap();
            let label = format!("{} M after a {how}", entries / 1_000_000);
            table.add(&format!("{label}, ms"), time);
            table.add(&format!("{label}, heap MiB"), heap);
        }
    }
    report.add(table);
}

fn many_segments(run: &Run, report: &mut Report) {
    const SEGMENTS: u64 = 20_000;
    let (dir, options) = (run.scratch(), Options::new().segment_bytes(1));
    let mut table = Table::new("B4", "20,000 segments under a limit of 256 open files", "ms");
    hooks::with_open_files(256, || {
        let mut timed = |step: &str, start| table.add(step, millis(start));
        let (log, start) = (options.open(&dir).unwrap(), Instant::now());
        (0..SEGMENTS).for_each(|index| _ = log.append(value(0, index, 100)).unwrap());
        timed("write", start);
        drop(log);
        let start = Instant::now();
        let log = options.open(&dir).unwrap();
        timed("open", start);
        assert_eq!(log.stats().unwrap().segments.len() as u64, SEGMENTS);
        let start = Instant::now();
        assert_eq!(log.read(..).unwrap().map(Result::unwrap).count() as u64, SEGMENTS);
        timed("read", start);
        let start = Instant::now();
        log.trim_before(Offset(SEGMENTS)).unwrap();
        timed("trim", start);
    });
    report.add(table);
}
