"""Kafka's clients for a chaos run: an idempotent producer, and two members in each kind of group.

Usage: kafka_clients.py BOOTSTRAP TOPIC. Each line of input is a value to produce, which starts
with its partition and its number there, or "bootstrap" and the addresses for clients that start
from then on. At the end of the input, the groups read all that was acknowledged. What the clients
are told is printed as:

    acknowledged PARTITION OFFSET NUMBER
    classic|consumer PARTITION OFFSET VALUE
"""

import os
import sys
import threading

from confluent_kafka import Consumer, KafkaException, Producer

bootstrap, topic = sys.argv[1:]
common = {"bootstrap.servers": bootstrap, "enable.metrics.push": False, "log_level": 2}
# By default a client that loses every node forgets them, and goes back to the bootstrap addresses.
# The run replaces all of those in time.
common["metadata.recovery.strategy"] = "none"
changed = threading.Condition()
ends = {}
reached = {"classic": {}, "consumer": {}}


def note(what, message, rest, progress):
    partition, offset = message.partition(), message.offset()
    with changed:
        print(what, partition, offset, rest.decode(), flush=True)
        progress[partition] = max(progress.get(partition, -1), offset)
        changed.notify_all()


def on_delivery(error, message):
    if error:
        raise KafkaException(error)
    # If a later batch is acknowledged first, librdkafka concludes that this one is stored too, and
    # knows no offset. The run still checks that the groups are given every record.
    if message.offset() is not None:
        note("acknowledged", message, message.value().split(b" ")[1], ends)


def join(protocol):
    options = {"group.id": protocol, "group.protocol": protocol, "auto.offset.reset": "earliest"}
    consumer = Consumer(common | options | {"auto.commit.interval.ms": 500})
    consumer.subscribe([topic])
    return consumer


def consume(protocol):
    consumer = join(protocol)
    while True:
        message = consumer.poll(0.1)
        if message is not None and message.error():
            print(protocol, message.error(), file=sys.stderr)
            # librdkafka never asks for them again, and would read nothing from now on.
            if "Failed to fetch committed offsets" in message.error().str():
                consumer.close()
                consumer = join(protocol)
        elif message is not None:
            note(protocol, message, message.value(), reached[protocol])


def have_read_all():
    return all(read.get(at, -1) >= end for read in reached.values() for at, end in ends.items())


for protocol in [*reached] * 2:
    threading.Thread(target=consume, args=[protocol], daemon=True).start()
producer = Producer(
    common | {"enable.idempotence": True, "message.timeout.ms": 0, "compression.type": "lz4"}
)
for line in sys.stdin.buffer:
    value = line.removesuffix(b"\n")
    first, _, rest = value.partition(b" ")
    if first == b"bootstrap":
        common["bootstrap.servers"] = rest.decode()
    else:
        producer.produce(topic, value, partition=int(first), on_delivery=on_delivery)
    producer.poll(0)
assert producer.flush(180) == 0, "some records were never acknowledged"
with changed:
    assert changed.wait_for(have_read_all, 180), f"the groups stand at {reached}, before {ends}"
    # Nothing is closed. When a partition's leader fails, librdkafka's threads can deadlock among
    # themselves. The group's other member then takes over, but closing this one never returns.
    os._exit(0)
