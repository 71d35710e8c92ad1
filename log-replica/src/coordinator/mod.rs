//! Where a cluster keeps who leads, who its members are, and its cursors.
//!
//! A coordinator is a linearizable map of small named records. It is off the append path: while
//! it is down a healthy cluster goes on appending, but elects nobody and moves no cursor.

#[cfg(test)]
mod contract;
#[cfg(feature = "etcd")]
pub(crate) mod etcd;
mod memory;
pub(crate) mod raft;
mod table;

use std::fmt::Debug;
use std::pin::Pin;

use bytes::Bytes;
use log_segment::Result;
use serde::{Deserialize, Serialize};

pub use memory::MemoryCoordinator;

/// What the methods of a [`Coordinator`] return.
pub type Reply<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A record as it was at one moment. The default is a record that does not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Versioned {
    /// 0 if the record does not exist. Otherwise above every version that the name had before.
    pub version: u64,
    /// Empty if the record does not exist.
    pub value: Bytes,
}

impl Versioned {
    /// A record with this version and value.
    pub fn new(version: u64, value: Bytes) -> Self {
        Self { version, value }
    }
}

/// A stream of changes, and a place in it.
#[doc(hidden)]
pub type Bookmark = (u64, u64);

/// Records as they all were at one moment. Unstable.
#[doc(hidden)]
#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    pub until: Bookmark,
    /// Whether these are all that there are, rather than those that have changed.
    pub is_whole: bool,
    /// One that was deleted has version 0.
    pub records: Vec<(String, Versioned)>,
}

/// How a compare-and-swap ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Swap {
    /// The record was replaced and has this version now.
    Done(u64),
    /// The record did not have the expected version. This is what it holds.
    Stale(Versioned),
}

/// A linearizable store of named records.
///
/// The node calls it on a tokio runtime and drops a call that takes too long. A swap that fails
/// or is dropped may still have happened.
pub trait Coordinator: Debug + Send + Sync + 'static {
    /// The record as it is now.
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned>;

    /// The records whose names start with `prefix`, in order of name.
    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>>;

    /// Replaces the record, or deletes it for `None`, if its version is `expected`.
    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap>;

    /// Waits until the record has a version above `seen`. It may skip versions and may be late.
    /// A store that can be restored to an older state may also return for a lower version.
    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned>;

    /// Waits for changes to the records under `prefix`, from where an earlier answer ended. It may
    /// be late. Unstable: the default lists them ten times a second.
    #[doc(hidden)]
    fn changes<'a>(&'a self, prefix: &'a str, after: Option<Bookmark>) -> Reply<'a, Changes> {
        Box::pin(async move {
            if after.is_some() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            Ok(Changes { until: (0, 0), is_whole: true, records: self.list(prefix).await? })
        })
    }
}
