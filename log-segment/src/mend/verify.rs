//! Reads everything back and checks it, going on past damage to find all of it.

use log_core::{FormatError, Offset};

use crate::read::{Step, damaged_entries};
use crate::store::{Reach, Store};
use crate::{Damage, ErrorKind, ReadMode, Result};

/// What a verify found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Verified {
    /// How many entries passed their checksums.
    pub entries: u64,
    /// How many bytes of segments were checked.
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

impl Store {
    pub fn verify(&self) -> Result<Verified> {
        let view = self.current()?;
        let total = view.layout.segments.iter().map(|segment| segment.bytes).sum();
        let (end, checkpoints) = (view.end(Reach::Durable), view.layout.head.checkpoints.clone());
        drop(view);
        let mut report = Verified { torn_bytes: self.torn_bytes, ..Verified::default() };
        let mut next = Some(Offset(0));
        // A log that grows faster than it is checked is checked as far as it reached at first.
        while let Some(from) = next.filter(|&from| from <= end) {
            next = self.scrub(from, 16 << 20, &mut report)?;
            self.options.progress.report(report.bytes, total);
        }
        for saved in checkpoints {
            report.add_outcome(self.checked_checkpoint(saved))?;
        }
        for name in self.cursor_names()? {
            report.add_outcome(self.cursor_offset(&name))?;
        }
        Ok(report)
    }

    /// Checks about `max_bytes` of one segment from `from` on, and says where to go on.
    pub fn scrub(
        &self,
        from: Offset,
        max_bytes: u64,
        report: &mut Verified,
    ) -> Result<Option<Offset>> {
        self.check()?;
        let first_offset = self.first_offset.get();
        let from = from.max(first_offset);
        let sought = match self.seek_with(from, Reach::Durable, ReadMode::Pread) {
            Err(error) if error.kind() == ErrorKind::Gone => return Ok(Some(from)),
            sought => sought?,
        };
        // An open file can still be read after it has been deleted or replaced.
        let Some(mut walk) = self.walk_afresh(&sought.segment)? else { return Ok(Some(from)) };
        let (segment, start) = (sought.segment, sought.at.position);
        walk.at = sought.at;
        let mut found = Vec::new();
        if from == segment.first_offset.max(first_offset) {
            found.extend(walk.producers(self.options.max_producers)?.err());
            report.bytes += segment.header_bytes;
        }
        while walk.at.position - start < max_bytes.max(1) {
            let header = match walk.step()? {
                Step::End => break,
                Step::Hole(damage) => {
                    found.push(damage);
                    continue;
                }
                Step::Batch(header) => header,
            };
            match walk.batch(header)? {
                Err(damage) => found.push(damage),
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
            if self.found(&segment, damage.clone()).kind() == ErrorKind::Gone {
                continue;
            }
            damage.offsets = damage.offsets.start.max(from)..damage.offsets.end.max(from);
            report.add(damage);
        }
        let is_last = self.view().layout.active().generation == segment.generation;
        Ok((!is_last || walk.at.offset < segment.next_offset).then_some(walk.at.offset))
    }
}
