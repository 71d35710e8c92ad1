//! How a walk reads a pack. Its positions are those that the batches would have in a plain segment,
//! and its window holds the batches of one block. So no user of a walk needs to tell the two apart.

use std::ops::Range;
use std::sync::Arc;

use log_core::{Block, FormatError};

use super::Walk;
use crate::format::{Flaw, PackBlock};
use crate::pack::{Pack, batches_of, cause, inflate};
use crate::{Damage, Error, Result};

impl Walk {
    /// The index of a packed segment. `None` if no block of the file can be found.
    pub fn pack(&mut self) -> Result<Option<Arc<Pack>>> {
        if let Some(known) = self.pack.clone().or_else(|| self.open.pack.get().cloned()) {
            return Ok(Some(self.pack.insert(known).clone()));
        }
        let (open, segment, id) = (self.open.clone(), self.segment, self.id);
        let found =
            Pack::salvage(open.path.clone(), segment.packed_bytes, |at| self.read_file(at))?;
        let is_this = |pack: &Pack| {
            (pack.id(), pack.index.generation, pack.index.start)
                == (id, segment.generation, segment.start())
        };
        self.pack = found.filter(is_this).map(Arc::new);
        // An error of the disk may pass, so the next walk looks for the index again.
        if let Some(pack) = self.pack.clone().filter(|pack| !pack.was_scanned) {
            let _ = open.pack.set(pack);
        }
        Ok(self.pack.clone())
    }

    /// The damage to a pack's index, which costs no entry.
    pub fn index_damage(&mut self) -> Result<Option<Damage>> {
        let is_lost = self.segment.is_packed() && self.pack()?.is_some_and(|it| it.was_scanned);
        let nothing = self.segment.first_offset..self.segment.first_offset;
        Ok(is_lost.then(|| self.damage(nothing, "its index is cut short or fails its checksum")))
    }

    pub(super) fn read_file(&mut self, at: Range<u64>) -> Result<Vec<u8>> {
        self.read_bytes(at.start, (at.end - at.start) as usize)
    }

    fn is_loaded(&self, position: u64) -> bool {
        (self.window_start..self.window_start + self.window.len() as u64).contains(&position)
    }

    fn block_here(&mut self) -> Result<Option<PackBlock>> {
        Ok(self.pack()?.and_then(|pack| pack.block_around(self.at).cloned()))
    }

    fn inflate(&mut self, at: &PackBlock) -> Result<Result<Block, FormatError>> {
        let block = inflate(at, self.read_file(at.stored.clone())?);
        block.as_ref().map_or_else(|&flaw| self.refuse_newer(flaw), |_| Ok(()))?;
        Ok(block)
    }

    /// Makes the window that of the block around `position`, or empty if that cannot be read.
    pub(super) fn read_block(&mut self, position: u64) -> Result<()> {
        // No batch reaches past its block, though the room for a header may.
        if self.is_loaded(position) {
            return Ok(());
        }
        (self.window, self.window_start) = (Arc::default(), position);
        if let Some(at) = self.block_here()?.filter(|it| it.positions.contains(&position)) {
            let block = self.inflate(&at)?;
            self.set_window(&at, block.as_ref().map_err(|&flaw| flaw));
        }
        Ok(())
    }

    fn set_window(&mut self, at: &PackBlock, block: Result<&Block, FormatError>) {
        match block.and_then(|block| batches_of(self.id, at, block)) {
            Ok(batches) => {
                (self.window, self.window_start) = (Arc::new(batches.into()), at.positions.start);
            }
            Err(flaw) => self.block_flaw = flaw,
        }
    }

    /// Moves past the block that cannot be read. If it cannot even be found, nothing after it can.
    pub(super) fn skip_block(&mut self) -> Result<Damage> {
        let (from, block, end) = (self.at.offset, self.block_here()?, self.segment.end());
        self.at =
            block.as_ref().map(PackBlock::end).filter(|it| it.offset < end.offset).unwrap_or(end);
        let cause = match (&self.open.file, block) {
            (None, _) => Flaw::MISSING_CAUSE.to_owned(),
            (_, None) => "the file is shorter than it was written, or is another".to_owned(),
            (_, Some(block)) => cause(&block, self.block_flaw),
        };
        Ok(self.damage(from..self.at.offset, cause))
    }

    /// Gives `take` the block that starts here, and moves past it if that makes something of it.
    /// Otherwise the next step goes on as usual. It spares a replay the making of batches.
    pub fn take_block<T>(
        &mut self,
        take: impl FnOnce(&PackBlock, Block) -> Result<T, Block>,
    ) -> Result<Option<T>, Error> {
        let (here, end) = (self.at, self.segment.next_offset);
        if self.is_loaded(here.position) {
            return Ok(None);
        }
        let Some(at) = self.block_here()?.filter(|it| it.start() == here && it.offsets.end <= end)
        else {
            return Ok(None);
        };
        let Ok(block) = self.inflate(&at)? else { return Ok(None) };
        match take(&at, block) {
            Ok(taken) => {
                self.at = at.end();
                return Ok(Some(taken));
            }
            Err(block) => self.set_window(&at, Ok(&block)),
        }
        Ok(None)
    }
}
