//! The disk traits on the simulated machine.

use std::io;
use std::ops::Range;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::{Arc, MutexGuard};

use super::file::File;
use super::state::{Change, Node, State, errno};
use super::{SimDisk, absolute};
use crate::disk::{Access, Disk, DiskFile, Lock};
use crate::locks::Mutex;

impl SimDisk {
    fn call(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.0.lock();
        state.whole_call()?;
        Ok(state)
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let (path, mut state) = (absolute(path), self.call()?);
        if access == Access::Create {
            state.create(path.clone(), Node::File(Arc::default()))?;
        }
        let (file, life) = (state.file(&path)?, state.life);
        file.lock().handles += 1;
        Ok(Arc::new(SimFile { disk: self.clone(), file, life, access }))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let (dir, state) = (absolute(dir), self.call()?);
        state.dir(Some(&dir))?;
        let inside = state.names.keys().filter(|path| path.parent() == Some(&dir));
        Ok(inside.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect())
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let (dir, mut state) = (absolute(dir), self.call()?);
        if state.names.contains_key(&dir) {
            return Err(errno(libc::EEXIST));
        }
        state.create(dir, Node::Dir)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, mut state) = (absolute(from), self.call()?);
        let link = Some((absolute(to), Node::File(state.file(&from)?)));
        state.change(Change { unlink: Some(from), link });
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (path, mut state) = (absolute(path), self.call()?);
        state.file(&path)?;
        state.change(Change { unlink: Some(path), link: None });
        Ok(())
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        let (dir, mut state) = (absolute(dir), self.call()?);
        state.dir(Some(&dir))?;
        if state.names.keys().any(|path| path.parent() == Some(&dir)) {
            return Err(errno(libc::ENOTEMPTY));
        }
        state.change(Change { unlink: Some(dir), link: None });
        Ok(())
    }

    #[track_caller]
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let (dir, mut state) = (absolute(dir), self.0.lock());
        if state.sync_call(Location::caller())? {
            return Err(errno(libc::EIO));
        }
        state.dir(Some(&dir))?;
        if state.skipped_sync != Some(Location::caller()) {
            state.sync_dir(&dir);
        }
        Ok(())
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        let (path, mut state) = (absolute(path), self.call()?);
        if !state.names.contains_key(&path) {
            state.create(path.clone(), Node::File(Arc::default()))?;
        }
        let is_free = state.locks.insert(path.clone());
        Ok(is_free
            .then(|| Box::new(SimLock { disk: self.clone(), path, life: state.life }) as Lock))
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        Ok(self.call()?.locks.contains(&absolute(path)))
    }

    fn free_bytes(&self, _dir: &Path) -> io::Result<u64> {
        Ok(self.call()?.free_bytes())
    }

    fn now(&self) -> i64 {
        self.0.lock().now
    }

    fn random(&self) -> u64 {
        self.0.lock().rng.u64(..)
    }
}

#[derive(Debug)]
struct SimLock {
    disk: SimDisk,
    path: PathBuf,
    life: u64,
}

impl Drop for SimLock {
    fn drop(&mut self) {
        let mut state = self.disk.0.lock();
        if state.life == self.life {
            state.locks.remove(&self.path);
        }
    }
}

#[derive(Debug)]
struct SimFile {
    disk: SimDisk,
    file: Arc<Mutex<File>>,
    life: u64,
    access: Access,
}

impl SimFile {
    fn alive(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.disk.0.lock();
        if state.life == self.life { Ok(state) } else { Err(errno(libc::EIO)) }
    }

    fn writable(&self) -> io::Result<MutexGuard<'_, State>> {
        if self.access == Access::Read { Err(errno(libc::EBADF)) } else { self.alive() }
    }

    /// The size to which the file can grow.
    fn room(&self, state: &State) -> u64 {
        let size = self.file.lock().cache.size as u64;
        size + state.free_bytes()
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        self.file.lock().handles -= 1;
    }
}

impl DiskFile for SimFile {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.alive()?.whole_call()?;
        Ok(self.file.lock().cache.read(position as usize, buffer))
    }

    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.writable()?;
        let room = self.room(&state).saturating_sub(position) as usize;
        // A write that fails has still written whole sectors, or all that there was room for.
        let (length, outcome) = match state.call()? {
            true => (state.rng.usize(..=bytes.len().min(room)) & !511, Err(errno(libc::EIO))),
            false if room < bytes.len() => (room, Err(errno(libc::ENOSPC))),
            false => (bytes.len(), Ok(())),
        };
        if length > 0 {
            self.file.lock().write(position as usize, &bytes[..length]);
        }
        outcome
    }

    #[track_caller]
    fn sync(&self) -> io::Result<()> {
        let mut state = self.alive()?;
        if state.sync_call(Location::caller())? {
            self.file.lock().fail_sync(&mut state.rng);
            return Err(errno(libc::EIO));
        }
        if state.skipped_sync != Some(Location::caller()) {
            self.file.lock().sync();
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        self.alive()?.whole_call()?;
        Ok(self.file.lock().cache.size as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.writable()?.whole_call()?;
        self.file.lock().truncate(size as usize);
        Ok(())
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        let mut state = self.writable()?;
        state.whole_call()?;
        let (start, end) = (range.start as usize, range.end as usize);
        let holes = self.file.lock().hole_bytes(start..end) as u64;
        if range.end + holes > self.room(&state) {
            return Err(errno(libc::ENOSPC));
        }
        let mut file = self.file.lock();
        file.fill_holes(start..end);
        file.cache.size = end.max(file.cache.size);
        Ok(())
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        self.writable()?.whole_call()?;
        self.file.lock().punch_hole(range.start as usize..range.end as usize);
        Ok(())
    }

    fn is_at(&self, path: &Path, min_size: u64) -> io::Result<bool> {
        let named = self.alive()?.file(&absolute(path));
        let is_same = named.is_ok_and(|file| Arc::ptr_eq(&file, &self.file));
        Ok(is_same && self.file.lock().cache.size as u64 >= min_size)
    }

    fn prepare(&self, range: Range<u64>) {
        if self.writable().is_ok_and(|state| !state.has_crashed()) {
            self.file.lock().zero(range.start as usize..range.end as usize);
        }
    }

    fn is_private(&self) -> bool {
        self.file.lock().handles == 1
    }

    fn evict(&self, position: u64) {
        if self.alive().is_ok() {
            self.file.lock().evict(position as usize);
        }
    }
}
