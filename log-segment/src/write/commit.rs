//! Keeps the manifest and the marks. An edit of the manifest is the one commit point of every
//! change of shape: new files are durable before it, and old ones are removed after.

use log_core::LogId;

use super::{Claim, Dropping, Removed, Writer};
use crate::dir::{self, Dir, File};
use crate::format::{Edit, Layout, Marks, Saved, Segment};
use crate::store::{Reach, Store, View};
use crate::{Error, Result};

pub(crate) const NEW_MANIFEST: &str = "manifest.new";
#[derive(Debug)]
pub(crate) struct ManifestFile {
    pub file: File,
    /// Where the next edit goes.
    pub size: u64,
}

impl ManifestFile {
    /// Writes a manifest of one edit, under a name that nobody reads.
    pub fn draft(dir: &Dir, bytes: &[u8]) -> Result<Self> {
        let file = dir.create(NEW_MANIFEST)?;
        file.write(0, bytes)?;
        file.sync()?;
        Ok(Self { file: File { path: dir.join(dir::MANIFEST), ..file }, size: bytes.len() as u64 })
    }

    /// Puts the draft in place. The caller syncs the directory.
    pub fn install(dir: &Dir) -> Result<()> {
        dir.rename(NEW_MANIFEST, dir::MANIFEST)
    }

    pub fn discard_draft(dir: &Dir) {
        dir.discard(NEW_MANIFEST);
    }

    /// Fails the log unless the directory and the manifest are still its own.
    pub(super) fn check_in_place(&self, claim: &Claim) -> Result<()> {
        claim.check_directory()?;
        claim.check_in_place(&self.file, self.size)
    }

    fn append(&mut self, dir: &Dir, edit: &Edit) -> Result<()> {
        let mut bytes = Vec::new();
        edit.encode(dir.disk.random(), &mut bytes);
        dir.with_reserve(|| self.file.write(self.size, &bytes))?;
        // A full disk that shows only now has still left the edit in the cache.
        self.file
            .sync()
            .map_err(|error| error.leading_to(crate::ErrorKind::Io, "an edit is in doubt"))?;
        self.size += bytes.len() as u64;
        Ok(())
    }

    /// Whether most of the file is edits that no longer matter.
    fn is_bloated(&self, layout: &Layout) -> bool {
        self.size > 4096 + 4 * (64 * layout.segments.len() + 16 * layout.history.0.len()) as u64
    }
}

#[derive(Debug)]
pub(crate) struct MarksFile {
    pub file: File,
    pub last: Marks,
    /// Whether the last that was written has yet to be synced.
    pub is_dirty: bool,
}

impl MarksFile {
    /// Makes the file of a log whose manifest is about to be written.
    pub fn create(dir: &Dir, layout: &Layout) -> Result<()> {
        let high_watermark = layout.head.high_watermark;
        let marks = Marks { sequence: 0, revision: 0, high_watermark, active: *layout.active() };
        let file = dir.create(dir::MARKS)?;
        file.write(0, &marks.encode(layout.id))?;
        file.sync()
    }

    fn write(&mut self, marks: Marks, id: LogId) -> Result<()> {
        if marks != self.last || self.last.sequence == 0 {
            let next = Marks { sequence: marks.sequence + 1, ..marks };
            self.is_dirty = true;
            self.file.write(0, &next.encode(id))?;
            self.last = next;
        }
        Ok(())
    }
}

impl Store {
    /// Writes the marks as they stand in the view, for recovery and for other processes.
    pub fn publish(&self, writer: &Writer) -> Result<()> {
        self.write_marks(writer, false)
    }

    /// As [`Self::publish`], for an open or an edit, which must work on a full disk. Where the file
    /// system copies on write, even writing over the marks takes room.
    pub fn publish_with_reserve(&self, writer: &Writer) -> Result<()> {
        self.write_marks(writer, true)
    }

    fn write_marks(&self, writer: &Writer, with_reserve: bool) -> Result<()> {
        let Some(marks) = &mut *writer.marks.lock() else { return Err(Error::closed()) };
        let view = self.view();
        let now = Marks {
            sequence: marks.last.sequence,
            revision: view.layout.head.revision,
            high_watermark: view.end(Reach::Committed),
            active: *view.layout.active(),
        };
        drop(view);
        let mut write = || marks.write(now, self.id);
        let written = if with_reserve { self.dir.with_reserve(write) } else { write() };
        written.map_err(|error| writer.claim.fail(&error))
    }

    /// Until the marks are synced, a power cut makes damage below them look like a torn write.
    pub fn sync_marks(&self, writer: &Writer) -> Result<()> {
        let file = match &mut *writer.marks.lock() {
            Some(marks) if marks.is_dirty => {
                marks.is_dirty = false;
                marks.file.clone()
            }
            _ => return Ok(()),
        };
        file.sync().map_err(|error| writer.claim.fail(&error))
    }

    /// Makes the change that `build` describes, durably and atomically.
    pub fn commit(&self, build: impl FnOnce(&View, &mut Edit) -> Result<()>) -> Result<()> {
        self.commit_and(Dropping::ForGood, build, |_| {}).map(|removed| self.wind_down(removed))
    }

    /// As [`Self::commit`]. Readers see the edit together with what `adjust` does to the view.
    /// After any error but an unknown outcome, nothing has changed.
    pub fn commit_and(
        &self,
        dropping: Dropping,
        build: impl FnOnce(&View, &mut Edit) -> Result<()>,
        adjust: impl FnOnce(&mut View),
    ) -> Result<Removed> {
        let writer = self.writable()?;
        let Some(manifest) = &mut *writer.manifest.lock() else { return Err(Error::closed()) };
        writer.claim.check()?;
        let view = self.view();
        let mut edit = view.layout.edit();
        edit.head.next_generation = writer.claim.next_generation();
        edit.head.high_watermark = view.end(Reach::Committed);
        build(&view, &mut edit)?;
        let (segments, checkpoints) = dropped(&view.layout, &edit);
        let keeps_spare = self.keeps_spare(view.layout.head.role);
        drop(view);

        manifest.check_in_place(&writer.claim)?;
        manifest.append(&self.dir, &edit).map_err(|error| writer.claim.fail_unless_full(error))?;
        // A sync can take long, and files are about to be deleted by name.
        manifest.check_in_place(&writer.claim).map_err(|error| writer.claim.fail(&error))?;
        self.update(|view| {
            view.layout.apply(&edit);
            adjust(view);
        });
        self.publish_with_reserve(writer)?;
        checkpoints.iter().for_each(|saved| self.dir.discard(&saved.name()));
        let removed = self.retire(&segments, keeps_spare.then_some(dropping));
        self.tidy(manifest).map_err(|error| writer.claim.fail(&error))?;
        Ok(removed)
    }

    /// Replaces a bloated manifest with one that says the same.
    fn tidy(&self, manifest: &mut ManifestFile) -> Result<()> {
        let view = self.view();
        if !manifest.is_bloated(&view.layout) {
            return Ok(());
        }
        let bytes = view.layout.encode();
        drop(view);
        let Ok(draft) = ManifestFile::draft(&self.dir, &bytes) else {
            ManifestFile::discard_draft(&self.dir);
            return Ok(());
        };
        ManifestFile::install(&self.dir)?;
        *manifest = draft;
        self.dir.sync()
    }
}

fn dropped(layout: &Layout, edit: &Edit) -> (Vec<Segment>, Vec<Saved>) {
    let stays = |generation| edit.segments.with.iter().any(|it| it.generation == generation);
    let segments = layout.segments[edit.segments.range.clone()].iter();
    let checkpoints = layout.head.checkpoints.iter();
    (
        segments.filter(|segment| !stays(segment.generation)).copied().collect(),
        checkpoints.filter(|saved| !edit.head.checkpoints.contains(saved)).copied().collect(),
    )
}
