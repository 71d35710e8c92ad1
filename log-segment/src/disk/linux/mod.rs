//! What the store uses of Linux beyond POSIX. `portable.rs` has the same items for other systems.

mod calls;
mod file_system;
mod mapped_lock;
mod status;

pub use file_system::FileSystem;
pub use mapped_lock::keep_lock;
pub use status::id_and_size;

/// The errors by which a device, or a file system's own checksum, refuses the bytes of a read.
pub const MEDIA_ERRORS: &[i32] = &[libc::EIO, libc::EBADMSG, libc::EUCLEAN, libc::ENODATA];
