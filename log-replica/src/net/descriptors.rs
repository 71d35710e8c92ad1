//! Keeps clients from taking the file descriptors that the store and the peers need.
//!
//! The system always gives out the lowest free descriptor. So the number of a new socket says how
//! near the process is to its limit, whoever holds the others, and the numbers at the top stay free
//! as long as no client is seated on one.

use std::os::fd::AsRawFd;

/// The open segments, the journal, and a few connections for each of the most peers.
const RESERVED: u64 = 192;

/// The process's limit, if `socket` is one of the descriptors that are reserved below it.
pub(crate) fn reserved_below(socket: &impl AsRawFd) -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current?;
    let first_reserved = limit - RESERVED.min(limit / 2);
    (u64::from(socket.as_raw_fd().cast_unsigned()) >= first_reserved).then_some(limit)
}
