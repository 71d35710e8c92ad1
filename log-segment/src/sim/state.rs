//! The simulated machine: names, files, locks, and the faults that are due.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;

use super::file::File;
use crate::locks::Mutex;

#[derive(Clone, Debug)]
pub(super) enum Node {
    Dir,
    File(Arc<Mutex<File>>),
}

/// One atomic change to a directory. With both parts, it is a rename.
#[derive(Clone, Debug)]
pub(super) struct Change {
    pub unlink: Option<PathBuf>,
    pub link: Option<(PathBuf, Node)>,
}

type Names = BTreeMap<PathBuf, Node>;

impl Change {
    fn apply(self, names: &mut Names) {
        if let Some(path) = &self.unlink {
            names.remove(path);
        }
        names.extend(self.link);
    }

    fn is_in(&self, dir: &Path) -> bool {
        let path = self.unlink.as_ref().or(self.link.as_ref().map(|(path, _)| path));
        path.and_then(|path| path.parent()) == Some(dir)
    }
}

#[derive(Clone, Debug)]
pub(super) struct State {
    pub rng: Rng,
    pub now: i64,
    pub names: Names,
    pub durable_names: Names,
    pub unsynced: Vec<Change>,
    pub locks: BTreeSet<PathBuf>,
    /// Rises when the process dies. Handles of an earlier life fail.
    pub life: u64,
    pub capacity: Option<u64>,
    pub calls: u64,
    pub fail_at: Option<u64>,
    pub crash_at: Option<u64>,
    pub fail_next_sync: bool,
    pub sync_sites: BTreeMap<&'static Location<'static>, u64>,
    pub skipped_sync: Option<&'static Location<'static>>,
}

pub(super) fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

impl State {
    pub fn new(seed: u64) -> Self {
        let names = Names::from([("/".into(), Node::Dir)]);
        Self {
            rng: Rng::with_seed(seed),
            now: 1_700_000_000_000,
            durable_names: names.clone(),
            names,
            unsynced: Vec::new(),
            locks: BTreeSet::new(),
            life: 0,
            capacity: None,
            calls: 0,
            fail_at: None,
            crash_at: None,
            fail_next_sync: false,
            sync_sites: BTreeMap::new(),
            skipped_sync: None,
        }
    }

    /// A copy that shares no file with this one.
    pub fn deep_copy(&self) -> Self {
        let mut copy = self.clone();
        let mut copies = BTreeMap::new();
        let linked =
            copy.unsynced.iter_mut().filter_map(|change| Some(&mut change.link.as_mut()?.1));
        for node in copy.names.values_mut().chain(copy.durable_names.values_mut()).chain(linked) {
            if let Node::File(file) = node {
                let known = copies.entry(Arc::as_ptr(file));
                *file = known.or_insert_with(|| Arc::new(Mutex::new(file.lock().clone()))).clone();
                file.lock().handles = 0;
            }
        }
        copy
    }

    pub fn has_crashed(&self) -> bool {
        self.crash_at.is_some_and(|call| self.calls > call)
    }

    /// Counts a call. `Ok(true)` means that it is to fail, perhaps after doing part of its work.
    pub fn call(&mut self) -> io::Result<bool> {
        self.calls += 1;
        if self.has_crashed() {
            return Err(errno(libc::EIO));
        }
        Ok(self.fail_at == Some(self.calls - 1))
    }

    /// Counts a call that fails whole or not at all.
    pub fn whole_call(&mut self) -> io::Result<()> {
        if self.call()? { Err(errno(libc::EIO)) } else { Ok(()) }
    }

    /// Counts a sync, and says whether it is to fail.
    pub fn sync_call(&mut self, site: &'static Location<'static>) -> io::Result<bool> {
        *self.sync_sites.entry(site).or_default() += 1;
        Ok(self.call()? | std::mem::take(&mut self.fail_next_sync))
    }

    pub fn dir(&self, path: Option<&Path>) -> io::Result<()> {
        match path.and_then(|path| self.names.get(path)) {
            Some(Node::Dir) => Ok(()),
            Some(Node::File(_)) => Err(errno(libc::ENOTDIR)),
            None => Err(errno(libc::ENOENT)),
        }
    }

    pub fn file(&self, path: &Path) -> io::Result<Arc<Mutex<File>>> {
        match self.names.get(path) {
            Some(Node::File(file)) => Ok(file.clone()),
            Some(Node::Dir) => Err(errno(libc::EISDIR)),
            None => Err(errno(libc::ENOENT)),
        }
    }

    pub fn create(&mut self, path: PathBuf, node: Node) -> io::Result<()> {
        self.dir(path.parent())?;
        self.change(Change { unlink: None, link: Some((path, node)) });
        Ok(())
    }

    pub fn change(&mut self, change: Change) {
        change.clone().apply(&mut self.names);
        self.unsynced.push(change);
    }

    pub fn sync_dir(&mut self, dir: &Path) {
        for change in self.unsynced.extract_if(.., |change| change.is_in(dir)) {
            change.apply(&mut self.durable_names);
        }
    }

    pub fn files(&self) -> impl Iterator<Item = (&PathBuf, &Arc<Mutex<File>>)> {
        self.names.iter().filter_map(|(path, node)| match node {
            Node::File(file) => Some((path, file)),
            Node::Dir => None,
        })
    }

    pub fn free_bytes(&self) -> u64 {
        let used = || self.files().map(|(_, file)| file.lock().used() as u64).sum();
        self.capacity.map_or(1 << 40, |capacity| capacity.saturating_sub(used()))
    }

    pub fn kill(&mut self) {
        self.life += 1;
        self.locks.clear();
        (self.fail_at, self.crash_at, self.fail_next_sync) = (None, None, false);
    }

    pub fn lose_power(&mut self) {
        self.kill();
        let odds = [0.0, 0.5, 0.5, 1.0][self.rng.usize(..4)];
        for change in std::mem::take(&mut self.unsynced) {
            if self.rng.f32() < odds {
                change.apply(&mut self.durable_names);
            }
        }
        // Parents sort first, so a lost directory takes everything below it.
        self.names.clear();
        for (path, node) in std::mem::take(&mut self.durable_names) {
            if path.parent().is_none_or(|parent| self.names.contains_key(parent)) {
                if let Node::File(file) = &node {
                    file.lock().lose_power(&mut self.rng);
                }
                self.names.insert(path, node);
            }
        }
        self.durable_names = self.names.clone();
    }
}
