//! Chunks of objects that have been read, or are being read ahead. An object never changes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use log_segment::{Result, spawn_thread};
use parking_lot::Mutex;

use crate::objects::Objects;

/// A store charges by the request, so each one fetches much.
pub(crate) const CHUNK_BYTES: u64 = 16 << 20;
const MAX_BYTES: u64 = 16 * CHUNK_BYTES;
const MAX_CHUNKS: usize = 256;
/// How many chunks are read ahead at once, for all readers together.
pub(crate) const MAX_AHEAD: usize = 4;

/// One part of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub key: String,
    pub bytes: std::ops::Range<u64>,
}

/// Whoever comes first fetches it, and the others wait for that.
type Slot = Arc<OnceLock<Result<Option<Bytes>>>>;

#[derive(Default)]
pub(crate) struct Cache {
    /// The one that was used last comes last.
    slots: Mutex<VecDeque<(Chunk, Slot)>>,
    ahead: Arc<AtomicUsize>,
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cache")
    }
}

fn fill(slot: &Slot, objects: &dyn Objects, chunk: &Chunk) -> Result<Option<Bytes>> {
    slot.get_or_init(|| objects.get_range(&chunk.key, chunk.bytes.clone())).clone()
}

impl Cache {
    /// With whether it is new.
    fn slot(&self, chunk: &Chunk) -> (Slot, bool) {
        let mut slots = self.slots.lock();
        let known = slots.iter().rposition(|(it, _)| it == chunk).and_then(|at| slots.remove(at));
        // A failure is for those who waited for it. The next reader tries again.
        let known = known
            .map(|it| it.1)
            .filter(|slot| slot.get().is_none_or(|it| matches!(it, Ok(Some(_)))));
        let (is_new, slot) = (known.is_none(), known.unwrap_or_default());
        slots.push_back((chunk.clone(), slot.clone()));
        let size = |(chunk, _): &(Chunk, Slot)| chunk.bytes.end - chunk.bytes.start;
        while slots.len() > MAX_CHUNKS || slots.iter().map(size).sum::<u64>() > MAX_BYTES {
            slots.pop_front();
        }
        (slot, is_new)
    }

    /// As [`Objects::get_range`].
    pub fn get(&self, objects: &dyn Objects, chunk: &Chunk) -> Result<Option<Bytes>> {
        fill(&self.slot(chunk).0, objects, chunk)
    }

    /// Starts to fetch a chunk, unless it is here or enough others are on their way.
    pub fn read_ahead(&self, objects: &Arc<dyn Objects>, chunk: Chunk) {
        let turn = Turn(self.ahead.clone());
        if self.ahead.fetch_add(1, Ordering::Relaxed) < MAX_AHEAD
            && objects.is_worth_reading_ahead()
            && let (slot, true) = self.slot(&chunk)
        {
            let objects = objects.clone();
            // Without a thread, the reader fetches it when it gets there.
            let _ =
                spawn_thread("tidelog-ahead", move || drop((fill(&slot, &*objects, &chunk), turn)));
        }
    }

    /// Drops what is known of the objects in a folder where one is damaged, since it may be put right.
    pub fn forget(&self, folder: &str) {
        self.slots.lock().retain(|(chunk, _)| !chunk.key.starts_with(folder));
    }
}

struct Turn(Arc<AtomicUsize>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
