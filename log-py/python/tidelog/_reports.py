"""What a log or a cluster says of itself."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from ._arguments import to_datetime

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


@dataclass(frozen=True, kw_only=True)
class Damage:
    """Stored data that is missing or fails its checksum. `offsets` is empty if no entry is hit."""

    file: str
    offsets: range
    cause: str


@dataclass(frozen=True, kw_only=True)
class SegmentStats:
    """One segment. `bytes` is the part of its file that is in use."""

    file: str
    first_offset: int
    next_offset: int
    bytes: int
    last_append: datetime | None


@dataclass(frozen=True, kw_only=True)
class BucketStats:
    """A log's part in its bucket. Only that has the entries below `local_offset`.

    The last three are None until the bucket has answered. A writer asks it in the background.
    """

    url: str
    local_offset: int
    published_offset: int | None
    bytes: int | None
    lag_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A log at one moment. `damage` is what this handle has met; `verify` looks everywhere."""

    first_offset: int
    high_watermark: int
    next_offset: int
    bytes: int
    segments: list[SegmentStats]
    checkpoint: int | None
    bytes_per_second: float
    free_bytes: int
    syncs: int
    torn_bytes: int
    damage: list[Damage]
    cleaning_error: str | None
    uncompressed_bytes: int = 0
    compression: str = "none"
    bucket: BucketStats | None = None


@dataclass(frozen=True, kw_only=True)
class Verified:
    """What `verify` found. It is true if the log is whole."""

    entries: int
    bytes: int
    torn_bytes: int
    damage: list[Damage]

    def __bool__(self) -> bool:
        return not self.damage


@dataclass(frozen=True, kw_only=True)
class Repaired:
    """What `repair` dealt with, the offsets that it gave up, and the files that it kept aside.

    `state_lost_below` is where the log starts, if it was trimmed and has no checkpoint left. A
    replay then no longer gives the same state.
    """

    damage: list[Damage]
    lost: list[range]
    kept_aside: list[str]
    lost_checkpoints: list[int] = field(default_factory=list)
    state_lost_below: int | None = None


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """One member of a cluster. `behind` says why, if it is."""

    id: int
    address: str
    role: str
    reachable: bool
    repairing: bool
    next_offset: int
    in_sync: bool
    lag: timedelta
    behind: str | None


@dataclass(frozen=True, kw_only=True)
class RestoredPartition:
    """A partition that has come back from a bucket. Entries from `next_offset` on are lost."""

    topic: str
    partition: int
    replicas: int
    first_offset: int
    next_offset: int


@dataclass(frozen=True, kw_only=True)
class TopicSummary:
    """One topic of a cluster's list."""

    name: str
    partitions: int
    replicas: int


@dataclass(frozen=True, kw_only=True)
class PartitionStatus:
    """One partition, with nodes by their ids. Its offsets are zero unless it is `reachable`."""

    partition: int
    leader: int | None
    replicas: list[int]
    in_sync: list[int]
    reachable: bool
    first_offset: int
    high_watermark: int


@dataclass(frozen=True, kw_only=True)
class TopicStatus:
    """A topic at one moment. `settings` has those that are not at their default."""

    name: str
    replicas: int
    settings: dict[str, str]
    partitions: list[PartitionStatus]


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    """One node's share of the topics: how many partitions it holds, and how many it leads."""

    id: int
    address: str
    zone: str | None
    topics_only: bool
    leaving: bool
    reachable: bool
    replicas: int
    leaders: int


@dataclass(frozen=True, kw_only=True)
class TopicsStatus:
    """All of a cluster's topics in figures. The three after `partitions` count some of those."""

    topics: int
    partitions: int
    without_leader: int
    under_replicated: int
    moving: int
    entries_to_copy: int
    nodes: list[NodeStatus]
    bucket_lag_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Status:
    """A cluster at one moment. With `problems` it is not healthy; `warnings` do not stop it."""

    leader: int | None
    epoch: int
    first_offset: int
    high_watermark: int
    replicas: list[ReplicaStatus]
    problems: list[str]
    warnings: list[str] = field(default_factory=list)
    topics: TopicsStatus | None = None


@dataclass(frozen=True, kw_only=True)
class GroupSummary:
    """One line of the list of consumer groups. `members` is how many it has."""

    name: str
    members: int
    topics: list[str]


@dataclass(frozen=True, kw_only=True)
class GroupMember:
    """A member of a consumer group."""

    id: str
    topics: list[str]


@dataclass(frozen=True, kw_only=True)
class GroupPartition:
    """Where a group stands in one partition. `lag` is None if no replica has answered."""

    topic: str
    partition: int
    offset: int | None
    lag: int | None
    member: str | None
    metadata: str


@dataclass(frozen=True, kw_only=True)
class GroupDescription:
    """A consumer group, with every partition of its topics."""

    name: str
    members: list[GroupMember]
    partitions: list[GroupPartition]


def _make(kind: type[T], found: dict[str, Any], **changed: Any) -> T:
    return kind(**{it.name: found[it.name] for it in fields(kind)} | changed)


def _range(found: dict[str, int]) -> range:
    return range(found["start"], found["end"])


def _damage(found: list[dict[str, Any]]) -> list[Damage]:
    return [_make(Damage, it, offsets=_range(it["offsets"])) for it in found]


def _segment(found: dict[str, Any]) -> SegmentStats:
    time = found["last_append"]
    return _make(SegmentStats, found, last_append=None if time is None else to_datetime(time))


def _replica(found: dict[str, Any]) -> ReplicaStatus:
    lag = timedelta(seconds=found["lag"]["secs"] + found["lag"]["nanos"] / 1e9)
    return _make(ReplicaStatus, found, role=found["role"].lower(), lag=lag)


def stats(text: str) -> Stats:
    found = json.loads(text)
    # A node of the first release has neither.
    found = {"uncompressed_bytes": found["bytes"], "compression": "none"} | found
    segments = [_segment(it) for it in found["segments"]]
    if bucket := found.setdefault("bucket", None):
        bucket = _make(BucketStats, bucket)
    return _make(Stats, found, segments=segments, damage=_damage(found["damage"]), bucket=bucket)


def verified(text: str) -> Verified:
    found = json.loads(text)
    return _make(Verified, found, damage=_damage(found["damage"]))


def repaired(text: str) -> Repaired:
    damage, lost, kept_aside, lost_checkpoints, state_lost_below = json.loads(text)
    return Repaired(
        damage=_damage(damage),
        lost=[_range(it) for it in lost],
        kept_aside=kept_aside,
        lost_checkpoints=lost_checkpoints,
        state_lost_below=state_lost_below,
    )


def status(text: str) -> Status:
    found = json.loads(text)
    if topics := found.setdefault("topics", None):
        topics = _make(
            TopicsStatus, topics, nodes=[_make(NodeStatus, it) for it in topics["nodes"]]
        )
    return _make(Status, found, replicas=[_replica(it) for it in found["replicas"]], topics=topics)


def restored(text: str) -> list[RestoredPartition]:
    return [_make(RestoredPartition, it) for it in json.loads(text)]


def topics(text: str) -> list[TopicSummary]:
    return [_make(TopicSummary, it) for it in json.loads(text)]


def topic_status(text: str) -> TopicStatus:
    found = json.loads(text)
    partitions = [_make(PartitionStatus, it) for it in found["partitions"]]
    return _make(TopicStatus, found, partitions=partitions)


def groups(text: str) -> list[GroupSummary]:
    return [_make(GroupSummary, it) for it in json.loads(text)]


def group(text: str) -> GroupDescription:
    found = json.loads(text)
    members = [_make(GroupMember, it) for it in found["members"]]
    partitions = [_make(GroupPartition, it) for it in found["partitions"]]
    return _make(GroupDescription, found, members=members, partitions=partitions)
