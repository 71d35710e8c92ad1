//! The right to change a directory. It ends when the log is closed, when a write fails and what the
//! disk holds is no longer known, or when the log's files are taken away.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::cached_file::{CachedFile, ClosedFile};
use crate::dir::{Dir, File, poll};
use crate::disk::Lock;
use crate::disk::fork::ForkGuard;
use crate::format::{LOCK, MARKS};
use crate::locks::Mutex;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct WriterLock {
    pub dir: Dir,
    locks: Mutex<Vec<Lock>>,
    /// The marks, from recovery until the close. The writer never replaces that file, so while it
    /// is in place, the directory's path still leads to this log.
    anchor: Mutex<Option<CachedFile>>,
    failure: OnceLock<Error>,
    generations: AtomicU64,
    process: ForkGuard,
}

impl WriterLock {
    /// Shuts out every other writer. Nothing in the directory may be changed before this.
    pub fn take(dir: &Dir, timeout: Duration) -> Result<Arc<Self>> {
        let attempt = || {
            if dir.in_family {
                return Ok(Some(vec![Box::new(()) as Lock]));
            }
            let Some(file) = dir.lock(LOCK, Duration::ZERO)? else { return Ok(None) };
            // The lock file may have been deleted under a running writer. That writer still holds
            // the directory, or the marks if it is of the first release.
            let Some(directory) = dir.lock_itself()? else { return Ok(None) };
            let Some(family) = crate::family::lock_around(dir)? else { return Ok(None) };
            // Locks are released from the front, and the lock file must go last.
            Ok((!dir.is_locked(MARKS)?).then(|| vec![family, directory, file]))
        };
        let locks = poll(timeout, attempt)?.ok_or_else(|| locked(dir))?;
        Ok(Arc::new(Self {
            dir: dir.clone(),
            locks: Mutex::new(locks),
            anchor: Mutex::default(),
            failure: OnceLock::new(),
            generations: AtomicU64::new(1),
            process: ForkGuard::new(),
        }))
    }

    /// Tells readers in other processes that the marks are kept up to date. It comes after
    /// recovery, since until then the marks may lag behind what was acknowledged.
    pub fn lock_marks(&self) -> Result<()> {
        // A family holds only replicas, whose readers stop at the recorded mark in any case.
        if self.dir.in_family {
            return Ok(());
        }
        let lock = self.dir.lock(MARKS, Duration::ZERO)?.ok_or_else(|| locked(&self.dir))?;
        self.locks.lock().insert(0, lock);
        Ok(())
    }

    pub fn anchor_to(&self, marks: File) {
        *self.anchor.lock() = Some(CachedFile::Open(marks));
    }

    /// Fails the log if its directory or its marks have been deleted, moved or replaced.
    pub fn check_directory(&self) -> Result<()> {
        match &*self.anchor.lock() {
            Some(CachedFile::Open(marks)) => self.check_in_place(marks, 0),
            Some(CachedFile::Closed(marks)) => self.find(marks).map(drop),
            None => Ok(()),
        }
    }

    /// Closes the anchor for the file cache, and says whether it could.
    pub fn close_anchor(&self) -> bool {
        self.anchor.try_lock().is_some_and(|mut it| it.as_mut().is_none_or(CachedFile::close))
    }

    /// Opens a file that the file cache has closed. Fails the log if it is no longer in place.
    pub fn reopen(&self, closed: &ClosedFile) -> Result<File> {
        self.find(closed).inspect(|_| self.dir.cache.note_open())
    }

    fn find(&self, closed: &ClosedFile) -> Result<File> {
        closed.reopen(&self.dir)?.inspect_err(|error| _ = self.fail(error))
    }

    /// Fails the log unless `file` still has its name and `min_size` bytes. The error is for a
    /// caller that has written nothing yet.
    pub fn check_in_place(&self, file: &File, min_size: u64) -> Result<()> {
        file.check_in_place(min_size).inspect_err(|error| _ = self.fail(error))
    }

    pub fn release(&self) {
        *self.anchor.lock() = None;
        self.locks.lock().clear();
    }

    /// Creates or removes files, unless the directory may be someone else's by now.
    pub fn while_held<T>(&self, change: impl FnOnce(&Dir) -> Result<T>) -> Result<T> {
        self.process.check()?;
        let locks = self.locks.lock();
        if locks.is_empty() {
            return Err(Error::closed());
        }
        self.check_directory()?;
        change(&self.dir)
    }

    /// Refuses all writes from now on, and makes the error for those under way.
    pub fn fail(&self, cause: &Error) -> Error {
        if self.failure.set(cause.clone()).is_ok() {
            tracing::error!("the log takes no more writes until it is reopened: {cause}");
        }
        cause.leading_to(ErrorKind::OutcomeUnknown, "the write may or may not have been stored")
    }

    /// Fails the log unless the disk was merely full, which leaves it as it was.
    pub fn fail_unless_full(&self, cause: Error) -> Error {
        if cause.kind() == ErrorKind::Full { cause } else { self.fail(&cause) }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        let refusal = "the log must be reopened after a failed write";
        self.failure().map_or(Ok(()), |cause| Err(cause.leading_to(ErrorKind::Io, refusal)))
    }

    /// No file has this generation or a later one.
    pub fn next_generation(&self) -> u64 {
        self.generations.load(Ordering::Relaxed)
    }

    pub fn take_generation(&self) -> u64 {
        self.generations.fetch_add(1, Ordering::Relaxed)
    }

    pub fn skip_generations_below(&self, generation: u64) {
        self.generations.fetch_max(generation, Ordering::Relaxed);
    }
}

fn locked(dir: &Dir) -> Error {
    let message = format!("{:?} is locked by another writer: stop it, or only read", dir.path);
    Error::new(ErrorKind::Locked, message)
}
