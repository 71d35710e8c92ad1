//! Notices `fork`. A child has its parent's memory but not its threads, so it must neither use nor
//! close what the parent opened.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, Ordering};

use crate::{Error, ErrorKind, Result};

/// Rises in a child at each fork. Reading it is far cheaper than asking for the process id.
static FORKS: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    close_inherited();
}

/// Tells whether the process has forked since the guard was made.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard(u64);

impl ForkGuard {
    /// A guard for this process.
    pub fn new() -> Self {
        // Two threads may both register the handler, which does no harm. A `Once` could be caught
        // halfway by a fork, and then never finish in the child.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler touches only atomics and calls `close`, which is safe in a child.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a child of the process that made the guard.
    #[inline]
    pub fn is_forked(&self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }

    /// Fails with [`ErrorKind::Forked`] in a child.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_forked() {
            let message = "this handle belongs to the parent process: open a new one after a fork";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        Ok(())
    }
}

impl Default for ForkGuard {
    fn default() -> Self {
        Self::new()
    }
}

/// A static that starts anew in a forked child. The parent's value is never touched there, since a
/// thread that the child lacks may have been changing it.
pub(crate) struct PerProcess<T>(AtomicPtr<(ForkGuard, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or was stored below and is never freed.
            if let Some((process, value)) = unsafe { current.as_ref() }
                && !process.is_forked()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((ForkGuard::new(), T::default())));
            if self.0.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it came from a box just now, and no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

const FREE: i32 = -1;

/// The descriptors that a child closes, in a list that it can walk without taking a mutex.
#[derive(Debug)]
struct FdSlot {
    fd: AtomicI32,
    next: OnceLock<Box<FdSlot>>,
}

static HELD: FdSlot = FdSlot::new();

impl FdSlot {
    const fn new() -> Self {
        Self { fd: AtomicI32::new(FREE), next: OnceLock::new() }
    }

    fn occupy(fd: i32) -> &'static Self {
        let mut slot = &HELD;
        while slot.fd.load(Ordering::Relaxed) != FREE
            || slot.fd.compare_exchange(FREE, fd, Ordering::SeqCst, Ordering::SeqCst).is_err()
        {
            slot = slot.next.get_or_init(|| Box::new(Self::new()));
        }
        slot
    }
}

/// Runs in a child, right after the fork.
fn close_inherited() {
    for slot in std::iter::successors(Some(&HELD), |slot| slot.next.get().map(Box::as_ref)) {
        let fd = slot.fd.swap(FREE, Ordering::SeqCst);
        if fd != FREE {
            // SAFETY: the `Uninherited` that owns `fd` sees the fork and never touches it again.
            unsafe { libc::close(fd) };
        }
    }
}

/// A descriptor that a forked child closes at once, so that a lock or a port goes with the parent.
/// In the child it must not be used.
#[derive(Debug)]
pub struct Uninherited<T> {
    owner: ManuallyDrop<T>,
    slot: &'static FdSlot,
    process: ForkGuard,
}

impl<T: AsRawFd> Uninherited<T> {
    /// `owner` must own its descriptor.
    pub fn new(owner: T) -> Self {
        let (process, slot) = (ForkGuard::new(), FdSlot::occupy(owner.as_raw_fd()));
        Self { owner: ManuallyDrop::new(owner), slot, process }
    }
}

impl<T> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if !self.process.is_forked() {
            self.slot.fd.store(FREE, Ordering::SeqCst);
            // SAFETY: it is dropped once, here, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}
