//! The simulator's own record of every batch that was written, and of where each was committed.
//!
//! An entry carries its batch and its place in it as its timestamp, and its bytes follow from
//! those. So any entry read anywhere can be traced back and checked.

use std::collections::BTreeMap;
use std::ops::Range;

use log_core::{Batch, Compression, Limits, Offset, Producer, Record};

/// How many keys entries use.
pub(crate) const KEYS: usize = 6;

/// The offset of the live value of each key.
pub(crate) type State = [Option<u64>; KEYS];

/// An entry to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// A value of this many bytes, without a key.
    Plain(usize),
    /// The same, of bytes that repeat. Its batch is compressed, if that is worth it.
    Text(usize),
    /// A value for a key.
    Put(u8),
    /// A tombstone for a key.
    Delete(u8),
}

impl Item {
    pub(crate) fn key(self) -> Option<u8> {
        match self {
            Self::Plain(_) | Self::Text(_) => None,
            Self::Put(key) | Self::Delete(key) => Some(key),
        }
    }

    /// The value of the entry with this timestamp.
    pub(crate) fn value(self, stamp: i64) -> Option<Vec<u8>> {
        let length = match self {
            Self::Plain(length) => length,
            Self::Text(length) => return Some(stamp.to_le_bytes().repeat(length / 8)),
            Self::Put(_) => 40,
            Self::Delete(_) => return None,
        };
        let mut value = vec![0; length];
        fastrand::Rng::with_seed(stamp as u64).fill(&mut value);
        Some(value)
    }

    pub(crate) fn apply(self, state: &mut State, offset: u64) {
        match self {
            Self::Plain(_) | Self::Text(_) => {}
            Self::Put(key) => state[key as usize] = Some(offset),
            Self::Delete(key) => state[key as usize] = None,
        }
    }
}

/// Names a batch that the simulator has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(pub(crate) usize);

#[derive(Debug, Default)]
pub(crate) struct Written {
    pub items: Vec<Item>,
    pub producer: Option<Producer>,
    pub if_next_offset: Option<u64>,
    /// How many entries had been seen when it was made.
    pub seen: u64,
    /// Its first offset, once it has been acknowledged or read.
    pub first: Option<u64>,
    /// How many attempts to append it have not been refused as not stored.
    pub open_attempts: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub batches: Vec<Written>,
    /// The committed batches by first offset.
    pub placed: BTreeMap<u64, BatchId>,
    /// The offsets whose loss an operator has accepted.
    pub given_up: Vec<u64>,
}

/// The batch and the index that a timestamp stands for.
pub(crate) fn origin(stamp: i64) -> (BatchId, usize) {
    (BatchId((stamp >> 16) as usize), (stamp & 0xffff) as usize)
}

impl Ledger {
    pub fn add(&mut self, written: Written) -> BatchId {
        self.batches.push(written);
        BatchId(self.batches.len() - 1)
    }

    pub fn encode(&self, id: BatchId) -> Batch {
        let written = &self.batches[id.0];
        let mut batch = Batch::new();
        for (index, item) in written.items.iter().enumerate() {
            let stamp = (id.0 << 16 | index) as i64;
            let (key, value) = (item.key().map(|key| [key]), item.value(stamp));
            let record = match (&key, &value) {
                (Some(key), Some(value)) => Record::new(value).key(key),
                (Some(key), None) => Record::tombstone(key),
                (None, value) => Record::new(value.as_deref().unwrap_or_default()),
            };
            batch.push(record.timestamp(stamp));
        }
        if written.items.iter().any(|item| matches!(item, Item::Text(_))) {
            let codec = [Compression::Lz4, Compression::Zstd][id.0 % 2];
            let compressed = batch.compressed(codec, &Limits::default());
            batch = compressed.expect("both codecs are built in").unwrap_or(batch);
        }
        if let Some(producer) = written.producer {
            batch.set_producer(producer);
            batch.set_seen(Offset(written.seen));
        }
        if let Some(offset) = written.if_next_offset {
            batch.set_if_next_offset(Offset(offset));
        }
        batch
    }

    pub fn offsets(&self, id: BatchId) -> Option<Range<u64>> {
        let written = &self.batches[id.0];
        written.first.map(|first| first..first + written.items.len() as u64)
    }

    /// The committed batch that holds `offset`.
    pub fn batch_at(&self, offset: u64) -> Option<(BatchId, Range<u64>)> {
        let (_, &id) = self.placed.range(..=offset).next_back()?;
        self.offsets(id).filter(|offsets| offsets.contains(&offset)).map(|offsets| (id, offsets))
    }

    pub fn item_at(&self, offset: u64) -> Option<Item> {
        let (id, offsets) = self.batch_at(offset)?;
        Some(self.batches[id.0].items[(offset - offsets.start) as usize])
    }

    /// The offset after the last entry that was acknowledged or read.
    pub fn end(&self) -> u64 {
        let last = self.placed.values().next_back();
        last.and_then(|&id| self.offsets(id)).map_or(0, |offsets| offsets.end)
    }

    /// The state after these entries, unless one of them was never seen.
    pub fn state(&self, offsets: Range<u64>) -> Option<State> {
        let mut state = State::default();
        for offset in offsets {
            self.item_at(offset)?.apply(&mut state, offset);
        }
        Some(state)
    }
}
