//! A log's directory: disk calls whose errors name the file.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::disk::{Access, Disk, DiskFile, Lock, PAGE};
use crate::file_cache::CacheHandle;
use crate::format::{Flaw, MANIFEST, SPARE};
use crate::{Error, ErrorKind, Result};

pub(crate) const RESERVE: &str = "reserve";

/// Room that is given up when the disk is full, so that the log can still be rolled and trimmed.
const RESERVE_BYTES: u64 = 256 << 10;

/// The same, for all the logs of a family together.
const FAMILY_RESERVE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Dir {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
    /// The log's place in the process's cache of open files.
    pub cache: Arc<CacheHandle>,
    /// Whether this process holds the parent as a [`Family`](crate::Family).
    pub in_family: bool,
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Dir {
    /// The path is made absolute, so that the process may change its directory later.
    pub fn new(disk: Arc<dyn Disk>, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)
            .map_err(|error| Error::invalid(format!("{path:?} is no directory name: {error}")))?;
        Ok(Self { disk, path, cache: Arc::default(), in_family: false })
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn child(&self, name: &str) -> Self {
        self.at(self.join(name))
    }

    fn at(&self, path: PathBuf) -> Self {
        Self { disk: self.disk.clone(), path, cache: self.cache.clone(), in_family: false }
    }

    pub fn parent(&self) -> Option<Self> {
        self.path.parent().map(|parent| self.at(parent.to_owned()))
    }

    fn family(&self) -> Option<Self> {
        self.in_family.then(|| self.parent()).flatten()
    }

    /// Makes the directory and its parents. They are durable once the caller has put a file in it
    /// and synced it. Any that exists may have been made by a process that died before it synced,
    /// so the whole path is synced here, unless the caller's sync will see to that.
    pub fn make(&self) -> Result<()> {
        let is_covered = || self.disk.sync_covers_ancestors(&self.path);
        let Some(parent) = self.path.parent().filter(|_| !is_covered()) else { return Ok(()) };
        let parent = self.at(parent.to_owned());
        parent.make()?;
        let made = self.disk.create_dir(&self.path);
        let existed = made.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::AlreadyExists);
        if !existed {
            made.map_err(|error| Error::io("make", &self.path, &error))?;
        }
        if is_covered() {
            return Ok(());
        }
        match parent.sync() {
            // Whoever made it there had rights that we lack, and it is not ours to sync.
            Err(error) if existed && error.os_error() != Some(libc::EIO) => Ok(()),
            synced => synced,
        }
    }

    /// Has a log that is made here take the owner and mode of the one in `original`.
    pub fn prepare_copy(&self, original: &Path) -> Result<()> {
        let Some(parent) = self.path.parent() else { return Ok(()) };
        if self.open(MANIFEST, Access::Read)?.is_some() {
            return Ok(());
        }
        self.at(parent.to_owned()).make()?;
        let prepared = self.disk.prepare_copy(&self.path, original);
        prepared.map_err(|error| Error::io("make", &self.path, &error))
    }

    /// The names in it, in order, or none if it is missing.
    pub fn list(&self) -> Result<Vec<String>> {
        let names = unless_missing(self.disk.list(&self.path));
        let mut names = names.map_err(|e| Error::io("list", &self.path, &e))?.unwrap_or_default();
        names.sort_unstable();
        Ok(names)
    }

    /// `None` if the file is missing.
    pub fn open(&self, name: &str, access: Access) -> Result<Option<File>> {
        self.open_path(self.join(name), access)
    }

    pub fn open_path(&self, path: PathBuf, access: Access) -> Result<Option<File>> {
        let file = unless_missing(self.disk.open(&path, access));
        Ok(file.map_err(|error| Error::io("open", &path, &error))?.map(|raw| File { raw, path }))
    }

    pub fn create(&self, name: &str) -> Result<File> {
        let path = self.join(name);
        let raw = self.disk.open(&path, Access::Create);
        Ok(File { raw: raw.map_err(|error| Error::io("create", &path, &error))?, path })
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.join(from);
        self.disk.rename(&from, &self.join(to)).map_err(|error| Error::io("rename", &from, &error))
    }

    /// Says whether there was such a file.
    pub fn remove(&self, name: &str) -> Result<bool> {
        let path = self.join(name);
        let removed = unless_missing(self.disk.remove(&path));
        Ok(removed.map_err(|error| Error::io("remove", &path, &error))?.is_some())
    }

    /// Removes a file that nothing refers to. If that fails, the next open tries again.
    pub fn discard(&self, name: &str) {
        if let Err(error) = self.remove(name) {
            tracing::warn!("{error}");
        }
    }

    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.disk.sync_dir(&self.path).map_err(|error| Error::io("sync", &self.path, &error))
    }

    /// `None` if someone else held the lock throughout `timeout`.
    pub fn lock(&self, name: &str, timeout: Duration) -> Result<Option<Lock>> {
        let path = self.join(name);
        poll(timeout, || self.disk.try_lock(&path).map_err(|e| Error::io("lock", &path, &e)))
    }

    /// Locks the directory itself. `None` if someone else holds it.
    pub fn lock_itself(&self) -> Result<Option<Lock>> {
        self.disk.try_lock_dir(&self.path).map_err(|error| Error::io("lock", &self.path, &error))
    }

    /// Whether there is such a file, and anyone holds its lock.
    pub fn is_locked(&self, name: &str) -> Result<bool> {
        let path = self.join(name);
        let is_locked = unless_missing(self.disk.is_locked(&path));
        Ok(is_locked.map_err(|error| Error::io("inspect", &path, &error))? == Some(true))
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.disk.free_bytes(&self.path).map_err(|error| Error::io("inspect", &self.path, &error))
    }

    /// `header_bytes` is the size of the next segment's header.
    pub fn keep_reserve(&self, header_bytes: u64) -> Result<()> {
        match self.family() {
            Some(family) => family.keep_reserve_of(FAMILY_RESERVE_BYTES.max(2 * header_bytes)),
            None => self.keep_reserve_of(RESERVE_BYTES + header_bytes / 4096 * 4096),
        }
    }

    fn keep_reserve_of(&self, bytes: u64) -> Result<()> {
        let file = match self.open(RESERVE, Access::Write)? {
            Some(file) => file,
            None => match self.create(RESERVE) {
                // Another log of the family has just made it.
                Err(error) if error.os_error() == Some(libc::EEXIST) => return Ok(()),
                made => made?,
            },
        };
        if file.size()? < bytes { file.allocate(0..bytes) } else { Ok(()) }
    }

    /// Runs `step`, and on a full disk again without the spare, and then without the reserve.
    pub fn with_reserve<T>(&self, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        let family = self.family();
        family
            .as_ref()
            .unwrap_or(self)
            .retry_without(RESERVE, || self.retry_without(SPARE, &mut step))
    }

    /// Runs `step`, and once more without the file `name` if the disk is full.
    pub fn retry_without<T>(&self, name: &str, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        match step() {
            Err(error) if error.kind() == ErrorKind::Full && self.remove(name)? => step(),
            outcome => outcome,
        }
    }
}

/// Repeats `attempt` until it gives something, for `timeout` at most.
pub(crate) fn poll<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let (outcome, left) = (attempt()?, timeout.saturating_sub(start.elapsed()));
        if outcome.is_some() || left.is_zero() {
            return Ok(outcome);
        }
        std::thread::sleep(poll_pause(start).min(left));
    }
}

/// How long to pause between looks at what another process does: the longer the wait, the longer.
pub(crate) fn poll_pause(start: Instant) -> Duration {
    (start.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(20))
}

#[derive(Clone, Debug)]
pub(crate) struct File {
    pub raw: Arc<dyn DiskFile>,
    pub path: PathBuf,
}

impl File {
    fn explain<T>(&self, action: &str, outcome: io::Result<T>) -> Result<T> {
        outcome.map_err(|error| Error::io(action, &self.path, &error))
    }

    /// Up to `length` bytes: fewer where the file ends.
    pub fn read(&self, position: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let read = self.explain("read", self.raw.read_at(position, &mut bytes))?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// As [`Self::read`], with zeros in place of the pages that the device cannot read. It also
    /// gives the position of the first of those.
    pub fn read_past_errors(&self, position: u64, length: usize) -> Result<(Vec<u8>, Option<u64>)> {
        match self.read(position, length) {
            Err(error) if error.is_media_error() => {}
            read => return read.map(|bytes| (bytes, None)),
        }
        // If even the size cannot be read, the whole disk has failed, and no repair would help.
        let end = self.size()?.min(position + length as u64);
        let (mut bytes, mut unreadable, mut next) = (Vec::new(), None, position);
        while next < end {
            let page_end = (next + 1).next_multiple_of(PAGE).min(end);
            match self.read(next, (page_end - next) as usize) {
                Ok(page) => bytes.extend(page),
                Err(error) if error.is_media_error() => _ = unreadable.get_or_insert(next),
                Err(error) => return Err(error),
            }
            bytes.resize((page_end - position) as usize, 0);
            next = page_end;
        }
        // The same goes for a disk that failed as a whole during the loop.
        self.size().map(|_| (bytes, unreadable))
    }

    /// As [`Self::read`]. If the device cannot read some of the bytes, the file is damaged.
    pub fn read_or_damage(&self, position: u64, length: usize) -> Result<Vec<u8>> {
        match self.read_past_errors(position, length)? {
            (bytes, None) => Ok(bytes),
            (_, Some(_)) => Err(Flaw::UNREADABLE.in_file(&self.path)),
        }
    }

    /// As [`Self::read_or_damage`], for the whole file or its first `limit` bytes.
    pub fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        self.read_or_damage(0, self.size()?.min(limit) as usize)
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.explain("write", self.raw.write_at(position, bytes))
    }

    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.explain("sync", self.raw.sync())
    }

    pub fn size(&self) -> Result<u64> {
        self.explain("read", self.raw.size())
    }

    /// Fails unless the file still has its name and at least `min_size` bytes. An open file takes
    /// writes and syncs even after it has been deleted, and nobody would find them.
    pub fn check_in_place(&self, min_size: u64) -> Result<()> {
        let is_in_place = self.explain("inspect", self.raw.is_at(&self.path, min_size))?;
        if is_in_place { Ok(()) } else { Err(displaced(&self.path)) }
    }

    pub fn truncate(&self, size: u64) -> Result<()> {
        self.explain("shorten", self.raw.truncate(size))
    }

    pub fn allocate(&self, range: Range<u64>) -> Result<()> {
        self.explain("grow", self.raw.allocate(range))
    }
}

/// The error for a file that someone took away from its writer.
pub(crate) fn displaced(path: &Path) -> Error {
    let message = format!(
        "{path:?} was deleted, moved, replaced or shortened while the log was open: keep cleaners \
         and log rotation away from its directory"
    );
    Error::new(ErrorKind::Io, message)
}
