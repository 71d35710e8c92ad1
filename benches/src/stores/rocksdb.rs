//! The system's RocksDB through its C interface, which spares half an hour of compiling. The WAL is
//! on and its files are recycled, compression is off, and keys ascend within each thread.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use super::{Setup, Store, Writer, droppable};

type Handle = *mut c_void;
type Failure = *mut *mut c_char;

#[link(name = "rocksdb")]
unsafe extern "C" {
    fn rocksdb_options_create() -> Handle;
    fn rocksdb_options_destroy(options: Handle);
    fn rocksdb_options_set_create_if_missing(options: Handle, value: u8);
    fn rocksdb_options_set_compression(options: Handle, value: c_int);
    fn rocksdb_options_set_recycle_log_file_num(options: Handle, value: usize);
    fn rocksdb_options_set_wal_recovery_mode(options: Handle, value: c_int);
    fn rocksdb_options_set_manual_wal_flush(options: Handle, value: u8);
    fn rocksdb_open(options: Handle, path: *const c_char, failure: Failure) -> Handle;
    fn rocksdb_close(db: Handle);
    fn rocksdb_flush_wal(db: Handle, sync: u8, failure: Failure);
    fn rocksdb_writeoptions_create() -> Handle;
    fn rocksdb_writeoptions_set_sync(options: Handle, value: u8);
    fn rocksdb_writeoptions_destroy(options: Handle);
    fn rocksdb_readoptions_create() -> Handle;
    fn rocksdb_readoptions_destroy(options: Handle);
    fn rocksdb_writebatch_create() -> Handle;
    fn rocksdb_writebatch_destroy(batch: Handle);
    fn rocksdb_writebatch_put(
        batch: Handle,
        key: *const u8,
        size: usize,
        value: *const u8,
        value_size: usize,
    );
    fn rocksdb_writebatch_delete_range(
        batch: Handle,
        from: *const u8,
        size: usize,
        to: *const u8,
        to_size: usize,
    );
    fn rocksdb_write(db: Handle, options: Handle, batch: Handle, failure: Failure);
    fn rocksdb_get_pinned(
        db: Handle,
        options: Handle,
        key: *const u8,
        size: usize,
        failure: Failure,
    ) -> Handle;
    fn rocksdb_pinnableslice_value(slice: Handle, size: *mut usize) -> *const u8;
    fn rocksdb_pinnableslice_destroy(slice: Handle);
    fn rocksdb_create_iterator(db: Handle, options: Handle) -> Handle;
    fn rocksdb_iter_seek_to_first(iterator: Handle);
    fn rocksdb_iter_valid(iterator: Handle) -> u8;
    fn rocksdb_iter_value(iterator: Handle, size: *mut usize) -> *const u8;
    fn rocksdb_iter_next(iterator: Handle);
    fn rocksdb_iter_destroy(iterator: Handle);
}

const POINT_IN_TIME_RECOVERY: c_int = 2;

fn checked<T>(call: impl FnOnce(Failure) -> T) -> T {
    let mut failure = null_mut();
    let outcome = call(&raw mut failure);
    // SAFETY: RocksDB sets it to a C string or not at all.
    assert!(failure.is_null(), "{:?}", unsafe { CStr::from_ptr(failure) });
    outcome
}

fn key(thread: u64, index: u64) -> [u8; 8] {
    (thread << 48 | index).to_be_bytes()
}

struct RocksDb {
    db: Handle,
    writing: Handle,
    reading: Handle,
    setup: Setup,
}

// SAFETY: a database and its options may be used from many threads at once.
unsafe impl Sync for RocksDb {}

pub fn open(dir: &Path, setup: Setup) -> Box<dyn Store> {
    let path = CString::new(dir.to_str().unwrap()).unwrap();
    // SAFETY: each handle comes from its own constructor, and the path outlives the call.
    unsafe {
        let (options, writing) = (rocksdb_options_create(), rocksdb_writeoptions_create());
        rocksdb_options_set_create_if_missing(options, 1);
        rocksdb_options_set_compression(options, 0);
        rocksdb_options_set_recycle_log_file_num(options, 4);
        rocksdb_options_set_wal_recovery_mode(options, POINT_IN_TIME_RECOVERY);
        rocksdb_options_set_manual_wal_flush(options, (setup == Setup::Unsynced).into());
        rocksdb_writeoptions_set_sync(writing, (setup != Setup::Unsynced).into());
        let db = checked(|failure| rocksdb_open(options, path.as_ptr(), failure));
        rocksdb_options_destroy(options);
        Box::new(RocksDb { db, writing, reading: rocksdb_readoptions_create(), setup })
    }
}

impl Drop for RocksDb {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and nothing borrows them any more.
        unsafe {
            rocksdb_close(self.db);
            rocksdb_writeoptions_destroy(self.writing);
            rocksdb_readoptions_destroy(self.reading);
        }
    }
}

impl Store for RocksDb {
    fn writer(&self, thread: u64) -> Writer<'_> {
        // SAFETY: the handles are live, and the batch copies each key and value as it is given.
        Box::new(move |first, values| unsafe {
            let batch = rocksdb_writebatch_create();
            for (index, value) in (first..).zip(values) {
                rocksdb_writebatch_put(
                    batch,
                    key(thread, index).as_ptr(),
                    8,
                    value.as_ptr(),
                    value.len(),
                );
            }
            if let Some(index) = droppable(self.setup, first, values) {
                rocksdb_writebatch_delete_range(
                    batch,
                    key(thread, 0).as_ptr(),
                    8,
                    key(thread, index).as_ptr(),
                    8,
                );
            }
            checked(|failure| rocksdb_write(self.db, self.writing, batch, failure));
            rocksdb_writebatch_destroy(batch);
        })
    }

    fn sync(&self) {
        // SAFETY: the handle is live.
        checked(|failure| unsafe { rocksdb_flush_wal(self.db, 1, failure) });
    }

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        // SAFETY: a value is used only while the iterator stands on it.
        unsafe {
            let (iterator, mut size) = (rocksdb_create_iterator(self.db, self.reading), 0);
            rocksdb_iter_seek_to_first(iterator);
            while rocksdb_iter_valid(iterator) != 0 {
                let value = rocksdb_iter_value(iterator, &raw mut size);
                visit(std::slice::from_raw_parts(value, size));
                rocksdb_iter_next(iterator);
            }
            rocksdb_iter_destroy(iterator);
        }
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        // SAFETY: the value is used only while it is pinned.
        unsafe {
            let (key, mut size) = (key(0, index), 0);
            let pinned = checked(|failure| {
                rocksdb_get_pinned(self.db, self.reading, key.as_ptr(), 8, failure)
            });
            assert!(!pinned.is_null());
            let value = rocksdb_pinnableslice_value(pinned, &raw mut size);
            visit(std::slice::from_raw_parts(value, size));
            rocksdb_pinnableslice_destroy(pinned);
        }
    }
}
