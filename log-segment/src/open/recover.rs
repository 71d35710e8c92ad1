//! Opens a log for writing.
//!
//! The last writer may have been killed, or had a sync fail, so the cache may show bytes that the
//! disk lacks. Whatever the marks do not vouch for is written again and synced before anyone can
//! read it or build on it.

use std::collections::BTreeSet;
use std::sync::Arc;

use log_core::{LogId, Offset};

use super::{Found, create::create, found::not_a_log, scan_tail};
use crate::dir::{self, Dir, Kind};
use crate::disk::Access;
use crate::format::{FileKind, Flaw, Layout, PREAMBLE_BYTES, Producers, Role};
use crate::read::{OpenSegment, Walk};
use crate::store::Store;
use crate::write::{CachedFile, Claim, ManifestFile, MarksFile, Queue, Wakeups, Writer};
use crate::{Damage, Error, ErrorKind, Options, ReadMode, Result};

pub(crate) fn open_writer(
    options: &Options,
    dir: Dir,
    role: Role,
    id: Option<LogId>,
) -> Result<Arc<Store>> {
    let is_new = || match super::log_id(dir.disk.clone(), &dir.path)? {
        None if !options.create => Err(not_a_log(&dir)),
        found => Ok(found.is_none()),
    };
    // Another writer may be making the log right now, so only a look under the lock counts.
    match is_new() {
        Ok(true) => dir.make()?,
        Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
        _ => {}
    }
    let claim = Claim::take(&dir, options.lock_timeout)?;
    let is_new = is_new()?;
    if is_new {
        create(&claim, role, id)?;
    }
    let found = Found::read(&dir)?;
    check_role(&dir, &found.layout, role, id)?;
    let store = Arc::new(recover(options, claim, found, is_new)?);
    store.take_over(role)?;
    Ok(store)
}

fn check_role(dir: &Dir, layout: &Layout, role: Role, id: Option<LogId>) -> Result<()> {
    let refusal = match (layout.head.role, role) {
        _ if id.is_some_and(|id| id != layout.id) => format!("holds another log, {}", layout.id),
        (Role::Replica, Role::Local) => {
            "belongs to a node of a group: write through the group, or open it read-only".into()
        }
        (Role::Replica | Role::Local, Role::Backup) => {
            "holds a log that has been written to: back up into a new directory".into()
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("{:?} {refusal}", dir.path)))
}

/// A log that `is_new` has just had its files synced by this process, and has no tail to settle.
fn recover(options: &Options, claim: Arc<Claim>, found: Found, is_new: bool) -> Result<Store> {
    let (Found { mut layout, marks, last_edit: (edit_range, edit) }, dir) = (found, &claim.dir);
    let existing =
        |name| dir.open(name, Access::Write)?.ok_or_else(|| Flaw::MISSING.in_file(&dir.join(name)));
    let file = existing(dir::MANIFEST)?;
    let manifest =
        ManifestFile { file: CachedFile::Open(file.clone()), size: edit_range.end as u64 };
    if marks.revision < layout.head.revision && !is_new {
        dir.with_reserve(|| file.write(edit_range.start as u64, &edit))?;
        file.sync()?;
    }
    dir.sync()?;
    claim.skip_generations_below(layout.head.next_generation);

    let open = OpenSegment::open(dir, layout.active(), Access::Write)?;
    let torn_bytes = if is_new { 0 } else { settle_tail(dir, &open, &mut layout)? };
    // The marks are written again too, in case their last sync failed.
    let last = crate::format::Marks { revision: 0, ..marks };
    let file = existing(dir::MARKS)?;
    claim.anchor_to(file.clone());
    let marks = MarksFile { file: CachedFile::Open(file), last, is_dirty: false };
    let queue = Queue::new(&layout, open.clone(), Producers::new(0, Offset(0)));
    let writer =
        Writer::new(claim.clone(), queue, manifest, marks, Wakeups::new(options.sync_mode));
    let store = Store::new(dir.clone(), options, layout, torn_bytes, Some(writer));
    store.update(|view| view.active = Some(open));
    Ok(store)
}

/// Keeps the whole batches past the marks, cuts off what follows, and makes both durable.
fn settle_tail(dir: &Dir, open: &Arc<OpenSegment>, layout: &mut Layout) -> Result<u64> {
    let Some(file) = &open.file else { return Ok(0) };
    let (preamble, _) = file.read_past_errors(0, PREAMBLE_BYTES)?;
    if FileKind::Segment.open(&preamble).is_ok_and(|(owner, _)| owner != layout.id) {
        return Ok(0);
    }
    let (mut position, mut kept) = (layout.active().bytes, Vec::new());
    let torn_bytes = scan_tail(open, layout, |batch| {
        kept.extend_from_slice(batch);
        if kept.len() >= 1 << 20 {
            dir.with_reserve(|| file.write(position, &kept))?;
            position += std::mem::take(&mut kept).len() as u64;
        }
        Ok(())
    })?;
    dir.with_reserve(|| file.write(position, &kept))?;
    let active = layout.active();
    if file.size()? > active.bytes {
        file.truncate(active.bytes)?;
    }
    file.sync()?;
    if torn_bytes > 0 {
        let (path, offset) = (&file.path, active.next_offset);
        tracing::warn!("cut {torn_bytes} bytes of a torn write off {path:?}, at offset {offset}");
    }
    Ok(torn_bytes)
}

impl Store {
    /// Takes stock of the files, and gets ready for appends.
    fn take_over(&self, role: Role) -> Result<()> {
        let writer = self.writable()?;
        self.publish_with_reserve(writer)?;
        self.take_stock()?;
        let mut log = self.exclusive()?;
        let open = log.open.clone().ok_or_else(Error::closed)?;
        let mut walk = Walk::new(open.clone(), log.tip, self.id, ReadMode::Pread);
        let header = walk.producers(self.options.max_producers)?;
        let (index, producers, was_behind) = self.resume(&mut walk)?;
        open.index.write().index = Some(index);
        *log.producers.lock() = producers;
        log.has_stale_index = was_behind;
        if let (Err(damage), Some(_)) = (&header, &open.file) {
            self.found(&log.tip, damage.clone());
        }
        // Nothing is appended to a file that is missing, short or not ours.
        let is_whole = open.file.as_ref().map_or(Ok(0), |file| file.size())? >= log.tip.bytes;
        if header.is_err() || !is_whole {
            log.open = None;
            log.roll()?;
        }
        if role == Role::Replica && log.role != role {
            log.amend(|_, edit| {
                edit.head.role = role;
                Ok(())
            })?;
        }
        writer.claim.lock_marks()
    }

    /// Notes the segments that are missing or short, and removes what a crash left unlisted.
    fn take_stock(&self) -> Result<()> {
        let layout = self.view().layout.clone();
        for segment in layout.segments.iter().filter(|segment| !segment.is_empty()) {
            let name = segment.name(Kind::Segment);
            let size = self.dir.open(&name, Access::Read)?.map(|file| file.size()).transpose()?;
            if size.is_none_or(|size| size < segment.bytes) {
                let cause = if size.is_none() { "is missing" } else { "has been shortened" };
                let offsets = segment.first_offset..segment.next_offset;
                self.found(
                    segment,
                    Damage::new(self.dir.join(&name), offsets, format!("the file {cause}")),
                );
            }
        }
        let segments = layout.segments.iter().map(|it| (it.first_offset, it.generation));
        let checkpoints = layout.head.checkpoints.iter().map(|it| (it.offset, it.generation));
        let listed: BTreeSet<_> = segments.chain(checkpoints).collect();
        for name in self.dir.list()? {
            if name == dir::SPARE {
                self.dir.discard(&name);
            }
            let Some((kind, offset, generation)) = Kind::parse(&name) else { continue };
            let is_left_over = kind == Kind::NewIndex || !listed.contains(&(offset, generation));
            if is_left_over && !self.is_foreign(&name)? {
                self.dir.discard(&name);
            }
            self.writable()?.claim.skip_generations_below(generation.min(1 << 48) + 1);
        }
        ManifestFile::discard_draft(&self.dir);
        Ok(())
    }

    /// Whether a file with a name like ours says that it belongs to another log, or cannot be read.
    fn is_foreign(&self, name: &str) -> Result<bool> {
        let Some(file) = self.dir.open(name, Access::Read)? else { return Ok(false) };
        let (preamble, None) = file.read_past_errors(0, PREAMBLE_BYTES)? else { return Ok(true) };
        let kinds = [FileKind::Segment, FileKind::Index, FileKind::Checkpoint];
        Ok(kinds.iter().any(|kind| kind.open(&preamble).is_ok_and(|(owner, _)| owner != self.id)))
    }
}
