//! The journal that the logs of a family share. `tests/crash` has its sweep.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use log_segment::disk::{Disk, OsDisk};
use log_segment::{Family, LogId, Replica, SyncMode, repair};

use crate::fixture::*;

const FOLDER: &str = "/family";
const JOURNAL: &str = "/family/journal";
/// Where the first group lies, and the size of one with a record for each of two logs.
const FIRST_GROUP: u64 = 4096;
const GROUP_BYTES: u64 = 512;

struct Node {
    family: Family,
    options: Options,
}

fn plain(disk: &SimDisk) -> Options {
    Options::new().disk(Arc::new(disk.clone())).background(false)
}

impl Node {
    fn on(disk: Arc<dyn Disk>, folder: &Path, journal_bytes: u64) -> Self {
        let family = Family::hold(disk.clone(), folder, journal_bytes).unwrap();
        let options = Options::new().disk(disk).background(false).sync_mode(SyncMode::Manual);
        Self { options: options.in_family(&family), family }
    }

    fn start(disk: &SimDisk) -> Self {
        Self::on(Arc::new(disk.clone()), Path::new(FOLDER), 1 << 20)
    }

    fn open(&self, number: usize) -> Result<Replica> {
        self.options.open_replica(self.family.path(&number.to_string()), LogId(number as u128 + 1))
    }

    /// Logs with three entries and a lease each.
    fn leased(&self, count: usize) -> Vec<Replica> {
        let logs = Vec::from_iter((0..count).map(|number| self.open(number).unwrap()));
        (0..3).for_each(|_| assert_eq!(self.append(&logs), 0));
        logs
    }

    /// Commits one entry in each log, and says how many of them the journal took.
    fn append(&self, logs: &[Replica]) -> usize {
        logs.iter().for_each(|it| _ = it.log().append(&value(it.position().offset.0)).unwrap());
        let writes = Vec::from_iter(logs.iter().filter_map(Replica::stage));
        let outcomes = if writes.is_empty() { vec![] } else { self.family.sync(&writes) };
        for log in logs {
            if log.synced_position() < log.position() {
                log.sync().unwrap();
            }
            log.set_high_watermark(log.position().offset).unwrap();
        }
        outcomes.into_iter().filter(|is_durable| *is_durable).count()
    }
}

/// Two logs of six entries, of which the journal has the last three, after a power cut that has
/// left those out of the first log's segment.
fn after_power_cut() -> SimDisk {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = node.leased(2);
    let stats = logs[0].log().stats().unwrap();
    (0..3).for_each(|_| assert_eq!(node.append(&logs), 2));
    logs.iter().for_each(|it| it.log().maintain().unwrap());
    disk.power_cut();
    let mut files = disk.files().into_iter().map(|it| it.0);
    let segment = files.find(|it| it.extension().is_some_and(|it| it == "log")).unwrap();
    disk.shorten(segment, stats.bytes);
    disk
}

#[track_caller]
fn assert_lost<T>(outcome: Result<T>) {
    let error = outcome.err().expect("it has opened");
    assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
    assert!(error.to_string().contains("journal"), "{error}");
}

#[test]
fn small_writes_to_many_logs_take_one_sync() {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = node.leased(64);
    let before = disk.syncs();
    (0..10).for_each(|_| assert_eq!(node.append(&logs), 64));
    assert_eq!(disk.syncs() - before, 10);
}

#[test]
fn a_lone_log_and_large_writes_never_touch_it() {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = [0, 1].map(|number| node.open(number).unwrap());
    (0..20).for_each(|_| assert_eq!(node.append(&logs[..1]), 0));
    for log in logs.iter().cycle().take(20) {
        log.log().append(&[7; 100_000]).unwrap();
        assert!(log.stage().is_none());
        log.sync().unwrap();
    }
    assert!(disk.files().iter().all(|(path, _)| path != Path::new(JOURNAL)));
}

#[test]
fn it_keeps_its_size_and_waits_for_no_log() {
    let disk = SimDisk::new(1);
    let node = Node::on(Arc::new(disk.clone()), Path::new(FOLDER), 8 << 10);
    let logs = node.leased(3);
    assert_eq!(node.append(&logs), 3);
    // The third log goes quiet with a record in the first lap, so there can be no third.
    let taken: usize = (0..40).map(|_| node.append(&logs[..2])).sum();
    assert!((20..32).contains(&taken), "{taken}");
    assert_eq!(node.append(&logs[..2]), 0);
    logs[2].log().maintain().unwrap();
    let taken: usize = (0..40).map(|_| node.append(&logs[..2])).sum();
    assert!(taken >= 70, "{taken}");
    assert!(disk.files().contains(&(JOURNAL.into(), FIRST_GROUP + (8 << 10))));
}

#[test]
fn a_reader_is_told_of_entries_that_only_it_has_and_any_writer_brings_them_back() {
    let disk = after_power_cut();
    let read = || plain(&disk).read_only(true).open("/family/0");
    assert_lost(read());
    assert_eq!(repair("/family/0", None, false, &plain(&disk)).unwrap().damage, []);
    disk.delete(JOURNAL);
    assert_holds(&read().unwrap(), 0..6);
}

#[test]
fn a_log_does_not_open_if_it_is_missing_damaged_or_replaced() {
    let mishaps: [fn(&SimDisk); 4] = [
        |disk| disk.delete(JOURNAL),
        |disk| disk.flip_bit(JOURNAL, 8 * (FIRST_GROUP + GROUP_BYTES + 100)),
        |disk| [40, 552].into_iter().for_each(|byte| disk.flip_bit(JOURNAL, 8 * byte)),
        |disk| {
            disk.delete(JOURNAL);
            let node = Node::start(disk);
            let others = [7, 8].map(|number| node.open(number).unwrap());
            assert!((0..5).map(|_| node.append(&others)).sum::<usize>() > 0);
        },
    ];
    for mishap in mishaps {
        let disk = after_power_cut();
        mishap(&disk);
        (0..2).for_each(|_| assert_lost(Node::start(&disk).open(0)));
        assert_lost(plain(&disk).read_only(true).open("/family/1"));
        assert_lost(repair("/family/1", None, false, &plain(&disk)));
    }
}

#[test]
fn one_bad_copy_of_its_head_does_no_harm() {
    for byte in [40, 552] {
        let disk = after_power_cut();
        disk.flip_bit(JOURNAL, 8 * byte);
        assert_holds(Node::start(&disk).open(0).unwrap().log(), 0..6);
    }
}

#[test]
fn accepting_its_loss_keeps_what_the_segments_have() {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = node.leased(2);
    assert_eq!(node.append(&logs), 2);
    disk.kill();
    disk.delete(JOURNAL);
    let repaired = repair("/family/0", None, true, &plain(&disk)).unwrap();
    assert_eq!(repaired.damage[0].file, Path::new(JOURNAL));
    // It may lack what it has acknowledged, so it serves only where there is no other copy.
    let mut node = Node::start(&disk);
    assert_lost(node.open(0));
    node.options = node.options.accepts_lost_journal(true);
    assert_holds(node.open(0).unwrap().log(), 0..4);
    assert_lost(node.open(1));
}

#[test]
fn a_log_that_was_away_at_a_start_does_not_come_back_as_if_it_were_whole() {
    let (dir, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let node = Node::on(Arc::new(OsDisk), dir.path(), 1 << 20);
    let logs = node.leased(3);
    assert_eq!(node.append(&logs), 3);
    crate::frozen::copy(dir.path(), copy.path());
    let (home, away) = (copy.path().join("2"), copy.path().join("elsewhere"));
    std::fs::rename(&home, &away).unwrap();
    let start = || Node::on(Arc::new(OsDisk), copy.path(), 1 << 20);
    let node = start();
    let logs = node.leased(2);
    assert_eq!(node.append(&logs), 2);
    std::fs::rename(&away, &home).unwrap();
    assert_lost(node.open(2));
    drop((logs, node));
    assert_lost(start().open(2));
}

#[test]
fn a_closed_log_stands_alone() {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = node.leased(2);
    assert_eq!(node.append(&logs), 2);
    logs[0].log().close().unwrap();
    disk.power_cut();
    disk.delete(JOURNAL);
    assert_holds(Node::start(&disk).open(0).unwrap().log(), 0..4);
}

#[test]
fn its_records_do_not_reach_a_later_log_of_the_same_name() {
    let disk = after_power_cut();
    let node = Node::start(&disk);
    node.family.remove("0", "manifest").unwrap();
    let log = node.open(0).unwrap();
    log.log().append(b"new").unwrap();
    log.sync().unwrap();
    disk.power_cut();
    assert_eq!(Node::start(&disk).open(0).unwrap().position().offset, Offset(1));
}

#[test]
fn on_a_full_disk_each_log_syncs_by_itself_in_the_room_that_it_has() {
    let disk = SimDisk::new(1);
    let node = Node::start(&disk);
    let logs = node.leased(2);
    disk.set_capacity(Some(disk.files().iter().map(|it| it.1).sum()));
    assert_eq!(node.append(&logs), 0);
    disk.set_capacity(None);
    assert_eq!(node.append(&logs), 2);
}

#[test]
fn deleting_it_under_running_logs_loses_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let node = Node::on(Arc::new(OsDisk), dir.path(), 1 << 20);
    let logs = node.leased(2);
    assert_eq!(node.append(&logs), 2);
    std::fs::remove_file(dir.path().join("journal")).unwrap();
    (0..5).for_each(|_| assert_eq!(node.append(&logs), 0));
    // By the next tick no manifest names it, so a crash would do no harm either.
    logs[0].log().maintain().unwrap();
    let after_crash = tempfile::tempdir().unwrap();
    crate::frozen::copy(dir.path(), after_crash.path());
    let node = Node::on(Arc::new(OsDisk), after_crash.path(), 1 << 20);
    assert_holds(node.open(0).unwrap().log(), 0..9);
}

/// The sample is never changed. It has two laps, and its segments lack all that those hold.
#[test]
fn the_frozen_journal_is_replayed() {
    let sample = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/frozen-journal/v1");
    if std::env::var_os("TIDELOG_FREEZE_JOURNAL").is_some() {
        let dir = tempfile::tempdir().unwrap();
        let node = Node::on(Arc::new(OsDisk), dir.path(), 8 << 10);
        let logs = node.leased(2);
        let bytes = logs[0].log().stats().unwrap().bytes;
        (0..10).for_each(|_| assert_eq!(node.append(&logs), 2));
        std::fs::create_dir_all(sample.parent().unwrap()).unwrap();
        std::fs::create_dir(&sample).expect("a frozen version is never written again");
        crate::frozen::copy(dir.path(), &sample);
        for log in ["0", "1"] {
            let segment = sample.join(log).join("00000000000000000000-1.log");
            std::fs::File::options().write(true).open(segment).unwrap().set_len(bytes).unwrap();
        }
    }
    let dir = tempfile::tempdir().unwrap();
    crate::frozen::copy(&sample, dir.path());
    let node = Node::on(Arc::new(OsDisk), dir.path(), 1 << 20);
    (0..2).for_each(|number| assert_holds(node.open(number).unwrap().log(), 0..13));
}
