"""Seeded sequences of requests get the same answers as from a real Kafka.

KAFKA_SEEDS says how many to run, and KAFKA_FIRST_SEED where to start. java/oracle draws them.
"""

import functools
import os
import re
import time

import pytest

import wire
from brokers import Broker, Kafka, java, run
from transcripts import compare_all, report

FIRST = int(os.environ.get("KAFKA_FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("KAFKA_SEEDS", 1000)))
STARTED = time.time() * 1000


def ignored(_):
    return None


def if_set(value):
    return "set" if value >= 0 else value


def either(*values):
    return lambda value: "the default" if value in values else value


# The known differences in answers: the fields, what is still compared of them, and why. Those that
# change what a broker holds are never drawn, and java/oracle says so at each.
# docs/kafka.md has them all.
KNOWN = [
    (
        r"retention\.ms\.value$(?<!delete\.retention\.ms\.value)",
        either("604800000", "-1"),
        "Retention is unlimited by default, where Kafka keeps a week.",
    ),
    (
        r"segment\.ms\.value$",
        either("604800000", str(2**63 - 1)),
        "By default a segment is sealed by its size alone, where Kafka also seals it after a week.",
    ),
    (
        r"min\.insync\.replicas\.configSource$",
        either(3, 5),
        "Kafka reports its default for min.insync.replicas as a setting of the cluster.",
    ),
    (
        r"max\.message\.bytes\.value$",
        lambda value: "the default" if int(value) > 1 << 20 else value,
        "The default limit on a batch is larger.",
    ),
    (r"[eE]rrorMessage$", ignored, "The texts of errors differ."),
    (r"\.(port|clusterId)$", ignored, "Each cluster has its own address and id."),
    (r"\.topicId$", lambda id: id != "A" * 22, "Each cluster gives out its own topic ids."),
    (r"\.producerId$", if_set, "Each cluster gives out its own producer ids."),
    (r"\.(leader|committedLeader)Epoch$", if_set, "Leader epochs rise, but from another start."),
    (
        r"\.(member|group|assignment)Epoch$",
        lambda epoch: min(epoch, 1),
        "A consumer group's epochs rise, but by steps of the broker's choice.",
    ),
    (
        r"^ConsumerGroup.*\.(assignment|targetAssignment|heartbeatIntervalMs)$",
        ignored,
        "The broker chooses who gets which partition, and when. Each must get exactly one owner.",
    ),
    (
        r"\.(timestamp|logAppendTimeMs)$",
        lambda moment: "now" if STARTED <= moment <= time.time() * 1000 else moment,
        "Under LogAppendTime, each broker reads its own clock.",
    ),
    (
        r"\.recordsSizeInBytes$",
        bool,
        "A fetch may end at another batch within its limit. All records are compared.",
    ),
]


@functools.cache
def masks(path):
    return [mask for pattern, mask, _ in KNOWN if re.search(pattern, path)]


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("oracle")) as kafka:
        yield kafka


def test_each_request_is_offered_from_the_same_version_as_by_kafka(kafka, broker):
    theirs, ours = (wire.api_versions(side.ports[1])[1] for side in (kafka, broker))
    assert {api: ours[api][0] for api in ours} == {api: theirs[api][0] for api in ours}
    assert [api for api in ours if ours[api][1] > theirs[api][1]] == []


def test_seeded_sequences_show_no_unlisted_difference_from_kafka(kafka, tmp_path):
    directory = tmp_path / "transcripts"
    directory.mkdir()
    with Broker(tmp_path / "other") as other:
        arguments = [kafka.ports[1], other.ports[1], FIRST, len(SEEDS), directory]
        run(java("oracle.Oracle", *arguments), timeout=None)

    differences = compare_all(directory, masks)
    if differences:
        pytest.fail(report(differences, directory), pytrace=False)
    assert len(list(directory.iterdir())) == 2 * len(SEEDS)
