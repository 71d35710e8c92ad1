"""Records come back as they were sent, whichever client wrote them and whichever reads."""

import base64
import json
import time

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from brokers import PATIENCE
from clients import CLIENTS, Confluent, KafkaPython, Record, numbered
from wire import CODECS

ODD = [
    Record(None, b"no key"),
    Record(b"", b"empty key"),
    Record(b"no value", None),
    Record(b"empty value", b""),
    Record(b"\xff\x00", b"\x00\xfe\n"),
    Record(b"k", b"repeated names", (("a", b"1"), ("b", b"2"), ("a", b"3"), ("a", b"1"))),
    Record(b"k", b"empty header", (("é", b""), ("binary", b"\xff"))),
    Record(b"k", b"old", timestamp=1),
]
# Only librdkafka's interface takes all of these.
ODDER = [
    Record(None, None),
    Record(b"k", b"null header", (("a", None), ("a", b""))),
    Record(b"k", b"before 1970", timestamp=-86_400_000),
]


def from_json(entry):
    def field(holder, name):
        if f"{name}_base64" in holder:
            return base64.b64decode(holder[f"{name}_base64"])
        return None if holder[name] is None else holder[name].encode()

    headers = entry["headers"]
    if isinstance(headers, dict):
        headers = [{"name": name, "value": value} for name, value in headers.items()]
    pairs = tuple((header["name"], field(header, "value")) for header in headers)
    return Record(field(entry, "key"), field(entry, "value"), pairs, entry["timestamp"])


@pytest.mark.parametrize("client", CLIENTS)
def test_a_topic_is_made_on_first_use(broker, name, client):
    client.produce(broker, name, numbered(0, 3))
    assert [p.replicas for p in broker.partitions(name)] == [[1]]
    assert sorted(Confluent.consume(broker, name, name, 3)) == numbered(0, 3)


@pytest.mark.parametrize("client", CLIENTS)
def test_null_empty_repeated_and_old_come_back_as_sent(broker, name, client):
    broker.create_topic(name)
    client.produce(broker, name, ODD)
    Confluent.produce(broker, name, ODDER)
    assert client.consume(broker, name, name, len(ODD + ODDER)) == ODD + ODDER


@pytest.mark.parametrize("client", CLIENTS)
def test_batches_arrive_compressed_with_each_codec(broker, name, client):
    broker.create_topic(name)
    for n, codec in enumerate(CODECS[1:]):
        client.produce(broker, name, numbered(n * 50, n * 50 + 50), codec)
        assert broker.codecs(name) == set(CODECS[1 : n + 2])
    for reader in CLIENTS:
        assert reader.consume(broker, name, name + reader.__name__, 200) == numbered(0, 200)


@pytest.mark.tidelog_only
@pytest.mark.parametrize("codec", CODECS)
def test_cat_prints_what_kafka_clients_sent(broker, name, codec):
    broker.create_topic(name)
    sent = ODD + ODDER + numbered(0, 50)
    Confluent.produce(broker, name, sent, codec)
    # Frames snappy in another way than librdkafka does.
    KafkaPython.produce(broker, name, numbered(50, 100), None if codec == "none" else codec)
    entries = broker.cat(name)
    assert [from_json(entry) for entry in entries] == sent + numbered(50, 100)
    assert [entry["offset"] for entry in entries] == list(range(len(entries)))


@pytest.mark.tidelog_only
@pytest.mark.parametrize("client", CLIENTS)
def test_kafka_clients_read_what_append_stored(broker, name, client):
    broker.create_topic(name)
    headers = [{"name": "a", "value": "1"}, {"name": "a", "value": ""}]
    entries = [
        {"key": None, "value": "", "timestamp": 1, "headers": {}},
        {"key": "gone", "value": None, "timestamp": 3, "headers": {}},
        {"key_base64": "/wA=", "value": "v", "timestamp": 2, "headers": headers},
    ]
    lines = "".join(json.dumps(entry) + "\n" for entry in entries)
    broker.run("append", f"{broker.url}/{name}", "--format", "json", input=lines)
    assert client.consume(broker, name, name, 3) == [from_json(entry) for entry in entries]


def test_a_topic_with_a_codec_of_its_own_serves_that(broker, name):
    broker.create_topic(name, config={"compression.type": "zstd"})
    Confluent.produce(broker, name, numbered(0, 50))
    assert broker.codecs(name) == {"zstd"}
    assert Confluent.consume(broker, name, name, 50) == numbered(0, 50)


def test_log_append_time_replaces_the_producers_timestamp(broker, name):
    broker.create_topic(name, config={"message.timestamp.type": "LogAppendTime"})
    before = int(time.time() * 1000)
    Confluent.produce(broker, name, numbered(0, 1))
    [record] = Confluent.consume(broker, name, name, 1)
    assert before <= record.timestamp <= time.time() * 1000


@pytest.mark.parametrize("settings", [{"acks": 0}, {"acks": 1}, {"enable.idempotence": True}])
def test_every_level_of_acknowledgement_stores_in_order(broker, name, settings):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 200), None, settings | {"batch.num.messages": 7})
    assert Confluent.consume(broker, name, name, 200) == numbered(0, 200)


def test_a_record_above_the_topics_limit_is_refused(broker, name):
    broker.create_topic(name, config={"max.message.bytes": "1000"})
    with pytest.raises(KafkaException) as refused:
        Confluent.produce(broker, name, [Record(None, bytes(2000))])
    assert refused.value.args[0].code() == KafkaError.MSG_SIZE_TOO_LARGE


def test_a_consumer_moves_past_a_record_above_its_fetch_limit(broker, name):
    broker.create_topic(name)
    sent = [Record(None, bytes(100_000)), Record(None, b"small")]
    Confluent.produce(broker, name, sent, None, {"batch.num.messages": 1})
    limits = {"max_partition_fetch_bytes": 1000, "fetch_max_bytes": 1000}
    assert KafkaPython.consume(broker, name, name, 2, limits) == sent


@pytest.mark.parametrize("level", ["read_committed", "read_uncommitted"])
def test_either_isolation_level_reads_from_inside_a_batch_to_the_end(broker, name, level):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 20), "lz4")
    with Confluent.consumer(broker, name, {"isolation.level": level}) as consumer:
        consumer.assign([TopicPartition(name, 0, 13)])
        assert Confluent.take(consumer, 7) == numbered(13, 20)
        assert consumer.get_watermark_offsets(TopicPartition(name, 0), PATIENCE) == (0, 20)


def test_a_time_finds_the_first_record_at_or_after_it(broker, name):
    broker.create_topic(name)
    times = [1000, 3000, 2000, 5000, 4000]
    Confluent.produce(broker, name, [Record(None, b"v" * 100, timestamp=t) for t in times], "gzip")
    with Confluent.consumer(broker, name) as consumer:
        found = [
            consumer.offsets_for_times([TopicPartition(name, 0, moment)], PATIENCE)[0].offset
            for moment in [0, 1000, 1001, 2000, 3001, 5000, 5001]
        ]
    assert found == [0, 0, 1, 1, 3, 3, -1]


@pytest.mark.tidelog_only
def test_a_transactional_producer_is_refused_and_not_left_to_time_out(broker, name):
    producer = Producer(broker.settings() | {"transactional.id": name})
    with pytest.raises(KafkaException) as refused:
        producer.init_transactions(20)
    error = refused.value.args[0]
    assert error.code() != KafkaError._TIMED_OUT and not error.retriable()
    assert "transaction" in error.str().lower()
