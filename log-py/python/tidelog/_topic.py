"""A topic of a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, Unpack

from . import _arguments, _native, _reports
from ._arguments import Buffer, Duration, Headers, Item, Moment, duration, whole
from ._consumer import Consumer, ConsumerOptions, joining

if TYPE_CHECKING:
    from ._client import Client

Start: TypeAlias = Literal["start", "end"] | list[int] | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Placed:
    """Where an entry of a topic was stored."""

    partition: int
    offset: int


class TopicTicket:
    """An entry that has been submitted to a topic, and may not be acknowledged yet."""

    def __init__(self, partition: int, offset: _native.Pending[int]) -> None:
        self._partition = partition
        self._offset = offset

    @property
    def partition(self) -> int:
        """The partition that the entry goes to. It is known at once."""
        return self._partition

    def wait(self, timeout: Duration | None = None) -> Placed:
        """Blocks until it is acknowledged. After a TimeoutError it can be called again."""
        return Placed(self._partition, self._offset.wait(duration("timeout", timeout)))

    def __repr__(self) -> str:
        return f"<tidelog.TopicTicket for partition {self._partition}>"


class Topic:
    """A named set of logs, its partitions. A client opens it, and it closes with that client.

    Entries of one key go to one partition, and are stored there once each, in the order of the
    calls. There is no order across partitions, and a batch is atomic only within one: append it
    through `partition`. Any number of threads may use it at once.
    """

    def __init__(self, topic: _native.Topic, wrap: Callable[[_native.Handle, str], Client]) -> None:
        self._topic = topic
        self._wrap = wrap
        self.name = topic.name

    @property
    def partitions(self) -> int:
        """How many partitions it has, as far as this client knows."""
        return self._topic.partitions

    def partition(self, index: int) -> Client:
        """One partition, with all that a log can do. It too closes only with the topic's client."""
        index = whole("index", index, _arguments.MAX_COUNT)
        return self._wrap(self._topic.partition(index), f"{self.name}/{index}")

    def _submit(
        self, one: Iterable[Item], timeout: Duration | None
    ) -> _native.Pending[tuple[int, _native.Pending[int]]]:
        batch = _arguments.batch(self._topic, one, None, None, None)
        return self._topic.submit(batch, duration("timeout", timeout))

    def append(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
        timeout: Duration | None = None,
    ) -> Placed:
        """Appends one entry, by its key or else to the partition that is being filled."""
        one = _arguments.one(value, key, headers, timestamp)
        return TopicTicket(*self._submit(one, timeout).wait()).wait()

    def submit(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
    ) -> TopicTicket:
        """As `append`, without waiting."""
        one = _arguments.one(value, key, headers, timestamp)
        return TopicTicket(*self._submit(one, None).wait())

    def sync(self) -> None:
        """Waits for the last submit to each partition, and raises if one of those has failed."""
        self._topic.sync().wait()

    def _read(
        self, start: Start, follow: bool, since: Moment | None, timeout: Duration | None
    ) -> _native.Pending[_native.TopicReader]:
        offsets: list[int] | None
        if isinstance(start, list | tuple):
            offsets = [whole("an offset", it) for it in start]
        elif start in ("start", "end"):
            offsets = None if start == "end" else []
        else:
            raise ValueError(
                f"start must be 'start', 'end' or a list of each partition's offset, not {start!r}"
            )
        if since is not None and start != "start":
            raise ValueError("give start or since, not both")
        time = None if since is None else _arguments.milliseconds(since)
        return self._topic.read(offsets, time, follow, _arguments.idle_time(follow, timeout))

    def read(
        self,
        start: Start = "start",
        *,
        follow: bool = False,
        since: Moment | None = None,
        timeout: Duration | None = None,
    ) -> _native.TopicReader:
        """Iterates over the entries of every partition, across failovers.

        `start` is "start", "end", or each partition's offset, as a reader's `next_offsets` gives
        them. With `since` it skips no entry of that time or later. With `follow` it waits at the
        end for more, and stops once none has come for `timeout`.
        """
        return self._read(start, follow, since, timeout).wait()

    def consume(self, group: str, **options: Unpack[ConsumerOptions]) -> Consumer:
        """Joins a consumer group that reads this topic. `Client.consume` has the options."""
        return Consumer(self._topic.consume(group, joining(options)).wait(), options)

    def __iter__(self) -> _native.TopicReader:
        return self.read()

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The whole topic for pyarrow, polars or DuckDB, read anew each time."""
        return self.read().__arrow_c_stream__(requested_schema)

    def describe(self) -> _reports.TopicStatus:
        """Its settings, and each partition's leader, replicas and offsets."""
        return _reports.topic_status(self._topic.describe().wait())

    def __repr__(self) -> str:
        return f"<tidelog.Topic {self.name!r}>"
