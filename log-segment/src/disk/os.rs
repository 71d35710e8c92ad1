//! The operating system's disk.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw};

use super::file_system::FileSystem;
use super::lock::{self, try_set};
use super::status::{FileId, id_and_size, id_of};
use super::{Access, Disk, DiskFile, FileIdentity, Lock, PAGE, millis, owner};
use crate::locks::Mutex;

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
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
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
        lock::try_lock_file(path)
    }

    fn try_lock_dir(&self, dir: &Path) -> io::Result<Option<Lock>> {
        lock::try_lock_dir(dir)
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        lock::is_held(path)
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

    fn sync_covers_ancestors(&self, dir: &Path) -> bool {
        dir.is_dir() && File::open(dir).is_ok_and(|dir| FileSystem::of(&dir).orders_names())
    }

    fn uses_descriptors(&self) -> bool {
        true
    }
}

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// How many files of [`OsDisk`] the process has open. Locks do not count.
pub(crate) fn open_files() -> usize {
    OPEN_FILES.load(Ordering::Relaxed)
}

/// How many descriptors the process may have.
pub(crate) fn descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: the pointer is to one `rlimit`, which a failed call leaves as it is.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    limit.rlim_cur.try_into().unwrap_or(usize::MAX)
}

#[derive(Debug)]
struct OsFile {
    file: File,
    id: OnceLock<FileId>,
    file_system: OnceLock<FileSystem>,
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

impl Drop for OsFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

impl OsFile {
    fn file_system(&self) -> FileSystem {
        *self.file_system.get_or_init(|| FileSystem::of(&self.file))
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

    /// Whether the file has this many names, and no other handle. The kernel grants a write lease
    /// only then, and a map counts as a handle.
    fn is_alone(&self, names: u64) -> bool {
        /// The libc crate lacks it.
        const F_SETSIG: libc::c_int = 10;
        let set = |command, value: libc::c_int| {
            // SAFETY: the descriptor is open, and these commands take an integer.
            unsafe { libc::fcntl(self.file.as_raw_fd(), command, value) == 0 }
        };
        self.file_system().leases_count_maps()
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
        if self.file_system() != FileSystem::Btrfs {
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

    /// A deleted file's inode is soon used again, so the time of its creation goes in too.
    fn identity(&self) -> Option<FileIdentity> {
        let metadata = self.file.metadata().ok()?;
        let created = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some([metadata.dev(), metadata.ino(), created.as_nanos() as u64])
    }

    /// The first write to an allocated block changes the file's metadata, and its sync must then
    /// go through the journal. Writing zeros pays that once for many small appends.
    fn prepare(&self, range: Range<u64>) {
        // Larger writes would make the cache use large pages, and each sync would write a whole
        // one.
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
        if !self.file_system().maps_keep_locks() {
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
            // This lock shows every process that the file is mapped, for as long as the map lives.
            if self.file_system().maps_keep_locks() && !try_set(&self.file, libc::F_RDLCK).ok()? {
                return None;
            }
            let room = size.checked_next_power_of_two()?.max(1 << 20);
            let map = MmapOptions::new().len(room).map_raw_read_only(&self.file).ok()?;
            mapped.map = Some(Arc::new(map));
        }
        Some(Bytes::from_owner(Prefix(mapped.map.clone()?, size)))
    }
}
