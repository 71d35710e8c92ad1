//! What one copy of a log offers to another, for catching up, repair and backup.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use log_core::{Compression, LogId, Offset, Position, Take};

use crate::bucket::{read_evicted, spanning};
use crate::checkpoint::open_checkpoint;
use crate::checkpoint_writer::CheckpointWriter;
use crate::files::NewFile;
use crate::format::{FileKind, History, LogKind, Producers, Put, take_frame, take_list};
use crate::log::Log;
use crate::read::{Purpose, batches_in_place, copy_batches, producers_at};
use crate::segments::{ReadLimit, Segments};
use crate::store::Store;
use crate::{Error, Result};

/// A copy of a log to read from, on this machine or another.
pub trait Source {
    /// What it holds now.
    fn describe(&self) -> Result<Summary>;

    /// Committed batches, as stored, of about `max_bytes`: at least one if there is any. The first
    /// may start before `from`, and the last may end past the high-water mark.
    fn read_batches(&self, from: Offset, max_bytes: usize) -> Result<Bytes>;

    /// As [`Self::read_batches`], but with all that is durable, and with batches in which only some
    /// entries are damaged.
    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes>;

    /// Up to `max_bytes` from `position` on of the checkpoint at `offset`.
    fn read_checkpoint(&self, offset: Offset, position: u64, max_bytes: usize) -> Result<Bytes>;

    /// Its directory, if that is on this machine. A backup takes its owner and mode from there.
    fn directory(&self) -> Option<&Path> {
        None
    }
}

/// Where a log starts, with what it remembers of the entries before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    pub(crate) position: Position,
    pub(crate) producers: Producers,
    /// Where the entries start that only a bucket has, and the epochs up to `position`.
    pub(crate) evicted: Option<(Offset, History)>,
}

/// The start of a log that has never been trimmed.
impl Default for Start {
    fn default() -> Self {
        Self::at(Position::default())
    }
}

impl Start {
    /// A start that remembers no producer.
    pub fn at(position: Position) -> Self {
        Self { position, producers: Producers::new(usize::MAX, position.offset), evicted: None }
    }

    /// The start of a copy that leaves to a bucket all that `published` has before it. Unstable.
    #[doc(hidden)]
    #[must_use]
    pub fn after(self, published: &Summary) -> Self {
        self.with_evicted(published.start.position.offset, &published.history)
    }

    fn with_evicted(self, from: Offset, history: &History) -> Self {
        let end = self.position.offset;
        Self { evicted: (from < end).then(|| (from, history.until(end))), ..self }
    }

    /// The position of a log that starts here and is empty.
    pub fn position(&self) -> Position {
        self.position
    }

    fn encode(&self, out: &mut Vec<u8>) {
        History::put_start(out, &self.position);
        self.producers.encode(out);
    }

    fn decode(rest: &mut Take<'_>) -> Option<Self> {
        let position = History::take_start(rest).filter(|it| it.offset <= Offset::MAX)?;
        Some(Self { position, producers: Producers::decode(rest, usize::MAX)?, evicted: None })
    }

    /// The form in which it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        FileKind::Summary.encode(LogId(0), |out| {
            self.encode(out);
            if let Some((from, history)) = &self.evicted {
                out.put(&[from.0]);
                out.put_list(history.0.iter(), History::put_start);
            }
        })
    }

    /// Decodes what [`Self::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let start = FileKind::Summary.decode(bytes, LogId(0), |rest| {
            let start = Self::decode(rest)?;
            let Some(from) = rest.u64() else { return Some(start) };
            let history = History(take_list(rest, History::take_start)?);
            let at = start.position;
            (history.is_valid() && history.position_at(at.offset) == at)
                .then(|| start.with_evicted(Offset(from), &history))
        });
        start.map_err(|flaw| flaw.in_file("what was received".as_ref()))
    }
}

/// What a copy of a log holds at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub(crate) id: LogId,
    pub(crate) start: Start,
    pub(crate) history: History,
    pub(crate) high_watermark: Offset,
    pub(crate) cut_floor: Offset,
    pub(crate) clean: Offset,
    pub(crate) purged: Offset,
    /// The offset and length of each, oldest first.
    pub(crate) checkpoints: Vec<(Offset, u64)>,
    pub(crate) cursors: Vec<(String, Offset)>,
    /// It is sent last and only if it is set, since the first release ignores what follows.
    pub(crate) compression: Compression,
}

impl Summary {
    /// Describes a copy that has these committed entries, and no checkpoint. `epochs` is as
    /// [`Self::epochs`] gives it, or there is no summary.
    pub fn of_entries(id: LogId, epochs: Vec<Position>, offsets: Range<Offset>) -> Option<Self> {
        let history = Some(History(epochs)).filter(History::is_valid)?;
        Some(Self {
            id,
            start: Start::at(history.position_at(offsets.start)),
            history,
            high_watermark: offsets.end,
            cut_floor: Offset(0),
            clean: Offset(0),
            purged: Offset(0),
            checkpoints: Vec::new(),
            cursors: Vec::new(),
            compression: Compression::None,
        })
    }

    /// Where each epoch starts, oldest first, from the epoch of the entry before the first on.
    pub fn epochs(&self) -> &[Position] {
        &self.history.0
    }

    /// The position of a copy that ends with the entry before `offset`.
    pub fn position_at(&self, offset: Offset) -> Position {
        self.history.position_at(offset)
    }

    /// Every cursor with its offset.
    pub fn cursors(&self) -> &[(String, Offset)] {
        &self.cursors
    }

    /// Whether compaction may have dropped entries.
    pub fn is_compacted(&self) -> bool {
        self.clean.max(self.cut_floor) > Offset(0)
    }

    /// No tombstone at or after the first offset has been dropped, and a copy needs all entries
    /// below the second, in whose favour others have gone. Unstable.
    #[doc(hidden)]
    pub fn compaction_marks(&self) -> (Offset, Offset) {
        (self.purged, self.cut_floor)
    }

    /// The same for a copy with these [marks](Self::compaction_marks). Unstable.
    #[doc(hidden)]
    #[must_use]
    pub fn with_compaction_marks(self, (purged, cut_floor): (Offset, Offset)) -> Self {
        Self { purged, cut_floor, ..self }
    }

    /// The log's id.
    pub fn id(&self) -> LogId {
        self.id
    }

    /// Where the log starts.
    pub fn start(&self) -> &Start {
        &self.start
    }

    /// The high-water mark.
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The same with other cursors, for a log that keeps them elsewhere.
    #[must_use]
    pub fn with_cursors(self, cursors: Vec<(String, Offset)>) -> Self {
        Self { cursors, ..self }
    }

    /// The form in which it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        FileKind::Summary.encode(self.id, |out| {
            self.start.encode(out);
            out.put_list(self.history.0.iter(), History::put_start);
            out.put(&[self.high_watermark.0, self.cut_floor.0, self.clean.0, self.purged.0]);
            out.put_list(self.checkpoints.iter(), |out, (offset, length)| {
                out.put(&[offset.0, *length])
            });
            out.put_list(self.cursors.iter(), |out, (name, offset)| {
                out.put(&[offset.0, name.len() as u64]);
                out.extend(name.as_bytes());
            });
            if self.compression != Compression::None {
                out.put(&[self.compression.code().into()]);
            }
        })
    }

    /// Decodes what [`Self::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let offset = |rest: &mut Take<'_>| rest.u64().map(Offset).filter(|&it| it <= Offset::MAX);
        let decode = |id, rest: &mut Take<'_>| {
            Some(Self {
                id,
                start: Start::decode(rest)?,
                history: Some(History(take_list(rest, History::take_start)?))
                    .filter(History::is_valid)?,
                high_watermark: offset(rest)?,
                cut_floor: offset(rest)?,
                clean: offset(rest)?,
                purged: offset(rest)?,
                checkpoints: take_list(rest, |rest| Some((offset(rest)?, rest.u64()?)))?,
                cursors: take_list(rest, |rest| {
                    let (offset, length) = (offset(rest)?, rest.u64()?.try_into().ok()?);
                    Some((str::from_utf8(rest.bytes(length)?).ok()?.to_owned(), offset))
                })?,
                compression: rest.u8().and_then(Compression::from_code).unwrap_or_default(),
            })
        };
        let summary = FileKind::Summary.open(bytes).and_then(|(id, mut rest)| {
            let summary = take_frame(&mut rest).and_then(|mut frame| decode(id, &mut frame));
            summary.ok_or(crate::format::Flaw::CHECKSUM)
        });
        summary.map_err(|flaw| flaw.in_file("what was received".as_ref()))
    }
}

/// Where the disk's part of the log starts.
pub(crate) fn start_of(segments: &Segments) -> Result<Start> {
    loop {
        let state = segments.current()?;
        let position = state.layout.history.position_at(state.first_offset());
        let start = Start::at(position).with_evicted(state.start(), &state.layout.history);
        drop(state);
        let producers = producers_at(segments, position.offset)?;
        if segments.first_offset() == position.offset {
            return Ok(Start { producers, ..start });
        }
    }
}

fn read_stored(
    segments: &Segments,
    from: Offset,
    purpose: Purpose,
    read_limit: ReadLimit,
    max_bytes: usize,
) -> Result<Bytes> {
    let (state, mut out) = (segments.current()?, Vec::new());
    state.check_not_gone(from)?;
    let end = state.end(read_limit);
    drop(state);
    if let Some(batches) = batches_in_place(segments, from..end, max_bytes)? {
        return Ok(batches);
    }
    copy_batches(segments, from..end, purpose, max_bytes, &mut out)?;
    Ok(out.into())
}

impl Log {
    /// As [`Source::describe`], without the cursors and producers, which are on the disk. Unstable.
    #[doc(hidden)]
    pub fn outline(&self) -> Result<Summary> {
        let state = self.store.segments.current()?;
        let (head, history) = (&state.layout.head, &state.layout.history);
        Ok(Summary {
            id: self.store.segments.id,
            start: Start::at(history.position_at(state.start())),
            history: history.clone(),
            high_watermark: state.end(ReadLimit::Committed),
            cut_floor: head.cut_floor,
            clean: head.clean,
            purged: head.purged,
            checkpoints: head.checkpoints.iter().map(|it| (it.offset, it.length)).collect(),
            cursors: Vec::new(),
            compression: head.compression,
        })
    }
}

impl Source for Log {
    fn directory(&self) -> Option<&Path> {
        Some(self.path()).filter(|_| self.store.segments.mirror.is_none())
    }

    fn describe(&self) -> Result<Summary> {
        loop {
            // Cursors come first, so that none of them is past the mark.
            let (segments, cursors) = (&*self.store.segments, self.cursors()?);
            let mut summary = Summary { cursors, ..self.outline()? };
            // Nothing remembers the producers from before entries that have been evicted.
            if segments.start() < segments.first_offset() || segments.mirror.is_some() {
                return Ok(summary);
            }
            let start = start_of(segments)?;
            if start.position == summary.start.position {
                summary.start = start;
                return Ok(summary);
            }
        }
    }

    fn read_batches(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        let segments = &*self.store.segments;
        let local =
            || read_stored(segments, from, Purpose::Reading, ReadLimit::Committed, max_bytes);
        spanning(segments, from, local, || read_evicted(segments, from, max_bytes))
    }

    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        let segments = &*self.store.segments;
        let local =
            || read_stored(segments, from, Purpose::Repairing, ReadLimit::Durable, max_bytes);
        // A replica's peers have the bucket too, and must not keep its threads waiting for that.
        if segments.state().layout.head.kind == LogKind::Replica {
            return local();
        }
        spanning(segments, from, local, || read_evicted(segments, from, max_bytes))
    }

    fn read_checkpoint(&self, offset: Offset, position: u64, max_bytes: usize) -> Result<Bytes> {
        let state = self.store.segments.current()?;
        let saved = state.layout.head.checkpoints.iter().rfind(|it| it.offset == offset).copied();
        drop(state);
        match saved.map(|saved| open_checkpoint(&self.store.segments, saved)).transpose()?.flatten()
        {
            Some(checkpoint) => checkpoint.read_at(position, max_bytes),
            None => Err(Error::conflict(format!("the checkpoint at {offset} has been replaced"))),
        }
    }
}

/// Drops all that `store` holds, and has it go on empty from `start`, with `checkpoint`.
pub(crate) fn install(
    store: &Store,
    start: &Start,
    checkpoint: Option<CheckpointWriter>,
    kind: LogKind,
) -> Result<()> {
    let position = start.position();
    if checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.offset() < position.offset) {
        return Err(Error::invalid("the checkpoint is older than the start of the log"));
    }
    let (saved, file) = checkpoint.map(CheckpointWriter::finish).transpose()?.unzip();
    store.appender()?.exclusive()?.restart(start, saved, kind)?;
    file.map(NewFile::keep);
    Ok(())
}
