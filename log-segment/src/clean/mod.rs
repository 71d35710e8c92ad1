//! Everything that drops entries, or rewrites them to take less room. None of it happens unless it
//! is asked for.

mod compaction;
mod keys;
mod packing;
mod punch;
mod retention;
mod throttle;
mod truncate;

pub(crate) use compaction::{Compactor, TombstoneHold};
pub(crate) use packing::{is_packing_due, pack_all, pack_codec, pack_next};
pub(crate) use retention::Trimmer;
pub(crate) use truncate::{restart_at, truncate_from};
