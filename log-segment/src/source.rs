//! What one copy of a log offers to another, for catching up, repair and backup.

use std::path::Path;

use bytes::Bytes;
use log_core::{LogId, Offset, Position, Take};

use crate::format::{FileKind, History, Producers, Put, take_frame, take_list};
use crate::read::Want;
use crate::store::{Reach, Store};
use crate::{Error, Log, Result};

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
    position: Position,
    pub(crate) producers: Producers,
}

/// The start of a log that has never been trimmed.
impl Default for Start {
    fn default() -> Self {
        Self { position: Position::default(), producers: Producers::new(usize::MAX, Offset(0)) }
    }
}

impl Start {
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
        Some(Self { position, producers: Producers::decode(rest, usize::MAX)? })
    }

    /// The form in which it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        FileKind::Summary.encode(LogId(0), |out| self.encode(out))
    }

    /// Decodes what [`Self::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let start = FileKind::Summary.decode(bytes, LogId(0), Self::decode);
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
}

impl Summary {
    /// The log's id.
    pub fn id(&self) -> LogId {
        self.id
    }

    /// Where the log starts.
    #[doc(hidden)]
    pub fn start(&self) -> &Start {
        &self.start
    }

    /// The high-water mark.
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The same with other cursors, for a log that keeps them elsewhere.
    #[must_use]
    #[doc(hidden)]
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
            })
        };
        let summary = FileKind::Summary.open(bytes).and_then(|(id, mut rest)| {
            let summary = take_frame(&mut rest).and_then(|mut frame| decode(id, &mut frame));
            summary.ok_or(crate::format::Flaw::CHECKSUM)
        });
        summary.map_err(|flaw| flaw.in_file("what was received".as_ref()))
    }
}

impl Store {
    #[doc(hidden)]
    pub fn start(&self) -> Result<Start> {
        loop {
            let view = self.current()?;
            let position = view.layout.history.position_at(view.first_offset());
            drop(view);
            let producers = self.producers_at(position.offset)?;
            if self.first_offset.get() == position.offset {
                return Ok(Start { position, producers });
            }
        }
    }

    fn read_stored(
        &self,
        from: Offset,
        want: Want,
        reach: Reach,
        max_bytes: usize,
    ) -> Result<Bytes> {
        let (view, mut out) = (self.current()?, Vec::new());
        view.check_not_gone(from)?;
        let end = view.end(reach);
        drop(view);
        self.copy_batches(from..end, want, max_bytes, &mut out)?;
        Ok(out.into())
    }
}

impl Source for Log {
    fn directory(&self) -> Option<&Path> {
        Some(self.path())
    }

    fn describe(&self) -> Result<Summary> {
        loop {
            // Cursors come first, so that none of them is past the mark.
            let (start, cursors) = (self.store.start()?, self.store.cursors()?);
            let view = self.store.current()?;
            let head = &view.layout.head;
            if head.first_offset == start.position.offset {
                return Ok(Summary {
                    id: self.store.id,
                    start,
                    history: view.layout.history.clone(),
                    high_watermark: view.end(Reach::Committed),
                    cut_floor: head.cut_floor,
                    clean: head.clean,
                    purged: head.purged,
                    checkpoints: head.checkpoints.iter().map(|it| (it.offset, it.length)).collect(),
                    cursors,
                });
            }
        }
    }

    fn read_batches(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.store.read_stored(from, Want::Reading, Reach::Committed, max_bytes)
    }

    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.store.read_stored(from, Want::Repairing, Reach::Durable, max_bytes)
    }

    fn read_checkpoint(&self, offset: Offset, position: u64, max_bytes: usize) -> Result<Bytes> {
        let view = self.store.current()?;
        let saved = view.layout.head.checkpoints.iter().rfind(|it| it.offset == offset).copied();
        drop(view);
        match saved.map(|saved| self.store.open_checkpoint(saved)).transpose()?.flatten() {
            Some(checkpoint) => checkpoint.read_at(position, max_bytes),
            None => Err(Error::conflict(format!("the checkpoint at {offset} has been replaced"))),
        }
    }
}
