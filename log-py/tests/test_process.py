"""Threads, signals, forks and exits."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE, eventually, run_script, start_script

import tidelog


def test_closing_ends_waits_and_leaves_entries_valid(either):
    either.append_batch([b"a", b"b"])
    reader = iter(either)
    held = next(reader)

    def append_forever():
        while True:
            either.append(b"more")

    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(list, either.read(follow=True)), pool.submit(append_forever)]
        eventually(lambda: either.next_offset > 20)
        either.close()
        either.close()
        # An append that was on its way to a cluster may have arrived.
        unknown = (tidelog.OutcomeUnknownError,) if isinstance(either, tidelog.Client) else ()
        assert isinstance(waits[0].exception(PATIENCE), tidelog.ClosedError)
        assert isinstance(waits[1].exception(PATIENCE), (tidelog.ClosedError, *unknown))
    assert held.value == b"a"
    for call in [lambda: next(reader), lambda: either.next_offset, lambda: either.append(b"")]:
        with pytest.raises(tidelog.ClosedError):
            call()


def test_threads_share_syncs(tmp_path):
    with tidelog.open(tmp_path) as log, ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(log.append, [b"x"] * 2000)) == list(range(2000))
        assert log.stats().syncs < 2000


def test_a_forked_child_cannot_use_or_harm_its_parents_handles(tmp_path):
    script = """
        import os, sys, warnings, tidelog
        warnings.simplefilter("ignore", DeprecationWarning)
        log, node = tidelog.open("log"), tidelog.Node("node", listen="127.0.0.1:0")
        log.append_batch([b"a", b"b"])
        node.log.append(b"a")
        reader = log.read()
        next(reader)
        if os.fork() == 0:
            for call in [log.sync, lambda: next(reader), lambda: node.log.append(b"")]:
                try:
                    call()
                except tidelog.ClosedError as error:
                    print("parent process" in str(error))
            log.close()
            with tidelog.open("own") as own, tidelog.connect(node.url) as client:
                print(own.append(b""), client.append(b""))
            sys.exit()
        assert os.wait()[1] == 0
        try:
            tidelog.open("log")
        except tidelog.LockedError:
            print(log.append(b"c"), node.log.append(b"c"))
    """
    assert run_script(script, tmp_path) == "True\nTrue\nTrue\n0 1\n2 2\n"


def test_a_forked_child_does_not_keep_a_dead_parents_lock(tmp_path):
    script = """
        import os, warnings, tidelog
        warnings.simplefilter("ignore", DeprecationWarning)
        log = tidelog.open("log")
        if os.fork() != 0:
            os._exit(0)
        print(tidelog.open("log", lock_timeout=60).append(b""))
    """
    assert run_script(script, tmp_path) == "0\n"


def test_a_forked_child_does_not_keep_its_parents_port(tmp_path):
    script = """
        import os, socket, warnings, tidelog
        warnings.simplefilter("ignore", DeprecationWarning)
        # On a host of its own, nobody else takes the port meanwhile.
        _, high, middle, low = os.getpid().to_bytes(4)
        node = tidelog.Node("node", listen=f"127.{64 + high}.{middle}.{low}:0")
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            ours.close()
            theirs.send(b"here")
            theirs.recv(1)
            os._exit(0)
        ours.recv(4)
        node.close()
        with tidelog.Node("node", listen=node.address) as again:
            print(again.log.append(b""))
    """
    assert run_script(script, tmp_path) == "0\n"


def test_a_signal_handler_can_save_the_place_of_a_waiting_reader(tmp_path):
    script = """
        import signal, sys, tidelog
        log = tidelog.open("log")
        log.append_batch([b"a", b"b"])
        reader = log.read(follow=True)
        def stop(*_):
            log.cursor("mailer").commit(reader.next_offset)
            print(log.cursor("mailer").offset, reader)
            sys.exit()
        signal.signal(signal.SIGALRM, stop)
        next(reader), next(reader)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        next(reader)
    """
    assert run_script(script, tmp_path) == "2 <tidelog.Reader at offset 2, following>\n"


@pytest.mark.parametrize(
    "wait",
    [
        "list(log.read(follow=True))",
        "tidelog.open('log', lock_timeout=1e6)",
        "list(node.log.read(follow=True))",
        "node.log.append(b'no quorum', timeout=1e6)",
    ],
)
def test_ctrl_c_interrupts_a_wait(tmp_path, wait):
    # The other member never starts. Its address is bound here, so that it is nobody else's.
    script = f"""
        import signal, socket, threading, tidelog
        signal.signal(signal.SIGINT, signal.default_int_handler)
        absent = socket.socket()
        absent.bind(("127.0.0.1", 0))
        peers = {{1: "127.0.0.1:%d" % absent.getsockname()[1]}}
        log = tidelog.open("log")
        with socket.create_server(("127.0.0.1", 0)) as free:
            peers[2] = "127.0.0.1:%d" % free.getsockname()[1]
        node = tidelog.Node("node", id=2, listen=peers[2], peers=peers, timeout=1e6)
        try:
            # This would never print if the wait held the GIL.
            threading.Timer(0.1, print, ["waiting"], {{"flush": True}}).start()
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
    """
    with start_script(script, tmp_path) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE) == ("interrupted\n", "")
        finally:
            process.kill()


def test_the_interpreter_exits_cleanly_with_everything_in_use(tmp_path):
    script = """
        import threading, tidelog
        class Counter:
            apply = restore = lambda *_: None
            save = lambda _: b""
        log, lazy = tidelog.open("log"), tidelog.open("lazy", sync_mode="manual")
        node = tidelog.Node("node", listen="127.0.0.1:0", machine=Counter())
        def forever(call):
            def run():
                while True:
                    call()
            threading.Thread(target=run, daemon=True).start()
        forever(lambda: log.append(b"x"))
        forever(lambda: node.propose(b"x"))
        forever(lambda: list(log.read(follow=True)))
        forever(lambda: list(node.log.read(follow=True)))
        forever(lambda: list(lazy.read(follow=True)))
        node.wait_applied(5)
        print(log.append(b"last"), lazy.append(b"last"))
    """
    for _ in range(3):
        offsets = map(int, run_script(script, tmp_path).split())
        for name, offset in zip(["log", "lazy"], offsets, strict=True):
            with tidelog.open(tmp_path / name) as log:
                assert log[offset].value == b"last"


def test_a_later_exit_handler_can_close_a_log_and_join_its_reader(tmp_path):
    script = """
        import atexit, threading
        atexit.register(lambda: (log.close(), tail.join(), print("joined")))
        import tidelog
        log = tidelog.open("log")
        tail = threading.Thread(target=list, args=[log.read(follow=True)], daemon=True)
        tail.start()
    """
    assert run_script(script, tmp_path) == "joined\n"


def test_opening_and_closing_leaves_nothing_behind(tmp_path):
    # The whole takes minutes on a busy disk, so the limit is on each round.
    script = f"""
        import os, signal, time, tidelog
        def cycle(times):
            for _ in range(times):
                signal.alarm({PATIENCE})
                with tidelog.open("log") as log:
                    log[0]
        def used():
            maps = open("/proc/self/maps").read().count(os.getcwd())
            return len(os.listdir("/proc/self/fd")), maps
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        with tidelog.open("log") as log:
            log.append(b"a")
        cycle(200)
        before, memory = used(), resident()
        cycle(10_000)
        # A thread that has been joined can still be listed for a moment.
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.01)
        print(used() == before, resident() - memory < 1 << 20)
    """
    assert run_script(script, tmp_path, timeout=None) == "True True\n"


def test_a_signal_that_the_program_blocks_after_opening_waits_for_its_sigwait(tmp_path):
    script = """
        import logging, os, signal, threading, tidelog

        class Stall(logging.Handler):
            def handle(self, record):
                delivering.set()
                taken.wait()

        # The thread that delivers messages stays until the signal has been taken.
        delivering, taken = threading.Event(), threading.Event()
        logging.basicConfig(level=logging.INFO, handlers=[Stall()])
        log, node = tidelog.open("log"), tidelog.Node("node", listen="127.0.0.1:0")
        client = tidelog.connect(node.url)
        log.append(b"a"), client.append(b"a"), delivering.wait()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait([signal.SIGTERM]).name)
        taken.set()
    """
    assert run_script(script, tmp_path) == "SIGTERM\n"
