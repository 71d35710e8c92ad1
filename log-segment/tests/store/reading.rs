use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use crate::fixture::*;

#[test]
fn an_offset_is_found_in_its_segment_without_reading_the_one_before() {
    let (disk, options) = simulated();
    let log = options
        .clone()
        .segment_bytes(1 << 30)
        .segment_age(Duration::from_secs(1))
        .open(DIR)
        .unwrap();
    for start in (0..1_001_000u32).step_by(1000) {
        disk.set_time(NOW + i64::from(start / 500_000) * HOUR);
        let mut batch = Batch::new();
        (start..start + 1000).for_each(|offset| batch.push(&offset.to_le_bytes()));
        log.submit_batch(&batch).unwrap();
    }
    log.sync().unwrap();
    let segments = segments(&log);
    assert_eq!(
        segments.iter().map(|(_, it)| it.first_offset.0).collect::<Vec<_>>(),
        [0, 500_000, 1_000_000]
    );
    drop(log);
    disk.delete(&segments[0].0);
    let log = options.read_only(true).open(DIR).unwrap();
    let before = disk.calls();
    assert_eq!(log.get(612_345).unwrap().unwrap().value(), Some(&612_345u32.to_le_bytes()[..]));
    assert!(disk.calls() - before < 15, "it took {} calls", disk.calls() - before);
    assert_eq!(log.stats().unwrap().damage, []);
}

#[test]
fn every_range_reads_alike_in_both_modes() {
    let (dir, options) = real();
    let log = filled(&options, &dir, 5);
    (1..6).for_each(|n| _ = log.append_batch(&batch_of(n * 5..n * 5 + 5)).unwrap());
    drop(log);
    for mode in [ReadMode::Map, ReadMode::Pread] {
        let log = options.clone().read_mode(mode).open(&dir).unwrap();
        for start in 0..=30 {
            (start..=30).for_each(|end| assert_holds(&log, start..end));
            assert_eq!(
                log.get(start).unwrap().map(|it| it.offset().0),
                (start < 30).then_some(start)
            );
        }
        assert_eq!((offsets(&log, 28..=99), offsets(&log, 99..)), (vec![28, 29], vec![]));
    }
}

#[test]
fn reading_in_place_gives_the_same_entries_and_leaves_clones_alone() {
    let log = filled(&simulated().1, DIR, 3);
    (0..4).for_each(|n| _ = log.append_batch(&batch_of(3 + n * 9..12 + n * 9)).unwrap());
    let (mut reader, mut held) = (log.read(..).unwrap(), log.get(0).unwrap().unwrap());
    let mut clones = Vec::new();
    while let Some(entry) = reader.next_ref() {
        held.clone_from(entry.unwrap());
        clones.push(held.clone());
    }
    assert!(
        clones
            .iter()
            .map(|it| (it.offset().0, it.value().unwrap().to_vec()))
            .eq((0..39).map(|at| (at, value(at))))
    );
}

#[test]
fn reading_below_the_start_says_where_the_log_starts() {
    let log = filled(&simulated().1, DIR, 30);
    let mut slow = log.read(0..).unwrap();
    slow.next();
    log.trim_before(13).unwrap();
    for error in
        [log.read(12..).unwrap_err(), log.get(12).unwrap_err(), slow.next().unwrap().unwrap_err()]
    {
        assert_eq!((error.kind(), error.first_offset()), (ErrorKind::Gone, Some(Offset(13))));
    }
    assert_eq!(log.get(12).unwrap_err().to_string(), "offset 12 is gone: the log starts at 13");
    assert_eq!(offsets(&log, ..)[0], 13);
}

#[test]
fn a_held_entry_outlives_trim_truncation_compaction_and_close() {
    let (dir, options) = real();
    let log = options.open(&dir).unwrap();
    (0..40).for_each(|offset| _ = put(&log, "k", Some(&format!("value {offset}"))));
    let held: Vec<_> = log.read(..).unwrap().map(Result::unwrap).collect();
    let reader_at = |offset: u64| {
        let mut reader = log.read(offset..).unwrap();
        reader.next();
        reader
    };
    let (mut trimmed, mut compacted, mut truncated) = (reader_at(2), reader_at(20), reader_at(36));
    log.truncate_from(35).unwrap();
    (0..5).for_each(|_| _ = put(&log, "k", Some("replaced")));
    assert_eq!(kind(truncated.next().unwrap()), ErrorKind::Truncated);
    log.trim_before(15).unwrap();
    assert_eq!(kind(trimmed.next().unwrap()), ErrorKind::Gone);
    log.compact().unwrap();
    assert_eq!(compacted.next().unwrap().unwrap().offset(), Offset(39));
    log.close().unwrap();
    assert_eq!(kind(compacted.next().unwrap()), ErrorKind::Closed);
    assert!(held.iter().all(|entry| text(entry) == format!("value {}", entry.offset())));

    if cfg!(target_os = "linux") {
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps().contains(dir.path().to_str().unwrap()));
        drop((held, trimmed, compacted, truncated));
        assert!(!maps().contains(dir.path().to_str().unwrap()));
    }
}

#[test]
fn a_reader_below_a_truncation_goes_on_with_the_replacements() {
    let log = simulated().1.open(DIR).unwrap();
    log.append_batch(&batch_of(0..6)).unwrap();
    let mut reader = log.read(..).unwrap();
    reader.nth(2);
    log.truncate_from(3).unwrap();
    log.append(b"replacement").unwrap();
    assert_eq!(reader.map(|entry| text(&entry.unwrap())).collect::<Vec<_>>(), ["replacement"]);
    assert_holds(&log, 0..3);
}

#[test]
fn a_reader_without_the_lock_follows_rolls_trims_and_compaction() {
    let (dir, options) = real();
    let log = options.open(&dir).unwrap();
    let follower = options.read_only(true).open(&dir).unwrap();
    let mut reader = follower.read(..).unwrap();
    for round in 0..12 {
        assert!(!reader.wait(Duration::ZERO).unwrap());
        fill(&log, 7);
        match round % 3 {
            0 => log.trim_before(round * 7).unwrap(),
            1 => log.compact().unwrap(),
            _ => {}
        }
        assert!(reader.wait(PATIENCE).unwrap());
        let read = reader.by_ref().map(|entry| entry.unwrap().value().unwrap().to_vec());
        assert!(read.eq((round * 7..round * 7 + 7).map(value)));
    }
    assert_eq!(kind(follower.append(b"")), ErrorKind::ReadOnly);
}

#[test]
fn a_reader_waiting_at_the_mark_sees_only_the_replacements_of_cut_entries() {
    let (dir, options) = real();
    let replica = options.open_replica(&dir, LogId(1)).unwrap();
    replica.begin_epoch(Epoch(1)).unwrap();
    fill(replica.log(), 6);
    replica.set_high_watermark(Offset(3)).unwrap();
    let mut reader = options.read_only(true).open(&dir).unwrap().read(..).unwrap();
    assert_eq!(reader.by_ref().count(), 3);
    replica.cut(Position::new(Epoch(1), Offset(3))).unwrap();
    replica.begin_epoch(Epoch(2)).unwrap();
    replica.log().append(&[b'r'; 40]).unwrap();
    assert!(reader.next().is_none());
    replica.set_high_watermark(Offset(4)).unwrap();
    assert_eq!(reader.map(|entry| text(&entry.unwrap())).collect::<Vec<_>>(), ["r".repeat(40)]);
}

#[test]
fn a_bad_or_stale_index_is_rebuilt_with_the_same_results() {
    let (dir, options) = real();
    let options = options.segment_bytes(100_000);
    let log = options.open(&dir).unwrap();
    let append = |log: &Log, offsets: std::ops::Range<u64>| {
        offsets.for_each(|offset| {
            drop(log.submit(Record::new(&value(offset)).timestamp(offset as i64)).unwrap())
        });
        log.sync().unwrap();
    };
    append(&log, 0..2600);
    drop(log);
    let indexes = || {
        let paths = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|it| it == "index")).collect::<Vec<_>>()
    };
    let before_the_cut: Vec<_> =
        indexes().into_iter().map(|it| (std::fs::read(&it).unwrap(), it)).collect();
    assert_eq!(before_the_cut.len(), 3);
    let log = options.open(&dir).unwrap();
    log.truncate_from(2200).unwrap();
    append(&log, 2200..2700);
    drop(log);

    for way in 0..5 {
        for path in indexes() {
            match way {
                0 => {
                    before_the_cut.iter().try_for_each(|(bytes, path)| std::fs::write(path, bytes))
                }
                1 => std::fs::write(path, &before_the_cut[0].0),
                2 => std::fs::write(path, [0xAB; 5000]),
                3 => std::fs::write(path, []),
                _ => std::fs::remove_file(path),
            }
            .unwrap();
        }
        for options in [options.clone().read_only(true), options.clone()] {
            let log = options.open(&dir).unwrap();
            for offset in (0..2690).step_by(97) {
                assert_holds(&log, offset..offset + 2);
                assert_eq!(log.offset_at(offset as i64).unwrap(), Offset(offset));
            }
        }
    }
}

#[test]
fn seeking_by_time_skips_nothing_whatever_the_clock_and_the_timestamps_do() {
    let (disk, options) = simulated();
    let log = options.segment_bytes(60_000).open(DIR).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for offset in 0..2000 {
        disk.set_time(NOW + offset - if (700..900).contains(&offset) { 500 } else { 0 });
        let record = Record::new(&[0; 50]);
        match offset {
            300 => log.append(record.timestamp(0)),
            1800 => log.append(record.timestamp(i64::MAX - 1)),
            _ if rng.u8(..20) == 0 => log.append(record.timestamp(NOW + offset - rng.i64(0..40))),
            _ => log.append(record),
        }
        .unwrap();
    }
    log.trim_before(100).unwrap();
    let entries: Vec<_> = log.read(..).unwrap().map(Result::unwrap).collect();
    for time in (NOW - 10..NOW + 2100).step_by(13).chain([i64::MIN, 0, i64::MAX - 1, i64::MAX]) {
        let expected = entries.iter().find(|entry| entry.timestamp() >= time);
        assert_eq!(log.offset_at(time).unwrap(), expected.map_or(Offset(2000), Entry::offset));
    }
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Wakes {
    fn poll(self: &Arc<Self>, reader: &mut log_segment::Reader) -> Poll<Result<bool, ErrorKind>> {
        let waker = self.clone().into();
        reader.poll_wait(&mut Context::from_waker(&waker)).map_err(|error| error.kind())
    }

    fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

#[test]
fn a_waiting_task_is_woken_once_and_only_when_its_reader_has_news() {
    let (_disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    let mut readers = [log.read(0..), log.read_uncommitted(0..), log.read(5..)].map(Result::unwrap);
    let tasks = [(); 3].map(|()| Arc::new(Wakes::default()));
    let counts = || tasks.each_ref().map(|task| task.count());
    for (task, reader) in tasks.iter().zip(&mut readers) {
        assert!(task.poll(reader).is_pending() && task.poll(reader).is_pending());
    }
    log.submit("a").unwrap();
    assert_eq!(counts(), [0, 1, 0]);
    log.append("b").unwrap();
    assert_eq!(counts(), [1, 1, 0]);
    assert_eq!(tasks[0].poll(&mut readers[0]), Poll::Ready(Ok(true)));
    log.close().unwrap();
    assert_eq!(counts(), [1, 1, 1]);
    assert_eq!(tasks[2].poll(&mut readers[2]), Poll::Ready(Err(ErrorKind::Closed)));
}

#[test]
fn a_waiting_task_learns_of_a_truncation_and_is_let_go_with_its_reader() {
    let (_disk, options) = simulated();
    let log = filled(&options, DIR, 10);
    for (end, handle) in [(9, log.clone()), (8, options.read_only(true).open(DIR).unwrap())] {
        let (task, mut reader) = (Arc::new(Wakes::default()), handle.read(..).unwrap());
        assert_eq!(reader.by_ref().count() as u64, end + 1);
        assert!(task.poll(&mut reader).is_pending());
        log.truncate_from(end).unwrap();
        eventually(|| task.count() == 1);
        assert_eq!(task.poll(&mut reader), Poll::Ready(Err(ErrorKind::Truncated)));

        let (task, mut reader) = (Arc::new(Wakes::default()), handle.read(end..).unwrap());
        assert!(task.poll(&mut reader).is_pending());
        drop(reader);
        assert_eq!(Arc::strong_count(&task), 1);
    }
}

#[test]
fn an_append_that_races_with_the_start_of_a_wait_still_wakes_it() {
    struct Notify(mpsc::Sender<()>);

    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }

    let (_disk, options) = simulated();
    let log = &options.open(DIR).unwrap();
    for is_committed in [true, false] {
        let start = log.next_offset();
        let reader = if is_committed { log.read(start..) } else { log.read_uncommitted(start..) };
        let (mut reader, (notify, woken)) = (reader.unwrap(), mpsc::channel());
        let waker = Arc::new(Notify(notify)).into();
        std::thread::scope(|scope| {
            // One entry for each request, so that no later one makes up for a missed wake.
            let (request, requests) = mpsc::channel();
            scope.spawn(move || {
                for () in requests {
                    let ticket = log.submit("entry").unwrap();
                    if is_committed {
                        ticket.wait().unwrap();
                    }
                }
            });
            for index in 0..500 {
                request.send(()).unwrap();
                while reader.poll_wait(&mut Context::from_waker(&waker)).is_pending() {
                    woken.recv_timeout(Duration::from_secs(120)).expect("a wake was missed");
                }
                assert_eq!(reader.next().unwrap().unwrap().offset(), start + index);
            }
        });
    }
}
