//! Reads the journal, and writes its records to their segments again.

use std::collections::BTreeMap;

use crate::dir::{Dir, File};
use crate::disk::Access;
use crate::format::{Flaw, JOURNAL, JournalHead, Layout, Redo};
use crate::segments::read_layout;
use crate::{Damage, Error, ErrorKind, Result};

/// The part of a journal's file that may be needed.
pub(super) struct Contents {
    pub head: JournalHead,
    previous: Vec<u8>,
    current: Vec<u8>,
}

impl Contents {
    /// `None` if there is no file, or its head is damaged. An I/O error may pass, so it is an error.
    pub fn read(family: &Dir) -> Result<Option<Self>> {
        let Some(file) = family.open(JOURNAL, Access::Read)? else { return Ok(None) };
        let way_out =
            "if this lasts, delete the journal: the replicas that need it are copied anew";
        let read = |at, bytes: u64| {
            file.read(at, bytes as usize).map_err(|it| it.leading_to(ErrorKind::Io, way_out))
        };
        let head = match JournalHead::decode(&read(0, JournalHead::FILE_BYTES as u64)?) {
            Err(Flaw::Damaged(_)) => return Ok(None),
            head => head.map_err(|flaw| flaw.in_file(&file.path))?,
        };
        let (size, start) = (file.size()?, |lap| head.half(lap).start);
        let lap = |lap, bytes: u64| read(start(lap), bytes.min(size.saturating_sub(start(lap))));
        let previous = lap(head.lap - 1, head.previous_bytes)?;
        Ok(Some(Self { head, previous, current: lap(head.lap, head.lap_bytes)? }))
    }

    /// The records of all groups that are whole, and whether no group is missing.
    fn records(&self) -> (Vec<Redo<'_>>, bool) {
        let (head, mut records) = (&self.head, Vec::new());
        let previous = head.take_groups(head.lap - 1, &self.previous, &mut records);
        let current = head.take_groups(head.lap, &self.current, &mut records);
        (records, previous == Some(head.previous_bytes) && current.is_some())
    }

    pub fn is_whole(&self) -> bool {
        self.records().1
    }

    /// Replays the records of every log that is still there. Returns those that it failed for.
    pub fn replay_all(&self, family: &Dir) -> Vec<(String, Error)> {
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        self.records().0.into_iter().for_each(|redo| logs.entry(redo.name).or_default().push(redo));
        let mut failed = Vec::new();
        for (name, records) in logs {
            let log = Dir { in_family: true, ..family.child(name) };
            match read_layout(&log).and_then(|(layout, _)| replay(&log, &layout, &records)) {
                Err(error) if error.kind() != ErrorKind::NotALog => {
                    failed.push((name.into(), error))
                }
                _ => {}
            }
        }
        failed
    }
}

/// The records that the log may need. Any others are from before a sync of their segment.
fn needed<'a>(layout: &Layout, records: &'a [Redo<'a>]) -> impl Iterator<Item = &'a Redo<'a>> {
    let wanted = layout.head.lease.map(|lease| (lease.token, layout.active().generation));
    records.iter().filter(move |redo| Some((redo.token, redo.generation)) == wanted)
}

/// The active segment, if there is any record for it. That it is missing shows as damage later.
fn target(log: &Dir, layout: &Layout, records: &[Redo], access: Access) -> Result<Option<File>> {
    match needed(layout, records).next() {
        Some(_) => log.open(&layout.active().file_name(), access),
        None => Ok(None),
    }
}

/// It writes even what the file seems to have: after a failed sync, the cache may lie.
fn replay(log: &Dir, layout: &Layout, records: &[Redo]) -> Result<()> {
    let Some(file) = target(log, layout, records, Access::Write)? else { return Ok(()) };
    for redo in needed(layout, records) {
        log.with_reserve(|| file.write(redo.position, redo.bytes))?;
    }
    file.sync()
}

pub(super) fn lost(family: &Dir) -> Error {
    let cause = "it is missing, damaged or another's, and may have had the log's last entries";
    let way_out = "its node copies the log anew if another has it, and otherwise \
                   `tidelog repair --accept-loss` keeps what is left";
    Error::damaged(Damage::of_file(&family.join(JOURNAL), cause))
        .leading_to(ErrorKind::Damaged, way_out)
}

/// The journal that a log's manifest names.
fn named(log: &Dir, family: Option<&Dir>, layout: &Layout) -> Result<Contents> {
    let contents = family.map(Contents::read).transpose()?.flatten();
    let is_named =
        |it: &Contents| layout.head.lease.is_some_and(|lease| lease.journal == it.head.id);
    contents.filter(is_named).ok_or_else(|| lost(family.unwrap_or(log)))
}

/// Replays the records of one log that has a lease. Of a damaged journal it replays what is left,
/// and then fails.
pub(crate) fn replay_alone(log: &Dir, family: Option<&Dir>, layout: &Layout) -> Result<()> {
    let contents = named(log, family, layout)?;
    let (records, is_whole) = contents.records();
    replay(log, layout, &records)?;
    if is_whole { Ok(()) } else { Err(lost(family.unwrap_or(log))) }
}

/// For a reader, which cannot replay: fails unless a log that has a lease has all its records.
pub(crate) fn check_replayed(log: &Dir, family: Option<&Dir>, layout: &Layout) -> Result<()> {
    let contents = named(log, family, layout)?;
    let (records, true) = contents.records() else { return Err(lost(family.unwrap_or(log))) };
    let Some(file) = target(log, layout, &records, Access::Read)? else { return Ok(()) };
    for redo in needed(layout, &records) {
        if file.read_past_errors(redo.position, redo.bytes.len())?.0 != redo.bytes {
            let cause = "it lacks entries that its node's journal has, as after a power cut";
            let way_out = "start the node, or run `tidelog repair` on this directory";
            let damage = Error::damaged(Damage::of_file(&file.path, cause));
            return Err(damage.leading_to(ErrorKind::Damaged, way_out));
        }
    }
    Ok(())
}
