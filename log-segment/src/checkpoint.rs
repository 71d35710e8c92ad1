//! The application's state at an offset, streamed into a file of checksummed blocks.
//!
//! A checkpoint exists from the moment the manifest lists it. The newest two are kept.

use std::io;

use bytes::Bytes;
use log_core::{LogId, Offset, Position, Take};

use crate::dir::{File, Kind};
use crate::disk::Access;
use crate::format::{FileKind, Flaw, PREAMBLE_BYTES, Put, Saved, put_frame, take_frame};
use crate::store::{Reach, Store};
use crate::write::NewFile;
use crate::{Error, ErrorKind, Log, Result};

const BLOCK_BYTES: u64 = 64 << 10;
/// A frame's checksum and length, then the file's generation and the block's number.
const FRAME_BYTES: u64 = BLOCK_BYTES + 24;
const KEPT: usize = 2;

fn block_position(block: u64) -> u64 {
    PREAMBLE_BYTES as u64 + block * FRAME_BYTES
}

/// How much state a file of `size` bytes holds, if it is whole.
pub(crate) fn length_of(size: u64) -> u64 {
    let frames = size.saturating_sub(PREAMBLE_BYTES as u64);
    frames.saturating_sub(frames.div_ceil(FRAME_BYTES) * (FRAME_BYTES - BLOCK_BYTES))
}

/// The state in one block, which must be exactly the block that is expected.
fn decode_block<'a>(frame: &'a [u8], saved: &Saved, block: u64) -> Option<&'a [u8]> {
    let mut payload = take_frame(&mut Take(frame))?;
    let length = saved.length.checked_sub(block.checked_mul(BLOCK_BYTES)?)?.min(BLOCK_BYTES);
    let is_this = (payload.u64()?, payload.u64()?) == (saved.generation, block);
    (is_this && payload.0.len() as u64 == length).then_some(payload.0)
}

pub(crate) fn fuzz(bytes: &[u8]) {
    let mut rest = Take(bytes);
    let (Some(length), Some(block)) = (rest.u64(), rest.u64()) else { return };
    let saved = Saved { offset: Offset(0), generation: 0, length };
    let mut framed = Vec::new();
    put_frame(&mut framed, |out| out.extend(rest.0));
    let _ = FileKind::Checkpoint.open(rest.0);
    for frame in [rest.0, &framed] {
        assert!(
            decode_block(frame, &saved, block).is_none_or(|state| state.len() as u64 <= length)
        );
    }
}

/// Takes a checkpoint's bytes. Nothing is installed until [`Self::commit`].
#[derive(Debug)]
pub struct CheckpointWriter {
    log: Log,
    file: NewFile,
    offset: Offset,
    /// What the log was at `offset`. `None` if the state comes from another copy.
    position: Option<Position>,
    /// How far tombstones had been dropped when it was begun.
    purged: Offset,
    block: Vec<u8>,
    blocks: u64,
}

impl CheckpointWriter {
    pub(crate) fn new(log: &Log, offset: Offset, is_incoming: bool) -> Result<Self> {
        let (store, writer) = (&log.store, log.store.writable()?);
        let (view, end) = (store.view(), store.next_offset.get());
        let position = (!is_incoming).then(|| view.layout.history.position_at(offset));
        if offset > if is_incoming { Offset::MAX } else { end } {
            let message = format!("no checkpoint can be taken at {offset}: the log ends at {end}");
            return Err(Error::invalid(message));
        }
        if !is_incoming {
            view.check_not_gone(offset)?;
        }
        let purged = view.layout.head.purged;
        drop(view);
        let file = NewFile::create(&writer.claim, Kind::Checkpoint, offset)?;
        file.file.write(0, &FileKind::Checkpoint.preamble(store.id))?;
        Ok(Self { log: log.clone(), file, offset, position, purged, block: Vec::new(), blocks: 0 })
    }

    /// The offset: the state is that after every entry below it.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    fn write_block(&mut self) -> Result<()> {
        self.log.store.check()?;
        let mut frame = Vec::with_capacity(self.block.len() + 24);
        put_frame(&mut frame, |out| {
            out.put(&[self.file.generation, self.blocks]);
            out.extend_from_slice(&self.block);
        });
        self.file.file.write(block_position(self.blocks), &frame)?;
        if self.blocks % 16 == 15 {
            let written = block_position(self.blocks - 15)..block_position(self.blocks + 1);
            self.file.file.raw.start_writeback(written);
        }
        self.blocks += 1;
        self.block.clear();
        Ok(())
    }

    /// Makes the file durable.
    pub(crate) fn finish(mut self) -> Result<(Saved, NewFile)> {
        let length = self.blocks * BLOCK_BYTES + self.block.len() as u64;
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.file.make_durable()?;
        Ok((Saved { offset: self.offset, generation: self.file.generation, length }, self.file))
    }

    /// Installs the checkpoint, atomically and durably. Its offset must be committed, and no lower
    /// than that of the newest checkpoint.
    pub fn commit(self) -> Result<()> {
        let (log, Self { position, offset, purged, .. }) = (self.log.clone(), &self);
        let (position, offset, purged) = (*position, *offset, *purged);
        if offset > log.store.high_watermark.get() {
            log.store.sync()?;
        }
        let (saved, file) = self.finish()?;
        log.store.commit(|view, edit| {
            view.check_not_gone(offset)?;
            let stands = |position| {
                offset <= view.end(Reach::Committed)
                    && view.layout.history.position_at(offset) == position
            };
            if !position.is_none_or(stands) {
                let message =
                    format!("the entries below {offset} are not committed, or were truncated");
                return Err(Error::conflict(message));
            }
            if view.layout.head.purged > purged.max(offset) {
                let message = format!(
                    "compaction has dropped tombstones after {offset}: take a later checkpoint"
                );
                return Err(Error::conflict(message));
            }
            if let Some(newest) = view.layout.newest_checkpoint().filter(|&newest| newest > offset)
            {
                return Err(Error::conflict(format!("there is a later checkpoint, at {newest}")));
            }
            let kept = &mut edit.head.checkpoints;
            kept.push(saved);
            kept.drain(..kept.len().saturating_sub(KEPT));
            Ok(())
        })?;
        file.keep();
        Ok(())
    }
}

impl io::Write for CheckpointWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.block.len() == BLOCK_BYTES as usize {
            self.write_block()?;
        }
        let taken = bytes.len().min(BLOCK_BYTES as usize - self.block.len());
        self.block.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An installed checkpoint. It stays readable after newer ones have replaced it.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    file: File,
    saved: Saved,
}

impl Checkpoint {
    /// The offset to replay from: the state is that after every entry below it.
    pub fn offset(&self) -> Offset {
        self.saved.offset
    }

    /// The size of the state in bytes.
    pub fn len(&self) -> u64 {
        self.saved.length
    }

    /// Whether the state has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Up to `max_bytes` of the state, from `position` on, checked.
    pub fn read_at(&self, position: u64, max_bytes: usize) -> Result<Bytes> {
        let end = position.saturating_add(max_bytes as u64).min(self.len());
        let mut out = Vec::new();
        if position >= end {
            return Ok(Bytes::new());
        }
        for block in position / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            let frame = self.file.read(block_position(block), FRAME_BYTES as usize)?;
            let state = decode_block(&frame, &self.saved, block);
            out.extend_from_slice(state.ok_or_else(|| Flaw::CHECKSUM.in_file(&self.file.path))?);
        }
        let start = (position % BLOCK_BYTES) as usize;
        Ok(Bytes::from(out).slice(start..start + (end - position) as usize))
    }

    /// The whole state.
    pub fn read(&self) -> Result<Bytes> {
        self.read_at(0, usize::MAX)
    }

    /// The state as a stream.
    pub fn reader(&self) -> impl io::Read + Send + use<> {
        Stream { checkpoint: self.clone(), position: 0, block: Bytes::new() }
    }

    pub(crate) fn verify(&self, id: LogId) -> Result<()> {
        let preamble = self.file.read(0, PREAMBLE_BYTES)?;
        let owner = FileKind::Checkpoint.open(&preamble).map(|(owner, _)| owner);
        let ours = owner.and_then(|owner| if owner == id { Ok(()) } else { Err(Flaw::FOREIGN) });
        ours.map_err(|flaw| flaw.in_file(&self.file.path))?;
        io::copy(&mut self.reader(), &mut io::sink())?;
        Ok(())
    }
}

struct Stream {
    checkpoint: Checkpoint,
    position: u64,
    block: Bytes,
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.block.is_empty() {
            self.block = self.checkpoint.read_at(self.position, BLOCK_BYTES as usize)?;
            self.position += self.block.len() as u64;
        }
        let taken = self.block.split_to(buffer.len().min(self.block.len()));
        buffer[..taken.len()].copy_from_slice(&taken);
        Ok(taken.len())
    }
}

impl Store {
    /// Opens a checkpoint without reading it. `None` if it has just been replaced.
    pub fn open_checkpoint(&self, saved: Saved) -> Result<Option<Checkpoint>> {
        if let Some(file) = self.dir.open(&saved.name(), Access::Read)? {
            return Ok(Some(Checkpoint { file, saved }));
        }
        self.follow(true)?;
        match self.view().layout.head.checkpoints.contains(&saved) {
            true => Err(Flaw::MISSING.in_file(&self.dir.join(&saved.name()))),
            false => Ok(None),
        }
    }

    /// As [`Self::open_checkpoint`], after checking all of it.
    pub fn checked_checkpoint(&self, saved: Saved) -> Result<Option<Checkpoint>> {
        let checkpoint = self.open_checkpoint(saved)?;
        checkpoint.iter().try_for_each(|checkpoint| checkpoint.verify(self.id))?;
        Ok(checkpoint)
    }

    /// The newest checkpoint that is whole, as long as a replay from it gives the right state.
    pub fn latest_checkpoint(&self) -> Result<Option<Checkpoint>> {
        'anew: loop {
            let head = self.current()?.layout.head.clone();
            let mut damage = None;
            for saved in head.checkpoints.into_iter().rev() {
                if damage.is_some() && saved.offset < head.first_offset.max(head.purged) {
                    break;
                }
                match self.checked_checkpoint(saved) {
                    Ok(None) => continue 'anew,
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        tracing::error!("{error}");
                        damage.get_or_insert(error);
                    }
                    found => return found,
                }
            }
            return damage.map_or(Ok(None), Err);
        }
    }
}
