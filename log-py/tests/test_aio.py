import asyncio
import threading

import pytest
from conftest import PATIENCE

import tidelog


@pytest.fixture(params=["local", "cluster"])
def run(request, tmp_path):
    """Runs a coroutine function on a local log, then on a client."""
    url = request.getfixturevalue("node").url if request.param == "cluster" else None

    async def with_log(test):
        async with await (tidelog.aio.connect(url) if url else tidelog.aio.open(tmp_path)) as log:
            await test(log)

    return lambda test: asyncio.run(with_log(test))


def test_concurrent_appends_keep_their_order_and_share_syncs_without_threads(run):
    async def test(log):
        threads = threading.active_count()
        offsets = await asyncio.gather(*(log.append(b"%d" % number) for number in range(1000)))
        assert (offsets, threading.active_count()) == (list(range(1000)), threads)
        assert [int(entry.value) async for entry in log] == offsets
        assert (await log.stats()).syncs < 1000

    run(test)


def test_a_tail_gets_entries_as_they_come_and_stops_at_its_end_or_timeout(run):
    async def test(log):
        async def tail(**how):
            return [entry.value async for entry in log.read(follow=True, **how)]

        assert await tail(timeout=0.01) == []
        tailing = asyncio.create_task(tail(stop=3))
        for value in [b"a", b"b", b"c"]:
            await log.append(value)
        assert await tailing == [b"a", b"b", b"c"]

    run(test)


def test_tasks_that_share_a_tail_are_each_woken(run):
    async def test(log):
        reader = log.read(0, follow=True)
        cancelled, *tasks = [asyncio.ensure_future(anext(reader)) for _ in range(4)]
        await asyncio.sleep(0)
        cancelled.cancel()
        for value in [b"a", b"b", b"c"]:
            await log.append(value)
        entries = await asyncio.wait_for(asyncio.gather(*tasks), PATIENCE)
        assert sorted(entry.value for entry in entries) == [b"a", b"b", b"c"]

    run(test)


def test_next_values_waits_for_the_first_value_only(run):
    async def test(log):
        reader = log.read(0, 3, follow=True)
        waiting = asyncio.create_task(reader.next_values(2))
        await log.append_batch([b"a", b"b", b"c"])
        assert await waiting == [b"a", b"b"]
        with pytest.raises(TypeError):
            await reader.next_values(1e4)
        assert [await reader.next_values(1) for _ in range(2)] == [[b"c"], []]

    run(test)


def test_cancelling_leaves_whole_batches_and_a_sound_log(run):
    async def test(log):
        tasks = [asyncio.create_task(log.append_batch([b"%d" % n] * 3)) for n in range(100)]
        reader = log.read(follow=True)
        tasks.append(asyncio.ensure_future(anext(log.read(1000, follow=True))))
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        end = await log.append(b"end")
        values = [(await anext(reader)).value for _ in range(end)]
        assert values == [b"%d" % (offset // 3) for offset in range(end)] and end % 3 == 0

    run(test)


def test_the_other_calls_are_awaited_too(run):
    async def test(log):
        await log.append_batch([b"a", b"b"], producer=1, sequence=0)
        await log.cursor("mailer").commit(2, expected=None)
        await log.trim_before(1)
        await log.retain(max_bytes=1 << 30, pass_cursors=True)
        assert [await log.first_offset, await log.high_watermark, await log.next_offset] == [
            1,
            2,
            2,
        ]
        assert (await log.cursor("mailer").offset, await log.last_sequence(1)) == (2, 0)
        assert (await log.get(1)).value == b"b"
        with pytest.raises(tidelog.GoneError):
            await log.get(0)
        if isinstance(log, tidelog.aio.Log):
            await log.checkpoint(b"state", offset=log.next_offset)
            assert (await log.latest_checkpoint()).read() == b"state"

    run(test)


class TimerlessLoop(asyncio.SelectorEventLoop):
    """A task that polls needs a timer, so on this loop it fails."""

    def call_at(self, *_, **__):
        raise AssertionError("a task has set a timer")


@pytest.mark.parametrize("kind", ["writer", "uncommitted", "readonly"])
def test_a_local_tail_is_woken_by_an_append_and_by_closing(tmp_path, kind):
    async def sleeping(reader):
        task = asyncio.ensure_future(anext(reader))
        await asyncio.sleep(0)
        assert not task.done()
        return task

    async def test(writer):
        is_readonly = kind == "readonly"
        log = tidelog.aio.Log(tidelog.open(tmp_path, readonly=True) if is_readonly else writer)
        reader = log.read(follow=True, uncommitted=kind == "uncommitted")
        for value in [b"a", b"b"]:
            task = await sleeping(reader)
            (writer.submit if kind == "uncommitted" else writer.append)(value)
            assert (await task).value == value
        task = await sleeping(reader)
        await log.close()
        with pytest.raises(tidelog.ClosedError):
            await task

    with tidelog.open(tmp_path) as writer, asyncio.Runner(loop_factory=TimerlessLoop) as runner:
        runner.get_loop().run_until_complete(test(writer))


class Sum:
    total = 0

    def apply(self, entry):
        self.total += int(entry.value)
        return self.total

    def save(self):
        return b"%d" % self.total

    def restore(self, state):
        self.total = int(state)


def test_a_node_is_started_used_and_stopped_without_threads(tmp_path):
    async def test():
        threads = threading.active_count()
        async with tidelog.aio.Node(tmp_path, listen="127.0.0.1:0", machine=Sum()) as node:
            stopped = asyncio.create_task(node.wait())
            assert sorted(await asyncio.gather(*(node.propose(b"1") for _ in "abc"))) == [1, 2, 3]
            client = await tidelog.aio.connect(node.url)
            await node.wait_applied(await client.append(b"10") + 1)
            assert (node.applied, await node.checkpoint()) == (4, 4)
            assert [entry.value async for entry in node.log.read(3)] == [b"10"]
            assert node.leadership.leader == node.id
            with pytest.raises(TimeoutError):
                await node.leadership_changed(node.leadership, timeout=0)
            with pytest.raises(TimeoutError):
                await node.wait_applied(5, timeout=0)
            assert not stopped.done()
        await stopped
        await node.close()
        assert "closed" in repr(node) and threading.active_count() == threads
        client.blocking.close()

        machine = Sum()
        async with await tidelog.aio.Node(tmp_path, listen=node.address, machine=machine) as node:
            await node.catch_up()
            assert machine.total == 13

    asyncio.run(test())


def test_a_node_whose_start_was_cancelled_can_be_awaited_again(tmp_path):
    async def test():
        node = tidelog.aio.Node(tmp_path, listen="127.0.0.1:0")
        start = asyncio.ensure_future(node)
        await asyncio.sleep(0)
        start.cancel()
        async with node:
            assert await node.log.append(b"first") == 0

    asyncio.run(test())


def test_a_node_says_why_it_has_not_started(node, tmp_path):
    async def test():
        second = tidelog.aio.Node(tmp_path / "node", listen="127.0.0.1:0")
        with pytest.raises(RuntimeError, match="await it"):
            await second.propose(b"")
        with pytest.raises(tidelog.LockedError):
            await second
        await second.close()

    asyncio.run(test())
