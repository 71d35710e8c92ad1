import asyncio
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import duckdb
import pyarrow
import pytest
from conftest import PATIENCE

import tidelog
from tidelog import Placed


@pytest.fixture
def cluster(node):
    with tidelog.connect(node.url, timeout=PATIENCE) as cluster:
        yield cluster


@pytest.fixture
def orders(cluster):
    return cluster.create_topic("orders", partitions=3)


def fill(topic, numbers):
    tickets = [topic.submit(b"%d" % n, key=b"account %d" % (n % 10), timestamp=n) for n in numbers]
    return [it.wait() for it in tickets]


def numbers(entries):
    return sorted(int(entry.value) for entry in entries)


def test_a_topic_is_created_altered_listed_and_deleted(cluster):
    assert (cluster.topics(), cluster.status().topics) == ([], None)
    orders = cluster.create_topic("orders", partitions=2, max_age=timedelta(hours=1), compact=True)
    assert orders.describe().settings == {"max_age": "1h", "compact": "true"}
    cluster.alter_topic("orders", partitions=3, max_age=None, max_bytes=1 << 20)
    status = cluster.topic("orders").describe()
    assert status.settings == {"max_bytes": "1048576", "compact": "true"}
    assert [(it.leader, it.replicas) for it in status.partitions] == [(1, [1])] * 3
    assert orders.partitions == 3
    assert cluster.topics() == [tidelog.TopicSummary(name="orders", partitions=3, replicas=1)]
    cluster.delete_topic("orders")
    for call in lambda: cluster.topic("orders"), orders.describe:
        with pytest.raises(tidelog.NotALogError, match="orders"):
            call()


def test_what_makes_no_sense_is_refused_with_nothing_made(cluster, orders):
    for error, cause, call in [
        (tidelog.ConflictError, "orders", lambda: cluster.create_topic("orders")),
        (ValueError, "a b", lambda: cluster.create_topic("a b")),
        (ValueError, "colour", lambda: cluster.create_topic("new", colour="red")),
        (ValueError, "partitions", lambda: cluster.create_topic("new", partitions=-1)),
        (ValueError, "replicas", lambda: cluster.create_topic("new", replicas=2)),
        (tidelog.Error, "orders", lambda: orders.partition(3)),
        (ValueError, "each partition", lambda: orders.read(0)),
        (ValueError, "4 offsets", lambda: orders.read([0, 0, 0, 0])),
        (ValueError, "not both", lambda: orders.read("end", since=0)),
        (ValueError, "follow", lambda: orders.read(timeout=1)),
        (TypeError, "encode", lambda: orders.submit("text")),
        (tidelog.TooLargeError, "key", lambda: orders.append(b"", key=bytes(1 << 20))),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert ([it.name for it in cluster.topics()], list(orders)) == (["orders"], [])


def test_an_entry_is_where_its_append_says_with_all_its_parts(node, orders):
    placed = orders.append(b"deposit", key=b"account 7", headers={"by": b"teller"}, timestamp=5)
    gone = orders.submit(None, key=b"account 7").wait()
    assert gone == Placed(placed.partition, placed.offset + 1)
    partition = orders.partition(placed.partition)
    entry = partition[placed.offset]
    assert (entry.value, entry.headers, entry.timestamp) == (b"deposit", {"by": b"teller"}, 5)
    assert partition[gone.offset].value is None and partition[gone.offset].timestamp > 5
    with tidelog.connect(f"{node.url}/orders/{placed.partition}") as log:
        copies = [entry, next(log.read()), next(orders.read()), pickle.loads(pickle.dumps(entry))]
    assert [(it, it.partition) for it in copies] == [(entry, placed.partition)] * 4
    assert node.log[node.log.append(b"default")].partition is None


def test_many_entries_spread_by_key_and_keep_each_keys_order(orders):
    places = fill(orders, range(1000))
    assert {it.partition for it in places} == {0, 1, 2}
    entries = list(orders)
    assert [places[int(it.value)] for it in entries] == [
        Placed(it.partition, it.offset) for it in entries
    ]
    for key in range(10):
        of_key = [int(it.value) for it in entries if it.key == b"account %d" % key]
        assert of_key == list(range(key, 1000, 10))


def test_a_ticket_tells_its_partition_without_a_wait(orders):
    tickets = [orders.submit(b"", key=b"%d" % n) for n in range(30)]
    partitions = [it.partition for it in tickets]
    assert [it.wait().partition for it in tickets] == partitions and set(partitions) == {0, 1, 2}


def test_several_tasks_can_await_one_ticket(orders):
    async def main():
        ticket = await tidelog.aio.Topic(orders).submit(b"a")

        async def wait():
            return await ticket

        places = await asyncio.wait_for(asyncio.gather(wait(), wait()), PATIENCE)
        assert places == [Placed(ticket.partition, 0)] * 2

    asyncio.run(main())


def test_only_a_partition_takes_a_batch(orders):
    assert not any(hasattr(it, "append_batch") for it in (orders, tidelog.aio.Topic(orders)))
    assert orders.partition(1).append_batch([b"a", b"b"]) == range(2)


def test_a_reader_starts_at_a_time_at_the_end_or_where_another_stopped(orders):
    fill(orders, range(50))
    assert numbers(orders.read(since=45)) == [45, 46, 47, 48, 49]
    reader, late = orders.read(), orders.read("end")
    some = [next(reader) for _ in range(20)]
    assert numbers(some + list(orders.read(reader.next_offsets))) == list(range(50))
    assert list(late) == []
    orders.submit(b"50")
    orders.sync()
    assert numbers(late) == [50]


def test_a_tail_wakes_for_an_append_and_ends_when_idle_or_closed(cluster, orders):
    assert list(orders.read(follow=True, timeout=0.01)) == []
    tail = orders.read(follow=True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, tail)
        orders.partition(2).append(b"new")
        assert waiting.result(PATIENCE).partition == 2
        waiting = pool.submit(next, tail)
        cluster.close()
        assert isinstance(waiting.exception(PATIENCE), tidelog.ClosedError)


def test_arrow_gets_a_partition_column(orders):
    assert pyarrow.table(orders).column_names[-1] == "partition"
    places = fill(orders, range(100))
    rows = pyarrow.table(orders.read()).sort_by("timestamp").to_pylist()
    assert [Placed(it["partition"], it["offset"]) for it in rows] == places
    assert duckdb.sql('SELECT count(DISTINCT "partition") FROM orders').fetchall() == [(3,)]


def test_a_node_that_joins_for_topics_only_takes_its_share(tmp_path, node, cluster):
    orders = cluster.create_topic("orders", partitions=4)
    fill(orders, range(100))
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        peers = {1: node.address, 2: f"127.0.0.1:{held.getsockname()[1]}"}
        with tidelog.Node(tmp_path / "2", id=2, peers=peers, zone="b", replace_after=3600):
            cluster.add_member(2, peers[2], topics_only=True)
            status = cluster.status(wait_healthy=True)
            shares = [(it.topics_only, it.zone, it.leaders) for it in status.topics.nodes]
            assert shares == [(False, None, 2), (True, "b", 2)] and len(status.replicas) == 1
            assert numbers(orders) == list(range(100))


def test_asyncio_has_the_same(node):
    async def main():
        async with await tidelog.aio.connect(node.url, timeout=PATIENCE) as cluster:
            await cluster.create_topic("orders", partitions=2)
            await cluster.alter_topic("orders", partitions=3, max_age=60)
            orders = await cluster.topic("orders")
            assert (await orders.describe()).settings == {"max_age": "1m"}
            tail = orders.read(follow=True)
            entry, placed = await asyncio.gather(anext(tail), orders.append(b"0", key=b"k"))
            assert Placed(entry.partition, entry.offset) == placed
            assert await orders.partition(placed.partition).get(placed.offset) == entry
            await asyncio.gather(*(orders.append(b"%d" % n, key=b"k") for n in range(1, 50)))
            assert [int(it.value) async for it in orders] == list(range(50))
            tickets = [await orders.submit(b"%d" % n, key=b"%d" % n) for n in range(50, 99)]
            partitions = [it.partition for it in tickets]
            assert [it.partition for it in await asyncio.gather(*tickets)] == partitions
            assert set(partitions) == {0, 1, 2}
            await orders.sync()
            rest = [it async for it in orders.read(tail.next_offsets)]
            assert numbers(rest) == list(range(1, 99))
            assert [it.name for it in await cluster.topics()] == ["orders"]
            await cluster.delete_topic("orders")
            assert await cluster.topics() == []

    asyncio.run(main())
