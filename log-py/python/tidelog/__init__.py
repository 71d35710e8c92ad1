"""A commit log: durable on one disk, or replicated across a cluster.

`open` a directory, `connect` to a cluster, or run a `Node` of one. `tidelog.aio` has the same for
asyncio.
"""

import logging as _logging

from . import _native
from ._arguments import Record
from ._client import Client, connect
from ._consumer import Consumer, OwnedPartition
from ._errors import (
    ClosedError,
    ConflictError,
    DamagedError,
    Error,
    GoneError,
    InvalidInputError,
    IoError,
    LockedError,
    NotALogError,
    OutcomeUnknownError,
    ProducerExpiredError,
    ReadOnlyError,
    TimedOutError,
    TooLargeError,
    TruncatedError,
    UnavailableError,
    UnsupportedError,
)
from ._log import Checkpoint, Log, open, repair
from ._native import Entry, Reader, TopicReader
from ._node import Leadership, Node, StateMachine
from ._reports import (
    BucketStats,
    Damage,
    GroupDescription,
    GroupMember,
    GroupPartition,
    GroupSummary,
    NodeStatus,
    PartitionStatus,
    Repaired,
    ReplicaStatus,
    RestoredPartition,
    SegmentStats,
    Stats,
    Status,
    TopicsStatus,
    TopicStatus,
    TopicSummary,
    Verified,
)
from ._target import Cursor, Ticket
from ._topic import Placed, Topic, TopicTicket

from . import aio  # isort: skip

_logging.getLogger(__name__).addHandler(_logging.NullHandler())
# A cluster's messages go to the released name, and from there to the one that says what they are.
_logging.getLogger("tidelog.group").parent = _logging.getLogger("tidelog.cluster")

__version__: str = _native.VERSION

__all__ = [
    "BucketStats",
    "Checkpoint",
    "Client",
    "ClosedError",
    "ConflictError",
    "Consumer",
    "Cursor",
    "Damage",
    "DamagedError",
    "Entry",
    "Error",
    "GoneError",
    "GroupDescription",
    "GroupMember",
    "GroupPartition",
    "GroupSummary",
    "InvalidInputError",
    "IoError",
    "Leadership",
    "LockedError",
    "Log",
    "Node",
    "NodeStatus",
    "NotALogError",
    "OutcomeUnknownError",
    "OwnedPartition",
    "PartitionStatus",
    "Placed",
    "ProducerExpiredError",
    "ReadOnlyError",
    "Reader",
    "Record",
    "Repaired",
    "ReplicaStatus",
    "RestoredPartition",
    "SegmentStats",
    "StateMachine",
    "Stats",
    "Status",
    "Ticket",
    "TimedOutError",
    "TooLargeError",
    "Topic",
    "TopicReader",
    "TopicStatus",
    "TopicSummary",
    "TopicTicket",
    "TopicsStatus",
    "TruncatedError",
    "UnavailableError",
    "UnsupportedError",
    "Verified",
    "aio",
    "connect",
    "open",
    "repair",
]
