//! File locks that exclude other threads as well as other processes, and die with their process.
//!
//! They are open file description locks, which Linux and macOS both have. Classic POSIX locks would
//! be dropped when anything in the process closed the same file, and `flock` cannot be probed
//! without taking it. A forked child would share these locks and outlive its parent with them, so it
//! closes its copies at once.
//!
//! A process that holds many locks keeps them without descriptors, where the platform can.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::fork::{ForkGuard, Uninherited};
use super::{Lock, owner, platform};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Unlocked,
    Shared,
    Exclusive,
}

/// This many locks are kept by descriptors, which is better while they can be spared: only through
/// a descriptor can a lock be released while a child that is being spawned still shares it.
const MAX_BY_DESCRIPTOR: usize = 48;

static BY_DESCRIPTOR: AtomicUsize = AtomicUsize::new(0);

/// Locks a file, making it if need be. `None` if someone else holds it.
pub(super) fn try_lock_file(path: &Path) -> io::Result<Option<Lock>> {
    let Some(lock) = ByDescriptor::try_new(path)? else { return Ok(None) };
    let is_one_of_many = BY_DESCRIPTOR.load(Ordering::Relaxed) > MAX_BY_DESCRIPTOR;
    let Some(kept) = is_one_of_many.then(|| platform::keep_lock(&lock.file)).flatten() else {
        return Ok(Some(Box::new(lock)));
    };
    lock.close_without_unlocking();
    // A sandbox may name a file system and not behave like it. Nothing relies on the lock yet.
    if is_held(path).unwrap_or(false) {
        return Ok(Some(kept));
    }
    drop(kept);
    Ok(ByDescriptor::try_new(path)?.map(|lock| Box::new(lock) as Lock))
}

/// A directory cannot be opened for writing, so it takes only shared locks. Each contender takes
/// one and then looks for another's: of two that race, at least one gives way.
pub(super) fn try_lock_dir(dir: &Path) -> io::Result<Option<Lock>> {
    let lock = ByDescriptor::new(File::open(dir)?);
    request(&lock.file, libc::F_OFD_SETLK, Mode::Shared)?;
    Ok((!would_block(&lock.file, Mode::Exclusive)?).then(|| Box::new(lock) as Lock))
}

pub(super) fn is_held(path: &Path) -> io::Result<bool> {
    would_block(&File::open(path)?, Mode::Shared)
}

#[derive(Debug)]
struct ByDescriptor {
    file: Uninherited<File>,
    process: ForkGuard,
    unlocks_on_drop: bool,
}

impl ByDescriptor {
    fn new(file: File) -> Self {
        BY_DESCRIPTOR.fetch_add(1, Ordering::Relaxed);
        Self { file: Uninherited::new(file), process: ForkGuard::new(), unlocks_on_drop: true }
    }

    fn try_new(path: &Path) -> io::Result<Option<Self>> {
        let open = || File::options().read(true).write(true).open(path);
        let file = match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match owner::create_file(path)
            {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => open()?,
                created => created?,
            },
            opened => opened?,
        };
        let lock = Self::new(file);
        Ok(try_set(&lock.file, Mode::Exclusive)?.then_some(lock))
    }

    fn close_without_unlocking(mut self) {
        self.unlocks_on_drop = false;
    }
}

impl Drop for ByDescriptor {
    fn drop(&mut self) {
        BY_DESCRIPTOR.fetch_sub(1, Ordering::Relaxed);
        // Closing is not enough: a child that is being spawned may briefly share the descriptor.
        if self.unlocks_on_drop && !self.process.is_forked() {
            let _ = request(&self.file, libc::F_OFD_SETLK, Mode::Unlocked);
        }
    }
}

/// Takes or releases a lock on the whole file. `false` if another handle's lock is in the way.
pub(super) fn try_set(file: &File, mode: Mode) -> io::Result<bool> {
    match request(file, libc::F_OFD_SETLK, mode) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        outcome => outcome.map(|_| true),
    }
}

/// Whether another handle's lock would be in the way of this one.
fn would_block(file: &File, mode: Mode) -> io::Result<bool> {
    Ok(request(file, libc::F_OFD_GETLK, mode)? != lock_type(Mode::Unlocked))
}

#[allow(clippy::unnecessary_cast, reason = "the constants are wider than the field on Linux")]
fn lock_type(mode: Mode) -> libc::c_short {
    (match mode {
        Mode::Unlocked => libc::F_UNLCK,
        Mode::Shared => libc::F_RDLCK,
        Mode::Exclusive => libc::F_WRLCK,
    }) as libc::c_short
}

/// Sets or tests a lock on the whole file, and returns the lock type that the kernel left.
fn request(file: &File, command: libc::c_int, mode: Mode) -> io::Result<libc::c_short> {
    // SAFETY: `flock` is plain integers, and zeros mean the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = lock_type(mode);
    // SAFETY: the descriptor is open, and these commands take a pointer to one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type)
}
