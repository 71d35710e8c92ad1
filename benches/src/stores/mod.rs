//! The contenders, each set up as its documentation says for the durability that is asked.

pub mod bare;
mod commitlog;
mod okaywal;
mod raft_engine;
#[cfg(feature = "rocksdb")]
mod rocksdb;
mod sqlite;
mod tidelog;

use std::path::Path;

/// With retention on, about this much is kept.
pub const KEPT_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    /// Each append is on stable storage when it returns.
    Durable,
    /// The same, and old entries are dropped.
    Retained,
    /// Nothing need be durable before [`Store::sync`].
    Unsynced,
}

/// Appends values, the first of which is the writer's entry with this index.
pub type Writer<'a> = Box<dyn FnMut(u64, &[&[u8]]) + 'a>;

pub trait Store: Sync {
    fn writer(&self, thread: u64) -> Writer<'_>;
    fn sync(&self);
    /// Visits every value, with whatever checksums the store has checked.
    fn replay(&self, visit: &mut dyn FnMut(&[u8]));
    /// Visits the value with this index, where writer 0 wrote alone.
    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8]));
}

pub struct Contender {
    pub name: &'static str,
    pub open: fn(&Path, Setup) -> Box<dyn Store>,
    pub setups: &'static [Setup],
    pub has_offsets: bool,
    pub is_rust: bool,
}

const ALL: &[Setup] = &[Setup::Durable, Setup::Retained, Setup::Unsynced];
pub const TIDELOG: Contender = Contender {
    name: "tidelog",
    open: tidelog::open,
    setups: ALL,
    has_offsets: true,
    is_rust: true,
};

static CONTENDERS: &[Contender] = &[
    TIDELOG,
    Contender { name: "raft-engine", open: raft_engine::open, ..TIDELOG },
    // It always syncs, and gives entries back only while it recovers.
    Contender {
        name: "okaywal",
        open: okaywal::open,
        setups: &[Setup::Durable, Setup::Retained],
        has_offsets: false,
        ..TIDELOG
    },
    #[cfg(feature = "rocksdb")]
    Contender { name: "RocksDB", open: rocksdb::open, is_rust: false, ..TIDELOG },
    Contender { name: "SQLite", open: sqlite::open, is_rust: false, ..TIDELOG },
    // It never syncs its segments.
    Contender { name: "commitlog", open: commitlog::open, setups: &[Setup::Unsynced], ..TIDELOG },
];

pub fn for_setup(setup: Setup) -> impl Iterator<Item = &'static Contender> {
    CONTENDERS.iter().filter(move |contender| contender.setups.contains(&setup))
}

/// For a store that is told what to drop: the index below which it may, each time that another
/// quarter of [`KEPT_BYTES`] has been written.
fn droppable(setup: Setup, index: u64, values: &[&[u8]]) -> Option<u64> {
    let kept = KEPT_BYTES / values[0].len() as u64;
    (setup == Setup::Retained && index % (kept / 4) < values.len() as u64)
        .then(|| index.checked_sub(kept))?
}
