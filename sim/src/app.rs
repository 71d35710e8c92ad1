//! The application on each node: it reads every entry as soon as the mark passes it, keeps the
//! newest value of each key, and writes checkpoints. All that it reads goes past the checkers.

use std::io::{Read, Write};

use log_core::Offset;
use log_segment::{Error, ErrorKind, Log};

use crate::check::{self, honest, ordered};
use crate::ledger::{KEYS, Ledger, State};
use crate::setup::Setup;

/// Pads a checkpoint, so that sending one takes several messages.
const PADDING: usize = 2500;

#[derive(Debug, Default)]
pub(crate) struct App {
    pub state: State,
    /// The next entry to apply.
    pub next: u64,
    checkpointed: u64,
}

impl App {
    /// Starts from the newest checkpoint, or from nothing.
    pub fn restore(log: &Log) -> Result<Self, Error> {
        let Some(checkpoint) = log.latest_checkpoint()? else { return Ok(Self::default()) };
        let mut bytes = Vec::new();
        checkpoint.reader().read_to_end(&mut bytes).map_err(Error::from)?;
        let (state, padding) = postcard::take_from_bytes(&bytes).expect("Honest: a bad checkpoint");
        assert!(padding == [KEYS as u8; PADDING], "Honest: a checkpoint came back changed");
        let next = checkpoint.offset().0;
        Ok(Self { state, next, checkpointed: next })
    }

    /// Applies the entries up to the mark, or up to an error.
    pub fn apply(
        &mut self,
        node: u64,
        log: &Log,
        ledger: &mut Ledger,
        setup: &Setup,
    ) -> Result<(), Error> {
        let (first, mark) = (log.first_offset().0, log.high_watermark().0);
        if self.next < first {
            if setup.checkpoint_every.is_some() {
                return Err(Error::new(ErrorKind::Gone, "the log starts after the checkpoint"));
            }
            self.next = first;
        }
        if self.next >= mark {
            return Ok(());
        }
        let compacts = setup.config.compaction.is_some();
        for entry in log.read(self.next..mark)? {
            let entry = entry?;
            let offset = entry.offset().0;
            ordered::reader_moves_forward(node, self.next, offset);
            let (id, index) = honest::entry_is_as_written(ledger, node, &entry);
            check::place(ledger, id, offset.wrapping_sub(index as u64));
            (self.next..offset).for_each(|o| honest::gap_is_compacted(ledger, node, o, compacts));
            ledger.batches[id.0].items[index].apply(&mut self.state, offset);
            self.next = offset + 1;
        }
        (self.next..mark).for_each(|o| honest::gap_is_compacted(ledger, node, o, compacts));
        self.next = mark;
        Ok(())
    }

    pub fn checkpoint(&mut self, log: &Log, every: u64) -> Result<(), Error> {
        if self.next < self.checkpointed + every {
            return Ok(());
        }
        self.checkpointed = self.next;
        let mut bytes = postcard::to_stdvec(&self.state).expect("a state encodes");
        bytes.extend([KEYS as u8; PADDING]);
        let mut writer = log.checkpoint(Offset(self.next))?;
        writer.write_all(&bytes).map_err(Error::from)?;
        writer.commit()
    }
}
