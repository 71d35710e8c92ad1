"""Consumer groups: commits, both protocols, and what members see of a rebalance."""

from contextlib import ExitStack

import pytest
from confluent_kafka import TopicPartition

from brokers import PATIENCE, eventually
from clients import CLIENTS, Confluent, numbered

# A member of a classic group learns of a rebalance by its next heartbeat.
EAGER = {"heartbeat.interval.ms": 100}
COOPERATIVE = EAGER | {"partition.assignment.strategy": "cooperative-sticky"}
CONSUMER = {"group.protocol": "consumer"}


class Member:
    """A consumer that notes each partition that is taken from it."""

    def __init__(self, stack, broker, name, settings):
        self.stack = stack.enter_context(ExitStack())
        self.consumer = self.stack.enter_context(Confluent.consumer(broker, name, settings))
        self.revoked = []
        self.consumer.subscribe([name], on_revoke=lambda _, taken: self.revoked.extend(taken))

    def owned(self):
        assert self.consumer.poll(0) is None
        return {p.partition for p in self.consumer.assignment()}

    def close(self):
        self.stack.close()


@pytest.fixture
def join(broker, name):
    broker.create_topic(name, 4)
    with ExitStack() as stack:
        yield lambda settings: Member(stack, broker, name, settings)


def wait_for_equal_shares(*members):
    def are_equal():
        shares = [member.owned() for member in members]
        owned = sorted(partition for share in shares for partition in share)
        return owned == [0, 1, 2, 3] and len({len(share) for share in shares}) == 1

    eventually(are_equal)


@pytest.mark.parametrize(
    ("client", "settings"), [*((client, None) for client in CLIENTS), (Confluent, CONSUMER)]
)
def test_a_group_resumes_from_its_commit(broker, name, client, settings):
    broker.create_topic(name, 3)
    client.produce(broker, name, numbered(0, 100))
    first = client.consume(broker, name, name, 60, settings)
    client.produce(broker, name, numbered(100, 150))
    rest = client.consume(broker, name, name, 90, settings)
    # The sort is stable, so this checks each key's order too.
    assert sorted(first + rest, key=lambda record: record.key) == sorted(numbered(0, 150))


def test_an_eager_group_shares_partitions_and_takes_back_those_of_one_that_leaves(join):
    first = join(EAGER)
    wait_for_equal_shares(first)
    second = join(EAGER)
    wait_for_equal_shares(first, second)
    assert len(first.revoked) == 4
    second.close()
    wait_for_equal_shares(first)


@pytest.mark.parametrize("settings", [COOPERATIVE, CONSUMER], ids=["cooperative", "consumer"])
def test_an_incremental_rebalance_takes_only_the_partitions_that_move(join, settings):
    first = join(settings)
    wait_for_equal_shares(first)
    second = join(settings)
    wait_for_equal_shares(first, second)
    assert {p.partition for p in first.revoked} == second.owned()


@pytest.mark.parametrize("settings", [EAGER, CONSUMER], ids=["classic", "consumer"])
def test_a_static_member_returns_to_its_partitions_without_a_rebalance(join, settings):
    stays, restarts = (join(settings | {"group.instance.id": id}) for id in "ab")
    wait_for_equal_shares(stays, restarts)
    share = restarts.owned()
    stays.revoked.clear()
    restarts.close()
    returned = join(settings | {"group.instance.id": "b"})
    wait_for_equal_shares(stays, returned)
    assert (returned.owned(), stays.revoked) == (share, [])


def test_a_group_changes_protocol_between_runs_and_keeps_its_offsets(broker, name):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 30))
    for start, settings in [(0, None), (10, CONSUMER), (20, None)]:
        assert Confluent.consume(broker, name, name, 10, settings) == numbered(start, start + 10)


def test_a_commit_needs_no_member_and_keeps_its_metadata(broker, name):
    broker.create_topic(name, 2)
    with Confluent.consumer(broker, name) as consumer:
        consumer.commit(offsets=[TopicPartition(name, 0, 7, "noted")], asynchronous=False)
        found = consumer.committed([TopicPartition(name, 0), TopicPartition(name, 1)], PATIENCE)
    assert [(p.offset, p.metadata) for p in found] == [(7, "noted"), (-1001, None)]


@pytest.mark.tidelog_only
@pytest.mark.parametrize("settings", [None, CONSUMER], ids=["classic", "consumer"])
def test_the_command_shows_and_resets_a_kafka_group(broker, name, settings):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 10))
    with Confluent.consumer(broker, name, settings) as consumer:
        consumer.subscribe([name])
        Confluent.take(consumer, 6)
        consumer.commit(asynchronous=False)
        shown = broker.show("group", name)
        [partition] = shown["partitions"]
        assert (partition["topic"], partition["offset"], partition["lag"]) == (name, 6, 4)
        assert len(shown["members"]) == 1
        assert partition["member"] == consumer.memberid()
    broker.run("group", "reset", broker.url, name, "--topic", name, "--to", "2")
    assert Confluent.consume(broker, name, name, 8, settings) == numbered(2, 10)


@pytest.mark.tidelog_only
def test_cat_and_a_kafka_consumer_take_turns_in_one_group(broker, name):
    broker.create_topic(name)
    Confluent.produce(broker, name, numbered(0, 10))
    Confluent.consume(broker, name, name, 6)
    printed = broker.run("cat", f"{broker.url}/{name}", "--group", name)
    assert printed.encode().splitlines() == [record.value for record in numbered(6, 10)]
    Confluent.produce(broker, name, numbered(10, 12))
    assert Confluent.consume(broker, name, name, 2) == numbered(10, 12)
