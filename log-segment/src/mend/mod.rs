//! Mending damage, and making the copies that it is mended from.

mod aside;
mod backup;
mod offline;
mod rebuild;
mod rewrite;

pub use backup::backup;
pub(crate) use backup::copy;
pub use offline::{Repaired, repair};
pub use rewrite::Repair;

/// How much is asked of another copy at a time.
const FETCH_BYTES: usize = 4 << 20;
