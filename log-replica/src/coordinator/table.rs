//! The map of records behind the in-memory and the openraft coordinator.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Bookmark, Changes, Swap, Versioned};

/// Whoever is more changes behind than this gets the whole list.
const REMEMBERED: usize = 8192;

/// The names that have changed last in one copy of the table.
#[derive(Clone, Debug)]
struct Recent {
    stream: u64,
    count: u64,
    names: VecDeque<String>,
}

impl Default for Recent {
    fn default() -> Self {
        Self { stream: fastrand::u64(..), count: 0, names: VecDeque::new() }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Table {
    records: BTreeMap<String, Versioned>,
    /// One counter for all names, so that a record made anew never repeats a version.
    last_version: u64,
    #[serde(skip)]
    recent: Recent,
}

impl Table {
    pub fn read(&self, name: &str) -> Versioned {
        self.records.get(name).cloned().unwrap_or_default()
    }

    pub fn list(&self, prefix: &str) -> Vec<(String, Versioned)> {
        self.records
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(name, _)| name.starts_with(prefix))
            .map(|(name, record)| (name.clone(), record.clone()))
            .collect()
    }

    /// What has changed under `prefix`, if anything has. Otherwise `after` is moved up to now.
    pub fn changes(&self, prefix: &str, after: &mut Option<Bookmark>) -> Option<Changes> {
        let Recent { stream, count, names } = &self.recent;
        let until = (*stream, *count);
        let missed = after.replace(until).filter(|(other, _)| other == stream);
        let missed = missed.and_then(|(_, seen)| usize::try_from(count.checked_sub(seen)?).ok());
        let Some(start) = missed.and_then(|missed| names.len().checked_sub(missed)) else {
            return Some(Changes { until, is_whole: true, records: self.list(prefix) });
        };
        let changed: BTreeSet<_> =
            names.range(start..).filter(|it| it.starts_with(prefix)).collect();
        let records: Vec<_> = changed.into_iter().map(|it| (it.clone(), self.read(it))).collect();
        (!records.is_empty()).then_some(Changes { until, is_whole: false, records })
    }

    pub fn swap(&mut self, name: &str, expected: u64, value: Option<Bytes>) -> Swap {
        let current = self.read(name);
        if current.version != expected {
            return Swap::Stale(current);
        }
        if self.recent.names.len() == REMEMBERED {
            self.recent.names.pop_front();
        }
        self.recent.names.push_back(name.to_owned());
        self.recent.count += 1;
        let Some(value) = value else {
            self.records.remove(name);
            return Swap::Done(0);
        };
        self.last_version += 1;
        self.records.insert(name.to_owned(), Versioned::new(self.last_version, value));
        Swap::Done(self.last_version)
    }
}

/// [`Coordinator::changes`](super::Coordinator::changes), for a table inside a watched value.
pub(crate) async fn changes<T>(
    mut watched: tokio::sync::watch::Receiver<T>,
    table: impl Fn(&T) -> &Table,
    prefix: &str,
    mut after: Option<Bookmark>,
) -> log_segment::Result<Changes> {
    loop {
        if let Some(changes) = table(&watched.borrow_and_update()).changes(prefix, &mut after) {
            return Ok(changes);
        }
        watched.changed().await.map_err(|_| crate::runtime::closed())?;
    }
}
