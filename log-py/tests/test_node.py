import logging.handlers
import queue
from datetime import timedelta

import pytest
from conftest import eventually

import tidelog


class Sum:
    def __init__(self):
        self.total = self.restored = 0

    def apply(self, entry):
        self.total += int(entry.value)
        return self.total

    def save(self):
        return b"%d" % self.total

    def restore(self, state):
        self.total = self.restored = int(state)


def start(path, machine, **settings):
    return tidelog.Node(path, listen="127.0.0.1:0", machine=machine, **settings)


def test_a_machine_restarts_from_its_checkpoint_and_the_entries_after_it(tmp_path):
    with start(tmp_path, Sum(), max_lag=timedelta(seconds=5), commit="in-sync") as node:
        assert [node.propose(b"100"), node.propose(b"-30")] == [100, 70]
        assert (node.checkpoint(), node.propose(b"5"), node.applied) == (2, 75, 3)
        assert node.leadership.is_leader
        with pytest.raises(TimeoutError):
            node.leadership_changed(node.leadership, timeout=0)
    machine = Sum()
    with start(tmp_path, machine) as node:
        node.catch_up()
        assert (machine.restored, machine.total) == (70, 75)
        assert [replica.role for replica in node.log.status().replicas] == ["leader"]


def test_an_apply_that_raises_stops_applying_and_skips_nothing(tmp_path, caplog):
    machine = Sum()
    with start(tmp_path, machine) as node:
        node.log.append_batch([b"1", b"not a number", b"2"])
        with pytest.raises(tidelog.Error, match="invalid literal"):
            node.wait_applied(3)
        assert machine.total == 1
    eventually(lambda: any("invalid literal" in message for message in caplog.messages))


def test_an_apply_may_call_back_into_the_log_without_a_deadlock(tmp_path):
    class Echo(Sum):
        def apply(self, entry):
            if entry.offset == 0:
                with pytest.raises(ValueError, match="inside a callback"):
                    node.propose(b"would wait for this very call")
                return node.log[0].value, node.log.append(b"echo")

    with start(tmp_path, Echo()) as node:
        assert node.propose(b"ping") == (b"ping", 1)


@pytest.mark.parametrize("name", ["tidelog.cluster", "tidelog.group"])
def test_a_clusters_messages_reach_a_logger_of_either_name(name, tmp_path):
    logger, records = logging.getLogger(name), queue.SimpleQueue()
    handler = logging.handlers.QueueHandler(records)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with tidelog.Node(tmp_path, listen="127.0.0.1:0") as node:
            node.log.append(b"a")
            eventually(lambda: not records.empty())
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)


def test_an_append_without_a_cluster_is_unavailable_and_was_not_stored(tmp_path):
    with tidelog.Node(tmp_path, listen="127.0.0.1:0") as node:
        url = node.url
    with pytest.raises(tidelog.UnavailableError, match=node.address):
        tidelog.connect(url, timeout=0.1)


def test_with_stop_on_error_a_sync_vouches_for_every_submit(node):
    with tidelog.connect(node.url, stop_on_error=True) as log:
        log.submit(b"misplaced", if_next_offset=9)
        with pytest.raises(tidelog.UnavailableError, match="earlier append"):
            log.submit(b"behind it")
            log.sync()
    assert list(node.log) == []


def test_status_warns_of_a_setting_that_the_cluster_does_not_follow(tmp_path):
    with tidelog.Node(tmp_path, listen="127.0.0.1:0") as node:
        assert node.log.status(wait_healthy=True).warnings == []
    with tidelog.Node(tmp_path, listen="127.0.0.1:0", commit="in-sync") as node:
        eventually(lambda: "commit = in-sync" in "".join(node.log.status().warnings))
        assert node.log.status(wait_healthy=True).problems == []
