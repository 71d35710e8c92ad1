"""What a local log and a cluster's client have in common."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Iterable
from typing import Literal, Self

from . import _arguments, _native, _reports
from ._arguments import Buffer, Duration, Headers, Item, Moment, Path, duration, whole
from ._errors import OutcomeUnknownError


class _Anywhere(enum.Enum):
    ANYWHERE = "anywhere"


class Cursor:
    """A named, durable offset: that of the next entry which its consumer needs.

    Reading never moves it. Retention keeps what it has not reached.
    """

    def __init__(self, handle: _native.Handle, name: str) -> None:
        handle.check_cursor_name(name)
        self._handle = handle
        self.name = name

    @property
    def offset(self) -> int | None:
        """Where it stands, or None if it has never been committed."""
        return self._handle.cursor_offset(self.name).wait()

    def commit(
        self,
        offset: int,
        *,
        expected: int | Literal[_Anywhere.ANYWHERE] | None = _Anywhere.ANYWHERE,
    ) -> None:
        """Moves it, durably. With `expected`, it raises ConflictError unless it stands there."""
        self._commit(offset, expected).wait()

    def _commit(
        self, offset: int, expected: int | Literal[_Anywhere.ANYWHERE] | None
    ) -> _native.Pending[None]:
        offset = whole("offset", offset)
        if expected is _Anywhere.ANYWHERE:
            return self._handle.cursor_commit(self.name, offset)
        expected = _arguments.optional_whole("expected", expected)
        return self._handle.cursor_commit_if(self.name, expected, offset)

    def delete(self) -> None:
        """Removes it, so that it no longer holds retention back."""
        self._handle.cursor_delete(self.name).wait()

    def __repr__(self) -> str:
        return f"<tidelog.Cursor {self.name!r}>"


class Ticket:
    """Entries that have been submitted, and may not be acknowledged yet."""

    def __init__(
        self, offsets: tuple[int, int] | None, pending: _native.Pending[tuple[int, int]]
    ) -> None:
        self._offsets = offsets
        self._pending = pending

    @property
    def offsets(self) -> range:
        """Their offsets. A local log knows them at once; on a cluster this waits."""
        return range(*self._offsets) if self._offsets else self.wait()

    @property
    def offset(self) -> int:
        """The first of `offsets`."""
        return self.offsets.start

    def wait(self, timeout: Duration | None = None) -> range:
        """Blocks until they are acknowledged. After a TimeoutError it can be called again."""
        self._offsets = self._pending.wait(duration("timeout", timeout))
        return range(*self._offsets)

    def __repr__(self) -> str:
        return f"<tidelog.Ticket for {range(*self._offsets) if self._offsets else 'a cluster'}>"


def timed_out() -> OutcomeUnknownError:
    return OutcomeUnknownError("the sync did not finish in time, so the entries may yet be stored")


class Target:
    """The calls that `Log` and `Client` share. Any number of threads may make them at once."""

    def __init__(self, handle: _native.Handle, where: str) -> None:
        self._handle = handle
        self._where = where
        self._closed = False

    def _append(
        self,
        items: Iterable[Item],
        producer: int | None,
        sequence: int | None,
        if_next_offset: int | None,
        timeout: Duration | None,
    ) -> range:
        batch = _arguments.batch(self._handle, items, producer, sequence, if_next_offset)
        _, pending = self._handle.submit(batch, duration("timeout", timeout)).wait()
        return range(*pending.wait())

    def append(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
        producer: int | None = None,
        sequence: int | None = None,
        if_next_offset: int | None = None,
        timeout: Duration | None = None,
    ) -> int:
        """Appends one entry, and returns its offset once it is durable.

        A value of None is a tombstone for `key`. `timestamp` is a datetime, Unix milliseconds, or
        text such as "2026-01-31T08:00:00+05:00".

        With `producer` and a `sequence` that rises by one, a retry is stored once. With
        `if_next_offset` it raises ConflictError unless the entry would get that offset.
        """
        items = _arguments.one(value, key, headers, timestamp)
        return self._append(items, producer, sequence, if_next_offset, timeout).start

    def append_batch(
        self,
        items: Iterable[Item],
        *,
        producer: int | None = None,
        sequence: int | None = None,
        if_next_offset: int | None = None,
        timeout: Duration | None = None,
    ) -> range:
        """Appends values, `Record`s or entries, all or none, and returns their offsets."""
        return self._append(items, producer, sequence, if_next_offset, timeout)

    def submit(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
        producer: int | None = None,
        sequence: int | None = None,
        if_next_offset: int | None = None,
    ) -> Ticket:
        """As `append`, without waiting. Entries are stored in the order of the calls."""
        items = _arguments.one(value, key, headers, timestamp)
        return self.submit_batch(
            items, producer=producer, sequence=sequence, if_next_offset=if_next_offset
        )

    def submit_batch(
        self,
        items: Iterable[Item],
        *,
        producer: int | None = None,
        sequence: int | None = None,
        if_next_offset: int | None = None,
    ) -> Ticket:
        """As `append_batch`, without waiting."""
        batch = _arguments.batch(self._handle, items, producer, sequence, if_next_offset)
        return Ticket(*self._handle.submit(batch, None).wait())

    def sync(self) -> None:
        """Waits until all that has been submitted is durable.

        On a cluster it raises only if the last submit has failed. Learn of the others from their
        tickets, or connect with `stop_on_error`.
        """
        self._handle.sync().wait()

    def _read(
        self,
        start: int | None,
        stop: int | None,
        follow: bool,
        timeout: Duration | None,
        other_way: bool,
    ) -> _native.Pending[_native.Reader]:
        offsets, idle = _arguments.read_range(start, stop), _arguments.idle_time(follow, timeout)
        return self._handle.read(offsets, follow, idle, other_way)

    def __iter__(self) -> _native.Reader:
        return self._read(None, None, False, None, False).wait()

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The whole log for pyarrow, polars or DuckDB, read anew each time."""
        return self.__iter__().__arrow_c_stream__(requested_schema)

    def get(self, offset: int) -> _native.Entry | None:
        """The entry at `offset`, or None if that is not committed or was compacted away."""
        return self._handle.get(whole("offset", offset)).wait()

    def __getitem__(self, offset: int) -> _native.Entry:
        if isinstance(offset, slice):
            raise TypeError("a log cannot be sliced: use read(start, stop)")
        entry = self.get(offset) if 0 <= operator.index(offset) <= _arguments.MAX_OFFSET else None
        if entry is None:
            raise IndexError(f"offset {offset} holds no entry")
        return entry

    def retain(
        self,
        *,
        max_bytes: int | None = None,
        max_age: Duration | None = None,
        drop_applied: bool = False,
        pass_cursors: bool = False,
    ) -> None:
        """Drops old segments now, by the rules that `open` describes; on a cluster, everywhere."""
        rule = _arguments.retention(max_bytes, max_age, drop_applied, pass_cursors)
        self._handle.retain(rule).wait()

    def offset_at(self, time: Moment) -> int:
        """The offset of the first entry with this timestamp or a later one, or else the mark."""
        return self._handle.offset_at(_arguments.milliseconds(time)).wait()

    @property
    def first_offset(self) -> int:
        """The first offset that can be read."""
        return self._handle.mark(0).wait()

    @property
    def high_watermark(self) -> int:
        """Every entry below this is committed, and only those are read."""
        return self._handle.mark(1).wait()

    @property
    def next_offset(self) -> int:
        """The offset that the next entry gets."""
        return self._handle.mark(2).wait()

    def last_sequence(self, producer: int) -> int | None:
        """The sequence of the last batch from `producer`, if the log remembers it."""
        return self._handle.last_sequence(whole("producer", producer, 2**64 - 1)).wait()

    def cursor(self, name: str) -> Cursor:
        """The cursor of this name. It exists once it has been committed."""
        return Cursor(self._handle, name)

    def cursors(self) -> dict[str, int]:
        """Every cursor's offset, by name."""
        return dict(self._handle.cursors().wait())

    def trim_before(self, offset: int) -> None:
        """Makes `offset` the first. It passes cursors, but not the newest checkpoint."""
        self._handle.trim_before(whole("offset", offset)).wait()

    def stats(self) -> _reports.Stats:
        """Describes the log."""
        return _reports.stats(self._handle.stats().wait())

    def backup(self, path: Path) -> range:
        """Copies the log into a directory, or what is new since the last copy there."""
        return range(*self._handle.backup(os.fsdecode(path)).wait())

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    def close(self) -> None:
        """Ends every wait with ClosedError. Entries stay valid, and closing again does nothing."""
        self._closed = True
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._closed else ""
        return f"<tidelog.{type(self).__name__} {self._where!r}{closed}>"
