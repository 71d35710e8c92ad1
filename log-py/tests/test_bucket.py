import asyncio
from datetime import timedelta

import pyarrow
import pytest
from conftest import PATIENCE, eventually

import tidelog
import tidelog.aio

VALUES = [b"%05d" % n * 200 for n in range(3000)]


@pytest.fixture
def url(tmp_path):
    return (tmp_path / "bucket").as_uri()


@pytest.fixture
def evicted(tmp_path, url):
    with tidelog.open(tmp_path / "log", bucket=url, local_bytes=0) as log:
        for start in range(0, len(VALUES), 100):
            log.append_batch(VALUES[start : start + 100])
        log.publish()
        assert log.stats().bucket.local_offset > 2500
    return tmp_path / "log"


def test_every_way_of_reading_spans_the_disk_and_the_bucket(evicted, url):
    for target in [evicted, url]:
        with tidelog.open(target) as log:
            assert log.first_offset == 0 and log[7].value == VALUES[7]
            assert [entry.value for entry in log.read(0)] == VALUES
            assert [entry.value for entry in log.read(0, follow=True, timeout=0)] == VALUES
            assert pyarrow.table(log.read(0))["value"].to_pylist() == VALUES
            reader = log.read(0)
            assert [value for run in iter(reader.next_values, []) for value in run] == VALUES
            assert log.verify().entries == len(VALUES)
            eventually(lambda: log.stats().bucket.published_offset == len(VALUES))


def test_asyncio_reads_them_too(evicted):
    async def main():
        async with await tidelog.aio.open(evicted) as log:
            await log.publish()
            assert (await log.get(7)).value == VALUES[7]
            assert [entry.value async for entry in log.read(0)] == VALUES

    asyncio.run(main())


def test_a_bucket_takes_no_appends_and_limits_need_one(evicted, url, tmp_path):
    with tidelog.open(url) as log, pytest.raises(tidelog.Error, match="can only be read"):
        log.append(b"no")
    with pytest.raises(tidelog.InvalidInputError, match="need a bucket"):
        tidelog.open(tmp_path / "other", local_age=timedelta(days=1))


def test_a_new_node_restores_the_topics_of_a_lost_one(tmp_path, url):
    def start(name):
        return tidelog.Node(tmp_path / name, listen="127.0.0.1:0", bucket=url)

    with start("old") as node, tidelog.connect(node.url, timeout=PATIENCE) as cluster:
        topic = cluster.create_topic(
            "orders", local_bytes=0, upload_interval=timedelta(seconds=0.1)
        )
        log = topic.partition(0)
        log.append_batch(VALUES)
        eventually(lambda: log.stats().bucket.published_offset == len(VALUES))
        eventually(lambda: cluster.status().topics.bucket_lag_bytes == 0)
    with start("new") as node, tidelog.connect(node.url, timeout=PATIENCE) as cluster:
        [restored] = cluster.restore(url)
        assert (restored.topic, restored.next_offset) == ("orders", len(VALUES))
        assert [entry.value for entry in cluster.topic("orders").partition(0).read(0)] == VALUES
