//! The manifest's file: a list of edits, which is replaced whole once most of them are obsolete.

use crate::Result;
use crate::dir::{Dir, File};
use crate::files::{CachedFile, WriterLock};
use crate::format::{Edit, FileKind, Layout, MANIFEST};

const NEW_MANIFEST: &str = "manifest.new";

#[derive(Debug)]
pub(crate) struct ManifestFile {
    pub(super) file: CachedFile,
    /// Where the next edit goes.
    size: u64,
    /// The format that its edits must be in.
    pub(super) is_format_2: bool,
}

impl ManifestFile {
    /// A manifest whose whole edits end at `size`.
    pub fn new(file: File, size: u64, is_format_2: bool) -> Self {
        Self { file: CachedFile::Open(file), size, is_format_2 }
    }

    /// Writes a manifest of one edit, under a name that nobody reads.
    pub fn draft(dir: &Dir, bytes: &[u8]) -> Result<Self> {
        let file = dir.create(NEW_MANIFEST)?;
        file.write(0, bytes)?;
        file.sync()?;
        Ok(Self {
            file: CachedFile::Open(File { path: dir.join(MANIFEST), ..file }),
            size: bytes.len() as u64,
            is_format_2: FileKind::of_manifest(bytes) == FileKind::Manifest2,
        })
    }

    /// Puts the draft in place. The caller syncs the directory.
    pub fn install(dir: &Dir) -> Result<()> {
        dir.rename(NEW_MANIFEST, MANIFEST)
    }

    pub fn discard_draft(dir: &Dir) {
        dir.discard(NEW_MANIFEST);
    }

    /// Fails the log unless the directory and the manifest are still its own.
    pub(super) fn check_in_place(&mut self, writer_lock: &WriterLock) -> Result<()> {
        writer_lock.check_directory()?;
        writer_lock.check_in_place(self.file.get(|closed| writer_lock.reopen(closed))?, self.size)
    }

    pub(super) fn append(&mut self, writer_lock: &WriterLock, edit: &Edit) -> Result<()> {
        let (dir, file) = (&writer_lock.dir, self.file.get(|closed| writer_lock.reopen(closed))?);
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
    pub(super) fn is_bloated(&self, layout: &Layout) -> bool {
        let segment_bytes = if self.is_format_2 { 80 } else { 64 };
        let url_bytes = layout.head.bucket.as_ref().map_or(0, |it| it.url.len() as u64);
        self.size
            > 4096
                + 4 * url_bytes
                + 4 * (segment_bytes * layout.segments.len() + 16 * layout.history.0.len()) as u64
    }
}
