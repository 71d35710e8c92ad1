//! Gives new files the owner and mode of the log that they join, whoever makes them. Otherwise one
//! command run as root would leave files that the log's service cannot write, or that anyone can
//! read.
//!
//! Only what this process has just made is changed, and only through its handle, so that a
//! symbolic link in the directory cannot redirect the change.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use crate::format::{Extension, LOCK, MANIFEST, MARKS};

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;

#[derive(Clone, Copy, Debug)]
struct Ownership {
    user: u32,
    group: u32,
    /// `None` leaves it to the umask.
    mode: Option<u32>,
}

impl Ownership {
    /// The owner can always write a new file, even beside ones that were made read-only.
    fn of(model: &Metadata) -> Self {
        let (kept, own) = if model.is_dir() { (0o2777, 0o700) } else { (0o666, 0o600) };
        Self { user: model.uid(), group: model.gid(), mode: Some(model.mode() & kept | own) }
    }

    /// That of the log in `dir`, or in the directory above. A new log goes to the owner of `dir`.
    fn for_file_in(dir: &Path) -> io::Result<Self> {
        let above = || log_file(dir.parent().filter(|parent| holds_log(parent))?);
        match log_file(dir).or_else(above) {
            Some(model) => Ok(Self::of(&model)),
            None => Ok(Self { mode: None, ..Self::of(&dir.metadata()?) }),
        }
    }

    /// Only root may give a file away, and some file systems have no owners or modes. The file then
    /// gets as much of this as it can.
    fn apply(self, file: &File) -> io::Result<()> {
        let made = file.metadata()?;
        let has_group = made.gid() == self.group || fchown(file, None, Some(self.group)).is_ok();
        // The rights of the log's group must not pass to another one.
        let for_any_group = |mode| mode & (!GROUP | (mode & OTHERS) << 3);
        if let Some(mode) = self.mode.map(|mode| if has_group { mode } else { for_any_group(mode) })
            && mode != made.mode() & 0o7777
        {
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
        if made.uid() != self.user {
            let _ = fchown(file, Some(self.user), None);
        }
        Ok(())
    }

    fn create_file(self, path: &Path) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true);
        let file = options.mode(self.mode.map_or(0o666, |_| 0o600)).open(path)?;
        self.apply(&file).map(|()| file)
    }

    fn create_dir(self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(path)?;
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        self.apply(&OpenOptions::new().read(true).custom_flags(flags).open(path)?)
    }
}

fn holds_log(dir: &Path) -> bool {
    [MANIFEST, MARKS].iter().all(|name| dir.join(name).is_file())
}

/// One of the log's files. A damaged log may have only segments, and a new one only its lock.
fn log_file(dir: &Path) -> Option<Metadata> {
    let named = |name: &str| dir.join(name).metadata().ok().filter(Metadata::is_file);
    let segment = || {
        let names = fs::read_dir(dir).ok()?.flatten().flat_map(|it| it.file_name().into_string());
        names.filter(|name| Extension::parse(name).is_some()).find_map(|name| named(&name))
    };
    named(MANIFEST).or_else(|| named(MARKS)).or_else(segment).or_else(|| named(LOCK))
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a file to read and write. It fails if there is one of that name.
pub(super) fn create_file(path: &Path) -> io::Result<File> {
    Ownership::for_file_in(parent_of(path))?.create_file(path)
}

/// Makes a directory, which is like its parent if that holds a log.
pub(super) fn create_dir(path: &Path) -> io::Result<()> {
    match parent_of(path) {
        parent if holds_log(parent) => Ownership::of(&parent.metadata()?).create_dir(path),
        _ => fs::create_dir(path),
    }
}

/// Makes `dir` and its lock file like those of the log in `original`, unless they exist. The files
/// that follow take after the lock file.
pub(super) fn prepare_copy(dir: &Path, original: &Path) -> io::Result<()> {
    let Some(model) = log_file(original) else { return Ok(()) };
    let (directory, mut file) = (original.metadata()?, Ownership::of(&model));
    // The original's files may be guarded by their directory alone, and `dir` may be an open one.
    for class in [GROUP, OTHERS] {
        if directory.mode() & class & 0o111 == 0 {
            file.mode = file.mode.map(|mode| mode & !class);
        }
    }
    let unless_there = |made: io::Result<()>| match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    };
    unless_there(Ownership::of(&directory).create_dir(dir))?;
    unless_there(file.create_file(&dir.join(LOCK)).map(drop))
}
