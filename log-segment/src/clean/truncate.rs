//! Drops the end of a local log. The log then goes on in a new epoch, so that readers, backups and
//! repairs can tell the entries that were removed from those that take their offsets.

use log_core::{Offset, Position};

use crate::format::{Edit, Producers, Role};
use crate::store::{Store, View};
use crate::write::Exclusive;
use crate::{Error, Result};

impl Store {
    /// With `discard`, checkpoints and cursors past `offset` go; otherwise they prevent the cut.
    pub fn truncate_from(&self, offset: Offset, discard: bool) -> Result<()> {
        self.writable()?;
        let _lock = self.lock_cursors()?;
        let mut log = self.exclusive_local()?;
        let end = log.tip.next_offset;
        if offset > end {
            return Err(Error::invalid(format!(
                "cannot truncate from {offset}: the log ends at {end}"
            )));
        }
        if offset == end {
            return Ok(());
        }
        let start = Position::new(log.fresh_epoch(), offset);
        let check = |view: &View| {
            view.check_not_gone(offset)?;
            let compacted = view.layout.head.cut_floor;
            if offset < compacted {
                return Err(Error::conflict(format!(
                    "cannot truncate from {offset}: compaction has dropped older entries in favour \
                     of those up to {compacted}"
                )));
            }
            match view.layout.newest_checkpoint() {
                Some(at) if at > offset && !discard => Err(in_the_way(offset, "a checkpoint", at)),
                _ => Ok(()),
            }
        };
        check(&self.view())?;
        self.clear_cursors_past(offset, discard)?;
        log.cut(offset, |view, edit: &mut Edit| {
            check(view)?;
            edit.head.checkpoints.retain(|saved| saved.offset <= offset);
            (edit.epochs, edit.head.role) = (view.layout.history.begin(start), Role::Local);
            Ok(())
        })
    }

    /// Drops all entries and checkpoints, and the cursors past `offset`, and goes on from there.
    pub fn restart_at(&self, offset: Offset) -> Result<()> {
        self.writable()?;
        if offset > Offset::MAX {
            return Err(Error::invalid(format!("no offset is larger than {}", Offset::MAX)));
        }
        let _lock = self.lock_cursors()?;
        let mut log = self.exclusive_local()?;
        self.clear_cursors_past(offset, true)?;
        let start = Position::new(log.fresh_epoch(), offset);
        log.restart(start, Producers::new(self.options.max_producers, offset), None, Role::Local)
    }

    fn exclusive_local(&self) -> Result<Exclusive<'_>> {
        let log = self.exclusive()?;
        if log.role == Role::Replica {
            return Err(Error::invalid(
                "a replica's entries are its group's, and cannot be taken back",
            ));
        }
        Ok(log)
    }

    fn clear_cursors_past(&self, offset: Offset, discard: bool) -> Result<()> {
        self.settle_cursors()?;
        let mut past = self.cursors()?;
        past.retain(|&(_, at)| at > offset);
        match past.first() {
            None => Ok(()),
            Some((name, at)) if !discard => {
                Err(in_the_way(offset, &format!("cursor {name:?}"), *at))
            }
            Some(_) => self.delete_cursors(past.iter().map(|(name, _)| name)),
        }
    }
}

fn in_the_way(offset: Offset, what: &str, at: Offset) -> Error {
    Error::conflict(format!(
        "cannot truncate from {offset}: {what} is at {at}; truncate with `discard` to remove it too"
    ))
}
