//! Its `flush` does not sync the segments, so the last sync is done for it, on every file.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use commitlog::message::{MessageBuf, MessageSet};
use commitlog::{CommitLog, LogOptions, ReadLimit};

use super::{Setup, Store, Writer};

struct Commitlog(Mutex<CommitLog>, PathBuf);

pub fn open(dir: &Path, _: Setup) -> Box<dyn Store> {
    let mut options = LogOptions::new(dir);
    options.index_max_items(1_000_000);
    Box::new(Commitlog(Mutex::new(CommitLog::new(options).unwrap()), dir.into()))
}

impl Store for Commitlog {
    fn writer(&self, _thread: u64) -> Writer<'_> {
        let (mut log, mut batch) = (self.0.lock().unwrap(), MessageBuf::default());
        Box::new(move |_, values| {
            batch.clear();
            values.iter().for_each(|value| batch.push(value).unwrap());
            log.append(&mut batch).unwrap();
        })
    }

    fn sync(&self) {
        self.0.lock().unwrap().flush().unwrap();
        for entry in std::fs::read_dir(&self.1).unwrap() {
            std::fs::File::open(entry.unwrap().path()).unwrap().sync_data().unwrap();
        }
    }

    /// Each read checks the checksums of what it returns.
    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        let (log, mut next) = (self.0.lock().unwrap(), 0);
        while next < log.next_offset() {
            let messages = log.read(next, ReadLimit::max_bytes(256 << 10)).unwrap();
            messages.iter().for_each(|message| visit(message.payload()));
            next += messages.len() as u64;
        }
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        let messages = self.0.lock().unwrap().read(index, ReadLimit::max_bytes(200)).unwrap();
        visit(messages.iter().next().unwrap().payload());
    }
}
