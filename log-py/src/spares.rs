//! Lets a loop over a reader use the same two `Entry` objects again and again, as `zip` does its
//! tuple. Making and freeing an object takes longer than reading an entry.
//!
//! An object is rewritten only while nothing else refers to it, so to Python it never changes.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::Deref;

use pyo3::prelude::*;

use crate::entry::Entry;

/// What an `Entry` object holds. Only [`Spares`] can replace it.
pub struct Contents(UnsafeCell<tidelog::Entry>);

// SAFETY: the only write, in `Spares::wrap`, is made while no other reference exists.
unsafe impl Sync for Contents where tidelog::Entry: Send + Sync {}

impl From<tidelog::Entry> for Contents {
    fn from(entry: tidelog::Entry) -> Self {
        Self(entry.into())
    }
}

impl Deref for Contents {
    type Target = tidelog::Entry;

    #[inline]
    fn deref(&self) -> &tidelog::Entry {
        // SAFETY: whoever borrows this keeps a reference to its object, which rules out a write.
        unsafe { &*self.0.get() }
    }
}

/// The last two objects that a reader gave out: a `for` loop's variable still holds the newer one
/// when it asks for the next.
#[derive(Default)]
pub struct Spares {
    older: Option<Py<Entry>>,
    newer: Option<Py<Entry>>,
}

impl Spares {
    /// An object for `entry`: the older spare if Python has let go of it, or else a new one.
    #[inline]
    pub fn wrap(&mut self, py: Python<'_>, entry: &tidelog::Entry) -> PyResult<Py<Entry>> {
        let object = match self.older.take().map(|spare| spare.into_bound(py)) {
            // SAFETY: `spare` keeps the object alive, and the GIL is held.
            Some(spare) if unsafe { pyo3::ffi::Py_REFCNT(spare.as_ptr()) } == 1 => {
                // SAFETY: ours is the only reference, and no other can be made meanwhile: the
                // class has no weak references, and the garbage collector does not track it.
                unsafe { &mut *spare.get().0.0.get() }.clone_from(entry);
                spare
            }
            _ => Bound::new(py, Entry::from(entry.clone()))?,
        };
        self.older = self.newer.replace(object.clone().unbind());
        Ok(object.unbind())
    }
}
