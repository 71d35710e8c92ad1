"""The exceptions. Each is a `tidelog.Error`, and also the built-in one that fits, if any does."""

import errno as codes


class Error(Exception):
    """The base of tidelog's exceptions."""


class GoneError(Error, IndexError):
    """The offset has been trimmed. The log now starts at `first_offset`."""

    first_offset: int


class DamagedError(Error):
    """Stored data in `file` is missing or fails its checksum, so `offsets` cannot be read."""

    file: str | None = None
    offsets: range = range(0)


class LockedError(Error):
    """Another writer has the directory."""


class ClosedError(Error, ValueError):
    """The handle is closed, or was opened before this process forked."""


class ConflictError(Error):
    """A condition did not hold, or something protects the entries. Nothing was changed."""


class ProducerExpiredError(Error):
    """The log no longer knows whether it has stored this numbered batch."""


class UnavailableError(Error):
    """The cluster had no leader or quorum in time. Nothing was stored, so a retry is safe."""


class OutcomeUnknownError(Error):
    """The append may or may not have been stored."""


class TruncatedError(Error):
    """Entries that this reader had seen were truncated."""


class UnsupportedError(Error):
    """The data or the peer is of a newer version."""


class InvalidInputError(Error, ValueError):
    """An argument makes no sense."""


class TooLargeError(Error, ValueError):
    """An entry, key or batch is past its limit."""


class IoError(Error, OSError):
    """A call to the operating system failed."""


class _FailedWriteError(OutcomeUnknownError, OSError):
    """A write or sync failed. The log takes no more until it is reopened."""


class NotALogError(Error, FileNotFoundError):
    """The directory holds no log."""


class _DeniedError(IoError, PermissionError):
    """The log's files may not be touched."""


class ReadOnlyError(Error, PermissionError):
    """The handle may not write."""


class TimedOutError(Error, TimeoutError):
    """The time given for a wait ran out."""


_BY_KIND: dict[str, type[Error]] = {
    "Closed": ClosedError,
    "Conflict": ConflictError,
    "Damaged": DamagedError,
    "Forked": ClosedError,
    "Full": IoError,
    "Gone": GoneError,
    "InvalidInput": InvalidInputError,
    "Io": IoError,
    "Locked": LockedError,
    "NotALog": NotALogError,
    "OutcomeUnknown": OutcomeUnknownError,
    "ProducerExpired": ProducerExpiredError,
    "ReadOnly": ReadOnlyError,
    "TimedOut": TimedOutError,
    "TooLarge": TooLargeError,
    "Truncated": TruncatedError,
    "Unavailable": UnavailableError,
    "Unsupported": UnsupportedError,
}

# Tracebacks then show the names that a program can import.
for _public in (Error, *_BY_KIND.values()):
    _public.__module__ = "tidelog"


def of_kind(
    kind: str,
    message: str,
    errno: int | None,
    first_offset: int | None,
    damage: tuple[str, int, int] | None,
) -> Error:
    """The exception for an error of the native module."""
    made = _BY_KIND.get(kind, Error)
    if made is OutcomeUnknownError and errno is not None:
        made = _FailedWriteError
    elif made is IoError and errno in (codes.EACCES, codes.EPERM):
        made = _DeniedError
    elif made is NotALogError:
        errno = codes.ENOENT
    error = made(errno, message) if errno and issubclass(made, OSError) else made(message)
    if isinstance(error, GoneError):
        error.first_offset = first_offset or 0
    if isinstance(error, DamagedError) and damage:
        error.file, error.offsets = damage[0], range(damage[1], damage[2])
    return error
