//! The store's own files as bytes and back, without I/O. `docs/format.md` describes each.

mod binding;
mod frame;
mod history;
mod index;
mod journal;
mod layout;
mod marks;
mod names;
mod pack;
mod producers;
mod segment;

pub(crate) use binding::Binding;
pub(crate) use frame::{FileKind, Flaw, PREAMBLE_BYTES, Put, put_frame, take_frame, take_list};
pub(crate) use history::History;
pub(crate) use index::{Index, Point};
pub(crate) use journal::{JournalHead, Lease, Redo};
pub(crate) use layout::{CheckpointInfo, Edit, Head, Layout, LogKind, Splice};
pub(crate) use marks::Marks;
pub(crate) use names::{Extension, JOURNAL, LOCK, MANIFEST, MARKS, SPARE};
pub use pack::PackBlock;
pub(crate) use pack::PackIndex;
pub use producers::PRODUCER_WINDOW;
pub(crate) use producers::Producers;
pub(crate) use segment::{Place, Segment};
