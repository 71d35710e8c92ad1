//! Opening a log: making one, recovering one, or following one that another process writes.

mod create;
mod follow;
mod recover;

pub(crate) use create::install_manifest;
pub(crate) use follow::open_read_only;
pub(crate) use recover::open_writer;
