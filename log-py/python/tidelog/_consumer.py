"""A member of a consumer group."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, TypedDict

from . import _arguments, _native
from ._arguments import Duration, Moment, as_text, duration, whole

GroupStart: TypeAlias = Literal["start", "end"] | int


@dataclass(frozen=True, slots=True)
class OwnedPartition:
    """A partition that a consumer gains or loses. One that it gains comes with the last commit."""

    topic: str
    partition: int
    offset: int | None
    metadata: str


class ConsumerOptions(TypedDict, total=False):
    """The keywords of `consume`."""

    timeout: Duration | None
    start: GroupStart
    since: Moment | None
    skip_gone: bool
    name: str | None
    session_timeout: Duration | None
    handler_timeout: Duration | None
    expire_after: Duration | None
    on_assigned: Callable[[OwnedPartition], object] | None
    on_revoked: Callable[[OwnedPartition], object] | None
    on_lost: Callable[[OwnedPartition], object] | None


def place(name: str, start: GroupStart | None, since: Moment | None) -> _native._Start:
    """Where a group starts or is reset to, as the native module takes it."""
    if (start is None) == (since is None):
        raise ValueError(f"give either {name} or since")
    if since is not None:
        return _arguments.milliseconds(since), None, False
    if isinstance(start, int):
        return None, whole(name, start), False
    if start not in ("start", "end"):
        raise ValueError(f"{name} must be 'start', 'end' or an offset, not {start!r}")
    return None, None, start == "end"


def joining(options: ConsumerOptions) -> _native._Joining:
    for name, value in options.items():
        if name not in ConsumerOptions.__annotations__:
            raise TypeError(f"consume() got an unexpected keyword argument {name!r}")
        if name.startswith("on_") and value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    duration("timeout", options.get("timeout"))
    since = options.get("since")
    start = place("start", options.get("start", "start" if since is None else None), since)
    names = "skip_gone", "name", "session_timeout", "handler_timeout", "expire_after"
    given = ((name, options.get(name)) for name in names)
    return start, [(name, as_text(name, it)) for name, it in given if it is not None]


def topic_names(topics: str | Iterable[str]) -> list[str]:
    return [topics] if isinstance(topics, str) else list(topics)


class Consumer:
    """A member of a consumer group: an iterator over the entries of the partitions that it owns.

    Every entry is handled at least once, since a partition's next owner goes on after the last
    `commit`. Heartbeats need no call. Any thread may commit.
    """

    def __init__(self, consumer: _native.Consumer, options: ConsumerOptions) -> None:
        self._consumer = consumer
        idle = duration("timeout", options.get("timeout"))
        self._idle = None if idle is None else idle.total_seconds()
        self._callbacks = {
            "assigned": options.get("on_assigned"),
            "revoked": options.get("on_revoked"),
            "lost": options.get("on_lost"),
        }
        self.group = consumer.group

    @property
    def assignment(self) -> list[tuple[str, int]]:
        """The partitions that it reads now, each as its topic and its number."""
        return self._consumer.assignment()

    def _tell(self, change: tuple[str, str, int, int | None, str]) -> object:
        callback = self._callbacks[change[0]]
        return None if callback is None else callback(OwnedPartition(*change[1:]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _native.Entry:
        began = None
        while not isinstance(event := self._consumer.poll(), _native.Entry):
            if event is not None:
                self._tell(event)
                continue
            began = began or time.monotonic()
            left = None if self._idle is None else max(began + self._idle - time.monotonic(), 0)
            if not self._consumer.wait(duration("timeout", left)):
                raise StopIteration
        return event

    def _commit(self, entry: _native.Entry | None, metadata: str) -> _native.Pending[None]:
        if entry is None:
            if metadata:
                raise ValueError("metadata is for one partition: give an entry too")
            return self._consumer.commit_all()
        if not isinstance(entry, _native.Entry):
            raise TypeError(f"commit takes an Entry, not {type(entry).__name__}")
        if entry.topic is None or entry.partition is None:
            raise ValueError("this entry did not come from a consumer: it names no topic")
        return self._consumer.commit_offset(
            entry.topic, entry.partition, entry.offset + 1, metadata
        )

    def commit(self, entry: _native.Entry | None = None, *, metadata: str = "") -> None:
        """Stores that `entry` has been handled, with all before it in its partition.

        Without one, that is every entry that this member has been given. The partition's next owner
        gets `metadata`. It raises ConflictError if the partition is no longer this member's.
        """
        self._commit(entry, metadata).wait()

    def _commit_offset(
        self, topic: str, partition: int, offset: int, metadata: str
    ) -> _native.Pending[None]:
        partition = whole("partition", partition, _arguments.MAX_COUNT)
        return self._consumer.commit_offset(topic, partition, whole("offset", offset), metadata)

    def commit_offset(self, topic: str, partition: int, offset: int, *, metadata: str = "") -> None:
        """As `commit`, for all entries of a partition before `offset`.

        That may not be beyond the entries that this member has been given.
        """
        self._commit_offset(topic, partition, offset, metadata).wait()

    def close(self) -> None:
        """Leaves the group, whose other members take over at once. It commits nothing."""
        self._consumer.close().wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tidelog.Consumer in {self.group!r}>"
