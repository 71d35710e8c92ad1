//! The tidelog format: checksummed batches of entries, without I/O.

#![no_std]

mod ids;

pub use ids::{Epoch, LogId, Offset, Position, Producer};
