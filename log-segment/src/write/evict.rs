//! Closes the active segment's file for the file cache, and opens it again for the next append.
//!
//! It is closed only while all that was submitted is durable. A failed write is reported to the
//! handle that made it, so that handle must last until the sync.

use super::cached_file::ClosedFile;
use super::{Queue, Writer};
use crate::store::Store;
use crate::{Error, Result};

impl Store {
    /// Closes the files that are not in use. It waits for no thread that may be in a disk call.
    pub fn close_idle_files(&self) {
        self.cache.clear();
        let close = |writer| self.close_active_file(writer) & self.close_metadata_files(writer);
        if !self.writer.as_ref().is_none_or(close) {
            self.dir.cache.keep_listed();
        }
    }

    /// Says whether the file is closed now.
    fn close_active_file(&self, writer: &Writer) -> bool {
        let Some(mut queue) = writer.queue.try_lock() else { return false };
        if !queue.may_flush() || !matches!(writer.outcome(writer.last_number()), Some(Ok(()))) {
            return false;
        }
        let Some(open) = queue.open.clone() else { return true };
        let Some(file) = &open.file else { return true };
        let on_disk = writer.mark_queue_on_disk();
        let Some(closed) = ClosedFile::of(file) else { return false };
        let evicted = open.evicted();
        self.set_active(evicted.clone());
        (queue.open, queue.evicted) = (Some(evicted), Some(closed));
        drop(on_disk);
        drop(queue);
        true
    }

    /// Opens all that a sync needs. That comes before a batch gets its offsets, so that a process
    /// which is out of descriptors refuses the batch and can go on later.
    #[cold]
    pub(super) fn reopen_files(&self, writer: &Writer, queue: &mut Queue) -> Result<()> {
        let _on_disk = writer.mark_queue_on_disk();
        let (Some(closed), Some(evicted)) = (&queue.evicted, &queue.open) else {
            return Err(Error::closed());
        };
        self.reopen_metadata_files(writer)?;
        let open = evicted.with_file(Some(writer.claim.reopen(closed)?));
        self.set_active(open.clone());
        (queue.open, queue.evicted) = (Some(open), None);
        Ok(())
    }
}
