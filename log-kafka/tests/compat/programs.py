"""The commands of the clients in other languages. Records are lines of a key, a tab and a value.

`produce ADDRESS TOPIC CODEC` sends its input, and ends once all of it is acknowledged.
`consume ADDRESS TOPIC GROUP COUNT` joins a group, prints so many records, commits and leaves.
"""

import subprocess
from contextlib import contextmanager

from brokers import TOOLS, java
from wire import CODECS


class Program:
    def __init__(self, command, settings=(), codecs=CODECS):
        self.command, self.settings, self.codecs = command, settings, codecs

    def produce(self, address, topic, codec):
        return [*self.command, "produce", address, topic, codec, *self.settings]

    def consume(self, address, topic, group, count):
        return [*self.command, "consume", address, topic, group, count, *self.settings]


class Console:
    codecs = CODECS

    def produce(self, address, topic, codec):
        flags = ["--topic", topic, "--compression-codec", codec, "--property", "parse.key=true"]
        return java("org.apache.kafka.tools.ConsoleProducer", "--bootstrap-server", address, *flags)

    def consume(self, address, topic, group, count):
        flags = ["--bootstrap-server", address, "--topic", topic, "--group", group]
        flags += ["--from-beginning", "--max-messages", count, "--property", "print.key=true"]
        return java("org.apache.kafka.tools.consumer.ConsoleConsumer", *flags)


class Kcat:
    codecs = CODECS

    def produce(self, address, topic, codec):
        flags = ["-P", "-t", topic, "-X", f"compression.codec={codec}"]
        return [TOOLS / "kcat", "-b", address, "-K", "\t", *flags]

    def consume(self, address, topic, group, count):
        flags = ["-G", group, "-c", count, "-X", "auto.offset.reset=earliest", topic]
        return [TOOLS / "kcat", "-b", address, "-K", "\t", *flags]


def java_client(*settings):
    return Program(java("Client"), settings)


PROGRAMS = {
    "java": java_client(),
    "java-consumer-protocol": java_client("group.protocol=consumer"),
    "console": Console(),
    "franz-go": Program([TOOLS / "go-client", "franz-go"]),
    "sarama": Program([TOOLS / "go-client", "sarama"]),
    "kafkajs": Program(["node", TOOLS / "client.js"], codecs=["none", "gzip"]),
    "kcat": Kcat(),
}


@contextmanager
def background(command, log):
    """Runs a program, with a pipe for its input, until the end of the block at most."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0
        )
    with process:
        try:
            yield process
        finally:
            process.kill()
