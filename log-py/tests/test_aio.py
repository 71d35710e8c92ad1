import asyncio
import threading

import pytest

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
