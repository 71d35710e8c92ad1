//! Hundreds of logs in one process. This is one test in a program of its own, since it counts the
//! whole process's threads and lowers its limit on descriptors.

// It counts through /proc.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use log_segment::disk::{Disk, OsDisk};
use log_segment::{ErrorKind, Log, Offset, Options, SyncMode, repair};

const LOGS: usize = 300;
/// Long enough for any machine. No passing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn has_segment_open(log: &Log) -> bool {
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let mut files = files.filter_map(|it| fs::read_link(it.path()).ok());
    files.any(|path| path.starts_with(log.path()) && path.extension() == Some("log".as_ref()))
}

/// Sets the soft limit, and returns what it was.
fn limit_descriptors(count: usize) -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to one `rlimit`.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) }, 0);
    let former = std::mem::replace(&mut limit.rlim_cur, count as _);
    // SAFETY: as above.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    former as usize
}

/// Whether `dir` is on ext4, xfs, btrfs or tmpfs, where a lock on a file needs no descriptor.
fn maps_keep_locks(dir: &Path) -> bool {
    let dir = fs::File::open(dir).unwrap();
    // SAFETY: `statfs` is plain integers, the descriptor is open, and the pointer is to one of
    // them.
    let kind = unsafe {
        let mut stats: libc::statfs = std::mem::zeroed();
        libc::fstatfs(std::os::fd::AsRawFd::as_raw_fd(&dir), &raw mut stats);
        stats.f_type as u32
    };
    !cfg!(tidelog_portable) && [0xEF53, 0x5846_5342, 0x9123_683E, 0x0102_1994].contains(&kind)
}

fn submit(log: &Log, value: &[u8]) {
    log.submit(value).unwrap().wait_timeout(PATIENCE).unwrap().unwrap();
}

fn values(log: &Log) -> Vec<Vec<u8>> {
    log.read(..).unwrap().map(|entry| entry.unwrap().value().unwrap().to_vec()).collect()
}

/// Uses the other logs until the file cache has closed the files of `log`.
fn evict(log: &Log, others: &[Log]) {
    let mut others = others.iter().cycle();
    eventually(|| {
        others.next().unwrap().append(b"more").unwrap();
        !has_segment_open(log)
    });
}

fn an_idle_log_keeps_other_writers_out(log: &Log) {
    let dir = log.path();
    // These two are all that the first release looks at.
    assert!(["lock", "marks"].iter().all(|it| OsDisk.try_lock(&dir.join(it)).unwrap().is_none()));
    ["lock", "marks"].iter().for_each(|name| fs::remove_file(dir.join(name)).unwrap());
    let repaired = repair(dir, None, true, &Options::new());
    assert_eq!(repaired.unwrap_err().kind(), ErrorKind::Locked);
    assert!(log.append(b"").unwrap_err().to_string().contains("marks"));
}

fn an_idle_log_notices_that_its_segment_was_replaced(log: &Log) {
    let segment = log.path().join(&log.stats().unwrap().segments[0].file);
    let bytes = fs::read(&segment).unwrap();
    fs::remove_file(&segment).unwrap();
    fs::write(&segment, bytes).unwrap();
    let error = log.append(b"").unwrap_err();
    assert!(error.to_string().contains(segment.to_str().unwrap()), "{error}");
}

fn an_idle_log_outlives_a_lack_of_descriptors(log: &Log) {
    let limit = limit_descriptors(0);
    assert_eq!(log.append(b"refused").unwrap_err().os_error(), Some(libc::EMFILE));
    limit_descriptors(limit);
    assert_eq!(log.append(b"third").unwrap(), Offset(2));
}

fn a_log_with_unsynced_entries_keeps_all_that_its_sync_needs(dir: &Path, logs: &[Log]) {
    let log = Options::new().sync_mode(SyncMode::Manual).open(dir).unwrap();
    log.append(b"unsynced").unwrap();
    // By then the cache has come past this log too.
    for _ in 0..2 {
        logs[0].append(b"more").unwrap();
        evict(&logs[0], &logs[1..]);
    }
    let limit = limit_descriptors(0);
    let synced = log.sync();
    limit_descriptors(limit);
    synced.unwrap();
}

fn an_idle_log_can_be_rolled_and_trimmed(log: &Log) {
    log.trim_before(2).unwrap();
    log.append(b"third").unwrap();
    assert_eq!(values(log), [b"third"]);
}

fn an_idle_log_can_be_closed_and_opened_again(log: &Log) {
    let stats = log.stats().unwrap();
    log.close().unwrap();
    assert_eq!(log.path().join(&stats.segments[0].file).metadata().unwrap().len(), stats.bytes);
    assert_eq!(values(&Log::open(log.path()).unwrap()).len(), 2);
}

fn a_forked_child_has_workers_of_its_own_and_none_of_the_locks(root: &Path) {
    // SAFETY: the child uses only this library and the allocator, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = std::panic::catch_unwind(|| {
            assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("/lock\n"));
            submit(&Log::open(root.join("child")).unwrap(), b"child");
        });
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to one integer.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn logs_share_their_threads_and_open_files() {
    let root = tempfile::tempdir().unwrap();
    let (own_threads, own_descriptors) = (threads(), descriptors());
    limit_descriptors(own_descriptors + LOGS * if maps_keep_locks(root.path()) { 2 } else { 5 });
    let open = |number: usize| {
        let log = Log::open(root.path().join(number.to_string())).unwrap();
        submit(&log, b"first");
        log
    };
    let logs: Vec<_> = (0..LOGS).map(open).collect();
    logs.iter().for_each(|log| submit(log, b"second"));
    logs.iter().for_each(|log| assert_eq!(values(log), [&b"first"[..], b"second"]));
    eventually(|| threads() <= own_threads + 2);

    let checks = [
        an_idle_log_outlives_a_lack_of_descriptors,
        an_idle_log_keeps_other_writers_out,
        an_idle_log_notices_that_its_segment_was_replaced,
        an_idle_log_can_be_rolled_and_trimmed,
        an_idle_log_can_be_closed_and_opened_again,
    ];
    let (others, chosen) = logs.split_at(LOGS - checks.len());
    for (check, log) in checks.iter().zip(chosen) {
        evict(log, others);
        check(log);
    }
    a_log_with_unsynced_entries_keeps_all_that_its_sync_needs(&root.path().join("lazy"), others);
    a_forked_child_has_workers_of_its_own_and_none_of_the_locks(root.path());

    drop(logs);
    assert_eq!(descriptors(), own_descriptors);
    // A thread that has been joined can still be listed for a moment.
    eventually(|| threads() == own_threads);
}
