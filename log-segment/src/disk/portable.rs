//! The items of `linux/` with POSIX calls alone, for macOS. `make test-portable` tests them.
//!
//! POSIX cannot tell whether another process has a file open or mapped. So no file is ever written
//! over, shrunk or given a hole once it is dropped or trimmed: it is only removed.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::MmapOptions;

use super::Lock;
use super::os::{FileId, id_of};

/// The errors by which a device, or a file system's own checksum, refuses the bytes of a read.
pub const MEDIA_ERRORS: &[i32] = &[libc::EIO, libc::EBADMSG];

/// The file at `path`, and its size.
pub fn id_and_size(path: &Path) -> io::Result<(FileId, u64)> {
    fs::metadata(path).map(|it| (id_of(&it), it.len()))
}

/// Nothing but a descriptor is known to keep a lock.
pub fn keep_lock(_file: &File) -> Option<Lock> {
    None
}

/// Any file system: nothing is assumed of it.
#[derive(Clone, Copy, Debug)]
pub struct FileSystem;

impl FileSystem {
    pub fn of(_file: &File) -> Self {
        Self
    }

    pub fn orders_names(self) -> bool {
        false
    }

    /// Grows the file by writing zeros. Merely setting its length would take no room, and a full
    /// disk would then fail the write of a batch that already has its offsets.
    pub fn allocate(self, file: &File, range: Range<u64>) -> io::Result<()> {
        static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
        // What the file already has may hold entries, even within `range`.
        let size = file.metadata()?.len();
        let written = (size..range.end).step_by(ZEROS.len()).try_for_each(|position| {
            let length = (range.end - position).min(ZEROS.len() as u64);
            file.write_all_at(&ZEROS[..length as usize], position)
        });
        // The last of the disk's room must not go to a step that failed.
        written.inspect_err(|_| _ = file.set_len(size))
    }

    pub fn start_writeback(self, _file: &File, _range: Range<u64>) {}

    /// Drops the cached pages from `position` on, after writing those that have yet to be written.
    pub fn evict(self, file: &File, position: u64) {
        // SAFETY: the call takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let start = position - position % page;
        if let Ok(map) = MmapOptions::new().offset(start).map_raw_read_only(file) {
            let flags = libc::MS_SYNC | libc::MS_INVALIDATE;
            // SAFETY: the range is that of a live map, which starts at a page and is never read.
            unsafe { libc::msync(map.as_mut_ptr().cast(), map.len(), flags) };
        }
    }

    pub fn is_alone(self, _file: &File, _names: u64) -> bool {
        false
    }

    /// Nobody needs to know of a map, since nobody punches holes.
    pub fn announce_map(self, _file: &File) -> bool {
        true
    }

    pub fn punch_hole(self, _file: &File, _range: Range<u64>, _is_mapped: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
