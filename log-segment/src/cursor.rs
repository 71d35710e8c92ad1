//! Named, durable offsets. Each is a file under `cursors/`, so they need no writer's lock.
//!
//! Commits, truncation, trims and retention take the cursors' own lock. So a cursor is committed
//! only within the log, and whatever drops entries afterwards sees it.

use std::time::Duration;

use log_core::Offset;

use crate::dir::{self, Dir};
use crate::disk::Lock;
use crate::format::Flaw;
use crate::store::{Reach, Store};
use crate::{Error, ErrorKind, Log, Register, Result};

const CURSORS: &str = "cursors";
const EXTENSION: &str = ".cursor";
/// Escaped, the longest name still fits in a file name.
const MAX_NAME_BYTES: usize = 80;
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// How far one consumer has got: the offset of the next entry that it needs.
///
/// Reading never moves it. Retention keeps what it has not reached.
#[derive(Clone, Debug)]
pub struct Cursor {
    log: Log,
    name: String,
}

/// What a commit requires, besides that its offset is not past the high-water mark.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Condition {
    MayBeGone,
    InTheLog,
    /// The offset is in the log, and the cursor stands here so far.
    StandsAt(Option<Offset>),
}

impl Cursor {
    pub(crate) fn new(log: Log, name: &str) -> Result<Self> {
        Self::check_name(name)?;
        Ok(Self { log, name: name.to_owned() })
    }

    /// Checks that `name` can name a cursor: it is any text of 1 to 80 bytes.
    #[doc(hidden)]
    pub fn check_name(name: &str) -> Result<()> {
        match name.len() {
            1..=MAX_NAME_BYTES => Ok(()),
            bytes => Err(Error::invalid(format!(
                "a cursor's name has 1 to {MAX_NAME_BYTES} bytes, and this one has {bytes}"
            ))),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it stands, or `None` if it has not been committed.
    pub fn offset(&self) -> Result<Option<Offset>> {
        self.log.store.check()?;
        self.log.store.cursor_offset(&self.name)
    }

    /// Moves it, durably, to any offset from the start of the log up to the high-water mark. Below
    /// the start it fails as [`ErrorKind::Gone`].
    pub fn commit(&self, offset: impl Into<Offset>) -> Result<()> {
        self.store(Condition::InTheLog, offset.into())
    }

    /// Moves it only if it stands at `expected`, where `None` means that it does not exist.
    pub fn commit_if(&self, expected: Option<Offset>, offset: impl Into<Offset>) -> Result<()> {
        self.store(Condition::StandsAt(expected), offset.into())
    }

    /// Sets it to where it stands in another copy of the log, where a trim may have passed it.
    pub(crate) fn restore(&self, offset: Offset) -> Result<()> {
        self.store(Condition::MayBeGone, offset)
    }

    fn store(&self, condition: Condition, offset: Offset) -> Result<()> {
        let (store, name) = (&self.log.store, &self.name);
        let _lock = store.lock_cursors()?;
        // A writer that died during a truncation has left it in the manifest, and not in the marks.
        store.follow(true)?;
        let mark = store.view().end(Reach::Committed);
        if offset > mark {
            let message =
                format!("cursor {name:?} cannot move to {offset}: the log ends at {mark}");
            return Err(Error::invalid(message));
        }
        if condition != Condition::MayBeGone {
            store.view().check_not_gone(offset)?;
        }
        if let Condition::StandsAt(expected) = condition {
            let actual = store.cursor_offset(name)?;
            if actual != expected {
                let show = |at: Option<Offset>| at.map_or("unset".into(), |at| format!("at {at}"));
                let (actual, expected) = (show(actual), show(expected));
                return Err(Error::conflict(format!(
                    "cursor {name:?} is {actual}, not {expected}"
                )));
            }
        }
        let register = store.cursor_register(name);
        store.dir.with_reserve(|| register.settle())?;
        store.dir.with_reserve(|| register.write(&offset.0.to_le_bytes()))
    }

    /// Removes it, so that it no longer holds retention back.
    pub fn delete(&self) -> Result<()> {
        let _lock = self.log.store.lock_cursors()?;
        self.log.store.delete_cursors([&self.name])
    }
}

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

impl Store {
    fn cursor_dir(&self) -> Dir {
        self.dir.child(CURSORS)
    }

    fn cursor_register(&self, name: &str) -> Register {
        Register::at(self.cursor_dir(), file_name(name), 8)
    }

    pub fn lock_cursors(&self) -> Result<Lock> {
        self.check()?;
        // Cursors are found by their path, which may lead to another log by now.
        match &self.writer {
            Some(writer) => writer.claim.check_directory()?,
            None => self.follow(false)?,
        }
        let name = format!("{CURSORS}.{}", dir::LOCK);
        self.dir.with_reserve(|| self.dir.lock(&name, LOCK_TIMEOUT))?.ok_or_else(|| {
            let message =
                format!("another process has held {:?} for a minute", self.dir.join(&name));
            Error::new(ErrorKind::Locked, message)
        })
    }

    pub fn cursor_names(&self) -> Result<Vec<String>> {
        let files = self.cursor_dir().list()?;
        let mut names: Vec<_> = files.iter().filter_map(|file| cursor_name(file)).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub fn cursor_offset(&self, name: &str) -> Result<Option<Offset>> {
        let offset = self.cursor_register(name).read()?.map(|bytes| bytes.try_into());
        let offset = offset.transpose().map_err(|_| {
            Flaw::Damaged("it holds no offset").in_file(&self.cursor_dir().join(&file_name(name)))
        })?;
        Ok(offset.map(|bytes| Offset(u64::from_le_bytes(bytes))))
    }

    pub fn cursors(&self) -> Result<Vec<(String, Offset)>> {
        let with_offset = |name: String| Ok(self.cursor_offset(&name)?.map(|at| (name, at)));
        self.cursor_names()?.into_iter().map(with_offset).filter_map(Result::transpose).collect()
    }

    pub fn least_cursor(&self) -> Result<Option<Offset>> {
        Ok(self.cursors()?.into_iter().map(|(_, offset)| offset).min())
    }

    /// Makes what the cursors show durable, before entries are dropped on the strength of it. The
    /// caller holds their lock.
    pub fn settle_cursors(&self) -> Result<()> {
        let names = self.cursor_names()?;
        for name in names {
            self.dir.with_reserve(|| self.cursor_register(&name).settle())?;
        }
        self.delete_cursors::<&str>([])
    }

    /// Also makes durable any deletion that a killed process left unsynced. The caller holds the
    /// cursors' lock.
    pub fn delete_cursors<T: AsRef<str>>(&self, names: impl IntoIterator<Item = T>) -> Result<()> {
        let dir = self.cursor_dir();
        for name in names {
            dir.remove(&file_name(name.as_ref()))?;
        }
        match dir.sync() {
            Err(error) if error.os_error() == Some(libc::ENOENT) => Ok(()),
            synced => synced,
        }
    }
}
