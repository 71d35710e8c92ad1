#![doc = include_str!("../README.md")]
#![no_std]

extern crate alloc;
#[cfg(any(feature = "gzip", feature = "lz4", feature = "zstd"))]
extern crate std;

mod batch;
mod block;
mod compression;
mod encoded;
mod entry;
mod error;
mod header;
mod ids;
mod kafka;
mod records;
mod take;
mod varint;

pub use batch::{Batch, Limits, Prepared};
/// For the packs of `log-segment`. Unstable.
#[doc(hidden)]
pub use block::{Block, BlockBuilder};
pub use compression::{Compression, UnknownCompression};
pub use encoded::{DenseTable, Slot, Table};
pub use encoded::{EncodedBatch, batches};
pub use entry::{EntryRef, Headers, Record};
pub use error::{FormatError, TooLarge};
pub use header::BatchHeader;
pub use ids::{Epoch, LogId, Offset, Position, Producer};
/// For `log-kafka`. Unstable.
#[doc(hidden)]
pub use kafka::{KafkaBatch, KafkaProducer};
pub use take::Take;
