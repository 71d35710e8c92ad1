//! It fills 24 MiB with zeros as it opens, which is not timed. With retention on it checkpoints at
//! two thirds of that and reuses its files; without, it never checkpoints.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use okaywal::{Configuration, Entry, EntryId, LogManager, SegmentReader, WriteAheadLog};

use super::{KEPT_BYTES, Setup, Store, Writer};

#[derive(Clone, Debug, Default)]
struct Recovered(Arc<Mutex<Vec<Vec<u8>>>>);

impl LogManager for Recovered {
    fn recover(&mut self, entry: &mut Entry<'_>) -> io::Result<()> {
        self.0.lock().unwrap().extend(entry.read_all_chunks()?.into_iter().flatten());
        Ok(())
    }

    fn checkpoint_to(
        &mut self,
        _: EntryId,
        _: &mut SegmentReader,
        _: &WriteAheadLog,
    ) -> io::Result<()> {
        Ok(())
    }
}

struct Okaywal(Option<WriteAheadLog>, Recovered);

pub fn open(dir: &Path, setup: Setup) -> Box<dyn Store> {
    let config = Configuration::default_for(dir).preallocate_bytes(24 << 20).buffer_bytes(1 << 20);
    let config = config.checkpoint_after_bytes(if setup == Setup::Retained {
        KEPT_BYTES / 4
    } else {
        u64::MAX
    });
    let recovered = Recovered::default();
    Box::new(Okaywal(Some(config.open(recovered.clone()).unwrap()), recovered))
}

impl Drop for Okaywal {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown().unwrap();
    }
}

impl Store for Okaywal {
    fn writer(&self, _thread: u64) -> Writer<'_> {
        Box::new(|_, values| {
            let mut entry = self.0.as_ref().unwrap().begin_entry().unwrap();
            values.iter().for_each(|value| _ = entry.write_chunk(value).unwrap());
            entry.commit().unwrap();
        })
    }

    fn sync(&self) {}

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        self.1.0.lock().unwrap().iter().for_each(|value| visit(value));
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        visit(&self.1.0.lock().unwrap()[index as usize]);
    }
}
