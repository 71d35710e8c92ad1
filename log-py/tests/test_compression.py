import asyncio

import pyarrow
import pytest
from conftest import PATIENCE, eventually

import tidelog
import tidelog.aio

EVENTS = [b'{"user": %d, "event": "click", "page": "/products"}' % (n % 50) for n in range(3000)]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_a_log_remembers_its_compression_and_readers_need_no_setting(tmp_path, codec):
    tidelog.open(tmp_path, compression=codec).close()
    with tidelog.open(tmp_path) as log, tidelog.open(tmp_path, readonly=True) as reader:
        log.append_batch(EVENTS)
        stats = log.stats()
        assert stats.compression == codec and stats.bytes < stats.uncompressed_bytes / 3
        assert pyarrow.table(reader.read(0))["value"].to_pylist() == EVENTS


def test_entries_that_came_one_by_one_shrink_when_packed(tmp_path):
    async def main():
        async with await tidelog.aio.open(tmp_path) as log:
            for event in EVENTS[:300]:
                await log.append(event)
            before = (await log.stats()).bytes
            await log.pack()
            assert (await log.stats()).bytes < before / 10
            assert (await log.get(299)).value == EVENTS[299]

    asyncio.run(main())


def test_an_unknown_codec_is_refused_and_makes_no_log(tmp_path):
    with pytest.raises(tidelog.InvalidInputError, match="choose none, lz4 or zstd"):
        tidelog.open(tmp_path / "log", compression="brotli")
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("of_topic, of_client", [("zstd", None), (None, "lz4")])
def test_batches_to_a_topic_are_compressed_as_it_or_the_client_says(node, of_topic, of_client):
    with tidelog.connect(node.url, timeout=PATIENCE, compression=of_client) as cluster:
        partition = cluster.create_topic("clicks", compression=of_topic).partition(0)
        partition.append_batch(EVENTS)
        eventually(lambda: partition.stats().high_watermark == len(EVENTS))
        assert partition.stats().bytes < sum(map(len, EVENTS)) / 3
        assert [entry.value for entry in partition.read(0)] == EVENTS
