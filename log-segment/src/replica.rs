//! A log whose history and high-water mark are decided by a group.

use bytes::Bytes;
use log_core::{Batch, Epoch, FormatError, Offset, Position};

use crate::clean::Hold;
use crate::format::{Role, Splice};
use crate::read::received_flaw;
use crate::store::{Reach, Store};
use crate::write::Queued;
use crate::{
    CheckpointWriter, Compaction, Damage, Error, Log, Repair, Result, Retention, Start, Ticket,
};

/// One copy of a replicated log: what a replication protocol needs beyond [`Log`].
///
/// It cleans only when told to, since what may go depends on the other copies.
///
/// # On an event loop
///
/// These never call the disk, nor wait for a thread that does: [`Self::try_submit`],
/// [`Self::try_submit_encoded`], [`Self::read_recent`], [`Self::raise_high_watermark`],
/// [`Self::position`], [`Self::synced_position`], [`Self::epochs`], [`Self::damage`],
/// [`Self::compacted`] and [`Self::purged`], and the log's `first_offset`, `high_watermark`,
/// `next_offset` and `last_sequence`. Any other call may block.
#[derive(Clone, Debug)]
pub struct Replica {
    log: Log,
}

impl Replica {
    pub(crate) fn new(log: Log) -> Self {
        Self { log }
    }

    /// The log, for reads, checkpoints and trims, and for a leader's appends. Those take the last
    /// epoch, and their tickets say only that they are durable on this disk.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The end of all that has been submitted. Damage does not change it.
    pub fn position(&self) -> Position {
        Position::new(self.log.store.view().layout.history.last(), self.log.store.next_offset.get())
    }

    /// The end of what is durable.
    pub fn synced_position(&self) -> Position {
        let view = self.log.store.view();
        Position::new(view.layout.history.last(), view.end(Reach::Durable))
    }

    /// Makes all that has been submitted durable, and records the high-water mark. It also
    /// allocates room for [`Self::try_submit`] if little is left. Other threads may submit
    /// meanwhile.
    pub fn sync(&self) -> Result<Position> {
        let store = &self.log.store;
        store.sync()?;
        self.record_high_watermark()?;
        store.allocate_ahead(store.writable()?);
        Ok(self.synced_position())
    }

    /// As [`Log::submit_batch`], without waiting for the disk. It gives `None`, and changes nothing,
    /// where that would roll, allocate, write, read or wait: call that one on another thread then.
    pub fn try_submit(&self, batch: &Batch) -> Result<Option<Ticket>> {
        let store = &self.log.store;
        Ok(store.try_submit(batch)?.map(|queued| Ticket::without_demand(store, queued)))
    }

    /// As [`Self::submit_encoded`], for as many whole batches from the front as it can take without
    /// waiting for the disk. It also stops at a marker and at a new epoch. Returns the bytes taken.
    pub fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize> {
        self.log.store.try_submit_encoded(batches)
    }

    /// A ticket for all that has been submitted so far.
    pub fn synced(&self) -> Ticket {
        let end = self.log.store.next_offset.get();
        let number = self.log.store.writer.as_ref().map_or(0, |writer| writer.last_number());
        Ticket::new(&self.log.store, Queued { offsets: end..end, number, is_duplicate: false })
    }

    /// Where each epoch starts, oldest first, from the epoch of the entry before the first on.
    pub fn epochs(&self) -> Vec<Position> {
        self.log.store.view().layout.history.0.clone()
    }

    /// Writes the marker of a later epoch. It and all before it are durable on return. It works on
    /// a full disk.
    pub fn begin_epoch(&self, epoch: Epoch) -> Result<()> {
        self.log.store.exclusive()?.begin_epoch(epoch)
    }

    /// Checks and queues batches and markers from [`Self::read_encoded`] on another copy. They must
    /// continue [`Self::position`]. After an error, those before it are still queued.
    pub fn submit_encoded(&self, batches: &[u8]) -> Result<Position> {
        for batch in log_core::batches(batches, self.log.id()) {
            let batch =
                batch.and_then(|it| it.is_intact().then_some(it).ok_or(FormatError::EntryChecksum));
            let batch =
                batch.map_err(|flaw| received_flaw(self.log.store.next_offset.get(), flaw))?;
            self.log.store.submit_encoded(&batch)?;
        }
        Ok(self.position())
    }

    /// The batches and markers that follow `after`, durable or not, of about `max_bytes`: at least
    /// one if there is any. It stops before damage, and fails if that comes first.
    pub fn read_encoded(&self, after: Position, max_bytes: usize) -> Result<Bytes> {
        self.log.store.read_encoded(after, max_bytes)
    }

    /// As [`Self::read_encoded`], from memory alone, which holds the last 4 MiB that were appended
    /// here. `None` if what follows `after` is not there, or if that call would fail.
    pub fn read_recent(&self, after: Position, max_bytes: usize) -> Option<Bytes> {
        self.log.store.read_recent(after, max_bytes)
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
        let store = &self.log.store;
        let writer = store.writable()?;
        if offset > store.view().group_mark {
            store.update(|view| {
                view.group_mark = view.group_mark.max(offset.min(store.next_offset.get()))
            });
            writer.wakeups.tick.set();
        }
        Ok(())
    }

    /// Writes the high-water mark to the directory, unless it is there already. [`Self::sync`],
    /// closing, and the log's own timer do so too.
    pub fn record_high_watermark(&self) -> Result<()> {
        self.log.store.publish(self.log.store.writable()?)
    }

    /// Drops the entries from `to.offset` on and the epochs after `to.epoch`, durably. It refuses
    /// to go below the high-water mark.
    pub fn cut(&self, to: Position) -> Result<()> {
        let mut log = self.log.store.exclusive()?;
        let view = self.log.store.view();
        let later = view.layout.history.after(to.epoch).map_or(Offset::MAX, |start| start.offset);
        let offset = to.offset.min(later).min(log.tip.next_offset);
        let stays = |start: &Position| start.epoch <= to.epoch && start.offset <= offset;
        let (mark, is_known) =
            (view.end(Reach::Committed), view.layout.history.0.iter().any(stays));
        let is_needed = offset < log.tip.next_offset || !view.layout.history.0.iter().all(stays);
        drop(view);
        if offset < mark || !is_known {
            return Err(Error::conflict(format!(
                "cannot cut to {to}: {mark} entries are committed"
            )));
        }
        if !is_needed {
            return Ok(());
        }
        log.cut(offset, |view, edit| {
            let epochs = &view.layout.history.0;
            edit.epochs = Splice::new(epochs.partition_point(stays)..epochs.len(), vec![]);
            Ok(())
        })
    }

    /// Where the log starts, for a copy that is to start there too.
    pub fn start(&self) -> Result<Start> {
        self.log.store.start()
    }

    /// Takes the bytes of a checkpoint from another copy. Its offset may be past the end of the log.
    pub fn incoming_checkpoint(&self, offset: Offset) -> Result<CheckpointWriter> {
        CheckpointWriter::new(&self.log, offset, true)
    }

    /// Reads the newest checkpoint from end to end, and gives its offset if it is damaged or missing.
    /// An [incoming one](Self::incoming_checkpoint) then takes its place: at the same offset, or
    /// at a lower one that the log still reaches.
    pub fn check_checkpoint(&self) -> Result<Option<Offset>> {
        let store = &self.log.store;
        let newest = store.current()?.layout.head.checkpoints.last().copied();
        let Some(saved) = newest else { return Ok(None) };
        Ok(store.is_checkpoint_damaged(saved)?.then_some(saved.offset))
    }

    /// Drops everything and goes on empty from `start`, with `checkpoint`, atomically and durably.
    pub fn install(&self, start: &Start, checkpoint: Option<CheckpointWriter>) -> Result<()> {
        self.log.store.install(start, checkpoint, Role::Replica)
    }

    /// The damage to segments that has been found so far: on opening, by reads, or by scrubbing.
    pub fn damage(&self) -> Vec<Damage> {
        self.log.store.damage()
    }

    /// Checks about `max_bytes` from `from` on, and adds what it finds to [`Self::damage`]. It says
    /// where to go on, or `None` at the end.
    pub fn scrub(&self, from: Offset, max_bytes: usize) -> Result<Option<Offset>> {
        let (mut from, mut report) = (from, crate::Verified::default());
        loop {
            let left = (max_bytes as u64).saturating_sub(report.bytes);
            match self.log.store.scrub(from, left, &mut report)? {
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
    /// where the group's last cursor stands.
    pub fn retain(&self, rule: &Retention, applied: Offset, cursor: Option<Offset>) -> Result<()> {
        self.log.store.retain(rule, applied, cursor)
    }

    /// Where the log would start after [`Self::retain`] with the same arguments. It changes nothing.
    pub fn retained_start(
        &self,
        rule: &Retention,
        applied: Offset,
        cursor: Option<Offset>,
    ) -> Result<Offset> {
        self.log.store.retained_start(rule, applied, cursor)
    }

    /// Compacts the sealed segments at the rule's rate. Tombstones at or
    /// after `tombstones_below` stay.
    pub fn compact(&self, rule: &Compaction, tombstones_below: Offset) -> Result<()> {
        self.log.store.compact(rule, Hold::From(tombstones_below), true)
    }

    /// Whether enough is new, or old enough, for [`Self::compact`] to be worth its cost. It is not
    /// while a compaction runs.
    pub fn is_compaction_due(&self) -> Result<bool> {
        self.log.store.is_compaction_due()
    }

    /// Below this offset each key appears once.
    pub fn compacted(&self) -> Offset {
        self.log.store.view().layout.head.clean
    }

    /// No tombstone at or after this offset has been dropped.
    pub fn purged(&self) -> Offset {
        self.log.store.view().layout.head.purged
    }

    /// Leaves the group: the log becomes a local one, in a new epoch, and all its entries count as committed.
    pub fn into_local(self) -> Result<Log> {
        self.log.store.exclusive()?.leave_origin()?;
        Ok(self.log)
    }
}

impl Store {
    pub fn install(
        &self,
        start: &Start,
        checkpoint: Option<CheckpointWriter>,
        role: Role,
    ) -> Result<()> {
        let position = start.position();
        if checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.offset() < position.offset) {
            return Err(Error::invalid("the checkpoint is older than the start of the log"));
        }
        let (saved, file) = checkpoint.map(CheckpointWriter::finish).transpose()?.unzip();
        let producers =
            start.producers.clone().handed_over(self.options.max_producers, position.offset);
        self.exclusive()?.restart(position, producers, saved, role)?;
        file.map(crate::write::NewFile::keep);
        Ok(())
    }
}
