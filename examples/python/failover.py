"""Three node processes keep a log while their leader is killed.

python examples/python/failover.py
"""

import contextlib
import multiprocessing
import socket
import sys
import tempfile
import time

import tidelog

ENTRIES = 200


def serve(data: str, id: int, peers: dict[int, str]) -> None:
    tidelog.Node(f"{data}/{id}", id=id, listen=peers[id], peers=peers).wait()


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{it.getsockname()[1]}" for it in sockets]


def main() -> int:
    peers = dict(enumerate(free_addresses(3), start=1))
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as data, contextlib.ExitStack() as stack:
        nodes = {id: processes.Process(target=serve, args=(data, id, peers)) for id in peers}
        for node in nodes.values():
            node.start()
            stack.callback(node.join)
            stack.callback(node.kill)

        log = stack.enter_context(tidelog.connect("tidelog://" + ",".join(peers.values())))
        values = [b"order %d" % number for number in range(ENTRIES)]
        for number, value in enumerate(values):
            if number != ENTRIES // 2:
                log.append(value)
                continue
            leader = log.status(wait_healthy=True).leader
            assert leader is not None
            nodes[leader].kill()
            killed = time.monotonic()
            log.append(value)
            print(f"killed node {leader}; appends went on after {time.monotonic() - killed:.2f} s")
        is_right = [entry.value for entry in log] == values
    print(f"{ENTRIES} entries: {'each once, in order' if is_right else 'WRONG'}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
