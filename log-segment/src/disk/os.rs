//! The operating system's disk. What differs between systems is left to `platform`.

#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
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

use super::platform::{FileSystem, id_and_size};
use super::{Access, Disk, DiskFile, FileIdentity, Lock, lock, millis, owner};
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
            growing: Mutex::default(),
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

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir(dir)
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

/// A device and an inode. No other file gets the same while this one is open.
pub(super) type FileId = (u64, u64);

pub(super) fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

#[derive(Debug)]
struct OsFile {
    file: File,
    id: OnceLock<FileId>,
    file_system: OnceLock<FileSystem>,
    mapped: Mutex<Mapped>,
    /// Two allocations must not overlap: one may set the length, and so undo the other's growth.
    growing: Mutex<()>,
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

    /// On macOS the standard library syncs with `F_FULLFSYNC`, which empties the drive's cache too.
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
        let _growing = self.growing.lock();
        self.file_system().allocate(&self.file, range)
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
        self.file_system().start_writeback(&self.file, range);
    }

    fn evict(&self, position: u64) {
        self.file_system().evict(&self.file, position);
    }

    fn is_private(&self) -> bool {
        self.file_system().is_alone(&self.file, 1)
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        // Held throughout, so that this handle makes no map meanwhile.
        let mapped = self.mapped.lock();
        self.file_system().punch_hole(&self.file, range, mapped.map.is_some())
    }

    /// Where freed blocks are discarded, freeing a whole segment stalls every sync on the device.
    fn wind_down(&self) {
        const STEP: u64 = 1 << 20;
        let size =
            self.size().ok().filter(|_| self.file_system().is_alone(&self.file, 0)).unwrap_or(0);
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
            if !self.file_system().announce_map(&self.file) {
                return None;
            }
            let room = size.checked_next_power_of_two()?.max(1 << 20);
            let map = MmapOptions::new().len(room).map_raw_read_only(&self.file).ok()?;
            mapped.map = Some(Arc::new(map));
        }
        Some(Bytes::from_owner(Prefix(mapped.map.clone()?, size)))
    }
}
