//! What a running log finds, mends or gets past by itself.

use std::sync::{Mutex, mpsc};

use log_segment::disk::{Access, Disk};

use crate::fixture::*;
use crate::hooked::{Call, hooked, with_bad_range};

#[test]
fn bytes_that_cannot_be_read_are_damage_that_another_copy_mends() {
    for (segment, bad) in [(0, 0..512), (0, 8192..8704), (1, 4096..4608), (0, 0..u64::MAX)] {
        let (disk, options) = simulated();
        let options = options.segment_bytes(20_000);
        let other = replica_of(&options, "/other", 300);
        let file = segments(replica_of(&options, DIR, 300).log()).remove(segment).0;
        let replica = replica_of(&with_bad_range(&disk, file.clone(), bad), DIR, 0);
        let damage = first_damage(replica.log());
        assert!(damage.file == file && damage.cause.contains("cannot be read"), "{damage}");
        assert!(replica.damage().iter().any(|known| known.offsets == damage.offsets));
        assert_holds(replica.log(), 290..300);

        let mut repair = replica.repair(&damage).unwrap();
        while let Some(from) = repair.wanted().unwrap() {
            assert!(repair.supply(&other.log().read_for_repair(from, 1000).unwrap()).unwrap());
        }
        repair.finish().unwrap();
        assert_holds(replica.log(), 0..300);
        assert_eq!((replica.log().verify().unwrap().damage, replica.damage()), (vec![], vec![]));
    }
}

#[test]
fn entries_around_bytes_that_cannot_be_read_are_salvaged() {
    let (disk, options) = simulated();
    let file = segments(&filled(&options.segment_bytes(20_000), DIR, 300)).remove(0).0;
    let options = with_bad_range(&disk, file, 8192..8704);
    assert_eq!(kind(repair(DIR, None, false, &options)), ErrorKind::Damaged);
    let done = repair(DIR, None, true, &options).unwrap();
    assert_eq!((done.lost, done.kept_aside.len()), (vec![span(80..121)], 1));
    assert_eq!(offsets(&options.open(DIR).unwrap(), ..).len(), 300 - 41);
}

#[test]
fn a_tail_that_cannot_be_read_is_not_cut_off_as_a_torn_write() {
    let (disk, options) = simulated();
    let log = filled(&options.segment_bytes(20_000).sync_mode(SyncMode::Manual), DIR, 100);
    log.read_uncommitted(..).unwrap().next();
    let file = segments(&log).remove(0).0;
    disk.kill();
    let before = disk.files();
    assert_eq!(kind(with_bad_range(&disk, file, 8192..8704).open(DIR)), ErrorKind::Io);
    assert_eq!(disk.files(), before);
}

#[test]
fn a_scrub_checks_as_many_bytes_as_asked_across_small_segments() {
    let replica = replica_of(&simulated().1, DIR, 90);
    let next = replica.scrub(Offset(0), 5000).unwrap().unwrap();
    assert!((45..=50).contains(&next.0), "{next}");
    assert_eq!(replica.scrub(next, 1 << 20).unwrap(), None);
}

#[test]
fn retention_goes_on_while_a_compaction_is_held_up() {
    let disk = SimDisk::new(1);
    let log = on(&disk).open(DIR).unwrap();
    (0..100).for_each(|_| _ = put(&log, "key", Some("value")));
    log.cursor("mailer").unwrap().commit(0).unwrap();
    drop(log);
    let ((arrived, has_arrived), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let may_go_on = Mutex::new(may_go_on);
    // Of the log's threads, only one that compacts writes a segment with the first one's offset.
    let options = hooked(&disk, move |call, path| {
        if matches!(call, Call::Write(_))
            && path.to_str().unwrap().starts_with("/log/00000000000000000000-")
            && std::thread::current().name().unwrap().starts_with("tidelog-")
        {
            let _ = arrived.send(());
            let _ = may_go_on.lock().unwrap().recv();
        }
        Ok(())
    });
    let rules = options.compaction(Compaction::new()).retention(Retention::new().max_bytes(3000));
    let log = rules.background(true).open(DIR).unwrap();
    // It is dropped before the log, whose close waits for the compaction.
    let _go_on = go_on;
    has_arrived.recv_timeout(PATIENCE).unwrap();
    log.cursor("mailer").unwrap().delete().unwrap();
    eventually(|| log.first_offset() > Offset(50));
}

#[test]
fn a_replica_drops_segments_at_any_moment_of_a_compaction() {
    for moment in 0.. {
        let (disk, gate) = (SimDisk::new(1), crate::hooked::Gate::default());
        let options = hooked(&disk, {
            let gate = gate.clone();
            // Those two are written under the manifest's lock, for one short edit.
            move |call, path| match path.extension().is_some()
                && std::thread::current().name() == Some("compactor")
            {
                true if matches!(call, Call::Read(_) | Call::Write(_)) => gate.pass(call),
                _ => Ok(()),
            }
        });
        let replica = replica_of(&options, DIR, 0);
        (0..50).for_each(|_| _ = put(replica.log(), "key", Some("value")));
        replica.set_high_watermark(Offset(50)).unwrap();
        let calls = Mutex::new(0);
        let compact = {
            let replica = replica.clone();
            move || replica.compact(&Compaction::new(), Offset(0))
        };
        gate.during_each_call(
            || spawn_thread("compactor", compact).unwrap().join().unwrap().unwrap(),
            |_| {
                let mut calls = calls.lock().unwrap();
                if *calls == moment {
                    let rule = Retention::new().drop_applied(true);
                    replica.retain(&rule, Offset(30), None).unwrap();
                }
                *calls += 1;
            },
        );
        assert_eq!(offsets(replica.log(), ..).last(), Some(&49));
        assert!(replica.compacted() > Offset(30) && replica.damage().is_empty());
        if calls.into_inner().unwrap() <= moment {
            return assert!(moment > 5);
        }
    }
}

#[test]
fn a_repair_says_which_checkpoints_were_lost_and_whether_the_state_went_with_them() {
    for (start, lost_file) in
        [0, 10, 20].into_iter().flat_map(|at| ["", "marks"].map(|it| (at, it)))
    {
        let (disk, options) = simulated();
        let log = filled(&options, DIR, 30);
        checkpoint(&log, 10, b"old");
        checkpoint(&log, 20, b"new");
        log.trim_before(start).unwrap();
        drop(log);
        disk.delete(checkpoint_file(&disk, 20));
        if start == 0 {
            disk.flip_bit(checkpoint_file(&disk, 10), 57 * 8);
        }
        if !lost_file.is_empty() {
            disk.delete(format!("{DIR}/{lost_file}"));
        }
        let done = repair(DIR, None, true, &options).unwrap();
        let lost = if start == 10 { vec![Offset(20)] } else { vec![Offset(10), Offset(20)] };
        assert_eq!(done.lost_checkpoints, lost);
        assert_eq!(done.state_lost_below, (start == 20).then_some(Offset(20)));
        assert_eq!(done.to_string().contains("whole again"), start != 20, "{done}");
        assert!(done.to_string().contains("LOST the checkpoint at 20"), "{done}");
        let left = options.open(DIR).unwrap().latest_checkpoint().unwrap();
        assert_eq!(left.map(|it| it.offset().0), (start == 10).then_some(10));
    }
}

#[test]
fn a_cursor_manifest_or_marks_file_that_cannot_be_read_is_damage_that_a_repair_replaces() {
    for name in ["cursors/mailer.cursor", "manifest", "marks"] {
        let (disk, options) = simulated();
        let log = filled(&options, DIR, 30);
        log.cursor("mailer").unwrap().commit(5).unwrap();
        backup(&log, "/copy", &options).unwrap();
        drop(log);
        let copy = options.clone().read_only(true).open("/copy").unwrap();
        let path = std::path::Path::new(DIR).join(name);
        let bad = disk.open(&path, Access::Read).unwrap();
        let options = hooked(&disk, move |call, read| match call {
            Call::Read(_) if read == path && bad.is_at(&path, 0)? => {
                Err(std::io::Error::from_raw_os_error(libc::EIO))
            }
            _ => Ok(()),
        });
        assert_eq!(kind(options.open(DIR).and_then(|log| log.cursors())), ErrorKind::Damaged);
        repair(DIR, Some(&copy), true, &options).unwrap();
        let log = options.open(DIR).unwrap();
        assert_holds(&log, 0..30);
        assert_eq!(log.cursors().unwrap(), copy.cursors().unwrap());
    }
}

#[test]
fn a_checkpoint_from_before_a_dropped_tombstone_does_not_stand_in_for_a_lost_one() {
    let (disk, options) = simulated();
    let rule = Compaction::new().tombstone_grace(std::time::Duration::ZERO);
    let log = options.clone().compaction(rule).open(DIR).unwrap();
    put(&log, "key", Some("value"));
    checkpoint(&log, 1, b"key=value");
    put(&log, "key", None);
    checkpoint(&log, 2, b"");
    log.compact().unwrap();
    drop(log);
    disk.delete(checkpoint_file(&disk, 2));
    let done = repair(DIR, None, true, &options).unwrap();
    assert!(options.open(DIR).unwrap().latest_checkpoint().unwrap().is_none());
    assert_eq!((done.lost_checkpoints, done.state_lost_below), (vec![Offset(1), Offset(2)], None));
}

#[test]
fn a_rebuilt_manifest_offers_no_checkpoint_that_the_log_no_longer_reaches() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 30);
    checkpoint(&log, 10, b"old");
    checkpoint(&log, 20, b"new");
    log.trim_before(18).unwrap();
    drop(log);
    disk.delete(checkpoint_file(&disk, 20));
    disk.delete(format!("{DIR}/manifest"));
    let done = repair(DIR, None, true, &options).unwrap();
    assert_eq!(
        (done.lost_checkpoints, done.state_lost_below),
        (vec![Offset(10)], Some(Offset(18)))
    );
    assert!(options.open(DIR).unwrap().latest_checkpoint().unwrap().is_none());
}
