use std::path::Path;

use log_segment::{Batch, Log, Options, Retention, SyncMode};

use super::{KEPT_BYTES, Setup, Store, Writer};

pub fn open(dir: &Path, setup: Setup) -> Box<dyn Store> {
    let options = match setup {
        Setup::Durable => Options::new(),
        Setup::Retained => Options::new().retention(Retention::new().max_bytes(KEPT_BYTES)),
        Setup::Unsynced => Options::new().sync_mode(SyncMode::Manual),
    };
    Box::new(options.open(dir).unwrap())
}

impl Store for Log {
    fn writer(&self, _thread: u64) -> Writer<'_> {
        let mut batch = Batch::new();
        Box::new(move |_, values| match values {
            [value] => _ = self.append(value).unwrap(),
            _ => {
                batch.clear();
                values.iter().for_each(|value| batch.push(value));
                self.append_batch(&batch).unwrap();
            }
        })
    }

    fn sync(&self) {
        Log::sync(self).unwrap();
    }

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        // Retention must not overtake the reader.
        self.maintain().unwrap();
        let mut reader = self.read(..).unwrap();
        while let Some(entry) = reader.next_ref() {
            visit(entry.unwrap().value().unwrap());
        }
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        visit(Log::get(self, index).unwrap().unwrap().value().unwrap());
    }
}
