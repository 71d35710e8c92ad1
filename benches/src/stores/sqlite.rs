//! WAL mode with `synchronous=FULL`, mapped reads, and one connection that the threads take in
//! turn, since SQLite has one writer at a time. It has no checksums to check.

use std::path::Path;
use std::sync::Mutex;

use rusqlite::Connection;

use super::{Setup, Store, Writer, droppable};

struct Sqlite(Mutex<Connection>, Setup);

pub fn open(dir: &Path, setup: Setup) -> Box<dyn Store> {
    let db = Connection::open(dir.join("log.db")).unwrap();
    db.pragma_update(None, "locking_mode", "EXCLUSIVE").unwrap();
    db.pragma_update(None, "journal_mode", "WAL").unwrap();
    db.pragma_update(None, "synchronous", "FULL").unwrap();
    db.pragma_update(None, "mmap_size", 1_i64 << 31).unwrap();
    db.execute_batch("CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, value BLOB)")
        .unwrap();
    Box::new(Sqlite(Mutex::new(db), setup))
}

impl Store for Sqlite {
    fn writer(&self, _thread: u64) -> Writer<'_> {
        Box::new(|first, values| {
            let db = self.0.lock().unwrap();
            // Without durability, everything goes into one transaction.
            if db.is_autocommit() {
                db.prepare_cached("BEGIN").unwrap().execute([]).unwrap();
            }
            let mut insert = db.prepare_cached("INSERT INTO log (value) VALUES (?)").unwrap();
            values.iter().for_each(|value| _ = insert.execute([value]).unwrap());
            if let Some(index) = droppable(self.1, first, values) {
                db.execute("DELETE FROM log WHERE id <= ?", [index]).unwrap();
            }
            if self.1 != Setup::Unsynced {
                db.prepare_cached("COMMIT").unwrap().execute([]).unwrap();
            }
        })
    }

    fn sync(&self) {
        self.0.lock().unwrap().execute_batch("COMMIT").unwrap();
    }

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        let db = self.0.lock().unwrap();
        let mut select = db.prepare("SELECT value FROM log ORDER BY id").unwrap();
        let mut rows = select.query([]).unwrap();
        while let Some(row) = rows.next().unwrap() {
            visit(row.get_ref_unwrap(0).as_blob().unwrap());
        }
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        let db = self.0.lock().unwrap();
        let mut select = db.prepare_cached("SELECT value FROM log WHERE id = ?").unwrap();
        let mut rows = select.query([index + 1]).unwrap();
        visit(rows.next().unwrap().unwrap().get_ref_unwrap(0).as_blob().unwrap());
    }
}
