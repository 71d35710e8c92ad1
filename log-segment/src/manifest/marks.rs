//! The marks' file, which is written over after each sync.

use crate::Result;
use crate::dir::{Dir, File};
use crate::files::{CachedFile, WriterLock};
use crate::format::{Layout, MARKS, Marks};

#[derive(Debug)]
pub(crate) struct MarksFile {
    pub(super) file: CachedFile,
    pub(super) last: Marks,
    /// Whether the last that was written has yet to be synced.
    pub(super) is_dirty: bool,
}

impl MarksFile {
    /// The file, which holds `stored`. It is written again before it is trusted, since its last
    /// sync may have failed.
    pub fn new(file: File, stored: Marks) -> Self {
        Self {
            file: CachedFile::Open(file),
            last: Marks { revision: 0, ..stored },
            is_dirty: false,
        }
    }

    /// Makes the file of a log whose manifest is about to be written.
    pub fn create(dir: &Dir, layout: &Layout) -> Result<()> {
        let high_watermark = layout.head.high_watermark;
        let marks = Marks { sequence: 0, revision: 0, high_watermark, active: *layout.active() };
        let file = dir.create(MARKS)?;
        file.write(0, &marks.encode(layout.id))?;
        file.sync()
    }

    #[inline]
    pub(super) fn file(&mut self, writer_lock: &WriterLock) -> Result<&File> {
        self.file.get(|closed| {
            writer_lock.reopen(closed).inspect(|file| writer_lock.anchor_to(file.clone()))
        })
    }
}
