#![doc = include_str!("../README.md")]

mod checkpoint;
mod clean;
mod cursor;
mod dir;
pub mod disk;
mod error;
mod format;
mod locks;
mod log;
mod mend;
mod open;
mod options;
mod read;
mod register;
mod replica;
#[cfg(feature = "sim")]
pub mod sim;
mod source;
mod stats;
mod store;
mod write;

pub use bytes::Bytes;
pub use checkpoint::{Checkpoint, CheckpointWriter};
pub use cursor::Cursor;
#[doc(hidden)]
pub use disk::ForkGuard;
pub use error::{Damage, Error, ErrorKind, Result};
#[doc(hidden)]
pub use format::PRODUCER_WINDOW;
#[doc(hidden)]
pub use format::fuzz;
pub use log::Log;
pub use log_core::{Batch, Epoch, Headers, Limits, LogId, Offset, Position, Producer, Record};
pub use mend::{Repair, Repaired, Verified, backup, repair};
#[doc(hidden)]
pub use open::log_id;
pub use options::{Compaction, Options, ReadMode, Retention, SyncMode};
pub use read::{Entries, Entry, OffsetRange, Reader};
#[doc(hidden)]
pub use register::Register;
pub use replica::Replica;
pub use source::{Source, Start, Summary};
pub use stats::{SegmentStats, Stats};
pub use write::Ticket;
