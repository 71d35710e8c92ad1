//! A log whose history and high-water mark are decided by a cluster.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{Batch, Epoch, FormatError, LogId, Offset, Position};

use crate::bucket::Published;
use crate::checkpoint::is_checkpoint_damaged;
use crate::checkpoint_writer::CheckpointWriter;
use crate::clean::{TombstoneHold, is_packing_due, pack_next};
use crate::following::{read_encoded, read_recent};
use crate::format::{LogKind, Splice};
use crate::log::Log;
use crate::maintenance::Maintenance;
use crate::mend::Repair;
use crate::options::{Compaction, Options, Retention};
use crate::read::received_flaw;
use crate::segments::ReadLimit;
use crate::source::{Start, install, start_of};
use crate::verify::{Verified, scrub};
use crate::write::{Appender, Staged, Ticket};
use crate::{Damage, Error, Result};

/// One copy of a replicated log: what a replication protocol needs beyond [`Log`].
///
/// [`Options::open_replica`] opens one. It stores and checks, and your protocol decides: who leads,
/// what is committed, and what may be cleaned. `examples/replicate.rs` drives three of them.
///
/// | to | call |
/// |---|---|
/// | lead | [`Self::begin_epoch`], then append to [`Self::log`] and send [`Self::read_encoded`] |
/// | follow | [`Self::submit_encoded`], then report what [`Self::sync`] returns |
/// | commit | [`Self::set_high_watermark`] on every copy, once a quorum has synced that far |
/// | rejoin | find the last position shared with the leader's [`Self::epochs`], and [`Self::cut`] to it |
/// | catch up past a trim | [`Self::install`] the leader's [`Self::start`], with an [`Self::incoming_checkpoint`] |
/// | mend | [`Self::scrub`], then [`Self::repair`] each [`Self::damage`] from another copy |
/// | clean | [`Self::retain`] and [`Self::compact`]. It never cleans by itself, since what may go depends on the other copies. |
/// | compress | [`Self::pack_next`] while [`Self::is_packing_due`] |
///
/// Your protocol must see to two things. One copy at most appends in each epoch, so that a
/// [`Position`] names the same entries everywhere. And a copy leads only if it has every committed
/// entry.
///
/// # On an event loop
///
/// These never call the disk, nor wait for a thread that does: [`Self::try_submit`],
/// [`Self::try_submit_encoded`], [`Self::read_recent`], [`Self::raise_high_watermark`],
/// [`Self::position`], [`Self::synced_position`], [`Self::epochs`], [`Self::damage`],
/// [`Self::is_packing_due`], [`Self::compacted`] and [`Self::purged`], and the log's
/// `first_offset`, `high_watermark`, `next_offset` and `last_sequence`. Any other call may block.
#[derive(Clone)]
pub struct Replica {
    log: Log,
    appender: Arc<Appender>,
}

impl Options {
    /// Opens or makes one copy of the replicated log `id`. A local log with that id becomes one,
    /// with all its entries committed.
    pub fn open_replica(&self, dir: impl AsRef<Path>, id: LogId) -> Result<Replica> {
        if self.read_only {
            return Err(Error::invalid("a replica writes: use `open` to read its directory"));
        }
        let log = Log::open_as(self, dir.as_ref(), LogKind::Replica, Some(id))?;
        Ok(Replica { appender: log.store.appender()?.clone(), log })
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("log", &self.log).finish_non_exhaustive()
    }
}

impl Replica {
    fn maintenance(&self) -> Result<&Maintenance> {
        Ok(&self.log.store.writer()?.maintenance)
    }

    /// The log, for reads, checkpoints and trims, and for a leader's appends. Those take the last
    /// epoch, and their tickets say only that they are durable on this disk.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The end of all that has been submitted. Damage does not change it.
    pub fn position(&self) -> Position {
        Position::new(
            self.appender.segments.state().layout.history.last(),
            self.appender.segments.next_offset(),
        )
    }

    /// The end of what is durable.
    pub fn synced_position(&self) -> Position {
        let state = self.appender.segments.state();
        Position::new(state.layout.history.last(), state.end(ReadLimit::Durable))
    }

    /// Makes all that has been submitted durable, and records the high-water mark. It also
    /// allocates room for [`Self::try_submit`] if little is left. Other threads may submit
    /// meanwhile.
    pub fn sync(&self) -> Result<Position> {
        let durable = || self.appender.segments.state().layout.active().bytes;
        let before = durable();
        self.appender.sync()?;
        self.appender.consider_lease(durable().saturating_sub(before));
        self.record_high_watermark()?;
        self.appender.check_writable()?;
        self.appender.allocate_ahead();
        Ok(self.synced_position())
    }

    /// The first half of a [`Self::sync`] that many logs of a family share, and that records no
    /// mark. `None` if this log is to sync by itself. Unstable.
    #[doc(hidden)]
    pub fn stage(&self) -> Option<Staged> {
        self.appender.stage()
    }

    /// Whether [`Self::stage`] is worth trying. It never waits for the disk. Unstable.
    #[doc(hidden)]
    pub fn can_stage(&self) -> bool {
        self.appender.can_stage()
    }

    /// As [`Log::submit_batch`], without waiting for the disk. It gives `None`, and changes
    /// nothing, where that would roll, allocate, write, read or wait: call that one on another
    /// thread then. It compresses nothing.
    pub fn try_submit(&self, batch: &Batch) -> Result<Option<Ticket>> {
        let queued = self.appender.try_submit(batch)?;
        Ok(queued.map(|queued| Ticket::without_sync_request(&self.appender, queued)))
    }

    /// As [`Self::submit_encoded`], for as many whole batches from the front as it can take without
    /// waiting for the disk. It also stops at a marker and at a new epoch. Returns the bytes taken.
    pub fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize> {
        self.appender.try_submit_encoded(batches)
    }

    /// A ticket for all that has been submitted so far.
    pub fn synced(&self) -> Ticket {
        Ticket::for_all(&self.appender)
    }

    /// Where each epoch starts, oldest first, from the epoch of the entry before the first on.
    pub fn epochs(&self) -> Vec<Position> {
        self.appender.segments.state().layout.history.0.clone()
    }

    /// Writes the marker of a later epoch. It and all before it are durable on return. It works on
    /// a full disk.
    pub fn begin_epoch(&self, epoch: Epoch) -> Result<()> {
        self.appender.exclusive()?.begin_epoch(epoch)
    }

    /// Checks and queues batches and markers from [`Self::read_encoded`] on another copy. They must
    /// continue [`Self::position`]. After an error, those before it are still queued.
    pub fn submit_encoded(&self, batches: &[u8]) -> Result<Position> {
        for batch in log_core::batches(batches, self.log.id()) {
            let batch =
                batch.and_then(|it| it.is_intact().then_some(it).ok_or(FormatError::EntryChecksum));
            let batch =
                batch.map_err(|flaw| received_flaw(self.appender.segments.next_offset(), flaw))?;
            self.appender.submit_encoded(&batch)?;
        }
        Ok(self.position())
    }

    /// The batches and markers that follow `after`, durable or not, of about `max_bytes`: at least
    /// one if there is any. It stops before damage, and fails if that comes first.
    pub fn read_encoded(&self, after: Position, max_bytes: usize) -> Result<Bytes> {
        read_encoded(&self.appender, after, max_bytes)
    }

    /// As [`Self::read_encoded`], from memory alone, which holds the last 4 MiB that were appended
    /// here. `None` if what follows `after` is not there, or if that call would fail.
    pub fn read_recent(&self, after: Position, max_bytes: usize) -> Option<Bytes> {
        read_recent(&self.appender, after, max_bytes)
    }

    /// Raises the high-water mark, as far as entries have been submitted. Readers get there as
    /// syncs finish. After a power cut the mark may be a little lower than it was set.
    pub fn set_high_watermark(&self, offset: Offset) -> Result<()> {
        self.raise_high_watermark(offset)?;
        self.record_high_watermark()
    }

    /// As [`Self::set_high_watermark`], in memory alone. Other processes, and this log after a
    /// restart, see the mark once it has been [recorded](Self::record_high_watermark).
    pub fn raise_high_watermark(&self, offset: Offset) -> Result<()> {
        self.appender.check_writable()?;
        if self.appender.segments.raise_mark(offset) {
            self.appender.wakeups.tick.set();
            if self.appender.segments.dir.in_family {
                self.appender.uncache_below(offset);
            }
        }
        Ok(())
    }

    /// Writes the high-water mark to the directory, unless it is there already. [`Self::sync`],
    /// closing, and the log's own timer do so too.
    pub fn record_high_watermark(&self) -> Result<()> {
        self.appender.check_writable()?;
        self.appender.manifest.write_marks()
    }

    /// Drops the entries from `to.offset` on and the epochs after `to.epoch`, durably. It refuses
    /// to go below the high-water mark.
    pub fn cut(&self, to: Position) -> Result<()> {
        let mut log = self.appender.exclusive()?;
        let state = self.appender.segments.state();
        let later = state.layout.history.after(to.epoch).map_or(Offset::MAX, |start| start.offset);
        let offset = to.offset.min(later).min(log.next_offset());
        let stays = |start: &Position| start.epoch <= to.epoch && start.offset <= offset;
        let (mark, is_known) =
            (state.end(ReadLimit::Committed), state.layout.history.0.iter().any(stays));
        let is_needed = offset < log.next_offset() || !state.layout.history.0.iter().all(stays);
        drop(state);
        if offset < mark || !is_known {
            return Err(Error::conflict(format!(
                "cannot cut to {to}: {mark} entries are committed"
            )));
        }
        if !is_needed {
            return Ok(());
        }
        log.cut(offset, |state, edit| {
            let epochs = &state.layout.history.0;
            edit.epochs = Splice::new(epochs.partition_point(stays)..epochs.len(), vec![]);
            Ok(())
        })
    }

    /// Where the log starts, for a copy that is to start there too.
    pub fn start(&self) -> Result<Start> {
        start_of(&self.appender.segments)
    }

    /// Takes the bytes of a checkpoint from another copy. Its offset may be past the end of the
    /// log.
    pub fn incoming_checkpoint(&self, offset: Offset) -> Result<CheckpointWriter> {
        CheckpointWriter::new(&self.log.store, offset, true)
    }

    /// Reads the newest checkpoint from end to end, and gives its offset if it is damaged or
    /// missing. An [incoming one](Self::incoming_checkpoint) then takes its place: at the same
    /// offset, or at a lower one that the log still reaches.
    pub fn check_checkpoint(&self) -> Result<Option<Offset>> {
        let segments = &*self.appender.segments;
        let newest = segments.current()?.layout.head.checkpoints.last().copied();
        let Some(saved) = newest else { return Ok(None) };
        Ok(is_checkpoint_damaged(segments, saved)?.then_some(saved.offset))
    }

    /// Drops everything and goes on empty from `start`, with `checkpoint`, atomically and durably.
    pub fn install(&self, start: &Start, checkpoint: Option<CheckpointWriter>) -> Result<()> {
        install(&self.log.store, start, checkpoint, LogKind::Replica)
    }

    /// Drops everything, and goes on from the end of what its bucket holds. With `is_whole` it
    /// downloads all that, as compaction needs. Unstable: for topics.
    #[doc(hidden)]
    pub fn restore(&self, published: &Published, is_whole: bool) -> Result<()> {
        let (segments, summary) = (&self.appender.segments, &published.summary);
        if !is_whole && !summary.is_compacted() {
            return self.install(&published.end.clone().after(summary), None);
        }
        let url = segments.state().layout.head.bucket.as_ref().map(|it| it.url.clone());
        let source = segments.options.open_bucket(&url.unwrap_or_default())?;
        let summary = source.outline()?;
        self.install(summary.start(), None)?;
        crate::mend::copy(&source, &summary, &self.log, true)?;
        self.set_high_watermark(summary.high_watermark())
    }

    /// The damage to segments that has been found so far: on opening, by reads, or by scrubbing.
    pub fn damage(&self) -> Vec<Damage> {
        self.appender.segments.damage()
    }

    /// Checks about `max_bytes` from `from` on, and adds what it finds to [`Self::damage`]. It says
    /// where to go on, or `None` at the end.
    pub fn scrub(&self, from: Offset, max_bytes: usize) -> Result<Option<Offset>> {
        let (mut from, mut report) = (from, Verified::default());
        loop {
            let left = (max_bytes as u64).saturating_sub(report.bytes);
            match scrub(&self.appender.segments, from, left, &mut report)? {
                Some(next) if report.bytes < max_bytes as u64 => from = next,
                next => return Ok(next),
            }
        }
    }

    /// Starts to mend the segment that `damage` is in.
    pub fn repair(&self, damage: &Damage) -> Result<Repair> {
        Repair::new(&self.log, damage)
    }

    /// Drops the segments that `rule` allows, given how far every member has applied the log and
    /// where the cluster's last cursor stands.
    pub fn retain(&self, rule: &Retention, applied: Offset, cursor: Option<Offset>) -> Result<()> {
        self.log.trim_before(self.retained_start(rule, applied, cursor)?)
    }

    /// Where the log would start after [`Self::retain`] with the same arguments. It changes
    /// nothing.
    pub fn retained_start(
        &self,
        rule: &Retention,
        applied: Offset,
        cursor: Option<Offset>,
    ) -> Result<Offset> {
        self.maintenance()?.trimmer.retained_start(rule, applied, cursor)
    }

    /// Compacts the sealed segments at the rule's rate. Tombstones at or
    /// after `tombstones_below` stay.
    pub fn compact(&self, rule: &Compaction, tombstones_below: Offset) -> Result<()> {
        self.maintenance()?.compactor.compact(rule, TombstoneHold::From(tombstones_below), true)
    }

    /// Whether enough is new, or old enough, for [`Self::compact`] to be worth its cost. It is not
    /// while a compaction runs.
    pub fn is_compaction_due(&self) -> Result<bool> {
        self.is_compaction_due_under(&Compaction::new())
    }

    /// The same, for a rule that may have a lag. Unstable: for topics.
    #[doc(hidden)]
    pub fn is_compaction_due_under(&self, rule: &Compaction) -> Result<bool> {
        self.maintenance()?.compactor.is_compaction_due(rule.lag)
    }

    /// Whether the log is set to compress, and has a sealed and committed segment to pack.
    pub fn is_packing_due(&self) -> bool {
        is_packing_due(&self.appender.segments)
    }

    /// Packs one such segment, at a rate that leaves room for appends. It gives `false` if there is
    /// none but those that are known to be damaged. Each copy may pack whenever it likes.
    pub fn pack_next(&self) -> Result<bool> {
        pack_next(&self.appender, &self.maintenance()?.compactor)
    }

    /// Below this offset each key appears once.
    pub fn compacted(&self) -> Offset {
        self.appender.segments.state().layout.head.clean
    }

    /// No tombstone at or after this offset has been dropped.
    pub fn purged(&self) -> Offset {
        self.appender.segments.state().layout.head.purged
    }

    /// Leaves the cluster: the log becomes a local one, in a new epoch, and all its entries count
    /// as committed.
    pub fn into_local(self) -> Result<Log> {
        self.appender.exclusive()?.make_local()?;
        Ok(self.log)
    }
}
