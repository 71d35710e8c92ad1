//! Finds the checkpoint to start from, and reads it.

use std::io;

use bytes::Bytes;
use log_core::{LogId, Offset};

use super::{BLOCK_BYTES, FRAME_BYTES, block_position, decode_block};
use crate::dir::File;
use crate::disk::Access;
use crate::format::{CheckpointInfo, FileKind, Flaw, PREAMBLE_BYTES};
use crate::segments::Segments;
use crate::{ErrorKind, Result};

/// An installed checkpoint. It stays readable after newer ones have replaced it.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    file: File,
    saved: CheckpointInfo,
}

impl Checkpoint {
    /// The offset to replay from: the state is that after every entry below it.
    pub fn offset(&self) -> Offset {
        self.saved.offset
    }

    /// The size of the state in bytes.
    pub fn size(&self) -> u64 {
        self.saved.length
    }

    /// Up to `max_bytes` of the state, from `position` on, checked.
    pub fn read_at(&self, position: u64, max_bytes: usize) -> Result<Bytes> {
        let end = position.saturating_add(max_bytes as u64).min(self.size());
        let mut out = Vec::new();
        if position >= end {
            return Ok(Bytes::new());
        }
        for block in position / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            let frame = self.file.read_or_damage(block_position(block), FRAME_BYTES as usize)?;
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
        let preamble = self.file.read_or_damage(0, PREAMBLE_BYTES)?;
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

/// Opens a checkpoint without reading it. `None` if it has just been replaced.
pub(crate) fn open_checkpoint(
    segments: &Segments,
    saved: CheckpointInfo,
) -> Result<Option<Checkpoint>> {
    if let Some(file) = segments.dir.open(&saved.name(), Access::Read)? {
        return Ok(Some(Checkpoint { file, saved }));
    }
    segments.follow(true)?;
    match segments.state().layout.head.checkpoints.contains(&saved) {
        true => Err(Flaw::MISSING.in_file(&segments.dir.join(&saved.name()))),
        false => Ok(None),
    }
}

/// As [`open_checkpoint`], after checking all of it.
pub(crate) fn checked_checkpoint(
    segments: &Segments,
    saved: CheckpointInfo,
) -> Result<Option<Checkpoint>> {
    let checkpoint = open_checkpoint(segments, saved)?;
    checkpoint.iter().try_for_each(|checkpoint| checkpoint.verify(segments.id))?;
    Ok(checkpoint)
}

/// Whether a listed checkpoint is missing or fails its checksums.
pub(crate) fn is_checkpoint_damaged(segments: &Segments, saved: CheckpointInfo) -> Result<bool> {
    match checked_checkpoint(segments, saved) {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(true),
        checked => checked.map(|_| false),
    }
}

/// The newest checkpoint that is whole, as long as a replay from it gives the right state.
pub(crate) fn latest_checkpoint(segments: &Segments) -> Result<Option<Checkpoint>> {
    'anew: loop {
        let head = segments.current()?.layout.head.clone();
        let mut damage = None;
        for &saved in head.checkpoints.iter().rev() {
            if damage.is_some() && saved.offset < head.start().max(head.purged) {
                break;
            }
            match checked_checkpoint(segments, saved) {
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
