//! C beside Rust: durable batches of 1,000 entries of 100 bytes, and their replay.
//!
//! Usage: `c-beside-rust C_WORKLOAD SCRATCH_DIR ENTRIES ROUNDS`. Each run is a fresh process, and
//! the two languages take turns at going first. A disk's speed drifts by more than they differ, so
//! the rounds are short and many, and the ratio is taken within each.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use log_segment::{Batch, Entry, Log};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The same work, and the same report, as `workload.c`.
fn workload(dir: &str, entries: u64) -> Result<()> {
    let (log, mut batch, mut value) = (Log::open(dir)?, Batch::new(), [0; 100]);
    let start = Instant::now();
    for first in (0..entries).step_by(1000) {
        batch.clear();
        for next in first..entries.min(first + 1000) {
            value[..8].copy_from_slice(&next.to_ne_bytes());
            batch.push(&value);
        }
        log.append_batch(&batch)?;
    }
    let appending = start.elapsed().as_secs_f64();
    drop(log);

    let mut sum = 0;
    let mut touch = |entry: &Entry| {
        let value = entry.value().unwrap();
        sum += entry.offset().0 + value.len() as u64 + u64::from(value[0]);
    };
    let (log, start) = (Log::open(dir)?, Instant::now());
    for entry in log.read(..)? {
        touch(&entry?);
    }
    let one_by_one = start.elapsed().as_secs_f64();
    drop(log);

    let (log, start) = (Log::open(dir)?, Instant::now());
    let mut reader = log.read(..)?;
    while let Some(entry) = reader.next_ref() {
        touch(entry?);
    }
    println!("{appending} {one_by_one} {} {sum}", start.elapsed().as_secs_f64());
    Ok(())
}

/// The seconds spent appending and replaying, and the checksum of what was read.
fn run(program: &Path, dir: &Path, entries: &str) -> Result<([f64; 3], String)> {
    let output = Command::new(program).arg(dir).arg(entries).stderr(Stdio::inherit()).output()?;
    fs::remove_dir_all(dir)?;
    match String::from_utf8(output.stdout)?.split_whitespace().collect::<Vec<_>>()[..] {
        [append, slow, fast, sum] => {
            Ok(([append.parse()?, slow.parse()?, fast.parse()?], sum.to_owned()))
        }
        _ => Err(format!("{program:?} ended with {}", output.status).into()),
    }
}

fn quartiles(samples: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<_> = samples.collect();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
}

fn compare(c: &str, scratch: &str, entries: &str, rounds: usize) -> Result<()> {
    let programs = [env::current_exe()?, c.into()];
    let dir = Path::new(scratch).join(std::process::id().to_string());
    let (mut seconds, mut sums) = ([vec![], vec![]], vec![]);
    for round in 0..rounds.max(1) {
        for language in [round % 2, 1 - round % 2] {
            let (times, sum) = run(&programs[language], &dir, entries)?;
            seconds[language].push(times);
            sums.push(sum);
        }
    }
    if sums.iter().any(|sum| *sum != sums[0]) {
        return Err("the runs did not read the same entries".into());
    }
    let count: f64 = entries.parse()?;
    println!(
        "| median of {rounds} | Rust, entries/s | C, entries/s | C / Rust | middle half |\n|---|---|---|---|---|"
    );
    let jobs = [
        "durable batch appends",
        "replay: the iterator, and tidelog_reader_next",
        "replay at its fastest: next_ref, and tidelog_reader_next_values",
    ];
    for (job, name) in jobs.into_iter().enumerate() {
        let [rust, c] =
            seconds.each_ref().map(|all| quartiles(all.iter().map(|it| count / it[job]))[1]);
        let pairs = seconds[0].iter().zip(&seconds[1]);
        let [low, ratio, high] = quartiles(pairs.map(|(rust, c)| 100.0 * rust[job] / c[job]));
        println!("| {name} | {rust:.0} | {c:.0} | {ratio:.1}% | {low:.0} to {high:.0}% |");
    }
    Ok(())
}

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [dir, entries] => workload(dir, entries.parse()?),
        [c, scratch, entries, rounds] => compare(c, scratch, entries, rounds.parse()?),
        _ => Err("usage: c-beside-rust C_WORKLOAD SCRATCH_DIR ENTRIES ROUNDS".into()),
    }
}
