//! Reads the batches that another copy of the log has sent.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{EncodedBatch, FormatError, LogId, Offset};

use super::entry::Entry;
use super::rows::Rows;
use crate::error::is_unsupported;
use crate::{Damage, Error, ErrorKind, Result};

/// The entries in what [`Source::read_batches`](crate::Source::read_batches) gave, checked as they
/// are handed out. It ends after an error.
#[derive(Debug)]
pub struct Entries {
    id: LogId,
    window: Arc<Bytes>,
    position: usize,
    offsets: Range<Offset>,
    rows: Option<Rows>,
}

impl Entries {
    /// Those entries of `batches`, from the log `id`, that are within `offsets`.
    pub fn new(id: LogId, batches: Bytes, offsets: Range<Offset>) -> Self {
        Self { id, window: Arc::new(batches), position: 0, offsets, rows: None }
    }

    /// Where to go on reading: past all that was handed out, and past any gap behind that.
    pub fn next_offset(&self) -> Offset {
        self.offsets.start
    }

    #[inline]
    fn advance(&mut self) -> Result<Option<Entry>, FormatError> {
        loop {
            if let Some(rows) = &mut self.rows {
                if let Some(entry) = rows.next().transpose().map_err(|(_, flaw)| flaw)? {
                    self.offsets.start = entry.offset + 1;
                    return Ok(Some(entry));
                }
                self.offsets.start = self.offsets.start.max(rows.end);
            }
            if self.offsets.is_empty() || self.position == self.window.len() {
                return Ok(None);
            }
            let batch = EncodedBatch::decode(&self.window[self.position..], self.id)?;
            if batch.header().first_offset > self.offsets.start {
                return Err(FormatError::Malformed);
            }
            self.rows =
                Some(Rows::new(&batch, self.window.clone(), self.position, self.offsets.clone())?);
            self.position += batch.as_bytes().len();
        }
    }
}

impl Iterator for Entries {
    type Item = Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Result<Entry>> {
        let entry = self.advance().map_err(|flaw| {
            (self.rows, self.position) = (None, self.window.len());
            received_flaw(self.offsets.start, flaw)
        });
        entry.transpose()
    }
}

/// The error for batches from another copy that do not decode at `offset`.
pub(crate) fn received_flaw(offset: Offset, flaw: FormatError) -> Error {
    match is_unsupported(flaw) {
        true => Error::new(ErrorKind::Unsupported, flaw),
        false => Error::damaged(Damage::new("what was received", offset..offset + 1, flaw)),
    }
}
