use std::time::Duration;

use crate::fixture::*;

const COPY: &str = "/copy";

fn repair_from(options: &Options, from: &str, accept_loss: bool) -> Result<Repaired> {
    repair(DIR, Some(&options.clone().read_only(true).open(from)?), accept_loss, options)
}

#[test]
fn a_repeated_backup_copies_only_what_is_new_and_opens_as_a_log() {
    let options = simulated().1;
    let log = filled(&options, DIR, 20);
    log.trim_before(5).unwrap();
    assert_eq!(backup(&log, COPY, &options).unwrap(), span(5..20));
    assert_holds(&options.open(COPY).unwrap(), 5..20);
    fill(&log, 4);
    checkpoint(&log, 22, b"state");
    log.cursor("mailer").unwrap().commit(21).unwrap();
    assert_eq!(backup(&log, COPY, &options).unwrap(), span(20..24));
    let copy = filled(&options, COPY, 1);
    assert_holds(&copy, 5..25);
    assert_eq!(copy.latest_checkpoint().unwrap().unwrap().read().unwrap(), &b"state"[..]);
    assert_eq!(copy.cursors().unwrap(), log.cursors().unwrap());
}

#[test]
fn a_backup_that_cannot_be_continued_is_left_as_it_is() {
    type Change = fn(&Log, &Options);
    let changes: [(Change, _); 5] = [
        (|log, _| log.truncate_from(8).map(|()| fill(log, 9)).unwrap(), ErrorKind::Conflict),
        (|log, _| log.truncate_from(8).unwrap(), ErrorKind::Conflict),
        (|log, _| (fill(log, 9), log.trim_before(11)).1.unwrap(), ErrorKind::Gone),
        (|log, _| (put(log, "k", None), log.compact()).1.unwrap(), ErrorKind::Conflict),
        (|_, options| drop(filled(options, COPY, 1)), ErrorKind::InvalidInput),
    ];
    for (change, expected) in changes {
        let options = simulated().1.compaction(Compaction::new().tombstone_grace(Duration::ZERO));
        let log = filled(&options, DIR, 10);
        backup(&log, COPY, &options).unwrap();
        change(&log, &options);
        assert_eq!(kind(backup(&log, COPY, &options)), expected);
        assert_holds(&options.open(COPY).unwrap(), 0..10);
    }
}

#[test]
fn a_backup_never_writes_into_another_log() {
    let options = simulated().1;
    drop(filled(&options, COPY, 2));
    assert_eq!(kind(backup(&filled(&options, DIR, 5), COPY, &options)), ErrorKind::InvalidInput);
    assert_eq!(
        kind(repair(COPY, Some(&options.open(DIR).unwrap()), true, &options)),
        ErrorKind::InvalidInput
    );
    assert_eq!(offsets(&options.open(COPY).unwrap(), ..), [0, 1]);
}

#[test]
fn repair_restores_entries_segments_checkpoints_and_cursors_from_a_copy() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 33);
    checkpoint(&log, 20, b"state");
    log.cursor("mailer").unwrap().commit(7).unwrap();
    backup(&log, COPY, &options).unwrap();
    for (offset, at) in [(2, 80), (5, 0), (32, 53)] {
        flip_in_batch(&disk, &log, offset, at);
    }
    disk.delete(&segments(&log)[1].0);
    disk.flip_bit(&segments(&log)[2].0, 3);
    drop(log);
    for (path, _) in disk.files().into_iter().filter(|(path, _)| path.starts_with(DIR)) {
        if path.extension().is_some_and(|it| it == "checkpoint" || it == "cursor") {
            disk.shorten(path, 40);
        }
    }
    let done = repair_from(&options, COPY, false).unwrap();
    assert_eq!((done.damage.len(), done.lost, done.kept_aside), (7, vec![], vec![]));
    let log = options.open(DIR).unwrap();
    assert_holds(&log, 0..33);
    assert_eq!(log.verify().unwrap().damage, []);
    assert_eq!(log.latest_checkpoint().unwrap().unwrap().offset(), Offset(20));
    assert_eq!(log.cursors().unwrap(), [("mailer".into(), Offset(7))]);
}

#[test]
fn two_copies_that_are_damaged_in_one_batch_mend_each_other() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    log.append_batch(&batch_of(0..9)).unwrap();
    backup(&log, COPY, &options).unwrap();
    for (log, back) in [(log, 10), (options.open(COPY).unwrap(), 200)] {
        let (path, segment) = segments(&log).remove(0);
        disk.flip_bit(path, (segment.bytes - back) * 8);
    }
    repair_from(&options, COPY, false).unwrap();
    assert_holds(&options.open(DIR).unwrap(), 0..9);
}

#[test]
fn repair_never_takes_truncated_entries_for_their_replacements() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 6);
    backup(&log, COPY, &options).unwrap();
    log.truncate_from(3).unwrap();
    log.append(&[b'r'; 40]).unwrap();
    flip_in_batch(&disk, &log, 3, 0);
    drop(log);
    assert_eq!(kind(repair_from(&options, COPY, false)), ErrorKind::Damaged);
}

#[test]
fn repair_from_an_older_copy_brings_no_deleted_key_back() {
    let (disk, options) = simulated();
    let log = options
        .clone()
        .compaction(Compaction::new().tombstone_grace(Duration::ZERO))
        .open(DIR)
        .unwrap();
    put(&log, "k", Some("v"));
    backup(&log, COPY, &options).unwrap();
    put(&log, "k", None);
    log.compact().unwrap();
    disk.delete(&segments(&log)[0].0);
    drop(log);
    repair_from(&options, COPY, true).unwrap();
    assert_eq!(offsets(&options.open(DIR).unwrap(), ..), []);
}

#[test]
fn loss_needs_consent_and_then_takes_only_what_is_damaged() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 18);
    log.append_batch(&batch_of(18..24)).unwrap();
    flip_in_batch(&disk, &log, 4, 0);
    let (path, segment) = segments(&log).remove(2);
    disk.flip_bit(path, (segment.bytes - 50) * 8);
    drop(log);
    assert_eq!(kind(repair(DIR, None, false, &options)), ErrorKind::Damaged);
    assert_eq!(options.open(DIR).unwrap().verify().unwrap().damage.len(), 2);
    let done = repair(DIR, None, true, &options).unwrap();
    assert_eq!((done.lost, done.kept_aside.len()), (vec![span(4..5), span(22..23)], 2));
    let log = filled(&options, DIR, 1);
    assert_eq!(offsets(&log, ..), (0..25).filter(|at| ![4, 22].contains(at)).collect::<Vec<_>>());
    assert!(done.kept_aside.iter().all(|kept| disk.files().iter().any(|(path, _)| path == kept)));
}

fn replica(options: &Options, dir: &str) -> Replica {
    options.open_replica(dir, LogId(5)).unwrap()
}

fn catch_up(follower: &Replica, leader: &Replica, max_bytes: usize) {
    while follower.position() != leader.position() {
        follower
            .submit_encoded(&leader.read_encoded(follower.position(), max_bytes).unwrap())
            .unwrap();
    }
    follower.sync().unwrap();
    follower.set_high_watermark(leader.log().high_watermark()).unwrap();
}

#[test]
fn a_follower_copies_entries_and_epochs_from_any_start_at_any_fetch_size() {
    for max_bytes in [0, 300, 1 << 20] {
        let options = simulated().1;
        let (leader, follower) = (replica(&options, DIR), replica(&options, COPY));
        for (epoch, offsets) in [(1, 0..10), (2, 10..10), (4, 10..30), (5, 30..30)] {
            leader.begin_epoch(Epoch(epoch)).unwrap();
            offsets
                .step_by(5)
                .for_each(|at| drop(leader.log().submit_batch(&batch_of(at..at + 5))));
        }
        leader.set_high_watermark(Offset(30)).unwrap();
        leader.log().trim_before(7).unwrap();
        assert_eq!(kind(leader.read_encoded(follower.position(), max_bytes)), ErrorKind::Gone);
        let start = Start::from_bytes(&leader.start().unwrap().to_bytes()).unwrap();
        follower.install(&start, None).unwrap();
        catch_up(&follower, &leader, max_bytes);
        assert_holds(follower.log(), 7..30);
        assert_eq!(follower.epochs()[1..], leader.epochs()[1..]);
        assert_eq!(
            kind(leader.read_encoded(Position::new(Epoch(3), Offset(10)), 9)),
            ErrorKind::Conflict
        );
    }
}

#[test]
fn a_replica_shows_and_keeps_only_what_its_group_has_committed() {
    let (disk, options) = simulated();
    let log = replica(&options, DIR);
    log.begin_epoch(Epoch(1)).unwrap();
    fill(log.log(), 9);
    log.set_high_watermark(Offset(4)).unwrap();
    assert_eq!(offsets(log.log(), ..), [0, 1, 2, 3]);
    assert_eq!(kind(log.cut(Position::new(Epoch(1), Offset(3)))), ErrorKind::Conflict);
    assert_eq!(kind(log.log().truncate_from(5)), ErrorKind::InvalidInput);
    let path = segments(log.log()).remove(0).0;
    drop(log);
    assert_eq!(kind(options.open(DIR)), ErrorKind::InvalidInput);
    // Damage never makes it pass for a shorter log.
    disk.delete(path);
    let log = replica(&options, DIR);
    assert_eq!(
        (log.position(), &log.damage()[0].offsets),
        (Position::new(Epoch(1), Offset(9)), &span(0..9))
    );
}

#[test]
fn a_new_follower_gets_no_value_whose_tombstone_is_gone() {
    let options = simulated().1.segment_bytes(100);
    let (leader, follower) = (replica(&options, DIR), replica(&options, COPY));
    put(leader.log(), "k", Some("v"));
    put(leader.log(), "k", None);
    fill(leader.log(), 2);
    leader.set_high_watermark(Offset(4)).unwrap();
    leader.compact(&Compaction::new().tombstone_grace(Duration::ZERO), Offset(4)).unwrap();
    catch_up(&follower, &leader, 1);
    assert_eq!(offsets(follower.log(), ..), [2, 3]);
}

#[test]
fn repair_takes_from_a_batch_only_what_this_log_has_not_truncated() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    log.append_batch(&batch_of(0..6)).unwrap();
    backup(&log, COPY, &options).unwrap();
    log.truncate_from(3).unwrap();
    (3..6).for_each(|_| _ = log.append(b"replacement").unwrap());
    disk.delete(&segments(&log)[0].0);
    drop(log);
    assert_eq!(repair_from(&options, COPY, true).unwrap().lost, [span(3..6)]);
    assert_eq!(offsets(&options.open(DIR).unwrap(), ..), [0, 1, 2]);
}

/// A value at offset 0, and its tombstone at 20, in a later segment.
fn with_a_deleted_key(options: &Options, dir: &str) -> Log {
    let rule = Compaction::new().tombstone_grace(Duration::ZERO);
    let log = options.clone().compaction(rule).open(dir).unwrap();
    put(&log, "k", Some("v"));
    fill(&log, 19);
    put(&log, "k", None);
    log
}

#[test]
fn repair_does_not_take_a_gap_for_a_tombstone_that_it_still_needs() {
    let (disk, options) = simulated();
    let log = with_a_deleted_key(&options, COPY);
    backup(&log, DIR, &options).unwrap();
    log.compact().unwrap();
    let (path, segment) = segments(&options.open(DIR).unwrap()).pop().unwrap();
    disk.flip_bit(path, segment.bytes * 8 - 1);
    assert_eq!(kind(repair_from(&options, COPY, false)), ErrorKind::Damaged);
}

/// Gives one batch at a time, and does something before each.
struct Interrupted<'a>(&'a Log, &'a dyn Fn(Offset) -> Result<()>);

impl Source for Interrupted<'_> {
    fn describe(&self) -> Result<Summary> {
        self.0.describe()
    }
    fn read_batches(&self, from: Offset, _: usize) -> Result<Bytes> {
        self.1(from).and_then(|()| self.0.read_batches(from, 1))
    }
    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.0.read_for_repair(from, max_bytes)
    }
    fn read_checkpoint(&self, offset: Offset, position: u64, max_bytes: usize) -> Result<Bytes> {
        self.1(offset).and_then(|()| self.0.read_checkpoint(offset, position, max_bytes))
    }
}

#[test]
fn a_backup_that_compaction_overtakes_holds_no_deleted_key() {
    let options = simulated().1;
    let log = with_a_deleted_key(&options, DIR);
    let compact = |from| if from == Offset(5) { log.compact() } else { Ok(()) };
    backup(&Interrupted(&log, &compact), COPY, &options).unwrap();
    assert_eq!(offsets(&options.open(COPY).unwrap(), ..), (1..20).collect::<Vec<_>>());
}

#[test]
fn a_failed_backup_keeps_the_checkpoint_of_the_one_before() {
    let options = simulated().1;
    let log = filled(&options, DIR, 3);
    checkpoint(&log, 3, b"state");
    log.trim_before(3).unwrap();
    backup(&log, COPY, &options).unwrap();
    fill(&log, 1);
    let fail = |_| Err(Error::new(ErrorKind::Unavailable, "the network is down"));
    assert_eq!(kind(backup(&Interrupted(&log, &fail), COPY, &options)), ErrorKind::Unavailable);
    assert!(options.open(COPY).unwrap().latest_checkpoint().unwrap().is_some());
}

#[test]
fn a_replica_that_leaves_its_group_shares_no_later_entry_with_it() {
    let options = simulated().1;
    let (leader, follower) = (replica(&options, "/leader"), replica(&options, DIR));
    fill(leader.log(), 2);
    catch_up(&follower, &leader, 1000);
    fill(leader.log(), 1);
    leader.set_high_watermark(Offset(3)).unwrap();
    backup(leader.log(), COPY, &options).unwrap();
    let alone = follower.into_local().unwrap();
    alone.append_batch(&batch_of(7..9)).unwrap();
    assert_eq!(kind(backup(&alone, COPY, &options)), ErrorKind::Conflict);
}

#[test]
fn a_checkpoint_that_compaction_has_overtaken_is_refused() {
    let log = with_a_deleted_key(&simulated().1, DIR);
    let writer = log.checkpoint(10).unwrap();
    log.compact().unwrap();
    assert_eq!(kind(writer.commit()), ErrorKind::Conflict);
}

#[test]
fn a_rebuilt_manifest_prefers_a_listed_segment_to_its_half_written_successor() {
    let (disk, options) = simulated();
    let path = segments(&filled(&options, DIR, 20)).remove(0).0;
    let mut start = [0; 300];
    let files: &dyn disk::Disk = &disk;
    files.open(&path, disk::Access::Read).unwrap().read_at(0, &mut start).unwrap();
    let draft = files.open("/log/00000000000000000000-9.log".as_ref(), disk::Access::Create);
    draft.unwrap().write_at(0, &start).unwrap();
    disk.delete("/log/marks");
    repair(DIR, None, true, &options).unwrap();
    assert_holds(&options.open(DIR).unwrap(), 0..20);
}

#[test]
fn two_replicas_do_not_write_zeros_ahead_for_the_same_entries() {
    let steps = [1, 2].map(|seed| {
        let (ends, found) = std::sync::mpsc::channel();
        let options = crate::hooked::hooked(&SimDisk::new(seed), move |call, _| {
            if let crate::hooked::Call::Prepare(end) = call {
                ends.send(*end).unwrap();
            }
            Ok(())
        });
        let replica = options.segment_bytes(1 << 30).open_replica(DIR, LogId(1)).unwrap();
        (0..800).for_each(|_| _ = replica.log().append(&[7; 10_000]).unwrap());
        Vec::from_iter(found.try_iter())
    });
    // Only the end of the allocated room stops both at the same place.
    let shared = steps[0].iter().filter(|end| steps[1].contains(end)).count();
    assert!(2 * shared < steps[0].len(), "{steps:?}");
}

#[test]
fn a_long_run_of_batches_takes_one_read_and_stops_before_damage() {
    const MIB: usize = 1 << 20;
    let (disk, options) = simulated();
    let log = options.segment_bytes(1 << 30).read_mode(ReadMode::Pread).open(DIR).unwrap();
    (0..40).for_each(|number| _ = log.append(&vec![number; 100_000]).unwrap());
    let one_by_one = |offsets: std::ops::Range<u64>| {
        offsets.flat_map(|offset| log.read_batches(Offset(offset), 1).unwrap()).collect::<Vec<_>>()
    };
    let (expected, calls) = (one_by_one(0..10), disk.calls());
    assert!(log.read_batches(Offset(0), MIB).unwrap() == expected);
    assert_eq!(disk.calls() - calls, 1);
    assert!(log.read_batches(Offset(7), MIB).unwrap() == one_by_one(7..17));

    disk.flip_bit(&segments(&log)[0].0, 350_000 * 8);
    assert!(log.read_batches(Offset(0), MIB).unwrap() == one_by_one(0..3));
    assert_eq!(kind(log.read_batches(Offset(3), MIB)), ErrorKind::Damaged);
}
