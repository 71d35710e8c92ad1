//! A local log with a bucket.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use log_bucket::Bucket;
use log_segment::{Compaction, ErrorKind, Log, Offset, Options, Record, Result, Retention, Source};
use tempfile::TempDir;
use tidelog_testkit::{PATIENCE, flip_byte, segment_files, wait_until};

use crate::faulty::{Fault, Faulty};
use crate::fixture::{append, assert_fails, files_below, read_log};

struct Site {
    dir: TempDir,
    faulty: Arc<Faulty>,
    bucket: Bucket,
}

impl Site {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        fs::create_dir(dir.path().join("bucket")).unwrap();
        let real = Bucket::open(&format!("file://{}/bucket", dir.path().display())).unwrap();
        let (faulty, bucket) = Faulty::over(&real);
        Self { dir, faulty, bucket }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn url(&self) -> String {
        format!("file://{}", self.path("bucket").display())
    }

    /// With small segments, no background work, and whatever bucket the log remembers.
    fn plain(&self) -> Options {
        let options = Options::new().segment_bytes(16 << 10).background(false);
        log_bucket::enable_on(options, self.bucket.clone())
    }

    fn named(&self) -> Options {
        self.plain().bucket(self.url()).local_bytes(40 << 10)
    }

    fn open(&self, options: Options) -> Log {
        options.open(self.path("log")).unwrap()
    }

    /// A log with the entries 0..200, of which most have been evicted.
    fn evicted(&self) -> Log {
        let log = self.open(self.named());
        fill(&log, 200);
        log.publish().unwrap();
        assert!(local_offset(&log) > 150);
        log
    }

    fn published(&self) -> Result<std::ops::Range<u64>> {
        read_log(&log_bucket::open(&self.url())?)
    }

    fn packs(&self) -> Vec<PathBuf> {
        let mut files = files_below(&self.path("bucket"));
        files.retain(|it| it.extension().is_some_and(|it| it == "pack"));
        files
    }
}

fn fill(log: &Log, count: u64) {
    (0..count / 4).for_each(|_| append(log, 4, 1000));
}

fn local_offset(log: &Log) -> u64 {
    log.stats().unwrap().bucket.unwrap().local_offset.0
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").arg(from).arg(to).status().unwrap().success());
}

#[test]
fn every_way_of_reading_spans_both_places() {
    let site = Site::new();
    let log = site.evicted();
    assert!(log.stats().unwrap().bytes <= 40 << 10);
    let beside = site.open(site.plain().read_only(true));
    for log in [&log, &beside, &log_bucket::open(&site.url()).unwrap()] {
        assert_eq!((log.first_offset(), read_log(log).unwrap()), (Offset(0), 0..200));
        assert_eq!(log.get(7).unwrap().unwrap().timestamp(), 70);
        assert_eq!(log.read(5..9).unwrap().count(), 4);
        let found = [-1, 71, 1985, 2000].map(|time| log.offset_at(time).unwrap().0);
        assert_eq!(found, [0, 8, 199, 200]);
        let verified = log.verify().unwrap();
        assert_eq!((verified.entries, verified.damage), (200, vec![]));
        let path = TempDir::new().unwrap();
        log_segment::backup(log, &path, &site.named()).unwrap();
        let backup = Log::open(&path).unwrap();
        assert_eq!((read_log(&backup).unwrap(), backup.stats().unwrap().bucket), (0..200, None));
    }
}

#[test]
fn a_reader_goes_on_while_the_entries_before_it_leave_the_disk() {
    let site = Site::new();
    let log = site.open(site.named());
    fill(&log, 20);
    let mut readers =
        [&log, &site.open(site.plain().read_only(true))].map(|it| it.read(..).unwrap());
    for next in 0..100 {
        for reader in &mut readers {
            assert_eq!(reader.next().unwrap().unwrap().offset(), Offset(next));
        }
        fill(&log, 4);
        log.publish().unwrap();
    }
    assert!(local_offset(&log) > 300);
}

#[test]
fn cursors_and_checkpoints_may_stand_among_evicted_entries_and_a_bucket_takes_no_change() {
    let site = Site::new();
    let log = site.evicted();
    log.cursor("billing").unwrap().commit(3).unwrap();
    log.checkpoint(5).unwrap().commit().unwrap();
    log.publish().unwrap();
    let bucket = log_bucket::open(&site.url()).unwrap();
    assert_eq!(bucket.cursors().unwrap(), [("billing".to_owned(), Offset(3))]);
    assert_fails(bucket.append(b"no"), ErrorKind::ReadOnly, "bucket");
    assert_fails(bucket.cursor("billing").unwrap().commit(4), ErrorKind::ReadOnly, "bucket");
    assert_fails(log.compact(), ErrorKind::Conflict, "only in its bucket");
}

#[test]
fn the_log_remembers_its_bucket_and_never_passes_for_a_shorter_one() {
    let site = Site::new();
    site.evicted().close().unwrap();
    let log = site.open(site.plain());
    fill(&log, 200);
    log.publish().unwrap();
    assert!(local_offset(&log) > 350 && read_log(&log).unwrap() == (0..400));
    log.close().unwrap();

    let without = Log::open(site.path("log")).unwrap();
    assert_eq!(without.first_offset(), Offset(0));
    assert_fails(without.get(0), ErrorKind::Unsupported, "bucket");
    without.close().unwrap();
    let open = |options: Options| options.open(site.path("log"));
    assert_fails(open(site.plain().bucket("")), ErrorKind::Conflict, "trim them");
    let other = log_bucket::enable(Options::new()).bucket(site.url() + "/other");
    assert_fails(open(other), ErrorKind::Conflict, "lacks the entries 0..");
    assert_eq!(read_log(&site.open(site.plain())).unwrap(), 0..400);
}

#[test]
fn wrong_settings_are_named_at_once() {
    let site = Site::new();
    let open = |options: Options| log_bucket::enable(options).open(site.path("new"));
    assert_fails(open(Options::new().local_bytes(1)), ErrorKind::InvalidInput, "need a bucket");
    assert_fails(open(Options::new().bucket("s3:/a")), ErrorKind::InvalidInput, "s3://BUCKET");
    assert!(!site.path("new").exists());
    let compacted = site.named().compaction(Compaction::new());
    assert_fails(open(compacted), ErrorKind::InvalidInput, "stays whole");
    assert_fails(open(Options::new().bucket(site.url() + "/a/b")), ErrorKind::Io, "use the bucket");
    let _log = site.evicted();
    assert_fails(open(site.named()), ErrorKind::Conflict, "another log");
}

#[test]
fn o3_while_the_bucket_is_down_appends_go_on_and_nothing_unpublished_is_dropped() {
    let site = Site::new();
    let options = || {
        let quick =
            site.named().local_age(Duration::ZERO).upload_interval(Duration::from_millis(1));
        quick.background(true)
    };
    let log = site.open(options());
    fill(&log, 100);
    wait_until("all has left the disk", || local_offset(&log) == 100);

    site.faulty.set(|_| Some(Fault::Refused));
    fill(&log, 100);
    wait_until("the outage shows", || log.stats().unwrap().cleaning_error.is_some());
    assert!(log.stats().unwrap().bucket.unwrap().lag_bytes.unwrap() >= 100_000);
    log.close().unwrap();
    let log = site.open(options());
    fill(&log, 100);
    assert_fails(log.publish(), ErrorKind::Unavailable, "planted");
    assert_eq!((local_offset(&log), log.read(100..).unwrap().flatten().count()), (100, 200));

    site.faulty.set(|_| None);
    wait_until("all has left the disk", || local_offset(&log) == 300);
    assert_eq!((read_log(&log).unwrap(), site.published().unwrap()), (0..300, 0..300));
}

#[test]
fn o5_a_quiet_log_is_published_in_time_or_when_it_closes_and_then_makes_no_request() {
    let site = Site::new();
    let options = |interval| site.named().background(true).upload_interval(interval);
    let log = site.open(options(Duration::MAX));
    fill(&log, 4);
    drop(log);
    assert_eq!(site.published().unwrap(), 0..4);

    let log = site.open(options(Duration::from_millis(100)));
    let mut follower = log_bucket::open(&site.url()).unwrap().read(4..).unwrap();
    fill(&log, 4);
    assert!(follower.wait(PATIENCE).unwrap());
    assert_eq!(follower.count(), 4);

    log.publish().unwrap();
    let calls = site.faulty.calls();
    (0..10).for_each(|_| log.maintain().and_then(|()| log.publish()).unwrap());
    log.close().unwrap();
    assert_eq!(site.faulty.calls(), calls);
}

#[test]
fn a_trickle_makes_few_objects_and_uploads_no_entry_more_than_a_few_times() {
    let site = Site::new();
    let log = site.open(site.named());
    for _ in 0..128 {
        append(&log, 1, 40_000);
        log.publish().unwrap();
    }
    assert!(site.packs().len() <= 8, "{:?}", site.packs());
    assert!(site.faulty.written() < 8 * 128 * 40_000, "{}", site.faulty.written());
    assert_eq!(read_log(&log).unwrap(), 0..128);
}

#[test]
fn trims_and_retention_reach_the_bucket_and_stop_at_a_cursor() {
    let site = Site::new();
    // Packs are then of 256 KiB.
    let log = site.open(site.named().retention(Retention::new().max_bytes(1 << 20)));
    log.cursor("slow").unwrap().commit(0).unwrap();
    fill(&log, 4000);
    log.publish().unwrap();
    let start = || {
        log.maintain().and_then(|()| log.publish()).unwrap();
        assert_eq!(read_log(&log).unwrap(), site.published().unwrap());
        log.first_offset().0
    };
    assert_eq!(start(), 0);
    log.trim_before(10).unwrap();
    assert_eq!(start(), 10);
    assert_fails(log.get(9), ErrorKind::Gone, "starts at 10");

    log.cursor("slow").unwrap().commit(1000).unwrap();
    assert!((500..=1000).contains(&start()));
    log.cursor("slow").unwrap().delete().unwrap();
    assert!((2900..3500).contains(&start()));
    let stored: u64 = site.packs().iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!(stored < 1200 << 10, "{stored}");

    log.retain(&Retention::new().max_age(Duration::ZERO)).unwrap();
    assert_eq!((start(), site.packs()), (4000, vec![]));
}

#[test]
fn o1_after_a_crash_at_any_call_every_entry_is_in_one_place_or_the_other() {
    for fault in [Fault::Refused, Fault::Unanswered, Fault::Late] {
        for crash_at in 0.. {
            let site = Site::new();
            let (log, mut calls) = (site.open(site.named()), 0..);
            site.faulty.set(move |_| (calls.next() >= Some(crash_at)).then_some(fault));
            let lived = (0..3).try_for_each(|round| {
                fill(&log, 60);
                log.trim_before(round * 20).and_then(|()| log.publish())
            });
            let expected = log.first_offset().0..log.high_watermark().0;
            drop(log);
            site.faulty.set(|_| None);
            let log = site.open(site.plain());
            assert_eq!(read_log(&log).unwrap(), expected, "{fault:?} {crash_at}");
            log.publish().unwrap();
            while site.faulty.land(|_| 0) {}
            assert_eq!(site.published().unwrap(), expected, "{fault:?} {crash_at}");
            if lived.is_ok() {
                assert!(crash_at > 10);
                break;
            }
        }
    }
}

#[test]
fn o4_a_bucket_that_has_lost_evicted_entries_is_damage() {
    let site = Site::new();
    let log = site.evicted();
    let (pack, open) = (site.packs().remove(0), || {
        log_bucket::enable(Options::new()).read_only(true).open(site.path("log")).unwrap()
    });
    flip_byte(&pack, 5000).unwrap();
    let damage = open().verify().unwrap().damage;
    assert_eq!(
        (damage[0].file.file_name(), damage[0].offsets.start),
        (pack.file_name(), Offset(0))
    );
    fs::remove_file(site.path("bucket/catalog")).unwrap();
    assert_fails(read_log(&open()), ErrorKind::Damaged, "catalog");

    // Nothing more leaves the disk.
    let local = local_offset(&log);
    fill(&log, 100);
    assert_fails(log.publish(), ErrorKind::Conflict, "");
    assert_eq!(local_offset(&log), local);
}

#[test]
fn a_log_that_has_been_quiet_evicts_nothing_once_its_bucket_is_emptied() {
    let site = Site::new();
    let log = site.open(site.named().upload_interval(Duration::from_millis(1)));
    fill(&log, 28);
    log.publish().unwrap();
    let (published, since) = (log.published().unwrap(), std::time::Instant::now());
    site.packs().into_iter().for_each(|pack| fs::remove_file(pack).unwrap());
    fs::remove_file(site.path("bucket/catalog")).unwrap();
    fill(&log, 100);
    wait_until("the upload is long ago", || since.elapsed() > Duration::from_millis(10));
    assert_fails(log.evict(&published.summary), ErrorKind::Conflict, "no longer has");
    assert_eq!(local_offset(&log), 0);
}

#[test]
fn o9_published_entries_are_never_taken_back_and_no_copy_takes_the_place_of_its_original() {
    let site = Site::new();
    let log = site.evicted();
    copy(&site.path("log"), &site.path("copy"));
    fill(&log, 8);
    assert_fails(log.truncate_from(199), ErrorKind::Conflict, "have been published");
    assert_fails(log.restart_at(0), ErrorKind::Conflict, "have been published");

    let copied = site.plain().open(site.path("copy")).unwrap();
    copied.trim_before(190).unwrap();
    assert_fails(copied.publish(), ErrorKind::Conflict, "has been copied");
    copied.close().unwrap();

    log.truncate_from(204).unwrap();
    fill(&log, 100);
    log.publish().unwrap();
    assert_fails(site.named().open(site.path("copy")), ErrorKind::Conflict, "as a backup");
    assert_eq!((read_log(&log).unwrap(), site.published().unwrap()), (0..304, 0..304));

    log.restart_at(1000).unwrap();
    fill(&log, 4);
    log.publish().unwrap();
    assert_eq!(site.published().unwrap(), 1000..1004);
}

#[test]
fn a_backup_of_the_bucket_takes_the_place_of_a_lost_directory() {
    let site = Site::new();
    site.evicted().close().unwrap();
    fs::remove_dir_all(site.path("log")).unwrap();
    log_segment::backup(&log_bucket::open(&site.url()).unwrap(), site.path("log"), &Options::new())
        .unwrap();
    let log = site.open(site.named());
    fill(&log, 100);
    log.publish().unwrap();
    assert!(local_offset(&log) > 250 && read_log(&log).unwrap() == (0..300));
}

#[test]
fn damage_on_the_disk_is_mended_from_the_bucket() {
    for is_offline in [true, false] {
        let site = Site::new();
        site.evicted().close().unwrap();
        flip_byte(&segment_files(&site.path("log"))[0], 2000).unwrap();
        if is_offline {
            let done = log_segment::repair(site.path("log"), None, false, &site.plain()).unwrap();
            assert_eq!((done.damage.len(), done.lost), (1, vec![]));
        }
        let log = site.open(site.plain());
        if !is_offline {
            assert_fails(read_log(&log), ErrorKind::Damaged, "");
            log.maintain().unwrap();
        }
        assert_eq!(read_log(&log).unwrap(), 0..200);
    }
}

#[test]
fn a_log_whose_manifest_was_rebuilt_finds_its_history_again_and_does_not_delete_it() {
    let site = Site::new();
    site.evicted().close().unwrap();
    fs::remove_file(site.path("log/manifest")).unwrap();
    log_segment::repair(site.path("log"), None, true, &site.plain()).unwrap();
    let log = site.open(site.named());
    fill(&log, 100);
    log.publish().unwrap();
    assert_eq!((read_log(&log).unwrap(), site.published().unwrap()), (0..300, 0..300));
}

#[test]
fn the_bucket_of_a_compacted_log_has_its_state_and_stays_near_its_size() {
    let site = Site::new();
    let rule = Compaction::new().tombstone_grace(Duration::ZERO).background(false);
    let log = site.open(site.plain().bucket(site.url()).compaction(rule));
    let state = |log: &Log| {
        let mut state = std::collections::BTreeMap::new();
        for entry in log.read(..).unwrap().map(Result::unwrap) {
            let key = entry.key().unwrap().to_vec();
            match entry.value() {
                Some(value) => state.insert(key, value.to_vec()),
                None => state.remove(&key),
            };
        }
        state
    };
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        for _ in 0..20 {
            let (key, value) = ([random.u8(..30)], crate::fixture::value(random.u64(..), 2000));
            let deletes = round < 30 && random.u8(..5) == 0;
            let record =
                if deletes { Record::tombstone(&key) } else { Record::new(&value).key(&key) };
            drop(log.submit(record).unwrap());
        }
        log.sync().unwrap();
        // Tombstones go before they have been published, or after.
        (0..random.u8(..3)).for_each(|_| log.compact().unwrap());
        log.publish().unwrap();
        assert!(state(&log_bucket::open(&site.url()).unwrap()) == state(&log), "round {round}");
    }
    let stored: u64 = site.packs().iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!(stored < 600_000, "{stored}");
}

#[test]
fn of_two_evictions_at_once_neither_fails() {
    let site = Site::new();
    let log = site.open(site.named());
    for _ in 0..20 {
        fill(&log, 60);
        let (summary, start) = (log.describe().unwrap(), std::sync::Barrier::new(2));
        let before = local_offset(&log);
        let evict = || (start.wait(), log.evict(&summary).unwrap());
        std::thread::scope(|scope| (scope.spawn(evict), evict()).1);
        assert!(local_offset(&log) > before);
    }
}
