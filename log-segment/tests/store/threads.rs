use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use crate::fixture::*;
use crate::hooked::{Call, hooked};

#[test]
fn concurrent_writers_keep_their_order_and_a_tailing_reader_misses_nothing() {
    let (dir, options) = real();
    let log = options.segment_bytes(20_000).queue_bytes(500).open(&dir).unwrap();
    let (mut appended, mut read) = (BTreeMap::new(), BTreeMap::new());
    thread::scope(|scope| {
        let write = |writer: u8| {
            let append = |count: u8| match writer % 3 {
                0 => log.append(&[writer, count]).unwrap(),
                1 => {
                    log.submit(&[writer, count])
                        .unwrap()
                        .wait_timeout(PATIENCE)
                        .unwrap()
                        .unwrap()
                        .start
                }
                _ => log.submit(&[writer, count]).unwrap().offset(),
            };
            (0..200).map(|count| (append(count), vec![writer, count])).collect::<Vec<_>>()
        };
        let writers: Vec<_> = (0..16).map(|writer| scope.spawn(move || write(writer))).collect();
        let mut reader = log.read(..16 * 200).unwrap();
        while reader.wait(PATIENCE).unwrap() {
            let entries = reader.by_ref().map(Result::unwrap);
            read.extend(entries.map(|entry| (entry.offset(), entry.value().unwrap().to_vec())));
        }
        for writer in writers {
            let offsets = writer.join().unwrap();
            assert!(offsets.is_sorted());
            appended.extend(offsets);
        }
    });
    assert_eq!((read.len(), &read), (3200, &appended));
}

#[test]
fn entries_that_wait_together_share_one_sync() {
    let log = simulated().1.segment_bytes(1 << 20).open(DIR).unwrap();
    let tickets: Vec<_> = (0..64).map(|offset| log.submit(&value(offset)).unwrap()).collect();
    thread::scope(|scope| {
        tickets.iter().for_each(|ticket| drop(scope.spawn(|| ticket.wait().unwrap())))
    });
    assert_eq!((log.stats().unwrap().syncs, log.high_watermark()), (1, Offset(64)));
}

#[test]
fn awaiting_a_ticket_asks_for_its_sync() {
    let (dir, options) = real();
    let log = options.sync_mode(SyncMode::Manual).open(&dir).unwrap();
    let mut ticket = std::pin::pin!(log.submit(b"").unwrap());
    let mut poll = || ticket.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    eventually(|| matches!(poll(), Poll::Ready(Ok(_))));
    assert_eq!(log.high_watermark(), Offset(1));
}

#[test]
fn closing_ends_every_wait_and_keeps_every_acknowledged_entry() {
    let (dir, options) = real();
    let log = options.open(&dir).unwrap();
    let acknowledged: usize = thread::scope(|scope| {
        let tail =
            scope.spawn(|| kind(log.read(1 << 40..).and_then(|mut reader| reader.wait(PATIENCE))));
        let write = || {
            let mut outcomes = std::iter::repeat_with(|| log.append(b"entry")).enumerate();
            let (count, error) = outcomes.find_map(|(count, it)| Some((count, it.err()?))).unwrap();
            assert_eq!(error.kind(), ErrorKind::Closed);
            count
        };
        let writers: Vec<_> = (0..8).map(|_| scope.spawn(write)).collect();
        eventually(|| log.high_watermark() > Offset(100));
        log.close().unwrap();
        assert_eq!(tail.join().unwrap(), ErrorKind::Closed);
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });
    assert_eq!(offsets(&options.open(&dir).unwrap(), ..).len(), acknowledged);
}

#[test]
fn readers_and_backups_stay_right_while_the_log_is_written_and_cleaned() {
    let (root, options) = real();
    let (dir, is_done) = (root.path().join("log"), AtomicBool::new(false));
    let rule = Compaction::new().tombstone_grace(Duration::ZERO);
    let log = options.clone().segment_bytes(3000).compaction(rule).open(&dir).unwrap();
    let follower = options.clone().read_only(true).open(&dir).unwrap();
    let until_done = |work: &dyn Fn(u32) -> Result<()>| {
        for round in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let overtaken = [ErrorKind::Gone, ErrorKind::Conflict];
            work(round)
                .unwrap_or_else(|error| assert!(overtaken.contains(&error.kind()), "{error}"));
        }
    };
    // Even offsets have no key, so none of them may be missing.
    let check = |log: &Log| {
        let mut last = None;
        for entry in log.read(..)? {
            let entry = entry?;
            assert_eq!(entry.value(), Some(&value(entry.offset().0)[..]));
            assert!(
                last.replace(entry.offset())
                    .is_none_or(|last| (1..=2).contains(&(entry.offset() - last)))
            );
        }
        log.verify().map(|verified| assert_eq!(verified.damage, []))
    };
    thread::scope(|scope| {
        scope.spawn(|| until_done(&|_| check(&log).and_then(|()| check(&follower))));
        scope.spawn(|| {
            until_done(&|_| {
                log.compact().and_then(|()| log.retain(&Retention::new().max_bytes(20_000)))
            })
        });
        scope.spawn(|| {
            until_done(&|round| {
                let copy = root.path().join(format!("copy {}", round / 3));
                backup(&follower, &copy, &Options::new())?;
                check(&Log::open(copy)?)
            })
        });
        for offset in 0..1500 {
            let (value, key) = (value(offset), [offset as u8 % 16]);
            log.append(if offset % 2 == 0 {
                Record::new(&value)
            } else {
                Record::new(&value).key(&key)
            })
            .unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
    });
    check(&log).unwrap();
}

#[test]
fn a_failure_at_any_moment_ends_every_wait() {
    for calls in 0..300 {
        let (disk, options) = simulated();
        let log = options.segment_bytes(1 << 20).background(true).open(DIR).unwrap();
        disk.fail_call(calls);
        let is_broken = |error: Error| {
            assert!(matches!(error.kind(), ErrorKind::Io | ErrorKind::OutcomeUnknown))
        };
        let step = |role: u8| match role % 3 {
            0 => log.append(b"").map(drop),
            1 => log.submit(b"")?.wait_timeout(PATIENCE).expect("nobody woke the ticket").map(drop),
            _ => log.maintain(),
        };
        thread::scope(|scope| {
            for role in 0..8 {
                scope.spawn(move || (0..40).try_for_each(|_| step(role)).unwrap_or_else(is_broken));
            }
        });
    }
}

/// Runs `meanwhile` while each of `count` logs has a worker stuck in a sync.
fn with_hung_logs(count: usize, meanwhile: impl FnOnce()) {
    let (gate, (arrived, has_arrived)) = (Arc::new(RwLock::new(())), mpsc::channel());
    let open = |_| {
        let (gate, arrived) = (gate.clone(), arrived.clone());
        let options = hooked(&SimDisk::new(1), move |call, path| {
            let is_worker = thread::current().name().is_some_and(|it| it.starts_with("tidelog-"));
            if is_worker && *call == Call::Sync && path.extension().is_some() {
                let _ = arrived.send(());
                drop(gate.read());
            }
            Ok(())
        });
        options.background(true).open(DIR).unwrap()
    };
    let logs: Vec<_> = (0..count).map(open).collect();
    // It is dropped before the logs, whose close waits for their syncs.
    let _shut = gate.write().unwrap();
    logs.iter().for_each(|log| drop(log.submit(b"").unwrap()));
    (0..count).for_each(|_| has_arrived.recv_timeout(PATIENCE).unwrap());
    meanwhile();
}

#[test]
fn logs_on_hung_disks_hold_up_no_other_log() {
    with_hung_logs(50, || {
        let (dir, options) = real();
        let mode = SyncMode::Interval(Duration::from_millis(5));
        let log = options.sync_mode(mode).open(&dir).unwrap();
        log.submit(b"").unwrap().wait_timeout(PATIENCE).unwrap().unwrap();
        log.append(b"").unwrap();
        eventually(|| log.high_watermark() == Offset(2));
        log.close().unwrap();
    });
}

#[test]
fn a_log_that_nothing_changes_still_expires() {
    let (dir, options) = real();
    let rule = Retention::new().max_age(Duration::from_millis(1200));
    let log = filled(&options.retention(rule), &dir, 1);
    eventually(|| log.first_offset() == Offset(1));
}

/// The signals that a thread blocks, with bit 0 for signal 1.
#[cfg(target_os = "linux")]
fn blocked_signals(task: &std::path::Path) -> Option<u64> {
    let status = std::fs::read_to_string(task.join("status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

#[cfg(target_os = "linux")]
#[test]
fn the_threads_of_a_log_take_none_of_the_signals_of_their_host() {
    let own = || blocked_signals("/proc/thread-self".as_ref()).unwrap();
    let blocks = |mask: u64, signal: i32| mask >> (signal - 1) & 1 == 1;
    let (before, (dir, options)) = (own(), real());
    let _log = options.retention(Retention::new().max_bytes(1 << 20)).open(&dir).unwrap();
    let mut masks = vec![spawn_thread("probe", own).unwrap().join().unwrap()];
    assert_eq!(own(), before);
    let has_seen_three = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten().map(|it| it.path());
        let ours = tasks.filter(|task| {
            std::fs::read_to_string(task.join("comm")).is_ok_and(|it| it.starts_with("tidelog-"))
        });
        masks.truncate(1);
        masks.extend(ours.filter_map(|task| blocked_signals(&task)).filter(|&mask| mask != 0));
        masks.len() > 3
    };
    with_hung_logs(2, || eventually(has_seen_three));
    let asynchronous = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGRTMAX()];
    assert!(masks.iter().all(|&mask| asynchronous.iter().all(|&signal| blocks(mask, signal))));
    assert!(!blocks(masks[0], libc::SIGSEGV) && !blocks(masks[0], libc::SIGBUS));
}
