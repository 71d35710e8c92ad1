#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod bucket;
mod checkpoint;
mod checkpoint_writer;
mod clean;
mod cursor;
mod cursors;
mod dir;
pub mod disk;
mod error;
mod export;
mod family;
mod file_cache;
mod files;
mod following;
mod format;
#[cfg(feature = "sim")]
mod fuzz;
mod journal;
mod locks;
mod log;
mod maintenance;
mod manifest;
mod mend;
mod open;
mod options;
mod pack;
mod park;
mod read;
mod reader;
mod register;
mod replica;
mod segments;
#[cfg(feature = "sim")]
pub mod sim;
mod source;
mod spawn;
mod stats;
mod store;
mod target;
mod verify;
mod wakeups;
mod workers;
mod write;

pub use bytes::Bytes;
pub use checkpoint::Checkpoint;
pub use checkpoint_writer::CheckpointWriter;
pub use cursor::Cursor;
#[doc(hidden)]
pub use disk::fork::ForkGuard;
pub use error::{Damage, Error, ErrorKind, Result};
#[doc(hidden)]
pub use export::Export;
#[doc(hidden)]
pub use family::{Family, is_log_file};
pub use format::{PRODUCER_WINDOW, PackBlock};
#[cfg(feature = "sim")]
#[doc(hidden)]
pub use fuzz::fuzz;
pub use log::Log;
pub use log_core::{
    Batch, Compression, Epoch, Headers, Limits, LogId, Offset, Position, Producer, Record,
};
pub use mend::{Repair, Repaired, backup, repair};
pub use options::{Compaction, Options, ReadMode, Retention, SyncMode};
pub use pack::Pack;
#[doc(hidden)]
pub use park::park_for;
pub use read::{Entries, Entry, OffsetRange};
pub use reader::Reader;
pub use register::Register;
pub use replica::Replica;
pub use segments::log_id;
pub use source::{Source, Start, Summary};
#[doc(hidden)]
pub use spawn::spawn_thread;
pub use stats::{BucketStats, SegmentStats, Stats};
#[doc(hidden)]
pub use target::{check_directory, is_bucket_url, is_url};
pub use verify::Verified;
#[doc(hidden)]
pub use write::Staged;
pub use write::Ticket;
