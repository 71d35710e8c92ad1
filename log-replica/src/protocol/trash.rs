//! Lets the protocol hold files, and let go of them, without calling the disk.
//!
//! Dropping an unfinished repair or download deletes its file, and closing a checkpoint that has
//! been replaced frees its blocks. Either can take long, so a job does it.

use std::sync::{Arc, Mutex, PoisonError};

pub(super) type Discarded = Vec<Box<dyn Send + Sync>>;

/// What the protocol has let go of. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Trash(Arc<Mutex<Discarded>>);

impl Trash {
    pub fn guard<T: Send + Sync + 'static>(&self, value: T) -> Guarded<T> {
        Guarded { value: Some(Box::new(value)), trash: self.clone() }
    }

    pub fn take(&self) -> Discarded {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A value that goes to the [`Trash`] when it is dropped.
pub(super) struct Guarded<T: Send + Sync + 'static> {
    value: Option<Box<T>>,
    trash: Trash,
}

impl<T: Send + Sync + 'static> Guarded<T> {
    pub fn into_inner(mut self) -> T {
        *self.value.take().expect("only dropping takes the value")
    }
}

impl<T: Send + Sync + 'static> std::ops::Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only dropping takes the value")
    }
}

impl<T: Send + Sync + 'static> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.trash.0.lock().unwrap_or_else(PoisonError::into_inner).push(value);
        }
    }
}
