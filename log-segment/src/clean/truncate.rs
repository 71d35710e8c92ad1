//! Drops the end of a local log. The log then goes on in a new epoch, so that readers, backups and
//! repairs can tell the entries that were removed from those that take their offsets.

use log_core::{Offset, Position};

use crate::cursors::Cursors;
use crate::format::{Edit, LogKind};
use crate::segments::LogState;
use crate::source::Start;
use crate::write::{Appender, Exclusive};
use crate::{Error, Result};

/// With `discard`, checkpoints and cursors past `offset` go; otherwise they prevent the cut.
pub(crate) fn truncate_from(appender: &Appender, offset: Offset, discard: bool) -> Result<()> {
    appender.check_writable()?;
    let _lock = Cursors(&appender.segments).lock()?;
    let mut log = exclusive_local(appender)?;
    let end = log.next_offset();
    if offset > end {
        return Err(Error::invalid(format!(
            "cannot truncate from {offset}: the log ends at {end}"
        )));
    }
    if offset == end {
        return Ok(());
    }
    let start = Position::new(log.next_local_epoch(), offset);
    let check = |state: &LogState| {
        state.check_not_gone(offset)?;
        let compacted = state.layout.head.cut_floor;
        if offset < compacted {
            return Err(Error::conflict(format!(
                "cannot truncate from {offset}: compaction has dropped older entries in favour \
                 of those up to {compacted}"
            )));
        }
        match state.layout.newest_checkpoint() {
            Some(at) if at > offset && !discard => Err(in_the_way(offset, "a checkpoint", at)),
            _ => Ok(()),
        }
    };
    check(&appender.segments.state())?;
    clear_cursors_past(appender, offset, discard)?;
    log.cut(offset, |state, edit: &mut Edit| {
        check(state)?;
        edit.head.checkpoints.retain(|saved| saved.offset <= offset);
        (edit.epochs, edit.head.kind) = (state.layout.history.begin(start), LogKind::Local);
        Ok(())
    })
}

/// Drops all entries and checkpoints, and the cursors past `offset`, and goes on from there.
pub(crate) fn restart_at(appender: &Appender, offset: Offset) -> Result<()> {
    appender.check_writable()?;
    if offset > Offset::MAX {
        return Err(Error::invalid(format!("no offset is larger than {}", Offset::MAX)));
    }
    let _lock = Cursors(&appender.segments).lock()?;
    let mut log = exclusive_local(appender)?;
    clear_cursors_past(appender, offset, true)?;
    let start = Start::at(Position::new(log.next_local_epoch(), offset));
    log.restart(&start, None, LogKind::Local)
}

fn exclusive_local(appender: &Appender) -> Result<Exclusive<'_>> {
    let log = appender.exclusive()?;
    if log.kind() == LogKind::Replica {
        return Err(Error::invalid(
            "a replica's entries are its cluster's, and cannot be taken back",
        ));
    }
    Ok(log)
}

fn clear_cursors_past(appender: &Appender, offset: Offset, discard: bool) -> Result<()> {
    Cursors(&appender.segments).settle()?;
    let mut past = Cursors(&appender.segments).all()?;
    past.retain(|&(_, at)| at > offset);
    match past.first() {
        None => Ok(()),
        Some((name, at)) if !discard => Err(in_the_way(offset, &format!("cursor {name:?}"), *at)),
        Some(_) => Cursors(&appender.segments).delete(past.iter().map(|(name, _)| name)),
    }
}

fn in_the_way(offset: Offset, what: &str, at: Offset) -> Error {
    Error::conflict(format!(
        "cannot truncate from {offset}: {what} is at {at}; truncate with `discard` to remove it too"
    ))
}
