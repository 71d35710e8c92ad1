"""A member of a consumer group, for asyncio."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Generator
from typing import Any, Self

from . import _consumer, _native
from ._wakeups import result

# It lets other tasks run after this many entries.
_ENTRIES_AT_A_TIME = 256


class Consumer:
    """The entries of the partitions that a member owns, for `async for`.

    Await it, or enter it with `async with`, to wait until it has joined. Its callbacks may be
    coroutine functions.
    """

    __module__ = "tidelog.aio"

    def __init__(
        self, joining: _native.Pending[_native.Consumer], options: _consumer.ConsumerOptions
    ) -> None:
        self._joining = joining
        self._options = options
        self._join_lock = asyncio.Lock()
        self._blocking: _consumer.Consumer | None = None
        self._count = 0

    async def _joined(self) -> _consumer.Consumer:
        if self._blocking is None:
            async with self._join_lock:
                joined = await result(self._joining)
                self._blocking = self._blocking or _consumer.Consumer(joined, self._options)
        return self._blocking

    async def __aenter__(self) -> Self:
        await self._joined()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    @property
    def assignment(self) -> list[tuple[str, int]]:
        """The partitions that it reads now, each as its topic and its number."""
        return [] if self._blocking is None else self._blocking.assignment

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _native.Entry:
        blocking = self._blocking or await self._joined()
        self._count += 1
        if self._count % _ENTRIES_AT_A_TIME == 0:
            await asyncio.sleep(0)
        deadline = None
        while not isinstance(event := blocking._consumer.poll(), _native.Entry):
            if event is not None:
                if inspect.isawaitable(told := blocking._tell(event)):
                    await told
                continue
            if deadline is None and blocking._idle is not None:
                deadline = asyncio.get_running_loop().time() + blocking._idle
            ready = blocking._consumer.ready()
            try:
                async with asyncio.timeout_at(deadline):
                    await result(ready)
            except TimeoutError:
                raise StopAsyncIteration from None
            finally:
                ready.cancel()
        return event

    async def commit(self, entry: _native.Entry | None = None, *, metadata: str = "") -> None:
        """Stores that `entry` has been handled, or without one all that it has been given."""
        await result((await self._joined())._commit(entry, metadata))

    async def commit_offset(
        self, topic: str, partition: int, offset: int, *, metadata: str = ""
    ) -> None:
        """As `commit`, for all entries of a partition before `offset`."""
        await result((await self._joined())._commit_offset(topic, partition, offset, metadata))

    async def close(self) -> None:
        """Leaves the group, whose other members take over at once. It commits nothing."""
        await result((await self._joined())._consumer.close())

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        if self._blocking is None:
            return "<tidelog.aio.Consumer, joining>"
        return repr(self._blocking).replace("tidelog.", "tidelog.aio.", 1)
