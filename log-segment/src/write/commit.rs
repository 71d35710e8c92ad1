//! Keeps the manifest and the marks. An edit of the manifest is the one commit point of every
//! change of shape: new files are durable before it, and old ones are removed after.

use super::{CachedFile, Claim, Dropping, Removed, Writer};
use crate::dir::{self, Dir, File};
use crate::format::{Edit, Layout, Marks, Saved, Segment};
use crate::store::{Reach, Store, View};
use crate::{Error, Result};

pub(crate) const NEW_MANIFEST: &str = "manifest.new";
#[derive(Debug)]
pub(crate) struct ManifestFile {
    pub file: CachedFile,
    /// Where the next edit goes.
    pub size: u64,
}

impl ManifestFile {
    /// Writes a manifest of one edit, under a name that nobody reads.
    pub fn draft(dir: &Dir, bytes: &[u8]) -> Result<Self> {
        let file = dir.create(NEW_MANIFEST)?;
        file.write(0, bytes)?;
        file.sync()?;
        Ok(Self {
            file: CachedFile::Open(File { path: dir.join(dir::MANIFEST), ..file }),
            size: bytes.len() as u64,
        })
    }

    /// Puts the draft in place. The caller syncs the directory.
    pub fn install(dir: &Dir) -> Result<()> {
        dir.rename(NEW_MANIFEST, dir::MANIFEST)
    }

    pub fn discard_draft(dir: &Dir) {
        dir.discard(NEW_MANIFEST);
    }

    /// Fails the log unless the directory and the manifest are still its own.
    pub(super) fn check_in_place(&mut self, claim: &Claim) -> Result<()> {
        claim.check_directory()?;
        claim.check_in_place(self.file.get(|closed| claim.reopen(closed))?, self.size)
    }

    fn append(&mut self, claim: &Claim, edit: &Edit) -> Result<()> {
        let (dir, file) = (&claim.dir, self.file.get(|closed| claim.reopen(closed))?);
        let mut bytes = Vec::new();
        edit.encode(dir.disk.random(), &mut bytes);
        dir.with_reserve(|| file.write(self.size, &bytes))?;
        // A full disk that shows only now has still left the edit in the cache.
        file.sync()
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
    pub file: CachedFile,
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

    #[inline]
    fn file(&mut self, claim: &Claim) -> Result<&File> {
        self.file.get(|closed| claim.reopen(closed).inspect(|file| claim.anchor_to(file.clone())))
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
        if now == marks.last && now.sequence > 0 {
            return Ok(());
        }
        let next = Marks { sequence: now.sequence + 1, ..now };
        let (file, bytes) = (marks.file(&writer.claim)?, next.encode(self.id));
        let write = || file.write(0, &bytes);
        let written = if with_reserve { self.dir.with_reserve(write) } else { write() };
        marks.is_dirty = true;
        written.map_err(|error| writer.claim.fail(&error))?;
        marks.last = next;
        writer.wakeups.tick.set();
        Ok(())
    }

    /// Until the marks are synced, a power cut makes damage below them look like a torn write.
    pub fn sync_marks(&self, writer: &Writer) -> Result<()> {
        let file = match &mut *writer.marks.lock() {
            Some(marks) if marks.is_dirty => {
                let file = marks.file(&writer.claim)?.clone();
                marks.is_dirty = false;
                file
            }
            _ => return Ok(()),
        };
        file.sync().map_err(|error| writer.claim.fail(&error))
    }

    /// Closes the manifest and the marks for the file cache, and says whether it could. The marks may
    /// be unsynced: their lock keeps the inode in memory, and with it any error for the next sync.
    pub(super) fn close_metadata_files(&self, writer: &Writer) -> bool {
        let Some(mut manifest) = writer.manifest.try_lock() else { return false };
        let Some(mut marks) = writer.marks.try_lock() else { return false };
        let (Some(manifest), Some(marks)) = (&mut *manifest, &mut *marks) else { return true };
        manifest.file.close() && marks.file.close() && writer.claim.close_anchor()
    }

    pub(super) fn reopen_metadata_files(&self, writer: &Writer) -> Result<()> {
        writer.marks.lock().as_mut().ok_or_else(Error::closed)?.file(&writer.claim)?;
        writer.manifest.lock().as_mut().ok_or_else(Error::closed)?.check_in_place(&writer.claim)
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

        // Both files are opened first, so that a lack of descriptors leaves the log as it was.
        writer.marks.lock().as_mut().map(|marks| marks.file(&writer.claim)).transpose()?;
        manifest.check_in_place(&writer.claim)?;
        manifest
            .append(&writer.claim, &edit)
            .map_err(|error| writer.claim.fail_unless_full(error))?;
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
