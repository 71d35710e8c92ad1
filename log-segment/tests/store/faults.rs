use std::io;
use std::path::Path;
use std::sync::Arc;

use log_segment::disk::{Access, Disk, DiskFile, Lock};

use crate::fixture::*;

/// A closed log of three entries, and the bytes that two more batches would add to its segment.
fn log_and_tail() -> (SimDisk, Arc<dyn DiskFile>, u64, Vec<u8>) {
    let (disk, options) = simulated();
    let (path, segment) = segments(&filled(&options, DIR, 3)).remove(0);
    let longer = disk.snapshot();
    let log = on(&longer).segment_bytes(1 << 20).open(DIR).unwrap();
    log.append_batch(&batch_of(3..30)).unwrap();
    fill(&log, 1);
    let mut tail = vec![0; (log.stats().unwrap().bytes - segment.bytes) as usize];
    longer.open(&path, Access::Read).unwrap().read_at(segment.bytes, &mut tail).unwrap();
    let file = disk.open(&path, Access::Write).unwrap();
    (disk, file, segment.bytes, tail)
}

#[test]
fn a_write_cut_at_any_byte_leaves_whole_batches_only() {
    let (disk, file, end, tail) = log_and_tail();
    let first_batch = tail.len() - BATCH_BYTES as usize;
    for length in 0..=tail.len() {
        file.write_at(end, &tail[..length]).unwrap();
        let (entries, torn) = match length {
            _ if length == tail.len() => (31, 0),
            _ if length >= first_batch => (30, length - first_batch),
            _ => (3, length),
        };
        let crashed = disk.snapshot();
        for options in [on(&crashed).read_only(true), on(&crashed)] {
            let log = options.open(DIR).unwrap();
            assert_eq!(log.next_offset(), Offset(entries));
            assert_eq!(log.stats().unwrap().torn_bytes > 0, torn > 0);
            assert_holds(&log, 0..entries);
        }
    }
}

#[test]
fn a_later_sector_without_an_earlier_one_is_a_torn_write() {
    let (disk, file, end, mut tail) = log_and_tail();
    tail[(512 - end as usize)..(1024 - end as usize)].fill(0);
    file.write_at(end, &tail).unwrap();
    assert_eq!(offsets(&on(&disk).open(DIR).unwrap(), ..), [0, 1, 2]);
}

#[test]
fn a_batch_behind_a_torn_one_does_not_come_back_after_a_second_crash() {
    for seed in 0..40 {
        let (disk, file, end, mut tail) = log_and_tail();
        tail[60] ^= 1;
        file.write_at(end, &tail).unwrap();
        file.sync().unwrap();
        disk.reseed(seed);
        let log = on(&disk).segment_bytes(1 << 20).open(DIR).unwrap();
        // This ends right where the intact old batch begins, and at its offset.
        log.submit_batch(&batch_of(3..30)).unwrap();
        log.read_uncommitted(..).unwrap().next();
        disk.power_cut();
        assert!([3, 30].contains(&on(&disk).open(DIR).unwrap().next_offset().0));
    }
}

#[test]
fn zeros_and_half_made_segments_are_no_entries() {
    let (disk, file, end, _) = log_and_tail();
    file.allocate(end..end + 9000).unwrap();
    for (name, bytes) in
        [("00000000000000000003-2.log", &b""[..]), ("00000000000000000003-3.log", b"TIDES")]
    {
        disk.open(&Path::new(DIR).join(name), Access::Create).unwrap().write_at(0, bytes).unwrap();
    }
    let log = filled(&on(&disk), DIR, 20);
    assert_holds(&log, 0..23);
    assert_eq!(log.verify().unwrap().damage, []);
    assert_eq!(log.stats().unwrap().torn_bytes, 0);
}

#[test]
fn after_a_failed_sync_nothing_is_written_or_taken_for_durable() {
    for seed in 0..20 {
        let (disk, options) = simulated();
        let log = filled(&options.clone().segment_bytes(1 << 20), DIR, 2);
        disk.reseed(seed);
        disk.fail_next_sync();
        let error = log.append_batch(&batch_of(2..40)).unwrap_err();
        assert_eq!((error.kind(), error.os_error()), (ErrorKind::OutcomeUnknown, Some(libc::EIO)));
        assert_eq!(
            [kind(log.append(b"")), kind(log.sync()), kind(log.trim_before(1))],
            [ErrorKind::Io; 3]
        );
        assert_eq!(offsets(&log, ..), [0, 1]);
        drop(log);
        // The cache still shows the batch, whether or not the disk has it.
        let seen = options.clone().read_only(seed % 2 == 0).open(DIR).unwrap().high_watermark().0;
        disk.power_cut();
        assert_holds(&options.open(DIR).unwrap(), 0..seen);
    }
}

#[test]
fn what_was_read_after_a_kill_survives_a_power_cut() {
    for seed in 0..20 {
        let (disk, options) = simulated();
        let log = filled(&options, DIR, 1);
        disk.crash_at_call(1);
        log.append(&value(1)).unwrap_err();
        disk.kill();
        assert_holds(&options.clone().read_only(seed % 2 == 0).open(DIR).unwrap(), 0..2);
        disk.reseed(seed);
        disk.power_cut();
        assert_holds(&options.open(DIR).unwrap(), 0..2);
    }
}

#[test]
fn on_a_full_disk_the_log_opens_reads_and_trims_and_then_takes_appends() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 60);
    (0..20).for_each(|_| _ = put(&log, "k", Some("v")));
    log.cursor("mailer").unwrap().commit(5).unwrap();
    disk.set_capacity(Some(used_bytes(&disk)));
    assert_eq!(kind(log.checkpoint(0)), ErrorKind::Full);
    let error = loop {
        if let Err(error) = log.append(&value(log.next_offset().0)) {
            break error;
        }
    };
    assert_eq!((error.kind(), error.os_error()), (ErrorKind::Full, Some(libc::ENOSPC)));
    let end = log.next_offset();
    disk.power_cut();

    let log = options.open(DIR).unwrap();
    assert_eq!(log.next_offset(), end);
    assert_holds(&log, 0..60);
    log.cursor("mailer").unwrap().commit(50).unwrap();
    assert_eq!(kind(log.append(&[0; 900])), ErrorKind::Full);
    log.trim_before(50).unwrap();
    log.append(&[0; 900]).unwrap();
    assert_holds(&log, 50..60);
}

#[test]
fn a_disk_that_fills_at_any_point_of_compaction_or_a_checkpoint_loses_nothing() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    (0..40).for_each(|n| _ = put(&log, &format!("key {}", n % 30), Some("value")));
    drop(log);
    disk.delete(format!("{DIR}/reserve"));
    let mut failures = 0;
    for room in (0..2000).step_by(40) {
        let disk = disk.snapshot();
        disk.set_capacity(Some(used_bytes(&disk) + room));
        let log = on(&disk).open(DIR).unwrap();
        let saved = log.checkpoint(40).and_then(|mut writer| {
            io::Write::write_all(&mut writer, &[7; 300])?;
            writer.commit()
        });
        for error in [saved, log.compact()].into_iter().filter_map(Result::err) {
            assert_eq!(error.kind(), ErrorKind::Full, "{error}");
            failures += 1;
        }
        assert_eq!(offsets(&log, 10..), (10..40).collect::<Vec<_>>());
        disk.set_capacity(None);
        log.compact().unwrap();
        assert_eq!((offsets(&log, ..)[0], log.append(b"").unwrap().0), (10, 40));
    }
    assert!(failures > 10);
}

/// Refuses every change, as a read-only mount does.
#[derive(Debug)]
struct ReadOnlyMount(SimDisk);

fn refused<T>() -> io::Result<T> {
    Err(io::Error::from_raw_os_error(libc::EROFS))
}

impl Disk for ReadOnlyMount {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        if access == Access::Read { self.0.open(path, access) } else { refused() }
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.list(dir)
    }
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        refused()
    }
    fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
        refused()
    }
    fn remove(&self, _: &Path) -> io::Result<()> {
        refused()
    }
    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        refused()
    }
    fn try_lock(&self, _: &Path) -> io::Result<Option<Lock>> {
        refused()
    }
    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        self.0.is_locked(path)
    }
    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(0)
    }
    fn now(&self) -> i64 {
        self.0.now()
    }
    fn random(&self) -> u64 {
        self.0.random()
    }
}

#[test]
fn a_log_on_a_read_only_mount_can_be_read_and_verified() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 30);
    checkpoint(&log, 9, b"state");
    log.cursor("mailer").unwrap().commit(4).unwrap();
    disk.power_cut();
    let options = options.disk(Arc::new(ReadOnlyMount(disk)));
    assert_eq!(options.open(DIR).unwrap_err().os_error(), Some(libc::EROFS));
    let log = options.read_only(true).open(DIR).unwrap();
    assert_holds(&log, 0..30);
    let verified = log.verify().unwrap();
    assert_eq!((verified.entries, verified.damage, log.cursors().unwrap().len()), (30, vec![], 1));
}

#[test]
fn a_cursor_cannot_pass_a_truncation_that_the_writer_left_half_done() {
    for call in 0.. {
        let (disk, options) = simulated();
        let log = filled(&options, DIR, 8);
        let cursor = options.clone().read_only(true).open(DIR).unwrap().cursor("mailer").unwrap();
        disk.crash_at_call(call);
        if log.truncate_from(4).is_ok() {
            return;
        }
        disk.kill();
        let is_committed = cursor.commit(8).is_ok();
        let end = options.open(DIR).unwrap().next_offset();
        assert_eq!(is_committed, end == Offset(8), "after {call} calls");
    }
}

#[test]
fn a_full_disk_can_be_trimmed_however_many_producers_a_new_segment_would_list() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 30);
    drop(log);
    let log = options.segment_bytes(1 << 30).sync_mode(SyncMode::Manual).open(DIR).unwrap();
    for (id, sequence) in (0..1200).flat_map(|id| (0..16).map(move |sequence| (id, sequence))) {
        let mut batch = batch_of(0..1);
        batch.set_producer(Producer { id, sequence });
        log.append_batch(&batch).unwrap();
    }
    log.sync().unwrap();
    disk.delete("/log/reserve");
    disk.set_capacity(Some(used_bytes(&disk) + 4096));
    log.trim_before(log.next_offset()).unwrap();
    assert_eq!((segments(&log).len(), log.first_offset()), (1, log.next_offset()));
}

#[test]
fn closing_after_a_failed_sync_leaves_nothing_unsynced_for_a_reader_to_find() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 3);
    let (path, segment) = segments(&log).remove(0);
    disk.fail_next_sync();
    assert_eq!(kind(log.append(b"in doubt")), ErrorKind::OutcomeUnknown);
    drop(log);
    assert!(disk.files().contains(&(path, segment.bytes)));
}

#[test]
fn a_batch_of_a_newer_version_past_the_marks_is_refused_and_not_cut_off() {
    let (disk, file, end, mut tail) = log_and_tail();
    let id = on(&disk).read_only(true).open(DIR).unwrap().id().0;
    tail[4] = 3;
    let salt = (id ^ (id >> 32) ^ (id >> 64) ^ (id >> 96)) as u32;
    let mut checksum = crc32fast::Hasher::new_with_initial(salt);
    checksum.update(&tail[4..52]);
    tail[..4].copy_from_slice(&checksum.finalize().to_le_bytes());
    file.write_at(end, &tail).unwrap();
    assert_eq!(kind(on(&disk).open(DIR)), ErrorKind::Unsupported);
    assert_eq!(file.size().unwrap(), end + tail.len() as u64);
}
