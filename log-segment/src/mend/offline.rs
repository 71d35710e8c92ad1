//! Repairs a directory that no writer has open.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use log_core::Offset;

use super::FETCH_BYTES;
use super::aside::copy_aside;
use super::backup::copy_checkpoint;
use super::rebuild::rebuild;
use super::rewrite::Repair;
use crate::checkpoint::latest_checkpoint;
use crate::cursors::Cursors;
use crate::dir::Dir;
use crate::format::{Extension, Head, JOURNAL, LogKind};
use crate::log::Log;
use crate::options::Options;
use crate::segments::StoredLog;
use crate::source::{Source, Summary};
use crate::verify::verify_directory;
use crate::{Damage, Error, ErrorKind, Result};

/// What a repair did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repaired {
    /// The damage that is gone now.
    pub damage: Vec<Damage>,
    /// The offsets whose entries were given up. They are gaps now, and are never used again.
    pub lost: Vec<Range<Offset>>,
    /// Copies of the damaged files in which something was given up.
    pub kept_aside: Vec<PathBuf>,
    /// The offsets of the checkpoints that were given up, in order.
    pub lost_checkpoints: Vec<Offset>,
    /// Where the log starts, if it has been trimmed and its last checkpoint was given up. What the
    /// entries below that had built is then lost, and a replay no longer gives the same state.
    pub state_lost_below: Option<Offset>,
}

/// A line for each thing that was mended or lost, then one with the outcome.
impl fmt::Display for Repaired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for damage in &self.damage {
            writeln!(f, "dealt with: {damage}")?;
        }
        for Range { start, end } in &self.lost {
            writeln!(f, "LOST offsets {start}..{end}")?;
        }
        for offset in &self.lost_checkpoints {
            writeln!(f, "LOST the checkpoint at {offset}")?;
        }
        for file in &self.kept_aside {
            writeln!(f, "kept the original bytes in {file:?}")?;
        }
        match self.state_lost_below {
            Some(start) => write!(
                f,
                "LOST the state below offset {start}: the log starts there and has no checkpoint \
                 left, so restore the state from a backup"
            ),
            None if self.damage.is_empty() => f.write_str("no damage found"),
            None => f.write_str("the log is whole again"),
        }
    }
}

/// Finds all damage in `dir` and mends it from `source`, another copy of the same log, or else
/// from its bucket.
///
/// What cannot be mended is an error, unless `accept_loss` is set: then the rest is salvaged, and
/// the damaged files are kept aside.
pub fn repair(
    dir: impl AsRef<Path>,
    source: Option<&dyn Source>,
    accept_loss: bool,
    options: &Options,
) -> Result<Repaired> {
    let options = options.clone().read_only(false).create(false).background(false);
    let dir = Dir::new(options.disk.clone(), dir.as_ref())?;
    let mut done = Repaired::default();
    let layout = match StoredLog::read(&dir) {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            let damage = error.damage().cloned().ok_or(error)?;
            if !accept_loss {
                return Err(beyond_repair(damage));
            }
            done.kept_aside = rebuild(&dir, &options)?;
            done.damage.push(damage);
            StoredLog::read(&dir)?.layout
        }
        found => found?.layout,
    };
    let open = |options: &Options| Log::open_as(options, &dir.path, layout.head.kind, None);
    let log = match open(&options) {
        Err(error)
            if accept_loss && error.damage().is_some_and(|it| it.file.ends_with(JOURNAL)) =>
        {
            done.damage.extend(error.damage().cloned());
            open(&options.clone().accepts_lost_journal(true))?
        }
        log => log?,
    };
    let summary = source.map(|source| source.describe()).transpose()?;
    if let Some(other) = summary.as_ref().filter(|summary| summary.id != log.id()) {
        let message = format!("the source is log {}, and this is log {}", other.id, log.id());
        return Err(Error::invalid(message));
    }
    let source = source.zip(summary.as_ref());
    let mut mender =
        Mender { log, source, accept_loss, is_replica: layout.head.kind == LogKind::Replica, done };

    // One file that is beyond repair does not keep the others from being mended.
    let (found, mut failure) = (verify_directory(&mender.log.store.segments)?.damage, None);
    for damage in found.chunk_by(|a, b| a.file == b.file) {
        match mender.mend(&damage[0]) {
            Ok(()) => mender.done.damage.extend_from_slice(damage),
            Err(error) if error.kind() == ErrorKind::Damaged => failure = failure.or(Some(error)),
            Err(error) => return Err(error),
        }
    }
    mender.drop_unreachable_checkpoints()?;
    let left = mender.log.store.segments.state().layout.head.clone();
    let is_left = |offset: &Offset| left.checkpoints.iter().any(|saved| saved.offset == *offset);
    let mut lost: Vec<_> = layout.head.checkpoints.iter().map(|saved| saved.offset).collect();
    lost.retain(|offset| !is_left(offset));
    lost.dedup();
    let is_state_lost = !lost.is_empty() && left.checkpoints.is_empty() && left.start().0 > 0;
    mender.done.state_lost_below = is_state_lost.then_some(left.start());
    mender.done.lost_checkpoints = lost;
    mender.log.close()?;
    failure.map_or(Ok(mender.done), Err)
}

fn beyond_repair(damage: Damage) -> Error {
    let way_out = "no copy that was given has this; give one that does, or accept the loss";
    Error::damaged(damage).leading_to(ErrorKind::Damaged, way_out)
}

struct Mender<'a> {
    log: Log,
    source: Option<(&'a dyn Source, &'a Summary)>,
    accept_loss: bool,
    is_replica: bool,
    done: Repaired,
}

impl Mender<'_> {
    fn mend(&mut self, damage: &Damage) -> Result<()> {
        let name = damage.file.file_name().unwrap_or_default().to_string_lossy();
        match Extension::parse(&name) {
            Some((Extension::Segment | Extension::Pack, ..)) => self.mend_segment(damage, &name),
            Some((_, offset, generation)) => self.mend_checkpoint(damage, offset, generation),
            None => self.mend_cursors(damage),
        }
    }

    fn consent_to_loss(&self, damage: Damage) -> Result<()> {
        match self.accept_loss {
            true if self.is_replica => Err(Error::invalid(
                "a node's log must not differ from its cluster's: start the node and let it repair \
                 itself, or use `tidelog recover` if the cluster is lost",
            )),
            true => Ok(()),
            false => Err(beyond_repair(damage)),
        }
    }

    fn mend_segment(&mut self, damage: &Damage, name: &str) -> Result<()> {
        let (mut repair, mut lost) = (Repair::new(&self.log, damage)?, Vec::new());
        while let Some(offset) = repair.wanted()? {
            if !self.fetch(&mut repair, offset)?
                && !self.log.supply_from_bucket(&mut repair, offset)?
            {
                let start = offset.max(damage.offsets.start);
                let offsets = start..damage.offsets.end.max(start + 1);
                self.consent_to_loss(Damage { offsets, ..damage.clone() })?;
                lost.extend(repair.accept_loss()?);
            }
        }
        if !lost.is_empty() {
            self.done.kept_aside.extend(copy_aside(&self.log.store.segments.dir, name)?);
        }
        repair.finish()?;
        self.done.lost.extend(lost);
        Ok(())
    }

    fn fetch(&self, repair: &mut Repair, offset: Offset) -> Result<bool> {
        let Some((source, summary)) = self.source else { return Ok(false) };
        // A copy that is less compacted may have values whose tombstones are gone here.
        let Head { purged, clean, .. } = self.log.store.segments.state().layout.head;
        if offset < purged && summary.clean < purged && !repair.knows_the_batch() {
            return Ok(false);
        }
        // A copy that is more compacted may have dropped tombstones that this log still needs, or
        // values in favour of entries that it lacks.
        let keeps_deletions = summary.purged <= offset || summary.purged <= clean.min(purged);
        let gaps_fit = keeps_deletions && summary.cut_floor <= self.log.next_offset();
        match source.read_for_repair(offset, FETCH_BYTES) {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Gone) => Ok(false),
            batches => repair.supply_from(&batches?, gaps_fit.then_some(summary.cut_floor)),
        }
    }

    fn mend_checkpoint(&mut self, damage: &Damage, offset: Offset, generation: u64) -> Result<()> {
        let segments = &*self.log.store.segments;
        let position = segments.state().layout.history.position_at(offset);
        let is_newest = segments.state().layout.newest_checkpoint() == Some(offset);
        if let Some((source, summary)) = self.source.filter(|_| is_newest)
            && let Some(&(_, length)) = summary.checkpoints.iter().rfind(|(at, _)| *at == offset)
            && summary.history.position_at(offset) == position
        {
            copy_checkpoint(source, &self.log, offset, length)?;
        }
        // Nothing is lost with it as long as a restart has another to load.
        if let Err(error) = latest_checkpoint(segments) {
            error.damage().ok_or_else(|| error.clone())?;
            self.consent_to_loss(damage.clone())?;
            self.done.kept_aside.extend(copy_aside(
                &segments.dir,
                &Extension::Checkpoint.name(offset, generation),
            )?);
        }
        self.log.store.appender()?.manifest.commit(|state, edit| {
            let head = &state.layout.head;
            edit.head.checkpoints.retain(|saved| saved.generation != generation);
            // An older one must not become the newest if a replay from it would miss entries.
            if edit.head.checkpoints.last() != head.checkpoints.last() {
                let floor = head.start().max(head.purged);
                edit.head.checkpoints.retain(|saved| saved.offset >= floor);
            }
            Ok(())
        })
    }

    /// A rebuilt manifest may list only checkpoints from below the start of the log.
    fn drop_unreachable_checkpoints(&self) -> Result<()> {
        let segments = &*self.log.store.segments;
        let newest = segments.state().layout.newest_checkpoint();
        if newest.is_none_or(|newest| newest >= segments.start()) {
            return Ok(());
        }
        self.log.store.appender()?.manifest.commit(|_, edit| {
            edit.head.checkpoints.clear();
            Ok(())
        })
    }

    /// A consumer whose cursor is lost starts over, so that too needs consent.
    fn mend_cursors(&mut self, damage: &Damage) -> Result<()> {
        for name in Cursors(&self.log.store.segments).names()? {
            let cursor = self.log.cursor(&name)?;
            if cursor.offset().is_err_and(|error| error.damage() == Some(damage)) {
                let cursors = self.source.iter().flat_map(|(_, summary)| &summary.cursors);
                match cursors.into_iter().find(|(known, _)| *known == name) {
                    Some(&(_, offset)) => cursor.restore(offset.min(self.log.high_watermark()))?,
                    None => self.consent_to_loss(damage.clone()).and_then(|()| cursor.delete())?,
                }
            }
        }
        Ok(())
    }
}
