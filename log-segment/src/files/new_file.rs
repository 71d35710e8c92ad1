//! A segment's or a checkpoint's file, from its creation until the manifest lists it.

use std::sync::Arc;

use log_core::Offset;

use super::writer_lock::WriterLock;
use crate::Result;
use crate::dir::File;
use crate::disk::Access;
use crate::format::{Extension, SPARE};

/// A file that the manifest does not list yet. It is removed unless it is kept.
#[derive(Debug)]
pub(crate) struct NewFile {
    pub file: File,
    pub generation: u64,
    writer_lock: Arc<WriterLock>,
    name: String,
    /// Where the writes so far end.
    written: u64,
    is_kept: bool,
}

impl NewFile {
    pub fn create(writer_lock: &Arc<WriterLock>, kind: Extension, offset: Offset) -> Result<Self> {
        let generation = writer_lock.take_generation();
        let name = kind.name(offset, generation);
        let file = writer_lock.while_held(|dir| dir.create(&name))?;
        Ok(Self::new(writer_lock, file, generation, name))
    }

    fn new(writer_lock: &Arc<WriterLock>, file: File, generation: u64, name: String) -> Self {
        let writer_lock = writer_lock.clone();
        Self { file, generation, writer_lock, name, written: 0, is_kept: false }
    }

    /// A segment's file that is the spare under a new name, if nobody is still reading that.
    pub fn reuse(writer_lock: &Arc<WriterLock>, offset: Offset) -> Result<Option<Self>> {
        let generation = writer_lock.take_generation();
        let name = Extension::Segment.name(offset, generation);
        // The name comes first, since retention may replace the spare at any moment.
        if writer_lock.while_held(|dir| dir.rename(SPARE, &name)).is_err() {
            return Ok(None);
        }
        let file = writer_lock.dir.open(&name, Access::Write)?;
        let new = file.map(|file| Self::new(writer_lock, file, generation, name));
        Ok(new.filter(|new| new.file.raw.is_private()))
    }

    /// A write would make a shortened file long again, and so hide the loss: it looks first.
    pub fn write(&mut self, position: u64, bytes: &[u8]) -> Result<()> {
        self.file.check_in_place(self.written)?;
        self.file.write(position, bytes)?;
        self.written = self.written.max(position + bytes.len() as u64);
        Ok(())
    }

    /// Makes it durable, name and all. This must come before the manifest lists it.
    pub fn make_durable(&self) -> Result<()> {
        self.sync_contents()?;
        self.sync_name()
    }

    pub fn sync_contents(&self) -> Result<()> {
        self.file.sync()
    }

    pub fn sync_name(&self) -> Result<()> {
        self.writer_lock.dir.sync()?;
        self.file.check_in_place(self.written)
    }

    pub fn keep(mut self) -> File {
        self.is_kept = true;
        self.file.clone()
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        // After a failure the manifest may list it. If not, the next open removes it.
        if !self.is_kept && self.writer_lock.failure().is_none() {
            let _ = self.writer_lock.while_held(|dir| dir.remove(&self.name));
        }
    }
}
