//! Changes to the end of the log: rolling, cutting, restarting and beginning an epoch.
//!
//! A cut never touches stored bytes, since a reader may have them mapped. It seals the segment
//! short and starts a new one, so what lay behind the cut can never come back.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard};

use log_core::{BatchHeader, Epoch, Offset, Position};

use super::flush::Flusher;
use super::nonblocking::OnDisk;
use super::{Dropping, NewSegment, Queue, Writer};
use crate::format::{Edit, Producers, Role, Saved, Segment, Splice};
use crate::read::{OpenSegment, Step};
use crate::store::{Reach, Store, View};
use crate::{ErrorKind, ReadMode, Result};

/// What a cut leaves of a batch, which moves to the new segment.
type Carried = (BatchHeader, Vec<u8>);

/// Sole use of the end of the log, with everything before it durable.
pub(crate) struct Exclusive<'a> {
    store: &'a Store,
    writer: &'a Writer,
    /// `None` only while it is dropped.
    queue: Option<MutexGuard<'a, Queue>>,
    on_disk: Option<OnDisk<'a>>,
}

impl Deref for Exclusive<'_> {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        self.queue.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Exclusive<'_> {
    fn deref_mut(&mut self) -> &mut Queue {
        self.queue.as_mut().expect("held until dropped")
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.on_disk = None;
        if let Some(queue) = self.queue.take() {
            self.writer.release(queue);
        }
    }
}

impl Store {
    pub fn exclusive(&self) -> Result<Exclusive<'_>> {
        let writer = self.writable()?;
        self.exclusive_from(writer, writer.queue.lock())
    }

    pub(super) fn exclusive_from<'a>(
        &'a self,
        writer: &'a Writer,
        queue: MutexGuard<'a, Queue>,
    ) -> Result<Exclusive<'a>> {
        let (log, drained) = self.seize(writer, queue);
        drained?;
        self.writable()?;
        Ok(log)
    }

    /// Waits for the running flush, keeps others from starting one, and drains the queue.
    pub(super) fn seize<'a>(
        &'a self,
        writer: &'a Writer,
        mut queue: MutexGuard<'a, Queue>,
    ) -> (Exclusive<'a>, Result<()>) {
        queue.reshapers += 1;
        while queue.flusher.is_none() {
            queue = writer.await_flush(queue);
        }
        queue.reshapers -= 1;
        let on_disk = Some(writer.mark_queue_on_disk());
        let drained = self.drain(writer, &mut queue);
        (Exclusive { store: self, writer, queue: Some(queue), on_disk }, drained)
    }

    /// Seals the active segment if it has entries and `is_due`.
    pub fn roll_if(&self, is_due: impl Fn(&Segment) -> bool) -> Result<()> {
        let is_due = |queue: &Queue| !queue.tip.is_empty() && is_due(&queue.tip);
        let writer = self.writable()?;
        let queue = writer.queue.lock();
        if !is_due(&queue) {
            return Ok(());
        }
        let mut log = self.exclusive_from(writer, queue)?;
        if is_due(&log) { log.roll() } else { Ok(()) }
    }

    /// Rebuilds the producer table if damage had left it incomplete.
    pub fn recall_producers(&self) -> Result<()> {
        if self.writable()?.producers.lock().unknown_from.is_some() {
            let log = self.exclusive()?;
            let producers = self.producers_at(log.tip.next_offset)?;
            *log.producers.lock() = producers;
        }
        Ok(())
    }
}

impl Exclusive<'_> {
    /// Seals the active segment, or replaces it if it is empty.
    pub fn roll(&mut self) -> Result<()> {
        let (sealed, open) = (self.tip, self.open.clone().map(|open| self.with_file(open)));
        let producers = self.producers.lock().clone();
        self.start_segment(sealed.next_offset, producers, None, |view, edit| {
            let last = view.layout.sealed().len();
            let kept = if sealed.is_empty() { vec![] } else { vec![sealed] };
            edit.segments = Splice::new(last..last + 1, kept);
            Ok(())
        })?;
        if let Some(open) = open.filter(|_| !sealed.is_empty()) {
            self.store.put_away(&open, &sealed, None);
            self.writer.wakeups.retention.run_now();
        }
        Ok(())
    }

    /// Makes a new segment the active one. `build` says what stays before it.
    fn start_segment(
        &mut self,
        first_offset: Offset,
        mut producers: Producers,
        carried: Option<Carried>,
        build: impl FnOnce(&View, &mut Edit) -> Result<()>,
    ) -> Result<()> {
        let (store, claim) = (self.store, &self.writer.claim);
        let is_roll = first_offset == self.tip.next_offset && carried.is_none();
        let written = store.dir.with_reserve(|| {
            let reused = match is_roll && store.keeps_spare(self.role) {
                true => NewSegment::reuse(claim, store.id, first_offset, &producers)?,
                false => None,
            };
            let (mut new, stale) = match reused {
                Some(reused) => reused,
                None => (NewSegment::create(claim, store.id, first_offset, &producers)?, 0),
            };
            if let Some((header, batch)) = &carried {
                new.push(header, batch)?;
            }
            new.finish().map(|()| (new, stale))
        });
        let (NewSegment { file, segment, index, .. }, stale) = match written {
            Err(error) if error.kind() == ErrorKind::Io => return Err(claim.fail(&error)),
            written => written?,
        };
        carried.iter().for_each(|(header, _)| producers.add(header));
        let open = OpenSegment::new(Some(file.file.clone()), file.file.path.clone(), Some(index));
        let with_new_segment = |view: &View, edit: &mut Edit| {
            build(view, edit)?;
            edit.segments.with.push(segment);
            edit.head.high_watermark = edit.head.high_watermark.min(segment.next_offset);
            Ok(())
        };
        store.commit_and(Dropping::ForGood, with_new_segment, |view| {
            (view.written, view.active) = (segment, Some(open.clone()));
            view.group_mark = view.group_mark.min(segment.next_offset);
            store.next_offset.set(segment.next_offset);
        })?;
        file.keep();
        if segment.next_offset != self.tip.next_offset {
            self.writer.recent.lock().clear();
        }
        (self.tip, self.allocated) = (segment, segment.bytes.max(stale));
        *self.producers.lock() = producers;
        (self.open, self.flusher) = (Some(open), Some(Flusher::new(&segment, stale)));
        self.evicted = None;
        store.dir.cache.note_open();
        self.follow_manifest();
        Ok(())
    }

    /// The active segment with its file, even if the file cache has closed that. If it cannot be
    /// opened, the segment is sealed all the same, and keeps the room allocated past its end.
    pub(super) fn with_file(&self, open: Arc<OpenSegment>) -> Arc<OpenSegment> {
        match &self.evicted {
            Some(closed) => {
                open.with_file(closed.reopen(&self.store.dir).ok().and_then(Result::ok))
            }
            None => open,
        }
    }

    fn follow_manifest(&mut self) {
        let view = self.store.view();
        (self.epoch, self.role) = (view.layout.history.last(), view.layout.head.role);
    }

    /// Commits an edit that leaves the segments as they are.
    pub fn amend(&mut self, build: impl FnOnce(&View, &mut Edit) -> Result<()>) -> Result<()> {
        let raise = |view: &mut View| {
            view.group_mark = view.group_mark.max(view.layout.head.high_watermark)
        };
        self.store.commit_and(Dropping::ForGood, build, raise)?;
        self.follow_manifest();
        Ok(())
    }

    pub fn begin_epoch(&mut self, epoch: Epoch) -> Result<()> {
        if epoch <= self.epoch {
            let message = format!("epoch {epoch} cannot begin: the log is in epoch {}", self.epoch);
            return Err(crate::Error::conflict(message));
        }
        let start = Position::new(epoch, self.tip.next_offset);
        self.amend(|view, edit| {
            edit.epochs = view.layout.history.begin(start);
            Ok(())
        })
    }

    /// The epoch in which a local log goes on after its history has changed. A copy of another log
    /// skips far ahead, so as not to take one that its origin will take too.
    pub fn fresh_epoch(&self) -> Epoch {
        let skip = if self.role == Role::Local { 0 } else { self.store.dir.disk.random() >> 44 };
        Epoch(self.epoch.0.saturating_add(skip)).next()
    }

    /// Turns a backup or a replica into a log of its own.
    pub fn leave_origin(&mut self) -> Result<()> {
        if self.role == Role::Local {
            return Ok(());
        }
        let start = Position::new(self.fresh_epoch(), self.tip.next_offset);
        self.amend(|view, edit| {
            (edit.epochs, edit.head.role) = (view.layout.history.begin(start), Role::Local);
            Ok(())
        })
    }

    /// Drops the entries from `offset` on. `build` sees to the epochs and the checkpoints.
    pub fn cut(
        &mut self,
        offset: Offset,
        build: impl Fn(&View, &mut Edit) -> Result<()>,
    ) -> Result<()> {
        if offset >= self.tip.next_offset {
            return self.amend(build);
        }
        loop {
            let (kept, carried) = self.split(offset)?;
            let producers = self.store.producers_at(kept.next_offset)?;
            let mut is_stale = false;
            let cut = self.start_segment(kept.next_offset, producers, carried, |view, edit| {
                view.check_not_gone(offset)?;
                // Compaction or a repair may have swapped the segment.
                let index = view.layout.index_of(&kept).ok_or_else(|| {
                    is_stale = true;
                    crate::Error::conflict("the segment was replaced")
                })?;
                let stays = !kept.is_empty() && kept.next_offset > view.first_offset();
                let kept = if stays { vec![kept] } else { vec![] };
                edit.segments = Splice::new(index..view.layout.segments.len(), kept);
                edit.head.clean = edit.head.clean.min(offset);
                build(view, edit)
            });
            if !is_stale {
                return cut;
            }
        }
    }

    /// The segment that holds `offset`, ending with the last whole batch before it, and what lies
    /// below `offset` of the batch after that.
    fn split(&self, offset: Offset) -> Result<(Segment, Option<Carried>)> {
        let store = self.store;
        let mut walk = store.seek_with(offset, Reach::Durable, ReadMode::Pread)?;
        let (segment, before) = (walk.segment, walk.at);
        if before.offset == offset {
            return Ok((segment.ending_at(before), None));
        }
        let step = walk.step()?;
        // Damage that reaches below the cut stays damage.
        let with_hole = segment.ending_at(crate::format::Place { offset, ..walk.at });
        let mut bytes = Vec::new();
        if let Step::Batch(header) = step
            && let Ok(batch) = walk.batch(header)?
            && let Ok(header) = batch.rewrite(before.offset..offset, |_| true, store.id, &mut bytes)
        {
            return Ok((segment.ending_at(before), Some((header, bytes))));
        }
        if walk.unreadable.is_some() {
            // The error may pass, and a cut here would make the damage permanent.
            let cause = std::io::Error::from_raw_os_error(libc::EIO);
            return Err(crate::Error::io("read", &walk.open.path, &cause));
        }
        Ok((with_hole, None))
    }

    /// Drops everything, and goes on empty from `start`.
    pub fn restart(
        &mut self,
        start: Position,
        producers: Producers,
        checkpoint: Option<Saved>,
        role: Role,
    ) -> Result<()> {
        self.writer.recent.lock().clear();
        self.start_segment(start.offset, producers, None, |view, edit| {
            edit.segments = Splice::new(0..view.layout.segments.len(), vec![]);
            edit.epochs = Splice::new(0..view.layout.history.0.len(), vec![start]);
            let head = &mut edit.head;
            (head.first_offset, head.high_watermark) = (start.offset, start.offset);
            (head.cut_floor, head.clean, head.purged) = Default::default();
            (head.checkpoints, head.role) = (checkpoint.into_iter().collect(), role);
            Ok(())
        })
    }
}
