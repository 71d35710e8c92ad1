//! Logs that released versions wrote, in `tests/frozen`, must open whole for ever.
//!
//! Beside each is a text of all that it held. Neither is ever changed. A new format version adds a
//! directory: add stories, raise [`VERSION`] and run these tests with `TIDELOG_FREEZE=1`.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::fixture::*;

const VERSION: &str = "v2";

type Story = fn(&Options, &Path);
const STORIES: [(&str, Story); 9] = [
    ("plain", plain),
    ("truncated", truncated),
    ("compacted", compacted),
    ("checkpointed", checkpointed),
    ("backup", backed_up),
    ("power-cut", power_cut),
    ("compressed", compressed),
    ("packed", packed),
    ("kafka", from_kafka),
];

/// Every kind of entry and batch, and enough bytes for an index.
fn plain(_: &Options, dir: &Path) {
    let log = filled(&Options::new(), dir, 2);
    let headers: &[(&[u8], &[u8])] = &[(b"kind", b"order"), (b"kind", b""), (b"\xff", b"\0")];
    let mut batch = Batch::new();
    batch.push(b"");
    batch.push(Record::new(b"\0\xff\r\n").key(b"").timestamp(-1));
    batch.push(Record::new(b"everything").key(b"key").headers(headers).timestamp(i64::MAX));
    batch.push(Record::tombstone(b"key"));
    batch.set_producer(Producer { id: 1, sequence: 0 });
    log.append_batch(&batch).unwrap();
    (0..3).for_each(|_| _ = log.append(&[b'.'; 17_000]).unwrap());
    fill(&log, 1);
}

/// Cut in the middle of a batch, and trimmed in the middle of a segment.
fn truncated(options: &Options, dir: &Path) {
    let log = filled(options, dir, 20);
    log.append_batch(&batch_of(20..30)).unwrap();
    fill(&log, 10);
    log.truncate_from(25).unwrap();
    log.append(b"in place of the old 25").unwrap();
    log.trim_before(12).unwrap();
}

fn compacted(options: &Options, dir: &Path) {
    let log = options.open(dir).unwrap();
    for sequence in 0..8 {
        let mut batch = Batch::new();
        for key in [sequence, sequence + 1, 100] {
            batch.push(Record::new(&value(sequence)).key(key.to_string().as_bytes()));
        }
        batch.set_producer(Producer { id: 2, sequence });
        log.append_batch(&batch).unwrap();
        put(&log, "often", Some("again"));
    }
    put(&log, "3", None);
    log.compact().unwrap();
    put(&log, "often", Some("after"));
}

fn checkpointed(options: &Options, dir: &Path) {
    let log = filled(options, dir, 25);
    checkpoint(&log, 10, b"older");
    checkpoint(&log, 20, &b"two blocks".repeat(7000));
    log.cursor("mailer").unwrap().commit(15).unwrap();
    log.cursor("a/b é").unwrap().commit(25).unwrap();
    log.trim_before(10).unwrap();
}

fn backed_up(options: &Options, dir: &Path) {
    let origin = tempfile::tempdir().unwrap();
    backup(&filled(options, &origin, 12), dir, options).unwrap();
}

/// Never closed, and the marks know of only the first three entries.
fn power_cut(options: &Options, dir: &Path) {
    let running = tempfile::tempdir().unwrap();
    let log = filled(options, &running, 3);
    let marks = fs::read(running.path().join("marks")).unwrap();
    fill(&log, 3);
    copy(running.path(), dir);
    fs::write(dir.join("marks"), marks).unwrap();
}

/// A batch in each codec, among plain entries.
fn compressed(options: &Options, dir: &Path) {
    for (sequence, codec) in (1..).zip(CODECS) {
        let log = options.clone().segment_bytes(1 << 20).compression(codec).open(dir).unwrap();
        let (value, mut batch) = ([b'a' + codec.code(); 700], Batch::new());
        for key in ["kept", "dropped", "dropped"] {
            let record = Record::new(&value).key(key.as_bytes()).headers(&[(b"kind", b"order")]);
            batch.push(if codec == Compression::Lz4 { record.timestamp(-1) } else { record });
        }
        batch.set_producer(Producer { id: 1, sequence });
        log.append_batch(&batch).unwrap();
        fill(&log, 1);
    }
}

/// Packs of every kind of batch: one thinned, one cut and one trimmed, and then a plain segment.
fn packed(options: &Options, dir: &Path) {
    plain(options, dir);
    compressed(options, dir);
    let log = options.open(dir).unwrap();
    log.compact().unwrap();
    fill(&log, 30);
    log.pack().unwrap();
    log.truncate_from(log.next_offset().0 - 2).unwrap();
    log.trim_before(2).unwrap();
    fill(&log, 1);
}

/// Nulls that format 1 cannot hold, from a producer in its second epoch.
fn from_kafka(options: &Options, dir: &Path) {
    let log = options.open(dir).unwrap();
    for (epoch, sequence) in [(0, i32::MAX), (0, 1), (1, 0)] {
        log.append_batch(&crate::kafka::sent(2, epoch, sequence)).unwrap();
    }
}

/// The locks and the reserve hold nothing, and are left out.
pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for name in fs::read_dir(from).unwrap().map(|entry| entry.unwrap().file_name()) {
        if from.join(&name).is_dir() {
            copy(&from.join(&name), &to.join(&name));
        } else if name != "reserve" && !name.to_str().unwrap().ends_with("lock") {
            fs::copy(from.join(&name), to.join(&name)).unwrap();
        }
    }
}

fn show(bytes: Option<&[u8]>) -> String {
    match bytes {
        None => "none".into(),
        Some(long) if long.len() > 100 => {
            format!("{} bytes, CRC {:08x}", long.len(), crc32fast::hash(long))
        }
        Some(bytes) => format!("\"{}\"", bytes.escape_ascii()),
    }
}

/// All that a user can get out of a log.
fn contents(log: &Log) -> String {
    let mut text = format!("offsets {} to {}\n", log.first_offset(), log.high_watermark());
    for entry in log.read(..).unwrap().map(Result::unwrap) {
        let (offset, key, value) = (entry.offset(), show(entry.key()), show(entry.value()));
        write!(text, "{offset} at {}: key {key}, value {value}", entry.timestamp()).unwrap();
        for (name, value) in entry.headers().nullable() {
            write!(text, ", header {} {}", show(Some(name)), show(value)).unwrap();
        }
        text.push('\n');
        assert_eq!(log.get(offset).unwrap().unwrap().value(), entry.value());
    }
    if let Some(saved) = log.latest_checkpoint().unwrap() {
        let state = show(Some(&saved.read().unwrap()));
        writeln!(text, "checkpoint at {}: {state}", saved.offset()).unwrap();
    }
    for (name, offset) in log.cursors().unwrap() {
        writeln!(text, "cursor {} at {offset}", show(Some(name.as_bytes()))).unwrap();
    }
    for producer in 1..=2 {
        if let Some(sequence) = log.last_sequence(producer).unwrap() {
            writeln!(text, "producer {producer} at sequence {sequence}").unwrap();
        }
    }
    text
}

fn root() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/frozen")
}

fn is_frozen(story: &str) -> bool {
    fs::read_dir(root()).unwrap().any(|version| version.unwrap().path().join(story).is_dir())
}

fn freeze(version: &Path) {
    fs::create_dir(version).expect("a frozen version is never written again");
    for (name, story) in STORIES.into_iter().filter(|(name, _)| !is_frozen(name)) {
        let (dir, options) = real();
        story(&options, dir.path());
        copy(dir.path(), &version.join(name));
        let text = contents(&options.open(&dir).unwrap());
        fs::write(version.join(name).with_extension("txt"), text).unwrap();
    }
}

#[test]
fn every_released_format_opens_whole_and_takes_appends() {
    if std::env::var_os("TIDELOG_FREEZE").is_some() {
        freeze(&root().join(VERSION));
    }
    assert!(STORIES.iter().all(|(name, _)| is_frozen(name)));
    let inside = |dir: PathBuf| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    for frozen in inside(root()).flat_map(inside).filter(|path| path.is_dir()) {
        let expected = fs::read_to_string(frozen.with_extension("txt")).unwrap();
        let dir = tempfile::tempdir().unwrap();
        copy(&frozen, dir.path());
        for is_read_only in [true, false] {
            let log = Options::new().read_only(is_read_only).open(&dir).unwrap();
            assert_eq!(contents(&log), expected, "{frozen:?}");
            assert_eq!(log.verify().unwrap().damage, [], "{frozen:?}");
        }
        let log = Log::open(&dir).unwrap();
        let end = log.high_watermark().0;
        fill(&log, 2);
        drop(log);
        assert_holds(&Log::open(&dir).unwrap(), end..end + 2);
    }
}
