//! What all the store's files share: a preamble that names kind, version and log, then frames that
//! each carry a length and a checksum.

use std::path::Path;

use log_core::{LogId, Take};

use crate::{Damage, Error, ErrorKind};

/// The newest. Only packs have it, and the manifest of a log that has used something of format 2.
const VERSION: u32 = 2;
pub(crate) const PREAMBLE_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Manifest,
    Marks,
    /// A manifest that a release which knows only format 1 refuses.
    Manifest2,
    Segment,
    Pack,
    Index,
    Checkpoint,
    Register,
    Journal,
    /// What one copy of a log tells another. It is sent, not stored.
    Summary,
}

/// Why a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    Damaged(&'static str),
    Newer(u32),
}

impl Flaw {
    pub const CHECKSUM: Self = Self::Damaged("it is cut short or fails its checksum");
    pub const FOREIGN: Self = Self::Damaged("it belongs to another log");
    pub const UNREADABLE_CAUSE: &str = "part of it cannot be read from the disk";
    pub const UNREADABLE: Self = Self::Damaged(Self::UNREADABLE_CAUSE);
    pub const MISSING_CAUSE: &str = "the file is missing";
    pub const MISSING: Self = Self::Damaged(Self::MISSING_CAUSE);

    pub fn in_file(self, path: &Path) -> Error {
        match self {
            Self::Damaged(cause) => Error::damaged(Damage::of_file(path, cause)),
            Self::Newer(version) => Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{path:?} has format version {version}, and this tidelog reads up to \
                     {VERSION}: upgrade to open it"
                ),
            ),
        }
    }
}

impl FileKind {
    fn magic(self) -> &'static [u8; 8] {
        match self {
            Self::Manifest | Self::Manifest2 => b"TIDEMANI",
            Self::Marks => b"TIDEMARK",
            Self::Segment => b"TIDESEGM",
            Self::Pack => b"TIDEPACK",
            Self::Index => b"TIDEINDX",
            Self::Checkpoint => b"TIDECKPT",
            Self::Register => b"TIDEREGI",
            Self::Journal => b"TIDEJOUR",
            Self::Summary => b"TIDESUMM",
        }
    }

    fn version(self) -> u32 {
        if matches!(self, Self::Manifest2 | Self::Pack) { 2 } else { 1 }
    }

    /// The kind of a manifest, by the version that it claims.
    pub fn of_manifest(file: &[u8]) -> Self {
        if file.get(8) == Some(&2) { Self::Manifest2 } else { Self::Manifest }
    }

    pub fn preamble(self, id: LogId) -> Vec<u8> {
        let mut out = Vec::with_capacity(256);
        out.extend(self.magic());
        out.extend(self.version().to_le_bytes());
        out.extend(id.0.to_le_bytes());
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out
    }

    /// The log that the file belongs to, and what follows the preamble.
    pub fn open(self, file: &[u8]) -> Result<(LogId, Take<'_>), Flaw> {
        let mut rest = Take(file);
        let fields = (|| Some((rest.bytes(8)?, rest.u32()?, rest.u128()?, rest.u32()?)))();
        let (magic, version, id, checksum) = fields.ok_or(Flaw::CHECKSUM)?;
        if magic != self.magic() || checksum != crc32fast::hash(&file[..PREAMBLE_BYTES - 4]) {
            return Err(Flaw::CHECKSUM);
        }
        if version != self.version() {
            return Err(Flaw::Newer(version));
        }
        Ok((LogId(id), rest))
    }

    /// A file of one frame.
    pub fn encode(self, id: LogId, payload: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut out = self.preamble(id);
        put_frame(&mut out, payload);
        out
    }

    /// Parses the first frame of a file that must belong to the log `id`.
    pub fn decode<'a, T>(
        self,
        file: &'a [u8],
        id: LogId,
        payload: impl FnOnce(&mut Take<'a>) -> Option<T>,
    ) -> Result<T, Flaw> {
        let (owner, mut rest) = self.open(file)?;
        if owner != id {
            return Err(Flaw::FOREIGN);
        }
        take_frame(&mut rest).and_then(|mut frame| payload(&mut frame)).ok_or(Flaw::CHECKSUM)
    }
}

/// The checksum covers the length too, so zeros are no frame.
pub(crate) fn put_frame(out: &mut Vec<u8>, payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 8]);
    payload(out);
    let length = (out.len() - start - 8) as u32;
    out[start + 4..start + 8].copy_from_slice(&length.to_le_bytes());
    let checksum = crc32fast::hash(&out[start + 4..]);
    out[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
}

pub(crate) fn take_frame<'a>(rest: &mut Take<'a>) -> Option<Take<'a>> {
    let checksum = rest.u32()?;
    let covered = rest.0;
    let payload = rest.sized()?;
    (crc32fast::hash(&covered[..4 + payload.len()]) == checksum).then_some(Take(payload))
}

/// Every number in a frame is 64 bits wide.
pub(crate) trait Put {
    fn put(&mut self, numbers: &[u64]);

    /// A count, then each item.
    fn put_list<I: ExactSizeIterator>(
        &mut self,
        items: I,
        mut put: impl FnMut(&mut Self, I::Item),
    ) {
        self.put(&[items.len() as u64]);
        items.for_each(|item| put(self, item));
    }
}

impl Put for Vec<u8> {
    fn put(&mut self, numbers: &[u64]) {
        numbers.iter().for_each(|number| self.extend_from_slice(&number.to_le_bytes()));
    }
}

/// The list grows as items parse, so a wrong count allocates nothing.
pub(crate) fn take_list<'a, T>(
    rest: &mut Take<'a>,
    mut take: impl FnMut(&mut Take<'a>) -> Option<T>,
) -> Option<Vec<T>> {
    (0..rest.u64()?).map(|_| take(rest)).collect()
}
