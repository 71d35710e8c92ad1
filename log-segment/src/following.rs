//! What follows a position in the log, for another replica: batches, and a marker for each epoch.

use bytes::Bytes;
use log_core::{BatchHeader, Position};

use crate::read::{Purpose, copy_batches};
use crate::segments::ReadLimit;
use crate::write::Appender;
use crate::{Error, Result};

pub(crate) fn read_encoded(
    appender: &Appender,
    after: Position,
    max_bytes: usize,
) -> Result<Bytes> {
    read_after(appender, after, max_bytes, true).map(Option::unwrap_or_default)
}

/// As [`read_encoded`], as far as memory has the batches. `None` if it lacks the first.
pub(crate) fn read_recent(appender: &Appender, after: Position, max_bytes: usize) -> Option<Bytes> {
    read_after(appender, after, max_bytes, false).ok().flatten()
}

fn read_after(
    appender: &Appender,
    after: Position,
    max_bytes: usize,
    use_disk: bool,
) -> Result<Option<Bytes>> {
    loop {
        let mut reached = after;
        let batches = read_following(appender, &mut reached, max_bytes, use_disk)?;
        // After a cut meanwhile, they may be from another history.
        let (state, end) = (appender.segments.state(), appender.segments.next_offset());
        if [after, reached].iter().all(|&position| state.layout.history.contains(position, end)) {
            return Ok(batches);
        }
    }
}

/// Moves `after` past what it returns.
fn read_following(
    appender: &Appender,
    after: &mut Position,
    max_bytes: usize,
    use_disk: bool,
) -> Result<Option<Bytes>> {
    let mut out = Vec::new();
    while out.len() < max_bytes.max(1) {
        let (state, end) = (appender.segments.current()?, appender.segments.next_offset());
        let checked = state.check_not_gone(after.offset).and_then(|()| {
            let message = || format!("this log has not passed through {after}");
            state
                .layout
                .history
                .contains(*after, end)
                .then_some(())
                .ok_or_else(|| Error::conflict(message()))
        });
        let next_epoch = state.layout.history.after(after.epoch);
        drop(state);
        let offsets = after.offset..next_epoch.map_or(end, |start| start.offset);
        match (checked, next_epoch) {
            (Err(error), _) if out.is_empty() => return Err(error),
            (Ok(()), Some(start)) if offsets.is_empty() => {
                BatchHeader::marker(start).encode(appender.segments.id, &mut out);
                *after = start;
                continue;
            }
            (Ok(()), _) if !offsets.is_empty() => {}
            _ => break,
        }
        // Memory may still hold a value that compaction has dropped, and whose tombstone is gone.
        let is_uncompacted = offsets.start >= appender.segments.state().layout.head.cut_floor;
        let recent = is_uncompacted
            .then(|| appender.cached_batches(offsets.clone(), max_bytes.saturating_sub(out.len())))
            .flatten();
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
                if appender.segments.state().end(ReadLimit::Written) <= offsets.start {
                    appender.write_out()?;
                }
                copy_batches(
                    &appender.segments,
                    offsets.clone(),
                    Purpose::Replicating,
                    max_bytes,
                    &mut out,
                )?
            }
        };
        if after.offset < offsets.end {
            break;
        }
    }
    Ok(Some(out.into()))
}
