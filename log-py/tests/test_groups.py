"""Consumer groups, blocking and with asyncio."""

import asyncio
import pickle
import signal

import pytest
from conftest import PATIENCE, eventually, start_script

import tidelog


@pytest.fixture
def jobs(node):
    topic = node.log.create_topic("jobs", partitions=2)
    for index in range(2):
        topic.partition(index).append_batch([b"a", b"b"])
    return topic


def offsets(node):
    return [it.offset for it in node.log.describe_group("workers").partitions]


def take(consumer, count):
    return [next(consumer) for _ in range(count)]


def test_a_group_goes_on_after_its_last_commit(node, jobs):
    with jobs.consume(group="workers", timeout=PATIENCE) as consumer:
        first = next(consumer)
        assert (first.topic, first.offset, first.value) == ("jobs", 0, b"a")
        consumer.commit(pickle.loads(pickle.dumps(first)), metadata="note")
        next(consumer)
        assert consumer.assignment == [("jobs", 0), ("jobs", 1)]
    with pytest.raises(tidelog.ClosedError):
        next(consumer)

    assigned = []
    with node.log.consume("jobs", group="workers", on_assigned=assigned.append) as consumer:
        assert sorted(it.value for it in take(consumer, 3)) == [b"a", b"b", b"b"]
        consumer.commit()
    assert tidelog.OwnedPartition("jobs", first.partition, 1, "note") in assigned
    assert offsets(node) == [2, 2]
    with jobs.consume("workers", timeout=0.05) as consumer:
        assert list(consumer) == []
    assert node.log.groups() == [tidelog.GroupSummary(name="workers", members=0, topics=["jobs"])]


def test_an_offset_is_committed_without_its_entry(node, jobs):
    with jobs.consume("workers", timeout=PATIENCE) as consumer:
        take(consumer, 4)
        consumer.commit_offset("jobs", 1, 1, metadata="half")
        for arguments, cause in [
            (("jobs", 0, 3), "beyond"),
            (("other", 0, 0), "other"),
            (("jobs", -1, 0), "partition"),
            (("jobs", 0, -1), "offset"),
        ]:
            with pytest.raises(ValueError, match=cause):
                consumer.commit_offset(*arguments)

    async def main():
        assigned = []
        topic = tidelog.aio.Topic(jobs)
        async with topic.consume("workers", on_assigned=assigned.append) as consumer:
            for _ in range(3):
                await anext(consumer)
            await consumer.commit_offset("jobs", 0, 2, metadata="all")
        assert tidelog.OwnedPartition("jobs", 1, 1, "half") in assigned

    asyncio.run(main())
    rows = node.log.describe_group("workers").partitions
    assert [(it.offset, it.metadata) for it in rows] == [(2, "all"), (1, "half")]


def test_a_revoked_partition_can_be_committed_in_its_callback(node, jobs):
    revoked = []

    def on_revoked(partition):
        revoked.append(partition.partition)
        first.commit()

    first = jobs.consume("workers", timeout=0.01, on_revoked=on_revoked)
    seen = []
    eventually(lambda: seen.extend(first) or len(seen) == 4)
    with first, jobs.consume("workers", timeout=0.01) as second:
        eventually(lambda: list(first) + list(second) == [] and second.assignment)
        assert second.assignment == [("jobs", revoked[0])] and offsets(node) == [2, 2]
        with pytest.raises(tidelog.ConflictError, match="not this member's"):
            first.commit(next(it for it in seen if it.partition == revoked[0]))


def test_a_group_is_reset_and_deleted_and_bad_arguments_are_named(node, jobs):
    cluster = node.log
    cluster.reset_group("workers", "jobs", to="end")
    cluster.reset_group("workers", "jobs", to=1, partition=1)
    assert offsets(node) == [2, 1]
    cluster.reset_group("workers", "jobs", since=0)
    assert offsets(node) == [0, 0]
    for options, error, cause in [
        ({"start": "middle"}, ValueError, "middle"),
        ({"start": "end", "since": 0}, ValueError, "either"),
        ({"session_timeout": 0}, ValueError, "session_timeout"),
        ({"sesion_timeout": 1}, TypeError, "sesion_timeout"),
        ({"on_lost": 1}, TypeError, "on_lost"),
    ]:
        with pytest.raises(error, match=cause):
            jobs.consume("workers", **options)
    with jobs.consume("workers", name="w") as consumer:
        assert cluster.describe_group("workers").members[0].id.startswith("w-")
        with pytest.raises(ValueError, match="did not come from a consumer"):
            consumer.commit(jobs.partition(0)[0])
        with pytest.raises(tidelog.ConflictError, match="members"):
            cluster.delete_group("workers")
    cluster.delete_group("workers")
    with pytest.raises(tidelog.NotALogError, match="workers"):
        cluster.describe_group("workers")


def test_a_worker_that_gets_sigterm_hands_over_without_a_handler(node, jobs, tmp_path):
    source = f"""
        import tidelog
        with tidelog.connect("{node.url}") as cluster:
            for entry in cluster.consume("jobs", group="workers", session_timeout=3600):
                print(flush=True)
    """
    with start_script(source, tmp_path) as worker:
        try:
            worker.stdout.readline()
            worker.send_signal(signal.SIGTERM)
            with jobs.consume("workers", timeout=PATIENCE) as consumer:
                assert len(take(consumer, 4)) == 4
        finally:
            worker.kill()


def test_asyncio_consumes_commits_and_counts_a_cancelled_wait_as_over(node, jobs):
    async def main():
        assigned, lost = [], []

        async def on_assigned(partition):
            assigned.append(partition.partition)

        cluster = tidelog.aio.Client(node.log)
        topic = await cluster.topic("jobs")
        options = {"on_assigned": on_assigned, "on_lost": lost.append, "handler_timeout": 2}
        async with topic.consume(group="workers", **options) as consumer:
            for _ in range(4):
                await consumer.commit(await anext(consumer))
            assert sorted(assigned) == [0, 1] and offsets(node) == [2, 2]
            with pytest.raises(TimeoutError) as kept:
                await asyncio.wait_for(anext(consumer), 0.01)
            await asyncio.to_thread(eventually, lambda: not consumer.assignment)
            placed = await topic.append(b"c")
            assert (await anext(consumer)).partition == placed.partition
            assert len(lost) == 2 and kept
        consumer = await cluster.consume(["jobs"], group="late", start="end", timeout=0.05)
        assert [entry async for entry in consumer] == []
        await consumer.close()
        assert [it.name for it in await cluster.groups()] == ["late", "workers"]

    asyncio.run(main())
