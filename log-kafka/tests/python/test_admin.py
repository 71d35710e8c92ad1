"""What admin clients do to topics, settings and groups.

Kafka answers a change before its brokers have applied it, so each test waits to see it.
"""

import asyncio
from contextlib import closing

import pytest
from aiokafka import admin as aiokafka_admin
from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)
from kafka import KafkaAdminClient

from brokers import PATIENCE, eventually
from clients import Confluent, numbered

SETTINGS = {
    "retention.ms": "86400000",
    "retention.bytes": "-1",
    "segment.ms": "3600000",
    "segment.bytes": "2097152",
    "cleanup.policy": "compact,delete",
    "min.compaction.lag.ms": "60000",
    "delete.retention.ms": "120000",
    "max.message.bytes": "500000",
    "compression.type": "lz4",
    "min.insync.replicas": "1",
    "message.timestamp.type": "LogAppendTime",
}


def only(futures):
    [future] = futures.values()
    return future.result(PATIENCE)


def refusal(futures):
    with pytest.raises(KafkaException) as refused:
        only(futures)
    return refused.value.args[0].code()


def settings_of(broker, topic):
    """Those that were set for this topic."""
    entries = only(broker.admin.describe_configs([ConfigResource("topic", topic)]))
    own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    return {key: entry.value for key, entry in entries.items() if entry.source == own}


def test_the_cluster_has_an_id_a_controller_and_its_nodes(broker):
    cluster = broker.admin.describe_cluster().result(PATIENCE)
    assert [(n.id, n.host, n.port) for n in cluster.nodes] == [(1, "127.0.0.1", broker.ports[1])]
    assert cluster.controller.id == 1
    assert cluster.cluster_id and cluster.cluster_id == broker.admin.list_topics().cluster_id


def test_a_topic_is_made_grown_and_deleted(broker, name):
    broker.create_topic(name, 2)
    only(broker.admin.create_partitions([NewPartitions(name, 5)]))
    eventually(lambda: broker.serves(name, 5))
    topic = only(broker.admin.describe_topics(TopicCollection([name])))
    placed = [(p.id, p.leader.id, [node.id for node in p.isr]) for p in topic.partitions]
    assert placed == [(n, 1, [1]) for n in range(5)]
    only(broker.admin.delete_topics([name]))
    eventually(lambda: name not in broker.admin.list_topics().topics)


def test_mistakes_about_topics_get_kafkas_codes(broker, name):
    admin, other = broker.admin, name + "x"
    broker.create_topic(name, 2)
    for topic, code in [
        (NewTopic(name, 1), KafkaError.TOPIC_ALREADY_EXISTS),
        (NewTopic("no spaces", 1), KafkaError.TOPIC_EXCEPTION),
        (NewTopic(other, 1, 2), KafkaError.INVALID_REPLICATION_FACTOR),
        (NewTopic(other, 1, config={"no.such.key": "1"}), KafkaError.INVALID_CONFIG),
        (NewTopic(other, 1, config={"retention.ms": "soon"}), KafkaError.INVALID_CONFIG),
    ]:
        assert refusal(admin.create_topics([topic])) == code
    assert (
        refusal(admin.create_partitions([NewPartitions(name, 1)])) == KafkaError.INVALID_PARTITIONS
    )
    only(admin.create_topics([NewTopic(other, 1)], validate_only=True))
    assert refusal(admin.delete_topics([other])) == KafkaError.UNKNOWN_TOPIC_OR_PART


def test_settings_read_back_under_kafkas_names(broker, name):
    broker.create_topic(name, config=SETTINGS)
    assert settings_of(broker, name) == SETTINGS


def test_a_key_that_only_tunes_kafkas_insides_is_accepted(broker, name):
    broker.create_topic(name, config={"index.interval.bytes": "8192", "segment.ms": "60000"})
    assert settings_of(broker, name)["segment.ms"] == "60000"


def test_a_setting_changes_and_leaves_the_others(broker, name):
    broker.create_topic(name, config={"retention.ms": "60000", "segment.ms": "60000"})
    changes = [
        ConfigEntry("retention.bytes", "5000000", incremental_operation=AlterConfigOpType.SET),
        ConfigEntry("retention.ms", None, incremental_operation=AlterConfigOpType.DELETE),
    ]
    resource = ConfigResource("topic", name, incremental_configs=changes)
    only(broker.admin.incremental_alter_configs([resource]))
    expected = {"retention.bytes": "5000000", "segment.ms": "60000"}
    eventually(lambda: settings_of(broker, name) == expected)


def test_deleted_records_move_the_start_of_a_partition(broker, name):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 10))
    assert only(broker.admin.delete_records([TopicPartition(name, 0, 4)])).low_watermark == 4
    for spec, offset in [(OffsetSpec.earliest(), 4), (OffsetSpec.latest(), 10)]:
        assert only(broker.admin.list_offsets({TopicPartition(name, 0): spec})).offset == offset
    assert Confluent.consume(broker, name, name, 6) == numbered(4, 10)


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_group_is_listed_described_moved_and_deleted(broker, name, protocol):
    admin = broker.admin
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 10))

    def listed():
        return {g.group_id: g for g in admin.list_consumer_groups().result(PATIENCE).valid}

    settings = {"group.protocol": protocol, "client.id": "mailer"}
    with Confluent.consumer(broker, name, settings) as consumer:
        consumer.subscribe([name])
        Confluent.take(consumer, 10)
        assert listed()[name].type.name == protocol.upper()
        group = only(admin.describe_consumer_groups([name]))
        assert group.state == ConsumerGroupState.STABLE
        members = [(m.client_id, m.assignment.topic_partitions) for m in group.members]
        assert members == [("mailer", [TopicPartition(name, 0)])]
        assert refusal(admin.delete_consumer_groups([name])) == KafkaError.NON_EMPTY_GROUP

    offsets = only(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(name)]))
    assert [(p.topic, p.offset) for p in offsets.topic_partitions] == [(name, 10)]
    moved = ConsumerGroupTopicPartitions(name, [TopicPartition(name, 0, 3)])
    only(admin.alter_consumer_group_offsets([moved]))
    assert Confluent.consume(broker, name, name, 7, settings) == numbered(3, 10)
    only(admin.delete_consumer_groups([name]))
    assert name not in listed()
    assert refusal(admin.delete_consumer_groups([name])) == KafkaError.GROUP_ID_NOT_FOUND


def test_kafka_python_manages_a_topic(broker, name):
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.create_topics({name: {"num_partitions": 2, "replication_factor": 1}})
        eventually(lambda: name in admin.list_topics())
        assert len(admin.describe_topics([name])[0]["partitions"]) == 2
        admin.delete_topics([name])
        eventually(lambda: name not in admin.list_topics())


def test_aiokafka_manages_a_topic(broker, name):
    async def main():
        admin = aiokafka_admin.AIOKafkaAdminClient(bootstrap_servers=broker.address)
        await admin.start()
        try:
            await admin.create_topics([aiokafka_admin.NewTopic(name, 2, 1)])
            eventually(lambda: broker.serves(name, 2))
            assert len((await admin.describe_topics([name]))[0]["partitions"]) == 2
            await admin.delete_topics([name])
        finally:
            await admin.close()

    asyncio.run(main())
    eventually(lambda: name not in broker.admin.list_topics().topics)


@pytest.mark.tidelog_only
def test_the_command_sees_a_topic_that_kafka_clients_made(broker, name):
    broker.create_topic(name, 2, {"retention.ms": "86400000", "cleanup.policy": "compact,delete"})
    shown = broker.show("topic", name)
    assert len(shown["partitions"]) == 2
    assert {"max_age", "compact"} <= set(shown["settings"])


@pytest.mark.tidelog_only
def test_kafka_clients_see_the_settings_that_the_command_gave(broker, name):
    broker.run("topic", "create", broker.url, name, "--set", "max_age=1d")
    assert settings_of(broker, name) == {"retention.ms": "86400000"}
