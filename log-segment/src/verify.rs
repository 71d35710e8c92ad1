//! Reads everything back and checks it, going on past damage to find all of it.

use log_core::{FormatError, Offset};

use crate::bucket::check_evicted;
use crate::checkpoint::checked_checkpoint;
use crate::cursors::Cursors;
use crate::options::ReadMode;
use crate::read::seek_with;
use crate::segments::{ReadLimit, Segments, Step, damaged_entries};
use crate::{Damage, ErrorKind, Result};

/// What a verify found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Verified {
    /// How many entries passed their checksums.
    pub entries: u64,
    /// How many bytes of segments were checked. A pack counts as the segment that it was.
    pub bytes: u64,
    /// The remains of an unacknowledged write past the end of the log. That is no damage.
    pub torn_bytes: u64,
    /// All the damage. The log is whole if there is none.
    pub damage: Vec<Damage>,
}

impl Verified {
    fn add(&mut self, damage: Damage) {
        match self.damage.last_mut() {
            Some(last) if last.file == damage.file && last.offsets.end == damage.offsets.start => {
                // Damage to entries says more than damage to the file's header.
                if last.offsets.is_empty() {
                    last.cause = damage.cause;
                }
                last.offsets.end = damage.offsets.end;
            }
            _ => self.damage.push(damage),
        }
    }

    /// Records the outcome of checking something other than a segment.
    fn add_outcome<T>(&mut self, outcome: Result<T>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        self.damage.push(error.damage().cloned().ok_or(error)?);
        Ok(())
    }
}

pub(crate) fn verify(segments: &Segments) -> Result<Verified> {
    let (mut report, start) = (Verified::default(), segments.current()?.start());
    let mut next = start;
    while next < segments.first_offset() {
        next = check_evicted(segments, next, &mut report)?;
        let all = u128::from(report.bytes) * u128::from(segments.high_watermark() - start);
        segments.options.progress.report(report.bytes, (all / u128::from(next - start)) as u64);
    }
    if segments.mirror.is_some() { Ok(report) } else { add_directory(segments, report) }
}

/// As [`verify`], without what only the bucket has.
pub(crate) fn verify_directory(segments: &Segments) -> Result<Verified> {
    add_directory(segments, Verified::default())
}

fn add_directory(segments: &Segments, mut report: Verified) -> Result<Verified> {
    let state = segments.current()?;
    let total = report.bytes + state.layout.segments.iter().map(|it| it.bytes).sum::<u64>();
    let (end, checkpoints) = (state.end(ReadLimit::Durable), state.layout.head.checkpoints.clone());
    drop(state);
    report.torn_bytes = segments.torn_bytes;
    let mut next = Some(Offset(0));
    // A log that grows faster than it is checked is checked as far as it reached at first.
    while let Some(from) = next.filter(|&from| from <= end) {
        next = scrub(segments, from, 16 << 20, &mut report)?;
        segments.options.progress.report(report.bytes, total);
    }
    for saved in checkpoints {
        report.add_outcome(checked_checkpoint(segments, saved))?;
    }
    for name in Cursors(segments).names()? {
        report.add_outcome(Cursors(segments).offset(&name))?;
    }
    Ok(report)
}

/// Checks about `max_bytes` of one segment from `from` on, and says where to go on.
pub(crate) fn scrub(
    segments: &Segments,
    from: Offset,
    max_bytes: u64,
    report: &mut Verified,
) -> Result<Option<Offset>> {
    segments.check()?;
    let first_offset = segments.first_offset();
    let from = from.max(first_offset);
    let sought = match seek_with(segments, from, ReadLimit::Durable, ReadMode::Pread) {
        Err(error) if error.kind() == ErrorKind::Gone => return Ok(Some(from)),
        sought => sought?,
    };
    // An open file can still be read after it has been deleted or replaced.
    let Some(mut walk) = segments.walk_afresh(&sought.segment)? else { return Ok(Some(from)) };
    let (segment, start) = (sought.segment, sought.at.position);
    walk.at = sought.at;
    let mut found = Vec::new();
    if from == segment.first_offset.max(first_offset) {
        found.extend(walk.producers(segments.options.max_producers)?.err());
        found.extend(walk.index_damage()?);
        report.bytes += segment.header_bytes;
    }
    while walk.at.position - start < max_bytes.max(1) {
        let header = match walk.step()? {
            Step::End => break,
            Step::Damaged(damage) => {
                found.push(damage);
                continue;
            }
            Step::Batch(header) => header,
        };
        match walk.batch(header)? {
            Err(damage) => found.push(damage),
            Ok(batch) if header.format() == 2 => {
                let mut entries = 0;
                let count = |offset, _| entries += u64::from(offset >= from);
                match batch.inflate_entries(&mut Vec::new(), count) {
                    Ok(()) => report.entries += entries,
                    Err(flaw) => {
                        walk.refuse_newer(flaw)?;
                        found.push(walk.damage(header.first_offset..header.next_offset(), flaw));
                    }
                }
            }
            Ok(batch) => {
                let mut runs = damaged_entries(&batch);
                runs.retain(|run| run.end > from);
                let count =
                    |start: Offset, end| batch.index_of(end) - batch.index_of(start.max(from));
                let broken: u32 = runs.iter().map(|run| count(run.start, run.end)).sum();
                report.entries += u64::from(count(from, header.next_offset()) - broken);
                found.extend(
                    runs.into_iter().map(|run| walk.damage(run, FormatError::EntryChecksum)),
                );
            }
        }
    }
    report.bytes += walk.at.position - start;
    for mut damage in found {
        if segments.report_damage(&segment, damage.clone()).kind() == ErrorKind::Gone {
            continue;
        }
        damage.offsets = damage.offsets.start.max(from)..damage.offsets.end.max(from);
        report.add(damage);
    }
    let is_last = segments.state().layout.active().generation == segment.generation;
    Ok((!is_last || walk.at.offset < segment.next_offset).then_some(walk.at.offset))
}
