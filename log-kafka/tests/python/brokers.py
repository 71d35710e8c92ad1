"""Starts clusters on loopback: tidelog, or a real Kafka that the same tests can run against."""

import json
import os
import random
import socket
import subprocess
import time
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

import wire

ROOT = Path(__file__).parents[3]
TOOLS = ROOT / ".tools/kafka"
TIDELOG = Path(os.environ.get("TIDELOG", ROOT / "target/debug/tidelog")).absolute()
# Long enough for any machine. No passing test waits this long.
PATIENCE = int(os.environ.get("PATIENCE", 120))

# Below the ports that the system gives to connections, so a killed node finds its own still free.
_ports = iter(random.sample(range(20000, 32000), 12000))


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise OSError("no port is free")


def eventually(condition, patience=PATIENCE):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {patience} s"
        time.sleep(0.02)
    return result


def run(command, input=None, timeout=PATIENCE):
    """Runs a program that must succeed, and returns its output."""
    command = [str(word) for word in command]
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"{command}\n{done.stdout[-20000:]}\n{done.stderr[-5000:]}"
    return done.stdout


def java(main, *arguments, heap="256m", log="warn"):
    """The command for a class of Kafka's, or of the tests."""
    return [
        *("java", f"-Xmx{heap}", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
        f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log}",
        *("-cp", f"{TOOLS}/classes:{TOOLS}/jars/*", main, *map(str, arguments)),
    ]


def write_properties(path, properties):
    path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return path


class Cluster:
    """Nodes 1 to `size`, which run inside a `with` block. Their logs stay in `directory`."""

    def __init__(self, directory, size=1):
        self.directory = directory
        self.ports = {node: free_port() for node in range(1, size + 1)}
        self.peers = {node: f"127.0.0.1:{free_port()}" for node in self.ports}
        self.address = ",".join(f"127.0.0.1:{port}" for port in self.ports.values())
        self.processes = {}

    def __enter__(self):
        self.directory.mkdir(exist_ok=True)
        try:
            for node in self.ports:
                self.start(node)
            eventually(lambda: all(self.listens(node) for node in self.ports))
            self.admin = AdminClient(self.settings() | {"log_level": 0})
            self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.admin = None
        for node in list(self.processes):
            self.kill(node)

    def settings(self):
        """What librdkafka needs to connect."""
        return {"bootstrap.servers": self.address}

    def start(self, node):
        with open(self.directory / f"{node}.log", "ab") as log:
            self.processes[node] = subprocess.Popen(self.command(node), stdout=log, stderr=log)

    def kill(self, node):
        process = self.processes.pop(node)
        process.kill()
        process.wait()

    def listens(self, node):
        ended = self.processes[node].poll() is not None
        assert not ended, (self.directory / f"{node}.log").read_text()[-5000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[node])) == 0

    def partitions(self, topic):
        """What the cluster says of each partition. Nothing while it cannot say."""
        try:
            # Asking for all topics makes none.
            found = self.admin.list_topics(timeout=5).topics.get(topic)
        except KafkaException:
            return []
        return [found.partitions[n] for n in sorted(found.partitions)] if found else []

    def create_topic(self, name, partitions=1, config=None):
        """Returns once each partition's leader serves it."""
        topic = NewTopic(name, partitions, config=config or {})
        self.admin.create_topics([topic])[name].result(PATIENCE)
        eventually(lambda: self.serves(name, partitions))
        return name

    def serves(self, topic, partitions):
        leaders = [self.ports.get(p.leader) for p in self.partitions(topic)]
        return len(leaders) == partitions and all(
            port and wire.fetch(port, topic, n, 1).error == 0 for n, port in enumerate(leaders)
        )

    def codecs(self, topic):
        """The codecs of the batches that a consumer of the topic is sent."""
        fetched = (wire.fetch(self.ports[p.leader], topic, p.id) for p in self.partitions(topic))
        return {codec for partition in fetched for codec in partition.codecs}


class Tidelog(Cluster):
    def __init__(self, directory, size=1, flags=(), client_flags=()):
        super().__init__(directory, size)
        self.flags, self.client_flags = flags, client_flags
        self.url = "tidelog://" + ",".join(self.peers.values())

    def command(self, node):
        command = [TIDELOG, "serve", self.directory / str(node), "--listen", self.peers[node]]
        if len(self.peers) > 1:
            peers = ",".join(f"{peer}={address}" for peer, address in self.peers.items())
            command += ["--id", str(node), "--peers", peers]
        return [*command, "--kafka", f"127.0.0.1:{self.ports[node]}", *self.flags]

    def wait_ready(self):
        self.run("status", self.url, "--wait-healthy", "--timeout", f"{PATIENCE}s")

    def run(self, *arguments, input=None):
        return run([TIDELOG, *arguments, *self.client_flags], input)

    def show(self, what, name):
        return json.loads(self.run(what, "show", self.url, name, "--json"))

    def cat(self, topic):
        lines = self.run("cat", f"{self.url}/{topic}", "--format", "json").splitlines()
        return [json.loads(line) for line in lines]


class Kafka(Cluster):
    """In KRaft mode, with each node both a broker and a controller."""

    def command(self, node):
        size, data = len(self.ports), self.directory / str(node)
        never = 10**9
        settings = {
            "node.id": node,
            "process.roles": "broker,controller",
            "log.dirs": data,
            "listeners": f"PLAINTEXT://127.0.0.1:{self.ports[node]},CONTROLLER://{self.peers[node]}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{at}" for n, at in self.peers.items()),
            "default.replication.factor": size,
            "offsets.topic.replication.factor": size,
            "offsets.topic.num.partitions": 1,
            # Tests write old timestamps, so cleaning would change a log at a moment of its own.
            "log.initial.task.delay.ms": never,
            "log.cleaner.backoff.ms": never,
            # The rest only saves time and memory.
            "log.cleaner.dedupe.buffer.size": 2 << 20,
            "controller.quorum.append.linger.ms": 0,
            "group.initial.rebalance.delay.ms": 0,
            "group.coordinator.append.linger.ms": 0,
        }
        if size > 1:
            settings["min.insync.replicas"] = 2
            settings["broker.heartbeat.interval.ms"] = 500
            settings["broker.session.timeout.ms"] = 4000
        file = write_properties(self.directory / f"{node}.properties", settings)
        if not data.exists():
            run(
                java(
                    "kafka.tools.StorageTool", "format", "-c", file, "-t", "dGlkZWxvZy1vcmFjbGUhIQ"
                )
            )
        return java("kafka.Kafka", file, heap="768m")

    def wait_ready(self):
        eventually(lambda: len(self.admin.list_topics(timeout=PATIENCE).brokers) == len(self.ports))


# The side that the tests run against.
Broker = {"tidelog": Tidelog, "kafka": Kafka}[os.environ.get("BROKER", "tidelog")]
