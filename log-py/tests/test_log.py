import array
import copy
import errno
import io
import logging
import pickle
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from conftest import eventually, run_script

import tidelog
from tidelog import Record


def values(entries):
    return [entry.value for entry in entries]


@pytest.mark.parametrize("step", [1, 2, 3, 7])
def test_an_entry_that_is_kept_stays_as_it_was_while_the_loop_goes_on(log, step):
    for start in range(0, 500, 10):
        log.append_batch([b"%d" % number for number in range(start, start + 10)])
    kept = [entry for entry in log if entry.offset % step == 0]
    assert [(it.offset, int(it.value)) for it in kept] == [(n, n) for n in range(0, 500, step)]


@pytest.mark.parametrize("finish", [list, lambda reader: reader.next_values()])
def test_a_reader_keeps_no_segment_that_it_has_left(log, finish):
    def deleted():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(log.path) in line and ".log (deleted)" in line]

    for _ in range(10):
        log.append(bytes(900))
    reader = log.read()
    held = next(reader)
    finish(reader)
    log.trim_before(9)
    eventually(deleted)
    del held
    eventually(lambda: not deleted())


def test_every_part_of_an_entry_comes_back(either):
    time = datetime(2026, 1, 31, 8, 0, 0, 123000, tzinfo=UTC)
    assert either.append(b"", key=b"k", headers={"é": b"1"}, timestamp=time) == 0
    pairs = [(b"\xff", b"a"), (b"\xff", b"b")]
    assert either.append_batch([Record(None, key=b"k", headers=pairs), b"x"]) == range(1, 3)
    first, tombstone, plain = either
    assert (first.value, first.key, first.headers, first.time) == (b"", b"k", {"é": b"1"}, time)
    assert (tombstone.value, tombstone.header_items) == (None, pairs)
    assert (plain, plain.key, repr(plain)) == (
        either[2],
        None,
        "Entry(offset=2, key=None, value=b'x')",
    )
    assert either.offset_at(time + timedelta(milliseconds=1)) in (1, 3)
    either.append_batch([first])
    assert (either[3].headers, either[3].timestamp) == (first.headers, first.timestamp)


def test_an_entry_can_be_built_copied_and_pickled(log):
    parts = {"key": b"k", "headers": [(b"\xff", b"a"), (b"\xff", b"")], "timestamp": -(2**63)}
    log.append_batch([b"", Record(b"value", **parts), Record(None, key=b"")])
    for entry in log:
        protocols = range(pickle.HIGHEST_PROTOCOL + 1)
        twins = [pickle.loads(pickle.dumps(entry, protocol)) for protocol in protocols]
        assert {*twins, copy.copy(entry), copy.deepcopy(entry)} == {entry}
    assert tidelog.Entry(1, bytearray(b"value"), **parts) == log[1]
    built = tidelog.Entry(offset=2**63 - 2, value=bytes(17 << 20))
    assert (built.offset, built.key, built.headers, built.timestamp) == (2**63 - 2, None, {}, 0)
    assert log[log.append_batch([tidelog.Entry(9, b"x", timestamp=5)]).start].timestamp == 5
    nulls = pickle.loads(pickle.dumps(tidelog.Entry(0, None, headers={"h": None})))
    assert (nulls.value, nulls.header_items, nulls.headers) == (None, [(b"h", None)], {"h": b""})
    for arguments, raised, cause in [
        ((-1, b""), ValueError, "offset must be from 0"),
        ((2**63 - 1, b""), ValueError, "offset must be from 0"),
        ((0, "text"), TypeError, "encode"),
    ]:
        with pytest.raises(raised, match=cause):
            tidelog.Entry(*arguments)


def test_a_time_as_text_counts_its_offset_and_must_have_one(log):
    log.append(b"before", timestamp=datetime(2026, 1, 31, 2, 59, tzinfo=UTC))
    log.append(b"then", timestamp="2026-01-31T08:00:00.000+05:00")
    assert log[1].time == datetime(2026, 1, 31, 3, tzinfo=UTC)
    assert log.offset_at("2026-01-30 19:00-08:00") == 1
    for text in ["2026-01-31T08:00:00", "01/02/2026", "1769828400"]:
        with pytest.raises(ValueError, match="with its offset"):
            log.offset_at(text)


@pytest.mark.parametrize("name", ["127.0.0.1:7001", "tcp://127.0.0.1:7001"])
def test_an_address_with_a_missing_or_wrong_scheme_makes_no_directory(
    log, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    for call in [
        tidelog.open,
        tidelog.connect,
        tidelog.repair,
        log.backup,
        lambda name: tidelog.Node(name, listen="127.0.0.1:0"),
    ]:
        with pytest.raises(tidelog.InvalidInputError, match="tidelog://HOST:PORT"):
            call(name)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_any_buffer_is_stored_as_it_was_at_the_call(either):
    changing = bytearray(b"before")
    ticket = either.submit(changing)
    changing[:] = b"after, and longer"
    either.append_batch([memoryview(b"0123456789")[::3], array.array("H", [0x6162])])
    assert (ticket.wait(), ticket.offset) == (range(1), 0)
    assert values(either) == [b"before", b"0369", array.array("H", [0x6162]).tobytes()]


@pytest.mark.parametrize(
    ("call", "raised", "cause"),
    [
        (lambda log: log.append("text"), TypeError, r"not str: call \.encode\(\)"),
        (lambda log: log.append(b"", key="k"), TypeError, "a key must be bytes"),
        (lambda log: log.append(5), TypeError, "not int"),
        (lambda log: log.append(None), ValueError, "needs a key"),
        (lambda log: log.append(b"", headers=5), TypeError, "headers must be a dict"),
        (lambda log: log.append(b"", timestamp=1.5), TypeError, "Unix milliseconds"),
        (lambda log: log.append(b"", producer=1), TypeError, "given together"),
        (lambda log: log.append(b"", timeout=-1), ValueError, "timeout must be zero or more"),
        (lambda log: log.append(bytes((16 << 20) + 1)), ValueError, "past the limit of 16777216"),
        (lambda log: log.append_batch([b"good", "bad"]), TypeError, "not str"),
        (lambda log: log.append_batch(b"one value"), TypeError, "use append"),
        (lambda log: log.append_batch(iter(lambda: bytes(1 << 20), None)), ValueError, "batch"),
        (lambda log: log.append(b"", if_next_offset=1), tidelog.ConflictError, "is 0, not 1"),
        (lambda log: log.read(-1), ValueError, "start must be from 0"),
        (lambda log: log.read(0, 1 << 70), ValueError, "stop must be from 0"),
        (lambda log: log.read("0"), TypeError, "start must be an int"),
        (lambda log: log[0], IndexError, "offset 0 holds no entry"),
        (lambda log: log[-1], IndexError, "offset -1"),
        (lambda log: log[1 << 70], IndexError, "holds no entry"),
        (lambda log: log.cursor(""), ValueError, "1 to 80 bytes"),
    ],
)
def test_bad_input_raises_what_python_would_and_stores_nothing(either, call, raised, cause):
    with pytest.raises(raised, match=cause):
        call(either)
    assert either.append(b"next") == 0


def test_bad_options_and_paths_make_no_log(tmp_path):
    with pytest.raises(TypeError, match="segment_size"):
        tidelog.open(tmp_path / "a", segment_size=1)
    with pytest.raises(ValueError, match="sync_mode"):
        tidelog.open(tmp_path / "a", sync_mode="never")
    with pytest.raises(FileNotFoundError, match="holds no log"):
        tidelog.open(tmp_path / "a", readonly=True)
    with pytest.raises(ValueError, match="no setting"):
        tidelog.Node(tmp_path / "a", listen="127.0.0.1:0", segment_size=1)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file") as raised:
        tidelog.open(tmp_path / "file")
    assert raised.value.errno == errno.ENOTDIR


def test_a_numbered_append_is_stored_once(either):
    assert [either.append(b"a", producer=7, sequence=0) for _ in range(2)] == [0, 0]
    assert (either.last_sequence(7), either.last_sequence(8), either.next_offset) == (0, None, 1)


def test_cursors_move_only_from_where_they_are_expected(either):
    either.append_batch([b"a", b"b"])
    cursor = either.cursor("mailer")
    cursor.commit(1, expected=None)
    with pytest.raises(tidelog.ConflictError):
        cursor.commit(2, expected=0)
    assert (cursor.offset, either.cursors()) == (1, {"mailer": 1})
    cursor.delete()
    assert cursor.offset is None


def test_a_trimmed_offset_is_gone_and_the_error_survives_pickling(either):
    either.append_batch([b"a", b"b", b"c"])
    either.trim_before(2)
    with pytest.raises(tidelog.GoneError) as raised:
        list(either.read(1))
    assert pickle.loads(pickle.dumps(raised.value)).first_offset == either.first_offset == 2
    assert either.stats().segments[-1].next_offset == either.high_watermark == 3


def test_following_stops_after_its_timeout_and_can_go_on(either):
    reader = either.read(follow=True, timeout=timedelta(milliseconds=10))
    assert list(reader) == []
    either.append(b"a")
    eventually(lambda: values(reader) == [b"a"])
    assert reader.next_offset == 1


def test_checkpoints_take_bytes_or_a_file(log):
    log.append(b"a")
    assert log.latest_checkpoint() is None
    log.checkpoint(b"state", offset=0)
    assert (log.latest_checkpoint().offset, log.latest_checkpoint().read()) == (0, b"state")
    state = bytes(range(256)) * 9000
    log.checkpoint(io.BytesIO(state), offset=1)
    with pytest.raises(TypeError, match="not str"):
        log.checkpoint(io.StringIO("text"), offset=1)
    with log.latest_checkpoint().open() as file:
        assert file.read(3) + file.read() == state


def test_cleaning_happens_only_when_asked(tmp_path):
    with tidelog.open(tmp_path, segment_bytes=200, tombstone_grace=0) as log:
        for value in [b"1", b"2", b"3", None]:
            log.append_batch([Record(value, key=b"k"), b"keyless"])
        assert len(list(log)) == 8
        log.compact()
        assert [entry.offset for entry in log] == [1, 3, 5, 7]
        log.retain(max_age=0)
        assert log.first_offset == 8
    with tidelog.open(tmp_path, segment_bytes=200, max_bytes=400) as log:
        for _ in range(9):
            log.append(bytes(100))
        eventually(lambda: log.first_offset > 12)


def test_manual_sync_shows_entries_once_they_are_synced(tmp_path):
    with tidelog.open(tmp_path, sync_mode="manual") as log:
        log.append(b"a")
        assert (values(log), values(log.read(uncommitted=True))) == ([], [b"a"])
        log.sync_to(0)
        with pytest.raises(tidelog.LockedError):
            tidelog.open(tmp_path, lock_timeout=0.06)
        with tidelog.open(tmp_path, readonly=True) as follower:
            assert values(follower) == [b"a"]
            with pytest.raises(PermissionError):
                follower.append(b"b")


def test_damage_is_raised_logged_and_repaired(tmp_path, caplog):
    with tidelog.open(tmp_path / "log") as log:
        log.append_batch([b"a", b"b"])
        assert log.backup(tmp_path / "copy") == range(2)
        segment = tmp_path / "log" / log.stats().segments[0].file
    segment.write_bytes(segment.read_bytes()[:-1] + b"X")
    with tidelog.open(tmp_path / "log") as log:
        reader = log.read(1)
        for _ in range(2):
            with pytest.raises(tidelog.DamagedError) as raised:
                next(reader)
        assert (raised.value.file, raised.value.offsets) == (str(segment), range(1, 2))
        assert not log.verify()
    eventually(lambda: any(segment.name in message for message in caplog.messages))
    assert ("tidelog.store", logging.ERROR) in [record[:2] for record in caplog.record_tuples]
    with tidelog.open(tmp_path / "copy", readonly=True) as copy:
        assert tidelog.repair(tmp_path / "log", copy).lost == []
    with tidelog.open(tmp_path / "log") as log:
        assert log.verify().entries == 2


def test_a_refused_write_is_an_os_error_with_its_errno(tmp_path):
    script = """
        import resource, tidelog
        log = tidelog.open("log")
        log.append(b"kept")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            log.append(bytes(2 << 20))
        except OSError as error:
            print(error.errno, isinstance(error, tidelog.Error), log.append(b"more"))
    """
    assert run_script(script, tmp_path) == f"{errno.EFBIG} True 1\n"


def test_a_clusters_url_does_not_become_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"use tidelog\.connect"):
        tidelog.open("tidelog://127.0.0.1:7001")
    assert not list(tmp_path.iterdir())


def test_next_values_gives_what_iterating_would_and_keeps_the_place(tmp_path):
    with tidelog.open(tmp_path) as log:
        log.append_batch([b"a", b"", b"c"])
        log.append(None, key=b"k")
        log.append_batch([bytes(3 << 20)] * 3)
        reader = log.read()
        assert (reader.next_values(2), reader.next_offset) == ([b"a", b""], 2)
        assert next(reader).value == b"c"
        assert reader.next_values() == [None, bytes(3 << 20), bytes(3 << 20)]
        assert [len(reader.next_values()) for _ in range(2)] == [1, 0]
        with pytest.raises(ValueError, match="at least 1"):
            reader.next_values(0)


def test_next_values_stops_before_damage_and_then_raises_it(tmp_path):
    with tidelog.open(tmp_path) as log:
        log.append_batch([b"first", b"second", b"third"])
    (segment,) = tmp_path.glob("*.log")
    segment.write_bytes(segment.read_bytes().replace(b"second", b"secund"))
    with tidelog.open(tmp_path) as log:
        reader = log.read()
        assert reader.next_values() == [b"first"]
        with pytest.raises(tidelog.DamagedError):
            reader.next_values()


def test_repair_says_when_a_trimmed_log_has_lost_its_last_checkpoint(tmp_path):
    with tidelog.open(tmp_path) as log:
        log.append_batch([b"a", b"b", b"c"])
        log.checkpoint(b"state", offset=2)
        log.trim_before(2)
    next(tmp_path.glob("*.checkpoint")).write_bytes(b"damage")
    repaired = tidelog.repair(tmp_path, accept_loss=True)
    assert (repaired.lost, repaired.lost_checkpoints, repaired.state_lost_below) == ([], [2], 2)
