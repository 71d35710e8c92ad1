//! An entry as C sees it: pointers into bytes that are kept alive just behind them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use tidelog::Entry;

use crate::pointer::given;
use crate::status::{guard, release, tidelog_status};

/// In place of an offset: none, or an open end of a range.
pub const TIDELOG_NO_OFFSET: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// Bytes that belong to someone else. They do not end in NUL, and have no alignment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tidelog_bytes {
    pub data: *const c_void,
    pub length: usize,
}

impl tidelog_bytes {
    #[inline]
    pub(crate) fn of(bytes: Option<&[u8]>) -> Self {
        let (data, length) = bytes.map_or((ptr::null(), 0), |bytes| (bytes.as_ptr(), bytes.len()));
        Self { data: data.cast(), length }
    }
}

/// One of an entry's headers.
#[repr(C)]
pub struct tidelog_header {
    pub name: tidelog_bytes,
    /// In a stored entry, `data` is NULL if a Kafka producer has sent a null.
    pub value: tidelog_bytes,
}

/// A stored entry, whose bytes have not been copied. Only the library makes these, and later
/// versions may add fields at the end.
#[repr(C)]
pub struct tidelog_entry {
    pub offset: u64,
    /// Unix milliseconds: the timestamp that it was given, or else the time of its append.
    pub timestamp: i64,
    /// `data` is NULL if it has no key.
    pub key: tidelog_bytes,
    /// `data` is NULL for a tombstone.
    pub value: tidelog_bytes,
    pub headers: *const tidelog_header,
    pub header_count: usize,
}

/// Every `tidelog_entry` is the first field of one of these.
#[repr(C)]
pub(crate) struct Held {
    view: MaybeUninit<tidelog_entry>,
    entry: Option<Entry>,
    headers: Vec<tidelog_header>,
}

impl Held {
    pub fn empty() -> Self {
        Self { view: MaybeUninit::uninit(), entry: None, headers: Vec::new() }
    }

    /// The result is valid until `self` is changed or moved.
    #[inline(always)]
    pub fn show(&mut self, entry: &Entry) -> *mut tidelog_entry {
        let parts = entry.parts();
        let (key, value) = (tidelog_bytes::of(parts.key()), tidelog_bytes::of(parts.value()));
        let (offset, timestamp) =
            (entry.offset().0, parts.timestamp().unwrap_or(entry.append_time()));
        self.headers.clear();
        for (name, value) in parts.headers().nullable() {
            let (name, value) = (tidelog_bytes::of(Some(name)), tidelog_bytes::of(value));
            self.headers.push(tidelog_header { name, value });
        }
        let (headers, header_count) = (self.headers.as_ptr(), self.headers.len());
        self.view.write(tidelog_entry { offset, timestamp, key, value, headers, header_count });
        match &mut self.entry {
            Some(held) => held.clone_from(entry),
            None => self.entry = Some(entry.clone()),
        }
        ptr::from_mut(self).cast()
    }

    /// An entry that C owns.
    pub fn boxed(entry: Entry) -> *mut tidelog_entry {
        Box::leak(Box::new(Self::empty())).show(&entry)
    }
}

/// Keeps an entry past the call that would end it, without copying its bytes. The clone stays
/// valid whatever happens to the log, until tidelog_entry_free. `entry` must be a pointer that
/// the library gave, not a copy of the struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_entry_clone(
    entry: *const tidelog_entry,
    out: Option<&mut MaybeUninit<*mut tidelog_entry>>,
) -> tidelog_status {
    guard(|| {
        let out = given(out, "out")?.write(ptr::null_mut());
        // SAFETY: the library hands out entries only as the start of a `Held`.
        let held = unsafe { entry.cast::<Held>().as_ref() };
        *out = Held::boxed(given(held.and_then(|held| held.entry.clone()), "entry")?);
        Ok(())
    })
}

/// Frees an entry from tidelog_get or tidelog_entry_clone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_entry_free(entry: *mut tidelog_entry) {
    if !entry.is_null() {
        // SAFETY: both of those functions return `Held::boxed`.
        release(unsafe { Box::from_raw(entry.cast::<Held>()) });
    }
}
