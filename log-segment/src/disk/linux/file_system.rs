//! Which file system a file is on, and what the store may therefore rely on.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Ext4,
    Xfs,
    Btrfs,
    Tmpfs,
    Other,
}

impl FileSystem {
    pub fn of(file: &File) -> Self {
        // SAFETY: `statfs` is plain integers.
        let mut stats: libc::statfs = unsafe { std::mem::zeroed() };
        // SAFETY: the descriptor is open, and the pointer is to one `statfs`.
        let is_known = unsafe { libc::fstatfs(file.as_raw_fd(), &raw mut stats) } == 0;
        match is_known.then_some(stats.f_type as u32) {
            Some(0xEF53) => Self::Ext4,
            Some(0x5846_5342) => Self::Xfs,
            Some(0x9123_683E) => Self::Btrfs,
            Some(0x0102_1994) => Self::Tmpfs,
            _ => Self::Other,
        }
    }

    /// Whether changes to names are committed in the order in which they were made.
    pub fn orders_names(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs)
    }

    /// Whether a map is known to keep the locks of the handle that made it, even after that handle
    /// is closed.
    pub fn maps_keep_locks(self) -> bool {
        self != Self::Other
    }

    /// Whether a lease is known to take maps into account. On overlayfs, for one, a map holds the
    /// file below, and the lease does not see it.
    pub fn leases_count_maps(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs)
    }
}
