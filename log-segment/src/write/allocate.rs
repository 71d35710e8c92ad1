//! Grows the active segment ahead of its batches. A batch gets offsets only once its room on disk
//! is allocated, so a full disk refuses it cleanly.

use super::Appender;
use super::flush::catch_disk_panic;
use super::queue::{Queue, STEP};
use crate::dir::File;
use crate::format::SPARE;
use crate::{Error, ErrorKind, Result};

impl Queue {
    fn file(&self) -> Result<File> {
        self.open.as_ref().and_then(|open| open.file.clone()).ok_or_else(Error::closed)
    }

    fn record_allocated(&mut self, end: u64) {
        self.allocated = self.allocated.max(end);
        self.allocation_step = (self.allocation_step * 2).min(STEP.end);
    }
}

impl Appender {
    /// Makes room up to `end`, and a step further if the disk has it.
    #[cold]
    pub(super) fn allocate(&self, queue: &mut Queue, end: u64) -> Result<()> {
        let (_in_disk_call, file) = (self.enter_disk_call(), queue.file()?);
        // Growing a file that someone has shortened would hide that from the next write.
        self.writer_lock.check_in_place(&file, queue.allocated)?;
        let ahead = (end + queue.allocation_step).min(self.segments.options.seal_bytes()).max(end);
        let reserved = self.keep_reserve();
        let grown = reserved.clone().and_then(|()| file.allocate(queue.allocated..ahead));
        let allocated = match grown {
            Ok(()) => ahead,
            Err(error) if error.kind() != ErrorKind::Full => return Err(error),
            Err(_) => {
                self.wakeups.request_punch();
                let just_enough = || file.allocate(queue.allocated..end);
                match self.segments.options.use_reserve {
                    true => self.segments.dir.with_reserve(just_enough)?,
                    false => reserved
                        .and_then(|()| self.segments.dir.retry_without(SPARE, just_enough))?,
                }
                end
            }
        };
        queue.record_allocated(allocated);
        Ok(())
    }

    /// Takes the next step early if little room is left, while submits go on. A failure is left for
    /// the submit that needs the room to meet and report.
    pub fn allocate_ahead(&self) {
        let mut queue = self.queue.lock();
        let start = queue.allocated;
        let end = (start + queue.allocation_step).min(self.segments.options.seal_bytes());
        let is_low = start.saturating_sub(queue.tail.bytes) < queue.allocation_step / 2;
        if !is_low || end <= start || !queue.may_flush() || self.check_writable().is_err() {
            return;
        }
        let Ok(file) = queue.file() else { return };
        // The queue is unlocked meanwhile. Taking the flusher keeps a roll or a close from sealing
        // the file.
        let flusher = queue.flusher.take();
        drop(queue);
        let grow = || {
            self.writer_lock.check_in_place(&file, start)?;
            self.keep_reserve()?;
            file.allocate(start..end)
        };
        let grown = catch_disk_panic(grow);
        let mut queue = self.queue.lock();
        if grown.is_ok() {
            queue.record_allocated(end);
        }
        queue.flusher = flusher;
        self.unlock_and_wake(queue);
    }

    fn keep_reserve(&self) -> Result<()> {
        let header_bytes = self.producers.lock().room();
        self.segments.dir.retry_without(SPARE, || self.segments.dir.keep_reserve(header_bytes))
    }
}
