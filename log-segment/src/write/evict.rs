//! Closes the active segment's file for the file cache, and opens it again for the next append.
//!
//! It is closed only while all that was submitted is durable. A failed write is reported to the
//! handle that made it, so that handle must last until the sync.

use super::Appender;
use super::queue::Queue;
use crate::file_cache::Evict;
use crate::files::ClosedFile;
use crate::{Error, Result};

impl Appender {
    /// Closes the files that are not in use. It waits for no thread that may be in a disk call.
    pub fn close_idle_files(&self) {
        self.segments.evict(true);
        if !self.close_files_for_sync() {
            self.segments.dir.cache.keep_listed();
        }
    }

    /// Closes what a sync needs, unless a sync is owed, and says whether all is closed now. It holds
    /// the queue's lock throughout, so that the next submit finds out and opens the files again.
    fn close_files_for_sync(&self) -> bool {
        let Some(mut queue) = self.queue.try_lock() else { return false };
        let is_durable = matches!(self.outcome(self.last_number()), Some(Ok(())));
        if !queue.may_flush() || !is_durable || queue.relies_on_journal() {
            return false;
        }
        let _in_disk_call = self.enter_disk_call();
        if let Some(open) = queue.open.clone()
            && let Some(file) = &open.file
        {
            let Some(closed) = ClosedFile::of(file) else { return false };
            let evicted = open.evicted();
            self.segments.set_active(Some(evicted.clone()));
            (queue.open, queue.evicted) = (Some(evicted), Some(closed));
        }
        self.manifest.close_files()
    }

    /// Opens all that a sync needs. That comes before a batch gets its offsets, so that a process
    /// which is out of descriptors refuses the batch and can go on later.
    #[cold]
    pub(super) fn reopen_files(&self, queue: &mut Queue) -> Result<()> {
        let _in_disk_call = self.enter_disk_call();
        let (Some(closed), Some(evicted)) = (&queue.evicted, &queue.open) else {
            return Err(Error::closed());
        };
        self.manifest.reopen_files()?;
        let open = evicted.with_file(Some(self.writer_lock.reopen(closed)?));
        self.segments.set_active(Some(open.clone()));
        (queue.open, queue.evicted) = (Some(open), None);
        Ok(())
    }
}
