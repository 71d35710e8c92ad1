//! Frees the trimmed start of a segment by punching a hole in its file, when the disk is nearly
//! full. Otherwise a log in one large segment could free nothing without dropping everything.
//!
//! No byte moves and the manifest stays as it is. The hole reads as damage below the start of the
//! log, which every reader passes over.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use log_core::{BatchHeader, Offset};

use crate::dir::{File, Kind, PAGE};
use crate::disk::Access;
use crate::format::{Place, Segment};
use crate::locks::Mutex;
use crate::read::Walk;
use crate::store::Store;
use crate::write::Writer;
use crate::{Error, ErrorKind, ReadMode, Result};

/// A smaller hole is not worth a roll.
pub(super) const MIN_HOLE: u64 = 64 << 10;
/// A disk is nearly full with less room than this, or than the largest batch.
const LOW_SPACE: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(crate) struct Punching {
    /// Held by whoever punches.
    progress: Mutex<Progress>,
    /// Whether an append has found the disk full, or a hole has had to wait for a reader.
    is_due: AtomicBool,
    /// The generation of the segment that waits for its maps to go, and so gets no new one.
    unmapped: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    generation: u64,
    /// There is nothing more to free while the log starts here, or below.
    start: Offset,
    /// Where the hole ends.
    end: Place,
}

impl Punching {
    pub fn note_full_disk(&self) {
        self.is_due.store(true, Ordering::SeqCst);
    }

    pub fn is_due(&self) -> bool {
        self.is_due.load(Ordering::SeqCst)
    }

    pub fn allows_map(&self, segment: &Segment) -> bool {
        self.unmapped.load(Ordering::Relaxed) != segment.generation
    }
}

impl Store {
    pub(super) fn is_disk_nearly_full(&self) -> Result<bool> {
        let low = LOW_SPACE.max(self.options.limits.batch_bytes as u64);
        Ok(self.dir.free_bytes()? < low)
    }

    /// Frees what has been trimmed of the first segment, if the disk needs it. The trim stands
    /// whatever happens here, so a failure is only logged.
    pub fn free_trimmed(&self) {
        let Ok(writer) = self.writable() else { return };
        let (punching, mut progress) = (&writer.punching, writer.punching.progress.lock());
        let was_due = punching.is_due.swap(false, Ordering::Relaxed);
        let outcome = self.punch(writer, &mut progress, was_due);
        match outcome {
            Ok(false) => return writer.note_full_disk(),
            Err(error) if error.kind() != ErrorKind::Closed => {
                tracing::warn!("trimmed entries still take room: {error}");
            }
            _ => {}
        }
        punching.unmapped.store(0, Ordering::Relaxed);
    }

    /// `false` if it must be tried again, once the file is no longer mapped or linked.
    fn punch(&self, writer: &Writer, progress: &mut Progress, was_due: bool) -> Result<bool> {
        let view = self.view();
        let (segment, start) = (view.layout.segments[0], view.first_offset());
        drop(view);
        if progress.generation != segment.generation {
            let (generation, end) = (segment.generation, segment.start());
            *progress = Progress { generation, start: segment.first_offset, end };
        }
        let may_free = start > progress.start && segment.bytes >= MIN_HOLE;
        if !may_free || !(was_due || self.is_disk_nearly_full()?) {
            return Ok(true);
        }
        // A seek starts at a point of the index, so the one before the start must stay.
        let Some(mut walk) = self.walk(&segment, ReadMode::Pread)? else { return Ok(true) };
        self.jump(&mut walk, |index| index.before(start))?;
        let end = walk.at;
        if end.position < progress.end.position + MIN_HOLE {
            progress.start = start;
            return Ok(true);
        }
        // The writer's own handle may have mapped the active segment, and lasts until a roll.
        match self.roll_if(|active| active.generation == segment.generation) {
            Err(error) if error.kind() == ErrorKind::Full => {}
            rolled => rolled?,
        }
        writer.punching.unmapped.store(segment.generation, Ordering::Relaxed);
        let Some(mut walk) = self.reopen(walk)? else { return Ok(true) };
        let name = segment.name(Kind::Segment);
        let Some(file) = writer.claim.while_held(|dir| dir.open(&name, Access::Write))? else {
            return Ok(true);
        };
        let is_done = self.punch_between(&file, &mut walk, progress.end..end);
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
    fn punch_between(&self, file: &File, walk: &mut Walk, places: Range<Place>) -> Result<bool> {
        let mut on_record = self.writable()?.producers.lock().first_offsets();
        on_record.retain(|offset| (places.start.offset..places.end.offset).contains(offset));
        on_record.sort_unstable();
        let mut end = places.end.position;
        for offset in on_record.into_iter().rev() {
            self.jump(walk, |index| index.before(offset))?;
            walk.advance_to(offset)?;
            if !punch_pages(file, walk.at.position + BatchHeader::MAX_BYTES as u64..end)? {
                return Ok(false);
            }
            end = end.min(walk.at.position);
        }
        punch_pages(file, places.start.position..end)
    }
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
