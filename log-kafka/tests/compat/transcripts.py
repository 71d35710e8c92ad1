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
    seed: int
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


def compare(seed, kafka_steps, other_steps, masks):
    """The differences, up to the first one after which the brokers may hold different things."""
    for n, steps in enumerate(zip_longest(kafka_steps, other_steps, fillvalue={"name": "End"})):
        kafka, other = ((s["name"], s.get("version"), s.get("cause")) for s in steps)
        if kafka != other or kafka[0] == "Failure":
            yield Difference(seed, n, "the next step", kafka, other)
            return
        name = kafka[0]
        if not all("response" in step for step in steps):
            causes = [run[-1].get("cause") for run in (kafka_steps, other_steps)]
            yield Difference(seed, n, f"{name} (no answer)", *causes)
            return
        found = list(mismatches(*(normal(step["response"], name, masks) for step in steps), name))
        yield from (Difference(seed, n, *mismatch) for mismatch in found)
        if not READS.search(name) and any(".configs." not in path for path, _, _ in found):
            return


def load(directory, seed):
    return [json.loads((directory / f"{seed}.{side}").read_text()) for side in (0, 1)]


def compare_all(directory, masks):
    seeds = sorted(int(file.stem) for file in directory.glob("*.1"))
    return [found for seed in seeds for found in compare(seed, *load(directory, seed), masks)]


def brief(value):
    return re.sub(r"(.)\1{30,}", r"\1\1\1...", json.dumps(value, ensure_ascii=False))[:700]


def report(differences, directory):
    """Each kind of difference with its shortest example, and then every step of the first."""
    kinds = {}
    for found in sorted(differences, key=lambda found: found.step):
        codes = (found.kafka, found.other) if found.path.endswith("errorCode") else ()
        kinds.setdefault((found.path, codes), []).append(found)
    lines = [f"{len(kinds)} kinds of difference. {directory} has SEED.0 (Kafka) and SEED.1."]
    for kind in kinds.values():
        seed, step, path, kafka, other = kind[0]
        asked = [s | {"response": "..."} for s in load(directory, seed)[0][step : step + 1]]
        lines += ["", f"{path}: Kafka {brief(kafka)}, other {brief(other)}"]
        lines += [f"  {len(kind)} times, as in seed {seed}, step {step}: {brief(asked)}"]
    seed, step, *_ = next(iter(kinds.values()))[0]
    lines += ["", f"The steps of seed {seed}, with Kafka's answers:"]
    return "\n".join(lines + [brief(s) for s in load(directory, seed)[0][: step + 1]])
