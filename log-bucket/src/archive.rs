//! Reads what a bucket holds of a log.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{LogId, Offset};
use log_segment::{Damage, Entries, Error, ErrorKind, Pack, Result, Source, Summary};
use parking_lot::Mutex;

use crate::Bucket;
use crate::cache::{CHUNK_BYTES, Chunk, MAX_AHEAD};
use crate::catalog::{Catalog, Life, Object};

/// How many packs' indexes are kept.
const MAX_INDEXES: usize = 8;

/// The published entries of one log, read-only. It needs neither the log nor its publisher.
///
/// It knows the catalog as of [`Self::open`] or [`Self::refresh`], and reads it again if it needs a
/// pack that has gone since. As a [`Source`], it can be backed up, and can repair its log.
#[derive(Debug)]
pub struct Archive {
    bucket: Bucket,
    id: LogId,
    catalog: Mutex<Arc<Catalog>>,
    /// Keeps an older catalog from replacing a newer one.
    refreshing: Mutex<()>,
    /// By name. The one that was opened last comes last.
    indexes: Mutex<Vec<(String, Arc<Pack>)>>,
}

fn read_catalog(bucket: &Bucket) -> Result<Arc<Catalog>> {
    let message = match Catalog::read(bucket)? {
        Some((catalog, _)) if catalog.life == Life::Live => return Ok(catalog.into()),
        Some(_) => format!("the topic that was published to {bucket} has been deleted"),
        None => format!(
            "no log has been published at {bucket} itself: in a cluster's bucket, name one partition, \
             as PREFIX/TOPIC/N"
        ),
    };
    Err(Error::new(ErrorKind::NotALog, message))
}

impl Archive {
    /// Reads the catalog. It fails as `NotALog` if there is none.
    pub fn open(bucket: &Bucket) -> Result<Self> {
        let catalog = read_catalog(bucket)?;
        Ok(Self {
            bucket: bucket.clone(),
            id: catalog.log,
            catalog: catalog.into(),
            refreshing: Mutex::default(),
            indexes: Mutex::default(),
        })
    }

    /// Learns what has been published and trimmed since.
    pub fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock();
        let catalog = read_catalog(&self.bucket)?;
        if catalog.log != self.id {
            return Err(Error::new(
                ErrorKind::NotALog,
                format!("{} holds another log now", self.bucket),
            ));
        }
        *self.catalog.lock() = catalog;
        Ok(())
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    /// The offsets that it holds.
    pub fn offsets(&self) -> Range<Offset> {
        self.catalog().offsets()
    }

    /// The next entries from `from` on, of about a MiB. There are none only at the end.
    pub fn entries(&self, from: Offset) -> Result<Entries> {
        Ok(Entries::new(self.id, self.read_batches(from, 1 << 20)?, from..Offset::MAX))
    }

    /// The offset of the first entry whose timestamp is `time` or later, or else the end.
    pub fn offset_at(&self, time: i64) -> Result<Offset> {
        self.offset_within(time, Offset(0)..Offset::MAX)
    }

    /// The same among `offsets`, or else their end if that is earlier.
    pub(crate) fn offset_within(&self, time: i64, offsets: Range<Offset>) -> Result<Offset> {
        self.with_catalog(|catalog| {
            let (start, end) = (offsets.start.max(catalog.first_offset), offsets.end);
            let may_have =
                |has: &Range<Offset>, newest| newest >= time && has.end > start && has.start < end;
            for object in
                catalog.objects.iter().filter(|it| may_have(&it.offsets, it.max_timestamp))
            {
                let pack = self.index(catalog, object)?;
                for block in
                    pack.blocks().iter().filter(|it| may_have(&it.offsets, it.max_timestamp))
                {
                    let batches =
                        pack.batches(block, self.read(catalog, object, block.stored.clone())?)?;
                    let within = block.offsets.start.max(start)..block.offsets.end.min(end);
                    for entry in Entries::new(self.id, batches, within) {
                        let entry = entry?;
                        if entry.timestamp() >= time {
                            return Ok(entry.offset());
                        }
                    }
                }
            }
            Ok(catalog.offsets().end.min(end))
        })
    }

    /// Runs `work` again if the pack that it found missing has only been trimmed or replaced.
    fn with_catalog<T>(&self, work: impl Fn(&Catalog) -> Result<T>) -> Result<T> {
        loop {
            let catalog = self.catalog();
            let error = match work(&catalog) {
                Err(error) if error.kind() == ErrorKind::Damaged => error,
                result => return result,
            };
            self.indexes.lock().clear();
            self.bucket.cache().forget(&self.bucket.key(&catalog.folder()));
            self.refresh()?;
            let is_damaged =
                |it: &&Object| error.damage().is_some_and(|damage| damage.offsets == it.offsets);
            if catalog
                .objects
                .iter()
                .find(is_damaged)
                .is_none_or(|it| self.catalog().objects.contains(it))
            {
                return Err(error);
            }
        }
    }

    fn damage(&self, catalog: &Catalog, object: &Object, cause: &str) -> Error {
        Error::damaged(Damage::new(
            self.bucket.url_of(&catalog.path_of(object)),
            object.offsets.clone(),
            cause,
        ))
    }

    /// An object's chunks, from the one that holds `position` on.
    fn chunks(
        &self,
        catalog: &Catalog,
        object: &Object,
        position: u64,
    ) -> impl Iterator<Item = Chunk> + use<> {
        let (key, size) = (self.bucket.key(&catalog.path_of(object)), object.bytes);
        // The last one takes in a short rest, so that the index seldom needs a request of its own.
        let count = ((size + CHUNK_BYTES / 2) / CHUNK_BYTES).max(1);
        ((position / CHUNK_BYTES).min(count - 1)..count).map(move |at| {
            let end = if at + 1 == count { size } else { (at + 1) * CHUNK_BYTES };
            Chunk { key: key.clone(), bytes: at * CHUNK_BYTES..end }
        })
    }

    fn read(&self, catalog: &Catalog, object: &Object, range: Range<u64>) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        for chunk in
            self.chunks(catalog, object, range.start).take_while(|it| it.bytes.start < range.end)
        {
            let bytes = self.bucket.cache().get(&**self.bucket.objects(), &chunk)?;
            let bytes =
                bytes.ok_or_else(|| self.damage(catalog, object, "the object is missing"))?;
            let within = |at: u64| {
                (at.clamp(chunk.bytes.start, chunk.bytes.end) - chunk.bytes.start) as usize
            };
            let part = bytes.get(within(range.start)..within(range.end));
            out.extend_from_slice(
                part.ok_or_else(|| self.damage(catalog, object, "the object is cut short"))?,
            );
        }
        Ok(out)
    }

    fn index(&self, catalog: &Catalog, object: &Object) -> Result<Arc<Pack>> {
        let name = self.bucket.url_of(&catalog.path_of(object));
        if let Some((_, pack)) = self.indexes.lock().iter().find(|(known, _)| *known == name) {
            return Ok(pack.clone());
        }
        let pack = match Pack::open(&name, object.bytes, |range| self.read(catalog, object, range))
        {
            Ok(pack) if (pack.id(), pack.offsets()) == (self.id, object.offsets.clone()) => {
                Arc::new(pack)
            }
            Ok(_) => {
                return Err(self.damage(
                    catalog,
                    object,
                    "it is not the pack that the catalog names",
                ));
            }
            Err(error) => {
                return Err(error
                    .damage()
                    .map_or(error.clone(), |it| self.damage(catalog, object, &it.cause)));
            }
        };
        let mut indexes = self.indexes.lock();
        let surplus = (indexes.len() + 1).saturating_sub(MAX_INDEXES);
        indexes.drain(..surplus);
        indexes.push((name, pack.clone()));
        Ok(pack)
    }

    /// Starts on what follows `position` in the first of `objects`.
    fn read_ahead(&self, catalog: &Catalog, objects: &[Object], position: u64) {
        let rest = self.chunks(catalog, &objects[0], position).skip(1);
        let later = objects[1..].iter().flat_map(|object| {
            // A reader needs its index first, which is in its last chunk.
            let mut chunks = Vec::from_iter(self.chunks(catalog, object, 0));
            chunks.rotate_right(1);
            chunks
        });
        for chunk in rest.chain(later).take(MAX_AHEAD) {
            self.bucket.cache().read_ahead(self.bucket.objects(), chunk);
        }
    }

    fn batches(&self, catalog: &Catalog, from: Offset, max_bytes: usize) -> Result<Bytes> {
        if from < catalog.first_offset {
            return Err(Error::gone(from, catalog.first_offset));
        }
        let objects =
            &catalog.objects[catalog.objects.partition_point(|it| it.offsets.end <= from)..];
        let Some(object) = objects.first() else { return Ok(Bytes::new()) };
        let (pack, mut out) = (self.index(catalog, object)?, Vec::new());
        let blocks = &pack.blocks()[pack.blocks().partition_point(|it| it.offsets.end <= from)..];
        for block in blocks {
            let read = self
                .read(catalog, object, block.stored.clone())
                .and_then(|it| pack.batches(block, it));
            match read {
                // What comes before damage is good, and the next call reports that.
                Err(_) if !out.is_empty() => break,
                read => out.extend_from_slice(&read?),
            }
            if out.len() >= max_bytes {
                break;
            }
        }
        // A reader that starts where a block does has most likely read the one before.
        if let Some(block) = blocks.first().filter(|block| block.offsets.start == from) {
            self.read_ahead(catalog, objects, block.stored.start);
        }
        Ok(out.into())
    }
}

impl Source for Archive {
    fn describe(&self) -> Result<Summary> {
        self.refresh()?;
        Ok(self.catalog().summary().expect("a catalog is checked when it is read"))
    }

    fn read_batches(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.with_catalog(|catalog| self.batches(catalog, from, max_bytes))
    }

    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.read_batches(from, max_bytes)
    }

    fn read_checkpoint(&self, offset: Offset, _position: u64, _max_bytes: usize) -> Result<Bytes> {
        Err(Error::new(
            ErrorKind::Conflict,
            format!("{} has no checkpoint at {offset}", self.bucket),
        ))
    }
}
