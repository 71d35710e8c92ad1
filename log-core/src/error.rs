//! Why bytes are not a batch, and why a batch may not be stored.

use crate::Compression;

/// Why bytes could not be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// The bytes end before the batch does.
    #[error("a batch is cut short")]
    Incomplete,
    /// The header is damaged, or belongs to another log.
    #[error("a batch header fails its checksum")]
    HeaderChecksum,
    /// The table of entries does not match the header's digest.
    #[error("a batch's table of entries fails its checksum")]
    TableChecksum,
    /// An entry does not match its checksum.
    #[error("an entry fails its checksum")]
    EntryChecksum,
    /// The checksums hold, but the fields contradict each other.
    #[error("a batch is malformed")]
    Malformed,
    /// The checksums hold, but the version, codec or a flag is unknown.
    #[error("a batch was written by a newer tidelog: upgrade to read it")]
    Unsupported,
    /// The batch is compressed with a codec that this build lacks.
    #[error("this build of tidelog lacks {0} compression: build it with the Cargo feature `{0}`")]
    MissingCodec(Compression),
    /// The checksums hold, but it does not inflate to the size that it states.
    #[error("a batch does not inflate to the size that it states")]
    WrongSize,
    /// It would inflate past a limit.
    #[error(transparent)]
    TooLarge(TooLarge),
    /// The batch is in format 2, and its entries were asked for in place.
    #[error("a batch of format 2 has no table: inflate it first")]
    NotInflated,
}

/// An entry, key or batch is past its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {what} has {bytes} bytes, past the limit of {limit}: split it or raise the limit")]
#[non_exhaustive]
pub struct TooLarge {
    /// `"entry"`, `"key"`, `"batch"` or `"inflated batch"`.
    pub what: &'static str,
    /// Its size, or as much of that as was looked at.
    pub bytes: usize,
    /// The most that is allowed.
    pub limit: usize,
}
