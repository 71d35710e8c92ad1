//! Grows the active segment ahead of its batches. A batch gets offsets only once its room on disk
//! is allocated, so a full disk refuses it cleanly.

use std::ops::Range;

use super::{Queue, Writer};
use crate::dir::{File, SPARE};
use crate::store::Store;
use crate::{Error, ErrorKind, Result};

/// The active segment grows by steps that double within these bounds.
pub(super) const STEP: Range<u64> = 64 << 10..32 << 20;

impl Queue {
    fn file(&self) -> Result<File> {
        self.open.as_ref().and_then(|open| open.file.clone()).ok_or_else(Error::closed)
    }

    fn note_allocated(&mut self, end: u64) {
        self.allocated = self.allocated.max(end);
        self.allocation_step = (self.allocation_step * 2).min(STEP.end);
    }
}

impl Store {
    /// Makes room up to `end`, and a step further if the disk has it.
    #[cold]
    pub(super) fn allocate(&self, writer: &Writer, queue: &mut Queue, end: u64) -> Result<()> {
        let (_on_disk, file) = (writer.mark_queue_on_disk(), queue.file()?);
        // Growing a file that someone has shortened would hide that from the next write.
        writer.claim.check_in_place(&file, queue.allocated)?;
        let ahead = (end + queue.allocation_step).min(self.options.seal_bytes()).max(end);
        let reserved = self.keep_reserve(writer);
        let grown = reserved.clone().and_then(|()| file.allocate(queue.allocated..ahead));
        let allocated = match grown {
            Ok(()) => ahead,
            Err(error) if error.kind() != ErrorKind::Full => return Err(error),
            Err(_) => {
                writer.note_full_disk();
                let just_enough = || file.allocate(queue.allocated..end);
                match self.options.use_reserve {
                    true => self.dir.with_reserve(just_enough)?,
                    false => reserved.and_then(|()| self.dir.giving_up(SPARE, just_enough))?,
                }
                end
            }
        };
        queue.note_allocated(allocated);
        Ok(())
    }

    /// Takes the next step early if little room is left, while submits go on. A failure is left for
    /// the submit that needs the room to meet and report.
    pub fn allocate_ahead(&self, writer: &Writer) {
        let mut queue = writer.queue.lock();
        let start = queue.allocated;
        let end = (start + queue.allocation_step).min(self.options.seal_bytes());
        let is_low = start.saturating_sub(queue.tip.bytes) < queue.allocation_step / 2;
        if !is_low || end <= start || !queue.may_flush() || self.writable().is_err() {
            return;
        }
        let Ok(file) = queue.file() else { return };
        // Holding the flusher keeps a roll or a close from sealing the file meanwhile.
        let flusher = queue.flusher.take();
        drop(queue);
        let grow = || {
            writer.claim.check_in_place(&file, start)?;
            self.keep_reserve(writer)?;
            file.allocate(start..end)
        };
        let grown = super::flush::catch_disk_panic(grow);
        let mut queue = writer.queue.lock();
        if grown.is_ok() {
            queue.note_allocated(end);
        }
        queue.flusher = flusher;
        writer.release(queue);
    }

    fn keep_reserve(&self, writer: &Writer) -> Result<()> {
        let header_bytes = writer.producers.lock().room();
        self.dir.giving_up(SPARE, || self.dir.keep_reserve(header_bytes))
    }
}
