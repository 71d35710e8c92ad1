//! Changes to the end of the log: rolling, cutting, restarting and beginning an epoch.
//!
//! A cut never touches stored bytes, since a reader may have them mapped. It ends the segment
//! early in the manifest and starts a new one, so the bytes past the cut are never read again.

use std::sync::{Arc, MutexGuard};

use log_core::{BatchHeader, Epoch, Offset, Position};

use super::Appender;
use super::flusher::Flusher;
use super::nonblocking::InDiskCall;
use super::queue::Queue;
use crate::files::NewSegment;
use crate::format::{CheckpointInfo, Edit, Lease, LogKind, Place, Producers, Segment, Splice};
use crate::manifest::{DropCause, keeps_spare};
use crate::options::ReadMode;
use crate::read::{producers_at, seek_with};
use crate::segments::{LogState, OpenSegment, ReadLimit, Step};
use crate::source::Start;
use crate::{Error, ErrorKind, Result};

/// The entries before a cut that falls inside a batch. They open the new segment.
type SplitBatch = (BatchHeader, Vec<u8>);

/// Holds the queue's lock, with the queue drained: all is durable, and nobody can append.
pub(crate) struct Exclusive<'a> {
    appender: &'a Appender,
    /// `None` only while it is dropped.
    queue: Option<MutexGuard<'a, Queue>>,
    in_disk_call: Option<InDiskCall<'a>>,
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.in_disk_call = None;
        if let Some(queue) = self.queue.take() {
            self.appender.unlock_and_wake(queue);
        }
    }
}

impl Appender {
    pub fn exclusive(&self) -> Result<Exclusive<'_>> {
        self.check_writable()?;
        self.exclusive_from(self.queue.lock())
    }

    pub(super) fn exclusive_from<'a>(
        &'a self,
        queue: MutexGuard<'a, Queue>,
    ) -> Result<Exclusive<'a>> {
        let (log, drained) = self.lock_and_drain(queue);
        drained?;
        self.check_writable()?;
        Ok(log)
    }

    /// Waits for the running flush, keeps others from starting one, and drains the queue.
    pub(super) fn lock_and_drain<'a>(
        &'a self,
        mut queue: MutexGuard<'a, Queue>,
    ) -> (Exclusive<'a>, Result<()>) {
        queue.exclusive_waiters += 1;
        while queue.flusher.is_none() {
            queue = self.await_flush(queue);
        }
        queue.exclusive_waiters -= 1;
        let in_disk_call = Some(self.enter_disk_call());
        let drained = self.drain(&mut queue);
        (Exclusive { appender: self, queue: Some(queue), in_disk_call }, drained)
    }

    /// Seals the active segment if it has entries and `is_due`.
    pub fn roll_if(&self, is_due: impl Fn(&Segment) -> bool) -> Result<()> {
        let is_due = |queue: &Queue| !queue.tail.is_empty() && is_due(&queue.tail);
        self.check_writable()?;
        let queue = self.queue.lock();
        if !is_due(&queue) {
            return Ok(());
        }
        let mut log = self.exclusive_from(queue)?;
        if is_due(log.queue()) { log.roll() } else { Ok(()) }
    }

    /// Rebuilds the producer table if damage had left it incomplete.
    pub fn rebuild_producers(&self) -> Result<()> {
        self.check_writable()?;
        if self.producers.lock().unknown_from.is_some() {
            let log = self.exclusive()?;
            let producers = producers_at(&self.segments, log.next_offset())?;
            *self.producers.lock() = producers;
        }
        Ok(())
    }
}

impl Exclusive<'_> {
    pub(super) fn queue(&self) -> &Queue {
        self.queue.as_ref().expect("held until dropped")
    }

    pub(super) fn queue_mut(&mut self) -> &mut Queue {
        self.queue.as_mut().expect("held until dropped")
    }

    pub fn next_offset(&self) -> Offset {
        self.queue().tail.next_offset
    }

    pub fn kind(&self) -> LogKind {
        self.queue().kind
    }

    /// Seals the active segment, or replaces it if it is empty.
    pub fn roll(&mut self) -> Result<()> {
        let (sealed, open) =
            (self.queue().tail, self.queue().open.clone().map(|open| self.with_file(open)));
        let producers = self.queue().producers.lock().clone();
        self.start_segment(sealed.next_offset, producers, None, |state, edit| {
            let last = state.layout.sealed().len();
            let kept = if sealed.is_empty() { vec![] } else { vec![sealed] };
            edit.segments = Splice::new(last..last + 1, kept);
            Ok(())
        })?;
        if let Some(open) = open.filter(|_| !sealed.is_empty()) {
            self.appender.finish_segment(&open, &sealed, None);
            self.appender.wakeups.retention.run_now();
            self.appender.wakeups.upload.run_now();
        }
        Ok(())
    }

    /// Makes a new segment the active one. `build` says what stays before it.
    fn start_segment(
        &mut self,
        first_offset: Offset,
        mut producers: Producers,
        split_batch: Option<SplitBatch>,
        build: impl FnOnce(&LogState, &mut Edit) -> Result<()>,
    ) -> Result<()> {
        let (segments, writer_lock) = (&*self.appender.segments, &self.appender.writer_lock);
        let is_roll = first_offset == self.next_offset() && split_batch.is_none();
        let written = segments.dir.with_reserve(|| {
            let reused = match is_roll && keeps_spare(&segments.options, self.kind()) {
                true => NewSegment::reuse(writer_lock, segments.id, first_offset, &producers)?,
                false => None,
            };
            let (mut new, reused_end) = match reused {
                Some(reused) => reused,
                None => {
                    (NewSegment::create(writer_lock, segments.id, first_offset, &producers)?, 0)
                }
            };
            if let Some((header, batch)) = &split_batch {
                new.push(header, batch)?;
            }
            new.finish().map(|()| (new, reused_end))
        });
        let (NewSegment { file, segment, index, .. }, reused_end) = match written {
            Err(error) if error.kind() == ErrorKind::Io => return Err(writer_lock.fail(&error)),
            written => written?,
        };
        split_batch.iter().for_each(|(header, _)| producers.add(header));
        let open = OpenSegment::new(Some(file.file.clone()), file.file.path.clone(), Some(index));
        let with_new_segment = |state: &LogState, edit: &mut Edit| {
            build(state, edit)?;
            edit.segments.with.push(segment);
            edit.head.high_watermark = edit.head.high_watermark.min(segment.next_offset);
            Ok(())
        };
        self.appender.manifest.commit_edit(
            DropCause::Explicit,
            Some(open.clone()),
            with_new_segment,
        )?;
        file.keep();
        if segment.next_offset != self.next_offset() {
            self.appender.tail_cache.lock().clear();
        }
        let queue = self.queue_mut();
        (queue.tail, queue.allocated) = (segment, segment.bytes.max(reused_end));
        *queue.producers.lock() = producers;
        (queue.open, queue.evicted) = (Some(open), None);
        queue.flusher = Some(Flusher::new(&segment, reused_end));
        segments.dir.cache.note_open();
        self.reload_head();
        Ok(())
    }

    /// The active segment with its file, even if the file cache has closed that. If it cannot be
    /// opened, the segment is sealed all the same, and keeps the room allocated past its end.
    pub(super) fn with_file(&self, open: Arc<OpenSegment>) -> Arc<OpenSegment> {
        match &self.queue().evicted {
            Some(closed) => {
                open.with_file(closed.reopen(&self.appender.segments.dir).ok().and_then(Result::ok))
            }
            None => open,
        }
    }

    fn reload_head(&mut self) {
        let state = self.appender.segments.state();
        let queue = self.queue_mut();
        (queue.epoch, queue.kind) = (state.layout.history.last(), state.layout.head.kind);
        queue.format = state.layout.head.format();
    }

    /// Commits an edit that leaves the segments as they are.
    pub fn amend(&mut self, build: impl FnOnce(&LogState, &mut Edit) -> Result<()>) -> Result<()> {
        self.appender.manifest.commit_edit(DropCause::Explicit, None, build)?;
        self.reload_head();
        Ok(())
    }

    /// Lets the log take batches of format 2.
    pub fn raise_format(&mut self) -> Result<()> {
        self.amend(|_, edit| {
            edit.head.is_format_2 = true;
            Ok(())
        })
    }

    pub fn set_lease(&mut self, lease: Option<Lease>) -> Result<()> {
        self.amend(|_, edit| {
            edit.head.lease = lease;
            Ok(())
        })
    }

    pub fn begin_epoch(&mut self, epoch: Epoch) -> Result<()> {
        if epoch <= self.queue().epoch {
            let message =
                format!("epoch {epoch} cannot begin: the log is in epoch {}", self.queue().epoch);
            return Err(Error::conflict(message));
        }
        let start = Position::new(epoch, self.next_offset());
        self.amend(|state, edit| {
            edit.epochs = state.layout.history.begin(start);
            Ok(())
        })
    }

    /// The epoch in which a local log goes on after its history has changed. A backup or a replica
    /// skips ahead at random. If it took the next one, its source might take that too, for other
    /// entries.
    pub fn next_local_epoch(&self) -> Epoch {
        let skip = if self.kind() == LogKind::Local {
            0
        } else {
            self.appender.segments.dir.disk.random() >> 44
        };
        Epoch(self.queue().epoch.0.saturating_add(skip)).next()
    }

    /// Turns a backup or a replica into a log of its own.
    pub fn make_local(&mut self) -> Result<()> {
        if self.kind() == LogKind::Local {
            return Ok(());
        }
        let start = Position::new(self.next_local_epoch(), self.next_offset());
        self.amend(|state, edit| {
            (edit.epochs, edit.head.kind) = (state.layout.history.begin(start), LogKind::Local);
            Ok(())
        })
    }

    /// Drops the entries from `offset` on. `build` sees to the epochs and the checkpoints.
    pub fn cut(
        &mut self,
        offset: Offset,
        build: impl Fn(&LogState, &mut Edit) -> Result<()>,
    ) -> Result<()> {
        if offset >= self.next_offset() {
            return self.amend(build);
        }
        loop {
            let (kept, split_batch) = self.split(offset)?;
            let producers = producers_at(&self.appender.segments, kept.next_offset)?;
            let mut was_replaced = false;
            let cut =
                self.start_segment(kept.next_offset, producers, split_batch, |state, edit| {
                    state.check_not_gone(offset)?;
                    // Compaction or a repair may have swapped the segment.
                    let index = state.layout.index_of(&kept).ok_or_else(|| {
                        was_replaced = true;
                        Error::conflict("the segment was replaced")
                    })?;
                    let stays = !kept.is_empty() && kept.next_offset > state.first_offset();
                    let kept = if stays { vec![kept] } else { vec![] };
                    edit.segments = Splice::new(index..state.layout.segments.len(), kept);
                    edit.head.clean = edit.head.clean.min(offset);
                    build(state, edit)
                });
            if !was_replaced {
                return cut;
            }
        }
    }

    /// The segment that holds `offset`, ending with the last whole batch before it, and what lies
    /// below `offset` of the batch after that.
    fn split(&self, offset: Offset) -> Result<(Segment, Option<SplitBatch>)> {
        let segments = &*self.appender.segments;
        let mut walk = seek_with(segments, offset, ReadLimit::Durable, ReadMode::Pread)?;
        let (segment, before) = (walk.segment, walk.at);
        if before.offset == offset {
            return Ok((segment.ending_at(before), None));
        }
        let step = walk.step()?;
        // If the batch at the cut is damaged, the offsets below the cut stay in the old segment,
        // and still read as damage.
        let with_damage = segment.ending_at(Place { offset, ..walk.at });
        let mut bytes = Vec::new();
        if let Step::Batch(header) = step
            && let Ok(batch) = walk.batch(header)?
            && let Ok(header) =
                batch.rewrite(before.offset..offset, |_| true, segments.id, &mut bytes)
        {
            return Ok((segment.ending_at(before), Some((header, bytes))));
        }
        if walk.unreadable.is_some() {
            // The error may pass, and a cut here would make the damage permanent.
            let cause = std::io::Error::from_raw_os_error(libc::EIO);
            return Err(Error::io("read", &walk.open.path, &cause));
        }
        Ok((with_damage, None))
    }

    /// Drops everything, and goes on empty from `start`.
    pub fn restart(
        &mut self,
        start: &Start,
        checkpoint: Option<CheckpointInfo>,
        kind: LogKind,
    ) -> Result<()> {
        self.appender.tail_cache.lock().clear();
        let (Start { position: start, producers, evicted }, options) =
            (start.clone(), &self.appender.segments.options);
        let producers = producers.for_copy(options.max_producers, start.offset);
        let (evicted_from, history) = evicted.unzip();
        self.start_segment(start.offset, producers, None, |state, edit| {
            edit.segments = Splice::new(0..state.layout.segments.len(), vec![]);
            let epochs = history.map_or(vec![start], |it| it.0);
            edit.epochs = Splice::new(0..state.layout.history.0.len(), epochs);
            let head = &mut edit.head;
            head.evicted_from = evicted_from;
            (head.first_offset, head.high_watermark) = (start.offset, start.offset);
            (head.cut_floor, head.clean, head.purged) = Default::default();
            (head.checkpoints, head.kind) = (checkpoint.into_iter().collect(), kind);
            Ok(())
        })
    }
}
