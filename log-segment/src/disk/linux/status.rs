//! Which file a path names, and how large it is, without reading its times.
//!
//! Since Linux 6.13, once a file's times have been read, its next write takes a finer time and
//! dirties the inode. `std::fs::metadata` reads them, which would slow down every sync.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use crate::disk::os::{FileId, id_of};

/// The kernel's `struct statx`. Older C libraries have neither that nor the function.
#[derive(Default)]
#[repr(C)]
struct Statx {
    mask: u32,
    _from_block_size: [u32; 7],
    inode: u64,
    size: u64,
    _from_blocks: [u64; 11],
    device_major: u32,
    device_minor: u32,
    _from_mount_id: [u64; 14],
}

const _: () = assert!(size_of::<Statx>() == 256);

const INODE_AND_SIZE: u32 = 0x100 | 0x200;

/// The file at `path`, and its size.
pub fn id_and_size(path: &Path) -> io::Result<(FileId, u64)> {
    // An old kernel or a sandbox may refuse `statx`. Any other error is met again here.
    statx(path).map_or_else(|| fs::metadata(path).map(|it| (id_of(&it), it.len())), Ok)
}

fn statx(path: &Path) -> Option<(FileId, u64)> {
    let (mut buffer, path) = ([0; libc::PATH_MAX as usize], path.as_os_str().as_bytes());
    buffer.get_mut(..path.len())?.copy_from_slice(path);
    let path = CStr::from_bytes_with_nul(buffer.get(..=path.len())?).ok()?;
    let (mut it, flags) = (Statx::default(), libc::AT_NO_AUTOMOUNT);
    // SAFETY: the path ends in a zero byte, and the last pointer is to the 256 bytes that the call
    // fills in.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_statx,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            INODE_AND_SIZE,
            &raw mut it,
        )
    };
    let is_known = outcome == 0 && it.mask & INODE_AND_SIZE == INODE_AND_SIZE;
    is_known.then(|| ((libc::makedev(it.device_major, it.device_minor), it.inode), it.size))
}
