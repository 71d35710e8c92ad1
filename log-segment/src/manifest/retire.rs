//! What becomes of a dropped segment's file. Retention keeps one as the spare, which the next roll
//! writes over: its blocks and cached pages exist already, so its syncs are far quicker.
//!
//! Old batches then lie past the end of the log. Recovery cannot take them for new ones, since
//! their offsets are too low. A batch forged inside an old entry would need the log's id, which
//! every client of a cluster knows, so replicas keep no spare.

use crate::dir::{Dir, File};
use crate::disk::Access;
use crate::format::{Extension, LogKind, SPARE, Segment};
use crate::options::Options;
use crate::segments::Segments;

/// A smaller file is freed at once.
const LARGE_FILE: u64 = 4 << 20;
/// Each takes a descriptor until its turn. Any more are freed at once.
const MAX_REMOVED: usize = 16;

/// Why an edit drops segments. Only one that retention drops may stay as the spare: entries that a
/// caller removes must leave the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DropCause {
    Explicit,
    Retention,
}

/// Large files that have lost their names. Dropping this frees them at once.
#[derive(Debug, Default)]
pub(crate) struct Removed(Vec<File>);

impl Removed {
    /// Frees the files bit by bit, so that syncs go on meanwhile. That takes time, so no lock may
    /// be held. Once the log is closed, the rest is freed at once.
    pub fn wind_down(self, segments: &Segments) {
        self.0.into_iter().filter(|_| !segments.is_closed()).for_each(|file| file.raw.wind_down());
    }
}

/// A limit on age may be a promise that old entries are gone, which a spare would break.
pub(crate) fn keeps_spare(options: &Options, kind: LogKind) -> bool {
    let rule = &options.retention;
    kind == LogKind::Local && rule.is_set() && rule.max_age.is_none()
}

/// Removes the files of segments that the manifest no longer lists. `cause` is `None` for a
/// log that keeps no spare.
pub(super) fn retire(dir: &Dir, segments: &[Segment], cause: Option<DropCause>) -> Removed {
    if cause == Some(DropCause::Explicit) && !segments.iter().all(Segment::is_empty) {
        dir.discard(SPARE);
    }
    let mut removed = Vec::new();
    for segment in segments {
        removed.extend(retire_one(dir, segment, cause == Some(DropCause::Retention)));
        removed.truncate(MAX_REMOVED);
    }
    Removed(removed)
}

fn retire_one(dir: &Dir, segment: &Segment, as_spare: bool) -> Option<File> {
    let name = segment.file_name();
    dir.discard(&segment.name(Extension::Index));
    let as_spare = as_spare && !segment.is_packed();
    let is_wanted = as_spare || segment.disk_bytes() >= LARGE_FILE;
    let file = is_wanted.then(|| dir.open(&name, Access::Write).ok()?).flatten();
    // What lies past a cut has offsets that are not too low.
    let is_uncut = |file: &File| file.size().is_ok_and(|size| size == segment.bytes);
    if as_spare && file.as_ref().is_some_and(|file| is_uncut(file) && file.raw.is_private()) {
        let former = dir.open(SPARE, Access::Write).ok().flatten();
        if dir.rename(&name, SPARE).is_ok() {
            return former;
        }
    }
    dir.discard(&name);
    file
}
