//! A directory as a bucket, with the syncs and the conditional writes that a bucket has.
//!
//! A write goes to a temporary file, which takes the object's name under a lock on its folder.

use std::fs::{self, File, Permissions, TryLockError};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use log_segment::{Error, Result};

use super::{Objects, Version};

#[derive(Debug)]
pub(crate) struct Directory(pub PathBuf);

fn version_of(bytes: &[u8]) -> Version {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    format!("{}-{:x}", bytes.len(), hasher.finish())
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// How long a writer waits for another, which may have been paused.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

struct FolderLock(File);

impl FolderLock {
    fn take(folder: &Path) -> io::Result<Self> {
        let (file, started) = (File::open(folder)?, Instant::now());
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other("another writer keeps its folder locked"));
                }
                locked => return Ok(locked.map(|()| Self(file))?),
            }
        }
    }
}

/// Closing would not unlock it while a forked child has the descriptor.
impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Directory {
    fn with<T>(
        &self,
        action: &str,
        key: &str,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        // A bucket that is not mounted must not pass for one without objects.
        fs::metadata(&self.0).map_err(|cause| Error::io("use the bucket", &self.0, &cause))?;
        let path = self.0.join(key);
        work(&path).map_err(|cause| Error::io(action, &path, &cause))
    }

    /// Another writer may have made a folder and not synced its parent, so all are synced.
    fn sync_up_from(&self, folder: &Path) -> io::Result<()> {
        let mut folders = folder.ancestors().take_while(|it| it.starts_with(&self.0));
        folders.try_for_each(|folder| File::open(folder)?.sync_all())?;
        match File::open(self.0.join("..")) {
            // Then the root is not of our making.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            parent => parent?.sync_all(),
        }
    }
}

impl Objects for Directory {
    fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        let read = self.with("read", key, |path| unless_missing(fs::read(path)))?;
        Ok(read.map(|bytes| (version_of(&bytes), bytes)).map(|(version, it)| (it.into(), version)))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.with("read", key, |path| {
            let Some(mut file) = unless_missing(File::open(path))? else { return Ok(None) };
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(range.start))?;
            file.take(range.end - range.start).read_to_end(&mut bytes)?;
            Ok(Some(bytes.into()))
        })
    }

    fn put_if(
        &self,
        key: &str,
        bytes: Bytes,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        self.with("write", key, |path| {
            let (folder, name) =
                path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
            fs::create_dir_all(folder)?;
            // What a crash leaves of a pack has a name that starts as the pack's, and is collected so.
            let mut builder = tempfile::Builder::new();
            let builder =
                builder.prefix(name).suffix(".new").permissions(Permissions::from_mode(0o666));
            let mut new = builder.tempfile_in(folder)?;
            new.write_all(&bytes)?;
            new.as_file().sync_all()?;
            {
                let _lock = FolderLock::take(folder)?;
                if unless_missing(fs::read(path))?.map(|old| version_of(&old)).as_ref() != expected
                {
                    return Ok(None);
                }
                new.persist(path)?;
            }
            self.sync_up_from(folder).map(|()| Some(version_of(&bytes)))
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.with("list", folder, |path| {
            let mut names = Vec::new();
            for entry in unless_missing(fs::read_dir(path))?.into_iter().flatten() {
                let entry = entry?;
                if entry.file_type()?.is_file() {
                    names.extend(entry.file_name().into_string());
                }
            }
            Ok(names)
        })
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.with("delete", key, |path| unless_missing(fs::remove_file(path)).map(drop))
    }
}
