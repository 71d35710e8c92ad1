//! Starts threads that take none of the host program's signals.
//!
//! The kernel gives a signal to any thread that does not block it. A program that blocks SIGTERM in
//! its own threads, to collect it with `sigwait`, would be killed through one of ours.

#![allow(unsafe_code)]

use std::io;
use std::thread::{Builder, JoinHandle};

/// A thread raises these by its own fault. Blocked, they would end the process without its
/// handlers.
const SYNCHRONOUS: [libc::c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

/// Starts a thread in which every asynchronous signal is blocked from its first instruction.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A new thread inherits the mask of the one that starts it.
    let _blocked = BlockedSignals::new();
    Builder::new().name(name.replace('\0', "")).spawn(work)
}

/// The mask that the calling thread had, which it gets back when this is dropped.
struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    fn new() -> Self {
        // SAFETY: a `sigset_t` is plain integers, and each pointer is to one on this stack.
        unsafe {
            let (mut blocked, mut former) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigfillset(&raw mut blocked);
            for signal in SYNCHRONOUS {
                libc::sigdelset(&raw mut blocked, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut former);
            Self(former)
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the pointer is to the set that `pthread_sigmask` filled in.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.0, std::ptr::null_mut())
        };
    }
}
