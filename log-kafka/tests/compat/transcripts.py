"""Compares what two brokers answered to one seed's requests."""

import json
import re
from itertools import zip_longest
from typing import NamedTuple

# Beside an error, only what says which thing it is about has a meaning.
BESIDE_AN_ERROR = {"errorCode", "name", "resourceName", "groupId", "index", "partitionIndex"}
# These change nothing, so the steps after a difference in one can still be compared.
READS = re.compile("Fetch|List|Describe|Metadata|FindCoordinator|OffsetForLeaderEpoch")


class Difference(NamedTuple):
    step: int
    path: str
    kafka: object
    other: object


def normal(value, path, masks):
    """The value without what may differ. Only records keep their order."""
    for mask in masks(path):
        value = mask(value)
    if isinstance(value, list) and path.endswith(".configs"):
        value = {config["name"]: config for config in value}
    if isinstance(value, dict):
        keys = value.keys() & BESIDE_AN_ERROR if value.get("errorCode") else value
        return {key: normal(value[key], f"{path}.{key}", masks) for key in sorted(keys)}
    if isinstance(value, list):
        items = [normal(item, path, masks) for item in value]
        return items if path.endswith(".records") else sorted(items, key=identity)
    return value


def identity(item):
    keys = ["name", "memberId", "partitionIndex"] if isinstance(item, dict) else []
    return [str(item.get(key)) for key in keys], json.dumps(item)


def mismatches(kafka, other, path):
    if isinstance(kafka, dict) and isinstance(other, dict):
        same_error = kafka.get("errorCode") == other.get("errorCode")
        for key in sorted(kafka.keys() | other.keys()) if same_error else ["errorCode"]:
            yield from mismatches(
                kafka.get(key, "absent"), other.get(key, "absent"), f"{path}.{key}"
            )
    elif isinstance(kafka, list) and isinstance(other, list):
        if len(kafka) != len(other):
            yield f"{path} (length)", len(kafka), len(other)
        else:
            for pair in zip(kafka, other, strict=True):
                yield from mismatches(*pair, path)
    elif kafka != other:
        yield path, kafka, other


def compare(kafka_steps, other_steps, masks):
    """The differences, up to the first one after which the brokers may hold different things."""
    for n, steps in enumerate(zip_longest(kafka_steps, other_steps, fillvalue={"name": "End"})):
        kafka, other = ((s["name"], s.get("version"), s.get("cause")) for s in steps)
        if kafka != other or kafka[0] == "Failure":
            yield Difference(n, "the next step", kafka, other)
            return
        name = kafka[0]
        if not all("response" in step for step in steps):
            causes = [run[-1].get("cause") for run in (kafka_steps, other_steps)]
            yield Difference(n, f"{name} (no answer)", *causes)
            return
        found = list(mismatches(*(normal(step["response"], name, masks) for step in steps), name))
        yield from (Difference(n, *mismatch) for mismatch in found)
        if not READS.search(name) and any(".configs." not in path for path, _, _ in found):
            return
