//! A log, and a directory as its bucket.

use std::ops::Range;
use std::path::{Path, PathBuf};

use log_bucket::{Archive, Bucket, Publisher};
use log_segment::bucket::Owner;
use log_segment::{Batch, Entry, ErrorKind, Log, Offset, Options, Record, Result, SyncMode};
use tempfile::TempDir;

/// Every batch is then a pack of its own, once it fills a block.
pub const SMALL_PACKS: usize = 1;

pub fn options() -> Options {
    Options::new().sync_mode(SyncMode::Manual).background(false).segment_bytes(1 << 20)
}

/// It depends on the offset alone, and does not compress.
pub fn value(offset: u64, bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(offset);
    std::iter::repeat_with(|| random.u8(..)).take(bytes).collect()
}

/// Appends one batch. Each entry has its offset as its key, and ten times that as its timestamp.
pub fn append(log: &Log, count: u64, bytes: usize) {
    let (mut batch, first) = (Batch::new(), log.next_offset().0);
    for offset in first..first + count {
        let (key, value) = (offset.to_be_bytes(), value(offset, bytes));
        batch.push(Record::new(&value).key(&key).timestamp(10 * offset as i64));
    }
    log.append_batch(&batch).unwrap();
    log.sync().unwrap();
}

pub fn publish_all(publisher: &mut Publisher, log: &Log) -> Result<()> {
    while publisher.publish(log)? {}
    Ok(())
}

/// Checks that it is what [`append`] has put at `offset`.
pub fn check_entry(entry: &Entry, offset: Offset) {
    let stored = entry.value().unwrap();
    assert_eq!((entry.offset(), entry.key()), (offset, Some(&offset.0.to_be_bytes()[..])));
    assert!(stored == value(offset.0, stored.len()), "entry {offset} has changed");
}

/// The offsets that a log gives, each checked.
pub fn read_log(log: &Log) -> Result<Range<u64>> {
    let mut reader = log.read(..)?;
    let (start, mut next) = (reader.next_offset(), reader.next_offset());
    for entry in &mut reader {
        check_entry(&entry?, next);
        next += 1;
    }
    Ok(start.0..next.0)
}

/// In order.
pub fn files_below(dir: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
    let mut files =
        Vec::from_iter(paths.flat_map(|it| if it.is_dir() { files_below(&it) } else { vec![it] }));
    files.sort();
    files
}

/// The offsets that the bucket gives, after checking that each has what [`append`] put there.
pub fn read_all(bucket: &Bucket) -> Result<Range<u64>> {
    let archive = Archive::open(bucket)?;
    let Range { start, end } = archive.offsets();
    let mut next = start;
    while next < end {
        let before = next;
        for entry in archive.entries(next)? {
            check_entry(&entry?, next);
            next.0 += 1;
        }
        assert!(next > before, "the bucket ends at {next}, and not at {end}");
    }
    Ok(start.0..next.0)
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, text: &str) {
    let Err(error) = result else { panic!("it did not fail with {text:?}") };
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

pub struct Fixture {
    pub log: Log,
    pub dir: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        std::fs::create_dir(dir.path().join("bucket")).unwrap();
        Self { log: options().open(dir.path().join("log")).unwrap(), dir }
    }

    /// Has published `count` packs of two entries each.
    pub fn with_packs(count: u64) -> (Self, Publisher) {
        let it = Self::new();
        let mut publisher = it.claim(&it.log).unwrap();
        for _ in 0..count {
            append(&it.log, 2, 100);
            publish_all(&mut publisher, &it.log).unwrap();
        }
        (it, publisher)
    }

    /// With an empty cache.
    pub fn bucket(&self) -> Bucket {
        Bucket::open(&format!("file://{}/bucket", self.dir.path().display())).unwrap()
    }

    pub fn claim(&self, log: &Log) -> Result<Publisher> {
        Ok(Publisher::claim(&self.bucket(), log, Owner::default())?.pack_bytes(SMALL_PACKS))
    }

    pub fn published(&self) -> Range<u64> {
        read_all(&self.bucket()).unwrap()
    }

    pub fn catalog(&self) -> PathBuf {
        self.dir.path().join("bucket/catalog")
    }

    /// The files beside the catalog, by their first offset.
    pub fn packs(&self) -> Vec<PathBuf> {
        files_below(&self.dir.path().join(format!("bucket/{:032x}", self.log.id().0)))
    }

    /// A backup of the log as it is now, opened as a log.
    pub fn copy(&self, name: &str) -> Log {
        let path = self.dir.path().join(name);
        log_segment::backup(&self.log, &path, &options()).unwrap();
        options().open(path).unwrap()
    }
}

pub fn offsets(range: Range<u64>) -> Range<Offset> {
    Offset(range.start)..Offset(range.end)
}
