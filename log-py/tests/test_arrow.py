"""Logs as pyarrow, polars and DuckDB read them."""

import asyncio
import random

import duckdb
import polars
import pyarrow
import pytest
from conftest import run_script

import tidelog
from tidelog import Record

RECORDS = [
    Record(b"plain", timestamp=-5),
    Record(b"", key=b"", timestamp=1_769_828_400_123),
    Record(None, key=b"gone"),
    Record(b"\xff\x00", key=b"\xfe", headers=[(b"h", b"1"), (b"h", b""), (b"\xff", b"\x00")]),
    Record(b"last"),
]
COLUMNS = ["offset", "timestamp", "key", "value", "headers"]


def database():
    return duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    )


def by_pyarrow(entries):
    table = pyarrow.table(entries)
    table.validate(full=True)
    assert table.column_names == COLUMNS
    table = table.set_column(1, "timestamp", table["timestamp"].cast("int64"))
    return [tuple(row.values()) for row in table.to_pylist()]


def by_polars(entries):
    return polars.DataFrame(entries).with_columns(polars.col("timestamp").dt.epoch("ms")).rows()


def by_duckdb(entries):
    query = 'SELECT "offset", epoch_ms(timestamp), key, value, headers FROM entries'
    with database() as connection:
        return connection.sql(query).fetchall()


@pytest.fixture(params=[by_pyarrow, by_polars, by_duckdb])
def load(request):
    return request.param


def rows(entries):
    def headers(entry):
        return [{"name": name, "value": value} for name, value in entry.header_items]

    return [(it.offset, it.timestamp, it.key, it.value, headers(it)) for it in entries]


def test_every_part_of_an_entry_arrives(either, load):
    assert load(either.read()) == []
    either.append_batch(RECORDS)
    assert load(either.read(0)) == rows(either) != []
    assert load(either.read(1, 4)) == rows(either)[1:4]


def test_a_reader_moves_on_and_a_log_starts_anew(either, load):
    either.append_batch(RECORDS)
    reader = either.read()
    next(reader)
    assert load(reader) == rows(either)[1:]
    assert (reader.next_offset, load(reader)) == (5, [])
    either.append(b"later")
    assert load(reader) == rows(either)[5:]
    assert load(either) == load(either) == rows(either)


def test_columns_that_come_and_go_stay_in_line_across_batches(tmp_path, load):
    generator = random.Random(1)
    with tidelog.open(tmp_path) as log:
        for run in range(12):
            # Long runs of plain values, then a few entries of every kind.
            log.append_batch([generator.randbytes(generator.randrange(4000))] * 700)
            log.append_batch(generator.choices(RECORDS, k=run % 3 * 5))
        log.append(bytes(9 << 20))
        log.append_batch(RECORDS)
        assert pyarrow.table(log)["value"].num_chunks > 3
        assert load(log) == rows(log)


def test_compaction_leaves_gaps_in_the_offsets(log, load):
    for number in range(200):
        log.append(b"%d" % number, key=b"%d" % (number * number % 17))
    log.compact()
    assert load(log) == rows(log) and len(rows(log)) < 100


def test_the_schema_is_fixed(log):
    pair = [pyarrow.field("name", pyarrow.binary(), nullable=False), ("value", pyarrow.binary())]
    assert pyarrow.table(log).schema.types == [
        pyarrow.int64(),
        pyarrow.timestamp("ms", "UTC"),
        pyarrow.binary(),
        pyarrow.binary(),
        pyarrow.list_(pyarrow.field("item", pyarrow.struct(pair), nullable=False)),
    ]


def test_damage_is_an_error_and_never_a_short_table(tmp_path, load):
    with tidelog.open(tmp_path) as log:
        for value in [b"before", b"victim", b"after"]:
            log.append(value)
    (file,) = tmp_path.glob("*.log")
    file.write_bytes(file.read_bytes().replace(b"victim", b"VICTIM"))
    with tidelog.open(tmp_path, readonly=True) as log:
        reader = log.read()
        for _ in range(2):
            with pytest.raises(Exception, match="damaged"):
                load(reader)
            assert reader.next_offset == 1


def test_a_table_outlives_its_log_and_a_stream_fails_with_it(either):
    either.append_batch([bytes(1 << 20)] * 12)
    stream = pyarrow.RecordBatchReader.from_stream(either.read())
    first = stream.read_next_batch()
    either.close()
    with pytest.raises(OSError, match="closed"):
        stream.read_all()
    assert set(first["value"].to_pylist()) == {bytes(1 << 20)}


def test_a_reader_that_follows_is_refused(log):
    with pytest.raises(ValueError, match="leave out follow=True"):
        pyarrow.table(log.read(follow=True))


def test_asyncio_loads_a_table_on_a_thread(either):
    either.append_batch(RECORDS)
    log = (tidelog.aio.Log if isinstance(either, tidelog.Log) else tidelog.aio.Client)(either)
    for entries in [log, log.read()]:
        assert asyncio.run(asyncio.to_thread(by_pyarrow, entries)) == rows(either)


def test_a_stream_takes_flat_memory(either, node, tmp_path):
    for _ in range(256):
        either.append_batch([bytes(4096)] * 256)
    is_local = isinstance(either, tidelog.Log)
    target = f"open({either.path!r}, readonly=True)" if is_local else f"connect({node.url!r})"
    script = f"""
        import pyarrow, tidelog

        def resident():
            return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) << 10

        with tidelog.{target} as log:
            start, peak, count = resident(), 0, 0
            for batch in pyarrow.RecordBatchReader.from_stream(log):
                peak, count = max(peak, resident()), count + batch.num_rows
        print(count, peak - start)
    """
    count, growth = map(int, run_script(script, tmp_path).split())
    assert count == 256 * 256 and growth < 64 << 20
