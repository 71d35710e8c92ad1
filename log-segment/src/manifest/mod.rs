//! Keeps the manifest and the marks. An edit of the manifest is the one commit point of every
//! roll, trim, cut and swap: new files are durable before it, and old ones are removed after.

mod file;
mod marks;
mod retire;

use std::sync::Arc;

pub(crate) use file::ManifestFile;
pub(crate) use marks::MarksFile;
use retire::retire;
pub(crate) use retire::{DropCause, Removed, keeps_spare};

use crate::files::WriterLock;
use crate::format::{CheckpointInfo, Edit, Layout, LogKind, Marks, SPARE, Segment};
use crate::locks::Mutex;
use crate::segments::{LogState, OpenSegment, ReadLimit, Segments};
use crate::wakeups::Wakeups;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Manifest {
    segments: Arc<Segments>,
    writer_lock: Arc<WriterLock>,
    wakeups: Arc<Wakeups>,
    /// Both are `None` once the log is closed. The first is held throughout an edit.
    file: Mutex<Option<ManifestFile>>,
    marks: Mutex<Option<MarksFile>>,
}

impl Manifest {
    pub fn new(
        segments: Arc<Segments>,
        writer_lock: Arc<WriterLock>,
        wakeups: Arc<Wakeups>,
        file: ManifestFile,
        marks: MarksFile,
    ) -> Self {
        Self {
            segments,
            writer_lock,
            wakeups,
            file: Mutex::new(Some(file)),
            marks: Mutex::new(Some(marks)),
        }
    }

    /// Fails the log unless its directory, manifest and marks are still in place. It gives `false`
    /// and does not wait if an edit is under way, which makes the same check.
    pub fn try_check_in_place(&self) -> Result<bool> {
        match self.file.try_lock().as_deref_mut() {
            Some(Some(file)) => file.check_in_place(&self.writer_lock).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Waits for an edit that is under way, and refuses any more. The marks can still be written.
    pub fn refuse_edits(&self) {
        *self.file.lock() = None;
    }

    /// Lets go of the marks, and removes the spare segment.
    pub fn close(&self) {
        if keeps_spare(&self.segments.options, self.kind()) {
            let _ = self.writer_lock.while_held(|dir| dir.remove(SPARE));
        }
        *self.marks.lock() = None;
    }

    fn kind(&self) -> LogKind {
        self.segments.state().layout.head.kind
    }

    /// Writes the current marks, for recovery and for other processes.
    pub fn write_marks(&self) -> Result<()> {
        self.write_marks_if_changed(false)
    }

    /// As [`Self::write_marks`], for an open or an edit, which must work on a full disk. Where the
    /// file system copies on write, even writing over the marks takes room.
    pub fn write_marks_with_reserve(&self) -> Result<()> {
        self.write_marks_if_changed(true)
    }

    fn write_marks_if_changed(&self, with_reserve: bool) -> Result<()> {
        let Some(marks) = &mut *self.marks.lock() else { return Err(Error::closed()) };
        let state = self.segments.state();
        let now = Marks {
            sequence: marks.last.sequence,
            revision: state.layout.head.revision,
            high_watermark: state.end(ReadLimit::Committed),
            active: *state.layout.active(),
        };
        drop(state);
        if now == marks.last && now.sequence > 0 {
            return Ok(());
        }
        let next = Marks { sequence: now.sequence + 1, ..now };
        let (file, bytes) = (marks.file(&self.writer_lock)?, next.encode(self.segments.id));
        let write = || file.write(0, &bytes);
        let written = if with_reserve { self.segments.dir.with_reserve(write) } else { write() };
        marks.is_dirty = true;
        written.map_err(|error| self.writer_lock.fail(&error))?;
        marks.last = next;
        self.wakeups.tick.set();
        Ok(())
    }

    /// Until the marks are synced, a power cut makes damage below them look like a torn write.
    pub fn sync_marks(&self) -> Result<()> {
        let file = match &mut *self.marks.lock() {
            Some(marks) if marks.is_dirty => {
                let file = marks.file(&self.writer_lock)?.clone();
                marks.is_dirty = false;
                file
            }
            _ => return Ok(()),
        };
        file.sync().map_err(|error| self.writer_lock.fail(&error))
    }

    /// Closes the manifest and the marks for the file cache, and says whether it could. The marks
    /// may be unsynced: their lock keeps the inode in memory, and with it any error for the next
    /// sync.
    pub fn close_files(&self) -> bool {
        let Some(mut manifest) = self.file.try_lock() else { return false };
        let Some(mut marks) = self.marks.try_lock() else { return false };
        let (Some(manifest), Some(marks)) = (&mut *manifest, &mut *marks) else { return true };
        manifest.file.close() && marks.file.close() && self.writer_lock.close_anchor()
    }

    pub fn reopen_files(&self) -> Result<()> {
        self.marks.lock().as_mut().ok_or_else(Error::closed)?.file(&self.writer_lock)?;
        self.file.lock().as_mut().ok_or_else(Error::closed)?.check_in_place(&self.writer_lock)
    }

    /// Makes the change that `build` describes, durably and atomically.
    pub fn commit(&self, build: impl FnOnce(&LogState, &mut Edit) -> Result<()>) -> Result<()> {
        self.commit_edit(DropCause::Explicit, None, build)
            .map(|removed| removed.wind_down(&self.segments))
    }

    /// As [`Self::commit`], but leaves it to the caller to free the files that the edit drops. If
    /// the edit starts a new active segment, readers get `new_active` together with it. After any
    /// error but an unknown outcome, nothing has changed.
    pub fn commit_edit(
        &self,
        cause: DropCause,
        new_active: Option<Arc<OpenSegment>>,
        build: impl FnOnce(&LogState, &mut Edit) -> Result<()>,
    ) -> Result<Removed> {
        self.segments.check()?;
        self.writer_lock.check()?;
        let Some(manifest) = &mut *self.file.lock() else { return Err(Error::closed()) };
        self.writer_lock.check()?;
        let state = self.segments.state();
        let mut edit = state.layout.edit();
        edit.head.next_generation = self.writer_lock.next_generation();
        edit.head.high_watermark = state.end(ReadLimit::Committed);
        build(&state, &mut edit)?;
        edit.head.is_format_2 |= manifest.is_format_2 || edit.needs_format_2();
        let (segments, checkpoints) = dropped(&state.layout, &edit);
        let keeps_spare = keeps_spare(&self.segments.options, state.layout.head.kind);
        drop(state);

        // Both files are opened first, so that a lack of descriptors leaves the log as it was.
        self.marks.lock().as_mut().map(|marks| marks.file(&self.writer_lock)).transpose()?;
        manifest.check_in_place(&self.writer_lock)?;
        if edit.head.is_format_2 && !manifest.is_format_2 {
            self.raise_format(manifest)?;
        }
        manifest
            .append(&self.writer_lock, &edit)
            .map_err(|error| self.writer_lock.fail_unless_full(error))?;
        // A sync can take long, and files are about to be deleted by name.
        manifest
            .check_in_place(&self.writer_lock)
            .map_err(|error| self.writer_lock.fail(&error))?;
        self.segments.apply(&edit, new_active);
        self.write_marks_with_reserve()?;
        checkpoints.iter().for_each(|saved| self.segments.dir.discard(&saved.name()));
        let removed = retire(&self.segments.dir, &segments, keeps_spare.then_some(cause));
        self.rewrite_if_bloated(manifest).map_err(|error| self.writer_lock.fail(&error))?;
        Ok(removed)
    }

    /// Replaces a bloated manifest with one that says the same.
    fn rewrite_if_bloated(&self, manifest: &mut ManifestFile) -> Result<()> {
        let state = self.segments.state();
        if !manifest.is_bloated(&state.layout) {
            return Ok(());
        }
        let bytes = state.layout.encode();
        drop(state);
        let Ok(draft) = ManifestFile::draft(&self.segments.dir, &bytes) else {
            ManifestFile::discard_draft(&self.segments.dir);
            return Ok(());
        };
        self.replace(manifest, draft)
    }

    /// Replaces the manifest with one that says the same in format 2. From then on, a release that
    /// knows only format 1 refuses the log before it looks at any other file.
    fn raise_format(&self, manifest: &mut ManifestFile) -> Result<()> {
        let (dir, mut layout) = (&self.segments.dir, self.segments.state().layout.clone());
        layout.head.is_format_2 = true;
        let draft = dir.with_reserve(|| ManifestFile::draft(dir, &layout.encode()));
        let draft = draft.inspect_err(|_| ManifestFile::discard_draft(dir))?;
        self.replace(manifest, draft).map_err(|error| self.writer_lock.fail(&error))
    }

    fn replace(&self, manifest: &mut ManifestFile, draft: ManifestFile) -> Result<()> {
        ManifestFile::install(&self.segments.dir)?;
        *manifest = draft;
        self.segments.dir.sync()
    }
}

fn dropped(layout: &Layout, edit: &Edit) -> (Vec<Segment>, Vec<CheckpointInfo>) {
    let stays = |generation| edit.segments.with.iter().any(|it| it.generation == generation);
    let segments = layout.segments[edit.segments.range.clone()].iter();
    let checkpoints = layout.head.checkpoints.iter();
    (
        segments.filter(|segment| !stays(segment.generation)).copied().collect(),
        checkpoints.filter(|saved| !edit.head.checkpoints.contains(saved)).copied().collect(),
    )
}
