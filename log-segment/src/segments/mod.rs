//! The segments of an open log: which there are, how far each reaches, and their files for reading.
//!
//! The manifest and the appender publish their changes here, and readers look only here, so no
//! reader waits for a sync. The lock on the [`LogState`] is never held across a disk call.

mod cache;
mod damage;
mod prefetch;
mod state;
mod stored;
mod wakers;
mod walk;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, RwLockReadGuard};
use std::time::Duration;

use log_core::{BatchHeader, FormatError, LogId, Offset};

use cache::Cache;
pub(crate) use cache::{Indexed, OpenSegment};
use damage::KnownDamage;
pub(crate) use prefetch::prefetch;
pub(crate) use state::{LogState, ReadLimit};
pub use stored::log_id;
pub(crate) use stored::{StoredLog, not_a_log, read_layout, scan_tail};
use stored::{marks_of, reconcile};
use wakers::Wakers;
pub(crate) use wakers::{ReaderPlace, Registration};
pub(crate) use walk::{Step, Walk, damaged_entries};

use crate::bucket::{Mirror, Published, Tier};
use crate::dir::Dir;
use crate::disk::Access;
use crate::disk::fork::ForkGuard;
use crate::file_cache::Evict;
use crate::files::WriterLock;
use crate::format::{Edit, Extension, Index, Layout, Point, Segment};
use crate::locks::{Condvar, Mutex, RwLock};
use crate::options::{Options, ReadMode};
use crate::{Damage, Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Segments {
    pub dir: Dir,
    pub options: Options,
    pub id: LogId,
    pub process: ForkGuard,
    /// What a crash had left of a write past the end of the log, when it was opened.
    pub torn_bytes: u64,
    /// `None` if the log is read-only, and so follows a writer through the directory.
    writer_lock: Option<Arc<WriterLock>>,
    /// Set if there is no directory, so that the log follows a bucket.
    pub mirror: Option<Mirror>,
    /// The bucket, once it has been needed, with its URL.
    tier: Mutex<Option<(String, Arc<dyn Tier>)>>,
    state: RwLock<LogState>,
    /// These can be read without the lock.
    start: AtomicU64,
    first_offset: AtomicU64,
    high_watermark: AtomicU64,
    next_offset: AtomicU64,
    /// Where the first sealed segment that is not packed ends, or `u64::MAX`.
    first_unpacked_end: AtomicU64,
    /// Changes when a reader must check again that its place in the log is still valid.
    revision: AtomicU64,
    is_closed: AtomicBool,
    /// How many readers wait for `changed`.
    watchers: Mutex<usize>,
    changed: Condvar,
    wakers: Wakers,
    cache: Cache,
    /// The generation of a segment that gets no new map, or 0.
    unmapped: AtomicU64,
    damage: KnownDamage,
}

/// For readers.
impl Segments {
    pub fn new(
        dir: Dir,
        options: &Options,
        layout: Layout,
        torn_bytes: u64,
        writer_lock: Option<Arc<WriterLock>>,
    ) -> Arc<Self> {
        Arc::new(Self::unshared(dir, options, layout, torn_bytes, writer_lock))
    }

    /// `dir` only names it.
    pub fn of_mirror(dir: Dir, options: &Options, mirror: Mirror) -> Arc<Self> {
        let mut segments = Self::unshared(dir, options, mirror.layout(), 0, None);
        segments.mirror = Some(mirror);
        Arc::new(segments)
    }

    fn unshared(
        dir: Dir,
        options: &Options,
        layout: Layout,
        torn_bytes: u64,
        writer_lock: Option<Arc<WriterLock>>,
    ) -> Self {
        let segments = Self {
            dir,
            options: options.clone(),
            id: layout.id,
            process: ForkGuard::new(),
            torn_bytes,
            writer_lock,
            mirror: None,
            tier: Mutex::default(),
            start: AtomicU64::new(0),
            first_unpacked_end: AtomicU64::new(first_unpacked_end(&layout)),
            state: RwLock::new(LogState::new(layout)),
            first_offset: AtomicU64::new(0),
            high_watermark: AtomicU64::new(0),
            next_offset: AtomicU64::new(0),
            revision: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
            watchers: Mutex::default(),
            changed: Condvar::default(),
            wakers: Wakers::default(),
            cache: Cache::default(),
            unmapped: AtomicU64::new(0),
            damage: KnownDamage::default(),
        };
        segments.update(|state| segments.set_next_offset(state.end(ReadLimit::Durable)));
        segments
    }

    /// The error for a change that this handle cannot make.
    pub fn read_only(&self) -> Error {
        let message = match self.mirror {
            Some(_) => "a bucket can only be read: change the log that publishes to it",
            None => "the log was opened read-only",
        };
        Error::new(ErrorKind::ReadOnly, message)
    }

    /// The log's bucket. It makes no request.
    pub fn tier(&self) -> Result<Arc<dyn Tier>> {
        let binding = self.state().layout.head.bucket.clone();
        match (&self.mirror, binding) {
            (Some(mirror), _) => Ok(mirror.tier.clone()),
            (None, Some(binding)) => self.tier_at(&binding.url),
            (None, None) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("{:?} has not been given its bucket", self.dir.path),
            )),
        }
    }

    /// The bucket that is, or is about to be, the log's.
    pub fn tier_at(&self, url: &str) -> Result<Arc<dyn Tier>> {
        let mut known = self.tier.lock();
        match known.as_ref().filter(|(known, _)| known == url) {
            Some((_, tier)) => Ok(tier.clone()),
            None => Ok(known.insert((url.into(), self.options.bucket.open(url)?)).1.clone()),
        }
    }

    /// What the bucket held when it was last seen, if that was this log.
    pub fn published(&self) -> Option<Arc<Published>> {
        self.state().layout.head.bucket.as_ref()?;
        self.tier().ok()?.known().filter(|it| it.summary.id() == self.id)
    }

    /// `None` if the log is read-only.
    pub fn writer_lock(&self) -> Option<&WriterLock> {
        self.writer_lock.as_deref()
    }

    pub fn state(&self) -> RwLockReadGuard<'_, LogState> {
        self.state.read()
    }

    /// The state, brought up to date if another process writes the log.
    pub fn current(&self) -> Result<RwLockReadGuard<'_, LogState>> {
        self.check()?;
        self.follow(false)?;
        Ok(self.state())
    }

    /// The first offset of the log, which may be in its bucket.
    #[inline]
    pub fn start(&self) -> Offset {
        Offset(self.start.load(Ordering::Acquire))
    }

    /// The first offset on the disk.
    #[inline]
    pub fn first_offset(&self) -> Offset {
        Offset(self.first_offset.load(Ordering::Acquire))
    }

    #[inline]
    pub fn high_watermark(&self) -> Offset {
        Offset(self.high_watermark.load(Ordering::Acquire))
    }

    /// The end of all that has been submitted, which may be past the end of the state.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        Offset(self.next_offset.load(Ordering::Acquire))
    }

    pub fn first_unpacked_end(&self) -> Offset {
        Offset(self.first_unpacked_end.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn revision(&self) -> u64 {
        self.revision.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    /// Whether the handle may be used. A forked child must ask this before it takes any lock.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.process.check()?;
        if self.is_closed() { Err(Error::closed()) } else { Ok(()) }
    }

    /// Whether a reader that found nothing at `place` has cause to look again.
    pub fn has_news(&self, place: &ReaderPlace) -> bool {
        let is_uncommitted = place.read_limit == ReadLimit::Written;
        let end = if is_uncommitted { self.next_offset() } else { self.high_watermark() };
        end > place.next || self.revision() != place.revision || self.is_closed()
    }

    /// Waits until `is_ready`, which is asked again after each change to the state.
    pub fn watch(&self, timeout: Duration, mut is_ready: impl FnMut() -> bool) {
        let mut watchers = self.watchers.lock();
        *watchers += 1;
        *self.changed.wait_while(watchers, timeout, |_| !is_ready()) -= 1;
    }

    /// A walk from the start of `segment`, or `None` if that has just been dropped or replaced.
    pub fn walk(&self, segment: &Segment, mode: ReadMode) -> Result<Option<Walk>> {
        let may_map = self.writer_lock.is_some()
            && self.unmapped.load(Ordering::Relaxed) != segment.generation;
        let (mode, state) = (if may_map { mode } else { ReadMode::Pread }, self.state());
        let active =
            state.active.as_ref().filter(|_| state.written.generation == segment.generation);
        let evicted = active.filter(|open| open.is_evicted).cloned();
        let known = active.filter(|open| !open.is_evicted).cloned();
        let known = known.or_else(|| self.cache.get(segment));
        drop(state);
        self.dir.cache.note_use();
        if let Some(open) = known {
            return Ok(Some(Walk::new(open, *segment, self.id, mode)));
        }
        let Some(Walk { open, .. }) = self.walk_afresh(segment)? else { return Ok(None) };
        // The writer's index of the active segment is complete, and its index file may not be.
        let open = evicted.map(|it| it.with_file(open.file.clone())).unwrap_or(open);
        let state = self.state();
        if open.file.is_some() && state.layout.index_of(segment).is_some() {
            self.cache.insert(segment, open.clone());
        }
        drop(state);
        self.dir.cache.note_open();
        Ok(Some(Walk::new(open, *segment, self.id, mode)))
    }

    /// As [`Self::walk`], on whatever file has the segment's name now.
    pub fn walk_afresh(&self, segment: &Segment) -> Result<Option<Walk>> {
        let open = OpenSegment::open(&self.dir, segment, Access::Read)?;
        if open.file.is_none() {
            self.check()?;
        }
        // Even if it has opened, the writer may not have seen that, and be writing over it.
        self.follow(open.file.is_none())?;
        if self.state().layout.index_of(segment).is_none() {
            return Ok(None);
        }
        Ok(Some(Walk::new(open, *segment, self.id, ReadMode::Pread)))
    }

    /// The same segment on a new handle, which keeps the index. The old one's map goes with the
    /// last reader or entry that uses it.
    pub fn reopen(&self, old: Walk) -> Result<Option<Walk>> {
        self.cache.remove(&old.segment);
        let Some(new) = self.walk(&old.segment, ReadMode::Pread)? else { return Ok(None) };
        let known = old.open.index.read().clone();
        let mut indexed = new.open.index.write();
        if indexed.index.is_none() {
            *indexed = known;
        }
        drop(indexed);
        Ok(Some(new))
    }

    /// An index is only a cache, so it is not synced, and failing to write it is no error.
    pub fn save_index(&self, segment: &Segment, index: &Index, producers: Option<&[u8]>) {
        let is_worth_it = !segment.is_packed()
            && index.points.len() > 1
            && index.end.max_timestamp != Point::UNREADABLE;
        let Some(writer_lock) = self.writer_lock.as_ref().filter(|_| is_worth_it) else { return };
        let (new, name) = (segment.name(Extension::NewIndex), segment.name(Extension::Index));
        let saved = writer_lock.while_held(|dir| {
            dir.create(&new)?.write(0, &index.encode(self.id, segment, producers))?;
            dir.rename(&new, &name)
        });
        if let Err(error) = saved {
            tracing::debug!("an index will have to be rebuilt: {error}");
        }
    }

    /// Remembers damage to `segment`, and makes the error for it. Entries that have been trimmed
    /// since the caller looked are gone instead, since their bytes may have been freed.
    pub fn report_damage(&self, segment: &Segment, damage: Damage) -> Error {
        // If a read-only log cannot be brought up to date, the damage stands.
        let _ = self.follow(false);
        let first_offset = self.first_offset();
        if !damage.offsets.is_empty() && damage.offsets.end <= first_offset {
            return Error::gone(damage.offsets.start, first_offset);
        }
        self.damage.add(segment, &damage);
        Error::damaged(damage)
    }

    /// As [`Self::report_damage`], for a batch that did not inflate. A missing codec is no damage.
    pub fn report_flaw(&self, segment: &Segment, batch: &BatchHeader, flaw: FormatError) -> Error {
        let path = self.dir.join(&segment.file_name());
        Error::if_unsupported(flaw, &path).unwrap_or_else(|| {
            let offsets = batch.first_offset..batch.next_offset();
            self.report_damage(segment, Damage::new(&path, offsets, flaw))
        })
    }

    /// The damage that has been met so far and is still part of the log, in order.
    pub fn damage(&self) -> Vec<Damage> {
        self.damage.within(&self.state())
    }

    /// Catches up with the writer, if that is another handle. With `reload` it reads the manifest
    /// even if the marks show no change to it.
    #[inline]
    pub fn follow(&self, reload: bool) -> Result<()> {
        if self.writer_lock.is_some() { Ok(()) } else { self.catch_up(reload) }
    }

    fn catch_up(&self, reload: bool) -> Result<()> {
        if let Some(mirror) = &self.mirror {
            return mirror.catch_up(reload, |layout| self.replace(layout));
        }
        let marks = marks_of(&self.dir, self.id)?;
        let is_behind = marks.revision > self.state().layout.head.revision;
        let newer =
            if reload || is_behind { Some(StoredLog::read(&self.dir)?.layout) } else { None };
        self.update(|state| {
            let (known, revision) = (*state.layout.active(), state.layout.head.revision);
            if let Some(layout) = newer.filter(|it| it.id == self.id && it.head.revision > revision)
            {
                state.layout = layout;
                state.layout.extend_active(&known);
            }
            // Another thread may have got further than these marks, which then add nothing.
            let _ = reconcile(&mut state.layout, &marks);
            (state.written, state.cluster_mark) =
                (*state.layout.active(), state.layout.head.high_watermark);
            self.set_next_offset(state.end(ReadLimit::Durable));
        });
        Ok(())
    }

    fn replace(&self, mut layout: Layout) {
        self.update(|state| {
            layout.head.revision = state.layout.head.revision;
            layout.head.revision += u64::from(layout != state.layout);
            *state = LogState::new(layout);
            self.set_next_offset(state.end(ReadLimit::Durable));
        });
    }
}

/// For the writer. These are all the ways in which what readers see can change.
impl Segments {
    /// Says that entries up to `offset` have been submitted.
    #[inline]
    pub fn set_next_offset(&self, offset: Offset) {
        self.next_offset.store(offset.0, Ordering::Release);
    }

    /// Wakes the async readers of uncommitted entries. The caller holds the appender's queue.
    #[inline]
    pub fn note_submit(&self) {
        if self.wakers.awaits_submit() {
            self.wakers.wake_if(|place| self.has_news(place));
        }
    }

    /// Says how far the active segment is in its file. No reader waits for that, so none is woken.
    pub fn set_written(&self, active: Segment) {
        self.state.write().written = active;
    }

    /// Says how far the active segment is synced.
    pub fn set_durable(&self, active: Segment) {
        self.update(|state| *state.layout.active_mut() = active);
    }

    /// Raises a replica's high-water mark, at most to the end of what has been submitted. Says
    /// whether `offset` was above it.
    pub fn raise_mark(&self, offset: Offset) -> bool {
        let is_higher = offset > self.state().cluster_mark;
        if is_higher {
            self.update(|state| {
                state.cluster_mark = state.cluster_mark.max(offset.min(self.next_offset()))
            });
        }
        is_higher
    }

    /// Shares the writer's handle on the active segment with readers, or takes it away.
    pub fn set_active(&self, open: Option<Arc<OpenSegment>>) {
        let former = std::mem::replace(&mut self.state.write().active, open);
        drop(former);
    }

    /// Applies an edit that the manifest has made durable. If that starts a new active segment,
    /// `new_active` is the writer's handle on it.
    pub fn apply(&self, edit: &Edit, new_active: Option<Arc<OpenSegment>>) {
        self.update(|state| {
            state.layout.apply(edit);
            if new_active.is_some() {
                (state.written, state.active) = (*state.layout.active(), new_active);
                state.cluster_mark = state.cluster_mark.min(state.written.next_offset);
                self.set_next_offset(state.written.next_offset);
            } else {
                // A local log that becomes a replica keeps all its entries committed.
                state.cluster_mark = state.cluster_mark.max(state.layout.head.high_watermark);
            }
        });
    }

    /// Makes readers copy from `segment` and not map it, so that a hole can be punched in it once
    /// its maps are gone. `None` lifts that.
    pub fn forbid_maps(&self, segment: Option<&Segment>) {
        self.unmapped.store(segment.map_or(0, |it| it.generation), Ordering::Relaxed);
    }

    /// Refuses all new calls, and lets go of the files that readers use.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        self.revision.fetch_add(1, Ordering::Release);
        self.cache.close();
        self.dir.cache.leave();
        self.wake_readers();
    }

    /// Changes the state, and wakes the readers that wait.
    fn update(&self, change: impl FnOnce(&mut LogState)) {
        let mut state = self.state.write();
        let revision = state.layout.head.revision;
        change(&mut state);
        // Closing a file can wait for the disk, so these are dropped after the lock.
        let mut closing = Vec::new();
        if state.layout.head.revision != revision {
            self.revision.fetch_add(1, Ordering::Release);
            self.first_unpacked_end.store(first_unpacked_end(&state.layout), Ordering::Relaxed);
            closing = self.cache.keep_only(&state.layout);
            self.damage.keep_only(&state.layout);
        }
        self.high_watermark.store(state.end(ReadLimit::Committed).0, Ordering::Release);
        self.start.store(state.start().0, Ordering::Release);
        self.first_offset.store(state.first_offset().0, Ordering::Release);
        drop(state);
        self.wake_readers();
        drop(closing);
    }

    fn wake_readers(&self) {
        if *self.watchers.lock() > 0 {
            self.changed.notify_all();
        }
        self.wakers.wake_if(|place| self.has_news(place));
    }
}

fn first_unpacked_end(layout: &Layout) -> u64 {
    layout.sealed().iter().find(|it| !it.is_packed()).map_or(u64::MAX, |it| it.next_offset.0)
}

impl Evict for Segments {
    fn evict(&self, _at_once: bool) {
        self.cache.clear();
    }
}
