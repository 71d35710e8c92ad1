#![doc = include_str!("../README.md")]

mod checkpoint;
mod clean;
mod cursor;
mod dir;
pub mod disk;
mod error;
mod file_cache;
mod format;
mod locks;
mod log;
mod mend;
mod open;
mod options;
mod park;
mod read;
mod register;
mod replica;
#[cfg(feature = "sim")]
pub mod sim;
mod source;
mod spawn;
mod stats;
mod store;
mod target;
mod workers;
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
#[doc(hidden)]
pub use mend::Repair;
pub use mend::{Repaired, Verified, backup, repair};
#[doc(hidden)]
pub use open::log_id;
pub use options::{Compaction, Options, ReadMode, Retention, SyncMode};
#[doc(hidden)]
pub use park::park_for;
#[doc(hidden)]
pub use read::Entries;
pub use read::{Entry, OffsetRange, Reader};
#[doc(hidden)]
pub use register::Register;
#[doc(hidden)]
pub use replica::Replica;
#[doc(hidden)]
pub use source::Start;
pub use source::{Source, Summary};
#[doc(hidden)]
pub use spawn::spawn_thread;
pub use stats::{SegmentStats, Stats};
pub use target::{check_directory, is_url};
pub use write::Ticket;
