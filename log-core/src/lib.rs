#![doc = include_str!("../README.md")]
#![no_std]

extern crate alloc;

mod batch;
mod encoded;
mod entry;
mod error;
mod header;
mod ids;
mod take;

pub use batch::{Batch, Limits, Prepared};
pub use encoded::{DenseTable, Slot, Table};
pub use encoded::{EncodedBatch, batches};
pub use entry::{EntryRef, Headers, Record};
pub use error::{FormatError, TooLarge};
pub use header::BatchHeader;
pub use ids::{Epoch, LogId, Offset, Position, Producer};
pub use take::Take;
