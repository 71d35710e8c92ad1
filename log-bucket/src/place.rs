//! One log's place in a bucket, as that log and its cluster use it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{LogId, Offset, Position};
use log_segment::bucket::{Claim, Owner, Published, Tier};
use log_segment::{Damage, Error, ErrorKind, Log, Result, Source, Start};
use parking_lot::Mutex;

use crate::catalog::{Catalog, Life};
use crate::publisher::taken_over;
use crate::{Archive, Bucket, Publisher};

#[derive(Debug)]
pub(crate) struct Place {
    bucket: Bucket,
    /// Its lock is held for as long as a claim is used, and readers never take it.
    publisher: Mutex<Option<Publisher>>,
    archive: Mutex<Option<Arc<Archive>>>,
    known: Mutex<Option<Arc<Published>>>,
}

/// A catalog for a place that no log has claimed yet.
fn vacant(log: LogId, owner: Owner) -> Catalog {
    Catalog { owner, ..Catalog::empty(log, Position::default(), Start::default()) }
}

impl Place {
    pub fn new(bucket: Bucket) -> Self {
        let (publisher, archive, known) = Default::default();
        Self { bucket, publisher, archive, known }
    }

    fn fresh_archive(&self) -> Result<Arc<Archive>> {
        let known = self.archive.lock().clone();
        if let Some(archive) = known {
            match archive.refresh() {
                // It may hold another log now.
                Err(error) if error.kind() == ErrorKind::NotALog => *self.archive.lock() = None,
                refreshed => return refreshed.map(|()| archive),
            }
        }
        let archive = Arc::new(Archive::open(&self.bucket)?);
        Ok(self.archive.lock().insert(archive).clone())
    }

    /// The archive, once it is known to reach the end of `offsets`.
    fn archive_of(&self, id: LogId, offsets: Range<Offset>) -> Result<Arc<Archive>> {
        let reaches = |archive: &Arc<Archive>| {
            let catalog = archive.catalog();
            catalog.log == id && catalog.offsets().end >= offsets.end
        };
        if let Some(archive) = self.archive.lock().clone().filter(reaches) {
            return Ok(archive);
        }
        let cause = match self.fresh_archive() {
            Ok(archive) if reaches(&archive) => return Ok(archive),
            Ok(archive) if archive.catalog().log != id => "it is that of another log".into(),
            Ok(archive) => format!("it ends at {}", archive.offsets().end),
            Err(error) if error.kind() == ErrorKind::NotALog => "it is missing".into(),
            Err(error) => return Err(error),
        };
        Err(Error::damaged(Damage::new(self.bucket.url_of("catalog"), offsets, cause)))
    }

    /// Replaces the catalog with what `change` makes of it, under a new claim.
    fn update(
        &self,
        owner: Owner,
        change: impl Fn(Option<Catalog>) -> Option<Catalog>,
    ) -> Result<Option<Catalog>> {
        self.bucket.check_conditions()?;
        loop {
            let (stored, version) = Catalog::read(&self.bucket)?.unzip();
            if stored.as_ref().is_some_and(|it| it.owner.generation > owner.generation) {
                return Err(taken_over(&self.bucket));
            }
            let Some(mut next) = change(stored) else { return Ok(None) };
            (next.claim, next.owner.generation) = (next.claim + 1, owner.generation);
            if next.write(&self.bucket, version.as_ref())?.is_some() {
                return Ok(Some(next));
            }
        }
    }
}

impl Tier for Place {
    fn known(&self) -> Option<Arc<Published>> {
        self.known.lock().clone()
    }

    fn refresh(&self) -> Result<Arc<Published>> {
        let published = Arc::new(self.fresh_archive()?.catalog().published());
        Ok(self.known.lock().insert(published).clone())
    }

    fn read_batches(&self, id: LogId, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.archive_of(id, from..from + 1)?.read_batches(from, max_bytes)
    }

    fn offset_at(&self, id: LogId, time: i64, offsets: Range<Offset>) -> Result<Offset> {
        self.archive_of(id, offsets.clone())?.offset_within(time, offsets)
    }

    fn with_claim(
        &self,
        log: &Log,
        owner: Owner,
        work: &mut dyn FnMut(&mut dyn Claim) -> Result<()>,
    ) -> Result<()> {
        let mut held = self.publisher.lock();
        let publisher = match held.take().filter(|it| it.owner() == owner) {
            Some(publisher) => held.insert(publisher),
            None => held.insert(Publisher::claim(&self.bucket, log, owner)?),
        };
        if let Err(error) = publisher.settle() {
            // A leader may claim again, since its epoch has no other. Two copies of a local log
            // would take the place from each other for ever.
            held.take_if(|_| error.kind() == ErrorKind::Conflict && owner != Owner::default());
            return Err(error);
        }
        *self.known.lock() = Some(publisher.published());
        let outcome = work(publisher);
        *self.known.lock() = Some(publisher.published());
        if outcome.is_ok()
            && publisher.has_orphans()
            && let Err(error) = publisher.collect()
        {
            tracing::warn!("packs that nothing needs may be left in the bucket: {error}");
        }
        outcome
    }

    fn take_over(&self, owner: Owner, log: LogId) -> Result<Option<Arc<Published>>> {
        let taken = self.update(owner, |stored| match stored {
            Some(mut it) if it.owner.topic == owner.topic => {
                it.owner.epoch = owner.epoch.max(it.owner.epoch.next());
                (it.life == Life::Live).then_some(it)
            }
            Some(it) if it.life != Life::Deleted => None,
            _ => Some(vacant(log, owner)),
        })?;
        Ok(taken.map(|catalog| catalog.published().into()))
    }

    fn occupant(&self) -> Result<Option<u64>> {
        let stored = Catalog::read(&self.bucket)?.filter(|(it, _)| it.life != Life::Deleted);
        Ok(stored.map(|(it, _)| it.owner.topic))
    }

    fn delete(&self, owner: Owner) -> Result<()> {
        let begun = self.update(owner, |stored| {
            let (log, claim) = match stored {
                Some(it) if it.life == Life::Deleted && it.owner.topic == owner.topic => {
                    return None;
                }
                Some(it) if it.life != Life::Deleted && it.owner.topic != owner.topic => {
                    return None;
                }
                Some(it) if it.life != Life::Deleted => (it.log, it.claim),
                _ => (LogId(0), 0),
            };
            Some(Catalog { life: Life::Deleting, claim, ..vacant(log, owner) })
        })?;
        let Some(catalog) = begun else { return Ok(()) };
        let (objects, folder) = (self.bucket.objects(), self.bucket.key(&catalog.folder()));
        objects
            .list(&folder)?
            .iter()
            .try_for_each(|it| objects.delete(&format!("{folder}/{it}")))?;
        let is_begun = |it: &Catalog| (it.life, it.owner.topic) == (Life::Deleting, owner.topic);
        let finish = |it| Catalog { life: Life::Deleted, ..it };
        self.update(owner, |stored| stored.filter(is_begun).map(finish)).map(drop)
    }
}
