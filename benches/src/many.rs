//! What thousands of open logs cost one process: threads, descriptors, memory and time at rest.

use std::time::{Duration, Instant};

use log_segment::Log;

use crate::Run;
use crate::report::{Report, Table};

const LOGS: usize = 5000;
const DESCRIPTOR_LIMIT: u64 = 12_000;
/// By now the last marks are synced, and the workers that synced them have ended.
const SETTLE: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_secs(10);

pub fn run(run: &Run, report: &mut Report) {
    if !run.wants("M5") {
        return;
    }
    let about = format!("{LOGS} logs, each written once, under {DESCRIPTOR_LIMIT} descriptors");
    let (mut table, dir) = (Table::new("M5", &about, "count"), run.scratch());
    let former_limit = set_descriptor_limit(DESCRIPTOR_LIMIT);
    let (threads, descriptors, memory) = (count("task"), count("fd"), resident_kib());

    let (start, mut most_threads) = (Instant::now(), threads);
    let open = |number: usize| {
        let log = Log::open(dir.path().join(number.to_string())).unwrap();
        log.append(&[7; 100]).unwrap();
        most_threads = most_threads.max(count("task"));
        log
    };
    let logs: Vec<_> = (0..LOGS).map(open).collect();
    table.add("seconds to open and write", start.elapsed().as_secs_f64());
    table.add("threads at most", most_threads - threads);

    std::thread::sleep(SETTLE);
    let before = cpu_time();
    std::thread::sleep(REST);
    table.add("% of a core at rest", 100.0 * (cpu_time() - before).div_duration_f64(REST));
    table.add("threads at rest", count("task") - threads);
    table.add("descriptors at rest", count("fd") - descriptors);
    table.add("KiB of memory for each", (resident_kib() - memory) / LOGS as f64);
    drop(logs);
    set_descriptor_limit(former_limit);
    report.add(table);
}

fn count(what: &str) -> f64 {
    std::fs::read_dir(format!("/proc/self/{what}")).unwrap().count() as f64
}

fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sets the soft limit, or as much of it as the hard one allows, and returns what it was.
fn set_descriptor_limit(count: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    let former = std::mem::replace(&mut limit.rlim_cur, count.min(limit.rlim_max));
    // SAFETY: as above.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) };
    former
}
