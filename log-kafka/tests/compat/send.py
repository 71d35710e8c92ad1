"""confluent-kafka with idempotence, as a program that can only `produce` (see programs.py)."""

import sys

from confluent_kafka import Producer

_, _, address, topic, codec = sys.argv
producer = Producer(
    {"bootstrap.servers": address, "enable.idempotence": True, "compression.type": codec}
)


def check(error, _):
    if error:
        sys.exit(str(error))


for line in sys.stdin.buffer:
    key, value = line.removesuffix(b"\n").split(b"\t", 1)
    while len(producer) > 50_000:
        producer.poll(1)
    producer.produce(topic, value, key, on_delivery=check)
    producer.poll(0)
producer.flush()
