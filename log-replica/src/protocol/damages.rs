//! What is known to be wrong with this replica's files.

use log_core::Offset;
use log_segment::{Damage, Error};

use super::storage::Storage;

#[derive(Default)]
pub(super) struct Damages {
    segments: Vec<Damage>,
    lost_below: Offset,
    checkpoint: Option<Offset>,
}

impl Damages {
    /// The damage to segments, as of the last [`Self::refresh`].
    pub fn segments(&self) -> &[Damage] {
        &self.segments
    }

    /// Takes in what reads, scrubs and repairs have found or mended since the last call.
    pub fn refresh(&mut self, log: &dyn Storage) {
        let known = std::mem::replace(&mut self.segments, log.damage());
        for damage in self.segments.iter().filter(|damage| !known.contains(damage)) {
            tracing::warn!(%damage, "found damage");
        }
    }

    /// Damage below this offset cannot be repaired, because every peer has trimmed it away.
    pub fn lost_below(&self) -> Offset {
        self.lost_below
    }

    pub fn give_up_below(&mut self, offset: Offset) {
        self.lost_below = offset;
    }

    /// The offset of the newest checkpoint, if that is damaged.
    pub fn checkpoint(&self) -> Option<Offset> {
        self.checkpoint
    }

    pub fn on_checkpoint_checked(&mut self, result: Result<Option<Offset>, Error>) {
        match result {
            Ok(damaged) => {
                if let Some(offset) = damaged.filter(|_| damaged != self.checkpoint) {
                    tracing::warn!("the checkpoint at {offset} is damaged");
                }
                self.checkpoint = damaged;
            }
            Err(error) => tracing::warn!(%error, "cannot check the checkpoint"),
        }
    }

    /// Takes the offset of the newest checkpoint. One above the damaged one has taken its place.
    pub fn on_newest_checkpoint(&mut self, offset: Option<Offset>) {
        self.checkpoint.take_if(|damaged| offset > Some(*damaged));
    }

    pub fn on_snapshot_installed(&mut self) {
        self.checkpoint = None;
    }
}
