"""A member of a cluster, inside this process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from . import _exit, _native
from ._arguments import Buffer, Duration, Path, as_text, duration, network_environment, whole
from ._client import Client


class StateMachine(Protocol):
    """State that every replica builds by applying the same entries in the same order.

    The node calls one method at a time, on a thread of its own. An exception from `apply` stops
    this replica's applying: no entry is skipped.
    """

    def apply(self, entry: _native.Entry, /) -> Any:
        """Applies a committed entry. `propose` returns the result."""

    def save(self) -> Buffer:
        """The whole state, for a checkpoint."""

    def restore(self, state: bytes, /) -> None:
        """Replaces the whole state with one that was saved, here or on another replica."""


@dataclass(frozen=True, kw_only=True)
class Leadership:
    """Who leads, as far as a node knows."""

    leader: int | None
    epoch: int
    is_leader: bool


def _leadership(leader: int | None, epoch: int, is_leader: bool) -> Leadership:
    return Leadership(leader=leader, epoch=epoch, is_leader=is_leader)


def starting(
    path: Path, machine: StateMachine | None, config: Path | None, settings: Mapping[str, object]
) -> _native.Pending[_native.Node]:
    """Checks the settings. The node starts at the first wait for the result."""
    for method in ("apply", "save", "restore"):
        if machine is not None and not callable(getattr(machine, method, None)):
            raise TypeError(f"the machine has no method {method}()")
    defaults, texts = (
        [(name, as_text(name, it)) for name, it in source.items() if it is not None]
        for source in (network_environment(), settings)
    )
    file = None if config is None else os.fsdecode(config)
    return _native.start_node(os.fsdecode(path), defaults, file, texts, machine)


class Node:
    """Runs one member of a cluster until it is closed. Without `peers` it is a cluster of one.

    `listen` is its address, and `peers` maps every member's id, this one's too, to where the others
    reach it. Any setting of the configuration file can be a keyword, such as `commit="in-sync"` or
    `max_age=timedelta(days=7)`; `config` names such a file. With a `machine`, the node applies
    each committed entry to it.
    """

    def __init__(
        self,
        path: Path,
        *,
        id: int | None = None,
        listen: str | None = None,
        peers: Mapping[int, str] | None = None,
        machine: StateMachine | None = None,
        config: Path | None = None,
        **settings: object,
    ) -> None:
        settings = {"id": id, "listen": listen, "peers": peers} | settings
        self._adopt(starting(path, machine, config, settings).wait())

    @classmethod
    def _of(cls, started: _native.Node) -> Self:
        node = cls.__new__(cls)
        node._adopt(started)
        return node

    def _adopt(self, started: _native.Node) -> None:
        self._node = started
        _exit.nodes.add(self)
        self.id = self._node.id
        self.address = self._node.address
        self.kafka_address = self._node.kafka_address
        self.url = f"tidelog://{self.address}"
        self.log = Client(self._node.client(), self.url)
        """A client of the cluster that reads from this node."""

    def propose(self, value: Buffer, *, key: Buffer | None = None) -> Any:
        """Appends an entry, on any member, and returns what this node's `apply` made of it."""
        return self._node.propose(value, key).wait()

    @property
    def applied(self) -> int:
        """Every entry below this has been applied. It raises if applying has failed."""
        return self._node.applied()

    def wait_applied(self, offset: int, timeout: Duration | None = None) -> None:
        """Waits until `applied` has reached `offset`."""
        self._node.wait_applied(whole("offset", offset)).wait(duration("timeout", timeout))

    def catch_up(self) -> None:
        """Waits until all that the cluster has committed so far is applied here."""
        self._node.catch_up().wait()

    def checkpoint(self) -> int:
        """Takes a checkpoint of the machine now, and returns its offset."""
        return self._node.checkpoint().wait()

    @property
    def leadership(self) -> Leadership:
        """Who leads now."""
        return _leadership(*self._node.leadership())

    def leadership_changed(self, known: Leadership, timeout: Duration | None = None) -> Leadership:
        """Waits until the leadership differs from `known`."""
        return _leadership(*self._changed(known).wait(duration("timeout", timeout)))

    def _changed(self, known: Leadership) -> _native.Pending[tuple[int | None, int, bool]]:
        return self._node.leadership_changed((known.leader, known.epoch, known.is_leader))

    def wait(self) -> None:
        """Blocks until the node has stopped, and raises if a failure stopped it."""
        self._node.stopped().wait()

    def close(self) -> None:
        """Hands the leadership over, and stops. Closing again does nothing."""
        if self in _exit.nodes:
            self._node.shutdown().wait()
            _exit.nodes.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = "" if self in _exit.nodes else ", closed"
        return f"<tidelog.Node {self.id} at {self.address}{closed}>"
