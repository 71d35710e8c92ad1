//! Logs to test with, on the simulated disk and on the real one.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use log_segment::sim::SimDisk;
pub use log_segment::*;

pub const DIR: &str = "/log";
pub const NOW: i64 = 1_700_000_000_000;
pub const HOUR: i64 = 3_600_000;
/// Long enough for any machine. No passing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const CODECS: [Compression; 4] =
    [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

/// A simulated disk, and options for small segments on it.
pub fn simulated() -> (SimDisk, Options) {
    let disk = SimDisk::new(1);
    let options = on(&disk);
    (disk, options)
}

pub fn on(disk: &SimDisk) -> Options {
    Options::new().disk(Arc::new(disk.clone())).background(false).segment_bytes(1000)
}

pub fn real() -> (tempfile::TempDir, Options) {
    (tempfile::tempdir().unwrap(), Options::new().segment_bytes(1000))
}

pub fn value(offset: u64) -> Vec<u8> {
    format!("entry {offset:034}").into()
}

/// Appends `count` entries one by one, each with the [`value`] of its offset. Nine fill a segment.
pub fn fill(log: &Log, count: u64) {
    for _ in 0..count {
        log.append(&value(log.next_offset().0)).unwrap();
    }
}

pub fn filled(options: &Options, dir: impl AsRef<Path>, count: u64) -> Log {
    let log = options.open(dir).unwrap();
    fill(&log, count);
    log
}

pub fn batch_of(offsets: Range<u64>) -> Batch {
    let mut batch = Batch::new();
    offsets.for_each(|offset| batch.push(&value(offset)));
    batch
}

pub fn put(log: &Log, key: &str, value: Option<&str>) -> Offset {
    let key = key.as_bytes();
    log.append(value.map_or(Record::tombstone(key), |it| Record::new(it.as_bytes()).key(key)))
        .unwrap()
}

pub fn checkpoint(log: &Log, offset: u64, state: &[u8]) {
    let mut writer = log.checkpoint(offset).unwrap();
    writer.write_all(state).unwrap();
    writer.commit().unwrap();
}

pub fn offsets(log: &Log, range: impl OffsetRange) -> Vec<u64> {
    log.read(range).unwrap().map(|entry| entry.unwrap().offset().0).collect()
}

pub fn text(entry: &Entry) -> String {
    String::from_utf8_lossy(entry.value().unwrap_or(b"<tombstone>")).into()
}

/// Checks that `range` reads as the entries that [`fill`] made.
#[track_caller]
pub fn assert_holds(log: &Log, range: Range<u64>) {
    let read = log.read(range.clone()).unwrap().map(Result::unwrap);
    let read: Vec<_> =
        read.map(|entry| (entry.offset().0, entry.value().unwrap().to_vec())).collect();
    assert_eq!(read, range.map(|offset| (offset, value(offset))).collect::<Vec<_>>());
}

#[track_caller]
pub fn kind<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("it should have failed").kind()
}

/// The damage that reading the whole log meets.
#[track_caller]
pub fn first_damage(log: &Log) -> Damage {
    let error = log.read(..).unwrap().find_map(Result::err).expect("no damage was reported");
    error.damage().unwrap_or_else(|| panic!("{error}")).clone()
}

pub fn span(offsets: Range<u64>) -> Range<Offset> {
    Offset(offsets.start)..Offset(offsets.end)
}

pub fn segments(log: &Log) -> Vec<(PathBuf, SegmentStats)> {
    log.stats().unwrap().segments.into_iter().map(|it| (log.path().join(&it.file), it)).collect()
}

/// The bytes that a segment's header and a lone entry of [`fill`] take.
pub const HEADER_BYTES: u64 = 80;
pub const BATCH_BYTES: u64 = 101;

/// Flips a bit, `at` bytes into the batch of the entry that [`fill`] put at `offset`.
pub fn flip_in_batch(disk: &SimDisk, log: &Log, offset: u64, at: u64) -> PathBuf {
    let (path, segment) =
        segments(log).into_iter().find(|(_, it)| it.next_offset.0 > offset).unwrap();
    let position = HEADER_BYTES + (offset - segment.first_offset.0) * BATCH_BYTES + at;
    disk.flip_bit(&path, position * 8 + 7);
    path
}

pub fn used_bytes(disk: &SimDisk) -> u64 {
    disk.files().iter().map(|(_, size)| size).sum()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A replica with `count` more entries, all of them committed.
pub fn replica_of(options: &Options, dir: &str, count: u64) -> Replica {
    let replica = options.open_replica(dir, LogId(7)).unwrap();
    fill(replica.log(), count);
    replica.set_high_watermark(replica.sync().unwrap().offset).unwrap();
    replica
}

pub fn checkpoint_file(disk: &SimDisk, offset: u64) -> PathBuf {
    let is_it = |path: &Path| {
        let name = path.to_str().unwrap();
        name.starts_with(&format!("{DIR}/{offset:020}")) && name.ends_with(".checkpoint")
    };
    disk.files().into_iter().map(|(path, _)| path).rfind(|path| is_it(path)).unwrap()
}

/// An event that resembles its neighbours.
pub fn click(offset: u64) -> Vec<u8> {
    let (user, page) = (offset * 7919 % 1000, offset * 31 % 50);
    format!(r#"{{"n":{offset},"user":"u{user}","event":"click","page":"/products/{page}"}}"#).into()
}

/// Appends `count` entries in batches of `size`, each with the [`click`] of its offset.
pub fn fill_with_clicks(log: &Log, count: u64, size: u64) {
    let (start, mut batch) = (log.next_offset().0, Batch::new());
    for offset in start..start + count {
        batch.push(&click(offset));
        if batch.len() as u64 == size || offset + 1 == start + count {
            drop(log.submit_batch(&std::mem::take(&mut batch)).unwrap());
        }
    }
    log.sync().unwrap();
}

/// Checks that `range` reads as the entries that [`fill_with_clicks`] made.
#[track_caller]
pub fn assert_holds_clicks(log: &Log, range: Range<u64>) {
    let read = log.read(range.clone()).unwrap().map(Result::unwrap);
    let read = read.map(|entry| (entry.offset().0, entry.value().unwrap().to_vec()));
    assert!(read.eq(range.map(|offset| (offset, click(offset)))));
}

pub fn is_pack(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pack")
}

/// The version in the preamble of a log's manifest, by which an older release refuses the log.
pub fn format_of(log: &Log) -> u8 {
    std::fs::read(log.path().join("manifest")).unwrap()[8]
}
