//! File locks that exclude other threads as well as other processes, and die with their process.
//!
//! They are open file description locks. Classic POSIX locks would be dropped when anything in the
//! process closed the same file, and `flock` cannot be probed without taking it. A forked child
//! would share these locks and outlive its parent with them, so it closes its copies at once.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::{Uninherited, owner};

#[derive(Debug)]
pub(super) struct FileLock(Uninherited<File>);

impl FileLock {
    pub fn try_new(path: &Path) -> io::Result<Option<Self>> {
        let open = || File::options().write(true).open(path);
        let file = match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match owner::create_file(path)
            {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => open()?,
                created => created?,
            },
            opened => opened?,
        };
        let lock = Self(Uninherited::new(file));
        Ok(try_set(&lock.0, libc::F_WRLCK)?.then_some(lock))
    }

    /// A directory cannot be opened for writing, so it takes only shared locks. Each contender
    /// takes one and then looks for another's: of two that race, at least one gives way.
    pub fn try_on_dir(dir: &Path) -> io::Result<Option<Self>> {
        let lock = Self(Uninherited::new(File::open(dir)?));
        request(&lock.0, libc::F_OFD_SETLK, libc::F_RDLCK)?;
        let other = request(&lock.0, libc::F_OFD_GETLK, libc::F_WRLCK)?;
        Ok((other == libc::F_UNLCK).then_some(lock))
    }

    pub fn is_held(path: &Path) -> io::Result<bool> {
        Ok(request(&File::open(path)?, libc::F_OFD_GETLK, libc::F_RDLCK)? != libc::F_UNLCK)
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough: a child that is being spawned may briefly share the descriptor.
        if !self.0.process.is_forked() {
            let _ = request(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK);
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
