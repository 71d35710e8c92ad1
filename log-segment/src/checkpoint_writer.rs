//! Writes a checkpoint and installs it. The newest two are kept.

use std::io;

use log_core::{Offset, Position};

use crate::checkpoint::{BLOCK_BYTES, block_position, is_checkpoint_damaged};
use crate::files::NewFile;
use crate::format::{CheckpointInfo, Extension, FileKind, Put, put_frame};
use crate::segments::ReadLimit;
use crate::store::Store;
use crate::{Error, Result};

const KEPT: usize = 2;

/// Takes a checkpoint's bytes. Nothing is installed until [`Self::commit`].
#[derive(Debug)]
pub struct CheckpointWriter {
    store: Store,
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
    pub(crate) fn new(store: &Store, offset: Offset, is_incoming: bool) -> Result<Self> {
        let (segments, appender) = (&store.segments, store.appender()?);
        let (state, end) = (segments.state(), segments.next_offset());
        let position = (!is_incoming).then(|| state.layout.history.position_at(offset));
        if offset > if is_incoming { Offset::MAX } else { end } {
            let message = format!("no checkpoint can be taken at {offset}: the log ends at {end}");
            return Err(Error::invalid(message));
        }
        if !is_incoming {
            state.check_in_log(offset)?;
        }
        let purged = state.layout.head.purged;
        drop(state);
        let mut file = NewFile::create(&appender.writer_lock, Extension::Checkpoint, offset)?;
        file.write(0, &FileKind::Checkpoint.preamble(segments.id))?;
        Ok(Self {
            store: store.clone(),
            file,
            offset,
            position,
            purged,
            block: Vec::new(),
            blocks: 0,
        })
    }

    /// The offset: the state is that after every entry below it.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    fn write_block(&mut self) -> Result<()> {
        self.store.segments.check()?;
        let mut frame = Vec::with_capacity(self.block.len() + 24);
        put_frame(&mut frame, |out| {
            out.put(&[self.file.generation, self.blocks]);
            out.extend_from_slice(&self.block);
        });
        self.file.write(block_position(self.blocks), &frame)?;
        if self.blocks % 16 == 15 {
            let written = block_position(self.blocks - 15)..block_position(self.blocks + 1);
            self.file.file.raw.start_writeback(written);
        }
        self.blocks += 1;
        self.block.clear();
        Ok(())
    }

    /// Makes the file durable.
    pub(crate) fn finish(mut self) -> Result<(CheckpointInfo, NewFile)> {
        let length = self.blocks * BLOCK_BYTES + self.block.len() as u64;
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.file.make_durable()?;
        Ok((
            CheckpointInfo { offset: self.offset, generation: self.file.generation, length },
            self.file,
        ))
    }

    /// The damaged checkpoints at this offset or later, which one from another copy replaces.
    fn damaged_in_the_way(&self) -> Result<Vec<CheckpointInfo>> {
        let (segments, mut damaged) = (&*self.store.segments, Vec::new());
        let listed = segments.state().layout.head.checkpoints.clone();
        for saved in listed.into_iter().filter(|saved| saved.offset >= self.offset) {
            if self.position.is_none() && is_checkpoint_damaged(segments, saved)? {
                damaged.push(saved);
            }
        }
        Ok(damaged)
    }

    /// Installs the checkpoint, atomically and durably. Its offset must be committed, and no lower
    /// than that of the newest checkpoint.
    pub fn commit(self) -> Result<()> {
        let (store, Self { position, offset, purged, .. }) = (self.store.clone(), &self);
        let (position, offset, purged) = (*position, *offset, *purged);
        if offset > store.segments.high_watermark() {
            store.appender()?.sync()?;
        }
        let replaced = self.damaged_in_the_way()?;
        let (saved, file) = self.finish()?;
        store.appender()?.manifest.commit(|state, edit| {
            state.check_in_log(offset)?;
            let stands = |position| {
                offset <= state.end(ReadLimit::Committed)
                    && state.layout.history.position_at(offset) == position
            };
            if !position.is_none_or(stands) {
                let message =
                    format!("the entries below {offset} are not committed, or were truncated");
                return Err(Error::conflict(message));
            }
            // Compaction has relied on a restart from the newest checkpoint, and not from below it.
            let goes_back = state.layout.newest_checkpoint() > Some(offset);
            if state.layout.head.purged > if goes_back { offset } else { purged.max(offset) } {
                let message = format!(
                    "compaction has dropped tombstones after {offset}: take a later checkpoint"
                );
                return Err(Error::conflict(message));
            }
            let kept = &mut edit.head.checkpoints;
            kept.retain(|saved| !replaced.contains(saved));
            if let Some(newest) = kept.last().map(|it| it.offset).filter(|&newest| newest > offset)
            {
                return Err(Error::conflict(format!("there is a later checkpoint, at {newest}")));
            }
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
