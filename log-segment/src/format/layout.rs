//! What the manifest says: which segments, epochs and checkpoints make up the log.
//!
//! The manifest is a list of edits, so that a roll costs the same however many segments there are.

use std::ops::Range;
use std::sync::Arc;

use log_core::{Compression, LogId, Offset, Position, Take};

use super::{
    Binding, Extension, FileKind, Flaw, History, Lease, Put, Segment, put_frame, take_frame,
    take_list,
};

/// Flags beside the codec's number in an edit, each for a part that follows.
const HAS_EVICTED: u64 = 1 << 8;
const HAS_BUCKET: u64 = 1 << 9;
const HAS_LEASE: u64 = 1 << 10;

/// Who may write the log, and what decides its high-water mark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LogKind {
    #[default]
    Local,
    /// Its mark comes from its cluster.
    Replica,
    /// A local log that still shares its epoch with the log that it was copied from.
    Backup,
}

/// An installed checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CheckpointInfo {
    pub offset: Offset,
    pub generation: u64,
    /// The length of the application's state, without the file's framing.
    pub length: u64,
}

impl CheckpointInfo {
    pub fn name(&self) -> String {
        Extension::Checkpoint.name(self.offset, self.generation)
    }
}

/// The part of the layout that every edit repeats in full.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    /// Rises by one with each edit.
    pub revision: u64,
    /// No file has this generation or a later one.
    pub next_generation: u64,
    pub kind: LogKind,
    /// The first offset on the disk.
    pub first_offset: Offset,
    /// Where the log starts, if that is earlier. Only the bucket has the entries between.
    pub evicted_from: Option<Offset>,
    pub bucket: Option<Arc<Binding>>,
    /// Set while the log uses the journal of its family.
    pub lease: Option<Lease>,
    pub high_watermark: Offset,
    /// Entries have been dropped in favour of later ones below this, so no cut may pass it.
    pub cut_floor: Offset,
    /// Below this, each key appears once.
    pub clean: Offset,
    /// No tombstone at or after this has been dropped.
    pub purged: Offset,
    /// Oldest first.
    pub checkpoints: Vec<CheckpointInfo>,
    /// Whether the log may hold anything of format 2. It is the manifest's version, and never falls.
    pub is_format_2: bool,
    /// What the log was last opened with. Only format 2 stores any but none.
    pub compression: Compression,
}

impl Head {
    /// Where the log starts, on the disk or in its bucket.
    pub fn start(&self) -> Offset {
        self.evicted_from.unwrap_or(self.first_offset)
    }

    /// The newest format of batches that the log may hold.
    pub fn format(&self) -> u8 {
        1 + u8::from(self.is_format_2)
    }
}

/// Replaces a stretch of a list.
#[derive(Clone, Debug)]
pub(crate) struct Splice<T> {
    pub range: Range<usize>,
    pub with: Vec<T>,
}

impl<T: Copy> Splice<T> {
    pub fn new(range: Range<usize>, with: Vec<T>) -> Self {
        Self { range, with }
    }

    fn apply(&self, list: &mut Vec<T>) -> Option<()> {
        list.get(self.range.clone())?;
        list.splice(self.range.clone(), self.with.iter().copied());
        Some(())
    }

    fn encode(&self, out: &mut Vec<u8>, put: fn(&mut Vec<u8>, &T)) {
        out.put(&[self.range.start as u64, self.range.end as u64]);
        out.put_list(self.with.iter(), put);
    }

    fn decode(rest: &mut Take<'_>, take: fn(&mut Take<'_>) -> Option<T>) -> Option<Self> {
        let range = rest.u64()?.try_into().ok()?..rest.u64()?.try_into().ok()?;
        Some(Self { range, with: take_list(rest, take)? })
    }
}

/// One atomic change.
#[derive(Clone, Debug)]
pub(crate) struct Edit {
    pub head: Head,
    pub epochs: Splice<Position>,
    pub segments: Splice<Segment>,
    /// The active segment, as far as it was durable. An edit may rest on those entries, which the
    /// marks can fail to prove after a power cut.
    active: Segment,
}

impl Edit {
    /// `nonce` ends the edit, so that what a crash left of one attempt is never completed by the
    /// sectors of another.
    pub fn encode(&self, nonce: u64, out: &mut Vec<u8>) {
        let head = &self.head;
        let put_segment = if head.is_format_2 { Segment::encode_2 } else { Segment::encode };
        put_frame(out, |out| {
            out.put(&[head.revision, head.next_generation, head.kind as u64]);
            out.put(&[head.first_offset.0, head.high_watermark.0]);
            out.put(&[head.cut_floor.0, head.clean.0, head.purged.0]);
            out.put_list(head.checkpoints.iter(), |out, saved| {
                out.put(&[saved.offset.0, saved.generation, saved.length]);
            });
            self.epochs.encode(out, History::put_start);
            self.segments.encode(out, put_segment);
            put_segment(out, &self.active);
            if head.is_format_2 {
                let flags = head.evicted_from.map_or(0, |_| HAS_EVICTED)
                    | head.bucket.as_ref().map_or(0, |_| HAS_BUCKET)
                    | head.lease.map_or(0, |_| HAS_LEASE);
                out.put(&[u64::from(head.compression.code()) | flags]);
                head.evicted_from.iter().for_each(|from| out.put(&[from.0]));
                head.bucket.iter().for_each(|binding| binding.encode(out));
                head.lease.iter().for_each(|lease| lease.encode(out));
            }
            out.put(&[nonce]);
        });
    }

    /// Whether it lists anything that only format 2 can.
    pub fn needs_format_2(&self) -> bool {
        self.head.compression != Compression::None
            || self.head.evicted_from.is_some()
            || self.head.bucket.is_some()
            || self.head.lease.is_some()
            || self.segments.with.iter().any(Segment::is_packed)
    }

    fn decode(rest: &mut Take<'_>, is_format_2: bool) -> Option<Self> {
        // Nothing that counts up comes near the end of its range.
        let number = |rest: &mut Take<'_>| rest.u64().filter(|&number| number <= Offset::MAX.0);
        let offset = |rest: &mut Take<'_>| number(rest).map(Offset);
        let mut head = Head {
            is_format_2,
            compression: Compression::None,
            evicted_from: None,
            bucket: None,
            lease: None,
            revision: number(rest)?,
            next_generation: number(rest)?,
            kind: *[LogKind::Local, LogKind::Replica, LogKind::Backup]
                .get(number(rest)? as usize)?,
            first_offset: offset(rest)?,
            high_watermark: offset(rest)?,
            cut_floor: offset(rest)?,
            clean: offset(rest)?,
            purged: offset(rest)?,
            checkpoints: take_list(rest, |rest| {
                Some(CheckpointInfo {
                    offset: offset(rest)?,
                    generation: rest.u64()?,
                    length: number(rest)?,
                })
            })?,
        };
        let epochs = Splice::decode(rest, History::take_start)?;
        let take_segment = if is_format_2 { Segment::decode_2 } else { Segment::decode };
        let (segments, active) = (Splice::decode(rest, take_segment)?, take_segment(rest)?);
        if is_format_2 {
            let word = rest.u64()?;
            let code = word & !(HAS_EVICTED | HAS_BUCKET | HAS_LEASE);
            head.compression = Compression::from_code(code.try_into().ok()?)?;
            if word & HAS_EVICTED != 0 {
                head.evicted_from = Some(offset(rest).filter(|from| *from < head.first_offset)?);
            }
            if word & HAS_BUCKET != 0 {
                head.bucket = Some(Binding::decode(rest)?.into());
            }
            if word & HAS_LEASE != 0 {
                head.lease = Some(Lease::decode(rest)?);
            }
        }
        Some(Self { head, epochs, segments, active })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub id: LogId,
    pub head: Head,
    pub history: History,
    /// Never empty, and each starts where the one before ends. The last is the active one.
    pub segments: Vec<Segment>,
}

impl Layout {
    pub fn active(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        let last = self.segments.len() - 1;
        &mut self.segments[last]
    }

    pub fn sealed(&self) -> &[Segment] {
        &self.segments[..self.segments.len() - 1]
    }

    /// The index of the segment that holds `offset`, or of the active one if it is past the end.
    pub fn find(&self, offset: Offset) -> usize {
        self.sealed().partition_point(|segment| segment.next_offset <= offset)
    }

    /// Where `segment` stands, if it is still part of the log.
    pub fn index_of(&self, segment: &Segment) -> Option<usize> {
        let index = self.find(segment.first_offset);
        (self.segments[index].generation == segment.generation).then_some(index)
    }

    pub fn newest_checkpoint(&self) -> Option<Offset> {
        self.head.checkpoints.last().map(|saved| saved.offset)
    }

    /// The next edit, which so far changes nothing.
    pub fn edit(&self) -> Edit {
        let head = Head { revision: self.head.revision + 1, ..self.head.clone() };
        let (epochs, segments) = (Splice::new(0..0, vec![]), Splice::new(0..0, vec![]));
        Edit { head, epochs, segments, active: *self.active() }
    }

    pub fn apply(&mut self, edit: &Edit) -> Option<()> {
        edit.epochs.apply(&mut self.history.0)?;
        edit.segments.apply(&mut self.segments)?;
        self.head = edit.head.clone();
        self.segments.last()?;
        self.extend_active(&edit.active);
        Some(())
    }

    /// Takes the end of `later`, if that is the active segment at a later time. Says whether it is
    /// that segment at all.
    pub fn extend_active(&mut self, later: &Segment) -> bool {
        let active = self.active_mut();
        let is_same = (active.generation, active.start()) == (later.generation, later.start());
        if is_same && later.next_offset > active.next_offset {
            *active = *later;
        }
        is_same
    }

    pub fn is_valid(&self) -> bool {
        let Some(first) = self.segments.first() else { return false };
        let joins = |a: &Segment, b: &Segment| a.next_offset == b.first_offset && !a.is_empty();
        self.history.is_valid()
            && !self.active().is_packed()
            && self.segments.is_sorted_by(joins)
            && (first.first_offset..=self.active().next_offset).contains(&self.head.first_offset)
    }

    /// A manifest whose one edit builds this layout.
    pub fn encode(&self) -> Vec<u8> {
        let kind = if self.head.is_format_2 { FileKind::Manifest2 } else { FileKind::Manifest };
        let mut out = kind.preamble(self.id);
        let epochs = Splice::new(0..0, self.history.0.clone());
        let segments = Splice::new(0..0, self.segments.clone());
        Edit { head: self.head.clone(), epochs, segments, active: *self.active() }
            .encode(0, &mut out);
        out
    }

    /// Applies the edits up to the first that is not whole, and says where the last of them lies.
    /// Only the marks can tell whether what follows is a torn write or damage.
    pub fn decode(file: &[u8]) -> Result<(Self, Range<usize>), Flaw> {
        const MALFORMED: Flaw = Flaw::Damaged("it contradicts itself");
        let kind = FileKind::of_manifest(file);
        let (id, mut rest) = kind.open(file)?;
        let mut layout =
            Self { id, head: Head::default(), history: History::default(), segments: vec![] };
        let mut last = None;
        loop {
            let start = file.len() - rest.0.len();
            let Some(mut frame) = take_frame(&mut rest) else { break };
            let edit = Edit::decode(&mut frame, kind == FileKind::Manifest2).ok_or(MALFORMED)?;
            if last.is_some() && edit.head.revision != layout.head.revision + 1 {
                return Err(MALFORMED);
            }
            layout.apply(&edit).ok_or(MALFORMED)?;
            last = Some(start..file.len() - rest.0.len());
        }
        let last = last.ok_or(Flaw::CHECKSUM)?;
        if layout.is_valid() { Ok((layout, last)) } else { Err(MALFORMED) }
    }
}
