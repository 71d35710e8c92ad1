//! One small durable value in a file of its own.
//!
//! The file holds the value twice, and a write syncs one copy before it touches the other. So a
//! crash leaves the old value or the new, one damaged copy costs nothing, and no write after the
//! first needs room on the disk.

use std::path::Path;
use std::sync::Arc;

use log_core::LogId;

use crate::dir::{Dir, File};
use crate::disk::{Access, Disk};
use crate::format::{FileKind, Flaw, PREAMBLE_BYTES};
use crate::{Error, ErrorKind, Result};

const NO_LOG: LogId = LogId(0);
const MAX_CAPACITY: usize = 1 << 20;

/// A small durable value, such as a node's identity. One user at a time may write it.
#[derive(Clone, Debug)]
pub struct Register {
    dir: Dir,
    name: String,
    /// The size of each copy in a new file.
    copy_bytes: usize,
}

type Copies = [Result<Vec<u8>, Flaw>; 2];

impl Register {
    /// The register at `path`, for values of up to `capacity` bytes. What it holds is made durable
    /// first, in case its last writer was killed halfway. The first write makes the file.
    pub fn open(disk: Arc<dyn Disk>, path: impl AsRef<Path>, capacity: usize) -> Result<Self> {
        let path = Dir::new(disk.clone(), path.as_ref())?.path;
        let (Some(parent), Some(name)) =
            (path.parent(), path.file_name().and_then(|it| it.to_str()))
        else {
            return Err(Error::invalid(format!("{path:?} does not end in a file name")));
        };
        let register = Self::at(Dir::new(disk, parent)?, name.to_owned(), capacity);
        register.settle()?;
        Ok(register)
    }

    pub(crate) fn at(dir: Dir, name: String, capacity: usize) -> Self {
        let copy_bytes = (PREAMBLE_BYTES + 8 + capacity.min(MAX_CAPACITY)).next_multiple_of(512);
        Self { dir, name, copy_bytes }
    }

    pub(crate) fn settle(&self) -> Result<()> {
        let Some(file) = self.dir.open(&self.name, Access::Read)? else { return Ok(()) };
        self.dir.sync()?;
        match Self::copies(&file)? {
            [first, second] if first != second => {
                first.or(second).map_or(Ok(()), |it| self.write(&it))
            }
            _ => Ok(()),
        }
    }

    fn copies(file: &File) -> Result<Copies> {
        let bytes = match file.read_all(4 * MAX_CAPACITY as u64) {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                return Ok([Err(Flaw::UNREADABLE), Err(Flaw::UNREADABLE)]);
            }
            bytes => bytes?,
        };
        let (first, second) = bytes.split_at(bytes.len() / 2);
        Ok([first, second]
            .map(|copy| FileKind::Register.decode(copy, NO_LOG, |it| Some(it.0.to_vec()))))
    }

    /// The value, or `None` if none was ever written.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.dir.open(&self.name, Access::Read)? else { return Ok(None) };
        let [first, second] = Self::copies(&file)?;
        first.or(second).map(Some).map_err(|flaw| flaw.in_file(&file.path))
    }

    /// Replaces the value, durably.
    pub fn write(&self, value: &[u8]) -> Result<()> {
        let mut copy = FileKind::Register.encode(NO_LOG, |out| out.extend(value));
        if copy.len() > self.copy_bytes {
            return Err(Error::invalid(format!("the value is too large for {:?}", self.name)));
        }
        copy.resize(self.copy_bytes, 0);
        match self.dir.open(&self.name, Access::Write)? {
            Some(file) if file.size()? == 2 * self.copy_bytes as u64 => {
                // If one copy is bad, it must be good again before the other is put at risk.
                let order = match Self::copies(&file)? {
                    [_, Ok(_)] => [0, 1],
                    [_, Err(Flaw::UNREADABLE)] => return self.create(&copy.repeat(2)),
                    [_, Err(_)] => [1, 0],
                };
                order.into_iter().try_for_each(|slot| {
                    file.write((slot * self.copy_bytes) as u64, &copy)?;
                    file.sync()
                })
            }
            _ => self.create(&copy.repeat(2)),
        }
    }

    fn create(&self, bytes: &[u8]) -> Result<()> {
        self.dir.make()?;
        let draft = format!("{}.new", self.name);
        let file = self.dir.create(&draft)?;
        file.write(0, bytes)?;
        file.sync()?;
        self.dir.rename(&draft, &self.name)?;
        self.dir.sync()
    }
}
