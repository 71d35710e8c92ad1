//! A dropped segment's file may be written over or shrunk, but never under anyone's eyes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use log_segment::disk::{Access, Disk};

use crate::fixture::*;

/// Two full segments and one entry, of which retention will drop the first segment.
fn retained(rule: Retention) -> (tempfile::TempDir, Log) {
    let (dir, options) = real();
    let log = filled(&options.background(false).retention(rule.max_bytes(1500)), &dir, 19);
    (dir, log)
}

/// Only on Linux, and there on ext4 and xfs, can the store tell that nobody reads a file.
fn reuses_files(dir: &std::path::Path) -> bool {
    let system = || Command::new("stat").args(["-f", "-c", "%t"]).arg(dir).output().unwrap().stdout;
    cfg!(all(target_os = "linux", not(tidelog_portable)))
        && [&b"ef53\n"[..], b"58465342\n"].contains(&&system()[..])
}

/// Drops the first segment, and goes on into a new one.
fn go_round(log: &Log) {
    log.maintain().unwrap();
    assert_eq!(log.first_offset(), Offset(9));
    fill(log, 9);
    assert_holds(log, 9..28);
}

#[test]
fn the_next_segment_takes_the_file_that_retention_dropped() {
    let (dir, log) = retained(Retention::new());
    let old = segments(&log)[0].0.metadata().unwrap();
    go_round(&log);
    let new = segments(&log).pop().unwrap().0.metadata().unwrap();
    assert_eq!((new.ino(), new.len()) == (old.ino(), old.len()), reuses_files(dir.path()));
    assert_eq!(Options::new().read_only(true).open(&dir).unwrap().verify().unwrap().damage, []);
}

#[test]
fn a_file_is_not_written_over_while_anyone_can_still_read_it() {
    let (_dir, log) = retained(Retention::new());
    let mapped = log.get(0).unwrap().unwrap();
    go_round(&log);
    assert_eq!(mapped.value().unwrap(), value(0));

    let (_dir, log) = retained(Retention::new());
    let path = segments(&log).remove(0).0;
    let (before, mut open, mut after) =
        (fs::read(&path).unwrap(), File::open(&path).unwrap(), vec![]);
    go_round(&log);
    std::io::copy(&mut open, &mut after).unwrap();
    assert_eq!(after, before);

    let (dir, log) = retained(Retention::new());
    let (path, link) = (segments(&log).remove(0).0, dir.path().join("snapshot"));
    fs::hard_link(&path, &link).unwrap();
    let before = fs::read(&link).unwrap();
    go_round(&log);
    assert_eq!(fs::read(&link).unwrap(), before);
}

#[test]
fn no_spare_outlives_an_age_limit_a_trim_or_a_close() {
    let has_spare_after = |rule: Retention, action: fn(&Log)| {
        let (disk, options) = simulated();
        let log = filled(&options.retention(rule.max_bytes(1500)), DIR, 19);
        log.maintain().unwrap();
        action(&log);
        disk.files().iter().any(|(path, _)| path.ends_with("segment.spare"))
    };
    assert!(has_spare_after(Retention::new(), |_| {}));
    assert!(!has_spare_after(Retention::new().max_age(PATIENCE), |_| {}));
    assert!(!has_spare_after(Retention::new(), |log| log.trim_before(18).unwrap()));
    assert!(!has_spare_after(Retention::new(), |log| log.close().unwrap()));
}

#[test]
fn a_spare_that_someone_has_opened_is_not_written_over() {
    let (disk, options) = simulated();
    let log = filled(&options.retention(Retention::new().max_bytes(1500)), DIR, 19);
    log.maintain().unwrap();
    let spare = disk.open("/log/segment.spare".as_ref(), Access::Read).unwrap();
    let (mut before, mut after) = ([0; 900], [0; 900]);
    spare.read_at(0, &mut before).unwrap();
    go_round(&log);
    spare.read_at(0, &mut after).unwrap();
    assert_eq!(after, before);
}

/// The batches are large, since small ones have zeros written far ahead of them.
#[test]
fn old_entries_past_the_end_are_neither_new_ones_nor_a_torn_write() {
    let (disk, options) = simulated();
    let options = options.segment_bytes(100_000).retention(Retention::new().max_bytes(150_000));
    let append = |log: &Log| {
        let start = log.next_offset().0;
        log.append_batch(&batch_of(start..start + 400)).map(|offsets| offsets.end.0)
    };
    let log = options.open(DIR).unwrap();
    (0..11).for_each(|_| _ = log.maintain().and_then(|()| append(&log)).unwrap());
    let (active, mut far) = (disk.open(&segments(&log).pop().unwrap().0, Access::Read), [0; 200]);
    active.unwrap().read_at(90_000, &mut far).unwrap();
    assert!(far.windows(6).any(|old| old == b"entry "));
    let killed = disk.snapshot();
    killed.kill();
    let stats = on(&killed).open(DIR).unwrap().stats().unwrap();
    assert_eq!((stats.torn_bytes, stats.next_offset), (0, Offset(4400)));

    for seed in 0..60 {
        let disk = killed.snapshot();
        let options = options.clone().disk(std::sync::Arc::new(disk.clone()));
        let (log, mut acknowledged) = (options.open(DIR).unwrap(), 4400);
        disk.reseed(seed);
        disk.crash_at_call(30 + seed);
        while let Ok(end) = log.maintain().and_then(|()| append(&log)) {
            acknowledged = end;
        }
        disk.power_cut();
        let log = options.open(DIR).unwrap();
        let end = log.next_offset().0;
        assert!([acknowledged, acknowledged + 400].contains(&end), "seed {seed}");
        assert_holds(&log, end - 800..end);
    }
}

#[test]
fn a_large_file_is_not_shrunk_while_anyone_can_still_read_it() {
    let dir = tempfile::tempdir().unwrap();
    let log = Options::new().segment_bytes(1).open(&dir).unwrap();
    let large = vec![7; 5 << 20];
    (0..3).for_each(|_| _ = log.append(&large).unwrap());
    let (mapped, link) = (log.get(0).unwrap().unwrap(), dir.path().join("snapshot"));
    fs::hard_link(&segments(&log)[1].0, &link).unwrap();
    log.trim_before(3).unwrap();
    assert!(mapped.value().unwrap() == large && fs::read(link).unwrap().ends_with(&large));
}

#[test]
fn a_full_disk_gives_up_the_spare() {
    let (disk, options) = simulated();
    let options = options.segment_bytes(1 << 20).retention(Retention::new().max_bytes(1 << 19));
    let log = options.open(DIR).unwrap();
    log.append(&vec![0; 1 << 20]).unwrap();
    fill(&log, 1);
    log.maintain().unwrap();
    disk.delete("/log/reserve");
    disk.set_capacity(Some(used_bytes(&disk)));
    log.append(&[0; 100_000]).unwrap();
}
