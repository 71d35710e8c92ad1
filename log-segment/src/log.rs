//! The handle on an open log.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use log_core::{Batch, LogId, Offset, Record};

use crate::bucket::without_publishing;
use crate::checkpoint::{Checkpoint, latest_checkpoint};
use crate::checkpoint_writer::CheckpointWriter;
use crate::clean::{TombstoneHold, pack_all, restart_at, truncate_from};
use crate::cursor::Cursor;
use crate::cursors::Cursors;
use crate::format::LogKind;
use crate::manifest::DropCause;
use crate::options::{Options, Retention, SyncMode};
use crate::read::{Entry, OffsetRange, entry_at, offset_at, producers_at};
use crate::reader::Reader;
use crate::segments::{ReadLimit, Segments};
use crate::stats::{Stats, stats};
use crate::store::Store;
use crate::verify::{Verified, verify};
use crate::write::{Appender, Queued, Ticket};
use crate::{Error, Result};

/// One log in one directory.
///
/// Any number of threads may use it at once, and clones are the same log. It is closed by
/// [`Self::close`], or when its last clone, reader and cursor are dropped.
#[derive(Clone)]
pub struct Log {
    pub(crate) store: Store,
}

impl Options {
    /// Opens the log in `dir`, and recovers it if its last writer crashed.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Log> {
        Log::open_as(self, dir.as_ref(), LogKind::Local, None)
    }

    /// Opens what a bucket holds of a log, read-only. Unstable: use `tidelog::open`.
    #[doc(hidden)]
    pub fn open_bucket(&self, url: &str) -> Result<Log> {
        Store::open_mirror(self, url).map(|store| Log { store })
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Log").field(&self.path()).finish()
    }
}

impl Log {
    /// Opens the log in `dir` for writing, and makes it if there is none. See [`Options`] for more.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(dir)
    }

    pub(crate) fn open_as(
        options: &Options,
        dir: &Path,
        kind: LogKind,
        id: Option<LogId>,
    ) -> Result<Self> {
        Store::open(options, dir, kind, id).map(|store| Self { store })
    }

    /// Makes all that was submitted durable, and lets go of the directory. Other calls, waiting
    /// ones too, then fail as closed; entries stay valid. Closing again does nothing.
    ///
    /// A log with a bucket first tries to [publish](Self::publish), unless it was opened with
    /// `background(false)`. If that fails, it is logged, and done after the next open.
    pub fn close(&self) -> Result<()> {
        self.store.close()
    }

    /// Fails if the log is closed, or was opened before this process forked.
    pub fn check(&self) -> Result<()> {
        self.store.segments.check()
    }

    /// The log's identity, which its replicas and backups share.
    pub fn id(&self) -> LogId {
        self.store.segments.id
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.store.segments.dir.path
    }

    /// Whether it has no directory, and only reads a bucket.
    pub fn is_bucket(&self) -> bool {
        self.store.segments.mirror.is_some()
    }

    /// The largest entry, key and batch that it takes.
    pub fn limits(&self) -> log_core::Limits {
        self.store.segments.options.limits
    }

    /// The segments, brought up to date if another process writes them.
    fn latest(&self) -> &Segments {
        let segments = &self.store.segments;
        // If that fails, the next read says why.
        let _ = segments.check().and_then(|()| segments.follow(false));
        segments
    }

    /// The low-water mark: the first offset that can be read.
    pub fn first_offset(&self) -> Offset {
        self.latest().start()
    }

    /// Every entry below this is committed, and only those are read.
    pub fn high_watermark(&self) -> Offset {
        self.latest().high_watermark()
    }

    /// The offset that the next entry gets.
    pub fn next_offset(&self) -> Offset {
        self.latest().next_offset()
    }

    /// The sequence number of the last batch from `producer`, if the log remembers it.
    pub fn last_sequence(&self, producer: u64) -> Result<Option<u64>> {
        let end = self.store.segments.current()?.end(ReadLimit::Durable);
        Ok(match &self.store.writer {
            Some(writer) => writer.appender.producers().last_sequence(producer),
            None if self.store.segments.mirror.is_some() => None,
            None => producers_at(&self.store.segments, end)?.last_sequence(producer),
        })
    }

    /// Appends one entry. In the default [`SyncMode`] it is durable on return.
    pub fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Offset> {
        self.settle(self.submit_one(record.into())?).map(|offsets| offsets.start)
    }

    /// Appends entries that survive a crash together or not at all.
    pub fn append_batch(&self, batch: &Batch) -> Result<Range<Offset>> {
        self.settle(self.appender()?.submit(batch)?)
    }

    /// Gives one entry its offset at once, and makes it durable later. It blocks only while the
    /// queue is full or a segment is being sealed.
    pub fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Ticket> {
        self.ticket(self.submit_one(record.into())?)
    }

    /// As [`Self::submit`], for a batch.
    pub fn submit_batch(&self, batch: &Batch) -> Result<Ticket> {
        self.ticket(self.appender()?.submit(batch)?)
    }

    /// Its calls check for themselves that the log takes changes.
    #[inline]
    fn appender(&self) -> Result<&Arc<Appender>> {
        self.store.writer.as_ref().map_or_else(|| self.store.appender(), |it| Ok(&it.appender))
    }

    fn ticket(&self, queued: Queued) -> Result<Ticket> {
        Ok(Ticket::new(self.appender()?, queued))
    }

    fn submit_one(&self, record: Record<'_>) -> Result<Queued> {
        /// A thread keeps its batch for the next entry, unless it has grown past this.
        const KEPT_BYTES: usize = 64 << 10;
        thread_local!(static SPARE: RefCell<Batch> = RefCell::default());

        self.store.segments.options.limits.check(&record)?;
        let submit = |batch: &mut Batch| {
            batch.clear();
            batch.push(record);
            self.appender()?.submit(batch)
        };
        // The spare is gone while a thread ends, and in use if a waker appends from within a flush.
        let with_spare =
            || SPARE.try_with(|spare| Some(submit(&mut *spare.try_borrow_mut().ok()?)));
        let queued = if record.bytes() <= KEPT_BYTES { with_spare().ok().flatten() } else { None };
        queued.unwrap_or_else(|| submit(&mut Batch::new()))
    }

    #[inline]
    fn settle(&self, queued: Queued) -> Result<Range<Offset>> {
        if let (SyncMode::Always, Some(writer)) =
            (self.store.segments.options.sync_mode, &self.store.writer)
        {
            writer.appender.wait_for(queued.number)?;
        }
        Ok(queued.offsets)
    }

    /// Makes all that has been submitted durable.
    pub fn sync(&self) -> Result<()> {
        self.appender()?.sync()
    }

    /// Makes the entry at `offset` and all before it durable. It returns at once if they are.
    pub fn sync_to(&self, offset: impl Into<Offset>) -> Result<()> {
        let (offset, end) = (offset.into(), self.store.segments.next_offset());
        if offset < self.store.segments.current()?.end(ReadLimit::Durable) {
            return Ok(());
        }
        if offset > end {
            return Err(Error::invalid(format!("cannot sync to {offset}: the log ends at {end}")));
        }
        self.sync()
    }

    /// The committed entries in `range`. With no start, it begins at [`Self::first_offset`].
    pub fn read(&self, range: impl OffsetRange) -> Result<Reader> {
        Reader::new(self.store.clone(), range, ReadLimit::Committed)
    }

    /// As [`Self::read`], with the entries that this handle has submitted and a crash may yet take
    /// back.
    pub fn read_uncommitted(&self, range: impl OffsetRange) -> Result<Reader> {
        let read_limit =
            if self.store.writer.is_some() { ReadLimit::Written } else { ReadLimit::Committed };
        Reader::new(self.store.clone(), range, read_limit)
    }

    /// The entry at `offset`, or `None` if that is not committed or was removed by compaction.
    pub fn get(&self, offset: impl Into<Offset>) -> Result<Option<Entry>> {
        entry_at(&self.store.segments, offset.into())
    }

    /// The offset of the first entry whose [timestamp](Entry::timestamp) is `time` or later, in
    /// Unix milliseconds; or else the high-water mark.
    pub fn offset_at(&self, time: i64) -> Result<Offset> {
        offset_at(&self.store.segments, time)
    }

    /// Starts a checkpoint of the state after every entry below `offset`.
    pub fn checkpoint(&self, offset: impl Into<Offset>) -> Result<CheckpointWriter> {
        CheckpointWriter::new(&self.store, offset.into(), false)
    }

    /// The newest checkpoint, checked from end to end. If that is damaged, it is the one before,
    /// provided that the log still reaches back to it. `None` means that none was ever taken.
    pub fn latest_checkpoint(&self) -> Result<Option<Checkpoint>> {
        latest_checkpoint(&self.store.segments)
    }

    /// The cursor called `name`. It exists once it has been committed.
    pub fn cursor(&self, name: &str) -> Result<Cursor> {
        Cursor::new(self.store.clone(), name)
    }

    /// Every cursor with its offset, by name.
    pub fn cursors(&self) -> Result<Vec<(String, Offset)>> {
        self.store.segments.check()?;
        Cursors(&self.store.segments).all()
    }

    /// Makes `offset` the first of the log, and deletes the segments that lie wholly below it. It
    /// passes cursors, but not the high-water mark or the newest checkpoint. On a disk that is
    /// nearly full, it also frees what lies below `offset` of the next segment.
    pub fn trim_before(&self, offset: impl Into<Offset>) -> Result<()> {
        self.store.writer()?.maintenance.trimmer.trim_before(offset.into())
    }

    /// Drops the segments that `rule` allows, now. On a disk that is nearly full, it also drops the
    /// batches that it allows of the next one.
    pub fn retain(&self, rule: &Retention) -> Result<()> {
        let (segments, writer) = (&*self.store.segments, self.store.writer()?);
        if segments.start() < segments.first_offset() && segments.published().is_none() {
            segments.tier()?.refresh()?;
        }
        writer.maintenance.trimmer.retain_local(rule, DropCause::Explicit)
    }

    /// Publishes the cursors and all that is committed to the log's [bucket](Options::bucket) now,
    /// and evicts what the local limits allow.
    pub fn publish(&self) -> Result<()> {
        let writer = self.store.writer()?;
        if self.store.segments.state().layout.head.kind == LogKind::Replica {
            return Err(Error::invalid("a replica is published by its cluster"));
        }
        writer.maintenance.uploader.run(self, true)
    }

    /// Seals the active segment and compacts the log now, at full speed.
    pub fn compact(&self) -> Result<()> {
        let writer = self.store.writer()?;
        writer.appender.roll_if(|_| true)?;
        let rule = self.store.segments.options.compaction.clone().unwrap_or_default();
        writer.maintenance.compactor.compact(&rule, TombstoneHold::Cursors, false)
    }

    /// Seals the active segment and packs all that is committed now, at full speed, whatever the
    /// log's [compression](Options::compression). That takes the log to format 2.
    pub fn pack(&self) -> Result<()> {
        let writer = self.store.writer()?;
        pack_all(&writer.appender, &writer.maintenance.compactor)
    }

    /// Removes the entries from `offset` on. It refuses to pass a checkpoint, a cursor, the
    /// point up to which compaction has dropped entries, or what has been published to a bucket.
    pub fn truncate_from(&self, offset: impl Into<Offset>) -> Result<()> {
        let offset = offset.into();
        without_publishing(self, offset, || truncate_from(self.store.appender()?, offset, false))
    }

    /// As [`Self::truncate_from`], and removes the checkpoints and cursors that are in the way.
    pub fn truncate_discarding(&self, offset: impl Into<Offset>) -> Result<()> {
        let offset = offset.into();
        without_publishing(self, offset, || truncate_from(self.store.appender()?, offset, true))
    }

    /// Removes every entry and checkpoint, and the cursors past `offset`, and goes on from there.
    pub fn restart_at(&self, offset: impl Into<Offset>) -> Result<()> {
        let offset = offset.into();
        without_publishing(self, offset, || restart_at(self.store.appender()?, offset))
    }

    /// Reads and checks every entry, checkpoint and cursor.
    pub fn verify(&self) -> Result<Verified> {
        verify(&self.store.segments)
    }

    /// Describes the log.
    pub fn stats(&self) -> Result<Stats> {
        stats(&self.store)
    }

    /// Does one round of the background work, for a log that was opened with `background(false)`.
    pub fn maintain(&self) -> Result<()> {
        self.store.writer()?.maintenance.run_once()
    }
}
