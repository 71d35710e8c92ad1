//! Finding and checking stored entries. Nothing here takes a writer's lock, and nothing reads past
//! the recorded end of a segment.

mod batches;
mod cache;
mod entry;
mod following;
mod prefetch;
mod range;
mod reader;
mod received;
mod rows;
mod seek;
mod walk;

pub(crate) use batches::Want;
pub(crate) use cache::{Cache, OpenSegment};
pub use entry::Entry;
pub use range::OffsetRange;
pub use reader::Reader;
pub use received::Entries;
pub(crate) use received::received_flaw;
pub(crate) use walk::{Step, Walk, damaged_entries};
