"""Programs that are built on Kafka's clients: MirrorMaker 2, Connect and Streams."""

import json
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

from confluent_kafka import OFFSET_END, TopicPartition

from brokers import PATIENCE, Kafka, eventually, free_port, java, write_properties
from clients import Confluent, Record, numbered
from programs import background


def test_mirror_maker_moves_a_live_topic_and_its_group_resumes_with_no_gap(broker, tmp_path):
    with Kafka(tmp_path / "source") as source:
        source.create_topic("orders", 2, {"retention.ms": "-1"})
        sent = numbered(0, 100)
        Confluent.produce(source, "orders", sent)
        # Offsets then differ between the clusters, so that they must be translated.
        ends = [TopicPartition("orders", n, OFFSET_END) for n in (0, 1)]
        deleted = source.admin.delete_records(ends)
        assert sum(future.result().low_watermark for future in deleted.values()) == 100

        def send(count):
            more = numbered(len(sent), len(sent) + count)
            Confluent.produce(source, "orders", more)
            sent.extend(more)

        text = Path(__file__).with_name("mirror-maker.properties").read_text()
        text = text.replace("127.0.0.1:9092", source.address).replace(
            "127.0.0.1:9093", broker.address
        )
        settings = tmp_path / "mirror-maker.properties"
        settings.write_text(text + "plugin.discovery = service_load\n")
        command = java(
            "org.apache.kafka.connect.mirror.MirrorMaker", settings, heap="512m", log="info"
        )
        send(100)
        with background(command, tmp_path / "mirror-maker.log"):
            eventually(lambda: len(broker.partitions("orders")) == 2)
            Confluent.consume(broker, "orders", "watcher", 100)
            send(100)
            before = Confluent.consume(source, "orders", "mailer", 200)
            send(100)
            with Confluent.consumer(broker, "mailer") as idle:
                partitions = [TopicPartition("orders", n) for n in (0, 1)]
                eventually(lambda: all(p.offset > 0 for p in idle.committed(partitions, PATIENCE)))
            send(100)
            mirrored = Confluent.consume(broker, "orders", "checker", 400)

    assert sorted(mirrored, key=lambda record: record.key) == sorted(sent[100:])
    # MirrorMaker may translate an offset to an earlier record, and never to a later one.
    with Confluent.consumer(broker, "mailer", {"auto.offset.reset": "error"}) as consumer:
        resumes_at = sum(p.offset for p in consumer.committed(partitions, PATIENCE))
        consumer.subscribe(["orders"])
        after = Confluent.take(consumer, 400 - resumes_at)
    assert set(before + after) == set(sent[100:])


def rest(port, method, path, body=None):
    """A worker's answer, or None if it has none yet."""
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request(
            method, path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        return json.load(response) if response.status < 300 else None
    except ConnectionError:
        return None
    finally:
        connection.close()


def test_two_connect_workers_share_tasks_and_one_takes_over_the_others(broker, name, tmp_path):
    broker.create_topic(name, 4)
    ports, output = [free_port(), free_port()], tmp_path / "output"

    def worker(port):
        settings = {
            "bootstrap.servers": broker.address,
            "group.id": name,
            "listeners": f"http://127.0.0.1:{port}",
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "plugin.discovery": "service_load",
            "scheduled.rebalance.max.delay.ms": 0,
        }
        for store in "config", "offset", "status":
            settings[f"{store}.storage.topic"] = f"{name}-{store}"
            settings[f"{store}.storage.replication.factor"] = -1
        file = write_properties(tmp_path / f"{port}.properties", settings)
        command = java("org.apache.kafka.connect.cli.ConnectDistributed", file, log="info")
        return background(command, tmp_path / f"{port}.log")

    def tasks_run_on(*expected):
        status = rest(expected[0], "GET", "/connectors/sink/status") or {"tasks": []}
        running = [task["worker_id"] for task in status["tasks"] if task["state"] == "RUNNING"]
        return sorted(running) == sorted(f"127.0.0.1:{port}" for port in expected)

    def copy(start, stop):
        Confluent.produce(broker, name, numbered(start, stop))
        expected = {record.value for record in numbered(0, stop)}
        eventually(lambda: set(output.read_bytes().splitlines()) == expected)

    sink = {
        "connector.class": "FileStreamSink",
        "topics": name,
        "tasks.max": 2,
        "file": str(output),
    }
    with ExitStack() as stack:
        first = stack.enter_context(worker(ports[0]))
        eventually(lambda: rest(ports[0], "PUT", "/connectors/sink/config", sink))
        eventually(lambda: tasks_run_on(ports[0], ports[0]))
        copy(0, 50)
        stack.enter_context(worker(ports[1]))
        eventually(lambda: tasks_run_on(*ports))
        copy(50, 100)
        first.terminate()
        eventually(lambda: tasks_run_on(ports[1], ports[1]))
        copy(100, 150)
    assert len(set(output.read_bytes().splitlines())) == 150


def test_a_windowed_streams_job_counts_right_after_its_state_is_wiped(broker, name, tmp_path):
    words, counts = broker.create_topic(name, 2), broker.create_topic(f"{name}-counts")
    minute, state = 60_000, tmp_path / "state"
    start = (int(time.time() * 1000) // minute - 10) * minute
    records = [Record(b"%d" % n, b"word %d" % (n % 5), (), start + n * 600) for n in range(300)]
    expected, latest = Counter(), {}

    def has_counted():
        latest.update((m.key(), int(m.value())) for m in consumer.consume(1000, 0.1))
        return latest == expected

    with Confluent.consumer(broker, name) as consumer:
        consumer.subscribe([counts])
        # Both halves fall into the same windows, so the second run needs the first one's counts.
        for half in records[::2], records[1::2]:
            Confluent.produce(broker, words, half)
            expected.update(b"%s@%d" % (r.value, r.timestamp // minute * minute) for r in half)
            command = java("WindowedCounts", broker.address, words, counts, state, log="info")
            with background(command, tmp_path / "streams.log") as job:
                eventually(has_counted)
                job.stdin.close()
                assert job.wait(PATIENCE) == 0
            shutil.rmtree(state)
        assert has_counted()
    assert set(latest.values()) == {20}
