import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import tidelog

ROOT = Path(__file__).parents[2]
# Long enough for any machine. No passing test waits this long.
PATIENCE = 120


@pytest.fixture
def log(tmp_path):
    with tidelog.open(tmp_path / "log", segment_bytes=2000) as log:
        yield log


@pytest.fixture
def node(tmp_path):
    with tidelog.Node(tmp_path / "node", listen="127.0.0.1:0") as node:
        yield node


@pytest.fixture(params=["local", "cluster"])
def either(request):
    """A local log, then a client: what they share must behave alike."""
    if request.param == "local":
        yield request.getfixturevalue("log")
    else:
        with tidelog.connect(request.getfixturevalue("node").url) as client:
            yield client


def start_script(source, cwd):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, stdout=pipe, stderr=pipe, text=True)


def run_script(source, cwd, timeout=PATIENCE):
    """Runs a program that must end cleanly and quietly, and returns its output."""
    with start_script(source, cwd) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert (process.returncode, err) == (0, "")
    return out


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
