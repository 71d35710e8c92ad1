//! A batch under a producer and sequence that were used is a retry only if it has the same entries.

use crate::fixture::*;

fn numbered<'a>(sequence: u64, records: impl IntoIterator<Item = Record<'a>>) -> Batch {
    let mut batch = Batch::new();
    records.into_iter().for_each(|record| batch.push(record));
    batch.set_producer(Producer { id: 42, sequence });
    batch
}

fn keyed<'a>(key: &'a [u8], value: &'a [u8]) -> Record<'a> {
    Record::new(value).key(key)
}

fn first() -> Batch {
    numbered(0, [keyed(b"tea", b"3.10"), keyed(b"milk", b"")])
}

#[track_caller]
fn assert_tells_retries_from_other_batches(log: &Log) {
    let (tea, end) = (keyed(b"tea", b"3.10"), log.next_offset());
    let others = [
        vec![tea],
        vec![tea, keyed(b"milk", b""), tea],
        vec![tea, keyed(b"milk", b"1.00")],
        vec![tea, keyed(b"silk", b"")],
        vec![tea, Record::tombstone(b"milk")],
        vec![keyed(b"tea3", b".10"), keyed(b"milk", b"")],
    ];
    for other in others {
        assert_eq!(kind(log.submit_batch(&numbered(0, other))), ErrorKind::Conflict);
    }
    let headers = [(&b"attempt"[..], &b"2"[..])];
    let rebuilt = numbered(0, [tea.timestamp(NOW + 5), keyed(b"milk", b"").headers(&headers)]);
    for retry in [first(), rebuilt] {
        let ticket = log.submit_batch(&retry).unwrap();
        assert_eq!((ticket.offsets(), ticket.is_duplicate()), (span(0..2), true));
    }
    assert_eq!(log.next_offset(), end);
}

#[test]
fn other_entries_under_a_used_sequence_are_a_conflict_before_and_after_a_reopen() {
    let (disk, options) = simulated();
    let log = options.clone().sync_mode(SyncMode::Manual).open(DIR).unwrap();
    log.append_batch(&first()).unwrap();
    disk.set_time(NOW + HOUR);
    assert_tells_retries_from_other_batches(&log);
    fill(&log, 20);
    drop(log);
    assert_tells_retries_from_other_batches(&options.open(DIR).unwrap());
}

#[test]
fn a_replica_compares_a_retry_in_memory_or_leaves_it_to_the_call_that_may_read() {
    let (disk, options) = simulated();
    let open = |dir| options.open_replica(dir, LogId(7)).unwrap();
    let (leader, follower) = (open("/leader"), open("/follower"));
    leader.log().submit_batch(&first()).unwrap();
    follower.submit_encoded(&leader.read_encoded(Position::default(), 1000).unwrap()).unwrap();
    let (calls, other) = (disk.calls(), numbered(0, [keyed(b"tea", b"3.25"), keyed(b"milk", b"")]));
    assert!(leader.try_submit(&first()).unwrap().unwrap().is_duplicate());
    assert_eq!(kind(leader.try_submit(&other)), ErrorKind::Conflict);
    assert!([first(), other].iter().all(|it| follower.try_submit(it).unwrap().is_none()));
    assert_eq!(disk.calls(), calls);
    assert_tells_retries_from_other_batches(leader.log());
    assert_tells_retries_from_other_batches(follower.log());
}

#[test]
fn a_retry_is_compared_with_what_is_left_of_the_first_batch() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    log.append_batch(&first()).unwrap();
    put(&log, "tea", Some("3.25"));
    log.compact().unwrap();
    let other = numbered(0, [keyed(b"tea", b"3.10"), keyed(b"milk", b"1.00")]);
    assert_eq!(log.append_batch(&first()).unwrap(), span(0..2));
    assert_eq!(kind(log.append_batch(&other)), ErrorKind::Conflict);

    // A damaged entry proves nothing, and neither does one that is gone.
    let (path, segment) = segments(&log).remove(0);
    for byte in segment.bytes - 78..segment.bytes - 72 {
        disk.flip_bit(&path, byte * 8);
    }
    assert_eq!(first_damage(&log).offsets, span(1..2));
    assert_eq!(log.append_batch(&first()).unwrap(), span(0..2));
    log.trim_before(3).unwrap();
    assert_eq!(log.append_batch(&first()).unwrap(), span(0..2));
    assert_eq!(kind(log.append_batch(&numbered(0, [Record::new(b"")]))), ErrorKind::Conflict);
}
