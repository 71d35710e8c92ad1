"""tidelog for asyncio. Each call means what the blocking one of the same name does.

Appends and reads use no thread, and concurrent appends share a sync. Upkeep, and a local log's
other calls, go to the loop's pool. A cancelled append may or may not be stored, whole.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, Unpack

from . import _arguments, _client, _exit, _log, _native, _node, _reports, _target, _topic, _wakeups
from ._aio_consumer import Consumer
from ._arguments import Buffer, Duration, Headers, Item, Moment, Path, duration, topic_shape, whole
from ._consumer import ConsumerOptions, joining, topic_names
from ._target import _Anywhere
from ._wakeups import result

__all__ = [
    "Client",
    "Consumer",
    "Cursor",
    "Log",
    "Node",
    "Reader",
    "Topic",
    "TopicReader",
    "TopicTicket",
    "connect",
    "open",
    "propose",
]

T = TypeVar("T")
P = ParamSpec("P")
Blocking = TypeVar("Blocking", _log.Log, _client.Client)
NativeReader = TypeVar("NativeReader", _native.Reader, _native.TopicReader)

# A reader lets other tasks run after this many entries.
_ENTRIES_AT_A_TIME = 256


class _Entries(Generic[NativeReader]):
    def __init__(
        self, pending: _native.Pending[NativeReader], idle: Duration | None, is_local: bool
    ) -> None:
        self._pending: _native.Pending[NativeReader] = pending
        self._reader: NativeReader | None = pending.result() if is_local else None
        self._idle = duration("timeout", idle)
        self._count = 0
        # The native reader wakes only the task that polled it last, so others wait here.
        self._turn = asyncio.Lock()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _native.Entry:
        if self._reader is None:
            async with self._turn:
                self._reader = await result(self._pending)
        self._count += 1
        if self._count % _ENTRIES_AT_A_TIME == 0:
            await asyncio.sleep(0)
        wakeups = _wakeups.current()
        token = next(wakeups.tokens)
        entry = None if self._turn.locked() else self._reader._poll(wakeups.notifier, token)
        if entry is not None:
            return entry
        idle = None if self._idle is None else self._idle.total_seconds()
        try:
            async with asyncio.timeout(idle), self._turn:
                while (entry := self._reader._poll(wakeups.notifier, token)) is None:
                    await wakeups.sleep(token)
        except TimeoutError:
            raise StopAsyncIteration from None
        return entry

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The remaining entries, for Arrow. That blocks, so use `asyncio.to_thread`."""
        self._reader = self._reader or self._pending.wait()
        return self._reader.__arrow_c_stream__(requested_schema)


class Reader(_Entries[_native.Reader]):
    """The entries of a range, for `async for`."""

    @property
    def next_offset(self) -> int | None:
        """The offset that it reads next. On a cluster it is None until iterating has begun."""
        return None if self._reader is None else self._reader.next_offset

    async def next_values(self, limit: int = 1000) -> list[bytes | None]:
        """The values of the next entries, `limit` at most. It waits only for the first."""
        if (limit := whole("limit", limit)) < 1:
            raise ValueError("limit must be at least 1")
        await asyncio.sleep(0)
        first = await anext(self, None)
        if first is None or self._reader is None:
            return []
        return [first.value, *self._reader._ready_values(limit - 1)]


class TopicReader(_Entries[_native.TopicReader]):
    """The entries of every partition of a topic, for `async for`."""

    @property
    def next_offsets(self) -> list[int] | None:
        """For each partition, the offset that it reads next. None until iterating has begun."""
        return None if self._reader is None else self._reader.next_offsets


class Cursor:
    """A named, durable offset."""

    def __init__(self, log: _Target[Any], name: str) -> None:
        self._call = log._call
        self._cursor = log.blocking.cursor(name)
        self.name = name

    @property
    def offset(self) -> Awaitable[int | None]:
        """Await it for where the cursor stands, or None."""
        return self._call(lambda handle: handle.cursor_offset(self.name))

    async def commit(
        self,
        offset: int,
        *,
        expected: int | Literal[_Anywhere.ANYWHERE] | None = _Anywhere.ANYWHERE,
    ) -> None:
        """Moves it, durably. With `expected`, it raises ConflictError unless it stands there."""
        await self._call(lambda _: self._cursor._commit(offset, expected))

    async def delete(self) -> None:
        """Removes it."""
        await self._call(lambda handle: handle.cursor_delete(self.name))

    def __repr__(self) -> str:
        return f"<tidelog.aio.Cursor {self.name!r}>"


def _in_pool(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The blocking method, run by the loop's pool."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self.blocking, *args, **kwargs)

    return run


class _Target(Generic[Blocking]):
    def __init__(self, blocking: Blocking) -> None:
        self.blocking: Blocking = blocking
        """The same log, with blocking calls."""
        self._handle = blocking._handle

    async def _call(self, start: Callable[[_native.Handle], _native.Pending[T]]) -> T:
        """A local log does its work as a call starts, and a cluster's client only sets it off."""
        if isinstance(self.blocking, _log.Log):
            return await result(await asyncio.to_thread(start, self._handle))
        return await result(start(self._handle))

    async def append(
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
        """Appends one entry, and returns its offset once it is durable."""
        offsets = await self.append_batch(
            _arguments.one(value, key, headers, timestamp),
            producer=producer,
            sequence=sequence,
            if_next_offset=if_next_offset,
            timeout=timeout,
        )
        return offsets.start

    async def append_batch(
        self,
        items: Iterable[Item],
        *,
        producer: int | None = None,
        sequence: int | None = None,
        if_next_offset: int | None = None,
        timeout: Duration | None = None,
    ) -> range:
        """Appends values, `Record`s or entries, all or none, and returns their offsets."""
        batch = _arguments.batch(self._handle, items, producer, sequence, if_next_offset)
        limit = duration("timeout", timeout)
        offsets, pending = await result(self._handle.submit(batch, limit))
        if offsets and isinstance(self.blocking, _log.Log) and not self.blocking._waits_for_syncs:
            return range(*offsets)
        if offsets is None or limit is None:
            return range(*await result(pending))
        try:
            async with asyncio.timeout(limit.total_seconds()):
                return range(*await result(pending))
        except TimeoutError:
            raise _target.timed_out() from None

    def _read(
        self, start: int | None, stop: int | None, follow: bool, idle: Duration | None, other: bool
    ) -> Reader:
        pending = self.blocking._read(start, stop, follow, idle, other)
        return Reader(pending, idle, is_local=isinstance(self.blocking, _log.Log))

    def __aiter__(self) -> Reader:
        return self._read(None, None, False, None, False)

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The whole log, for Arrow. That blocks, so use `asyncio.to_thread`."""
        return self.blocking.__arrow_c_stream__(requested_schema)

    async def sync(self) -> None:
        """Waits until all that has been submitted is durable."""
        await self._call(lambda handle: handle.sync())

    async def get(self, offset: int) -> _native.Entry | None:
        """The entry at `offset`, or None if that is not committed or was compacted away."""
        return await result(self._handle.get(whole("offset", offset)))

    async def offset_at(self, time: Moment) -> int:
        """The offset of the first entry with this timestamp or a later one, or else the mark."""
        return await self._call(lambda handle: handle.offset_at(_arguments.milliseconds(time)))

    async def last_sequence(self, producer: int) -> int | None:
        """The sequence of the last batch from `producer`, if the log remembers it."""
        return await self._call(lambda it: it.last_sequence(whole("producer", producer, 2**64 - 1)))

    def cursor(self, name: str) -> Cursor:
        """The cursor of this name."""
        return Cursor(self, name)

    async def cursors(self) -> dict[str, int]:
        """Every cursor's offset, by name."""
        return dict(await self._call(lambda handle: handle.cursors()))

    async def retain(
        self,
        *,
        max_bytes: int | None = None,
        max_age: Duration | None = None,
        drop_applied: bool = False,
        pass_cursors: bool = False,
    ) -> None:
        """Drops old segments now."""
        rule = _arguments.retention(max_bytes, max_age, drop_applied, pass_cursors)
        await self._call(lambda handle: handle.retain(rule))

    async def trim_before(self, offset: int) -> None:
        """Makes `offset` the first."""
        await self._call(lambda handle: handle.trim_before(whole("offset", offset)))

    async def stats(self) -> _reports.Stats:
        """Describes the log."""
        return _reports.stats(await self._call(lambda handle: handle.stats()))

    backup = _in_pool(_target.Target.backup)
    close = _in_pool(_target.Target.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self.blocking).replace("tidelog.", "tidelog.aio.", 1)


class _Mark(int):
    """An offset that is known at once. It can be awaited, so one program serves both targets."""

    def __await__(self) -> Generator[Any, None, int]:
        return asyncio.sleep(0, int(self)).__await__()


class Log(_Target[_log.Log]):
    """One log in one directory. Its marks are numbers, and may be awaited as a cluster's are."""

    def read(
        self,
        start: int | None = None,
        stop: int | None = None,
        follow: bool = False,
        *,
        timeout: Duration | None = None,
        uncommitted: bool = False,
    ) -> Reader:
        """The entries from `start` up to `stop`, for `async for`."""
        return self._read(start, stop, follow, timeout, uncommitted)

    @property
    def first_offset(self) -> _Mark:
        """The first offset that can be read."""
        return _Mark(self.blocking.first_offset)

    @property
    def high_watermark(self) -> _Mark:
        """Every entry below this is committed."""
        return _Mark(self.blocking.high_watermark)

    @property
    def next_offset(self) -> _Mark:
        """The offset that the next entry gets."""
        return _Mark(self.blocking.next_offset)

    sync_to = _in_pool(_log.Log.sync_to)
    checkpoint = _in_pool(_log.Log.checkpoint)
    latest_checkpoint = _in_pool(_log.Log.latest_checkpoint)
    compact = _in_pool(_log.Log.compact)
    pack = _in_pool(_log.Log.pack)
    publish = _in_pool(_log.Log.publish)
    truncate_from = _in_pool(_log.Log.truncate_from)
    restart_at = _in_pool(_log.Log.restart_at)
    verify = _in_pool(_log.Log.verify)


class Client(_Target[_client.Client]):
    """A replicated log. Its three marks are awaited. `Client(node.log)` wraps a node's."""

    def read(
        self,
        start: int | None = None,
        stop: int | None = None,
        follow: bool = False,
        *,
        timeout: Duration | None = None,
        linearizable: bool = False,
    ) -> Reader:
        """The entries from `start` up to `stop`, for `async for`."""
        return self._read(start, stop, follow, timeout, linearizable)

    @property
    def first_offset(self) -> Awaitable[int]:
        """The first offset that can be read."""
        return result(self._handle.mark(0))

    @property
    def high_watermark(self) -> Awaitable[int]:
        """Every entry below this is committed."""
        return result(self._handle.mark(1))

    @property
    def next_offset(self) -> Awaitable[int]:
        """The offset that the next entry gets."""
        return result(self._handle.mark(2))

    async def status(self, *, wait_healthy: bool = False) -> _reports.Status:
        """The leader and each member's progress; if asked, once all have caught up."""
        return _reports.status(await result(self._handle.status(wait_healthy)))

    async def _topic(self, opening: _native.Pending[_native.Topic]) -> Topic:
        return Topic(self.blocking._topic(await result(opening)))

    async def topic(self, name: str) -> Topic:
        """Opens a topic. It raises NotALogError if there is none of this name."""
        return await self._topic(self._handle.topic(name))

    async def create_topic(
        self,
        name: str,
        *,
        partitions: int | None = None,
        replicas: int | None = None,
        **settings: object,
    ) -> Topic:
        """Makes a topic, and returns once every partition takes appends."""
        shape = topic_shape(partitions, replicas, settings)
        return await self._topic(self._handle.create_topic(name, shape))

    async def alter_topic(
        self,
        name: str,
        *,
        partitions: int | None = None,
        replicas: int | None = None,
        **settings: object,
    ) -> Topic:
        """Adds partitions, which moves keys, or changes replicas or settings. None unsets one."""
        shape = topic_shape(partitions, replicas, settings)
        return await self._topic(self._handle.alter_topic(name, shape))

    async def delete_topic(self, name: str) -> None:
        """Deletes a topic with all its entries and cursors."""
        await result(self._handle.delete_topic(name))

    async def restore(self, bucket: str) -> list[_reports.RestoredPartition]:
        """Brings back the topics in `bucket`, which the cluster must have been started with."""
        return _reports.restored(await result(self._handle.restore(bucket)))

    async def topics(self) -> list[_reports.TopicSummary]:
        """Every topic that this client may use, in order of name."""
        return _reports.topics(await result(self._handle.topics()))

    def consume(
        self, topics: str | Iterable[str], *, group: str, **options: Unpack[ConsumerOptions]
    ) -> Consumer:
        """Joins a consumer group, which shares the partitions of `topics` among its members."""
        return Consumer(self._handle.consume(group, topic_names(topics), joining(options)), options)

    groups = _in_pool(_client.Client.groups)
    describe_group = _in_pool(_client.Client.describe_group)
    reset_group = _in_pool(_client.Client.reset_group)
    delete_group = _in_pool(_client.Client.delete_group)
    add_member = _in_pool(_client.Client.add_member)
    move_member = _in_pool(_client.Client.move_member)
    remove_member = _in_pool(_client.Client.remove_member)
    transfer_leader = _in_pool(_client.Client.transfer_leader)


class TopicTicket:
    """An entry that has been submitted to a topic. Await it for its `Placed`.

    The append goes on if it is never awaited, or if a wait is cancelled.
    """

    def __init__(self, partition: int, offset: _native.Pending[int]) -> None:
        self._partition = partition
        self._offset = offset
        # The native call wakes only the task that polled it last, so others wait here.
        self._turn = asyncio.Lock()

    @property
    def partition(self) -> int:
        """The partition that the entry goes to. It is known at once."""
        return self._partition

    async def _placed(self) -> _topic.Placed:
        async with self._turn:
            return _topic.Placed(self._partition, await result(self._offset))

    def __await__(self) -> Generator[Any, None, _topic.Placed]:
        return self._placed().__await__()

    def __repr__(self) -> str:
        return f"<tidelog.aio.TopicTicket for partition {self._partition}>"


class Topic:
    """A named set of logs, its partitions. A client opens it, and it closes with that client."""

    def __init__(self, blocking: _topic.Topic) -> None:
        self.blocking = blocking
        """The same topic, with blocking calls."""
        self.name = blocking.name

    @property
    def partitions(self) -> int:
        """How many partitions it has, as far as this client knows."""
        return self.blocking.partitions

    def partition(self, index: int) -> Client:
        """One partition, with all that a log can do."""
        return Client(self.blocking.partition(index))

    async def append(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
        timeout: Duration | None = None,
    ) -> _topic.Placed:
        """Appends one entry, by its key or else to the partition that is being filled."""
        one = _arguments.one(value, key, headers, timestamp)
        partition, offset = await result(self.blocking._submit(one, timeout))
        return _topic.Placed(partition, await result(offset))

    async def submit(
        self,
        value: Buffer | None,
        *,
        key: Buffer | None = None,
        headers: Headers | None = None,
        timestamp: Moment | None = None,
    ) -> TopicTicket:
        """As `append`, but it waits only while the client's queue is full."""
        one = _arguments.one(value, key, headers, timestamp)
        return TopicTicket(*await result(self.blocking._submit(one, None)))

    async def sync(self) -> None:
        """Waits for the last submit to each partition."""
        await result(self.blocking._topic.sync())

    def read(
        self,
        start: _topic.Start = "start",
        *,
        follow: bool = False,
        since: Moment | None = None,
        timeout: Duration | None = None,
    ) -> TopicReader:
        """The entries of every partition, for `async for`."""
        pending = self.blocking._read(start, follow, since, timeout)
        return TopicReader(pending, timeout, is_local=False)

    def consume(self, group: str, **options: Unpack[ConsumerOptions]) -> Consumer:
        """Joins a consumer group that reads this topic."""
        return Consumer(self.blocking._topic.consume(group, joining(options)), options)

    def __aiter__(self) -> TopicReader:
        return self.read()

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """The whole topic, for Arrow. That blocks, so use `asyncio.to_thread`."""
        return self.blocking.__arrow_c_stream__(requested_schema)

    async def describe(self) -> _reports.TopicStatus:
        """Its settings, and each partition's leader, replicas and offsets."""
        return _reports.topic_status(await result(self.blocking._topic.describe()))

    def __repr__(self) -> str:
        return f"<tidelog.aio.Topic {self.name!r}>"


class Node:
    """Runs one member of a cluster. It takes the arguments of `tidelog.Node`.

    It starts when it is awaited or entered by `async with`. The machine's methods are plain ones,
    and run on the node's thread.
    """

    def __init__(
        self,
        path: Path,
        *,
        id: int | None = None,
        listen: str | None = None,
        peers: Mapping[int, str] | None = None,
        machine: _node.StateMachine | None = None,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        settings = {"id": id, "listen": listen, "peers": peers} | settings
        self._starting = _node.starting(path, machine, config, settings)
        self._start_lock = asyncio.Lock()
        self._blocking: _node.Node | None = None

    async def __aenter__(self) -> Self:
        async with self._start_lock:
            if self._blocking is None:
                self._blocking = _node.Node._of(await result(self._starting))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    @property
    def blocking(self) -> _node.Node:
        """The same node, with blocking calls."""
        if self._blocking is None:
            raise RuntimeError("the node has not started: await it, or use `async with`")
        return self._blocking

    @property
    def id(self) -> int:
        """Its id in the cluster."""
        return self.blocking.id

    @property
    def address(self) -> str:
        """Where it listens, as HOST:PORT."""
        return self.blocking.address

    @property
    def kafka_address(self) -> str | None:
        """Where it serves Kafka's clients, if it does."""
        return self.blocking.kafka_address

    @property
    def url(self) -> str:
        """What to give `connect`."""
        return self.blocking.url

    @property
    def log(self) -> Client:
        """A client of the cluster that reads from this node."""
        return Client(self.blocking.log)

    @property
    def applied(self) -> int:
        """Every entry below this has been applied. It raises if applying has failed."""
        return self.blocking.applied

    @property
    def leadership(self) -> _node.Leadership:
        """Who leads now."""
        return self.blocking.leadership

    async def propose(self, value: Buffer, *, key: Buffer | None = None) -> Any:
        """Appends an entry, on any member, and returns what this node's `apply` made of it."""
        return await propose(self.blocking, value, key=key)

    async def wait_applied(self, offset: int, timeout: Duration | None = None) -> None:
        """Waits until `applied` has reached `offset`."""
        await _within(timeout, self.blocking._node.wait_applied(whole("offset", offset)))

    async def catch_up(self) -> None:
        """Waits until all that the cluster has committed so far is applied here."""
        await result(self.blocking._node.catch_up())

    async def checkpoint(self) -> int:
        """Takes a checkpoint of the machine now, and returns its offset."""
        return await result(self.blocking._node.checkpoint())

    async def leadership_changed(
        self, known: _node.Leadership, timeout: Duration | None = None
    ) -> _node.Leadership:
        """Waits until the leadership differs from `known`."""
        return _node._leadership(*await _within(timeout, self.blocking._changed(known)))

    async def wait(self) -> None:
        """Waits until the node has stopped, and raises if a failure stopped it."""
        await result(self.blocking._node.stopped())

    async def close(self) -> None:
        """Hands the leadership over, and stops. Closing again does nothing."""
        if self._blocking in _exit.nodes:
            await result(self.blocking._node.shutdown())
            _exit.nodes.discard(self.blocking)

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        if self._blocking is None:
            return "<tidelog.aio.Node, not started>"
        return repr(self._blocking).replace("tidelog.", "tidelog.aio.", 1)


async def _within(timeout: Duration | None, pending: _native.Pending[T]) -> T:
    limit = duration("timeout", timeout)
    async with asyncio.timeout(None if limit is None else limit.total_seconds()):
        return await result(pending)


def _opener(blocking: Callable[P, _log.Log]) -> Callable[P, Coroutine[Any, Any, Log]]:
    @functools.wraps(blocking, assigned=("__name__", "__qualname__", "__doc__"))
    async def run(*args: P.args, **kwargs: P.kwargs) -> Log:
        return Log(await asyncio.to_thread(blocking, *args, **kwargs))

    return run


def _connector(
    start: Callable[Concatenate[str, P], _native.Pending[_native.Handle]],
) -> Callable[Concatenate[str, P], Coroutine[Any, Any, Client]]:
    @functools.wraps(_client.connect, assigned=("__name__", "__qualname__", "__doc__"))
    async def run(url: str, /, *args: P.args, **kwargs: P.kwargs) -> Client:
        return Client(_client.Client(await result(start(url, *args, **kwargs)), url))

    return run


open = _opener(_log.open)
connect = _connector(_client.connecting)


async def propose(node: _node.Node, value: Buffer, *, key: Buffer | None = None) -> Any:
    """As `node.propose`."""
    return await result(node._node.propose(value, key))
