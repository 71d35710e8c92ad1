//! Writes the journal's file.

use crate::Result;
use crate::dir::{Dir, File};
use crate::disk::Access;
use crate::format::{Flaw, JOURNAL, JournalHead};

const DRAFT: &str = "journal.new";
/// In its first two laps the file grows by this much at a time.
const STEP: u64 = 1 << 20;

/// Gives a file of the family these contents, atomically and durably.
pub(super) fn replace(dir: &Dir, name: &str, bytes: &[u8]) -> Result<()> {
    let file = dir.create(DRAFT)?;
    file.write(0, bytes)?;
    file.sync()?;
    dir.rename(DRAFT, name)?;
    dir.sync()
}

#[derive(Debug)]
pub(super) struct JournalFile {
    file: File,
    head: JournalHead,
    size: u64,
    /// How much of the current lap is written. `None` for a lap of an earlier process's, whose last
    /// group may be torn.
    used: Option<u64>,
    /// After a failed write or sync, a later group would make that one look like damage.
    has_failed: bool,
    group: Vec<u8>,
}

impl JournalFile {
    /// Replaces any that there is, with a new id.
    pub fn create(dir: &Dir, lap_bytes: u64) -> Result<Self> {
        let head = JournalHead { id: dir.disk.random() | 1, lap: 2, lap_bytes, previous_bytes: 0 };
        replace(dir, JOURNAL, &head.encode())?;
        Ok(Self { used: Some(0), ..Self::resume(dir, head)? })
    }

    /// The file that has `head`. It is not changed before the first group.
    pub fn resume(dir: &Dir, head: JournalHead) -> Result<Self> {
        let missing = || Flaw::MISSING.in_file(&dir.join(JOURNAL));
        let file = dir.open(JOURNAL, Access::Write)?.ok_or_else(missing)?;
        Ok(Self {
            size: file.size()?,
            file,
            head,
            used: None,
            has_failed: false,
            group: Vec::new(),
        })
    }

    pub fn head(&self) -> JournalHead {
        self.head
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Whether the current lap can take a group with so many bytes of records.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.used.is_some_and(|used| used + JournalHead::group_bytes(bytes) <= self.head.lap_bytes)
    }

    /// Gives up the lap before the current one, and the current one too unless it `is_needed`. It
    /// does nothing if no lap would have room for `bytes`.
    pub fn begin_lap(&mut self, bytes: usize, is_needed: bool) {
        if self.has_failed || JournalHead::group_bytes(bytes) > self.head.lap_bytes {
            return;
        }
        // A quiet node then never gets to the second half.
        let lap = if is_needed { self.head.lap + 1 } else { (self.head.lap | 1) + 1 };
        let previous_bytes = self.used.filter(|_| is_needed).unwrap_or(0);
        let head = JournalHead { lap, previous_bytes, ..self.head };
        let written = self.file.write(0, &head.encode());
        if self.succeeded(written.and_then(|()| self.file.sync())) {
            (self.head, self.used) = (head, Some(0));
        }
    }

    /// Writes and syncs one group, and says whether that is durable.
    pub fn append<'a>(&mut self, bytes: usize, records: impl Iterator<Item = &'a [u8]>) -> bool {
        let Some(used) = self.used.filter(|_| !self.has_failed && self.has_room(bytes)) else {
            return false;
        };
        self.head.put_group(used, records, &mut self.group);
        let (half, length) = (self.head.half(self.head.lap), self.group.len() as u64);
        let position = half.start + used;
        if !self.succeeded(self.file.check_in_place(self.size)) {
            return false;
        }
        if position + length > self.size {
            let room = self.size..(position + length + STEP).min(half.end);
            // On a full disk the logs sync by themselves, in the room that they have.
            if self.file.allocate(room.clone()).is_err() {
                return false;
            }
            self.size = room.end;
            self.file.raw.prepare(room);
        }
        self.used = Some(used + length);
        let written = self.file.write(position, &self.group);
        self.succeeded(written.and_then(|()| self.file.sync()))
    }

    pub fn succeeded(&mut self, outcome: Result<()>) -> bool {
        if let Err(error) = outcome {
            tracing::error!("each log syncs by itself until the next start: {error}");
            self.has_failed = true;
        }
        !self.has_failed
    }
}
