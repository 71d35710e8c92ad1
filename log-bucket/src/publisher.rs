//! The one writer of a log's place in a bucket.
//!
//! - A pack is uploaded before the catalog names it, and is deleted only after that no longer does.
//! - The catalog changes only by a conditional write. A publisher first writes a new *claim* into it,
//!   so that no write of an earlier publisher can succeed any more, however late it lands.
//! - A pack's name has its claim, so no two publishers write the same pack.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use log_core::{Offset, Position};
use log_segment::bucket::{Claim, Order, Owner, Published};
use log_segment::{Error, ErrorKind, Export, Log, Result, Source, Summary};

use crate::Bucket;
use crate::catalog::{Catalog, Life, Object};
use crate::objects::Version;

const PACK_BYTES: usize = 64 << 20;
/// Uploading this much again costs less than a request.
const TINY_BYTES: u64 = 64 << 10;

/// Uploads a log's committed entries, and drops old ones from the bucket.
///
/// After any error but *conflict*, a call may be repeated. After that one, the log has another
/// publisher, or does not continue what the bucket holds.
#[derive(Debug)]
pub struct Publisher {
    bucket: Bucket,
    catalog: Catalog,
    published: Arc<Published>,
    version: Version,
    /// Whether a write of the catalog has failed, and may yet take effect.
    is_in_doubt: bool,
    /// Whether the log is known to have the catalog's last entry.
    is_compared: bool,
    has_orphans: bool,
    uploads: u64,
    pack_bytes: usize,
}

fn conflict(message: String) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

pub(crate) fn taken_over(bucket: &Bucket) -> Error {
    conflict(format!("another writer has taken {bucket} over, so this one may change it no more"))
}

/// Tells the entry before `end` from one that another copy has appended at the same offset.
fn last_entry(log: &Log, end: Offset) -> Result<Option<u32>> {
    let Some(entry) = log.get(end.0.saturating_sub(1))? else { return Ok(None) };
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&entry.append_time().to_le_bytes());
    hasher.update(entry.key().unwrap_or_default());
    hasher.update(entry.value().unwrap_or_default());
    Ok(Some(hasher.finalize()))
}

/// What the log holds, if that goes on from the end of the catalog.
fn check_continues(bucket: &Bucket, catalog: &Catalog, log: &Log) -> Result<Summary> {
    let (local, summary, end) = (log.local_offset(), log.outline()?, catalog.end.position());
    let (start, next, at) = (summary.start().position().offset, log.next_offset(), end.offset);
    let cause = match () {
        _ if summary.id() != catalog.log => "it holds another log: choose another prefix".into(),
        _ if at > next => format!(
            "it ends at {at}, and the log already at {next}, as a backup or a truncated log does: \
             go on from a `tidelog backup` of the bucket, or choose another prefix"
        ),
        _ if at < local && start < local => format!(
            "it lacks the entries {}..{local}, which have left the disk: name the bucket that has \
             them, or trim them",
            at.max(start)
        ),
        _ if at < start => {
            format!("it ends at {at}, and the log starts only at {start}: trim it to there")
        }
        _ if at > start && !catalog.offsets().is_empty() && summary.position_at(at) != end => {
            return Err(other_entries(bucket, at));
        }
        _ => return Ok(summary),
    };
    Err(conflict(format!("cannot publish to {bucket}: {cause}")))
}

fn other_entries(bucket: &Bucket, end: Offset) -> Error {
    conflict(format!(
        "cannot publish to {bucket}: the log has other entries before offset {end} than it has: go \
         on from a `tidelog backup` of the bucket, or choose another prefix"
    ))
}

/// Compares the last published entry with the log's. `false` while that is not committed.
fn check_last_entry(bucket: &Bucket, catalog: &Catalog, log: &Log) -> Result<bool> {
    let at = catalog.offsets().end;
    if at > log.high_watermark() {
        return Ok(false);
    }
    let ours = match (at > log.local_offset()).then(|| last_entry(log, at)).transpose() {
        // The bucket is where a damaged entry is mended from.
        Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Gone) => None,
        ours => ours?.flatten(),
    };
    let differs = ours.zip(catalog.last_entry).is_some_and(|(ours, theirs)| ours != theirs);
    if differs { Err(other_entries(bucket, at)) } else { Ok(true) }
}

fn changed_meanwhile() -> Error {
    Error::new(ErrorKind::Unavailable, "the log was truncated or compacted while it was being read")
}

impl Publisher {
    /// Takes the place over for `log`, and shuts out every earlier publisher.
    ///
    /// It is refused if the place has another log or a later owner, or if `log` does not hold the
    /// entry that the place ends with.
    pub fn claim(bucket: &Bucket, log: &Log, owner: Owner) -> Result<Self> {
        bucket.check_conditions()?;
        loop {
            let (stored, version) = Catalog::read(bucket)?.unzip();
            // A recovery has reserved the place for a new log, and has then gone on from a survivor.
            let is_reserved = |it: &Catalog| {
                (it.life, it.owner.topic, it.offsets().end) == (Life::Live, owner.topic, Offset(0))
                    && it.log != log.id()
                    && owner != Owner::default()
                    && !owner.is_before(&it.owner)
            };
            let mut catalog = match stored {
                Some(stored) if is_reserved(&stored) => {
                    Catalog { claim: stored.claim, ..Self::first_catalog(bucket, log)? }
                }
                Some(stored) if stored.life == Life::Live => stored,
                Some(stored) if stored.owner.topic == owner.topic => {
                    return Err(conflict(format!("the topic has been deleted from {bucket}")));
                }
                Some(stored) if stored.owner.generation > owner.generation => {
                    return Err(taken_over(bucket));
                }
                Some(stored) if stored.life == Life::Deleting => {
                    let message = format!("a deleted topic has yet to leave {bucket}");
                    return Err(Error::new(ErrorKind::Unavailable, message));
                }
                _ => Self::first_catalog(bucket, log)?,
            };
            if owner.is_before(&catalog.owner) && catalog.log == log.id() {
                return Err(taken_over(bucket));
            }
            // A log that has been trimmed past the end may claim, so that it can trim the bucket too.
            let (start, mut is_compared) = (log.first_offset(), false);
            if catalog.log != log.id()
                || start <= catalog.offsets().end
                || start < log.local_offset()
            {
                check_continues(bucket, &catalog, log)?;
                is_compared = check_last_entry(bucket, &catalog, log)?;
            }
            (catalog.owner, catalog.claim) = (owner, catalog.claim + 1);
            if let Some(version) = catalog.write(bucket, version.as_ref())? {
                return Ok(Self {
                    bucket: bucket.clone(),
                    published: catalog.published().into(),
                    has_orphans: catalog.claim > 1,
                    catalog,
                    version,
                    is_in_doubt: false,
                    is_compared,
                    uploads: 0,
                    pack_bytes: PACK_BYTES,
                });
            }
        }
    }

    fn first_catalog(bucket: &Bucket, log: &Log) -> Result<Catalog> {
        let summary = log.describe()?;
        let catalog = Catalog::empty(summary.id(), summary.epochs()[0], summary.start().clone());
        // A new catalog would make orphans of them, and they may be the only copy.
        let names = bucket.objects().list(&bucket.key(&catalog.folder()))?;
        if names.iter().any(|name| Object::claim_in(name).is_some())
            && Catalog::read(bucket)?.is_none()
        {
            return Err(conflict(format!(
                "{bucket} has packs of this log and no catalog: put that back, or choose another prefix"
            )));
        }
        Ok(catalog)
    }

    /// The size at which a pack is complete. Default: 64 MiB, and at most 1 GiB.
    #[must_use]
    pub fn pack_bytes(self, bytes: usize) -> Self {
        Self { pack_bytes: bytes.min(1 << 30), ..self }
    }

    /// The offsets that are known to be published.
    pub fn offsets(&self) -> Range<Offset> {
        self.catalog.offsets()
    }

    pub(crate) fn owner(&self) -> Owner {
        self.catalog.owner
    }

    /// Whether an earlier publisher, or a call that failed, may have left packs to collect.
    pub(crate) fn has_orphans(&self) -> bool {
        self.has_orphans
    }

    /// Publishes one more pack, and the cursors. Returns whether there were new entries. With nothing
    /// new it makes no request.
    pub fn publish(&mut self, log: &Log) -> Result<bool> {
        let (end, cursors) = (self.offsets().end, log.cursors()?);
        let (cursors, pack_bytes) = (&cursors, self.pack_bytes);
        let order = Order { cursors, pack_bytes, merge_since: i64::MIN, purged: Offset(0) };
        Claim::publish(self, log, &order).map(|()| self.offsets().end > end)
    }

    /// How many packs stay as they are. The others are made again together with the new entries.
    ///
    /// A quiet log would otherwise have a great many. A pack is taken in only by about as many
    /// entries as it has, so that no entry is uploaded more than a few times.
    fn kept_packs(&self, log: &Log, summary: &Summary, order: &Order<'_>) -> usize {
        let (objects, at) = (&self.catalog.objects, self.offsets().end);
        let (purged, cut_floor) = summary.compaction_marks();
        let purged = purged.max(order.purged);
        let stored: u64 = objects.iter().map(|it| it.bytes).sum();
        // A tombstone that the bucket lacks has gone, or most of what it has has been compacted away.
        if purged > at || cut_floor.0 > 0 && stored > 2 * log.bytes_from(Offset(0)) + TINY_BYTES {
            return 0;
        }
        let (mut count, mut bytes) = (summary.high_watermark() - at, log.bytes_from(at));
        let is_taken_in = |it: &&Object| {
            let own = it.offsets.end - it.offsets.start;
            let is_small = own <= count || it.bytes < TINY_BYTES;
            (count, bytes) = (count + own, bytes + it.bytes);
            is_small
                && bytes < order.pack_bytes as u64 / 8
                && it.last_append >= order.merge_since
                && (it.offsets.start >= purged || it.offsets.start <= self.catalog.first_offset)
        };
        objects.len() - objects.iter().rev().take_while(is_taken_in).count()
    }

    /// Uploads the entries after the first `kept` packs, past the end and as far as compaction
    /// requires. Gives the catalog that names them, unless there is no whole batch to add.
    fn extend(
        &mut self,
        log: &Log,
        before: &Summary,
        kept: usize,
        pack_bytes: usize,
    ) -> Result<Option<Catalog>> {
        let (mut next, at) = (self.catalog.clone(), self.offsets().end);
        let start = before.start().position().offset;
        // With no entry published, the log may have been truncated below here.
        if next.objects.is_empty() && before.position_at(at) != next.end.position() {
            next.end_anew(before, at);
        }
        next.objects.truncate(kept);
        if kept == 0 {
            next.first_offset = next.first_offset.max(start);
        }
        let first = next.objects.last().map_or(next.first_offset, |it| it.offsets.end);
        let (mut from, mut now) = (first, before.clone());
        while from <= at || from < now.compaction_marks().1 {
            let Some(export) = log.export(from, &next.end, pack_bytes)? else { return Ok(None) };
            if export.has_gaps && from < at && !before.is_compacted() {
                return Err(Error::new(ErrorKind::Damaged, "the log has lost published entries"));
            }
            from = export.offsets.end;
            now = self.upload(log, export, &mut next)?;
        }
        // A value may have been read before compaction dropped it and its tombstone.
        let (purged, cut_floor) = now.compaction_marks();
        if purged > first && (kept > 0 || purged != before.compaction_marks().0) {
            return Err(changed_meanwhile());
        }
        next.compaction = (purged, cut_floor);
        Ok(Some(next))
    }

    /// Uploads a pack, and adds it to `next`. Returns what the log held once that had been read.
    fn upload(&mut self, log: &Log, export: Export, next: &mut Catalog) -> Result<Summary> {
        let (end, last) = (export.end.position(), last_entry(log, export.offsets.end)?);
        // What was read must still be the log's, and must still follow on from what is published.
        let summary = check_continues(&self.bucket, &self.catalog, log)?;
        if summary.high_watermark() < end.offset || summary.position_at(end.offset) != end {
            return Err(changed_meanwhile());
        }
        (self.uploads, self.has_orphans) = (self.uploads + 1, true);
        let object = Object {
            offsets: export.offsets,
            claim: next.claim,
            serial: self.uploads,
            bytes: export.bytes.len() as u64,
            last_append: export.last_append,
            max_timestamp: export.max_timestamp,
        };
        let (name, bytes) = (next.path_of(&object), bytes::Bytes::from(export.bytes));
        self.bucket
            .put_unique(&name, bytes.clone(), None)?
            .ok_or_else(|| taken_over(&self.bucket))?;
        // The index at its end shows that all of it has arrived.
        let tail = object.bytes.saturating_sub(4096)..object.bytes + 1;
        let stored = self.bucket.objects().get_range(&self.bucket.key(&name), tail.clone())?;
        if stored != Some(bytes.slice(tail.start as usize..)) {
            let message =
                format!("{} does not read back as it was written", self.bucket.url_of(&name));
            return Err(Error::new(ErrorKind::Io, message));
        }
        let is_new = |start: &&Position| {
            start.offset < end.offset
                && next.epochs.last().is_none_or(|last| last.epoch < start.epoch)
        };
        let begun = Vec::from_iter(summary.epochs().iter().filter(is_new).copied());
        next.epochs.extend(begun);
        next.objects.push(object);
        (next.end, next.last_entry) = (export.end, last);
        Ok(summary)
    }

    /// Makes `offset` the first that the bucket has of the log. It may be past all that is
    /// published, and must not be past the log's high-water mark.
    pub fn trim_before(&mut self, log: &Log, offset: Offset) -> Result<()> {
        self.settle()?;
        let summary = log.outline()?;
        if offset > summary.high_watermark() || summary.id() != self.catalog.log {
            let message = format!(
                "cannot trim {} before {offset}: its log does not reach there",
                self.bucket
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if offset <= self.catalog.first_offset {
            return Ok(());
        }
        let mut next = self.catalog.clone();
        if offset > next.offsets().end {
            next.end_anew(&summary, offset);
        }
        next.first_offset = offset;
        next.epochs.drain(..next.epochs.partition_point(|it| it.offset < offset).saturating_sub(1));
        let gone = next.objects.partition_point(|it| it.offsets.end <= offset);
        let dropped = Vec::from_iter(next.objects.drain(..gone));
        self.write(next)?;
        self.delete(dropped)
    }

    /// Deletes the packs that crashes and failed calls have left behind. Returns how many there were.
    pub fn collect(&mut self) -> Result<usize> {
        self.settle()?;
        let (objects, folder) =
            (self.bucket.objects().clone(), self.bucket.key(&self.catalog.folder()));
        let names = objects.list(&folder)?;
        // Nobody else had written by the time of the listing, so no later catalog names an orphan in it.
        if Catalog::read(&self.bucket)?.is_none_or(|(it, _)| it.nonce != self.catalog.nonce) {
            return Err(taken_over(&self.bucket));
        }
        let kept: HashSet<_> = self.catalog.objects.iter().map(Object::name).collect();
        let is_orphan = |name: &String| {
            Object::claim_in(name).is_some_and(|claim| claim <= self.catalog.claim)
                && !kept.contains(name)
        };
        let orphans = Vec::from_iter(names.into_iter().filter(is_orphan));
        orphans.iter().try_for_each(|name| objects.delete(&format!("{folder}/{name}")))?;
        self.has_orphans = false;
        Ok(orphans.len())
    }

    fn delete(&mut self, objects: Vec<Object>) -> Result<()> {
        let key = |object| self.bucket.key(&self.catalog.path_of(object));
        let deleted = objects.iter().try_for_each(|it| self.bucket.objects().delete(&key(it)));
        self.has_orphans |= deleted.is_err();
        deleted
    }

    fn write(&mut self, mut next: Catalog) -> Result<()> {
        if !next.is_sound() {
            return Err(conflict(format!("the log's epochs contradict those in {}", self.bucket)));
        }
        self.is_in_doubt = true;
        let written = next.write(&self.bucket, Some(&self.version))?;
        self.version = written.ok_or_else(|| taken_over(&self.bucket))?;
        (self.published, self.catalog, self.is_in_doubt) = (next.published().into(), next, false);
        Ok(())
    }

    /// After a failed write, finds out what the catalog is, and writes that again. The failed write
    /// then can no longer land, and name a pack that has been collected meanwhile.
    pub(crate) fn settle(&mut self) -> Result<()> {
        while self.is_in_doubt {
            self.has_orphans = true;
            let is_ours = |(it, _): &(Catalog, _)| {
                (it.log, it.claim) == (self.catalog.log, self.catalog.claim)
            };
            let stored = Catalog::read(&self.bucket)?.filter(is_ours);
            let (stored, version) = stored.ok_or_else(|| taken_over(&self.bucket))?;
            self.version = version;
            match self.write(stored) {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => written?,
            }
        }
        Ok(())
    }
}

impl Claim for Publisher {
    fn published(&self) -> Arc<Published> {
        self.published.clone()
    }

    fn trim(&mut self, log: &Log, before: Offset) -> Result<()> {
        self.trim_before(log, before)
    }

    fn publish(&mut self, log: &Log, order: &Order<'_>) -> Result<()> {
        self.settle()?;
        let summary = check_continues(&self.bucket, &self.catalog, log)?;
        self.is_compared = self.is_compared || check_last_entry(&self.bucket, &self.catalog, log)?;
        let (all, mut had_orphans) = (self.catalog.objects.len(), self.has_orphans);
        let (mut kept, mut extended) = (all, None);
        if summary.high_watermark() > self.offsets().end {
            kept = self.kept_packs(log, &summary, order);
            let mut outcome = self.extend(log, &summary, kept, order.pack_bytes);
            // The old packs stay if the log has lost any of their entries.
            let is_lost = |it: &Error| matches!(it.kind(), ErrorKind::Damaged | ErrorKind::Gone);
            if kept < all && !summary.is_compacted() && outcome.as_ref().is_err_and(is_lost) {
                (kept, had_orphans) = (all, self.has_orphans);
                outcome = self.extend(log, &summary, kept, order.pack_bytes);
            }
            extended = outcome?;
        }
        let end = extended.as_ref().unwrap_or(&self.catalog).offsets().end;
        let cursors = order.cursors.iter().map(|(name, at)| (name.clone(), end.min(*at))).collect();
        match extended {
            Some(next) => {
                let replaced = self.catalog.objects[kept..].to_vec();
                self.write(Catalog { cursors, ..next })?;
                self.has_orphans = had_orphans;
                self.delete(replaced)
            }
            None if cursors == self.catalog.cursors => Ok(()),
            None => self.write(Catalog { cursors, ..self.catalog.clone() }),
        }
    }
}
