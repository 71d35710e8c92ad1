//! The one writer of a log's place in a bucket.
//!
//! - A pack is uploaded before the catalog names it, and is deleted only after that no longer does.
//! - The catalog changes only by a conditional write. A publisher first writes a new *claim* into it,
//!   so that no write of an earlier publisher can succeed any more, however late it lands.
//! - A pack's name has its claim, so no two publishers write the same pack.

use std::collections::HashSet;
use std::ops::Range;

use log_core::{Offset, Position};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Export, Log, Result, Source, Summary};

use crate::Bucket;
use crate::catalog::{Catalog, NAME, Object, Owner};
use crate::objects::Version;

const PACK_BYTES: usize = 64 << 20;

/// Uploads a log's committed entries, and drops old ones from the bucket.
///
/// After any error but *conflict*, a call may be repeated. After that one, the log has another
/// publisher, or does not continue what the bucket holds.
#[derive(Debug)]
pub struct Publisher {
    bucket: Bucket,
    catalog: Catalog,
    version: Version,
    /// Whether a write of the catalog has failed, and may yet take effect.
    is_in_doubt: bool,
    uploads: u64,
    pack_bytes: usize,
}

fn conflict(message: String) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

fn taken_over(bucket: &Bucket) -> Error {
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
    let (summary, end) = (log.describe()?, catalog.end.position());
    let (start, mark, at) =
        (summary.start().position().offset, summary.high_watermark(), end.offset);
    let next = log.next_offset();
    let is_another = || -> Result<bool> {
        // An entry that is not committed yet is compared once it is, before anything follows it.
        let ours = if start < at && at <= mark { last_entry(log, at)? } else { None };
        let differs = ours.zip(catalog.last_entry).is_some_and(|(ours, theirs)| ours != theirs);
        Ok(!catalog.offsets().is_empty() && (summary.position_at(at) != end || differs))
    };
    let cause = match () {
        _ if summary.id() != catalog.log => "it holds another log: choose another prefix".into(),
        _ if summary.is_compacted() => "a compacted log cannot be published piece by piece".into(),
        _ if at > next => format!(
            "it ends at {at}, and the log already at {next}, as a backup or a truncated log does"
        ),
        _ if at < start => {
            format!("it ends at {at}, and the log starts only at {start}: trim it to there")
        }
        _ if is_another()? => format!("the log has other entries before offset {at} than it has"),
        _ => return Ok(summary),
    };
    Err(conflict(format!("cannot publish to {bucket}: {cause}")))
}

impl Publisher {
    /// Takes the place over for `log`, and shuts out every earlier publisher.
    ///
    /// It is refused if the place has another log or a greater owner, or if `log` does not hold the
    /// entry that the place ends with.
    pub fn claim(bucket: &Bucket, log: &Log, owner: Owner) -> Result<Self> {
        bucket.check_conditions()?;
        loop {
            let (mut catalog, version) = match Catalog::read(bucket)? {
                Some((catalog, version)) => (catalog, Some(version)),
                None => (Self::first_catalog(bucket, log)?, None),
            };
            if catalog.owner > owner && catalog.log == log.id() {
                return Err(taken_over(bucket));
            }
            // A log that has been trimmed past the end may claim, so that it can trim the bucket too.
            if catalog.log != log.id() || log.first_offset() <= catalog.offsets().end {
                check_continues(bucket, &catalog, log)?;
            }
            (catalog.owner, catalog.claim, catalog.nonce) =
                (owner, catalog.claim + 1, OsDisk.random());
            if let Some(version) = bucket.put_unique(NAME, catalog.encode(), version.as_ref())? {
                let bucket = bucket.clone();
                return Ok(Self {
                    bucket,
                    catalog,
                    version,
                    is_in_doubt: false,
                    uploads: 0,
                    pack_bytes: PACK_BYTES,
                });
            }
        }
    }

    fn first_catalog(bucket: &Bucket, log: &Log) -> Result<Catalog> {
        let summary = log.describe()?;
        let start = summary.start().position();
        let catalog = Catalog {
            log: summary.id(),
            owner: Owner::default(),
            claim: 0,
            nonce: 0,
            first_offset: start.offset,
            epochs: summary.epochs()[..1].into(),
            objects: Vec::new(),
            end: summary.start().clone(),
            last_entry: None,
            cursors: Vec::new(),
        };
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

    /// Publishes one more pack, and the cursors. Returns whether there were new entries. With nothing
    /// new it makes no request.
    pub fn publish(&mut self, log: &Log) -> Result<bool> {
        self.settle()?;
        let summary = check_continues(&self.bucket, &self.catalog, log)?;
        let mut next = self.catalog.clone();
        let at = next.offsets().end;
        let export = self.export(log, &summary, &mut next)?;
        let has_news = export.is_some();
        let replaced =
            next.objects.pop_if(|_| export.as_ref().is_some_and(|it| it.offsets.start < at));
        if let Some(export) = export {
            self.upload(log, export, &mut next)?;
        }
        let end = next.offsets().end;
        next.cursors =
            summary.cursors().iter().map(|(name, at)| (name.clone(), end.min(*at))).collect();
        if next != self.catalog {
            self.write(next)?;
        }
        self.delete(replaced).map(|()| has_news)
    }

    /// Packs what follows the end of `next`, perhaps with the entries of its last pack before that.
    fn export(&self, log: &Log, summary: &Summary, next: &mut Catalog) -> Result<Option<Export>> {
        let at = next.offsets().end;
        if summary.high_watermark() <= at {
            return Ok(None);
        }
        // With no entry published, the log may have been truncated below here.
        if next.objects.is_empty() && summary.position_at(at) != next.end.position() {
            next.end_anew(summary, at);
        }
        // A small last pack is made again, or a quiet log would have a great many. But it stays if
        // the log may have lost one of its entries.
        if let Some(last) = next.objects.last()
            && let from = last.offsets.start.max(next.first_offset)
            && last.bytes < self.pack_bytes as u64 / 8
            && let Ok(Some(export)) = log.export(from, &next.end, self.pack_bytes)
            && !export.has_gaps
        {
            return Ok(Some(export));
        }
        log.export(at, &next.end, self.pack_bytes)
    }

    /// Uploads a pack, and adds it to `next`.
    fn upload(&mut self, log: &Log, export: Export, next: &mut Catalog) -> Result<()> {
        let (end, last) = (export.end.position(), last_entry(log, export.offsets.end)?);
        // What was read must still be the log's, and must still follow on from what is published.
        let summary = check_continues(&self.bucket, &self.catalog, log)?;
        if summary.high_watermark() < end.offset || summary.position_at(end.offset) != end {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the log was truncated while it was being read",
            ));
        }
        self.uploads += 1;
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
        Ok(())
    }

    /// Makes `offset` the first that the bucket has of the log. It may be past all that is
    /// published, and must not be past the log's high-water mark.
    pub fn trim_before(&mut self, log: &Log, offset: Offset) -> Result<()> {
        self.settle()?;
        let (summary, mut next) = (log.describe()?, self.catalog.clone());
        if offset > summary.high_watermark() || summary.id() != next.log {
            let message = format!(
                "cannot trim {} before {offset}: its log does not reach there",
                self.bucket
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if offset <= next.first_offset {
            return Ok(());
        }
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
        Ok(orphans.len())
    }

    fn delete(&self, objects: impl IntoIterator<Item = Object>) -> Result<()> {
        let key = |object| self.bucket.key(&self.catalog.path_of(&object));
        objects.into_iter().try_for_each(|object| self.bucket.objects().delete(&key(object)))
    }

    fn write(&mut self, mut next: Catalog) -> Result<()> {
        if !next.is_sound() {
            return Err(conflict(format!("the log's epochs contradict those in {}", self.bucket)));
        }
        (next.nonce, self.is_in_doubt) = (OsDisk.random(), true);
        let written = self.bucket.put_unique(NAME, next.encode(), Some(&self.version))?;
        self.version = written.ok_or_else(|| taken_over(&self.bucket))?;
        (self.catalog, self.is_in_doubt) = (next, false);
        Ok(())
    }

    /// After a failed write, finds out what the catalog is, and writes that again. The failed write
    /// then can no longer land, and name a pack that has been collected meanwhile.
    fn settle(&mut self) -> Result<()> {
        while self.is_in_doubt {
            let is_ours = |(it, _): &(Catalog, _)| {
                (it.log, it.claim) == (self.catalog.log, self.catalog.claim)
            };
            let stored = Catalog::read(&self.bucket)?.filter(is_ours);
            (self.catalog, self.version) = stored.ok_or_else(|| taken_over(&self.bucket))?;
            match self.write(self.catalog.clone()) {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => written?,
            }
        }
        Ok(())
    }
}
