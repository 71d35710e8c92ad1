//! The cursors' files. Each is a register under `cursors/`, so they need no writer's lock.
//!
//! Commits, truncation, trims and retention take the cursors' own lock. So a cursor is committed
//! only within the log, and whatever drops entries afterwards sees it.
//!
//! A file is named after its cursor. Where the file system ignores case, `ab` would then share the
//! file of `Ab`, so whichever comes second has every byte of its name escaped. Where case counts
//! that never happens, and the files are those that the first release reads.

use std::collections::BTreeMap;
use std::time::Duration;

use log_core::Offset;

use crate::dir::Dir;
use crate::disk::{Access, Lock};
use crate::format::{Flaw, LOCK};
use crate::register::Register;
use crate::segments::Segments;
use crate::{Error, ErrorKind, Result};

pub(crate) const CURSORS: &str = "cursors";
const EXTENSION: &str = ".cursor";
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The cursors of one log. All their state is on disk, where other processes change it too.
#[derive(Clone, Copy)]
pub(crate) struct Cursors<'a>(pub &'a Segments);

/// Any byte but a letter, digit, `-` or `_` is written as `%XX`, so that no name is a path.
fn plain_file(name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect::<String>() + EXTENSION
}

fn escaped_file(name: &str) -> String {
    name.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>() + EXTENSION
}

fn cursor_name(file: &str) -> Option<String> {
    let mut parts = file.strip_suffix(EXTENSION)?.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (hex, plain) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend(plain.as_bytes());
    }
    String::from_utf8(bytes)
        .ok()
        .filter(|name| plain_file(name) == file || escaped_file(name) == file)
}

impl Cursors<'_> {
    fn dir(&self) -> Dir {
        self.0.dir.child(CURSORS)
    }

    fn register_in(&self, file: String) -> Register {
        Register::at(self.dir(), file, 8)
    }

    /// The caller holds the cursors' lock, so that no other cursor takes the same file meanwhile.
    pub fn register(&self, name: &str) -> Result<Register> {
        Ok(self.register_in(self.file(name)?))
    }

    /// The file that the cursor has, or would get.
    fn file(&self, name: &str) -> Result<String> {
        let (plain, escaped) = (plain_file(name), escaped_file(name));
        Ok(if self.exists(&escaped)? || self.is_taken(&plain)? { escaped } else { plain })
    }

    fn exists(&self, file: &str) -> Result<bool> {
        Ok(self.dir().open(file, Access::Read)?.is_some())
    }

    /// Whether the name `file` leads to a file whose own name differs from it in case.
    fn is_taken(&self, file: &str) -> Result<bool> {
        // No file has its extension in capitals, so this finds one only where case is ignored.
        if !self.exists(&file.to_ascii_uppercase())? {
            return Ok(false);
        }
        let mut found = self.dir().list()?;
        found.retain(|other| other.eq_ignore_ascii_case(file));
        Ok(matches!(&found[..], [only] if only != file))
    }

    /// The file of each cursor, by the cursor's name.
    fn files(&self) -> Result<BTreeMap<String, String>> {
        // If a cursor has both files, the escaped one counts. It sorts first, so it goes in last.
        let files = self.dir().list()?.into_iter().rev();
        Ok(files.filter_map(|file| Some((cursor_name(&file)?, file))).collect())
    }

    pub fn lock(&self) -> Result<Lock> {
        self.0.check()?;
        if self.0.mirror.is_some() {
            return Err(self.0.read_only());
        }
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
        match &self.0.mirror {
            Some(_) => Ok(self.all()?.into_iter().map(|(name, _)| name).collect()),
            None => Ok(self.files()?.into_keys().collect()),
        }
    }

    pub fn offset(&self, name: &str) -> Result<Option<Offset>> {
        if self.0.mirror.is_some() {
            return Ok(self.all()?.into_iter().find(|it| it.0 == name).map(|it| it.1));
        }
        loop {
            let file = self.file(name)?;
            let offset = self.offset_in(&file);
            // Without the lock, another cursor may have taken the file's name before it was read.
            if self.file(name)? == file {
                return offset;
            }
        }
    }

    fn offset_in(&self, file: &str) -> Result<Option<Offset>> {
        let offset = self.register_in(file.to_owned()).read()?.map(|bytes| bytes.try_into());
        let offset = offset
            .transpose()
            .map_err(|_| Flaw::Damaged("it holds no offset").in_file(&self.dir().join(file)))?;
        Ok(offset.map(|bytes| Offset(u64::from_le_bytes(bytes))))
    }

    pub fn all(&self) -> Result<Vec<(String, Offset)>> {
        if let Some(mirror) = &self.0.mirror {
            return self.0.follow(false).map(|()| mirror.cursors());
        }
        let with_offset =
            |(name, file): (_, String)| Ok(self.offset_in(&file)?.map(|at| (name, at)));
        self.files()?.into_iter().map(with_offset).filter_map(Result::transpose).collect()
    }

    pub fn least(&self) -> Result<Option<Offset>> {
        Ok(self.all()?.into_iter().map(|(_, offset)| offset).min())
    }

    /// Makes what the cursors show durable, before entries are dropped on the strength of it. The
    /// caller holds their lock.
    pub fn settle(&self) -> Result<()> {
        for file in self.files()?.into_values() {
            self.0.dir.with_reserve(|| self.register_in(file.clone()).settle())?;
        }
        self.delete::<&str>([])
    }

    /// Also makes durable any deletion that a killed process left unsynced. The caller holds the
    /// cursors' lock.
    pub fn delete<T: AsRef<str>>(&self, names: impl IntoIterator<Item = T>) -> Result<()> {
        let dir = self.dir();
        for name in names {
            let plain = plain_file(name.as_ref());
            if !self.is_taken(&plain)? {
                dir.remove(&plain)?;
            }
            dir.remove(&escaped_file(name.as_ref()))?;
        }
        match dir.sync() {
            Err(error) if error.os_error() == Some(libc::ENOENT) => Ok(()),
            synced => synced,
        }
    }
}
