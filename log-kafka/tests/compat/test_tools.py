"""Kafka's command-line tools. Each class is what the script of the same name starts."""

import json
import re

from brokers import java, run
from clients import Confluent, Record, numbered

CLASSES = {
    "topics": "org.apache.kafka.tools.TopicCommand",
    "configs": "kafka.admin.ConfigCommand",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "get-offsets": "org.apache.kafka.tools.GetOffsetShell",
    "delete-records": "org.apache.kafka.tools.DeleteRecordsCommand",
}


def kafka(broker, line, *more):
    tool, *arguments = line.split()
    return run(java(CLASSES[tool], "--bootstrap-server", broker.address, *arguments, *more))


def rows(table, first):
    return [line.split() for line in table.splitlines() if line.startswith(first)]


def test_kafka_topics_creates_grows_describes_and_deletes(broker, name):
    kafka(broker, f"topics --create --topic {name} --partitions 2 --config retention.ms=60000")
    kafka(broker, f"topics --alter --topic {name} --partitions 3")
    assert name in kafka(broker, "topics --list").split()
    described = kafka(broker, f"topics --describe --topic {name}")
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 1\s.*retention.ms=60000", described)
    assert re.findall(r"Partition: (\d)\s+Leader: 1\s+Replicas: 1\s+Isr: 1", described) == [*"012"]
    kafka(broker, f"topics --delete --topic {name}")
    assert name not in kafka(broker, "topics --list").split()


def test_kafka_configs_adds_deletes_and_describes_settings(broker, name):
    broker.create_topic(name, config={"segment.ms": "60000"})
    change = (
        "--add-config cleanup.policy=[compact,delete],retention.ms=-1 --delete-config segment.ms"
    )
    kafka(broker, f"configs --alter --topic {name} {change}")
    described = kafka(broker, f"configs --describe --topic {name}")
    settings = [row[0] for row in rows(described, "  ")]
    assert sorted(settings) == ["cleanup.policy=compact,delete", "retention.ms=-1"]
    assert " max.message.bytes=" in kafka(broker, f"configs --describe --all --topic {name}")
    assert " num.partitions=1 " in kafka(broker, "configs --describe --all --broker 1")


def test_kafka_consumer_groups_shows_lag_resets_and_deletes(broker, name):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 10))
    group = f"consumer-groups --group {name}"
    with Confluent.consumer(broker, name, {"client.id": "mailer"}) as consumer:
        consumer.subscribe([name])
        Confluent.take(consumer, 6)
        consumer.commit(asynchronous=False)
        [row] = rows(kafka(broker, f"{group} --describe"), name)
        assert row == [name, name, "0", "6", "10", "4", consumer.memberid(), "/127.0.0.1", "mailer"]
        [row] = rows(kafka(broker, f"{group} --describe --state"), name)
        assert row[-3:] == ["range", "Stable", "1"]
    assert name in kafka(broker, "consumer-groups --list").split()
    kafka(broker, f"{group} --reset-offsets --topic {name} --shift-by -4 --execute")
    assert Confluent.consume(broker, name, name, 8) == numbered(2, 10)
    assert "Successful" in kafka(broker, f"{group} --delete-offsets --topic {name}")
    kafka(broker, f"{group} --delete")
    assert name not in kafka(broker, "consumer-groups --list").split()


def test_kafka_get_offsets_sees_what_kafka_delete_records_did(broker, name, tmp_path):
    broker.create_topic(name)
    times = [1000, 2000, 3000, 9000, 4000]
    Confluent.produce(broker, name, [Record(None, b"v", timestamp=time) for time in times])
    plan = tmp_path / "delete.json"
    plan.write_text(json.dumps({"partitions": [{"topic": name, "partition": 0, "offset": 1}]}))
    assert "low_watermark: 1" in kafka(broker, "delete-records --offset-json-file", plan)
    for time, offset in [("earliest", 1), ("latest", 5), ("max-timestamp", 3), (2500, 2)]:
        assert kafka(broker, f"get-offsets --topic {name} --time {time}") == f"{name}:0:{offset}\n"
