//! The bare disk: a loop of write and `fdatasync` of the values alone, in each way that may be best.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const PAGE: usize = 4096;
const NEW_BYTES: usize = 4 << 30;
const REUSED_BYTES: usize = 32 << 20;

pub struct Bare {
    pub name: &'static str,
    is_direct: bool,
    /// Whether it goes round and round over blocks that were written before.
    pub reuses: bool,
}

pub const SETTINGS: [Bare; 4] = [
    Bare { name: "disk, new blocks", is_direct: false, reuses: false },
    Bare { name: "disk, new blocks, O_DIRECT", is_direct: true, reuses: false },
    Bare { name: "disk, written blocks", is_direct: false, reuses: true },
    Bare { name: "disk, written blocks, O_DIRECT", is_direct: true, reuses: true },
];

impl Bare {
    pub fn open(&self, dir: &Path, bytes: usize) -> File {
        let path = dir.join("bare");
        let file = File::create(&path).unwrap();
        if self.reuses {
            // The cache then holds pages of the size that suits the writes.
            let zeros = vec![0; bytes.next_multiple_of(PAGE)];
            let positions = (0..REUSED_BYTES).step_by(zeros.len());
            positions.for_each(|at| file.write_all_at(&zeros, at as u64).unwrap());
        } else {
            // SAFETY: the descriptor is open.
            assert_eq!(unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, NEW_BYTES as i64) }, 0);
        }
        file.sync_all().unwrap();
        if self.is_direct {
            crate::hooks::evict(dir);
        }
        File::options()
            .write(true)
            .custom_flags(if self.is_direct { libc::O_DIRECT } else { 0 })
            .open(path)
            .unwrap()
    }

    pub fn writes_per_second(&self, file: &File, bytes: usize, time: Duration) -> f64 {
        let mut memory = vec![0; bytes + 3 * PAGE];
        fastrand::Rng::with_seed(1).fill(&mut memory);
        let aligned = &memory[memory.as_ptr().align_offset(PAGE)..];
        let unit = if self.is_direct { PAGE } else { 1 };
        let room = if self.reuses { REUSED_BYTES } else { NEW_BYTES } - bytes - PAGE;
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < time {
            let position = count * bytes % room;
            let (from, to) = (position / unit * unit, (position + bytes).next_multiple_of(unit));
            file.write_all_at(&aligned[..to - from], from as u64).unwrap();
            file.sync_data().unwrap();
            count += 1;
        }
        count as f64 / start.elapsed().as_secs_f64()
    }
}

/// The bytes a second of large writes that start for the device at once, with one sync at the end.
pub fn streamed_per_second(dir: &Path, time: Duration) -> f64 {
    let mut chunk = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut chunk);
    let file = SETTINGS[0].open(dir, chunk.len());
    let (start, mut position, length) = (Instant::now(), 0, chunk.len() as i64);
    while start.elapsed() < time {
        file.write_all_at(&chunk, position as u64).unwrap();
        // SAFETY: the descriptor is open.
        unsafe {
            libc::sync_file_range(file.as_raw_fd(), position, length, libc::SYNC_FILE_RANGE_WRITE)
        };
        position += length;
    }
    file.sync_data().unwrap();
    position as f64 / start.elapsed().as_secs_f64()
}
