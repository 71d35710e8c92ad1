//! What follows a position in the log, for another replica: batches, and a marker for each epoch.

use bytes::Bytes;
use log_core::{BatchHeader, Position};

use super::Want;
use crate::store::{Reach, Store};
use crate::{Error, Result};

impl Store {
    pub fn read_encoded(&self, after: Position, max_bytes: usize) -> Result<Bytes> {
        self.read_after(after, max_bytes, true).map(Option::unwrap_or_default)
    }

    /// As [`Self::read_encoded`], as far as memory has the batches. `None` if it lacks the first.
    pub fn read_recent(&self, after: Position, max_bytes: usize) -> Option<Bytes> {
        self.read_after(after, max_bytes, false).ok().flatten()
    }

    fn read_after(
        &self,
        after: Position,
        max_bytes: usize,
        use_disk: bool,
    ) -> Result<Option<Bytes>> {
        loop {
            let mut reached = after;
            let batches = self.read_following(&mut reached, max_bytes, use_disk)?;
            // After a cut meanwhile, they may be from another history.
            let (view, end) = (self.view(), self.next_offset.get());
            if [after, reached].iter().all(|&position| view.layout.history.contains(position, end))
            {
                return Ok(batches);
            }
        }
    }

    /// Moves `after` past what it returns.
    fn read_following(
        &self,
        after: &mut Position,
        max_bytes: usize,
        use_disk: bool,
    ) -> Result<Option<Bytes>> {
        let mut out = Vec::new();
        while out.len() < max_bytes.max(1) {
            let (view, end) = (self.current()?, self.next_offset.get());
            let checked = view.check_not_gone(after.offset).and_then(|()| {
                let message = || format!("this log has not passed through {after}");
                view.layout
                    .history
                    .contains(*after, end)
                    .then_some(())
                    .ok_or_else(|| Error::conflict(message()))
            });
            let next_epoch = view.layout.history.after(after.epoch);
            drop(view);
            let offsets = after.offset..next_epoch.map_or(end, |start| start.offset);
            match (checked, next_epoch) {
                (Err(error), _) if out.is_empty() => return Err(error),
                (Ok(()), Some(start)) if offsets.is_empty() => {
                    BatchHeader::marker(start).encode(self.id, &mut out);
                    *after = start;
                    continue;
                }
                (Ok(()), _) if !offsets.is_empty() => {}
                _ => break,
            }
            // Memory may still hold a value that compaction has dropped, and whose tombstone is gone.
            let is_uncompacted = offsets.start >= self.view().layout.head.cut_floor;
            let recent = self.writer.as_ref().filter(|_| is_uncompacted).and_then(|writer| {
                writer.recent.lock().get(offsets.clone(), max_bytes.saturating_sub(out.len()))
            });
            after.offset = match recent {
                // The usual answer to a follower that keeps up is one batch, which needs no copy.
                Some((mut batches, end))
                    if out.is_empty() && batches.len() == 1 && next_epoch.is_none() =>
                {
                    after.offset = end;
                    return Ok(Some(batches.remove(0)));
                }
                Some((batches, end)) => {
                    let bytes = batches.iter().map(Bytes::len).sum::<usize>();
                    if !out.is_empty() && out.len() + bytes > max_bytes {
                        break;
                    }
                    out.reserve(bytes);
                    batches.iter().for_each(|batch| out.extend_from_slice(batch));
                    end
                }
                None if !use_disk => return Ok((!out.is_empty()).then(|| out.into())),
                None => {
                    if self.view().end(Reach::Written) <= offsets.start {
                        self.write_out()?;
                    }
                    self.copy_batches(offsets.clone(), Want::Replicating, max_bytes, &mut out)?
                }
            };
            if after.offset < offsets.end {
                break;
            }
        }
        Ok(Some(out.into()))
    }
}
