//! Everything that drops entries. None of it happens unless it is asked for.

mod compaction;
mod keys;
mod punch;
mod retention;
mod truncate;

pub(crate) use compaction::{Compactor, TombstoneHold};
pub(crate) use retention::Trimmer;
pub(crate) use truncate::{restart_at, truncate_from};
