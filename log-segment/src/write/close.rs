//! Closes the appender. No record of a clean shutdown is written: every open runs recovery, which
//! after a close finds nothing to do.

use super::Appender;
use super::flusher::Flusher;
use super::queue::FlushTask;
use crate::Result;
use crate::format::Segment;
use crate::segments::OpenSegment;

impl Appender {
    /// Gives back the room allocated past the end of a segment, and saves its index.
    pub(super) fn finish_segment(
        &self,
        open: &OpenSegment,
        segment: &Segment,
        producers: Option<&[u8]>,
    ) {
        cut_to_size(open, segment);
        if let Some(index) = &open.index.read().index {
            self.segments.save_index(segment, index, producers);
        }
    }

    /// Makes all that was submitted durable, and lets go of the directory. The segments must have
    /// been closed, so that nothing more is submitted. `None` if another call has done all this.
    pub fn close(&self) -> Option<Result<()>> {
        let (mut log, mut outcome) = self.lock_and_drain(self.queue.lock());
        let open = log.queue_mut().open.take()?;
        let open = log.with_file(open);
        self.manifest.refuse_edits();
        let queue = log.queue_mut();
        if self.writer_lock.failure().is_none() {
            outcome = self.manifest.write_marks().and_then(|()| self.manifest.sync_marks());
            if self.last_number() > 0 || queue.has_stale_index {
                let mut producers = Vec::new();
                queue.producers.lock().encode(&mut producers);
                self.finish_segment(&open, &queue.tail, Some(&producers));
            }
        } else {
            // After a failed sync, the page cache holds bytes that the disk may lack. A later
            // reader could take them for entries, and cannot evict a page that is still mapped. So
            // cut them off.
            let durable = *self.segments.state().layout.active();
            if durable.generation == queue.tail.generation {
                cut_to_size(&open, &durable);
            }
        }
        self.manifest.close();
        self.segments.set_active(None);
        self.tail_cache.lock().clear();
        self.writer_lock.release();
        queue.buffer = Vec::new();
        queue.flusher = Some(Flusher::new(&queue.tail, 0));
        // A flush task that lingers must see the close at once.
        queue.flush_task = FlushTask::Running;
        self.flush_requested.notify_all();
        Some(outcome)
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
