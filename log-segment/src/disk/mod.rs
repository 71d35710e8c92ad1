//! Everything that the store asks of the outside world: files, locks, the time and chance.
//!
//! The store assumes no more than this: data is durable once its file is synced, a name is durable
//! once its directory is synced, a rename is atomic, and a crash during a write changes no byte
//! that the write did not change and leaves each aligned 512 bytes that it overwrites old or new.
//! Methods added later will have default bodies.

pub(crate) mod fork;
mod lock;
mod os;
mod owner;
// Both sides have the same items, and nothing outside them is particular to one system.
#[cfg_attr(all(target_os = "linux", not(tidelog_portable)), path = "linux/mod.rs")]
#[cfg_attr(any(not(target_os = "linux"), tidelog_portable), path = "portable.rs")]
mod platform;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub(crate) use fork::PerProcess;
#[doc(hidden)]
pub use fork::Uninherited;
pub use os::OsDisk;
pub(crate) use os::{descriptor_limit, open_files};
pub(crate) use platform::MEDIA_ERRORS;

/// The unit in which the store pads, rereads and frees a file. The system's pages and blocks may be
/// larger, in which case a hole frees a little less.
pub(crate) const PAGE: u64 = 4096;

/// A duration in the unit of [`Disk::now`].
#[inline]
pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// What a file is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// To read a file that exists.
    Read,
    /// To read and write a file that exists.
    Write,
    /// To read and write a new, empty file that replaces any of that name.
    Create,
}

/// A held lock. Dropping it lets go.
pub type Lock = Box<dyn Debug + Send + Sync>;

/// Numbers that tell a file from every other, also from one that is made after it was deleted.
pub type FileIdentity = [u64; 3];

/// A file system, with a clock and a source of chance.
pub trait Disk: Debug + Send + Sync {
    /// Opens a file.
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>>;
    /// The names in a directory, in any order. Names that are not UTF-8 are left out.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Makes one directory, whose parent exists.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    /// Renames a file within its directory, replacing `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file. Handles to it stay usable.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes every create, rename and remove in `dir` durable.
    #[track_caller]
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Locks a file, making it if need be, unless anyone holds it. A lock dies with its process.
    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>>;
    /// Whether anyone holds the lock on a file. It must not disturb [`Self::try_lock`].
    fn is_locked(&self, path: &Path) -> io::Result<bool>;
    /// The room left on the file system of `dir`.
    fn free_bytes(&self, dir: &Path) -> io::Result<u64>;
    /// The wall clock, in Unix milliseconds.
    fn now(&self) -> i64;
    /// A number that nobody could predict.
    fn random(&self) -> u64;

    /// Removes an empty directory. A disk that cannot leaves it.
    fn remove_dir(&self, _dir: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Locks a directory, unless anyone holds it. Unlike a lock on a file in it, this one holds
    /// whatever is deleted from it.
    fn try_lock_dir(&self, _dir: &Path) -> io::Result<Option<Lock>> {
        Ok(Some(Box::new(())))
    }

    /// Gets `dir`, whose parent exists, ready for a copy of the log in `original`, so that the copy
    /// has the same owner and is open to no more users.
    fn prepare_copy(&self, _dir: &Path, _original: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Whether `dir` exists, and syncing it after a change to it also makes durable its own name
    /// and those of the directories above it. If not, the store syncs each of them.
    fn sync_covers_ancestors(&self, _dir: &Path) -> bool {
        false
    }

    /// Whether its files are those of [`OsDisk`], and so count against the process's limit on
    /// descriptors. The store then closes the files of logs that are idle when it has many open.
    fn uses_descriptors(&self) -> bool {
        false
    }
}

/// An open file.
pub trait DiskFile: Debug + Send + Sync {
    /// Fills `buffer`, or as much of it as the file reaches, and says how much that was.
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize>;
    /// Writes all of `bytes`.
    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()>;
    /// Makes the contents and the size durable.
    #[track_caller]
    fn sync(&self) -> io::Result<()>;
    /// The size in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Cuts the file to `size` bytes.
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Grows the file to the end of `range`, with zeros, so that writes there find room.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;

    /// Whether `path` still names this file, and it has at least `min_size` bytes. The store asks
    /// before each write of entries, so this must be cheap.
    fn is_at(&self, _path: &Path, _min_size: u64) -> io::Result<bool> {
        Ok(true)
    }
    /// What a later handle on the same file would give too. A writer keeps a file open unless it
    /// can recognise it by this.
    fn identity(&self) -> Option<FileIdentity> {
        None
    }
    /// Says that small writes will soon fill `range`, which is allocated and holds zeros.
    fn prepare(&self, _range: Range<u64>) {}
    /// Starts writing `range` to the device, so that a later sync has less to do.
    fn start_writeback(&self, _range: Range<u64>) {}
    /// Drops what the cache holds from `position` on, unless it has yet to be written.
    fn evict(&self, _position: u64) {}
    /// Whether this is the only way to the file: nobody in any process has it open or mapped, and
    /// it has no second name. Only then does the store write over a segment that it has dropped.
    fn is_private(&self) -> bool {
        false
    }
    /// Gives the room of `range` back, which then reads as zeros. It fails as
    /// [`ResourceBusy`](io::ErrorKind::ResourceBusy) while any [map](Self::map) of the file lives,
    /// in any process, or the file has a second name.
    fn punch_hole(&self, _range: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// Says that the file has been removed, and that this handle is about to be dropped. It may
    /// take its time to give the room back.
    fn wind_down(&self) {}
    /// The first `size` bytes without a copy, if that can be done. The store never changes or cuts
    /// off bytes that it has asked for here, unless [`Self::is_private`] or [`Self::punch_hole`]
    /// finds that they are let go.
    fn map(&self, _size: u64) -> Option<Bytes> {
        None
    }
}
