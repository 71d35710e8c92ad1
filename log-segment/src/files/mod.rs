//! The writer's hold on its directory, and the files that it makes and keeps open under that.

mod cached_file;
mod new_file;
mod new_segment;
mod pack_writer;
mod writer_lock;

pub(crate) use cached_file::{CachedFile, ClosedFile};
pub(crate) use new_file::NewFile;
pub(crate) use new_segment::{NewSegment, padded};
pub(crate) use pack_writer::PackWriter;
pub(crate) use writer_lock::WriterLock;
