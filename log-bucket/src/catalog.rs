//! The object that says what a bucket holds of one log, and who may change that. It has no I/O but
//! for [`Catalog::read`] and [`Catalog::write`].

use std::ops::Range;

use bytes::Bytes;
use log_core::{Epoch, LogId, Offset, Position, Take};
use log_segment::bucket::{Owner, Piece, Published};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Damage, Error, ErrorKind, Result, Start, Summary};

use crate::Bucket;
use crate::objects::Version;

const NAME: &str = "catalog";
const MAGIC: &[u8; 8] = b"TIDECATL";
const FORMAT: u64 = 1;

/// No pack is larger: it ends with the batch that takes it past its size.
const MAX_PACK_BYTES: u64 = 4 << 30;

/// How far a topic's deletion has got. Its catalog stays, to shut out a leader that has not heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Live,
    /// Packs may be left.
    Deleting,
    /// Another topic may take the place.
    Deleted,
}

/// One pack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub offsets: Range<Offset>,
    /// The claim that uploaded it, and its number among that one's uploads. No two have both alike.
    pub claim: u64,
    pub serial: u64,
    pub bytes: u64,
    pub last_append: i64,
    pub max_timestamp: i64,
}

impl Object {
    pub fn name(&self) -> String {
        format!("{:020}-{}-{}.pack", self.offsets.start.0, self.claim, self.serial)
    }

    /// The claim in a name that starts as [`Self::name`] does.
    pub fn claim_in(name: &str) -> Option<u64> {
        let [first, claim, serial] = *Vec::from_iter(name.split_once(".pack")?.0.split('-')) else {
            return None;
        };
        first.parse::<u64>().and(serial.parse::<u64>()).and(claim.parse()).ok()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Catalog {
    pub log: LogId,
    pub owner: Owner,
    pub life: Life,
    /// It rises whenever a publisher takes the log over.
    pub claim: u64,
    /// Random, and new with each write, so that no two writes have the same bytes or version.
    pub nonce: u64,
    pub first_offset: Offset,
    /// As a [`Summary`] has them.
    pub epochs: Vec<Position>,
    /// Without hole or overlap. The first holds `first_offset`, and the last ends at `end`.
    pub objects: Vec<Object>,
    pub end: Start,
    /// The checksum of the last entry, if there is one. Two copies of a log can go on differently
    /// within one epoch.
    pub last_entry: Option<u32>,
    /// As [`Summary::compaction_marks`] gives them.
    pub compaction: (Offset, Offset),
    pub cursors: Vec<(String, Offset)>,
}

/// Ends an object with its checksum.
pub(crate) fn seal(mut object: Vec<u8>) -> Bytes {
    object.extend(crc32fast::hash(&object).to_le_bytes());
    object.into()
}

/// What lies between the magic and the checksum, if both are right.
pub(crate) fn unseal<'a>(object: &'a [u8], magic: &[u8]) -> Option<&'a [u8]> {
    let (body, sum) = object.split_last_chunk()?;
    body.strip_prefix(magic).filter(|_| crc32fast::hash(body).to_le_bytes() == *sum)
}

fn put(out: &mut Vec<u8>, numbers: &[u64]) {
    out.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, &[bytes.len() as u64]);
    out.extend_from_slice(bytes);
}

fn take_bytes<'a>(rest: &mut Take<'a>) -> Option<&'a [u8]> {
    let length = rest.u64()?.try_into().ok()?;
    rest.bytes(length)
}

fn take_offset(rest: &mut Take<'_>) -> Option<Offset> {
    rest.u64().map(Offset).filter(|offset| *offset <= Offset::MAX)
}

/// It grows with what is there, and not by the count.
fn take_list<T>(rest: &mut Take<'_>, item: impl Fn(&mut Take<'_>) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    for _ in 0..rest.u64()? {
        items.push(item(rest)?);
    }
    Some(items)
}

impl Catalog {
    /// One that has nothing yet, and has not been claimed.
    pub fn empty(log: LogId, first_epoch: Position, start: Start) -> Self {
        Self {
            log,
            owner: Owner::default(),
            life: Life::Live,
            claim: 0,
            nonce: 0,
            first_offset: start.position().offset,
            epochs: vec![first_epoch],
            objects: Vec::new(),
            end: start,
            last_entry: None,
            compaction: Default::default(),
            cursors: Vec::new(),
        }
    }

    pub fn published(&self) -> Published {
        let piece = |it: &Object| Piece {
            offsets: it.offsets.clone(),
            bytes: it.bytes,
            last_append: it.last_append,
        };
        Published {
            summary: self.summary().expect("a catalog is checked when it is read or written"),
            end: self.end.clone(),
            owner: self.owner,
            pieces: self.objects.iter().map(piece).collect(),
        }
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.first_offset..self.end.position().offset
    }

    /// The folder of its packs, which a log that is made again under the same name does not share.
    pub fn folder(&self) -> String {
        format!("{:032x}", self.log.0)
    }

    pub fn path_of(&self, object: &Object) -> String {
        format!("{}/{}", self.folder(), object.name())
    }

    /// Ends at `offset` of the log that `summary` describes, and forgets all of the entries before.
    pub fn end_anew(&mut self, summary: &Summary, offset: Offset) {
        let position = summary.position_at(offset);
        let begun = summary.epochs().iter().filter(|start| start.epoch == position.epoch);
        (self.epochs, self.end, self.last_entry) =
            (begun.copied().collect(), Start::at(position), None);
    }

    pub fn summary(&self) -> Option<Summary> {
        let summary = Summary::of_entries(self.log, self.epochs.clone(), self.offsets())?;
        Some(summary.with_cursors(self.cursors.clone()).with_compaction_marks(self.compaction))
    }

    pub fn encode(&self) -> Bytes {
        let Self { log: LogId(log), owner, .. } = *self;
        let mut out = MAGIC.to_vec();
        put(&mut out, &[FORMAT, log as u64, (log >> 64) as u64, owner.generation, owner.epoch.0]);
        put(&mut out, &[owner.topic, self.life as u64]);
        let last_entry = self.last_entry.map_or(u64::MAX, u64::from);
        put(&mut out, &[self.claim, self.nonce, self.first_offset.0, last_entry]);
        put(&mut out, &[self.compaction.0.0, self.compaction.1.0, self.epochs.len() as u64]);
        self.epochs.iter().for_each(|start| put(&mut out, &[start.epoch.0, start.offset.0]));
        put(&mut out, &[self.objects.len() as u64]);
        for it in &self.objects {
            put(&mut out, &[it.offsets.start.0, it.offsets.end.0, it.claim, it.serial, it.bytes]);
            put(&mut out, &[it.last_append, it.max_timestamp].map(i64::cast_unsigned));
        }
        put(&mut out, &[self.cursors.len() as u64]);
        for (name, offset) in &self.cursors {
            put(&mut out, &[offset.0]);
            put_bytes(&mut out, name.as_bytes());
        }
        put_bytes(&mut out, &self.end.to_bytes());
        seal(out)
    }

    /// `url` is for errors.
    pub fn decode(bytes: &[u8], url: &str) -> Result<Self> {
        let damaged = |cause| Error::damaged(Damage::new(url, Offset(0)..Offset(0), cause));
        let body = unseal(bytes, MAGIC);
        let mut rest =
            Take(body.ok_or_else(|| damaged("it is no catalog, or fails its checksum"))?);
        if let Some(format) = rest.u64().filter(|format| *format != FORMAT) {
            let message =
                format!("{url} has format {format}, and this tidelog reads {FORMAT}: upgrade");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let catalog = Self::take(&mut rest).filter(|it| rest.0.is_empty() && it.is_sound());
        catalog.ok_or_else(|| damaged("its parts contradict each other"))
    }

    fn take(rest: &mut Take<'_>) -> Option<Self> {
        Some(Self {
            log: LogId(u128::from(rest.u64()?) | u128::from(rest.u64()?) << 64),
            owner: Owner::new(rest.u64()?, Epoch(rest.u64()?)).of_topic(rest.u64()?),
            life: *[Life::Live, Life::Deleting, Life::Deleted]
                .get(usize::try_from(rest.u64()?).ok()?)?,
            claim: rest.u64().filter(|claim| *claim < u64::MAX)?,
            nonce: rest.u64()?,
            first_offset: take_offset(rest)?,
            last_entry: rest.u64()?.try_into().ok(),
            compaction: (take_offset(rest)?, take_offset(rest)?),
            epochs: take_list(rest, |rest| {
                Some(Position::new(Epoch(rest.u64()?), take_offset(rest)?))
            })?,
            objects: take_list(rest, |rest| {
                Some(Object {
                    offsets: take_offset(rest)?..take_offset(rest)?,
                    claim: rest.u64()?,
                    serial: rest.u64()?,
                    bytes: rest.u64().filter(|bytes| (1..=MAX_PACK_BYTES).contains(bytes))?,
                    last_append: rest.i64()?,
                    max_timestamp: rest.i64()?,
                })
            })?,
            cursors: take_list(rest, |rest| {
                let offset = take_offset(rest)?;
                Some((str::from_utf8(take_bytes(rest)?).ok()?.to_owned(), offset))
            })?,
            end: Start::from_bytes(take_bytes(rest)?).ok()?,
        })
    }

    pub fn is_sound(&self) -> bool {
        let (Range { start, end }, objects) = (self.offsets(), &self.objects);
        let covers = match objects.first().zip(objects.last()) {
            Some((first, last)) => first.offsets.contains(&start) && last.offsets.end == end,
            None => start == end,
        };
        covers
            && objects.iter().all(|it| !it.offsets.is_empty() && it.claim <= self.claim)
            && objects.windows(2).all(|pair| pair[0].offsets.end == pair[1].offsets.start)
            && self.summary().is_some()
    }

    /// Stores it in the place of `expected`, as no other write has. `None` if that has changed.
    pub fn write(
        &mut self,
        bucket: &Bucket,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        self.nonce = OsDisk.random();
        bucket.put_unique(NAME, self.encode(), expected)
    }

    /// The one in the bucket, if there is one.
    pub fn read(bucket: &Bucket) -> Result<Option<(Self, Version)>> {
        let Some((bytes, version)) = bucket.objects().get(&bucket.key(NAME))? else {
            return Ok(None);
        };
        Ok(Some((Self::decode(&bytes, &bucket.url_of(NAME))?, version)))
    }
}

/// Takes any bytes as a catalog, also within what a fuzzer cannot guess: the magic before them, and a
/// checksummed end after them. It must not panic.
pub fn fuzz_catalog(bytes: &[u8]) {
    Object::claim_in(&String::from_utf8_lossy(bytes));
    let (end, body) = bytes.split_first().unwrap_or((&0, &[]));
    let mut sealed = [MAGIC, &FORMAT.to_le_bytes(), body].concat();
    put_bytes(&mut sealed, &Start::at(Position::new(Epoch(1), Offset((*end).into()))).to_bytes());
    for catalog in [bytes, &seal(sealed)].into_iter().flat_map(|bytes| Catalog::decode(bytes, "")) {
        assert_eq!(catalog.published().offsets(), catalog.offsets());
        assert_eq!(Catalog::decode(&catalog.encode(), "").ok(), Some(catalog));
    }
}
