"""Lets native calls wake tasks: one descriptor for each event loop, and no thread."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from typing import TypeVar

from . import _native

T = TypeVar("T")


class Wakeups:
    def __init__(self) -> None:
        self.notifier = _native.Notifier()
        self.tokens = itertools.count()
        self._sleepers: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for token in self.notifier.take():
            sleeper = self._sleepers.get(token)
            if sleeper is not None and not sleeper.done():
                sleeper.set_result(None)

    async def sleep(self, token: int) -> None:
        """Call this right after a poll with `token` found nothing, with no await between."""
        self._sleepers[token] = asyncio.get_running_loop().create_future()
        try:
            await self._sleepers[token]
        finally:
            del self._sleepers[token]


_of_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Wakeups] = (
    weakref.WeakKeyDictionary()
)


def current() -> Wakeups:
    loop = asyncio.get_running_loop()
    wakeups = _of_loop.get(loop)
    if wakeups is None:
        wakeups = _of_loop[loop] = Wakeups()
        loop.add_reader(wakeups.notifier.fileno(), wakeups.wake)
    return wakeups


async def result(pending: _native.Pending[T]) -> T:
    wakeups = current()
    token = next(wakeups.tokens)
    while not pending.poll(wakeups.notifier, token):
        await wakeups.sleep(token)
    return pending.result()
