//! What a process or a directory takes of the machine.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A number in the kernel's status of a process, such as `VmRSS:` in KiB. `None` once that has ended.
pub fn status_field(process: u32, name: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.trim_end_matches("kB").trim().parse().ok()
}

/// How many files and sockets a process has open.
pub fn descriptors(process: u32) -> usize {
    std::fs::read_dir(format!("/proc/{process}/fd")).map_or(0, Iterator::count)
}

/// The processor time of a process and all its threads, in hundredths of a second.
pub fn cpu_ticks(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    after_name.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum()
}

/// The blocks that a file or a whole directory takes.
pub fn disk_bytes(path: &Path) -> u64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten();
    let own = path.metadata().map_or(0, |it| it.blocks() * 512);
    own + inside.map(|it| disk_bytes(&it.path())).sum::<u64>()
}
