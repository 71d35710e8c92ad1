"""One log, through Python, C, Rust and the command line."""

import json
import os
import subprocess

from conftest import ROOT

import tidelog
from tidelog import Record

BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
RECORDS = [
    Record(b"\xff\x00", key=b"", headers=[(b"h", b"1"), (b"h", b"\xfe")], timestamp=-5),
    Record(None, key=b"k"),
    Record(b""),
    Record(bytes(100_000)),
]


def run(*command, input=b""):
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, check=True).stdout


def test_entries_are_the_same_after_passing_through_c_and_the_command(tmp_path):
    library = tmp_path / "libtidelog.so.0"
    library.symlink_to(BUILT / "libtidelog.so")
    source, include = ROOT / "log-py/tests/copy.c", ROOT / "log-ffi/include"
    run("cc", source, f"-I{include}", library, f"-Wl,-rpath,{tmp_path}", "-o", tmp_path / "copy")
    with tidelog.open(tmp_path / "python") as log:
        log.append_batch(RECORDS)
        written = list(log)

    run(tmp_path / "copy", tmp_path / "python", tmp_path / "c")
    printed = run(BUILT / "tidelog", "cat", tmp_path / "c", "--format", "json")
    assert json.loads(printed.splitlines()[0])["value_base64"] == "/wA="
    run(BUILT / "tidelog", "append", tmp_path / "command", "--format", "json", input=printed)
    for writer in ["c", "command"]:
        with tidelog.open(tmp_path / writer) as log:
            assert list(log) == written


def test_python_and_a_rust_program_share_a_log(tmp_path):
    with tidelog.open(tmp_path) as log:
        log.append(b"3.25", key=b"tea")
    assert run(BUILT / "examples/kv", tmp_path, "get", "tea") == b"3.25\n"
    run(BUILT / "examples/kv", tmp_path, "delete", "tea")
    with tidelog.open(tmp_path) as log:
        assert (log[1].key, log[1].value) == (b"tea", None)
