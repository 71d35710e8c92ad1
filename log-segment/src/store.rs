//! The state that every handle on an open log shares.
//!
//! Writers publish to the [`View`], and readers look only there, so no reader waits for a sync.
//! Locks are taken in this order: compaction, cursors, punching, queue, manifest, marks, view. The view's lock is never
//! held across a disk call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, RwLockReadGuard};
use std::time::Duration;

use log_core::{LogId, Offset};

use crate::dir::Dir;
use crate::format::{Layout, Role, Segment};
use crate::locks::{Condvar, Mutex, RwLock};
use crate::read::{Cache, OpenSegment};
use crate::write::Writer;
use crate::{Damage, Error, ErrorKind, ForkGuard, Options, Result};

/// More damage than this is still reported to whoever meets it, but not remembered.
const MAX_KNOWN_DAMAGE: usize = 1024;

/// How far into the log a read may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Committed,
    Durable,
    Written,
}

#[derive(Debug)]
pub(crate) struct View {
    /// The manifest's contents, with the active segment as far as it is durable.
    pub layout: Layout,
    /// The active segment as far as it is in its file.
    pub written: Segment,
    /// On a replica, the mark that its group has reached.
    pub group_mark: Offset,
    /// The writer's handle on the active segment.
    pub active: Option<Arc<OpenSegment>>,
}

impl View {
    pub fn new(layout: Layout) -> Self {
        let (written, group_mark) = (*layout.active(), layout.head.high_watermark);
        Self { layout, written, group_mark, active: None }
    }

    pub fn first_offset(&self) -> Offset {
        self.layout.head.first_offset
    }

    pub fn end(&self, reach: Reach) -> Offset {
        let durable = self.layout.active().next_offset;
        match reach {
            Reach::Committed if self.layout.head.role == Role::Replica => {
                self.group_mark.min(durable).max(self.first_offset())
            }
            Reach::Committed | Reach::Durable => durable,
            Reach::Written => self.written.next_offset,
        }
    }

    /// The segment that holds `offset`, or the active one if it is past the end.
    pub fn segment(&self, offset: Offset, reach: Reach) -> Segment {
        let index = self.layout.find(offset);
        let is_active = index == self.layout.sealed().len();
        if is_active && reach == Reach::Written {
            self.written
        } else {
            self.layout.segments[index]
        }
    }

    pub fn check_not_gone(&self, offset: Offset) -> Result<()> {
        let first_offset = self.first_offset();
        if offset < first_offset { Err(Error::gone(offset, first_offset)) } else { Ok(()) }
    }
}

/// An offset that can be read without a lock.
#[derive(Debug, Default)]
pub(crate) struct Gauge(AtomicU64);

impl Gauge {
    pub fn get(&self) -> Offset {
        Offset(self.0.load(Ordering::Acquire))
    }

    pub fn set(&self, offset: Offset) {
        self.0.store(offset.0, Ordering::Release);
    }
}

#[derive(Debug)]
pub(crate) struct Store {
    pub dir: Dir,
    pub options: Options,
    pub id: LogId,
    pub process: ForkGuard,
    pub first_offset: Gauge,
    pub high_watermark: Gauge,
    pub next_offset: Gauge,
    pub cache: Cache,
    /// What a crash had left of a write past the end of the log, when it was opened.
    pub torn_bytes: u64,
    /// `None` if the log is read-only.
    pub writer: Option<Writer>,
    view: RwLock<View>,
    /// Changes when a reader must look again at where it stands.
    revision: AtomicU64,
    closed: AtomicBool,
    /// How many readers wait for `changed`.
    watchers: Mutex<usize>,
    changed: Condvar,
    damage: Mutex<Vec<(Segment, Damage)>>,
}

impl Store {
    pub fn new(
        dir: Dir,
        options: &Options,
        layout: Layout,
        torn_bytes: u64,
        writer: Option<Writer>,
    ) -> Self {
        let store = Self {
            dir,
            options: options.clone(),
            id: layout.id,
            process: ForkGuard::new(),
            first_offset: Gauge::default(),
            high_watermark: Gauge::default(),
            next_offset: Gauge::default(),
            cache: Cache::default(),
            torn_bytes,
            writer,
            view: RwLock::new(View::new(layout)),
            revision: AtomicU64::new(0),
            closed: AtomicBool::new(false),
            watchers: Mutex::default(),
            changed: Condvar::default(),
            damage: Mutex::default(),
        };
        store.update(|view| store.next_offset.set(view.end(Reach::Durable)));
        store
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    /// Changes the view, and wakes the readers that wait.
    pub fn update<T>(&self, change: impl FnOnce(&mut View) -> T) -> T {
        let mut view = self.view.write();
        let revision = view.layout.head.revision;
        let outcome = change(&mut view);
        // Closing a file can wait for the disk, so these are dropped after the lock.
        let mut closing = Vec::new();
        if view.layout.head.revision != revision {
            self.revision.fetch_add(1, Ordering::Release);
            closing = self.cache.keep_only(&view.layout);
            self.damage.lock().retain(|(segment, _)| view.layout.index_of(segment).is_some());
        }
        self.high_watermark.set(view.end(Reach::Committed));
        self.first_offset.set(view.first_offset());
        drop(view);
        self.wake_readers();
        drop(closing);
        outcome
    }

    /// Nobody waits for entries that are merely written, so this wakes nobody.
    pub fn set_written(&self, active: Segment) {
        self.view.write().written = active;
    }

    /// Gives readers the writer's new handle on the same active segment.
    pub fn set_active(&self, open: Arc<OpenSegment>) {
        let former = self.view.write().active.replace(open);
        drop(former);
    }

    fn wake_readers(&self) {
        if *self.watchers.lock() > 0 {
            self.changed.notify_all();
        }
    }

    /// Waits until `is_ready`, which is asked again after each change to the view.
    pub fn watch(&self, timeout: Duration, mut is_ready: impl FnMut() -> bool) {
        let mut watchers = self.watchers.lock();
        *watchers += 1;
        *self.changed.wait_while(watchers, timeout, |_| !is_ready()) -= 1;
    }

    #[inline]
    pub fn revision(&self) -> u64 {
        self.revision.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Refuses all new calls, and lets go of the files that readers use.
    pub fn shut(&self) {
        self.closed.store(true, Ordering::Release);
        self.revision.fetch_add(1, Ordering::Release);
        self.cache.close();
        self.dir.cache.leave();
        self.wake_readers();
    }

    /// Whether the handle may be used. A forked child must ask this before it takes any lock.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.process.check()?;
        if self.is_closed() { Err(Error::closed()) } else { Ok(()) }
    }

    /// The view, brought up to date if another process writes the log.
    pub fn current(&self) -> Result<RwLockReadGuard<'_, View>> {
        self.check()?;
        self.follow(false)?;
        Ok(self.view())
    }

    /// The writer, if the log takes changes.
    #[inline]
    pub fn writable(&self) -> Result<&Writer> {
        self.check()?;
        let Some(writer) = &self.writer else {
            return Err(Error::new(ErrorKind::ReadOnly, "the log was opened read-only"));
        };
        writer.claim.check()?;
        Ok(writer)
    }

    /// Remembers damage to `segment`, and makes the error for it. Entries that have been trimmed
    /// since the caller looked are gone instead, since their bytes may have been freed.
    pub fn found(&self, segment: &Segment, damage: Damage) -> Error {
        // If a read-only log cannot be brought up to date, the damage stands.
        let _ = self.follow(false);
        let first_offset = self.first_offset.get();
        if !damage.offsets.is_empty() && damage.offsets.end <= first_offset {
            return Error::gone(damage.offsets.start, first_offset);
        }
        let mut known = self.damage.lock();
        if known.len() < MAX_KNOWN_DAMAGE && !known.iter().any(|(_, known)| *known == damage) {
            known.push((*segment, damage.clone()));
            drop(known);
            tracing::error!("{damage}");
        }
        Error::damaged(damage)
    }

    /// The damage that has been met so far and is still part of the log, in order.
    pub fn damage(&self) -> Vec<Damage> {
        let view = self.view();
        let still_there = |(segment, damage): &(Segment, Damage)| {
            let end = view.layout.segments[view.layout.index_of(segment)?].next_offset;
            let offsets =
                damage.offsets.start.max(view.first_offset())..damage.offsets.end.min(end);
            match damage.offsets.is_empty() {
                true => Some(damage.clone()),
                false => (!offsets.is_empty()).then(|| Damage { offsets, ..damage.clone() }),
            }
        };
        let mut all: Vec<_> = self.damage.lock().iter().filter_map(still_there).collect();
        all.sort_by_key(|damage| damage.offsets.start);
        all
    }
}
