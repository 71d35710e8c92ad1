//! Decides when a log's entries go to its bucket, and when they leave the disk.

use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;

use super::binding::{adopt, home, is_passing};
use super::{Claim, Order, Owner, Published};
use crate::cursors::Cursors;
use crate::disk::millis;
use crate::format::LogKind;
use crate::locks::Mutex;
use crate::log::Log;
use crate::mend::Repair;
use crate::options::Retention;
use crate::segments::Segments;
use crate::source::Summary;
use crate::wakeups::time_until;
use crate::{Error, ErrorKind, Result};

const PACK_BYTES: u64 = 64 << 20;

/// What the one who publishes a log knows besides that log. Unstable.
#[derive(Clone, Debug)]
pub struct Duty {
    /// Who that is.
    pub owner: Owner,
    /// Every cursor of the log, in order of name.
    pub cursors: Vec<(String, Offset)>,
    /// Whether something has waited for long enough, so that a pack need not be full.
    pub is_due: bool,
    /// Where the cluster has the log start, if this copy starts later. A copy forgets its evicted
    /// entries when its manifest is rebuilt, and they must not count as trimmed.
    pub earlier_start: Option<Offset>,
    /// The cluster lets tombstones below this go.
    pub purged: Offset,
}

impl Duty {
    /// For a log that has no cursors, and of which no other copy knows more.
    pub fn new(owner: Owner, is_due: bool) -> Self {
        Self { owner, cursors: Vec::new(), is_due, earlier_start: None, purged: Offset(0) }
    }
}

/// What a log's bucket still lacks. Unstable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    /// Nothing.
    None,
    /// Less than a pack, and nothing that was due.
    Waiting,
    /// More that should go now.
    Pressing,
}

/// A pack leaves the bucket whole, so it must be small beside the log's limit.
fn pack_bytes(segments: &Segments) -> u64 {
    let quarter = segments.options.retention.max_bytes.map_or(u64::MAX, |bytes| bytes / 4);
    quarter.clamp(256 << 10, PACK_BYTES)
}

fn local_rule(segments: &Segments) -> Retention {
    let limits = &segments.options.bucket;
    Retention { max_bytes: limits.local_bytes, max_age: limits.local_age, ..Retention::new() }
}

/// A copy of a log's files must not publish, since its trims would delete the original's entries.
fn check_at_home(segments: &Segments) -> Result<()> {
    let head = segments.state().layout.head.clone();
    let known = head.bucket.as_ref().and_then(|it| it.home);
    if head.kind == LogKind::Replica || known == Some(home(segments)?) {
        return Ok(());
    }
    Err(Error::conflict(format!(
        "{:?} has been copied or rebuilt since it was given its bucket, and so publishes nothing: \
         if it is to take the original's place, name the bucket again",
        segments.dir.path
    )))
}

/// Calls `cut` unless that would take back published entries. Nothing is published meanwhile.
pub(crate) fn without_publishing(
    log: &Log,
    offset: Offset,
    cut: impl Fn() -> Result<()>,
) -> Result<()> {
    let head = log.store.segments.state().layout.head.clone();
    let Some(binding) = head.bucket.filter(|_| head.kind != LogKind::Replica) else { return cut() };
    log.store.writer()?;
    check_at_home(&log.store.segments)?;
    log.store.segments.tier()?.with_claim(log, Owner::default(), &mut |claim| match claim
        .published()
        .offsets()
        .end
    {
        end if offset < end => Err(Error::conflict(format!(
            "cannot go back to offset {offset}: the entries below {end} have been published to \
                 {}, where they stay until they are trimmed",
            binding.url
        ))),
        _ => cut(),
    })
}

/// What a cluster needs to keep its replicas' history in a bucket. Unstable.
#[doc(hidden)]
impl Log {
    /// About how much of the disk the entries from `offset` on take.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        self.store.segments.state().bytes_from(offset)
    }

    /// The first offset that is on the disk.
    pub fn local_offset(&self) -> Offset {
        self.store.segments.first_offset()
    }

    /// How long an entry may wait to be published. `None` if the log has no bucket.
    pub fn upload_interval(&self) -> Option<Duration> {
        let options = &self.store.segments.options.bucket;
        options.is_bound.then(|| options.upload_interval.unwrap_or(Duration::from_secs(10)))
    }

    /// What the bucket held when it was last seen. It makes no request.
    pub fn published(&self) -> Option<Arc<Published>> {
        self.store.segments.published()
    }

    /// Has the bucket follow the log's trims, publishes a pack if one is full or due, and evicts.
    pub fn publish_some(&self, duty: &Duty) -> Result<Backlog> {
        let segments = &*self.store.segments;
        self.store.writer()?;
        check_at_home(segments)?;
        let (mut backlog, mut published) = (Backlog::None, None);
        let uploaded = segments.tier()?.with_claim(self, duty.owner, &mut |claim| {
            let outcome = self.upload(claim, duty);
            published = Some(claim.published());
            outcome.map(|left| backlog = left)
        });
        // With a full disk, making room may be what the next upload needs.
        let is_refused = uploaded.as_ref().is_err_and(|it| it.kind() == ErrorKind::Conflict);
        let evicted =
            published.filter(|_| !is_refused).map_or(Ok(()), |it| self.evict(&it.summary));
        uploaded.and(evicted).map(|()| backlog)
    }

    /// Has the bucket drop what the log has trimmed, and the log take back what it has forgotten.
    fn agree_on_start(&self, claim: &mut dyn Claim, duty: &Duty) -> Result<()> {
        let (start, has) = (self.first_offset(), claim.published().offsets());
        // Entries that nobody has trimmed stay, even if the log has lost those that follow them.
        let is_forgotten =
            |it: &Offset| has.start < start && (start <= has.end || has.start.max(*it) < has.end);
        let Some(earlier) = duty.earlier_start.filter(is_forgotten) else {
            return claim.trim(self, start);
        };
        claim.trim(self, earlier)?;
        let published = claim.published();
        self.store.appender()?.manifest.commit(|state, edit| adopt(state, edit, &published))
    }

    fn upload(&self, claim: &mut dyn Claim, duty: &Duty) -> Result<Backlog> {
        let (segments, mark) = (&*self.store.segments, self.high_watermark());
        let pack_bytes = pack_bytes(segments);
        let backlog = |published: Arc<Published>, is_due: bool| {
            let end = published.offsets().end;
            let cursors = duty.cursors.iter().map(|(name, at)| (name, end.min(*at)));
            let has_cursors = published.summary.cursors.iter().map(|it| (&it.0, it.1)).eq(cursors);
            match self.high_watermark() > end {
                false if has_cursors => Backlog::None,
                true if self.bytes_from(end) >= pack_bytes => Backlog::Pressing,
                _ if is_due && (end < mark || !has_cursors) => Backlog::Pressing,
                _ => Backlog::Waiting,
            }
        };
        self.agree_on_start(claim, duty)?;
        let before = claim.published();
        if let left @ (Backlog::None | Backlog::Waiting) = backlog(before.clone(), duty.is_due) {
            return Ok(left);
        }
        let age = segments.options.retention.max_age.map_or(i64::MAX, |age| millis(age / 4));
        let merge_since = segments.dir.disk.now().saturating_sub(age);
        let (cursors, purged) = (&duty.cursors, duty.purged);
        let order = Order { cursors, pack_bytes: pack_bytes as usize, merge_since, purged };
        claim.publish(self, &order)?;
        let after = claim.published();
        // A replica's mark can be inside a batch, which then has to wait.
        let is_stuck = after.offsets().end == before.offsets().end;
        Ok(match backlog(after, duty.is_due) {
            Backlog::Pressing if is_stuck => Backlog::Waiting,
            left => left,
        })
    }

    /// Where the disk's part would start if all were published. Compaction needs all of a log.
    fn eviction_goal(&self, published: Offset) -> Result<Offset> {
        let segments = &*self.store.segments;
        let trimmer = &self.store.writer()?.maintenance.trimmer;
        let head = segments.state().layout.head.clone();
        if head.cut_floor > Offset(0) {
            return Ok(head.first_offset);
        }
        Ok(trimmer.evictable_end(&local_rule(segments), published))
    }

    /// How long it is until there is something to evict, if only it is published.
    pub fn next_eviction(&self) -> Result<Option<Duration>> {
        let segments = &*self.store.segments;
        if self.eviction_goal(Offset::MAX)? > segments.first_offset() {
            return Ok(Some(Duration::ZERO));
        }
        let (oldest, disk) = (segments.state().layout.segments[0], &*segments.dir.disk);
        let age = segments.options.bucket.local_age.filter(|_| !oldest.is_empty());
        let expiry = age.map(|age| oldest.last_time.saturating_add(millis(age)));
        Ok(expiry.filter(|at| *at > disk.now()).map(|at| time_until(disk, at)))
    }

    /// Checks that the bucket still has what was `published`. An upload shows that too, so only a log
    /// that has been quiet asks. An outage does not count against the bucket.
    fn confirm(&self, published: &Summary) -> Result<()> {
        let (segments, end) = (&*self.store.segments, published.high_watermark());
        let patience = self.upload_interval().map_or(0, millis).saturating_mul(3);
        let recent = segments.dir.disk.now().saturating_sub(patience);
        if matches!(self.get(end.0.saturating_sub(1)), Ok(Some(it)) if it.append_time() > recent) {
            return Ok(());
        }
        // A replica may not have heard yet of a trim that the bucket has followed.
        let is_replica = segments.state().layout.head.kind == LogKind::Replica;
        let has_all = |now: &Published| {
            let has = now.offsets();
            has.end >= end && (is_replica || has.start <= self.first_offset())
        };
        match segments.tier()?.refresh() {
            Ok(now) if now.summary.id() == self.id() && has_all(&now) => Ok(()),
            Err(error) if is_passing(&error) => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotALog => Err(error),
            _ => Err(Error::conflict(
                "the bucket no longer has what was published, so nothing leaves the disk: put its \
                 objects back",
            )),
        }
    }

    /// Drops from the disk what the local limits allow, as far as `published` has the same entries.
    pub fn evict(&self, published: &Summary) -> Result<()> {
        let before = self.eviction_goal(published.high_watermark())?;
        if before > self.local_offset() && published.id() == self.id() {
            self.confirm(published)?;
        }
        self.store.writer()?.maintenance.trimmer.evict_before(before, |state| {
            published.id() == self.id()
                && published.start().position().offset <= state.start()
                && published.position_at(before) == state.layout.history.position_at(before)
        })
    }

    /// Mends the damage that has been found, as far as the bucket has those entries.
    pub fn mend_from_bucket(&self) -> Result<()> {
        let segments = &*self.store.segments;
        for damage in segments.damage().into_iter().filter(|it| !it.offsets.is_empty()) {
            let mut repair = Repair::new(self, &damage)?;
            while let Some(offset) = repair.wanted()? {
                if !self.supply_from_bucket(&mut repair, offset)? {
                    break;
                }
            }
            if repair.wanted()?.is_none() {
                repair.finish()?;
                tracing::info!(%damage, "repaired from the bucket");
            }
        }
        Ok(())
    }
}

impl Log {
    /// Says whether the bucket could help. That of a compacted log may have values whose tombstones
    /// are gone here, so it is not asked.
    pub(crate) fn supply_from_bucket(&self, repair: &mut Repair, offset: Offset) -> Result<bool> {
        let head = self.store.segments.state().layout.head.clone();
        if head.bucket.is_none() || head.purged > offset && !repair.knows_the_batch() {
            return Ok(false);
        }
        match self.store.segments.tier()?.read_batches(self.id(), offset, 1 << 20) {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Gone) => Ok(false),
            batches => repair.supply_from(&batches?, None),
        }
    }
}

/// The timer of a local log's uploads.
#[derive(Debug, Default)]
pub(crate) struct Uploader {
    /// No entry or cursor has waited since before this time.
    waiting_since: Mutex<Option<i64>>,
}

impl Uploader {
    /// Does what is due, or with `is_due` all that there is.
    pub fn run(&self, log: &Log, is_due: bool) -> Result<()> {
        let (segments, began) = (&*log.store.segments, log.store.segments.dir.disk.now());
        let interval = log.upload_interval().ok_or_else(|| {
            Error::invalid(format!("{:?} has no bucket: open it with one", log.path()))
        })?;
        let since = *self.waiting_since.lock().get_or_insert(began);
        let is_due = is_due || began.abs_diff(since) >= millis(interval) as u64;
        let (mark, cursors) = (log.high_watermark(), Cursors(segments).all()?);
        let duty = Duty { cursors, ..Duty::new(Owner::default(), is_due) };
        log.mend_from_bucket()?;
        let left = loop {
            let left = log.publish_some(&duty)?;
            // Appends may outrun the uploads, and this must end all the same.
            let has_reached = log.published().is_some_and(|it| it.offsets().end >= mark);
            if left != Backlog::Pressing || has_reached {
                break left;
            }
        };
        *self.waiting_since.lock() = match left {
            Backlog::None => None,
            Backlog::Pressing => Some(since),
            Backlog::Waiting => Some(if is_due { began } else { since }),
        };
        Ok(())
    }

    /// When to run again even if the log does not change.
    pub fn next_run(&self, log: &Log) -> Option<Duration> {
        let (disk, interval) = (&*log.store.segments.dir.disk, log.upload_interval()?);
        let upload = self.waiting_since.lock().map(|at| at.saturating_add(millis(interval)));
        let upload = upload.map(|at| time_until(disk, at));
        let eviction = log.next_eviction().ok().flatten().filter(|left| !left.is_zero());
        // Another process may move a cursor at any time, and nothing announces that.
        [upload, eviction, Some(interval)].into_iter().flatten().min()
    }
}
