//! Frees the trimmed start of a segment by punching a hole in its file, when the disk is nearly
//! full. Otherwise a log in one large segment could free nothing without dropping everything.
//!
//! No byte moves and the manifest stays as it is. The hole reads as damage below the start of the
//! log, which every reader passes over.

use std::io;
use std::ops::Range;

use log_core::{BatchHeader, Offset};

use crate::dir::File;
use crate::disk::{Access, PAGE};
use crate::format::{PackBlock, Place};
use crate::locks::Mutex;
use crate::options::ReadMode;
use crate::read::jump;
use crate::segments::{Segments, Walk};
use crate::write::Appender;
use crate::{Error, ErrorKind, Result};

/// A smaller hole is not worth a roll.
pub(super) const MIN_HOLE: u64 = 64 << 10;
/// A disk is nearly full with less room than this, or than the largest batch.
const LOW_SPACE: u64 = 64 << 20;

/// Its lock is held by whoever punches.
#[derive(Debug, Default)]
pub(super) struct Puncher(Mutex<Punched>);

#[derive(Clone, Copy, Debug, Default)]
struct Punched {
    generation: u64,
    /// There is nothing more to free while the log starts here, or below.
    start: Offset,
    /// Where the hole ends.
    end: Place,
}

pub(super) fn is_disk_nearly_full(segments: &Segments) -> Result<bool> {
    let low = LOW_SPACE.max(segments.options.limits.batch_bytes as u64);
    Ok(segments.dir.free_bytes()? < low)
}

impl Puncher {
    /// Frees what has been trimmed of the first segment, if the disk needs it. The trim stands
    /// whatever happens here, so a failure is only logged.
    pub fn free_trimmed(&self, appender: &Appender) {
        if appender.check_writable().is_err() {
            return;
        }
        let mut progress = self.0.lock();
        match punch(appender, &mut progress, appender.wakeups.take_punch_request()) {
            Ok(false) => return appender.wakeups.request_punch(),
            Err(error) if error.kind() != ErrorKind::Closed => {
                tracing::warn!("trimmed entries still take room: {error}");
            }
            _ => {}
        }
        appender.segments.forbid_maps(None);
    }
}

/// `false` if it must be tried again, once the file is no longer mapped or linked.
fn punch(appender: &Appender, progress: &mut Punched, was_due: bool) -> Result<bool> {
    let segments = &*appender.segments;
    let state = segments.state();
    let (segment, start) = (state.layout.segments[0], state.first_offset());
    drop(state);
    if progress.generation != segment.generation {
        let (generation, end) = (segment.generation, segment.start());
        *progress = Punched { generation, start: segment.first_offset, end };
    }
    let may_free = start > progress.start && segment.disk_bytes() >= MIN_HOLE;
    if !may_free || !(was_due || is_disk_nearly_full(segments)?) {
        return Ok(true);
    }
    // A seek starts at a point of the index, so the one before the start must stay.
    let Some(mut walk) = segments.walk(&segment, ReadMode::Pread)? else { return Ok(true) };
    jump(segments, &mut walk, |index| index.before(start))?;
    let end = walk.at;
    if end.position < progress.end.position + MIN_HOLE {
        progress.start = start;
        return Ok(true);
    }
    // The writer's own handle may have mapped the active segment, and lasts until a roll.
    match appender.roll_if(|active| active.generation == segment.generation) {
        // A replay of the journal would fill the hole again.
        Err(error) if error.kind() == ErrorKind::Full => appender.leave_journal()?,
        rolled => rolled?,
    }
    segments.forbid_maps(Some(&segment));
    let Some(mut walk) = segments.reopen(walk)? else { return Ok(true) };
    let name = segment.file_name();
    let Some(file) = appender.writer_lock.while_held(|dir| dir.open(&name, Access::Write))? else {
        return Ok(true);
    };
    let is_done = punch_between(appender, &file, &mut walk, progress.end..end);
    if !matches!(is_done, Ok(false)) {
        progress.start = start;
    }
    if matches!(is_done, Ok(true)) {
        progress.end = end;
    }
    is_done
}

/// The headers of the batches that a retry may still ask about stay, since a copy of the log
/// learns its producers from them. It goes backwards, so that each seek finds its way intact.
fn punch_between(
    appender: &Appender,
    file: &File,
    walk: &mut Walk,
    places: Range<Place>,
) -> Result<bool> {
    appender.check_writable()?;
    let mut on_record = appender.producers().first_offsets();
    on_record.sort_unstable();
    if walk.segment.is_packed() {
        return punch_blocks(file, walk, places.end.offset, &on_record);
    }
    on_record.retain(|offset| (places.start.offset..places.end.offset).contains(offset));
    let mut end = places.end.position;
    for offset in on_record.into_iter().rev() {
        jump(&appender.segments, walk, |index| index.before(offset))?;
        walk.advance_to(offset)?;
        if !punch_pages(file, walk.at.position + BatchHeader::MAX_BYTES as u64..end)? {
            return Ok(false);
        }
        end = end.min(walk.at.position);
    }
    punch_pages(file, places.start.position..end)
}

/// Frees the blocks of a pack below `end`, but for those that hold a batch which is `on_record`.
fn punch_blocks(file: &File, walk: &mut Walk, end: Offset, on_record: &[Offset]) -> Result<bool> {
    let Some(pack) = walk.pack()? else { return Ok(true) };
    let stays = |block: &PackBlock| {
        let next = on_record.get(on_record.partition_point(|&it| it < block.offsets.start));
        block.offsets.end > end || next.is_some_and(|it| block.offsets.contains(it))
    };
    for run in pack.blocks().split(stays) {
        if let (Some(first), Some(last)) = (run.first(), run.last())
            && !punch_pages(file, first.stored.start..last.stored.end)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Frees the pages that lie wholly within `bytes`. `false` if the file is mapped or linked.
fn punch_pages(file: &File, bytes: Range<u64>) -> Result<bool> {
    let pages = bytes.start.next_multiple_of(PAGE)..bytes.end / PAGE * PAGE;
    match (!pages.is_empty()).then(|| file.raw.punch_hole(pages)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::ResourceBusy => Ok(false),
        Some(Err(error)) => Err(Error::io("free the start of", &file.path, &error)),
        _ => Ok(true),
    }
}
