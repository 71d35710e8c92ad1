"""Checks what callers give, and puts it in the form that the native module takes."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Buffer
else:
    Buffer = bytes | bytearray | memoryview

__all__ = ["Buffer"]

Path: TypeAlias = str | os.PathLike[str]
Duration: TypeAlias = timedelta | float
Compression: TypeAlias = Literal["none", "lz4", "zstd", "gzip", "snappy"]
Moment: TypeAlias = datetime | int | str
Headers: TypeAlias = (
    Mapping[str, Buffer] | Mapping[bytes, Buffer] | Iterable[tuple[str | bytes, Buffer]]
)

MAX_OFFSET = 2**63 - 1
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_TIMES = ("timeout", "_interval", "_age", "_lag", "_grace", "_after")
MAX_COUNT = 2**32 - 1


@dataclass(frozen=True, slots=True)
class Record:
    """An item of `append_batch` that has more than a value. A value of None is a tombstone."""

    value: Buffer | None
    _: KW_ONLY
    key: Buffer | None = None
    headers: Headers | None = None
    timestamp: Moment | None = None


Item: TypeAlias = Buffer | Record | _native.Entry


def whole(name: str, value: int, limit: int = MAX_OFFSET) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
    if not 0 <= number <= limit:
        raise ValueError(f"{name} must be from 0 to {limit}, not {number}")
    return number


def optional_whole(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value)


def optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value, MAX_COUNT)


def duration(name: str, value: Duration | None) -> timedelta | None:
    """A timedelta, or seconds. Infinity is as long as a timedelta can be."""
    if value is None:
        return None
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(value).__name__}")
    if not seconds >= 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}")
    return timedelta(seconds=min(seconds, 86_400 * timedelta.max.days))


def milliseconds(value: Moment) -> int:
    """A datetime (in local time if it has no zone), text with an offset, or Unix milliseconds."""
    if isinstance(value, datetime):
        return ((value if value.tzinfo else value.astimezone()) - _EPOCH) // _MILLISECOND
    if isinstance(value, str):
        return _native.parse_timestamp(value)
    if not hasattr(value, "__index__"):
        kind = type(value).__name__
        raise TypeError(f"a time must be a datetime, text or whole Unix milliseconds, not {kind}")
    if not -MAX_OFFSET - 1 <= operator.index(value) <= MAX_OFFSET:
        raise ValueError(f"{value} is out of range for Unix milliseconds")
    return operator.index(value)


def to_datetime(timestamp: int) -> datetime:
    return _EPOCH + timestamp * _MILLISECOND


def _header_pairs(headers: Headers) -> list[tuple[Any, Any]]:
    try:
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        return [
            (name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name, value)
            for name, value in pairs
        ]
    except (TypeError, ValueError) as cause:
        raise TypeError("headers must be a dict, or pairs of name and value") from cause


def parts(item: Any) -> tuple[Any, Any, list[tuple[Any, Any]], int | None]:
    if not isinstance(item, Record):
        return item, None, [], None
    headers = [] if item.headers is None else _header_pairs(item.headers)
    timestamp = None if item.timestamp is None else milliseconds(item.timestamp)
    return item.value, item.key, headers, timestamp


def batch(
    handle: _native.Handle | _native.Topic,
    items: Iterable[Item],
    producer: int | None,
    sequence: int | None,
    if_next_offset: int | None,
) -> _native.Batch:
    if isinstance(items, str | bytes | bytearray | memoryview):
        raise TypeError("a batch is a list of values: for one value, use append")
    made = handle.batch()
    made.extend(items, parts)
    if producer is not None and sequence is not None:
        limit = 2**64 - 1
        made.set_producer(whole("producer", producer, limit), whole("sequence", sequence, limit))
    elif producer is not None or sequence is not None:
        raise TypeError("producer and sequence must be given together")
    if if_next_offset is not None:
        made.set_if_next_offset(whole("if_next_offset", if_next_offset))
    return made


def one(
    value: Buffer | None, key: Buffer | None, headers: Headers | None, timestamp: Moment | None
) -> tuple[Item]:
    if value is not None and key is None and headers is None and timestamp is None:
        return (value,)
    return (Record(value, key=key, headers=headers, timestamp=timestamp),)


def retention(
    max_bytes: int | None, max_age: Duration | None, applied: bool, pass_cursors: bool
) -> tuple[int | None, timedelta | None, bool, bool]:
    limits = optional_whole("max_bytes", max_bytes), duration("max_age", max_age)
    return *limits, bool(applied), bool(pass_cursors)


def read_range(start: int | None, stop: int | None) -> tuple[int | None, int | None]:
    return optional_whole("start", start), optional_whole("stop", stop)


def as_text(name: str, value: object) -> str:
    """A setting as it would stand in the configuration file."""
    if isinstance(value, Mapping):
        return ",".join(f"{id}={address}" for id, address in value.items())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    is_time = isinstance(value, timedelta) or name.endswith(_TIMES)
    if is_time and isinstance(value, timedelta | int | float):
        return f"{(duration(name, value) or timedelta()) // timedelta(microseconds=1)}us"
    return str(value)


def topic_shape(
    partitions: int | None, replicas: int | None, settings: Mapping[str, object]
) -> tuple[int | None, int | None, list[tuple[str, str]]]:
    texts = [
        (name, as_text(name, "default" if it is None else it)) for name, it in settings.items()
    ]
    return optional_count("partitions", partitions), optional_count("replicas", replicas), texts


def idle_time(follow: bool, timeout: Duration | None) -> timedelta | None:
    idle = duration("timeout", timeout)
    if idle is not None and not follow:
        raise ValueError("timeout is how long to follow an idle log, so it needs follow=True")
    return idle


def network_environment() -> dict[str, Any]:
    """The network settings that the environment gives. Only a clear yes allows plain text."""
    names = "tls_ca", "tls_cert", "tls_key"
    files = {name: os.environ.get(f"TIDELOG_{name.upper()}") or None for name in names}
    insecure = os.environ.get("TIDELOG_INSECURE", "").lower() in ("1", "true", "yes", "on")
    return {**files, "insecure": insecure}
