//! Finding damage, mending it, and making the copies that it is mended from.

mod backup;
mod offline;
mod rebuild;
mod rewrite;
mod verify;

pub use backup::backup;
pub use offline::{Repaired, repair};
pub use rewrite::Repair;
pub use verify::Verified;

/// How much is asked of another copy at a time.
const FETCH_BYTES: usize = 4 << 20;
