//! File locks that exclude other threads as well as other processes, and die with their process.
//!
//! They are open file description locks. Classic POSIX locks would be dropped when anything in the
//! process closed the same file, and `flock` cannot be probed without taking it. A forked child
//! would share these locks and outlive its parent with them, so it closes its copies at once.
//!
//! Such a lock lasts as long as anything refers to the open file, and a map does. A process that
//! holds many locks keeps them by maps, which no limit on descriptors counts.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::file_system::FileSystem;
use super::fork::{ForkGuard, Uninherited};
use super::{Lock, owner};

/// This many locks are kept by descriptors, which is better while they can be spared: only through
/// a descriptor can a lock be released while a child that is being spawned still shares it.
const MAX_BY_DESCRIPTOR: usize = 48;

static BY_DESCRIPTOR: AtomicUsize = AtomicUsize::new(0);

/// Locks a file, making it if need be. `None` if someone else holds it.
pub(super) fn try_lock_file(path: &Path) -> io::Result<Option<Lock>> {
    let Some(lock) = ByDescriptor::try_new(path)? else { return Ok(None) };
    let is_one_of_many = BY_DESCRIPTOR.load(Ordering::Relaxed) > MAX_BY_DESCRIPTOR;
    let Some(map) = is_one_of_many.then(|| ByMap::new(&lock.file)).flatten() else {
        return Ok(Some(Box::new(lock)));
    };
    lock.close_without_unlocking();
    // A sandbox may name a file system and not behave like it. Nothing relies on the lock yet.
    if is_held(path).unwrap_or(false) {
        return Ok(Some(Box::new(map)));
    }
    drop(map);
    Ok(ByDescriptor::try_new(path)?.map(|lock| Box::new(lock) as Lock))
}

/// A directory cannot be opened for writing, so it takes only shared locks. Each contender takes
/// one and then looks for another's: of two that race, at least one gives way.
pub(super) fn try_lock_dir(dir: &Path) -> io::Result<Option<Lock>> {
    let lock = ByDescriptor::new(File::open(dir)?);
    request(&lock.file, libc::F_OFD_SETLK, libc::F_RDLCK)?;
    let other = request(&lock.file, libc::F_OFD_GETLK, libc::F_WRLCK)?;
    Ok((other == libc::F_UNLCK).then(|| Box::new(lock) as Lock))
}

pub(super) fn is_held(path: &Path) -> io::Result<bool> {
    Ok(request(&File::open(path)?, libc::F_OFD_GETLK, libc::F_RDLCK)? != libc::F_UNLCK)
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
        Ok(try_set(&lock.file, libc::F_WRLCK)?.then_some(lock))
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
            let _ = request(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK);
        }
    }
}

/// One page of a locked file, which is never read. A forked child does not get it.
#[derive(Debug)]
struct ByMap {
    map: ManuallyDrop<MmapRaw>,
    process: ForkGuard,
}

impl ByMap {
    fn new(file: &File) -> Option<Self> {
        if !FileSystem::of(file).maps_keep_locks() {
            return None;
        }
        let map = MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
        map.advise(Advice::DontFork).ok()?;
        Some(Self { map: ManuallyDrop::new(map), process: ForkGuard::new() })
    }
}

impl Drop for ByMap {
    fn drop(&mut self) {
        // In a child, something else may have been mapped at this address.
        if !self.process.is_forked() {
            // SAFETY: it is dropped once, here, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}

/// Takes or releases a lock on the whole file. `false` if another handle's lock is in the way.
pub(super) fn try_set(file: &File, kind: libc::c_int) -> io::Result<bool> {
    match request(file, libc::F_OFD_SETLK, kind) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        outcome => outcome.map(|_| true),
    }
}

/// Sets or tests a lock on the whole file, and returns the lock type that the kernel left.
fn request(file: &File, command: libc::c_int, kind: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: `flock` is plain integers, and zeros mean the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as libc::c_short;
    // SAFETY: the descriptor is open, and these commands take a pointer to one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}
