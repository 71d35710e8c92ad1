//! Finding and checking stored entries. Nothing here takes a writer's lock, and nothing reads past
//! the recorded end of a segment.

mod batches;
mod cache;
mod entry;
mod range;
mod reader;
mod seek;
mod walk;

pub(crate) use batches::Want;
pub(crate) use cache::{Cache, OpenSegment};
pub(crate) use entry::received_flaw;
pub use entry::{Entries, Entry};
pub use range::OffsetRange;
pub use reader::Reader;
pub(crate) use walk::{Step, Walk, damaged_entries};
