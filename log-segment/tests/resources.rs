//! What the store costs the process, counted. This is one test in a program of its own, since the
//! counts are the whole process's.

// It counts through /proc.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

use log_segment::{Batch, Log, Options, Retention};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn no_entry_is_allocated_for(log: &Log) {
    let mut batch = Batch::new();
    let mut append = || {
        batch.clear();
        (0..1000).for_each(|_| batch.push(&[7; 100]));
        log.append_batch(&batch).unwrap();
    };
    (0..3).for_each(|_| append());
    assert!(allocations(|| (0..20).for_each(|_| append())) < 100);
    assert!(allocations(|| assert_eq!(log.read(..).unwrap().flatten().count(), 23_000)) < 20);
    log.append(b"alone").unwrap();
    // Each sync encodes the marks.
    assert!(allocations(|| (0..200).for_each(|_| _ = log.append(b"alone").unwrap())) < 220);
}

fn open_files_do_not_grow_with_segments(log: &Log) {
    let before = open_files();
    (0..200).for_each(|_| _ = log.append(&[0; 100]).unwrap());
    assert!(log.stats().unwrap().segments.len() >= 200);
    assert_eq!(log.read(..).unwrap().flatten().count(), 200);
    assert!(open_files() - before <= 32);
    log.retain(&Retention::new().max_bytes(0)).unwrap();
    assert_eq!(open_files(), before);
}

fn closing_leaves_nothing_behind(dir: &std::path::Path) {
    let cycle = || {
        let log = Log::open(dir).unwrap();
        log.get(log.submit(b"").unwrap().wait().unwrap().start).unwrap();
    };
    cycle();
    let before = (LIVE_BYTES.load(Relaxed), open_files());
    (0..100).for_each(|_| cycle());
    assert_eq!((LIVE_BYTES.load(Relaxed), open_files()), before);
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains(dir.to_str().unwrap()));
}

#[test]
fn memory_and_files_stay_bounded() {
    let root = tempfile::tempdir().unwrap();
    no_entry_is_allocated_for(&Log::open(root.path().join("a")).unwrap());
    // The timer would roll this log at some moment, with the old and the new file both open.
    open_files_do_not_grow_with_segments(
        &Options::new().segment_bytes(1).background(false).open(root.path().join("b")).unwrap(),
    );
    closing_leaves_nothing_behind(&root.path().join("c"));
}
