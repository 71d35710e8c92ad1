//! Compressed batches and packs, beside `zstd -3` over the same values in one file.

use std::path::Path;
use std::time::Instant;

use log_segment::{Batch, Compression, Log, Options, SyncMode};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use crate::Run;
use crate::data::Tally;
use crate::report::{RATE, Report, Table};
use crate::writes::W1;

const CLICKS: usize = 500_000;

type Values = Vec<Vec<u8>>;

/// Events of about 150 bytes. Users come in sessions, and a few pages get most of the clicks.
fn clicks(count: usize) -> Values {
    let (mut rng, mut time) = (fastrand::Rng::with_seed(1), 1_700_000_000_000u64);
    let mut sessions: Vec<_> = (0..200).map(|_| (rng.u32(..100_000), rng.u32(..))).collect();
    let click = |_| {
        let session = &mut sessions[rng.usize(..200)];
        if rng.u8(..30) == 0 {
            *session = (rng.u32(..100_000), rng.u32(..));
        }
        time += rng.u64(..20);
        let (user, session) = *session;
        let event = ["view", "view", "view", "click", "click", "add_to_cart"][rng.usize(..6)];
        let page = (rng.f64().powi(4) * 1000.0) as u32;
        let country = ["US", "US", "DE", "GB", "IN", "BR", "JP"][user as usize % 7];
        let device = ["mobile", "mobile", "desktop", "tablet"][user as usize % 4];
        format!(
            r#"{{"time":{time},"user":"user-{user}","session":"{session:08x}","event":"{event}","page":"/products/{page}","country":"{country}","device":"{device}"}}"#
        )
        .into_bytes()
    };
    (0..count).map(click).collect()
}

/// The lines of this project's Rust and Markdown files.
fn text(dir: &Path, lines: &mut Values) {
    let mut paths: Vec<_> = dir.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap().to_string_lossy();
        if path.is_dir() && name != "target" && !name.starts_with('.') {
            text(&path, lines);
        } else if name.ends_with(".rs") || name.ends_with(".md") {
            lines.extend(std::fs::read_to_string(&path).unwrap().lines().map(Vec::from));
        }
    }
}

fn reference(values: &Values) -> Vec<u8> {
    let file = values.join(&b'\n');
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(file.len()));
    zstd_safe::compress(&mut frame, &file, 3).unwrap();
    frame
}

fn unsynced() -> Options {
    Options::new().sync_mode(SyncMode::Manual).background(false)
}

/// Each append keeps a batch of its own, as it does when it is durable on return.
fn fill(log: &Log, values: &Values, batch_size: usize) {
    let mut batch = Batch::new();
    for some in values.chunks(batch_size) {
        batch.clear();
        some.iter().for_each(|value| batch.push(value));
        drop(log.submit_batch(&batch).unwrap());
    }
    log.sync().unwrap();
}

fn one_by_one(dir: &Path, values: &Values) -> Log {
    let log = Options::new().background(false).open(dir).unwrap();
    fill(&log, values, 1);
    log
}

pub fn run(run: &Run, report: &mut Report) {
    if ["Z1", "Z2", "Z3"].iter().any(|name| run.wants(name)) {
        let mut lines = Values::new();
        text(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/..")), &mut lines);
        for (name, values) in [("clicks", clicks(CLICKS)), ("text", lines)] {
            sizes_and_reads(run, report, name, &values);
        }
    }
    if run.wants("Z4") {
        while_packing(run, report);
    }
}

fn sizes_and_reads(run: &Run, report: &mut Report, name: &str, values: &Values) {
    let (frame, count) = (reference(values), values.len() as f64);
    let sizes = |row, about: &str| {
        let mut table = Table::new(row, &format!("{name}, {about}"), "bytes an entry");
        table.add("zstd -3", frame.len() as f64 / count);
        table
    };
    let size = |log: &Log| log.stats().unwrap().bytes as f64 / count;
    let mut batched = sizes("Z1", "in batches of 1,000");
    for (contender, codec) in [
        ("tidelog", Compression::Zstd),
        ("with lz4", Compression::Lz4),
        ("with none", Compression::None),
    ] {
        let dir = run.scratch();
        let log = unsynced().compression(codec).open(&dir).unwrap();
        fill(&log, values, 1000);
        batched.add(contender, size(&log));
    }
    report.add(batched);

    let (dir, mut packed) = (run.scratch(), sizes("Z2", "one by one, once packed"));
    let log = one_by_one(dir.path(), values);
    packed.add("before packing", size(&log));
    log.pack().unwrap();
    packed.add("tidelog", size(&log));
    report.add(packed);

    let mut replay = Table::new("Z3", &format!("{name}, replay of packs"), RATE);
    let mut random = Table::new("Z3", &format!("{name}, a random read in packs"), "ms");
    let bytes: usize = values.iter().map(Vec::len).sum();
    for round in 0..run.rounds {
        let start = Instant::now();
        assert_eq!(inflate(&frame), bytes + values.len() - 1);
        replay.add("zstd -d", count / start.elapsed().as_secs_f64());

        let (start, mut reader, mut found) = (Instant::now(), log.read(..).unwrap(), 0);
        while let Some(entry) = reader.next_ref() {
            found += entry.unwrap().value().unwrap().len();
        }
        replay.add("tidelog", count / start.elapsed().as_secs_f64());
        assert_eq!(found, bytes);

        let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(round.into()));
        for index in std::iter::repeat_with(|| rng.usize(..values.len())).take(1000) {
            assert_eq!(log.get(index as u64).unwrap().unwrap().value().unwrap(), values[index]);
        }
        random.add("tidelog", start.elapsed().as_secs_f64());
    }
    report.add(replay);
    report.add(random);
}

/// As the command does it, through one small buffer, but with no file on either side.
fn inflate(frame: &[u8]) -> usize {
    let (mut context, mut input) = (DCtx::create(), InBuffer::around(frame));
    let (mut buffer, mut bytes) = (vec![0; DCtx::out_size()], 0);
    loop {
        let mut output = OutBuffer::around(&mut buffer[..]);
        let left = context.decompress_stream(&mut output, &mut input).unwrap();
        bytes += output.pos();
        if left == 0 {
            return bytes;
        }
    }
}

/// The backlog lasts longer than the round, which the end checks.
fn while_packing(run: &Run, report: &mut Report) {
    let mut table = Table::new("Z4", "W1 while packing runs, beside W1 alone", RATE);
    let values = clicks(CLICKS);
    for _ in 0..run.rounds {
        let dir = run.scratch();
        let log = unsynced().segment_bytes(16 << 20).open(&dir).unwrap();
        (0..=run.millis / 500).for_each(|_| fill(&log, &values, 10));
        drop(log);
        for (name, codec) in [("alone", Compression::None), ("tidelog", Compression::Zstd)] {
            let log = Options::new().compression(codec).open(&dir).unwrap();
            let first = log.next_offset();
            let (ends, elapsed) = W1.timed(&log, 0, run.time());
            table.add(name, ends[0] as f64 / elapsed.as_secs_f64());
            let segments = log.stats().unwrap().segments;
            let is_backlog = |it: &&log_segment::SegmentStats| it.next_offset <= first;
            let packs: Vec<_> =
                segments.iter().filter(is_backlog).map(|it| it.file.ends_with(".pack")).collect();
            assert!(packs.contains(&false) && packs.contains(&true) == (name == "tidelog"));
            let (mut found, mut expected) = (Tally::default(), Tally::default());
            log.read(first..).unwrap().for_each(|it| found.add(it.unwrap().value().unwrap()));
            (0..ends[0]).for_each(|index| expected.add(crate::data::value(0, index, W1.size)));
            assert_eq!(found, expected);
        }
    }
    report.add(table);
}
