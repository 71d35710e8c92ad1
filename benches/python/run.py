"""tidelog from Python, beside sqlite3, lmdb and rocksdict. `docs/performance.md` has the method."""

import argparse
import mmap
import os
import random
import sqlite3
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, Protocol, TypeVar

import lmdb
import pyarrow
import rocksdict

import tidelog

REPLAYED = 1_000_000
PAGE = 4096
DISKS = {"disk": 0, "disk, O_DIRECT": os.O_DIRECT}

T = TypeVar("T")
Samples = dict[str, list[float]]


class Store(Protocol):
    def append(self, first: int, values: list[bytes]) -> None:
        """Stores the values durably, the first under this index."""

    def values(self) -> Iterator[bytes]: ...

    def replay(self) -> int:
        """The total length of the values, by the store's fastest loop."""

    def close(self) -> None: ...


class Tidelog:
    def __init__(self, path: str) -> None:
        self.log = tidelog.open(path)
        self.close = self.log.close

    def append(self, first: int, values: list[bytes]) -> None:
        self.log.append_batch(values)

    def values(self) -> Iterator[bytes]:
        return (entry.value or b"" for entry in self.log)

    def replay(self) -> int:
        total, reader = 0, self.log.read()
        while values := reader.next_values():
            for value in values:
                total += len(value)  # type: ignore[arg-type]
        return total

    def replay_by_entry(self) -> int:
        total = 0
        for entry in self.log:
            total += len(entry.value)  # type: ignore[arg-type]
        return total


class Sqlite:
    def __init__(self, path: str) -> None:
        self.db = sqlite3.connect(f"{path}/log.db")
        self.close = self.db.close
        pragmas = (
            "locking_mode=EXCLUSIVE",
            "journal_mode=WAL",
            "synchronous=FULL",
            f"mmap_size={1 << 31}",
        )
        for pragma in pragmas:
            self.db.execute(f"PRAGMA {pragma}")
        self.db.execute("CREATE TABLE log (id INTEGER PRIMARY KEY, value BLOB)")

    def append(self, first: int, values: list[bytes]) -> None:
        with self.db:
            self.db.executemany("INSERT INTO log (value) VALUES (?)", zip(values))

    def values(self) -> Iterator[bytes]:
        return (value for (value,) in self.db.execute("SELECT value FROM log ORDER BY id"))

    def replay(self) -> int:
        total = 0
        for (value,) in self.db.execute("SELECT value FROM log ORDER BY id"):
            total += len(value)
        return total


class Lmdb:
    def __init__(self, path: str) -> None:
        self.env = lmdb.open(path, map_size=8 << 30)
        self.close = self.env.close

    def append(self, first: int, values: list[bytes]) -> None:
        items = [(index.to_bytes(8), value) for index, value in enumerate(values, first)]
        with self.env.begin(write=True) as transaction:
            transaction.cursor().putmulti(items, append=True)

    def values(self) -> Iterator[bytes]:
        with self.env.begin() as transaction:
            yield from transaction.cursor().iternext(keys=False)

    def replay(self) -> int:
        total = 0
        with self.env.begin() as transaction:
            for value in transaction.cursor().iternext(keys=False):
                total += len(value)
        return total


class Rocksdict:
    def __init__(self, path: str) -> None:
        options = rocksdict.Options(raw_mode=True)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        self.db = rocksdict.Rdict(path, options)
        self.close = self.db.close
        self.durably = rocksdict.WriteOptions()
        self.durably.sync = True

    def append(self, first: int, values: list[bytes]) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for index, value in enumerate(values, first):
            batch.put(index.to_bytes(8), value)
        self.db.write(batch, self.durably)

    def values(self) -> Iterator[bytes]:
        yield from self.db.values()

    def replay(self) -> int:
        total = 0
        for value in self.db.values():
            total += len(value)
        return total


STORES: dict[str, Callable[[str], Store]] = {
    "tidelog": Tidelog,
    "sqlite3": Sqlite,
    "lmdb": Lmdb,
    "rocksdict": Rocksdict,
}


def batches(length: int, size: int) -> list[list[bytes]]:
    generator = random.Random(1)
    return [[generator.randbytes(size) for _ in range(length)] for _ in range(16)]


def write(store: Store, pool: list[list[bytes]], seconds: float) -> float:
    length, count, start = len(pool[0]), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        store.append(count * length, pool[count % len(pool)])
        count += 1
    rate = count * length / (time.perf_counter() - start)
    expected = (value for index in range(count) for value in pool[index % len(pool)])
    assert all(a == b for a, b in zip(store.values(), expected, strict=True))
    return rate


def bare(path: str, pool: list[list[bytes]], seconds: float, flags: int) -> float:
    """Write and fdatasync of the values alone: one over written blocks, a batch on new ones."""
    length, size = len(pool[0]), sum(map(len, pool[0]))
    room = 32 << 20 if length == 1 else 4 << 30
    with open(f"{path}/bare", "wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, room)
        for _ in range(room // PAGE if length == 1 else 0):
            file.write(bytes(PAGE))
        os.fsync(file.fileno())
        if flags:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    aligned = mmap.mmap(-1, size + 2 * PAGE)
    aligned.write(random.Random(1).randbytes(len(aligned)))
    data, unit = memoryview(aligned), PAGE if flags else 1
    descriptor, count, start = os.open(f"{path}/bare", os.O_WRONLY | flags), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        position = count * size % (room - size - PAGE)
        first, end = position // unit * unit, -(-(position + size) // unit) * unit
        os.pwrite(descriptor, data[: end - first], first)
        os.fdatasync(descriptor)
        count += 1
    rate = count * length / (time.perf_counter() - start)
    os.close(descriptor)
    return rate


def fill(store: Store, pool: list[list[bytes]]) -> list[bytes]:
    """Writes what is to be replayed, and returns the values."""
    written: list[bytes] = []
    while len(written) < REPLAYED:
        values = pool[len(written) // len(pool[0]) % len(pool)]
        store.append(len(written), values)
        written += values
    return written


def replay_without_store(values: list[bytes]) -> int:
    """The interpreter's share of a replay: `struct` cuts the `bytes` from one cached buffer."""
    cut, buffer = struct.Struct(f"{len(values[0])}s" * len(values)).unpack, b"".join(values)
    total = 0
    for _ in range(REPLAYED // len(values)):
        for value in cut(buffer):
            total += len(value)
    return total


def time_reads(
    reads: Mapping[str, Callable[[], T]], is_right: Callable[[T], bool], rounds: int
) -> Samples:
    """Interleaves the reads, after one round to warm up. Checking and freeing are not timed."""
    os.sync()
    samples: Samples = {contender: [] for contender in reads}
    for _round in range(1 + rounds):
        for contender, read in reads.items():
            start = time.perf_counter()
            result = read()
            samples[contender].append(REPLAYED / (time.perf_counter() - start))
            assert is_right(result)
            del result
    return {contender: rates[1:] for contender, rates in samples.items()}


def measure_writes(pool: list[list[bytes]], rounds: int, seconds: float) -> Samples:
    samples: Samples = {contender: [] for contender in [*STORES, *DISKS]}
    for _round in range(rounds):
        for contender, make in STORES.items():
            os.sync()
            with tempfile.TemporaryDirectory() as path, closing(make(path)) as store:
                samples[contender].append(write(store, pool, seconds))
        for contender, flags in DISKS.items():
            os.sync()
            with tempfile.TemporaryDirectory() as path:
                samples[contender].append(bare(path, pool, seconds, flags))
    return samples


def measure_replays(pool: list[list[bytes]], rounds: int, seconds: float) -> Samples:
    with ExitStack() as stack:
        reads: dict[str, Callable[[], int]] = {}
        for contender, make in STORES.items():
            path = stack.enter_context(tempfile.TemporaryDirectory())
            store = stack.enter_context(closing(make(path)))
            fill(store, pool)
            reads[contender] = store.replay
            if isinstance(store, Tidelog):
                reads["by Entry"] = store.replay_by_entry
        reads["no store"] = lambda: replay_without_store(pool[0])
        return time_reads(reads, lambda total: total == REPLAYED * len(pool[0][0]), rounds)


def measure_loads(pool: list[list[bytes]], rounds: int, seconds: float) -> Samples:
    def is_right(loaded: Any) -> bool:
        if isinstance(loaded, pyarrow.Table):
            return bool(loaded["value"].to_pylist() == written)
        return [entry.value for entry in loaded] == written

    with tempfile.TemporaryDirectory() as path, closing(Tidelog(path)) as store:
        written = fill(store, pool)
        reads = {
            "pyarrow.table": lambda: pyarrow.table(store.log.read(0)),
            "list of Entry": lambda: list(store.log.read(0)),
        }
        return time_reads(reads, is_right, rounds)


WORKLOADS = {
    "P1": ("1 KB, each durable", measure_writes, 1, 1000),
    "P2": ("durable batches of 1,000 x 100 B", measure_writes, 1000, 100),
    "P3": ("replay of 1 M x 100 B, touching each value", measure_replays, 1000, 100),
    "P4": ("1 M x 100 B into memory", measure_loads, 1000, 100),
}


def report(title: str, samples: Samples) -> None:
    """Each contender's rates, and the first one's lead over it."""
    print(f"\n{title} (entries/s)")
    first = next(iter(samples))
    for contender, rates in samples.items():
        median = statistics.median(rates)
        ratio = statistics.median(samples[first]) / median
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"  {contender:14} {median:12,.0f}  {spread:>26}  {first} {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="P1, P2, P3, P4 or P [default: all]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--millis", type=int, default=1000)
    for only_for_rust in ("--only", "--dir", "--chart", "--sustained-seconds"):
        parser.add_argument(only_for_rust, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    chosen = {it.upper() for it in arguments.workloads} or {"P"}
    for name, (about, measure, length, size) in WORKLOADS.items():
        if {name, "P"} & chosen:
            samples = measure(batches(length, size), arguments.rounds, arguments.millis / 1000)
            report(f"{name}: {about}", samples)


if __name__ == "__main__":
    main()
