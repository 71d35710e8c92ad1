//! Compression is off, files are recycled, and each thread has a raft group of its own.

use std::path::Path;

use protobuf::well_known_types::BytesValue;
use raft_engine::{Config, Engine, LogBatch, MessageExt, ReadableSize};

use super::{KEPT_BYTES, Setup, Store, Writer, droppable};

/// The cheapest message that holds an index and a value: both in one field. Indexes start at 1.
struct Entries;

impl MessageExt for Entries {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        u64::from_le_bytes(*entry.value.first_chunk().unwrap())
    }
}

struct RaftEngine(Engine, Setup);

pub fn open(dir: &Path, setup: Setup) -> Box<dyn Store> {
    let dir = dir.to_str().unwrap().into();
    let mut config =
        Config { dir, batch_compression_threshold: ReadableSize(0), ..Config::default() };
    if setup == Setup::Retained {
        config.target_file_size = ReadableSize(KEPT_BYTES / 4);
        config.purge_threshold = ReadableSize(KEPT_BYTES * 4);
    }
    Box::new(RaftEngine(Engine::open(config).unwrap(), setup))
}

impl Store for RaftEngine {
    fn writer(&self, thread: u64) -> Writer<'_> {
        let (Self(engine, setup), mut batch, mut entries) = (self, LogBatch::default(), Vec::new());
        Box::new(move |first, values| {
            entries.resize_with(values.len(), BytesValue::new);
            for ((index, value), entry) in (first + 1..).zip(values).zip(&mut entries) {
                entry.value.clear();
                entry.value.extend(index.to_le_bytes());
                entry.value.extend_from_slice(value);
            }
            batch.add_entries::<Entries>(thread, &entries).unwrap();
            engine.write(&mut batch, *setup != Setup::Unsynced).unwrap();
            if let Some(index) = droppable(*setup, first, values) {
                engine.compact_to(thread, index + 1);
                engine.purge_expired_files().unwrap();
            }
        })
    }

    fn sync(&self) {
        // Its own `sync` writes an empty batch, which returns before it syncs.
        let mut batch = LogBatch::default();
        batch.put(0, b"synced".into(), vec![]).unwrap();
        self.0.write(&mut batch, true).unwrap();
    }

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        let (engine, mut entries) = (&self.0, Vec::new());
        for group in engine.raft_groups() {
            let (first, end) =
                (engine.first_index(group).unwrap(), engine.last_index(group).unwrap() + 1);
            for start in (first..end).step_by(1000) {
                engine
                    .fetch_entries_to::<Entries>(
                        group,
                        start,
                        end.min(start + 1000),
                        None,
                        &mut entries,
                    )
                    .unwrap();
                entries.drain(..).for_each(|entry| visit(&entry.value[8..]));
            }
        }
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        visit(&self.0.get_entry::<Entries>(0, index + 1).unwrap().unwrap().value[8..]);
    }
}
