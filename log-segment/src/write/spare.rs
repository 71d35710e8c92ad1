//! What becomes of a dropped segment's file. Retention keeps one as the spare, which the next roll
//! writes over: its blocks and cached pages exist already, so its syncs are far quicker.
//!
//! Old batches then lie past the end of the log. Recovery cannot take them for new ones, since
//! their offsets are too low. A batch forged inside an old entry would need the log's id, which
//! every client of a group knows, so replicas keep no spare.

use crate::dir::{File, Kind, PAGE, SPARE};
use crate::disk::Access;
use crate::format::{Role, Segment};
use crate::store::Store;

/// A smaller file is freed at once.
const LARGE_FILE: u64 = 4 << 20;
/// Each takes a descriptor until its turn. Any more are freed at once.
const MAX_REMOVED: usize = 16;

/// Whether a segment that an edit drops may stay as the spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dropping {
    ForGood,
    ByRetention,
}

/// Large files that have lost their names. Dropping this frees them at once.
#[derive(Debug, Default)]
pub(crate) struct Removed(Vec<File>);

/// Where to write zeros up to, after what ends at `end`: a header's worth, so that the log visibly
/// ends there, and on to the end of the page, so that it need not be read first.
pub(super) fn padded(end: u64) -> u64 {
    (end + log_core::BatchHeader::MIN_BYTES as u64).next_multiple_of(PAGE)
}

impl Store {
    /// A limit on age may be a promise that old entries are gone, which a spare would break.
    pub(super) fn keeps_spare(&self, role: Role) -> bool {
        let rule = &self.options.retention;
        role == Role::Local && rule.is_set() && rule.max_age.is_none()
    }

    /// Removes the files of segments that the manifest no longer lists. `dropping` is `None` for a
    /// log that keeps no spare.
    pub(super) fn retire(&self, segments: &[Segment], dropping: Option<Dropping>) -> Removed {
        if dropping == Some(Dropping::ForGood) && !segments.iter().all(Segment::is_empty) {
            self.dir.discard(SPARE);
        }
        let mut removed = Vec::new();
        for segment in segments {
            removed.extend(self.retire_one(segment, dropping == Some(Dropping::ByRetention)));
            removed.truncate(MAX_REMOVED);
        }
        Removed(removed)
    }

    /// Frees the files so that syncs go on meanwhile. That takes time, so no lock may be held.
    pub fn wind_down(&self, Removed(files): Removed) {
        files.into_iter().filter(|_| !self.is_closed()).for_each(|file| file.raw.wind_down());
    }

    fn retire_one(&self, segment: &Segment, as_spare: bool) -> Option<File> {
        let (dir, name) = (&self.dir, segment.name(Kind::Segment));
        dir.discard(&segment.name(Kind::Index));
        let is_wanted = as_spare || segment.bytes >= LARGE_FILE;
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
}
