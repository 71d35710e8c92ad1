"""A log in a directory."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from typing import Any, Literal, Protocol

from . import _arguments, _exit, _native, _reports
from ._arguments import (
    Buffer,
    Compression,
    Duration,
    Item,
    Path,
    duration,
    optional_whole,
    parts,
    retention,
    whole,
)
from ._target import Target, timed_out

_CHUNK_BYTES = 1 << 20
# Items in one of these cannot be a single value that was given by mistake, so they need no check.
_SEQUENCES = tuple, list


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _CheckpointFile(io.RawIOBase):
    def __init__(self, saved: _native.Checkpoint) -> None:
        self._saved = saved
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer).cast("B")
        chunk = self._saved.read_at(self._position, len(view))
        view[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)


class Checkpoint:
    """The state after every entry below `offset`, in `size` bytes."""

    def __init__(self, saved: _native.Checkpoint) -> None:
        self._saved = saved
        self.offset = saved.offset
        self.size = saved.size

    def read(self) -> bytes:
        """The whole state."""
        return self._saved.read_at(0, self.size)

    def open(self) -> io.BufferedReader:
        """The state as a file to read."""
        return io.BufferedReader(_CheckpointFile(self._saved), _CHUNK_BYTES)

    def __repr__(self) -> str:
        return f"<tidelog.Checkpoint at offset {self.offset}, {self.size} bytes>"


class Log(Target):
    """One log in one directory. `tidelog.open` makes it."""

    def __init__(self, handle: _native.Handle, path: str, waits_for_syncs: bool) -> None:
        super().__init__(handle, path)
        self.path = path
        self._waits_for_syncs = waits_for_syncs

    def _append(
        self,
        items: Iterable[Item],
        producer: int | None,
        sequence: int | None,
        if_next_offset: int | None,
        timeout: Duration | None,
    ) -> range:
        if producer is sequence is if_next_offset is timeout is None and type(items) in _SEQUENCES:
            return range(*self._handle.append_items(items, parts))
        batch = _arguments.batch(self._handle, items, producer, sequence, if_next_offset)
        limit = duration("timeout", timeout)
        if limit is None or not self._waits_for_syncs:
            return range(*self._handle.append(batch))
        _, pending = self._handle.submit(batch, None).wait()
        try:
            return range(*pending.wait(limit))
        except TimeoutError:
            raise timed_out() from None

    def sync_to(self, offset: int) -> None:
        """Makes the entry at `offset` and all before it durable."""
        self._handle.sync_to(whole("offset", offset)).wait()

    def read(
        self,
        start: int | None = None,
        stop: int | None = None,
        follow: bool = False,
        *,
        timeout: Duration | None = None,
        uncommitted: bool = False,
    ) -> _native.Reader:
        """Iterates over the entries from `start` up to, and without, `stop`.

        With `follow` it waits at the end for more, and stops once none has come for `timeout`.
        `uncommitted` includes this handle's entries that a crash may yet take back.
        """
        return self._read(start, stop, follow, timeout, uncommitted).wait()

    def checkpoint(self, state: Buffer | Readable, offset: int) -> None:
        """Stores the state after every entry below `offset`: bytes, or a file to read them from."""
        writer = self._handle.checkpoint(whole("offset", offset))
        try:
            if hasattr(state, "read"):
                while chunk := state.read(_CHUNK_BYTES):
                    writer.write(chunk)
            else:
                writer.write(state)
            writer.commit()
        finally:
            writer.discard()

    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever taken."""
        saved = self._handle.latest_checkpoint().wait()
        return None if saved is None else Checkpoint(saved)

    def compact(self) -> None:
        """Keeps only the newest entry of each key. After Ctrl-C it goes on until `close`."""
        self._handle.compact().wait()

    def pack(self) -> None:
        """Compresses all that the log holds, whatever its setting. Ctrl-C is as for `compact`."""
        self._handle.pack().wait()

    def publish(self) -> None:
        """Publishes the cursors and all that is committed to the log's bucket now."""
        self._handle.publish().wait()

    def truncate_from(self, offset: int, *, discard: bool = False) -> None:
        """Removes the entries from `offset` on; with `discard`, later checkpoints and cursors."""
        self._handle.truncate_from(whole("offset", offset), discard).wait()

    def restart_at(self, offset: int) -> None:
        """Removes every entry and checkpoint, and goes on from `offset`."""
        self._handle.restart_at(whole("offset", offset)).wait()

    def verify(self) -> _reports.Verified:
        """Reads and checks everything."""
        return _reports.verified(self._handle.verify().wait())


def open(
    path: Path,
    *,
    readonly: bool = False,
    create: bool = True,
    lock_timeout: Duration = 0,
    sync_mode: Literal["always", "manual"] | Duration = "always",
    segment_bytes: int | None = None,
    segment_age: Duration | None = None,
    max_bytes: int | None = None,
    max_age: Duration | None = None,
    drop_applied: bool = False,
    pass_cursors: bool = False,
    compact: bool = False,
    tombstone_grace: Duration | None = None,
    read_mode: Literal["map", "pread"] = "map",
    entry_bytes: int | None = None,
    batch_bytes: int | None = None,
    key_bytes: int | None = None,
    queue_bytes: int | None = None,
    max_producers: int | None = None,
    compression: Compression | None = None,
    bucket: str | None = None,
    local_bytes: int | None = None,
    local_age: Duration | None = None,
    upload_interval: Duration | None = None,
) -> Log:
    """Opens the log in a directory, and makes it if there is none. Times are timedeltas or seconds.

    One writer has a directory at a time, and another waits `lock_timeout` for it. With `readonly`,
    any number of processes read beside the writer. With a `sync_mode` of "manual" or an interval,
    an append returns at once and a crash can lose it.

    Nothing is deleted by default. Old segments go while the log is past `max_bytes`, once they are
    past `max_age`, or with `drop_applied` once the checkpoint and every cursor are past them; a
    cursor protects them unless `pass_cursors`. `compact` keeps only the newest entry of each key.

    With `compression` the log compresses batches, and packs its sealed segments in the background.
    It remembers that until it is given "none". Readers need no setting.

    With a `bucket`, "s3://BUCKET/PREFIX" or "file:///PATH", entries go there within
    `upload_interval`, and leave the disk past `local_bytes` or `local_age`. They stay part of the
    log, which remembers all four. Such a URL as the `path` opens what the bucket holds, read-only.
    """
    if isinstance(sync_mode, str) and sync_mode not in ("always", "manual"):
        raise ValueError(f"sync_mode must be 'always', 'manual' or an interval, not {sync_mode!r}")
    if read_mode not in ("map", "pread"):
        raise ValueError(f"read_mode must be 'map' or 'pread', not {read_mode!r}")
    sizes = {
        "segment_bytes": segment_bytes,
        "entry_bytes": entry_bytes,
        "batch_bytes": batch_bytes,
        "key_bytes": key_bytes,
        "queue_bytes": queue_bytes,
        "local_bytes": local_bytes,
        "max_producers": max_producers,
    }
    settings: dict[str, Any] = {name: optional_whole(name, size) for name, size in sizes.items()}
    settings |= {
        "readonly": bool(readonly),
        "create": bool(create),
        "lock_timeout": duration("lock_timeout", lock_timeout or 0),
        "manual_sync": sync_mode == "manual",
        "sync_interval": None if isinstance(sync_mode, str) else duration("sync_mode", sync_mode),
        "segment_age": duration("segment_age", segment_age),
        "retention": retention(max_bytes, max_age, drop_applied, pass_cursors),
        "compact": bool(compact),
        "tombstone_grace": duration("tombstone_grace", tombstone_grace),
        "compression": compression,
        "bucket": bucket,
        "local_age": duration("local_age", local_age),
        "upload_interval": duration("upload_interval", upload_interval),
        "mmap": read_mode == "map",
    }
    where = os.fsdecode(path)
    if where.startswith("tidelog:"):
        raise ValueError(f"{where!r} names a cluster, not a directory: use tidelog.connect")
    log = Log(_native.open(where, settings), where, waits_for_syncs=sync_mode == "always")
    _exit.logs.add(log)
    return log


def repair(
    path: Path, source: Target | None = None, *, accept_loss: bool = False
) -> _reports.Repaired:
    """Mends a directory that no writer has open, from a backup, a cluster or its own bucket.

    What `source` lacks raises DamagedError, or with `accept_loss` becomes a gap.
    """
    handle = None if source is None else source._handle
    return _reports.repaired(_native.repair(os.fsdecode(path), handle, accept_loss).wait())
