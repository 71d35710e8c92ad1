//! A trim on a full disk frees room, and the log goes on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use log_segment::disk::{Access, Disk, OsDisk};

use crate::fixture::*;
use crate::hooked::{Call, hooked};

/// Appends batches of 100 entries until the disk is full, and says where the log then ends.
fn fill_up(log: &Log) -> u64 {
    loop {
        let next = log.next_offset().0;
        if let Err(error) = log.append_batch(&batch_of(next..next + 100)) {
            assert_eq!(error.kind(), ErrorKind::Full, "{error}");
            return next;
        }
    }
}

/// A log in one segment that fills a disk of 2 MiB, and where it ends.
fn full() -> (SimDisk, Options, Log, u64) {
    let (disk, options) = simulated();
    let options = options.segment_bytes(1 << 30);
    disk.set_capacity(Some(2 << 20));
    let log = options.open(DIR).unwrap();
    let mut first = batch_of(0..100);
    first.set_producer(Producer { id: 42, sequence: 0 });
    log.append_batch(&first).unwrap();
    let end = fill_up(&log);
    assert_eq!(segments(&log).len(), 1);
    (disk, options, log, end)
}

#[test]
fn a_trim_within_the_only_segment_frees_a_full_disk_again_and_again() {
    let (disk, options, log, mut end) = full();
    for start in [12_345, 24_050, 45_000] {
        log.trim_before(start).unwrap();
        let before = std::mem::replace(&mut end, fill_up(&log));
        assert!(end - before > 10_000, "only {} more entries fit", end - before);
        assert_holds(&log, start..end);
    }
    disk.power_cut();
    let log = options.open(DIR).unwrap();
    assert_holds(&log, 45_000..end);
    assert_eq!((log.verify().unwrap().damage, log.stats().unwrap().damage), (vec![], vec![]));
    assert_eq!(log.last_sequence(42).unwrap(), Some(0));
}

#[test]
fn retention_drops_part_of_a_segment_on_a_full_disk_and_no_more_than_it_must() {
    let (disk, _, log, end) = full();
    let rule = Retention::new().max_bytes(500_000);
    log.cursor("mailer").unwrap().commit(10_000).unwrap();
    log.retain(&rule).unwrap();
    assert_eq!(log.first_offset(), Offset(10_000));
    log.cursor("mailer").unwrap().delete().unwrap();
    for capacity in [Some(2 << 20), None] {
        disk.set_capacity(capacity);
        log.retain(&rule).unwrap();
        // A batch of 100 entries takes 4,952 bytes.
        assert_eq!(log.first_offset(), Offset(end - 100 * (500_000 / 4952)));
    }
    assert_holds(&log, log.first_offset().0..end);
    disk.set_capacity(Some(2 << 20));
    assert!(fill_up(&log) - end > 20_000);
}

#[test]
fn retention_by_age_or_of_applied_entries_frees_a_full_disk_too() {
    let by_age = Retention::new().max_age(std::time::Duration::from_secs(3600));
    for rule in [by_age, Retention::new().drop_applied(true)] {
        let (disk, options) = simulated();
        disk.set_capacity(Some(2 << 20));
        let log = options.segment_bytes(1 << 30).open(DIR).unwrap();
        log.append_batch(&batch_of(0..20_000)).unwrap();
        disk.set_time(NOW + HOUR);
        let end = fill_up(&log);
        if rule.drop_applied {
            log.cursor("mailer").unwrap().commit(20_050).unwrap();
        }
        log.retain(&rule).unwrap();
        assert_eq!(log.first_offset(), Offset(20_000));
        assert!(fill_up(&log) - end > 15_000);
    }
}

#[test]
fn a_reused_file_whose_start_was_freed_still_refuses_appends_cleanly() {
    let (disk, options, log, end) = full();
    log.trim_before(end - 100).unwrap();
    drop(log);
    let rule = Retention::new().drop_applied(true);
    let log = options.segment_bytes(1000).retention(rule).open(DIR).unwrap();
    log.cursor("mailer").unwrap().commit(end).unwrap();
    log.maintain().unwrap();
    assert!(disk.files().iter().any(|(path, _)| path.ends_with("segment.spare")));
    disk.set_capacity(Some(1 << 20));
    fill(&log, 1);
    assert_eq!(kind(log.append(&[0; 1 << 20])), ErrorKind::Full);
}

#[test]
fn a_segment_whose_start_was_freed_is_still_searched_copied_and_compacted() {
    let (disk, options, log, end) = full();
    let behind = options.clone().read_only(true).open(DIR).unwrap();
    let mut reader = behind.read(..).unwrap();
    reader.next().unwrap().unwrap();
    log.trim_before(20_001).unwrap();
    assert!(disk.free_bytes(DIR.as_ref()).unwrap() > 900_000);
    assert_eq!(reader.find_map(Result::err).unwrap().kind(), ErrorKind::Gone);
    drop(log);

    disk.set_capacity(None);
    for has_index in [true, false] {
        let files = disk.files().into_iter().map(|(path, _)| path);
        files
            .filter(|it| !has_index && it.extension() == Some("index".as_ref()))
            .for_each(|it| disk.delete(it));
        let (log, copy) = (options.open(DIR).unwrap(), format!("/copy {has_index}"));
        assert_eq!(log.offset_at(0).unwrap(), Offset(20_001));
        backup(&log, &copy, &options).unwrap();
        assert_holds(&options.open(copy).unwrap(), 20_001..end);
        assert_eq!((log.verify().unwrap().damage, log.stats().unwrap().damage), (vec![], vec![]));
    }
    let log = filled(&options, DIR, 1);
    log.compact().unwrap();
    assert_holds(&log, 20_001..end + 1);
}

#[test]
fn a_crash_while_the_start_of_a_segment_is_freed_loses_nothing() {
    let (full, _, log, end) = full();
    drop(log);
    for call in 0.. {
        let disk = full.snapshot();
        let log = on(&disk).segment_bytes(1 << 30).open(DIR).unwrap();
        disk.reseed(call);
        disk.crash_at_call(call);
        let _ = log.trim_before(end - 150);
        let has_crashed = disk.has_crashed();
        disk.power_cut();
        let log = on(&disk).segment_bytes(1 << 30).open(DIR).unwrap();
        let first = log.first_offset().0;
        assert!([0, end - 150].contains(&first) && log.next_offset().0 == end);
        assert_holds(&log, first..first + 150);
        log.trim_before(end - 150).unwrap();
        log.append(&[0; 1 << 20]).unwrap();
        if !has_crashed {
            return;
        }
    }
}

/// Options for one large segment, with a limit by which any real disk is nearly full.
fn nearly_full(options: Options) -> Options {
    let mut limits = Limits::default();
    limits.batch_bytes = usize::MAX;
    options.segment_bytes(1 << 30).limits(limits).background(false)
}

#[test]
fn the_start_of_a_real_segment_is_freed_only_once_nobody_maps_it() {
    use std::os::unix::fs::MetadataExt;
    let (dir, options) = real();
    let log = nearly_full(options).open(&dir).unwrap();
    (0..20).for_each(|n| _ = log.append_batch(&batch_of(n * 1000..(n + 1) * 1000)).unwrap());
    let (path, link) = (segments(&log).remove(0).0, dir.path().join("snapshot"));
    let is_freed = || path.metadata().unwrap().blocks() * 512 < 500_000;
    let mut reader = log.read(15_000..).unwrap();
    reader.next().unwrap().unwrap();
    let mapped = log.get(500).unwrap().unwrap();

    log.trim_before(15_000).unwrap();
    reader.next().unwrap().unwrap();
    log.maintain().unwrap();
    assert!(mapped.value().unwrap() == value(500) && !is_freed());
    drop(mapped);
    std::fs::hard_link(&path, &link).unwrap();
    log.maintain().unwrap();
    assert!(!is_freed());
    std::fs::remove_file(link).unwrap();
    let probe = OsDisk.open(&dir.path().join("probe"), Access::Create).unwrap();
    let can_free =
        probe.punch_hole(0..4096).map_err(|it| it.kind()) != Err(io::ErrorKind::Unsupported);
    // A child that another test is starting can briefly share the handle that was mapped.
    eventually(|| log.maintain().is_ok() && is_freed() == can_free);
    assert_eq!(reader.map(Result::unwrap).count(), 4998);
}

#[test]
fn an_entry_of_a_closed_log_keeps_its_bytes_when_the_next_writer_trims_it() {
    let (dir, options) = real();
    let options = nearly_full(options);
    let log = options.open(&dir).unwrap();
    (0..5).for_each(|n| _ = log.append_batch(&batch_of(n * 1000..(n + 1) * 1000)).unwrap());
    let mapped = log.get(500).unwrap().unwrap();
    log.close().unwrap();
    drop(log);
    options.open(&dir).unwrap().trim_before(4000).unwrap();
    assert_eq!(mapped.value().unwrap(), value(500));
}

#[test]
fn a_copy_on_write_disk_that_fills_up_can_be_reopened_and_trimmed() {
    for (is_killed, count) in [(false, 10), (true, 10), (true, 2000)] {
        let disk = SimDisk::new(1);
        let fails_syncs = Arc::new(AtomicBool::new(false));
        // Every write needs free room, even one over bytes that the file has already.
        let options = hooked(&disk, {
            let (disk, fails_syncs) = (disk.clone(), fails_syncs.clone());
            move |call, path| match call {
                Call::Write(range) if disk.free_bytes(path)? < range.end - range.start => {
                    Err(io::Error::from_raw_os_error(libc::ENOSPC))
                }
                Call::Sync if fails_syncs.swap(false, Ordering::Relaxed) => {
                    Err(io::Error::from_raw_os_error(libc::ENOSPC))
                }
                _ => Ok(()),
            }
        });
        let log = filled(&options, DIR, 60);
        log.cursor("mailer").unwrap().commit(5).unwrap();
        if is_killed {
            fails_syncs.store(true, Ordering::Relaxed);
        } else {
            disk.set_capacity(Some(0));
        }
        assert!(log.append_batch(&batch_of(60..61)).is_err());
        if is_killed {
            // The next writer finds batches past the marks, which it wants to write again.
            disk.kill();
            drop(log);
            let log =
                on(&disk).segment_bytes(1 << 30).sync_mode(SyncMode::Manual).open(DIR).unwrap();
            log.submit_batch(&batch_of(61..61 + count)).unwrap();
            log.read_uncommitted(..).unwrap().next();
            let (path, _) = segments(&log).pop().unwrap();
            disk.kill();
            assert!(disk.open(&path, Access::Read).unwrap().size().unwrap() > count * 49);
        } else {
            drop(log);
        }
        let tail =
            disk.files().into_iter().rfind(|(path, _)| path.extension() == Some("log".as_ref()));
        let allocated = tail.unwrap().1.saturating_sub(count * 49 + 1000);
        disk.set_capacity(Some(used_bytes(&disk) - allocated));

        let log = options.open(DIR).unwrap();
        let end = log.next_offset().0;
        assert_eq!(end, if is_killed { 61 + count } else { 60 });
        log.cursor("mailer").unwrap().commit(50).unwrap();
        log.trim_before(50).unwrap();
        fill(&log, 1);
        disk.power_cut();
        assert_holds(&on(&disk).open(DIR).unwrap(), 50..end + 1);
    }
}

#[test]
fn a_copy_of_a_log_whose_start_was_freed_still_knows_a_retry_of_a_trimmed_batch() {
    let (disk, options) = simulated();
    let log = options.clone().segment_bytes(1 << 30).open(DIR).unwrap();
    let mut numbered = batch_of(10_000..10_001);
    numbered.set_producer(Producer { id: 42, sequence: 0 });
    for batch in [&batch_of(0..10_000), &numbered, &batch_of(10_001..20_000)] {
        log.append_batch(batch).unwrap();
    }
    fill(&log, 1);
    disk.set_capacity(Some(used_bytes(&disk)));
    log.trim_before(20_000).unwrap();
    assert!(disk.free_bytes(DIR.as_ref()).unwrap() > 900_000);
    backup(&log, "/copy", &options).unwrap();
    let copy = options.open("/copy").unwrap();
    assert_eq!(copy.append_batch(&numbered).unwrap(), span(10_000..10_001));
}

#[test]
fn what_was_trimmed_while_there_was_room_is_freed_once_the_disk_fills() {
    let (disk, options, log, end) = full();
    drop(log);
    disk.set_capacity(None);
    let log = options.open(DIR).unwrap();
    log.trim_before(20_000).unwrap();
    assert_eq!(segments(&log).len(), 1);
    disk.set_capacity(Some(2 << 20));
    assert_eq!(fill_up(&log), end);
    log.maintain().unwrap();
    assert!(fill_up(&log) - end > 15_000);
}
