//! What a replica does for a caller that must never wait for the disk.

use std::sync::Mutex;

use crate::fixture::*;
use crate::hooked::{Call, Gate, hooked};

const ID: LogId = LogId(7);

fn replica(options: &Options, dir: &str) -> Replica {
    options.clone().sync_mode(SyncMode::Manual).open_replica(dir, ID).unwrap()
}

fn gated(segment_bytes: u64) -> (Gate, Replica) {
    let gate = Gate::default();
    let options = hooked(&SimDisk::new(1), {
        let gate = gate.clone();
        move |call, _| gate.pass(call)
    });
    (gate, replica(&options.segment_bytes(segment_bytes), DIR))
}

fn next_batch(replica: &Replica) -> Batch {
    let next = replica.position().offset.0;
    batch_of(next..next + 1)
}

#[test]
fn no_call_for_an_event_loop_waits_behind_a_disk_call() {
    let (gate, replica) = gated(1000);
    let log = replica.log();
    let work = || {
        replica.begin_epoch(Epoch(1)).unwrap();
        (0..12).for_each(|_| _ = log.submit(&value(0)).unwrap());
        replica.sync().unwrap();
        replica.set_high_watermark(Offset(10)).unwrap();
        replica.read_encoded(Position::default(), 1 << 20).unwrap();
        replica.scrub(Offset(0), 1 << 20).unwrap();
        checkpoint(log, 10, b"state");
        log.trim_before(10).unwrap();
        replica.cut(Position::new(Epoch(1), Offset(11))).unwrap();
        replica.compact(&Compaction::new(), Offset(0)).unwrap();
        log.maintain().unwrap();
    };
    gate.during_each_call(work, |_| {
        let (synced, position) = (replica.synced_position(), replica.position());
        assert!(synced <= position && position.offset == log.next_offset());
        assert!(log.first_offset() <= log.high_watermark() && !replica.epochs().is_empty());
        assert_eq!((log.last_sequence(1).unwrap(), replica.damage()), (None, vec![]));
        replica.raise_high_watermark(log.next_offset().min(Offset(10))).unwrap();
        assert_eq!(replica.read_recent(position, 1000), Some(Bytes::new()));
        // It is larger than a segment, so it always needs the disk.
        assert!(replica.try_submit(&batch_of(0..30)).unwrap().is_none());
        assert_eq!(replica.try_submit_encoded(&[]).unwrap(), 0);
    });
}

#[test]
fn batches_are_taken_while_a_sync_writes_and_allocates() {
    let (gate, replica) = gated(1 << 20);
    replica.log().submit_batch(&next_batch(&replica)).unwrap();
    replica.try_submit(&batch_of(1..1000)).unwrap().unwrap();
    let calls = Mutex::new(Vec::new());
    gate.during_each_call(
        || _ = replica.sync().unwrap(),
        |call| {
            calls.lock().unwrap().push(call.clone());
            replica.try_submit(&next_batch(&replica)).unwrap().unwrap();
        },
    );
    let calls = calls.into_inner().unwrap();
    assert!(calls.contains(&Call::Sync) && calls.contains(&Call::Allocate));
    let end = replica.sync().unwrap().offset;
    replica.set_high_watermark(end).unwrap();
    assert_holds(replica.log(), 0..1000 + calls.len() as u64);
}

#[test]
fn with_regular_syncs_only_a_roll_needs_the_disk() {
    let (disk, options) = simulated();
    let replica = replica(&options.segment_bytes(1 << 20), DIR);
    let mut refusals = 0;
    for _ in 0..300 {
        replica.sync().unwrap();
        let (calls, position, batch) = (disk.calls(), replica.position(), batch_of(0..200));
        let ticket = replica.try_submit(&batch).unwrap();
        assert_eq!(disk.calls(), calls);
        if ticket.is_none() {
            assert_eq!(replica.position(), position);
            replica.log().submit_batch(&batch).unwrap();
            refusals += 1;
        }
    }
    assert_eq!((refusals, segments(replica.log()).len()), (2, 3));
}

#[test]
fn a_sync_succeeds_on_a_disk_that_has_no_room_to_allocate_ahead() {
    let (disk, options) = simulated();
    let replica = replica(&options.segment_bytes(1 << 20), DIR);
    replica.log().submit(b"").unwrap();
    disk.set_capacity(Some(used_bytes(&disk)));
    while replica.try_submit(&batch_of(0..100)).unwrap().is_some() {
        assert_eq!(replica.sync().unwrap(), replica.position());
    }
    assert_eq!(kind(replica.log().submit_batch(&batch_of(0..100))), ErrorKind::Full);
}

#[test]
fn a_follower_takes_batches_up_to_a_marker_or_a_roll_without_the_disk() {
    let (disk, options) = simulated();
    let (leader, follower) = (replica(&options, "/leader"), replica(&options, "/follower"));
    fill(leader.log(), 2);
    leader.begin_epoch(Epoch(1)).unwrap();
    fill(leader.log(), 10);
    follower.sync().unwrap();
    let calls = disk.calls();
    let batches = leader.read_recent(Position::default(), 1 << 20).unwrap();
    let (first, marker) = (2 * BATCH_BYTES as usize, 52);
    assert_eq!(follower.try_submit_encoded(&batches).unwrap(), first);
    assert_eq!(kind(follower.try_submit_encoded(&batches)), ErrorKind::Conflict);
    assert_eq!(follower.try_submit_encoded(&batches[first + marker..]).unwrap(), 0);
    assert_eq!(follower.read_recent(Position::default(), 1 << 20), None);
    assert_eq!(disk.calls(), calls);
    assert_eq!(batches, leader.read_encoded(Position::default(), 1 << 20).unwrap());

    follower.submit_encoded(&batches[first..first + marker]).unwrap();
    let mut rest = batches[first + marker..].to_vec();
    rest[BATCH_BYTES as usize - 1] ^= 1;
    assert_eq!(kind(follower.try_submit_encoded(&rest)), ErrorKind::Damaged);
    let rest = &batches[first + marker..];
    let taken = follower.try_submit_encoded(rest).unwrap();
    assert_eq!(taken, 7 * BATCH_BYTES as usize);
    assert_eq!(follower.submit_encoded(&rest[taken..]).unwrap(), leader.position());
    follower.set_high_watermark(follower.sync().unwrap().offset).unwrap();
    assert_holds(follower.log(), 0..12);
}

#[test]
fn a_raised_mark_reaches_other_processes_once_it_is_recorded() {
    let (disk, options) = simulated();
    let replica = replica(&options, DIR);
    fill(replica.log(), 5);
    replica.sync().unwrap();
    let reader = options.read_only(true).open(DIR).unwrap();
    let ways: [fn(&Replica) -> Result<()>; 3] =
        [Replica::record_high_watermark, |it| it.sync().map(drop), |it| it.log().close()];
    for (mark, record) in (1..).zip(ways) {
        let calls = disk.calls();
        replica.record_high_watermark().unwrap();
        replica.raise_high_watermark(Offset(mark)).unwrap();
        assert_eq!((disk.calls(), replica.log().high_watermark().0), (calls, mark));
        assert_eq!(reader.high_watermark().0, mark - 1);
        record(&replica).unwrap();
        assert_eq!(reader.high_watermark().0, mark);
    }
}

#[test]
fn making_a_log_opening_it_and_beginning_an_epoch_take_few_syncs() {
    let (disk, options) = simulated();
    let made = replica(&options, DIR);
    assert_eq!(disk.syncs(), 6);
    made.begin_epoch(Epoch(1)).unwrap();
    assert_eq!(disk.syncs(), 7);
    drop(made);
    let before = disk.syncs();
    let _opened = replica(&options, DIR);
    assert_eq!(disk.syncs() - before, 2);
}
