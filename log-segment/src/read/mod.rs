//! Finding and checking stored entries: functions that are given the [`Segments`]. Nothing here
//! takes a writer's lock, and nothing reads past the recorded end of a segment.
//!
//! [`Segments`]: crate::segments::Segments

mod batches;
mod entry;
mod listed;
mod lookup;
mod producers;
mod range;
mod received;
mod rows;
mod seek;

pub(crate) use batches::{Purpose, batches_in_place, copy_batches};
pub use entry::Entry;
pub(crate) use lookup::{entry_at, next_rows, offset_at};
pub(crate) use producers::{load_active_index, producers_at};
pub use range::OffsetRange;
pub use received::Entries;
pub(crate) use received::received_flaw;
pub(crate) use rows::Rows;
pub(crate) use seek::{jump, seek, seek_with};
