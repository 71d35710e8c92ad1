//! Reads the journal, and writes its records to their segments again.

use std::collections::{BTreeMap, BTreeSet};

use crate::dir::{Dir, File};
use crate::disk::Access;
use crate::family::{REPLAYED, family_of};
use crate::format::{Flaw, JOURNAL, JournalHead, Layout, Lease, Redo};
use crate::segments::read_layout;
use crate::{Damage, Error, ErrorKind, Result};

/// Lists the leases whose directory was not there when their records were replayed. It may have been
/// deleted, but if it was only moved away, it must not come back as if it were whole.
pub(super) const UNCLAIMED: &str = "journal.unclaimed";
/// Past this the oldest are forgotten.
const MAX_UNCLAIMED: usize = 1 << 16;

/// What replaying the records of all logs has left.
pub(super) struct Replayed {
    pub failed: Vec<(String, Error)>,
    /// Oldest first.
    pub unclaimed: Vec<u64>,
}

/// The part of a journal's file that may be needed.
pub(super) struct Contents {
    pub head: JournalHead,
    /// `None` if that list is damaged.
    pub unclaimed: Option<Vec<u64>>,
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
        let unclaimed = match family.open(UNCLAIMED, Access::Read)? {
            Some(list) => head.decode_unclaimed(&list.read(0, 1024 + 8 * MAX_UNCLAIMED)?),
            None => Some(Vec::new()),
        };
        Ok(Some(Self { head, unclaimed, previous, current: lap(head.lap, head.lap_bytes)? }))
    }

    /// The records of all groups that are whole, and whether no group is missing.
    fn records(&self) -> (Vec<Redo<'_>>, bool) {
        let (head, mut records) = (&self.head, Vec::new());
        let previous = head.take_groups(head.lap - 1, &self.previous, &mut records);
        let current = head.take_groups(head.lap, &self.current, &mut records);
        let is_whole = previous == Some(head.previous_bytes) && current.is_some();
        (records, is_whole && self.unclaimed.is_some())
    }

    pub fn is_whole(&self) -> bool {
        self.records().1
    }

    /// Replays the records of every log that is still there.
    pub fn replay_all(&self, family: &Dir) -> Replayed {
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        self.records().0.into_iter().for_each(|redo| logs.entry(redo.name).or_default().push(redo));
        let (mut failed, mut unclaimed) = (Vec::new(), self.unclaimed.clone().unwrap_or_default());
        let mut listed = BTreeSet::from_iter(unclaimed.iter().copied());
        for (name, records) in logs {
            let log = Dir { in_family: true, ..family.child(name) };
            match read_layout(&log).and_then(|(layout, _)| replay(&log, &layout, &records)) {
                Err(error) if error.kind() == ErrorKind::NotALog => {
                    unclaimed
                        .extend(records.iter().map(|it| it.token).filter(|it| listed.insert(*it)));
                }
                Err(error) => failed.push((name.into(), error)),
                Ok(()) => {}
            }
        }
        unclaimed.drain(..unclaimed.len().saturating_sub(MAX_UNCLAIMED));
        Replayed { failed, unclaimed }
    }

    /// The records, and whether they are all that the log of this layout may need.
    fn records_for(&self, layout: &Layout) -> (Vec<Redo<'_>>, bool) {
        let is_honoured = |lease: Lease| {
            lease.journal == self.head.id
                && !self.unclaimed.iter().flatten().any(|it| *it == lease.token)
        };
        let (records, is_whole) = self.records();
        (records, is_whole && layout.head.lease.is_some_and(is_honoured))
    }

    /// Replays the records of one log. If some may be lost it replays the others, and then fails.
    pub fn replay_one(&self, family: &Dir, log: &Dir, layout: &Layout) -> Result<()> {
        let (records, are_all) = self.records_for(layout);
        replay(log, layout, &records)?;
        if are_all { Ok(()) } else { Err(lost(family)) }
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
    let cause = "it may have had the log's last entries, and is missing or damaged, or has gone on \
                 while the log's directory was away";
    let way_out = "its node copies the log anew if another has it, and otherwise \
                   `tidelog repair --accept-loss` keeps what is left";
    Error::damaged(Damage::of_file(family.join(JOURNAL), cause))
        .leading_to(ErrorKind::Damaged, way_out)
}

/// The family of a log that its holder has not opened, and the journal there.
fn beside(log: &Dir) -> Result<(Dir, Contents)> {
    let family = family_of(log).ok_or_else(|| lost(&log.child("..")))?;
    let contents = Contents::read(&family)?.ok_or_else(|| lost(&family))?;
    Ok((family, contents))
}

fn needs_journal(layout: &Layout) -> bool {
    layout.head.lease.is_some_and(|lease| lease != Lease::GIVEN_UP)
}

/// For a writer that does not hold the log's family: replays the log's records, if it has a lease.
pub(crate) fn replay_alone(log: &Dir, layout: &Layout) -> Result<()> {
    if !needs_journal(layout) {
        return Ok(());
    }
    let (family, contents) = beside(log)?;
    contents.replay_one(&family, log, layout)
}

/// For a reader, which cannot replay: fails unless the log's segment has all its records.
pub(crate) fn check_replayed(log: &Dir, layout: &Layout) -> Result<()> {
    let is_running = |family: Dir| family.is_locked(REPLAYED);
    if !needs_journal(layout) || family_of(log).map_or(Ok(false), is_running)? {
        return Ok(());
    }
    let (family, contents) = beside(log)?;
    let (records, true) = contents.records_for(layout) else { return Err(lost(&family)) };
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
