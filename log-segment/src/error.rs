//! The one error type of the whole product, so that every front end maps its kinds once.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use log_core::{FormatError, Offset, TooLarge};

/// What the fallible calls of this crate return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        /// What kind of thing went wrong. A failed append may have been stored only after
        /// [`Self::OutcomeUnknown`], or after [`Self::ProducerExpired`] if the caller numbered it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind { $($(#[$doc])* $name = $code,)* }

        impl ErrorKind {
            /// The kind with this [code](Self::code), if this version knows it.
            pub fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    /// A call to the operating system failed.
    Io = 1,
    /// An argument makes no sense.
    InvalidInput = 2,
    /// The offset is below the start of the log.
    Gone = 3,
    /// Stored data is missing or fails its checksum.
    Damaged = 4,
    /// Another writer has the directory.
    Locked = 5,
    /// A cluster had no leader or quorum in time. Nothing was stored.
    Unavailable = 6,
    /// The append may or may not have been stored.
    OutcomeUnknown = 7,
    /// The log was closed.
    Closed = 8,
    /// A condition did not hold, or something stands in the way of the change.
    Conflict = 9,
    /// The log no longer knows whether it has stored this numbered batch.
    ProducerExpired = 10,
    /// An entry, key or batch is past its limit.
    TooLarge = 11,
    /// The directory holds no log.
    NotALog = 12,
    /// The data or the peer is of a newer version.
    Unsupported = 13,
    /// The handle may not write.
    ReadOnly = 14,
    /// Entries that this reader had seen were truncated.
    Truncated = 15,
    /// The handle was opened by the parent of this process.
    Forked = 16,
    /// The disk is full. Nothing was stored.
    Full = 17,
    /// The time given for a wait ran out.
    TimedOut = 18,
}

impl ErrorKind {
    /// A number for the kind that never changes. Codes 1 to 7 are the command's exit codes.
    pub fn code(self) -> u8 {
        self as u8
    }
}

/// Stored data that is missing or fails its checksum.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Damage {
    /// The file that is affected.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_text"))]
    pub file: PathBuf,
    /// The entries that cannot be read. It is empty when the damage is to something else.
    pub offsets: Range<Offset>,
    /// What was found.
    pub cause: String,
}

/// serde refuses a path that is not UTF-8, which would cost the whole report.
#[cfg(feature = "serde")]
fn as_text<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&path.to_string_lossy())
}

impl Damage {
    /// Damage with these three parts.
    pub fn new(file: impl Into<PathBuf>, offsets: Range<Offset>, cause: impl ToString) -> Self {
        Self { file: file.into(), offsets, cause: cause.to_string() }
    }

    /// Damage that affects no entry.
    pub(crate) fn of_file(file: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::new(file, Offset(0)..Offset(0), cause)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is damaged", self.file)?;
        let Range { start, end } = self.offsets;
        match end - start {
            0 => {}
            1 => write!(f, " at offset {start}")?,
            _ => write!(f, " at offsets {start}..{end}")?,
        }
        write!(f, ": {}", self.cause)
    }
}

/// What went wrong, where, and what to do about it.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    first_offset: Option<Offset>,
    damage: Option<Damage>,
    os_error: Option<i32>,
}

impl Error {
    /// An error of this kind with this text.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details { kind, message, first_offset: None, damage: None, os_error: None }))
    }

    /// `asked` is below `first_offset`, the start of the log.
    pub fn gone(asked: Offset, first_offset: Offset) -> Self {
        let message = format!("offset {asked} is gone: the log starts at {first_offset}");
        Self::new(ErrorKind::Gone, message).with(|error| error.first_offset = Some(first_offset))
    }

    /// Reports `damage`.
    pub fn damaged(damage: Damage) -> Self {
        let message = format!("{damage}; `tidelog repair` restores it from another copy");
        Self::new(ErrorKind::Damaged, message).with(|error| error.damage = Some(damage))
    }

    /// The operating system refused to do `action` (such as "read") to `path`.
    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        let error = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::new(
                ErrorKind::Full,
                format!("cannot {action} {path:?}: the disk is full; free space or trim the log"),
            ),
            _ => Self::new(ErrorKind::Io, format!("cannot {action} {path:?}: {cause}")),
        };
        error.with(|error| error.os_error = cause.raw_os_error())
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn conflict(message: impl ToString) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    /// The error for bytes in `path` that this build cannot read, though they are not damaged.
    pub(crate) fn if_unsupported(flaw: FormatError, path: &Path) -> Option<Self> {
        is_unsupported(flaw).then(|| Self::new(ErrorKind::Unsupported, format!("{path:?}: {flaw}")))
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the log is closed")
    }

    /// The same cause as another kind, with what follows from it.
    pub(crate) fn leading_to(&self, kind: ErrorKind, consequence: &str) -> Self {
        self.clone().with(|error| {
            error.kind = kind;
            error.message = format!("{consequence}: {}", error.message);
        })
    }

    /// The same error, with what it concerns before its text. Unstable.
    #[doc(hidden)]
    #[must_use]
    pub fn context(self, what: impl fmt::Display) -> Self {
        self.with(|error| error.message = format!("{what}: {}", error.message))
    }

    /// Whether the device, or the file system's own checksum, has refused the bytes of a read.
    pub(crate) fn is_media_error(&self) -> bool {
        self.os_error().is_some_and(|code| crate::disk::MEDIA_ERRORS.contains(&code))
    }

    fn with(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The kind.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For [`ErrorKind::Gone`]: where the log now starts.
    pub fn first_offset(&self) -> Option<Offset> {
        self.0.first_offset
    }

    /// For [`ErrorKind::Damaged`]: the file and the offsets.
    pub fn damage(&self) -> Option<&Damage> {
        self.0.damage.as_ref()
    }

    /// The `errno` behind it, if there is one.
    pub fn os_error(&self) -> Option<i32> {
        self.0.os_error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<TooLarge> for Error {
    fn from(error: TooLarge) -> Self {
        Self::new(ErrorKind::TooLarge, error)
    }
}

/// Whether the bytes may be whole, and only this build cannot read them.
pub(crate) fn is_unsupported(flaw: FormatError) -> bool {
    matches!(flaw, FormatError::Unsupported | FormatError::MissingCodec(_))
}

/// For a batch that a caller has made or sent.
impl From<FormatError> for Error {
    fn from(flaw: FormatError) -> Self {
        let kind = match flaw {
            FormatError::TooLarge(_) => ErrorKind::TooLarge,
            _ if is_unsupported(flaw) => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, flaw)
    }
}

/// Checkpoints are streamed through [`io::Read`] and [`io::Write`]. These two conversions carry
/// an error through them unchanged.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            Self::new(ErrorKind::Io, &error).with(|new| new.os_error = error.raw_os_error())
        })
    }
}
