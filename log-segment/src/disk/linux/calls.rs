//! Allocating, freeing and caching a file's blocks, and finding out who else uses them. Each call
//! does only what the file's file system is known to get right.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use super::FileSystem;
use crate::disk::PAGE;
use crate::disk::lock::{Mode, try_set};

impl FileSystem {
    /// Grows the file to the end of `range`, with room for writes there.
    pub fn allocate(self, file: &File, range: Range<u64>) -> io::Result<()> {
        /// For the pages that every sync writes anew, and for a trim.
        const SLACK: u64 = 128 << 10;
        if self != Self::Btrfs {
            return grow(file, range);
        }
        // btrfs copies an append that starts within a written page to new blocks, whatever has been
        // allocated. So it must have that room a second time, which a trial allocation shows.
        let size = file.metadata()?.len();
        let (end, growth) = (size.max(range.end), range.end.saturating_sub(size));
        let trial = end.next_multiple_of(PAGE)..end + growth + SLACK;
        let outcome = grow(file, range).and_then(|()| grow(file, trial));
        file.set_len(if outcome.is_ok() { end } else { size }).and(outcome)
    }

    pub fn start_writeback(self, file: &File, range: Range<u64>) {
        let (start, length) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the descriptor is open, and the call takes no pointer. Without the wait flags it
        // leaves any write error for the next sync to report.
        unsafe {
            libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE)
        };
    }

    /// Drops the cached pages from `position` on, unless they have yet to be written.
    pub fn evict(self, file: &File, position: u64) {
        // SAFETY: the call takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        // Only what lies wholly in the range is dropped, and the cache holds a file in pieces of up
        // to one huge page: as many pages as a page has room for pointers.
        let huge_page = page * (page / size_of::<usize>() as u64);
        let start = (position - position % huge_page) as _;
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), start, 0, libc::POSIX_FADV_DONTNEED) };
    }

    /// Whether the file has this many names, and no other handle. The kernel grants a write lease
    /// only then, and a map counts as a handle.
    pub fn is_alone(self, file: &File, names: u64) -> bool {
        /// The libc crate lacks it.
        const F_SETSIG: libc::c_int = 10;
        let set = |command, value: libc::c_int| {
            // SAFETY: the descriptor is open, and these commands take an integer.
            unsafe { libc::fcntl(file.as_raw_fd(), command, value) == 0 }
        };
        self.leases_count_maps()
            && file.metadata().is_ok_and(|file| file.nlink() == names)
            // An open in the instant of the lease raises a signal. SIGIO would end the process.
            && set(F_SETSIG, libc::SIGURG)
            && set(libc::F_SETLEASE, libc::F_WRLCK)
            && set(libc::F_SETLEASE, libc::F_UNLCK)
    }

    /// Shows every process that the file is mapped, for as long as any map through this handle
    /// lives. `false` if it must not be mapped now, since a hole is being punched.
    pub fn announce_map(self, file: &File) -> bool {
        !self.maps_keep_locks() || try_set(file, Mode::Shared).unwrap_or(false)
    }

    /// Frees `range`, unless the file is mapped or has a second name. `is_mapped` tells of maps
    /// through this handle, whose lock would not stand in its own way.
    pub fn punch_hole(self, file: &File, range: Range<u64>, is_mapped: bool) -> io::Result<()> {
        if !self.maps_keep_locks() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if is_mapped || file.metadata()?.nlink() > 1 || !try_set(file, Mode::Exclusive)? {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let (start, length) = (range.start as _, (range.end - range.start) as _);
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open, and the call takes no pointer. The lock shows that no map
        // of these bytes lives, and keeps new ones from being made.
        let outcome = match unsafe { libc::fallocate(file.as_raw_fd(), mode, start, length) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        try_set(file, Mode::Unlocked).and(outcome)
    }
}

fn grow(file: &File, range: Range<u64>) -> io::Result<()> {
    let (start, length) = (range.start as _, (range.end - range.start) as _);
    loop {
        // SAFETY: the descriptor is open, and the call takes no pointer.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), start, length) } {
            0 => return Ok(()),
            libc::EINTR => {}
            // The file system cannot promise room. Writes will find out.
            libc::EOPNOTSUPP => return file.set_len(file.metadata()?.len().max(range.end)),
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
}
