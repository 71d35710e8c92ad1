//! Opening a log: making one, recovering one, or following one that another process writes.

mod create;
mod follow;
mod found;
mod recover;

pub(crate) use create::install_manifest;
pub(crate) use follow::open_read_only;
pub use found::log_id;
pub(crate) use found::{Found, read_layout, scan_tail};
pub(crate) use recover::open_writer;
