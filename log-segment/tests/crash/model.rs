//! A log as a plain list in memory, and what a real one may look like beside it.

use std::collections::{BTreeMap, BTreeSet};

use log_segment::{Log, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub key: Option<u8>,
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub first: u64,
    pub next: u64,
    pub entries: BTreeMap<u64, Item>,
    pub checkpoint: Option<(u64, Vec<u8>)>,
}

impl State {
    pub fn of(log: &Log) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for entry in log.read(..)? {
            let entry = entry?;
            let item =
                Item { key: entry.key().map(|key| key[0]), value: entry.value().map(Vec::from) };
            assert!(entries.keys().next_back() < Some(&entry.offset().0), "entries out of order");
            entries.insert(entry.offset().0, item);
        }
        let checkpoint = log.latest_checkpoint()?;
        let checkpoint =
            checkpoint.map(|it| it.read().map(|state| (it.offset().0, state.to_vec())));
        let (first, next) = (log.first_offset().0, log.high_watermark().0);
        Ok(Self { first, next, entries, checkpoint: checkpoint.transpose()? })
    }

    pub fn append(&mut self, items: &[Item]) {
        self.entries.extend((self.next..).zip(items.iter().cloned()));
        self.next += items.len() as u64;
    }

    pub fn trim(&mut self, first: u64) {
        self.first = self.first.max(first);
        self.entries = self.entries.split_off(&self.first);
    }

    /// What a key-value store would make of it.
    fn table(&self) -> BTreeMap<u8, &[u8]> {
        let newest: BTreeMap<_, _> =
            self.entries.values().filter_map(|it| Some((it.key?, it.value.as_deref()))).collect();
        newest.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// Whether `seen` is this with at most what compaction may drop.
    pub fn compacts_to(&self, seen: &Self) -> bool {
        let limit = self.checkpoint.as_ref().map_or(self.next, |(offset, _)| *offset);
        let may_go = |offset: u64, item: &Item| item.key.is_some() && offset < limit;
        (self.first, self.next, &self.checkpoint) == (seen.first, seen.next, &seen.checkpoint)
            && seen.entries.iter().all(|(offset, item)| self.entries.get(offset) == Some(item))
            && self
                .entries
                .iter()
                .all(|(at, item)| seen.entries.contains_key(at) || may_go(*at, item))
            && self.table() == seen.table()
    }
}

/// The values that each cursor may have. A killed commit shows its new value, and may yet lose it.
#[derive(Clone, Debug, Default)]
pub struct Cursors(BTreeMap<&'static str, BTreeSet<Option<u64>>>);

impl Cursors {
    pub const NAMES: [&str; 2] = ["mailer", "a/b é"];

    pub fn may_be(&mut self, name: &'static str, offset: Option<u64>) {
        self.values(name).insert(offset);
    }

    pub fn is(&mut self, name: &'static str, offset: Option<u64>) {
        self.0.insert(name, [offset].into());
    }

    pub fn values(&mut self, name: &'static str) -> &mut BTreeSet<Option<u64>> {
        self.0.entry(name).or_insert_with(|| [None].into())
    }

    pub fn check(&mut self, log: &Log, is_settled: bool) -> Result<()> {
        for name in Self::NAMES {
            let seen = log.cursor(name)?.offset()?.map(u64::from);
            assert!(self.values(name).contains(&seen), "cursor {name} is at {seen:?}: {self:?}");
            assert!(seen <= Some(log.high_watermark().0), "cursor {name} is past the end");
            if is_settled {
                self.is(name, seen);
            }
        }
        Ok(())
    }
}
