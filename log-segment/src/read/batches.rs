//! Hands out batches as they are stored, for other copies of the log and for remote readers.

use std::ops::Range;

use log_core::{FormatError, Offset};

use super::seek::seek;
use crate::segments::{ReadLimit, Segments, Step, damaged_entries};
use crate::{Error, Result};

/// Who the batches are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Committed batches, whole.
    Reading,
    /// All that is written, starting exactly at the offset asked for.
    Replicating,
    /// Durable batches, even with damaged entries: the others may be just what is needed.
    Repairing,
}

/// Adds the batches that cover `offsets` to `out`, until it holds `max_bytes` or damage comes
/// next, and says how far it got. It adds at least one to an empty `out`, or fails.
pub(crate) fn copy_batches(
    segments: &Segments,
    offsets: Range<Offset>,
    purpose: Purpose,
    max_bytes: usize,
    out: &mut Vec<u8>,
) -> Result<Offset> {
    let mut next = offsets.start;
    match copy_from(segments, &mut next, offsets.end, purpose, max_bytes, out) {
        Err(error) if out.is_empty() => Err(error),
        _ => Ok(next),
    }
}

fn copy_from(
    segments: &Segments,
    next: &mut Offset,
    end: Offset,
    purpose: Purpose,
    max_bytes: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    let read_limit =
        if purpose == Purpose::Replicating { ReadLimit::Written } else { ReadLimit::Durable };
    while *next < end {
        let mut walk = seek(segments, *next, read_limit)?;
        let (segment, path) = (walk.segment, walk.open.clone());
        let damage = |offsets, flaw: FormatError| -> Error {
            segments.report_damage(&segment, crate::Damage::new(&path.path, offsets, flaw))
        };
        if *next >= segment.next_offset {
            break;
        }
        out.reserve(
            max_bytes.saturating_sub(out.len()).min((segment.bytes - walk.at.position) as usize),
        );
        while *next < end {
            let header = match walk.step()? {
                Step::End => break,
                Step::Damaged(damaged) => return Err(segments.report_damage(&segment, damaged)),
                Step::Batch(header) => header,
            };
            if !out.is_empty() && out.len() + header.length as usize > max_bytes {
                return Ok(());
            }
            let batch =
                walk.batch(header)?.map_err(|damaged| segments.report_damage(&segment, damaged))?;
            let wanted = *next..header.next_offset();
            let broken = damaged_entries(&batch).into_iter().rfind(|run| run.end > *next);
            let broken = broken.map(|run| damage(run, FormatError::EntryChecksum));
            match (purpose, broken) {
                (Purpose::Reading | Purpose::Replicating, Some(error)) => return Err(error),
                (Purpose::Replicating, _) if header.first_offset < *next => {
                    let clipped = batch.rewrite(wanted.clone(), |_| true, segments.id, out);
                    clipped.map_err(|flaw| damage(wanted.clone(), flaw))?;
                }
                _ => out.extend_from_slice(batch.as_bytes()),
            }
            *next = wanted.end;
        }
    }
    Ok(())
}
