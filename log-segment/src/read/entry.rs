//! An entry that shares the bytes it was read from. One is made only once it has passed a checksum.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{EntryRef, Headers, Offset};

/// One entry. Its bytes stay valid for as long as it lives, whatever happens to the log; until
/// then it also holds on to the space of a deleted segment.
pub struct Entry {
    pub(super) window: Arc<Bytes>,
    pub(super) bytes: Range<usize>,
    pub(super) offset: Offset,
    pub(super) append_time: i64,
}

impl Entry {
    /// Its parts at once, for a caller who wants them all.
    #[inline]
    pub fn parts(&self) -> EntryRef<'_> {
        EntryRef::parse(&self.window[self.bytes.clone()]).unwrap_or_default()
    }

    /// When its batch was appended.
    #[inline]
    pub fn append_time(&self) -> i64 {
        self.append_time
    }

    /// Its offset.
    #[inline]
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// Its value, or `None` for a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.parts().value()
    }

    /// Its key, if it has one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.parts().key()
    }

    /// Its headers, in the order given.
    #[inline]
    pub fn headers(&self) -> Headers<'_> {
        self.parts().headers()
    }

    /// The timestamp that it was given, or else its append time, in Unix milliseconds.
    #[inline]
    pub fn timestamp(&self) -> i64 {
        self.parts().timestamp().unwrap_or(self.append_time)
    }
}

impl Clone for Entry {
    #[inline]
    fn clone(&self) -> Self {
        Self { window: self.window.clone(), bytes: self.bytes.clone(), ..*self }
    }

    /// Neighbours share their bytes, so this seldom touches the count of references.
    #[inline]
    fn clone_from(&mut self, source: &Self) {
        if !Arc::ptr_eq(&self.window, &source.window) {
            self.window = source.window.clone();
        }
        (self.bytes, self.offset, self.append_time) =
            (source.bytes.clone(), source.offset, source.append_time);
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| bytes.escape_ascii().to_string());
        f.debug_struct("Entry")
            .field("offset", &self.offset.0)
            .field("key", &text(self.key()))
            .field("value", &text(self.value()))
            .finish_non_exhaustive()
    }
}
