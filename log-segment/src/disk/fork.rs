//! Notices `fork`. A child has its parent's memory but not its threads, so it must neither use nor
//! close what the parent opened.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{Error, ErrorKind, Result};

/// Rises in a child at each fork. Reading it is far cheaper than asking for the process id.
static FORKS: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    super::lock::close_inherited();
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
