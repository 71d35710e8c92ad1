//! Gets the appender of a log that has just been recovered ready for appends.

use super::Appender;
use crate::format::{Lease, LogKind};
use crate::options::ReadMode;
use crate::read::load_active_index;
use crate::segments::Walk;
use crate::{Error, Result};

impl Appender {
    /// Loads the index and the producers of the active segment, and starts a new segment if that
    /// one cannot be appended to. A local log that is opened as a replica becomes one, and
    /// a new setting of compression is stored. `lease` takes the place of any that it has.
    pub fn resume(&self, kind: LogKind, lease: Option<Lease>) -> Result<()> {
        let (segments, mut log) = (&*self.segments, self.exclusive()?);
        let queue = log.queue_mut();
        let open = queue.open.clone().ok_or_else(Error::closed)?;
        let mut walk = Walk::new(open.clone(), queue.tail, segments.id, ReadMode::Pread);
        let header = walk.producers(segments.options.max_producers)?;
        let (index, producers, was_behind) = load_active_index(segments, &mut walk)?;
        open.index.write().index = Some(index);
        *queue.producers.lock() = producers;
        queue.has_stale_index = was_behind;
        if let (Err(damage), Some(_)) = (&header, &open.file) {
            segments.report_damage(&queue.tail, damage.clone());
        }
        // Nothing is appended to a file that is missing, short or not ours.
        let is_whole = open.file.as_ref().map_or(Ok(0), |file| file.size())? >= queue.tail.bytes;
        if header.is_err() || !is_whole {
            queue.open = None;
            log.roll()?;
        }
        // The segment has all its records by now. One that is still on its way to the journal must
        // never be replayed over what is appended from here on.
        if segments.state().layout.head.lease != lease {
            log.set_lease(lease)?;
        }
        if kind == LogKind::Replica && log.kind() != kind {
            log.amend(|_, edit| {
                edit.head.kind = kind;
                Ok(())
            })?;
        }
        let compression = segments.options.compression.unwrap_or_default();
        if segments.state().layout.head.compression != compression {
            log.amend(|_, edit| {
                edit.head.compression = compression;
                Ok(())
            })?;
        }
        Ok(())
    }
}
