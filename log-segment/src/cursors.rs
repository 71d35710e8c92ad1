//! The cursors' files. Each is a register under `cursors/`, so they need no writer's lock.
//!
//! Commits, truncation, trims and retention take the cursors' own lock. So a cursor is committed
//! only within the log, and whatever drops entries afterwards sees it.

use std::time::Duration;

use log_core::Offset;

use crate::dir::Dir;
use crate::disk::Lock;
use crate::format::{Flaw, LOCK};
use crate::register::Register;
use crate::segments::Segments;
use crate::{Error, ErrorKind, Result};

const CURSORS: &str = "cursors";
const EXTENSION: &str = ".cursor";
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The cursors of one log. All their state is on disk, where other processes change it too.
#[derive(Clone, Copy)]
pub(crate) struct Cursors<'a>(pub &'a Segments);

/// Any byte but a letter, digit, `-` or `_` is written as `%XX`, so that no name is a path.
fn file_name(name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect::<String>() + EXTENSION
}

fn cursor_name(file: &str) -> Option<String> {
    let mut parts = file.strip_suffix(EXTENSION)?.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (hex, plain) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend(plain.as_bytes());
    }
    String::from_utf8(bytes).ok().filter(|name| file_name(name) == file)
}

impl Cursors<'_> {
    fn dir(&self) -> Dir {
        self.0.dir.child(CURSORS)
    }

    pub fn register(&self, name: &str) -> Register {
        Register::at(self.dir(), file_name(name), 8)
    }

    pub fn lock(&self) -> Result<Lock> {
        self.0.check()?;
        // Cursors are found by their path, which may lead to another log by now.
        match self.0.writer_lock() {
            Some(writer_lock) => writer_lock.check_directory()?,
            None => self.0.follow(false)?,
        }
        let name = format!("{CURSORS}.{}", LOCK);
        self.0.dir.with_reserve(|| self.0.dir.lock(&name, LOCK_TIMEOUT))?.ok_or_else(|| {
            let message =
                format!("another process has held {:?} for a minute", self.0.dir.join(&name));
            Error::new(ErrorKind::Locked, message)
        })
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let files = self.dir().list()?;
        let mut names: Vec<_> = files.iter().filter_map(|file| cursor_name(file)).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub fn offset(&self, name: &str) -> Result<Option<Offset>> {
        let offset = self.register(name).read()?.map(|bytes| bytes.try_into());
        let offset = offset.transpose().map_err(|_| {
            Flaw::Damaged("it holds no offset").in_file(&self.dir().join(&file_name(name)))
        })?;
        Ok(offset.map(|bytes| Offset(u64::from_le_bytes(bytes))))
    }

    pub fn all(&self) -> Result<Vec<(String, Offset)>> {
        let with_offset = |name: String| Ok(self.offset(&name)?.map(|at| (name, at)));
        self.names()?.into_iter().map(with_offset).filter_map(Result::transpose).collect()
    }

    pub fn least(&self) -> Result<Option<Offset>> {
        Ok(self.all()?.into_iter().map(|(_, offset)| offset).min())
    }

    /// Makes what the cursors show durable, before entries are dropped on the strength of it. The
    /// caller holds their lock.
    pub fn settle(&self) -> Result<()> {
        let names = self.names()?;
        for name in names {
            self.0.dir.with_reserve(|| self.register(&name).settle())?;
        }
        self.delete::<&str>([])
    }

    /// Also makes durable any deletion that a killed process left unsynced. The caller holds the
    /// cursors' lock.
    pub fn delete<T: AsRef<str>>(&self, names: impl IntoIterator<Item = T>) -> Result<()> {
        let dir = self.dir();
        for name in names {
            dir.remove(&file_name(name.as_ref()))?;
        }
        match dir.sync() {
            Err(error) if error.os_error() == Some(libc::ENOENT) => Ok(()),
            synced => synced,
        }
    }
}
