//! Hands out batches as they are stored, for other copies of the log and for remote readers.

use std::ops::Range;

use bytes::Bytes;
use log_core::{BatchHeader, EncodedBatch, FormatError, Offset};

use super::seek::{read_mode, seek};
use crate::format::Segment;
use crate::options::ReadMode;
use crate::segments::{ReadLimit, Segments, Step, damaged_entries};
use crate::{Error, ErrorKind, Result};

/// For less than this, a copy costs little.
const LONG_READ: usize = 256 << 10;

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

/// Intact batches from the start of `offsets` on, in the buffer that they were read to. That spares a
/// long replay a copy. `None` leaves the work to [`copy_batches`], which also reports damage.
pub(crate) fn batches_in_place(
    segments: &Segments,
    offsets: Range<Offset>,
    max_bytes: usize,
) -> Result<Option<Bytes>> {
    // A reader of the tail is not made to seek twice.
    let is_long =
        max_bytes >= LONG_READ && read_mode(segments, ReadLimit::Durable) != ReadMode::Map;
    let is_far_behind = || {
        let segment = segments.state().segment(offsets.start, ReadLimit::Durable);
        !segment.is_packed() && segment.bytes_from(offsets.start) >= max_bytes as u64
    };
    if offsets.is_empty() || segments.options.plain_batches || !is_long || !is_far_behind() {
        return Ok(None);
    }
    let mut walk = seek(segments, offsets.start, ReadLimit::Durable)?;
    let Some(run) = walk.read_run(max_bytes)? else { return Ok(None) };
    let mut taken = 0;
    while walk.at.offset < offsets.end
        && taken + BatchHeader::MAX_BYTES <= run.len()
        && let Ok(header) = walk.peek()?
        && taken + header.length as usize <= run.len()
    {
        walk.pass(&header);
        if !walk.batch(header)?.is_ok_and(|batch| batch.is_intact()) {
            break;
        }
        taken += header.length as usize;
    }
    Ok((taken > 0).then(|| run.slice(..taken)))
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
