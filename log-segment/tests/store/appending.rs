use std::time::Duration;

use crate::fixture::*;

fn numbered(id: u64, sequence: u64) -> Batch {
    let mut batch = batch_of(0..2);
    batch.set_producer(Producer { id, sequence });
    batch
}

#[test]
fn keys_headers_timestamps_and_tombstones_come_back_after_a_restart() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    let headers: [(&[u8], &[u8]); 2] = [(b"b", b"1"), (b"a", b"")];
    log.append(Record::new(b"").key(b"k").headers(&headers).timestamp(-5)).unwrap();
    log.append(Record::tombstone(b"")).unwrap();
    disk.power_cut();
    let entries: Vec<_> =
        options.open(DIR).unwrap().read(..).unwrap().map(Result::unwrap).collect();
    let parts = |at: usize| (entries[at].key(), entries[at].value(), entries[at].timestamp());
    assert_eq!(parts(0), (Some(&b"k"[..]), Some(&b""[..]), -5));
    assert_eq!(parts(1), (Some(&b""[..]), None, NOW));
    assert!(entries[0].headers().eq(headers));
}

#[test]
fn offsets_past_32_bits_and_entries_of_every_size_read_back() {
    let (dir, options) = real();
    let log = options.open(&dir).unwrap();
    let start = (1 << 32) - 2;
    log.restart_at(start).unwrap();
    let values = [vec![], vec![1; 5000], vec![2; 16 << 20], vec![], vec![3]];
    values.iter().for_each(|value| _ = log.append(value).unwrap());
    assert_eq!(kind(log.append(&vec![0; (16 << 20) + 1])), ErrorKind::TooLarge);
    drop(log);
    let log = options.open(&dir).unwrap();
    assert_eq!(offsets(&log, ..), (start..start + 5).collect::<Vec<_>>());
    assert!(
        log.read(..).unwrap().zip(&values).all(|(entry, it)| entry.unwrap().value() == Some(it))
    );
    assert_eq!(
        segments(&log).iter().map(|(_, it)| it.next_offset - it.first_offset).collect::<Vec<_>>(),
        [1, 1, 1, 2]
    );
}

#[test]
fn a_batch_with_one_oversized_key_stores_nothing() {
    let log = simulated().1.open(DIR).unwrap();
    let mut batch = batch_of(0..2);
    batch.push(Record::new(b"").key(&vec![0; (64 << 10) + 1]));
    let error = log.append_batch(&batch).unwrap_err();
    assert!(error.to_string().contains("key has 65537 bytes"), "{error}");
    assert_eq!(log.next_offset(), Offset(0));
}

#[test]
fn a_retried_batch_is_stored_once_across_restart_trim_and_compaction() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    let mut keyed = Batch::new();
    keyed.push(Record::new(b"old").key(b"k"));
    keyed.set_producer(Producer { id: 1, sequence: 5 });
    assert_eq!(log.append_batch(&keyed).unwrap(), span(0..1));
    put(&log, "k", Some("new"));
    fill(&log, 30);
    for step in 0..3 {
        disk.power_cut();
        let log = options.open(DIR).unwrap();
        let ticket = log.submit_batch(&keyed).unwrap();
        assert_eq!((ticket.wait().unwrap(), ticket.is_duplicate()), (span(0..1), true));
        assert_eq!((log.next_offset(), log.last_sequence(1).unwrap()), (Offset(32), Some(5)));
        if step == 0 { log.compact() } else { log.trim_before(32) }.unwrap();
    }
}

#[test]
fn a_producer_that_skips_or_goes_back_too_far_is_refused() {
    let log = simulated().1.open(DIR).unwrap();
    let last = PRODUCER_WINDOW as u64;
    (0..=last).for_each(|sequence| _ = log.append_batch(&numbered(1, sequence)).unwrap());
    assert_eq!(log.append_batch(&numbered(1, 1)).unwrap(), span(2..4));
    assert_eq!(kind(log.append_batch(&numbered(1, 0))), ErrorKind::ProducerExpired);
    assert_eq!(kind(log.append_batch(&numbered(1, last + 2))), ErrorKind::Conflict);
    assert_eq!(log.next_offset().0, 2 * (last + 1));
}

#[test]
fn a_forgotten_producer_is_refused_rather_than_stored_twice() {
    let log = simulated().1.max_producers(2).open(DIR).unwrap();
    (1..=3).for_each(|id| _ = log.append_batch(&numbered(id, 7)).unwrap());
    let mut retry = numbered(1, 7);
    assert_eq!(kind(log.append_batch(&retry)), ErrorKind::ProducerExpired);
    retry.set_seen(Offset(0));
    assert_eq!(kind(log.append_batch(&retry)), ErrorKind::ProducerExpired);
    let mut fresh = numbered(1, 8);
    fresh.set_seen(log.high_watermark());
    assert_eq!(log.append_batch(&fresh).unwrap(), span(6..8));
}

#[test]
fn a_truncated_batch_can_be_sent_again() {
    let log = simulated().1.open(DIR).unwrap();
    (0..9).for_each(|sequence| _ = log.append_batch(&numbered(1, sequence)).unwrap());
    log.truncate_from(4).unwrap();
    assert_eq!(log.last_sequence(1).unwrap(), Some(1));
    assert!(!log.submit_batch(&numbered(1, 2)).unwrap().is_duplicate());
}

#[test]
fn a_conditional_append_stores_only_at_the_expected_offset() {
    let log = filled(&simulated().1, DIR, 3);
    let mut batch = batch_of(3..5);
    batch.set_if_next_offset(Offset(3));
    assert_eq!(log.append_batch(&batch).unwrap(), span(3..5));
    assert_eq!(log.append_batch(&batch).unwrap_err().to_string(), "the next offset is 5, not 3");
}

#[test]
fn unsynced_entries_are_seen_only_by_asking_for_them() {
    let (disk, options) = simulated();
    let options = options.sync_mode(SyncMode::Manual);
    let log = filled(&options, DIR, 3);
    assert_eq!((log.high_watermark(), log.next_offset()), (Offset(0), Offset(3)));
    assert_eq!((offsets(&log, ..), log.read_uncommitted(..).unwrap().count()), (vec![], 3));
    assert_eq!(offsets(&options.clone().read_only(true).open(DIR).unwrap(), ..), []);
    assert_eq!(kind(log.sync_to(4)), ErrorKind::InvalidInput);
    log.sync_to(2).unwrap();
    log.sync_to(1).unwrap();
    assert_eq!(log.stats().unwrap().syncs, 1);
    disk.power_cut();
    assert_holds(&options.open(DIR).unwrap(), 0..3);
}

#[test]
fn a_sync_interval_commits_without_being_asked() {
    let (dir, options) = real();
    let log = filled(&options.sync_mode(SyncMode::Interval(Duration::from_millis(5))), &dir, 3);
    eventually(|| log.high_watermark() == Offset(3));
}

#[test]
fn closing_makes_submitted_entries_durable() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    let ticket = log.submit(&value(0)).unwrap();
    log.close().unwrap();
    assert_eq!(ticket.wait().unwrap(), span(0..1));
    assert_eq!((kind(log.append(b"")), log.close().is_ok()), (ErrorKind::Closed, true));
    disk.power_cut();
    assert_holds(&options.open(DIR).unwrap(), 0..1);
}

#[test]
fn a_batch_of_any_length_costs_the_same_three_disk_calls() {
    let (disk, options) = simulated();
    let log = filled(&options.segment_bytes(1 << 20), DIR, 1);
    for length in [1, 1000] {
        let before = disk.calls();
        log.append_batch(&batch_of(0..length)).unwrap();
        // The write, its sync, and the marks.
        assert_eq!(disk.calls() - before, 3);
    }
}

#[test]
fn a_full_queue_makes_the_submitter_write() {
    let log = simulated().1.segment_bytes(1 << 20).queue_bytes(1000).open(DIR).unwrap();
    for offset in 0..100 {
        log.submit(&value(offset)).unwrap();
        assert!(log.next_offset() - log.high_watermark() <= 1000 / BATCH_BYTES);
    }
}

#[test]
fn a_segment_is_sealed_by_age() {
    let (disk, options) = simulated();
    let log = filled(&options.segment_age(Duration::from_secs(3600)), DIR, 1);
    disk.set_time(NOW + HOUR - 1);
    fill(&log, 1);
    disk.set_time(NOW + HOUR);
    fill(&log, 1);
    assert_eq!(segments(&log).iter().map(|(_, it)| it.first_offset.0).collect::<Vec<_>>(), [0, 2]);
}

#[test]
fn a_second_writer_is_locked_out_until_the_first_is_gone() {
    let (dir, options) = real();
    let first = filled(&options, &dir, 1);
    assert_eq!(kind(options.open(&dir)), ErrorKind::Locked);
    // Closing another handle on the lock file must not let go of the lock.
    std::fs::read(dir.path().join("lock")).unwrap();
    assert_eq!(kind(options.open(&dir)), ErrorKind::Locked);
    std::thread::scope(|scope| {
        let second = scope.spawn(|| options.clone().lock_timeout(PATIENCE).open(&dir));
        first.close().unwrap();
        assert_holds(&second.join().unwrap().unwrap(), 0..1);
    });
}

#[test]
fn reading_never_makes_a_log() {
    let (dir, options) = real();
    for options in [options.clone().read_only(true), options.create(false)] {
        assert_eq!(kind(options.open(&dir)), ErrorKind::NotALog);
        assert_eq!(kind(options.open(dir.path().join("missing"))), ErrorKind::NotALog);
    }
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn other_files_and_odd_paths_are_left_alone() {
    let (root, options) = real();
    let (dir, link) = (root.path().join("my lög\n"), root.path().join("link"));
    std::fs::create_dir_all(dir.join("lost+found")).unwrap();
    std::os::unix::fs::symlink(&dir, &link).unwrap();
    let others =
        [".DS_Store", "00000000000000000000.log.bak", "00000000000000000000-1.log.bak", "0-1.log"];
    others.iter().for_each(|name| std::fs::write(dir.join(name), name).unwrap());
    let log = filled(&options, &link, 30);
    log.trim_before(20).unwrap();
    log.compact().unwrap();
    drop(log);
    assert_holds(&options.open(&dir).unwrap(), 20..30);
    assert!(others.iter().all(|name| std::fs::read(dir.join(name)).unwrap() == name.as_bytes()));
    assert!(dir.join("lost+found").is_dir());
}

#[test]
fn small_appends_that_nobody_waits_for_share_a_batch_and_keep_their_times() {
    let (disk, options) = simulated();
    let log = options.segment_bytes(1 << 20).sync_mode(SyncMode::Manual).open(DIR).unwrap();
    fill(&log, 100);
    disk.set_time(NOW + 1);
    fill(&log, 100);
    log.sync().unwrap();
    assert_eq!(log.stats().unwrap().bytes, HEADER_BYTES + 2 * 52 + 200 * (BATCH_BYTES - 52));
    assert_holds(&log, 0..200);
    assert_eq!(log.offset_at(NOW + 1).unwrap(), Offset(100));
}

#[test]
fn gathered_appends_survive_a_power_cut_as_a_prefix_of_whole_appends() {
    for seed in 0..200 {
        let (disk, mut rng) = (SimDisk::new(seed), fastrand::Rng::with_seed(seed));
        let options = on(&disk).segment_bytes(40_000).queue_bytes(rng.usize(100..30_000));
        let log = options.sync_mode(SyncMode::Manual).open(DIR).unwrap();
        let (mut ends, mut synced) = (vec![0], 0);
        for id in 0..rng.u64(1..150) {
            let start = log.next_offset().0;
            let mut batch = batch_of(start..start + rng.u64(1..25));
            match rng.u8(..40) {
                0 => synced = log.sync().map(|()| start).unwrap(),
                1 => batch.set_producer(Producer { id, sequence: 0 }),
                2 => disk.set_time(NOW + id as i64),
                3 => batch.set_if_next_offset(Offset(start)),
                _ => {}
            }
            ends.push(log.append_batch(&batch).unwrap().end.0);
        }
        disk.power_cut();
        let log = on(&disk).open(DIR).unwrap();
        let end = log.next_offset().0;
        assert!(end >= synced && ends.contains(&end), "seed {seed}");
        assert_holds(&log, 0..end);
        assert!(end == 0 || log.get(end / 2).unwrap().unwrap().value().unwrap() == value(end / 2));
    }
}
