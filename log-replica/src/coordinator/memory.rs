//! A coordinator in this process's memory.

use bytes::Bytes;
use tokio::sync::watch;

use super::table::{self, Table};
use super::{Bookmark, Changes, Coordinator, Reply, Swap, Versioned};
use crate::runtime::closed;

/// A coordinator for nodes that share a process, as in tests. Clones share their records.
///
/// It forgets everything when the last clone is dropped, and a cluster cannot restart without its
/// records.
#[derive(Clone, Debug, Default)]
pub struct MemoryCoordinator(watch::Sender<Table>);

impl Coordinator for MemoryCoordinator {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        Box::pin(async move { Ok(self.0.borrow().read(name)) })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        Box::pin(async move { Ok(self.0.borrow().list(prefix)) })
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        Box::pin(async move {
            let mut outcome = Swap::Done(0);
            self.0.send_modify(|table| outcome = table.swap(name, expected, value));
            Ok(outcome)
        })
    }

    fn changes<'a>(&'a self, prefix: &'a str, after: Option<Bookmark>) -> Reply<'a, Changes> {
        Box::pin(table::changes(self.0.subscribe(), |table| table, prefix, after))
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        Box::pin(async move {
            let mut changes = self.0.subscribe();
            let table = changes.wait_for(|table| table.read(name).version > seen).await;
            Ok(table.map_err(|_| closed())?.read(name))
        })
    }
}
