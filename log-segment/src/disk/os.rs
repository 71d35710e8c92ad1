//! The operating system's disk.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw};

use super::lock::{FileLock, try_set};
use super::status::{FileId, id_and_size, id_of};
use super::{Access, Disk, DiskFile, Lock, owner};
use crate::dir::PAGE;
use crate::locks::Mutex;
use crate::options::millis;

/// The real file system and clock. New files take the owner and mode of the log that they join.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsDisk;

impl Disk for OsDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let file = match access {
            Access::Create => match owner::create_file(path) {
                // Someone may still have the old file open, so it is replaced, never emptied.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    fs::remove_file(path)?;
                    owner::create_file(path)?
                }
                created => created?,
            },
            _ => File::options().read(true).write(access == Access::Write).open(path)?,
        };
        Ok(Arc::new(OsFile {
            file,
            id: OnceLock::new(),
            file_system: OnceLock::new(),
            mapped: Mutex::default(),
        }))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().into_string().ok()));
        names.filter_map(Result::transpose).collect()
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        owner::create_dir(dir)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        Ok(FileLock::try_new(path)?.map(|lock| Box::new(lock) as Lock))
    }

    fn try_lock_dir(&self, dir: &Path) -> io::Result<Option<Lock>> {
        Ok(FileLock::try_on_dir(dir)?.map(|lock| Box::new(lock) as Lock))
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        FileLock::is_held(path)
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields are narrower on some targets")]
    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        let dir = File::open(dir)?;
        // SAFETY: `statvfs` is plain integers.
        let mut stats: libc::statvfs = unsafe { std::mem::zeroed() };
        // SAFETY: the descriptor is open, and the pointer is to one `statvfs`.
        if unsafe { libc::fstatvfs(dir.as_raw_fd(), &raw mut stats) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((stats.f_bavail as u64).saturating_mul(stats.f_frsize as u64))
    }

    fn now(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, millis)
    }

    fn random(&self) -> u64 {
        // A forked child has its parent's hash keys, so the process id goes in too.
        RandomState::new().hash_one((std::process::id(), SystemTime::now()))
    }

    fn prepare_copy(&self, dir: &Path, original: &Path) -> io::Result<()> {
        owner::prepare_copy(dir, original)
    }

    /// These two commit changes to names in the order in which they were made.
    fn sync_covers_ancestors(&self, dir: &Path) -> bool {
        dir.is_dir()
            && File::open(dir).is_ok_and(|dir| matches!(file_system(&dir), Some(EXT4 | XFS)))
    }
}

const EXT4: u32 = 0xEF53;
const XFS: u32 = 0x5846_5342;
const BTRFS: u32 = 0x9123_683E;
const TMPFS: u32 = 0x0102_1994;

/// The magic number of the file system that `file` is on.
fn file_system(file: &File) -> Option<u32> {
    // SAFETY: `statfs` is plain integers.
    let mut stats: libc::statfs = unsafe { std::mem::zeroed() };
    // SAFETY: the descriptor is open, and the pointer is to one `statfs`.
    let is_known = unsafe { libc::fstatfs(file.as_raw_fd(), &raw mut stats) } == 0;
    is_known.then_some(stats.f_type as u32)
}

#[derive(Debug)]
struct OsFile {
    file: File,
    id: OnceLock<FileId>,
    file_system: OnceLock<Option<u32>>,
    mapped: Mutex<Mapped>,
}

#[derive(Debug, Default)]
struct Mapped {
    /// It reaches past the end of the file, so that a growing file is seldom mapped anew.
    map: Option<Arc<MmapRaw>>,
    /// The file has been seen to be this long.
    size: u64,
}

/// The start of a map, all of which lies within the file.
struct Prefix(Arc<MmapRaw>, usize);

impl AsRef<[u8]> for Prefix {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `map` checked that the mapping and the file are this long, and the store never
        // changes or cuts off bytes that it has mapped. The `Arc` keeps the mapping alive.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.1) }
    }
}

impl OsFile {
    fn file_system(&self) -> Option<u32> {
        *self.file_system.get_or_init(|| file_system(&self.file))
    }

    fn grow(&self, range: Range<u64>) -> io::Result<()> {
        let (start, length) = (range.start as _, (range.end - range.start) as _);
        loop {
            // SAFETY: the descriptor is open, and the call takes no pointer.
            match unsafe { libc::posix_fallocate(self.file.as_raw_fd(), start, length) } {
                0 => return Ok(()),
                libc::EINTR => {}
                // The file system cannot promise room. Writes will find out.
                libc::EOPNOTSUPP => return self.truncate(self.size()?.max(range.end)),
                code => return Err(io::Error::from_raw_os_error(code)),
            }
        }
    }

    /// Whether a map is known to keep the locks of the handle that made it. A shared lock then
    /// shows every process that the file is mapped, even after that handle is closed.
    fn maps_keep_locks(&self) -> bool {
        matches!(self.file_system(), Some(EXT4 | XFS | BTRFS | TMPFS))
    }

    /// Whether a lease is known to take maps into account here. On overlayfs, for one, a map holds
    /// the file below, and the lease does not see it.
    fn counts_maps(&self) -> bool {
        matches!(self.file_system(), Some(EXT4 | XFS))
    }

    /// Whether the file has this many names, and no other handle. The kernel grants a write lease
    /// only then, and a map counts as a handle.
    fn is_alone(&self, names: u64) -> bool {
        /// The libc crate lacks it.
        const F_SETSIG: libc::c_int = 10;
        let set = |command, value: libc::c_int| {
            // SAFETY: the descriptor is open, and these commands take an integer.
            unsafe { libc::fcntl(self.file.as_raw_fd(), command, value) == 0 }
        };
        self.counts_maps()
            && self.file.metadata().is_ok_and(|file| file.nlink() == names)
            // An open in the instant of the lease raises a signal. SIGIO would end the process.
            && set(F_SETSIG, libc::SIGURG)
            && set(libc::F_SETLEASE, libc::F_WRLCK)
            && set(libc::F_SETLEASE, libc::F_UNLCK)
    }
}

impl DiskFile for OsFile {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        /// For the pages that every sync writes anew, and for a trim.
        const SLACK: u64 = 128 << 10;
        if self.file_system() != Some(BTRFS) {
            return self.grow(range);
        }
        // btrfs copies an append that starts within a written page to new blocks, whatever has been
        // allocated. So it must have that room a second time, which a trial allocation shows.
        let size = self.size()?;
        let (end, growth) = (size.max(range.end), range.end.saturating_sub(size));
        let trial = end.next_multiple_of(PAGE)..end + growth + SLACK;
        let outcome = self.grow(range).and_then(|()| self.grow(trial));
        self.truncate(if outcome.is_ok() { end } else { size }).and(outcome)
    }

    fn is_at(&self, path: &Path, min_size: u64) -> io::Result<bool> {
        let own = match self.id.get() {
            Some(&id) => id,
            None => self.file.metadata().map(|it| *self.id.get_or_init(|| id_of(&it)))?,
        };
        match id_and_size(path) {
            Ok((id, size)) => Ok(id == own && size >= min_size),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(false),
                // A process that has given up its rights can still ask the file itself.
                io::ErrorKind::PermissionDenied => {
                    self.file.metadata().map(|it| it.nlink() > 0 && it.len() >= min_size)
                }
                _ => Err(error),
            },
        }
    }

    /// The first write to an allocated block changes the file's metadata, and its sync must then
    /// go through the journal. Writing zeros pays that once for many small appends.
    fn prepare(&self, range: Range<u64>) {
        // Larger writes would make the cache use large pages, and each sync would write a whole one.
        static ZEROS: [u8; 4096] = [0; 4096];
        let mut position = range.start;
        while position < range.end {
            let length = (4096 - position % 4096).min(range.end - position);
            if self.file.write_all_at(&ZEROS[..length as usize], position).is_err() {
                return;
            }
            position += length;
        }
    }

    fn start_writeback(&self, range: Range<u64>) {
        let (start, length) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the descriptor is open, and the call takes no pointer. Without the wait flags it
        // leaves any write error for the next sync to report.
        unsafe {
            libc::sync_file_range(self.file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE)
        };
    }

    fn evict(&self, position: u64) {
        // Only pages that lie wholly in the range are dropped, and a page can be this large.
        let start = (position & !((2 << 20) - 1)) as _;
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::posix_fadvise(self.file.as_raw_fd(), start, 0, libc::POSIX_FADV_DONTNEED) };
    }

    fn is_private(&self) -> bool {
        self.is_alone(1)
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        if !self.maps_keep_locks() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // This handle's own lock would not stand in its way.
        let mapped = self.mapped.lock();
        let is_shared = mapped.map.is_some() || self.file.metadata()?.nlink() > 1;
        if is_shared || !try_set(&self.file, libc::F_WRLCK)? {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let (start, length) = (range.start as _, (range.end - range.start) as _);
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open, and the call takes no pointer. The lock shows that no map
        // of these bytes lives, and keeps new ones from being made.
        let outcome = match unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start, length) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        try_set(&self.file, libc::F_UNLCK).and(outcome)
    }

    /// Where freed blocks are discarded, freeing a whole segment stalls every sync on the device.
    fn wind_down(&self) {
        const STEP: u64 = 1 << 20;
        let size = self.size().ok().filter(|_| self.is_alone(0)).unwrap_or(0);
        for steps in (1..size / STEP).rev() {
            let start = Instant::now();
            if self.truncate(steps * STEP).is_err() {
                return;
            }
            std::thread::sleep(start.elapsed());
        }
    }

    fn map(&self, size: u64) -> Option<Bytes> {
        let mut mapped = self.mapped.lock();
        if mapped.size < size {
            mapped.size = self.size().ok().filter(|&actual| actual >= size)?;
        }
        let size = usize::try_from(size).ok()?;
        if mapped.map.as_ref().is_none_or(|map| map.len() < size) {
            if self.maps_keep_locks() && !try_set(&self.file, libc::F_RDLCK).ok()? {
                return None;
            }
            let room = size.checked_next_power_of_two()?.max(1 << 20);
            let map = MmapOptions::new().len(room).map_raw_read_only(&self.file).ok()?;
            mapped.map = Some(Arc::new(map));
        }
        Some(Bytes::from_owner(Prefix(mapped.map.clone()?, size)))
    }
}
