//! What C passes, as Rust values. Null and impossible lengths become errors before memory is read.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tidelog::{Error, ErrorKind, Result};

use crate::status::invalid;

/// No limit of a log can be raised past this.
const MAX_BYTES: usize = 1 << 30;

/// The caller's own pointer, which is only ever handed back to its callbacks.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut c_void);

// SAFETY: it is never read here, and the header says on which threads each callback gets it.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(context: *mut c_void) -> Self {
        Self(context)
    }

    pub fn get(self) -> *mut c_void {
        self.0
    }
}

#[cold]
fn null(name: &str) -> Error {
    invalid(format!("`{name}` must not be NULL"))
}

#[inline]
pub(crate) fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

/// Sets an output that the caller may have declined.
#[inline]
pub(crate) fn put<T>(out: Option<&mut MaybeUninit<T>>, value: impl Into<T>) {
    if let Some(out) = out {
        out.write(value.into());
    }
}

/// Sets the output for a new handle to NULL, which it stays after any failure.
pub(crate) fn cleared<T>(
    out: Option<&mut MaybeUninit<Option<Box<T>>>>,
) -> Result<&mut Option<Box<T>>> {
    Ok(given(out, "out")?.write(None))
}

/// # Safety
/// `items` is null or points to `count` items that outlive `'a`, unless `count` is refused.
#[inline]
pub(crate) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if items.is_null() {
        return Err(null(name));
    }
    if count > MAX_BYTES / size_of::<T>() {
        let message = format!("`{name}` has a length of {count}, which is more than 1 GiB");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    // SAFETY: not null, of a possible size, and valid by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}

/// An array for the library to fill.
///
/// # Safety
/// As for [`array`], and nothing else uses the items meanwhile.
#[inline]
pub(crate) unsafe fn room<'a, T>(
    items: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    let items = items.cast::<MaybeUninit<T>>();
    // SAFETY: the caller's promise is passed on.
    if unsafe { array(items, count, name) }?.is_empty() {
        return Ok(&mut []);
    }
    // SAFETY: as above, and `array` has checked the pointer and the count.
    Ok(unsafe { std::slice::from_raw_parts_mut(items, count) })
}

/// # Safety
/// As for [`array`].
#[inline]
pub(crate) unsafe fn bytes<'a>(data: *const c_void, length: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise is the same.
    unsafe { array(data.cast(), length, name) }
}

/// Copies what `fill` gives, when told the room, to a buffer that may be uninitialised.
///
/// # Safety
/// `buffer` is null or has room for `capacity` bytes.
pub(crate) unsafe fn copy_out<B: AsRef<[u8]>>(
    buffer: *mut c_void,
    capacity: usize,
    fill: impl FnOnce(usize) -> Result<B>,
) -> Result<usize> {
    // SAFETY: the caller's promise; `MaybeUninit` asks nothing of the contents.
    let room = unsafe { array::<MaybeUninit<u8>>(buffer.cast(), capacity, "buffer") }?.len();
    let filled = fill(room)?;
    let length = filled.as_ref().len().min(room);
    if length > 0 {
        // SAFETY: `length` is within both, and `filled` is not the caller's memory.
        unsafe { buffer.cast::<u8>().copy_from_nonoverlapping(filled.as_ref().as_ptr(), length) };
    }
    Ok(length)
}

/// # Safety
/// `string` is null, or ends in NUL and outlives `'a`.
pub(crate) unsafe fn path<'a>(string: *const c_char, name: &str) -> Result<&'a Path> {
    if string.is_null() {
        return Err(null(name));
    }
    // SAFETY: not null, and valid by the caller's promise.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(string) }.to_bytes()).as_ref())
}

/// # Safety
/// As for [`path`].
pub(crate) unsafe fn text<'a>(string: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise is the same.
    let raw = unsafe { path(string, name) }?;
    raw.to_str().ok_or_else(|| invalid(format!("`{name}` must be UTF-8, and {raw:?} is not")))
}

/// Reads a struct that starts with its own size. A newer header's is taken if it leaves every
/// field that this version lacks at zero.
///
/// # Safety
/// `pointer` is null or points to that many bytes, and any bits are a valid `T`.
pub(crate) unsafe fn sized<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: every version of the struct starts with its size.
    let size = *given(unsafe { pointer.cast::<usize>().as_ref() }, name)?;
    if !(size_of::<T>()..=4096).contains(&size) {
        return Err(invalid(format!("the `size` of `{name}` is {size}: set it to its sizeof")));
    }
    // SAFETY: the caller has `size` bytes there, which is at least a `T`.
    let (known, newer) =
        unsafe { (&*pointer, bytes(pointer.add(1).cast(), size - size_of::<T>(), name)?) };
    if newer.iter().any(|&byte| byte != 0) {
        let message = format!("`{name}` sets a field that this libtidelog is too old to know");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(known)
}
