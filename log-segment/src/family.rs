//! A directory of logs that one lock covers, so that a log which is closed is still its owner's.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::cursors::CURSORS;
use crate::dir::{Dir, RESERVE};
use crate::disk::{Access, Disk, Lock, PAGE};
use crate::format::{Extension, MANIFEST, MARKS, SPARE};
use crate::journal::Journal;
use crate::write::Staged;
use crate::{Error, ErrorKind, Result};

const LOCK: &str = "partitions.lock";
/// Tells readers that the segments have all that the journal does.
pub(crate) const REPLAYED: &str = "journal.lock";

/// The right to change every log that is directly inside one directory. Unstable.
///
/// Its holder opens them with [`Options::in_family`](crate::Options::in_family). They then take no
/// lock of their own, share one reserve and one journal, and keep only uncommitted batches in
/// memory. Any other writer of one of them is refused meanwhile.
#[derive(Debug)]
pub struct Family {
    dir: Dir,
    pub(crate) journal: Arc<Journal>,
    _locks: [Option<Lock>; 2],
}

/// The directory of the family that `log` is in.
pub(crate) fn family_of(log: &Dir) -> Option<Dir> {
    // A parent that cannot be searched or read is no family of ours.
    let is_family = |parent: &Dir| parent.open(LOCK, Access::Read).is_ok_and(|it| it.is_some());
    // The path may lead through a link or end in `..`, so the system is asked for the parent.
    let parent = match log.disk.uses_descriptors() {
        true => Some(log.child("..")),
        false => log.parent(),
    };
    parent.filter(is_family)
}

/// What a writer that does not hold the family of `log` must hold. `None` if someone else has it.
pub(crate) fn lock_around(log: &Dir) -> Result<Option<Lock>> {
    match family_of(log) {
        Some(family) => family.lock(LOCK, Duration::ZERO),
        None => Ok(Some(Box::new(()))),
    }
}

/// Whether a log gives this name to a file or folder of its own. Unstable.
pub fn is_log_file(name: &str) -> bool {
    [MANIFEST, MARKS, SPARE, RESERVE, CURSORS].contains(&name) || Extension::parse(name).is_some()
}

impl Family {
    /// Makes the directory if need be, locks it, and replays its journal. A journal that is made
    /// later takes up to `journal_bytes`.
    pub fn hold(disk: Arc<dyn Disk>, path: &Path, journal_bytes: u64) -> Result<Self> {
        let dir = Dir::new(disk, path)?;
        dir.make()?;
        let Some(lock) = dir.lock(LOCK, Duration::ZERO)? else {
            let message = format!("{path:?} is locked by another writer: stop it first");
            return Err(Error::new(ErrorKind::Locked, message));
        };
        dir.sync()?;
        let lap_bytes = (journal_bytes / 2).min(1 << 30).next_multiple_of(PAGE);
        let journal = Journal::open(&dir, lap_bytes)?.into();
        Ok(Self { _locks: [dir.lock(REPLAYED, Duration::ZERO)?, Some(lock)], journal, dir })
    }

    /// Makes writes from [`Replica::stage`](crate::Replica::stage) durable, with one sync for all.
    /// It says for each whether it is. The others need a sync of their own log.
    pub fn sync(&self, writes: &[Staged]) -> Vec<bool> {
        Staged::commit(&self.journal, writes)
    }

    /// Says that the closed log `name` will not be opened again.
    pub fn abandon(&self, name: &str) {
        self.journal.forget(name);
    }

    /// The names in the directory, in order.
    pub fn list(&self) -> Result<Vec<String>> {
        self.dir.list()
    }

    /// Where the log `name` is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Deletes a closed log's directory, durably. The file `last` goes after all the others, so a
    /// crash leaves either that file or nothing.
    pub fn remove(&self, name: &str, last: &str) -> Result<()> {
        remove_tree(&self.dir.child(name), last)?;
        self.dir.sync().map(|()| self.abandon(name))
    }
}

fn remove_tree(dir: &Dir, last: &str) -> Result<()> {
    let names = dir.list()?;
    for name in names.iter().filter(|name| *name != last) {
        // Systems differ in how they refuse to remove a directory as a file.
        if let Err(error) = dir.remove(name) {
            dir.disk.list(&dir.join(name)).map_err(|_| error)?;
            remove_tree(&dir.child(name), "")?;
        }
    }
    if names.iter().any(|name| name == last) {
        dir.sync()?;
        dir.remove(last)?;
    }
    match dir.disk.remove_dir(&dir.path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("remove", &dir.path, &error))
        }
        _ => Ok(()),
    }
}
