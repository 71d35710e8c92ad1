//! Makes a small write durable through the family's [`Journal`], in place of a sync of the segment.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Appender;
use super::queue::Queue;
use crate::file_cache::is_far_over_budget;
use crate::format::{LogKind, Redo, Segment};
use crate::journal::{Journal, Member};
use crate::{ErrorKind, Result};

/// To write more than this twice costs more than a sync of its own.
const MAX_RECORD_BYTES: u64 = 64 << 10;

/// A lease costs a few syncs. So a log takes one only after this many small syncs of its own that
/// each came after another log's.
const SYNCS_BEFORE_LEASE: u32 = 3;

/// A log's part in the journal.
#[derive(Debug, Default)]
pub(super) struct Journaling {
    pub member: Option<Arc<Member>>,
    shared_syncs: u32,
    /// Whether it has had a record since the last tick.
    is_busy: bool,
}

impl Queue {
    /// Whether the active segment may lack bytes that have been acknowledged. One that the file
    /// cache has closed was synced before.
    pub fn relies_on_journal(&self) -> bool {
        self.evicted.is_none()
            && self.journaling.member.as_ref().is_some_and(|it| it.needs_records())
    }
}

/// A write that is in its segment, and durable once [`Family::sync`](crate::Family::sync) says so.
/// Unstable.
#[derive(Debug)]
pub struct Staged {
    appender: Arc<Appender>,
    member: Arc<Member>,
    record: Vec<u8>,
    /// The active segment with this write, and the number of its last batch.
    tail: Segment,
    number: u64,
}

impl Staged {
    /// Makes the writes durable together. It says for each whether it is, and waits for no log.
    pub(crate) fn commit(journal: &Journal, writes: &[Self]) -> Vec<bool> {
        let is_durable = journal.commit(writes.iter().map(|it| (&*it.member, &it.record[..])));
        writes.iter().map(|write| is_durable && write.finish()).collect()
    }

    fn finish(&self) -> bool {
        let appender = &*self.appender;
        appender.wakeups.tick.set();
        let Some(mut queue) = appender.try_queue() else { return false };
        // Whatever ends or cuts the segment syncs it first, so without an outcome it is still active.
        if let Some(outcome) = appender.outcome(self.number) {
            return outcome.is_ok();
        }
        if queue.flusher.is_none() {
            return false;
        }
        queue.journaling.is_busy = true;
        appender.syncs.fetch_add(1, Ordering::Relaxed);
        appender.segments.set_durable(self.tail);
        appender.synced.store(self.number, Ordering::Release);
        appender.unlock_and_wake(queue);
        true
    }
}

impl Appender {
    fn journal(&self) -> Option<&Journal> {
        self.segments.options.family.as_deref()
    }

    /// The lease under which all that is not durable can be one record, if there is any.
    fn member_for<'a>(&self, queue: &'a Queue) -> Option<&'a Arc<Member>> {
        let (member, bytes) = (queue.journaling.member.as_ref()?, queue.buffer.len() as u64);
        let is_all_queued = self.segments.state().layout.active().bytes + bytes == queue.tail.bytes;
        // A log that relies on the journal keeps its files open.
        let has_files = member.needs_records() || !is_far_over_budget();
        ((1..=MAX_RECORD_BYTES).contains(&bytes) && is_all_queued && has_files && queue.may_flush())
            .then_some(member)
    }

    /// Whether [`Self::stage`] would take what is queued now. It never waits for the disk.
    pub fn can_stage(&self) -> bool {
        self.try_queue().is_some_and(|queue| self.member_for(&queue).is_some())
    }

    /// Writes the queue to the segment, and makes its record. `None` if the log is to sync by itself.
    pub fn stage(self: &Arc<Self>) -> Option<Staged> {
        self.check_writable().ok()?;
        let mut queue = self.try_queue()?;
        let (member, tail) = (self.member_for(&queue)?.clone(), queue.tail);
        let (name, token, bytes) = (&member.name, member.lease.token, &queue.buffer[..]);
        let (generation, position) = (tail.generation, tail.bytes - bytes.len() as u64);
        let record = Redo { name, token, generation, position, bytes }.encode();
        let (mut flusher, number) = (queue.flusher.take()?, self.last_number());
        let pending = queue.take_pending(&mut flusher, self.segments.id, number, false);
        self.write_unlocked(queue, flusher, pending);
        self.allocate_ahead();
        self.check_writable().ok()?;
        Some(Staged { appender: self.clone(), member, record, tail, number })
    }

    /// Counts a sync of the log's own, which has made `bytes` durable, and takes a lease if that is
    /// due. Without one the log goes on as before.
    pub fn consider_lease(&self, bytes: u64) {
        let Some(journal) = self.journal() else { return };
        let is_shared = journal.is_after_another(self.segments.id.0 as u64);
        if !is_shared || journal.has_failed() || !(1..=MAX_RECORD_BYTES).contains(&bytes) {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.journaling.member.is_some() || queue.kind != LogKind::Replica {
            return;
        }
        queue.journaling.shared_syncs += 1;
        if queue.journaling.shared_syncs >= SYNCS_BEFORE_LEASE {
            queue.journaling.shared_syncs = 0;
            drop(queue);
            if let Err(error) = self.take_lease(journal) {
                tracing::debug!("a log goes on without the journal: {error}");
            }
        }
    }

    fn take_lease(&self, journal: &Journal) -> Result<()> {
        let mut log = self.exclusive()?;
        if log.queue().journaling.member.is_none() {
            let member = journal.join(self.segments.dir.name())?;
            log.set_lease(Some(member.lease))?;
            log.queue_mut().journaling.member = Some(member);
        }
        Ok(())
    }

    /// Syncs the segment and gives the lease back, so that the directory stands alone.
    pub fn leave_journal(&self) -> Result<()> {
        let has_lease = self.segments.state().layout.head.lease.is_some();
        let Some(journal) = self.journal().filter(|_| has_lease) else { return Ok(()) };
        let mut log = self.exclusive()?;
        log.queue_mut().journaling.member = None;
        journal.forget(self.segments.dir.name());
        log.set_lease(None)
    }

    /// The tick's part for a log with a lease, which it says this is. It syncs the segment if the
    /// log has gone quiet, or the journal needs its room back.
    pub fn tick_journaled(&self) -> bool {
        let Some(journal) = self.journal() else { return false };
        // Its file may be gone, and a crash would then cost every log that still names it.
        if journal.has_failed()
            && self.leave_journal().is_err_and(|it| it.kind() == ErrorKind::Full)
        {
            self.wakeups.tick.set();
        }
        let mut queue = self.queue.lock();
        let Some(member) = queue.journaling.member.clone() else { return false };
        let is_busy = std::mem::take(&mut queue.journaling.is_busy);
        if !queue.relies_on_journal() {
            queue.evicted.iter().for_each(|_| member.release());
        } else if queue.may_flush() && (!is_busy || journal.waits_for(&member)) {
            self.flush(queue, true);
        } else {
            self.wakeups.tick.set();
        }
        true
    }
}
