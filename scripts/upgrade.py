"""Upgrades a running cluster from a release to a new build, one node at a time, and goes back.
Then it upgrades the cluster for good, creates a topic beside the default log, and packs that log.

The release's own command appends, reads and commits cursors throughout. In every state each node
leads in turn, and at the end every copy must hold all that was acknowledged. Only what a release
promises is used (flags, exit codes and JSON fields), so any release can be the old build.
"""

import argparse
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

# How many seconds anything may take before it counts as a hang. It allows for a loaded machine.
PATIENCE = 180
TIMEOUT = f"--timeout={PATIENCE}s"
IDS = (1, 2, 3)


def check(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        check(time.monotonic() < deadline, f"gave up waiting until {what}")
        time.sleep(0.05)


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=2 * PATIENCE)
    check(done.returncode == 0, f"{' '.join(words)} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def start(stack: ExitStack, *command: object, **streams: Any) -> "subprocess.Popen[str]":
    """Starts a process that is killed when `stack` closes."""
    process = subprocess.Popen([str(word) for word in command], text=True, **streams)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def line(offset: int) -> str:
    return f"entry {offset} {'.' * (offset % 200)}\n"


def lines(first: int, end: int) -> str:
    return "".join(map(line, range(first, end)))


def reserve_address(stack: ExitStack) -> str:
    """The port stays bound, but not listening, so nobody is given it while its node is down."""
    held = stack.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{held.getsockname()[1]}"


class Cluster:
    def __init__(self, stack: ExitStack, root: Path, client: Path) -> None:
        self.stack, self.root, self.client = stack, root, client
        addresses = {id: reserve_address(stack) for id in IDS}
        self.peers = ",".join(f"{id}={address}" for id, address in addresses.items())
        self.url = "tidelog://" + ",".join(addresses.values())
        self.nodes: dict[int, subprocess.Popen[str]] = {}

    def serve(self, id: int, program: Path, *more: str) -> None:
        """Starts a node, after a clean stop if it runs."""
        if id in self.nodes:
            self.check_running()
            self.nodes[id].terminate()
            check(self.nodes[id].wait(PATIENCE) == 0, f"node {id} did not stop cleanly")
        flags = f"--id={id}", f"--peers={self.peers}", "--segment-bytes=32KiB", *more
        with (self.root / f"{id}.txt").open("a") as messages:
            print(f"--- {program}", file=messages, flush=True)
            command = program, "serve", self.root / str(id), *flags
            self.nodes[id] = start(self.stack, *command, stderr=messages)

    def check_running(self) -> None:
        for id, node in self.nodes.items():
            check(node.poll() is None, f"node {id} ended with {node.returncode}")

    def healthy_status(self) -> Any:
        self.check_running()
        return json.loads(run(self.client, "status", self.url, "--json", "--wait-healthy", TIMEOUT))

    def lead(self, id: int) -> None:
        """A transfer can be refused while the node catches up, so it is repeated."""

        def leads() -> bool:
            command = [str(self.client), "transfer-leader", self.url, f"--to={id}"]
            subprocess.run(command, capture_output=True, timeout=PATIENCE)
            return bool(self.healthy_status()["leader"] == id)

        wait_until(f"node {id} leads", leads)


class Clients:
    """A writer and a tail that each live through the whole run, and a consumer with a cursor."""

    def __init__(self, stack: ExitStack, program: Path, url: str) -> None:
        self.program, self.url = program, url
        self.written = self.acknowledged = self.tailed = self.consumed = 0
        self.done = threading.Event()
        pool, pipe = stack.enter_context(ThreadPoolExecutor(4)), subprocess.PIPE
        stack.callback(self.done.set)
        append = program, "append", url, "--print-offsets", TIMEOUT
        self.writer = start(stack, *append, stdin=pipe, stdout=pipe)
        self.tail = start(stack, program, "cat", url, "--follow", TIMEOUT, stdout=pipe)
        work = self.write, self.count_acknowledged, self.consume, self.follow
        self.threads: list[Future[None]] = [pool.submit(it) for it in work]

    def write(self) -> None:
        assert self.writer.stdin
        with self.writer.stdin as out:
            while not self.done.wait(0.02):
                print(lines(self.written, self.written + 5), end="", file=out, flush=True)
                self.written += 5

    def count_acknowledged(self) -> None:
        for offset in self.writer.stdout or ():
            check(int(offset) == self.acknowledged, f"entry {self.acknowledged} is at {offset}")
            self.acknowledged += 1
        check(self.writer.wait() == 0, f"the writer exited with {self.writer.returncode}")

    def follow(self) -> None:
        for entry in self.tail.stdout or ():
            check(entry == line(self.tailed), f"the tail got {entry!r} at {self.tailed}")
            self.tailed += 1
        check(self.done.is_set(), "the tail ended")

    def consume(self) -> None:
        """Each run must start exactly where the last one committed."""
        while not self.done.wait(0.1):
            read = run(self.program, "cat", self.url, "--cursor=consumer", TIMEOUT)
            end = self.consumed + read.count("\n")
            check(read == lines(self.consumed, end), f"the cursor is not at {self.consumed}")
            self.consumed = end

    def wait_until(self, what: str, holds: Callable[[], bool]) -> None:
        def holds_or_raises() -> bool:
            for thread in self.threads:
                if thread.done():
                    thread.result()
            return holds()

        wait_until(what, holds_or_raises)

    def wait_for_progress(self) -> None:
        """Waits until entries that are not written yet have come through to every client."""
        goal = self.written + 50
        self.wait_until(
            "the clients make progress",
            lambda: min(self.acknowledged, self.tailed, self.consumed) > goal,
        )

    def finish(self) -> None:
        self.done.set()
        for thread in self.threads[:-1]:
            thread.result(2 * PATIENCE)
        check(self.acknowledged == self.written, "not every entry was acknowledged")
        self.wait_until("the tail has every entry", lambda: self.tailed == self.written)


def check_contents(program: Path, cluster: Cluster, end: int, cursors: dict[str, int]) -> None:
    """The cluster has these cursors, and it and each node's own files have the entries to `end`."""
    stored = json.loads(run(program, "stat", cluster.url, "--json", TIMEOUT))["cursors"]
    check(cursors.items() <= stored.items(), f"the cursors are {stored}, not {cursors}")
    for target in cluster.url, *(cluster.root / str(id) for id in IDS):
        read = run(program, "cat", target, f"--to={end}", "--follow")
        check(read == lines(0, end), f"{program} does not find what was acknowledged in {target}")


def create_topic(cluster: Cluster, new: Path) -> None:
    """Creates a topic on an upgraded cluster, and finds its entries again after each restart."""
    run(new, "topic", "create", cluster.url, "orders", "--partitions=6", TIMEOUT)
    orders = [json.dumps({"account": number % 20, "number": number}) for number in range(600)]
    file, topic = cluster.root / "orders.jsonl", f"{cluster.url}/orders"
    file.write_text("\n".join(orders))
    run(new, "append", topic, file, "--key-field=account", TIMEOUT)
    for id in IDS:
        cluster.serve(id, new)
        run(new, "status", cluster.url, "--wait-healthy", TIMEOUT)
        read = run(new, "cat", topic, TIMEOUT).splitlines()
        check(sorted(read) == sorted(orders), "the topic does not hold what was appended")
    print(f"created a topic, which holds its {len(orders)} entries", flush=True)


def pack_the_default_log(cluster: Cluster, clients: Clients, new: Path) -> None:
    """The release's clients go on while every node packs its copy."""
    for id in IDS:
        cluster.serve(id, new, "--compression=zstd")
        cluster.healthy_status()
    packs = [cluster.root / str(id) for id in IDS]
    clients.wait_until("every node has packs", lambda: all(any(it.glob("*.pack")) for it in packs))
    clients.wait_for_progress()
    read = run(cluster.client, "cat", cluster.url, TIMEOUT)
    check(read == lines(0, read.count("\n")), "the release reads other entries from packs")
    print("packed the default log, and the release still reads it all", flush=True)


def refuse_format_2(old: Path, directory: Path) -> None:
    """The release takes a packed log for newer, and not for damaged, and changes nothing."""

    def files() -> dict[Path, bytes]:
        return {it: it.read_bytes() for it in directory.iterdir() if it.is_file()}

    before = files()
    for verb, *flags in ["cat"], ["verify"], ["append"], ["repair", "--accept-loss"]:
        command = [str(old), verb, str(directory), *flags]
        done = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
        check(done.returncode == 1 and "version 2" in done.stderr, f"{verb} gave {done}")
    check(files() == before, "the release has changed a log of format 2")


def upgrade_and_go_back(stack: ExitStack, root: Path, old: Path, new: Path) -> None:
    cluster = Cluster(stack, root, old)
    for id in IDS:
        cluster.serve(id, old)
    cluster.healthy_status()
    clients = Clients(stack, old, cluster.url)
    clients.wait_for_progress()

    cursors: dict[str, int] = {}
    for (verb, program), id in itertools.product([("upgraded", new), ("downgraded", old)], IDS):
        cluster.serve(id, program)
        # Node 1 leads last. So it is stopped as the leader, and the others as followers.
        for leader in reversed(IDS):
            cluster.lead(leader)
            clients.wait_for_progress()
            name, offset = f"{verb}-{id}-under-{leader}", clients.acknowledged
            span = f"--from={offset - 1}", f"--to={offset}", "--follow"
            run(old, "cat", cluster.url, f"--cursor={name}", *span, TIMEOUT)
            cursors[name] = offset
        for reader in old, new:
            check_contents(reader, cluster, clients.acknowledged, cursors)
        print(f"{verb} node {id}: {clients.acknowledged} entries acknowledged", flush=True)

    for id in IDS:
        cluster.serve(id, new)
        cluster.healthy_status()
    create_topic(cluster, new)
    clients.wait_for_progress()
    for reader in old, new:
        check_contents(reader, cluster, clients.acknowledged, cursors)
    pack_the_default_log(cluster, clients, new)

    clients.finish()
    cursors["consumer"] = clients.consumed
    cluster.healthy_status()
    check_contents(new, cluster, clients.written, cursors)
    run(new, "backup", cluster.url, root / "backup", TIMEOUT)
    refuse_format_2(old, root / "backup")
    print(f"all {clients.written} entries and {len(cursors)} cursors are there")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="the release's tidelog command")
    parser.add_argument("new", type=Path, help="the new build's")
    arguments = parser.parse_args()
    for program in arguments.old, arguments.new:
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{str(program)!r} is not a program: give the path of a tidelog command")
    root = Path(tempfile.mkdtemp(prefix="tidelog-upgrade-"))
    try:
        with ExitStack() as stack:
            upgrade_and_go_back(stack, root, arguments.old.resolve(), arguments.new.resolve())
    except (RuntimeError, subprocess.TimeoutExpired) as failure:
        sys.exit(f"{failure}\nthe nodes' files and messages are in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
