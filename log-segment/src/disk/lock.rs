//! File locks that exclude other threads as well as other processes, and die with their process.
//!
//! They are open file description locks. Classic POSIX locks would be dropped when anything in the
//! process closed the same file, and `flock` cannot be probed without taking it. A forked child
//! would share these locks and outlive its parent with them, so it closes its copies at once.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use super::ForkGuard;

const FREE: i32 = -1;

/// The descriptors that hold locks, in a list that a child can walk without taking a mutex.
#[derive(Debug)]
struct Slot {
    fd: AtomicI32,
    next: OnceLock<Box<Slot>>,
}

static HELD: Slot = Slot::new();

impl Slot {
    const fn new() -> Self {
        Self { fd: AtomicI32::new(FREE), next: OnceLock::new() }
    }

    fn claim(fd: i32) -> &'static Self {
        let mut slot = &HELD;
        while slot.fd.compare_exchange(FREE, fd, Ordering::SeqCst, Ordering::SeqCst).is_err() {
            slot = slot.next.get_or_init(|| Box::new(Self::new()));
        }
        slot
    }
}

/// Runs in a child, right after the fork.
pub(super) fn close_inherited() {
    for slot in std::iter::successors(Some(&HELD), |slot| slot.next.get().map(Box::as_ref)) {
        let fd = slot.fd.swap(FREE, Ordering::SeqCst);
        if fd != FREE {
            // SAFETY: the `FileLock` that owns `fd` sees the fork and never touches it again.
            unsafe { libc::close(fd) };
        }
    }
}

#[derive(Debug)]
pub(super) struct FileLock {
    file: ManuallyDrop<File>,
    slot: &'static Slot,
    process: ForkGuard,
}

impl FileLock {
    pub fn try_new(path: &Path) -> io::Result<Option<Self>> {
        let process = ForkGuard::new();
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let slot = Slot::claim(file.as_raw_fd());
        let lock = Self { file: ManuallyDrop::new(file), slot, process };
        match request(&lock.file, libc::F_OFD_SETLK, libc::F_WRLCK) {
            Ok(_) => Ok(Some(lock)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub fn is_held(path: &Path) -> io::Result<bool> {
        Ok(request(&File::open(path)?, libc::F_OFD_GETLK, libc::F_RDLCK)? != libc::F_UNLCK)
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if self.process.is_forked() {
            return;
        }
        // Closing is not enough: a child that is being spawned may briefly share the descriptor.
        let _ = request(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK);
        self.slot.fd.store(FREE, Ordering::SeqCst);
        // SAFETY: the file is dropped once, here, and not used again.
        unsafe { ManuallyDrop::drop(&mut self.file) };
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
