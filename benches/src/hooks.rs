//! What the benchmark changes or watches below every contender alike: syncs, the heap, the cache.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// While set, every sync takes 1 ms longer, as on an ordinary disk.
pub static SLOW_SYNCS: AtomicBool = AtomicBool::new(false);
/// The same for another process: this variable names a file, and syncs are slow while that exists.
pub const SLOW_SYNCS_WHILE: &str = "SLOW_SYNCS_WHILE";
static SLOW_FLAG: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os(SLOW_SYNCS_WHILE).map(Into::into));
static SYNCS: AtomicU64 = AtomicU64::new(0);

fn sync_with(call: libc::c_long, fd: libc::c_int) -> libc::c_int {
    SYNCS.fetch_add(1, Relaxed);
    if SLOW_SYNCS.load(Relaxed) || SLOW_FLAG.as_ref().is_some_and(|it| it.exists()) {
        std::thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: both system calls take one descriptor, and fail cleanly on a bad one.
    unsafe { libc::syscall(call, fd) as libc::c_int }
}

// These take the place of the C library's, for the Rust and the C contenders.
#[unsafe(no_mangle)]
extern "C" fn fsync(fd: libc::c_int) -> libc::c_int {
    sync_with(libc::SYS_fsync, fd)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: libc::c_int) -> libc::c_int {
    sync_with(libc::SYS_fdatasync, fd)
}

/// Waits until the file system of `dir` has written all that it holds.
pub fn settle(dir: &Path) {
    let dir = File::open(dir).unwrap();
    // SAFETY: the descriptor is open.
    assert_eq!(unsafe { libc::syncfs(dir.as_raw_fd()) }, 0);
}

/// Drops the files below `dir` from the page cache.
pub fn evict(dir: &Path) {
    settle(dir);
    evict_clean(dir);
}

fn evict_clean(path: &Path) {
    std::fs::read_dir(path).into_iter().flatten().flatten().for_each(|it| evict_clean(&it.path()));
    if let Ok(file) = File::open(path) {
        // SAFETY: the descriptor is open.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
}

/// Runs `work` as under `ulimit -n files`.
pub fn with_open_files<T>(files: u64, work: impl FnOnce() -> T) -> T {
    let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to one `rlimit`.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut before) }, 0);
    // SAFETY: as above.
    let set =
        |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    set(libc::rlimit { rlim_cur: files, ..before });
    let outcome = work();
    set(before);
    outcome
}

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static LIVE: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// What all threads did during `work`.
pub fn counted<T>(work: impl FnOnce() -> T) -> (T, [(&'static str, u64); 4]) {
    let totals = || {
        // SAFETY: `rusage` is plain integers.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to one `rusage`.
        assert_eq!(unsafe { libc::getrusage(libc::RUSAGE_SELF, &raw mut usage) }, 0);
        let io = std::fs::read_to_string("/proc/self/io").unwrap();
        let writes = io.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap();
        [
            ("syncs", SYNCS.load(Relaxed)),
            ("write calls", writes.parse().unwrap()),
            ("allocations", ALLOCATIONS.load(Relaxed)),
            ("context switches", (usage.ru_nvcsw + usage.ru_nivcsw) as u64),
        ]
    };
    let before = totals();
    let (outcome, _) = peak_heap(work);
    let mut counts = totals();
    counts.iter_mut().zip(before).for_each(|((_, count), (_, before))| *count -= before);
    (outcome, counts)
}

/// The most that Rust's heap grew by during `work`, in MiB.
pub fn peak_heap<T>(work: impl FnOnce() -> T) -> (T, f64) {
    LIVE.store(0, Relaxed);
    PEAK.store(0, Relaxed);
    IS_COUNTING.store(true, Relaxed);
    let outcome = work();
    IS_COUNTING.store(false, Relaxed);
    (outcome, PEAK.load(Relaxed) as f64 / f64::from(1 << 20))
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[inline]
fn count(bytes: isize) {
    if IS_COUNTING.load(Relaxed) {
        ALLOCATIONS.fetch_add((bytes > 0).into(), Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }
}

// SAFETY: it only counts, and passes every call with the caller's promises to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: see above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: see above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: see above.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: see above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
