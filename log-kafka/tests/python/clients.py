"""The three Python clients behind the same two calls, each with its default settings.

`produce` returns once every record is acknowledged. `consume` joins a group, starts at the first
record unless the group has an offset, takes `count` records, commits and leaves.
"""

import asyncio
import time
from contextlib import closing
from typing import NamedTuple

import aiokafka
import confluent_kafka
import kafka

from brokers import PATIENCE, eventually


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: tuple = ()
    timestamp: int = 1_700_000_000_000


def numbered(start, stop):
    """Records that compress well. Clients send those that don't as they are."""
    return [Record(b"key %d" % (n % 7), b"%06d" % n + b" tide" * 60) for n in range(start, stop)]


class Confluent:
    @staticmethod
    def produce(broker, topic, records, codec=None, settings=None):
        chosen = {"compression.type": codec} if codec else {}
        producer = confluent_kafka.Producer(broker.settings() | chosen | (settings or {}))
        errors = []
        for key, value, headers, timestamp in records:
            more = {"headers": list(headers), "timestamp": timestamp}
            producer.produce(topic, value, key, on_delivery=lambda e, _: errors.append(e), **more)
        assert producer.flush(PATIENCE) == 0
        for error in filter(None, errors):
            raise confluent_kafka.KafkaException(error)

    @staticmethod
    def consumer(broker, group, settings=None):
        ours = {"group.id": group, "auto.offset.reset": "earliest"}
        return closing(confluent_kafka.Consumer(broker.settings() | ours | (settings or {})))

    @staticmethod
    def take(consumer, count):
        messages, deadline = [], time.monotonic() + PATIENCE
        while len(messages) < count:
            assert time.monotonic() < deadline, f"only {len(messages)} of {count} records came"
            for message in consumer.consume(min(count - len(messages), 10_000), 0.1):
                if message.error():
                    raise confluent_kafka.KafkaException(message.error())
                messages.append(message)
        return [
            Record(m.key(), m.value(), tuple(m.headers() or ()), m.timestamp()[1]) for m in messages
        ]

    @classmethod
    def consume(cls, broker, topic, group, count, settings=None):
        with cls.consumer(broker, group, settings) as consumer:
            consumer.subscribe([topic])
            records = cls.take(consumer, count)
            consumer.commit(asynchronous=False)
        return records


def _record(message):
    return Record(message.key, message.value, tuple(message.headers), message.timestamp)


def _arguments(record):
    key, value, headers, timestamp = record
    return {"key": key, "value": value, "headers": list(headers), "timestamp_ms": timestamp}


class KafkaPython:
    @staticmethod
    def produce(broker, topic, records, codec=None, settings=None):
        settings = {"bootstrap_servers": broker.address} | (settings or {})
        with closing(kafka.KafkaProducer(compression_type=codec, **settings)) as producer:
            for sent in [producer.send(topic, **_arguments(record)) for record in records]:
                sent.get(PATIENCE)

    @staticmethod
    def consume(broker, topic, group, count, settings=None):
        settings = {"bootstrap_servers": broker.address, "group_id": group} | (settings or {})
        records = []

        def has_all():
            for messages in consumer.poll(1000, max_records=count - len(records)).values():
                records.extend(map(_record, messages))
            return len(records) == count

        consumer = kafka.KafkaConsumer(topic, auto_offset_reset="earliest", **settings)
        with closing(consumer):
            eventually(has_all)
            consumer.commit()
        return records


class AioKafka:
    @staticmethod
    def produce(broker, topic, records, codec=None, settings=None):
        settings = {"bootstrap_servers": broker.address} | (settings or {})

        async def main():
            async with aiokafka.AIOKafkaProducer(compression_type=codec, **settings) as producer:
                await asyncio.gather(
                    *[await producer.send(topic, **_arguments(r)) for r in records]
                )

        asyncio.run(asyncio.wait_for(main(), PATIENCE))

    @staticmethod
    def consume(broker, topic, group, count, settings=None):
        settings = {"bootstrap_servers": broker.address, "group_id": group} | (settings or {})

        async def main():
            consumer = aiokafka.AIOKafkaConsumer(topic, auto_offset_reset="earliest", **settings)
            async with consumer:
                records = [_record(await consumer.getone()) for _ in range(count)]
                await consumer.commit()
            return records

        return asyncio.run(asyncio.wait_for(main(), PATIENCE))


CLIENTS = [Confluent, KafkaPython, AioKafka]
