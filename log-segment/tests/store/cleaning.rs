use std::time::Duration;

use log_segment::disk::Disk;

use crate::fixture::*;
use crate::hooked::{Call, hooked};

const AN_HOUR: Duration = Duration::from_secs(3600);

fn without_grace(options: Options) -> Options {
    options.compaction(Compaction::new().tombstone_grace(Duration::ZERO))
}

#[test]
fn nothing_is_deleted_by_default() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    (0..40).for_each(|_| _ = put(&log, "k", None));
    checkpoint(&log, 40, b"");
    disk.set_time(NOW + 100_000 * HOUR);
    log.maintain().unwrap();
    assert_eq!(offsets(&log, ..).len(), 40);
}

#[test]
fn an_emptied_or_shortened_log_restarts_with_the_right_next_offset() {
    type Change = fn(&Log) -> Result<()>;
    let changes: [(Change, _); 4] = [
        (|log| log.trim_before(24), 24..24),
        (|log| log.truncate_from(0), 0..0),
        (|log| log.truncate_from(9), 0..9),
        (|log| log.trim_before(13).and_then(|()| log.truncate_from(13)), 13..13),
    ];
    for (change, expected) in changes {
        let (disk, options) = simulated();
        change(&filled(&options, DIR, 24)).unwrap();
        disk.power_cut();
        let log = options.open(DIR).unwrap();
        assert_eq!(log.first_offset()..log.next_offset(), span(expected.clone()));
        assert_eq!(segments(&log).len(), if expected.is_empty() { 1 } else { 2 });
        fill(&log, 1);
        assert_holds(&log, expected.start..expected.end + 1);
    }
}

#[test]
fn size_retention_stops_at_a_cursor_and_at_the_checkpoint() {
    let log = filled(&simulated().1, DIR, 50);
    let (rule, cursor) = (Retention::new().max_bytes(2000), log.cursor("mailer").unwrap());
    let start_after = |rule: &Retention| log.retain(rule).map(|()| log.first_offset().0).unwrap();
    cursor.commit(17).unwrap();
    checkpoint(&log, 20, b"");
    assert_eq!(start_after(&rule), 9);
    assert_eq!(start_after(&rule.clone().pass_cursors(true)), 18);
    assert_eq!(kind(log.trim_before(21)), ErrorKind::Conflict);
    cursor.delete().unwrap();
    checkpoint(&log, 50, b"");
    assert_eq!(start_after(&rule), 36);
    assert!(log.stats().unwrap().bytes <= 2000);
}

#[test]
fn applied_retention_drops_what_the_checkpoint_and_every_cursor_have_passed() {
    let log = filled(&simulated().1.retention(Retention::new().drop_applied(true)), DIR, 40);
    let start = || log.maintain().map(|()| log.first_offset().0).unwrap();
    assert_eq!(start(), 0);
    log.cursor("slow").unwrap().commit(10).unwrap();
    log.cursor("fast").unwrap().commit(40).unwrap();
    checkpoint(&log, 30, b"");
    assert_eq!(start(), 9);
    log.cursor("slow").unwrap().commit(40).unwrap();
    assert_eq!(start(), 27);
}

#[test]
fn a_quiet_log_still_expires() {
    let (disk, options) = simulated();
    let log = filled(&options.retention(Retention::new().max_age(AN_HOUR)), DIR, 12);
    for (time, first) in [(HOUR - 1, 0), (HOUR, 12)] {
        disk.set_time(NOW + time);
        log.maintain().unwrap();
        assert_eq!(log.first_offset(), Offset(first));
    }
}

#[test]
fn wrong_timestamps_and_clocks_neither_stall_retention_nor_drop_fresh_entries() {
    let (disk, options) = simulated();
    let log = options.retention(Retention::new().max_age(AN_HOUR)).open(DIR).unwrap();
    let start_at = |time| {
        disk.set_time(time);
        log.maintain().map(|()| log.first_offset().0).unwrap()
    };
    log.append(Record::new(b"").timestamp(0)).unwrap();
    log.append(Record::new(b"").timestamp(i64::MAX)).unwrap();
    assert_eq!(start_at(NOW + HOUR / 2), 0);
    disk.set_time(NOW + 9000 * HOUR);
    fill(&log, 1);
    disk.set_time(NOW + HOUR / 2);
    fill(&log, 1);
    assert_eq!(start_at(NOW - 9000 * HOUR), 0);
    assert_eq!(start_at(NOW + HOUR), 2);
    assert_eq!(start_at(NOW + 2 * HOUR), 4);
}

#[test]
fn the_times_of_files_do_not_count() {
    let (dir, options) = real();
    let log = filled(&options, &dir, 30);
    for (path, _) in segments(&log) {
        std::fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    log.retain(&Retention::new().max_age(AN_HOUR)).unwrap();
    assert_holds(&log, 0..30);
}

#[test]
fn compaction_keeps_the_newest_of_each_key_however_little_memory_it_has() {
    for memory in [1, 200, 1 << 20] {
        let rule = Compaction::new().memory_bytes(memory);
        let log = simulated().1.compaction(rule).open(DIR).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let keys: Vec<_> = (0..120).map(|_| rng.u8(..30)).collect();
        for keys in keys.chunks(4) {
            let mut batch = Batch::new();
            for key in keys.chunks(1) {
                batch.push(if key[0] < 3 {
                    Record::new(b"keyless")
                } else {
                    Record::new(key).key(key)
                });
            }
            log.append_batch(&batch).unwrap();
        }
        let before = segments(&log).len();
        log.compact().unwrap();
        let stays = |&at: &usize| keys[at] < 3 || !keys[at + 1..].contains(&keys[at]);
        assert_eq!(
            offsets(&log, ..),
            (0..120).filter(stays).map(|at| at as u64).collect::<Vec<_>>()
        );
        let sizes = segments(&log).into_iter().map(|(_, it)| it.bytes).collect::<Vec<_>>();
        let sealed = &sizes[..sizes.len() - 1];
        assert!(sealed.len() < before && sealed.iter().all(|&bytes| bytes <= 1000), "{sizes:?}");
    }
}

#[test]
fn a_read_starts_at_the_next_entry_that_compaction_left() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    let mut batch = batch_of(0..1);
    batch.push(Record::new(b"last of its batch").key(b"k"));
    log.append_batch(&batch).unwrap();
    (2..40).for_each(|_| _ = put(&log, "k", Some("whole segments of these go")));
    log.compact().unwrap();
    disk.power_cut();
    let log = options.open(DIR).unwrap();
    assert_eq!(
        (offsets(&log, ..), offsets(&log, 1..), offsets(&log, 20..30)),
        (vec![0, 39], vec![39], vec![])
    );
    assert!(log.get(20).unwrap().is_none());
    assert_eq!(log.append(b"").unwrap(), Offset(40));
}

#[test]
fn a_tombstone_stays_for_its_grace_and_while_a_cursor_is_behind_it() {
    let (disk, options) = simulated();
    let log = options.compaction(Compaction::new().tombstone_grace(AN_HOUR)).open(DIR).unwrap();
    let left = || log.compact().map(|()| offsets(&log, ..)).unwrap();
    put(&log, "k", Some("v"));
    put(&log, "k", None);
    assert_eq!(left(), [1]);
    disk.set_time(NOW + HOUR);
    log.cursor("mailer").unwrap().commit(1).unwrap();
    assert_eq!(left(), [1]);
    log.cursor("mailer").unwrap().commit(2).unwrap();
    assert_eq!(left(), []);
}

#[test]
fn compaction_leaves_what_a_restart_replays_and_is_never_truncated_into() {
    let log = without_grace(simulated().1).open(DIR).unwrap();
    (0..6).for_each(|_| _ = put(&log, "k", Some("v")));
    checkpoint(&log, 3, b"");
    log.compact().unwrap();
    assert_eq!(offsets(&log, ..), [2, 3, 4, 5]);
    assert_eq!(kind(log.truncate_discarding(2)), ErrorKind::Conflict);
    log.truncate_from(4).unwrap();
    assert_eq!(offsets(&log, ..), [2, 3]);
}

#[test]
fn the_background_cleaner_shows_its_error_and_tries_again() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    (0..40).for_each(|_| _ = put(&log, "k", Some("v")));
    let (path, segment) = segments(&log).remove(0);
    drop(log);
    disk.flip_bit(&path, segment.bytes * 8 - 1);
    let log = without_grace(options).background(true).open(DIR).unwrap();
    let error = || log.stats().unwrap().cleaning_error;
    eventually(|| error().is_some_and(|error| error.contains(&segment.file)));
    disk.flip_bit(&path, segment.bytes * 8 - 1);
    eventually(|| error().is_none());
    assert!(offsets(&log, ..).len() < 15);
}

#[test]
fn damage_to_trimmed_entries_does_not_hold_compaction_up() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 5);
    (0..2).for_each(|_| _ = put(&log, "k", Some("v")));
    flip_in_batch(&disk, &log, 1, 0);
    flip_in_batch(&disk, &log, 3, 80);
    log.trim_before(4).unwrap();
    log.compact().unwrap();
    assert_eq!(offsets(&log, ..), [4, 6]);
}

#[test]
fn a_replica_says_where_retention_would_start_it_and_changes_nothing() {
    let (disk, options) = simulated();
    let replica = replica_of(&options, DIR, 40);
    let (by_size, by_age) = (
        Retention::new().max_bytes(1000),
        Retention::new().max_age(std::time::Duration::from_secs(60)),
    );
    disk.set_time(NOW + HOUR);
    for (rule, cursor, start) in [
        (&Retention::new(), None, 0),
        (&by_size, Some(Offset(20)), 18),
        (&by_size, None, 36),
        (&by_age, None, 40),
    ] {
        let before = (disk.files(), replica.log().first_offset());
        assert_eq!(replica.retained_start(rule, Offset(0), cursor).unwrap(), Offset(start));
        assert_eq!((disk.files(), replica.log().first_offset()), before);
        replica.retain(rule, Offset(0), cursor).unwrap();
        assert_eq!(replica.log().first_offset(), Offset(start));
    }
}

#[test]
fn a_cursor_cannot_be_committed_below_the_start_of_the_log() {
    let options = simulated().1;
    let log = filled(&options, DIR, 30);
    let other = options.clone().read_only(true).open(DIR).unwrap();
    log.cursor("mailer").unwrap().commit(5).unwrap();
    log.trim_before(20).unwrap();
    for cursor in [log.cursor("mailer").unwrap(), other.cursor("new").unwrap()] {
        let error = cursor.commit(19).unwrap_err();
        assert_eq!((error.kind(), error.first_offset()), (ErrorKind::Gone, Some(Offset(20))));
    }
    other.cursor("new").unwrap().commit(20).unwrap();
    // A copy keeps the cursor that the trim has passed, so that its consumer learns of the gap.
    backup(&log, "/copy", &options).unwrap();
    let cursors = [("mailer".to_owned(), Offset(5)), ("new".to_owned(), Offset(20))];
    assert_eq!(options.open("/copy").unwrap().cursors().unwrap(), cursors);
}

#[test]
fn the_start_of_the_log_moves_only_while_commits_of_cursors_are_shut_out() {
    let trims: [fn(&Log) -> Result<()>; 2] =
        [|log| log.trim_before(20), |log| log.retain(&Retention::new().max_bytes(1000))];
    for trim in trims {
        let (disk, (locked, was_locked)) = (SimDisk::new(1), std::sync::mpsc::channel());
        drop(filled(&on(&disk), DIR, 30));
        let options = hooked(&disk, {
            let disk = disk.clone();
            move |call, path| {
                if *call == Call::Sync && path.ends_with("manifest") {
                    locked.send(disk.is_locked("/log/cursors.lock".as_ref())?).unwrap();
                }
                Ok(())
            }
        });
        trim(&options.open(DIR).unwrap()).unwrap();
        assert_eq!(was_locked.try_iter().collect::<Vec<_>>(), [true]);
    }
}

#[test]
fn a_cursor_that_is_committed_during_a_compaction_keeps_the_tombstones_ahead_of_it() {
    let disk = SimDisk::new(1);
    let log = on(&disk).open(DIR).unwrap();
    [Some("value"), None].into_iter().for_each(|value| _ = put(&log, "key", value));
    drop(log);
    let cursor = on(&disk).read_only(true).open(DIR).unwrap().cursor("mailer").unwrap();
    let options = hooked(&disk, move |call, path| {
        if matches!(call, Call::Write(_)) && path.ends_with("00000000000000000000-3.log") {
            cursor.commit(1)?;
        }
        Ok(())
    });
    let rule = Compaction::new().tombstone_grace(std::time::Duration::ZERO);
    let log = options.compaction(rule).open(DIR).unwrap();
    log.compact().unwrap();
    assert_eq!((log.cursors().unwrap().len(), offsets(&log, ..)), (1, vec![1]));
}
