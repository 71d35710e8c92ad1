//! Closing. It leaves no mark of its own: every open recovers, and after a close finds nothing to
//! do.

use crate::Result;
use crate::format::Segment;
use crate::read::OpenSegment;
use crate::store::Store;

impl Store {
    /// Gives back the room allocated past the end of a segment, and saves its index.
    pub(super) fn put_away(&self, open: &OpenSegment, segment: &Segment, producers: Option<&[u8]>) {
        cut_to_size(open, segment);
        if let Some(index) = &open.index.read().index {
            self.save_index(segment, index, producers);
        }
    }

    /// Makes all that was submitted durable, ends the background work and lets go of the directory.
    pub fn close(&self) -> Result<()> {
        if self.process.is_forked() {
            // The threads and the lock are the parent's.
            return Ok(());
        }
        self.shut();
        let Some(writer) = &self.writer else { return Ok(()) };
        let (mut log, mut outcome) = self.seize(writer, writer.queue.lock());
        let Some(open) = log.open.take() else { return Ok(()) };
        let open = log.with_file(open);
        *writer.manifest.lock() = None;
        if writer.claim.failure().is_none() {
            outcome = self.publish(writer).and_then(|()| self.sync_marks(writer));
            if writer.last_number() > 0 || log.has_stale_index {
                let mut producers = Vec::new();
                log.producers.lock().encode(&mut producers);
                self.put_away(&open, &log.tip, Some(&producers));
            }
        } else {
            // After a failed sync the cache shows what the disk may lack, and a reader cannot drop
            // a page that an entry still has mapped.
            let durable = *self.view().layout.active();
            if durable.generation == log.tip.generation {
                cut_to_size(&open, &durable);
            }
        }
        if self.keeps_spare(log.role) {
            let _ = writer.claim.while_held(|dir| dir.remove(crate::dir::SPARE));
        }
        *writer.marks.lock() = None;
        self.update(|view| view.active = None);
        writer.recent.lock().clear();
        writer.claim.release();
        log.buffer = Vec::new();
        log.flusher = Some(super::flush::Flusher::new(&log.tip, 0));
        log.flush_task = super::flush::FlushTask::Running;
        writer.wanted.notify_all();
        drop(log);
        writer.background.stop();
        writer.wakeups.stop();
        outcome
    }
}

fn cut_to_size(open: &OpenSegment, segment: &Segment) {
    if let Some(file) = &open.file
        && file.size().is_ok_and(|size| size > segment.bytes)
        && let Err(error) = file.truncate(segment.bytes)
    {
        tracing::warn!("{error}");
    }
}
