//! Hands out batches as they are stored, for other copies of the log and for remote readers.

use std::ops::Range;

use log_core::{EncodedBatch, FormatError, Offset};

use super::seek::seek;
use crate::format::Segment;
use crate::segments::{ReadLimit, Segments, Step, damaged_entries};
use crate::{Error, ErrorKind, Result};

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
            let inflates = segments.options.plain_batches && header.format() == 2;
            let bytes = header.length as usize + if inflates { header.inflated_bytes() } else { 0 };
            if !out.is_empty() && out.len() + bytes > max_bytes {
                return Ok(());
            }
            let batch =
                walk.batch(header)?.map_err(|damaged| segments.report_damage(&segment, damaged))?;
            let mut plain = Vec::new();
            let batch =
                if inflates { in_format_1(segments, &segment, &batch, &mut plain)? } else { batch };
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

fn in_format_1<'a>(
    segments: &Segments,
    segment: &Segment,
    batch: &EncodedBatch<'a>,
    scratch: &'a mut Vec<u8>,
) -> Result<EncodedBatch<'a>> {
    let plain = batch.inflate(segments.id, scratch);
    let plain = plain.map_err(|flaw| segments.report_flaw(segment, batch.header(), flaw))?;
    match plain.entries().flatten().find(|(_, entry)| !entry.fits_format_1()) {
        None => Ok(plain),
        Some((offset, _)) => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "the entry at offset {offset} has a null that format 1 cannot hold, and this log \
                 is sent only in that: read its directory, or copy it into a topic"
            ),
        )),
    }
}
