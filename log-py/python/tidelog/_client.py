"""A client of a cluster."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, Unpack

from . import _native, _reports
from ._arguments import (
    Compression,
    Duration,
    Moment,
    Path,
    duration,
    network_environment,
    optional_count,
    topic_shape,
    whole,
)
from ._consumer import Consumer, ConsumerOptions, GroupStart, joining, place, topic_names
from ._target import Target
from ._topic import Topic


class Client(Target):
    """A replicated log. It finds the leader, and retries by itself without storing anything twice.

    `tidelog.connect` makes it. Its log is the cluster's default log, or one partition of a topic.
    """

    def read(
        self,
        start: int | None = None,
        stop: int | None = None,
        follow: bool = False,
        *,
        timeout: Duration | None = None,
        linearizable: bool = False,
    ) -> _native.Reader:
        """Iterates over the entries from `start` up to, and without, `stop`, across failovers.

        With `follow` it waits at the end for more, and stops once none has come for `timeout`.
        `linearizable` first asks a quorum, and so includes all that any client has been promised.
        """
        return self._read(start, stop, follow, timeout, linearizable).wait()

    def status(self, *, wait_healthy: bool = False) -> _reports.Status:
        """The leader and each member's progress; if asked, once all have caught up."""
        return _reports.status(self._handle.status(wait_healthy).wait())

    def _topic(self, opened: _native.Topic) -> Topic:
        return Topic(opened, lambda handle, path: Client(handle, f"{self._where}/{path}"))

    def topic(self, name: str) -> Topic:
        """Opens a topic. It raises NotALogError if there is none of this name."""
        return self._topic(self._handle.topic(name).wait())

    def create_topic(
        self,
        name: str,
        *,
        partitions: int | None = None,
        replicas: int | None = None,
        **settings: object,
    ) -> Topic:
        """Makes a topic, and returns once every partition takes appends.

        It has one partition and up to three replicas by default. Its settings are keywords, such as
        `max_age=timedelta(days=7)`. It raises ConflictError if there is a topic of this name.
        """
        shape = topic_shape(partitions, replicas, settings)
        return self._topic(self._handle.create_topic(name, shape).wait())

    def alter_topic(
        self,
        name: str,
        *,
        partitions: int | None = None,
        replicas: int | None = None,
        **settings: object,
    ) -> Topic:
        """Adds partitions, which moves keys, or changes replicas or settings. None unsets one."""
        shape = topic_shape(partitions, replicas, settings)
        return self._topic(self._handle.alter_topic(name, shape).wait())

    def delete_topic(self, name: str) -> None:
        """Deletes a topic with all its entries and cursors."""
        self._handle.delete_topic(name).wait()

    def restore(self, bucket: str) -> list[_reports.RestoredPartition]:
        """Brings back the topics in `bucket`, which the cluster must have been started with.

        Whichever cluster has published there before can do so no more. If it fails, call it again.
        """
        return _reports.restored(self._handle.restore(bucket).wait())

    def topics(self) -> list[_reports.TopicSummary]:
        """Every topic that this client may use, in order of name."""
        return _reports.topics(self._handle.topics().wait())

    def consume(
        self, topics: str | Iterable[str], *, group: str, **options: Unpack[ConsumerOptions]
    ) -> Consumer:
        """Joins a consumer group, which shares the partitions of `topics` among its members.

        Iterating stops once no entry has come for `timeout`. In a topic that is new to it, the
        group begins at `start` ("start", "end" or an offset) or at the time `since`. If retention
        has passed its offset, iterating raises GoneError, unless `skip_gone`.

        The member loses its partitions if it is frozen or cut off for `session_timeout` (8 s), or
        if the program neither iterates nor commits for `handler_timeout` (5 min). The group keeps
        unused offsets for `expire_after` (30 days). `name` starts the member's id.

        Iterating calls `on_assigned`, `on_revoked` and `on_lost` with an OwnedPartition. A revoked
        one can still be committed in its callback, and a lost one cannot.
        """
        pending = self._handle.consume(group, topic_names(topics), joining(options))
        return Consumer(pending.wait(), options)

    def groups(self) -> list[_reports.GroupSummary]:
        """Every consumer group whose topics this client may read, in order of name."""
        return _reports.groups(self._handle.groups().wait())

    def describe_group(self, name: str) -> _reports.GroupDescription:
        """A group's members, offsets and lag. It raises NotALogError if there is no such group."""
        return _reports.group(self._handle.describe_group(name).wait())

    def reset_group(
        self,
        name: str,
        topic: str,
        *,
        to: GroupStart | None = None,
        since: Moment | None = None,
        partition: int | None = None,
    ) -> None:
        """Moves a group `to` "start", "end" or an offset, or to the time `since`, or makes it so.

        It raises ConflictError while the group has members.
        """
        index = optional_count("partition", partition)
        self._handle.reset_group(name, topic, index, place("to", to, since)).wait()

    def delete_group(self, name: str) -> None:
        """Deletes a group with its offsets. It raises ConflictError while it has members."""
        self._handle.delete_group(name).wait()

    def add_member(self, id: int, address: str, *, topics_only: bool = False) -> None:
        """Adds a member. It votes once it has caught up, unless it is to hold only partitions."""
        self._handle.add_member(whole("id", id), address, bool(topics_only)).wait()

    def move_member(self, id: int, address: str) -> None:
        """Gives a member a new address."""
        self._handle.move_member(whole("id", id), address).wait()

    def remove_member(self, id: int) -> None:
        """Removes a member, after moving its partitions to the others."""
        self._handle.remove_member(whole("id", id)).wait()

    def transfer_leader(self, to: int) -> None:
        """Makes another member the leader."""
        self._handle.transfer_leader(whole("to", to)).wait()


def connecting(
    url: str,
    *,
    timeout: Duration = 30,
    ack: Literal["committed", "leader"] = "committed",
    stop_on_error: bool = False,
    compression: Compression | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    insecure: bool | None = None,
) -> _native.Pending[_native.Handle]:
    if ack not in ("committed", "leader"):
        raise ValueError(f"ack must be 'committed' or 'leader', not {ack!r}")
    limit = duration("timeout", timeout)
    if limit is None:
        raise TypeError("timeout must be seconds or a timedelta, not None")
    given = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key, "insecure": insecure}
    settings = network_environment()
    settings.update((name, it) for name, it in given.items() if it is not None)
    files = settings["tls_ca"], settings["tls_cert"], settings["tls_key"]
    ca, cert, key = (None if it is None else os.fsdecode(it) for it in files)
    tls = ca, cert, key, bool(settings["insecure"])
    return _native.connect(url, limit, ack == "leader", bool(stop_on_error), compression, tls)


def connect(
    url: str,
    *,
    timeout: Duration = 30,
    ack: Literal["committed", "leader"] = "committed",
    stop_on_error: bool = False,
    compression: Compression | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    insecure: bool | None = None,
) -> Client:
    """Connects to `tidelog://HOST:PORT[,HOST:PORT...]`, where one live member is enough.

    With `/TOPIC/N` after that, the client's log is that partition.

    Each call keeps trying for `timeout`. With `ack="leader"` an append returns once the leader
    alone has it, and a failover can lose it. With `stop_on_error` nothing is sent after an append
    has failed, so the log holds a prefix of what was submitted. Beyond loopback, give the three TLS
    files or `insecure`. Each defaults to the environment's TIDELOG_TLS_CA and so on.

    Batches to a topic are compressed as that is set to, unless `compression` says otherwise.
    """
    tls = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    pending = connecting(
        url,
        timeout=timeout,
        ack=ack,
        stop_on_error=stop_on_error,
        compression=compression,
        insecure=insecure,
        **tls,
    )
    return Client(pending.wait(), url)
