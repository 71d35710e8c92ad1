"""A file that is sent while leaders are killed is stored once, and in order by key."""

import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition

import wire
from brokers import PATIENCE, ROOT, TIDELOG, Broker, Tidelog, eventually
from clients import Confluent
from programs import Program, background, java_client

TEXT = (ROOT / "LICENSE-APACHE").read_text().splitlines()
TOPIC, PARTITIONS, KILLS = "lines", 3, 10


def kafka_sender(program):
    return lambda cluster: (program.produce(cluster.address, TOPIC, "lz4"), "{0}\t{1}\n")


def append(cluster):
    return [TIDELOG, "append", f"{cluster.url}/{TOPIC}", "--key-field", "key"], "{1}\n"


def feed(pipe, layout, enough):
    """Writes the text over and over at a steady rate, and returns the keys and values."""
    sent, numbers = [], itertools.count()
    with pipe:
        while not enough.is_set():
            for text in TEXT:
                n = next(numbers)
                key = f"key {n % 31}"
                sent.append((key, json.dumps({"key": key, "line": n, "text": text})))
                pipe.write(layout.format(*sent[-1]).encode())
                enough.wait(0.001)
    return sent


def end(cluster, partition):
    """The partition's leader and its end, or None while no running node serves it."""
    for node in cluster.processes:
        fetched = wire.fetch(cluster.ports[node], TOPIC, partition, 1)
        if fetched.error == 0:
            return node, fetched.high_watermark


def wait_for_progress(cluster, partition, sender):
    """Returns the leader that made it."""
    _, before = eventually(lambda: end(cluster, partition))

    def leader_beyond():
        assert sender.poll() is None, "the sender has given up"
        leader, now = end(cluster, partition) or (None, 0)
        return now > before and leader

    return eventually(leader_beyond)


def wait_in_sync(cluster):
    eventually(lambda: [len(p.isrs) for p in cluster.partitions(TOPIC)] == [3] * PARTITIONS)


def kill_leaders(cluster, sender):
    for kill in range(KILLS):
        partition = kill % PARTITIONS
        wait_in_sync(cluster)
        leader = wait_for_progress(cluster, partition, sender)
        cluster.kill(leader)
        wait_for_progress(cluster, partition, sender)
        cluster.start(leader)
        eventually(partial(cluster.listens, leader))
    wait_in_sync(cluster)


def by_key(pairs):
    return sorted(pairs, key=lambda pair: pair[0])


@pytest.mark.parametrize(
    "sender",
    [
        pytest.param(kafka_sender(java_client("enable.idempotence=true")), id="java"),
        pytest.param(
            kafka_sender(Program([sys.executable, Path(__file__).with_name("send.py")])),
            id="confluent-kafka",
        ),
        pytest.param(append, id="append", marks=pytest.mark.tidelog_only),
    ],
)
def test_every_line_is_stored_once_and_in_order_through_ten_kills(tmp_path, sender):
    with Broker(tmp_path, 3) as cluster, ThreadPoolExecutor() as pool:
        cluster.create_topic(TOPIC, PARTITIONS)
        command, layout = sender(cluster)
        enough = threading.Event()
        # One consumer reads through the kills, so it must keep its place across each new epoch.
        with (
            background(command, tmp_path / "sender.log") as process,
            Confluent.consumer(cluster, "during", {"auto.offset.reset": "error"}) as during,
        ):
            during.assign([TopicPartition(TOPIC, n, 0) for n in range(PARTITIONS)])
            feeding = pool.submit(feed, process.stdin, layout, enough)
            try:
                kill_leaders(cluster, process)
            finally:
                enough.set()
            sent = feeding.result(PATIENCE)
            assert process.wait(PATIENCE) == 0, (tmp_path / "sender.log").read_text()[-5000:]
            stored = sum(eventually(partial(end, cluster, n))[1] for n in range(PARTITIONS))
            assert stored == len(sent)
            read_during = Confluent.take(during, len(sent))

        for records in read_during, Confluent.consume(cluster, TOPIC, "after", len(sent)):
            assert by_key((r.key.decode(), r.value.decode()) for r in records) == by_key(sent)
        if isinstance(cluster, Tidelog):
            assert by_key((e["key"], e["value"]) for e in cluster.cat(TOPIC)) == by_key(sent)
