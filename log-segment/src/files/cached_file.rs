//! A writer's file that the file cache may close, to be opened again by name when it is next
//! needed.

use std::path::PathBuf;

use crate::Result;
use crate::dir::{Dir, File, displaced};
use crate::disk::{Access, FileIdentity};

/// What it takes to find a file again, and to tell it from another that has taken its name.
#[derive(Clone, Debug)]
pub(crate) struct ClosedFile {
    path: PathBuf,
    identity: FileIdentity,
}

impl ClosedFile {
    /// `None` if the disk cannot tell the file from a replacement, so that it must stay open.
    pub fn of(file: &File) -> Option<Self> {
        Some(Self { path: file.path.clone(), identity: file.raw.identity()? })
    }

    /// The inner error says that the file is no longer there. The outer one may pass.
    pub fn reopen(&self, dir: &Dir) -> Result<Result<File>> {
        let file = dir.open_path(self.path.clone(), Access::Write)?;
        let same = file.filter(|file| file.raw.identity() == Some(self.identity));
        Ok(same.ok_or_else(|| displaced(&self.path)))
    }
}

#[derive(Debug)]
pub(crate) enum CachedFile {
    Open(File),
    Closed(ClosedFile),
}

impl CachedFile {
    /// The file. If it has been closed, `reopen` is asked for it.
    #[inline]
    pub fn get(&mut self, reopen: impl FnOnce(&ClosedFile) -> Result<File>) -> Result<&File> {
        if let Self::Closed(closed) = self {
            *self = Self::Open(reopen(closed)?);
        }
        match self {
            Self::Open(file) => Ok(file),
            Self::Closed(_) => unreachable!("it has just been opened"),
        }
    }

    /// Says whether it is closed now.
    pub fn close(&mut self) -> bool {
        if let Self::Open(file) = self
            && let Some(closed) = ClosedFile::of(file)
        {
            *self = Self::Closed(closed);
        }
        matches!(self, Self::Closed(_))
    }
}
