"""The examples, the manual's samples, and the command that comes with the package."""

import json
import re
import subprocess
import sys

import pytest
from conftest import PATIENCE, ROOT, run_script

import tidelog

PAGES = [
    "README.md",
    *(f"docs/{it}.md" for it in ["python", "compression", "topics", "groups", "kafka", "bucket"]),
]
SAMPLES = [
    pytest.param(sample, id=f"{page} {number}")
    for page in PAGES
    for number, sample in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
]


def python(*arguments, input=b""):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done
    return done.stdout


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_manuals_samples_run(sample, tmp_path):
    run_script(sample, tmp_path)
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize("example", ["job_queue", "failover"])
def test_the_examples_end_with_each_entry_once(example):
    assert b"each once" in python(ROOT / f"examples/python/{example}.py")


def test_the_command_and_python_read_what_the_other_wrote(tmp_path):
    record = {
        "offset": 0,
        "timestamp": 5,
        "key": "k",
        "value_base64": "/w==",
        "headers": {"h": "v"},
    }
    python(
        "-m", "tidelog", "append", tmp_path, "--format", "json", input=json.dumps(record).encode()
    )
    with tidelog.open(tmp_path) as log:
        entry = log[0]
        assert (entry.timestamp, entry.key, entry.value, entry.headers) == (
            5,
            b"k",
            b"\xff",
            {"h": b"v"},
        )
        log.append(b"\xff", key=b"k", headers={"h": b"v"}, timestamp=5)
    printed = python("-m", "tidelog", "cat", tmp_path, "--format", "json").splitlines()
    assert [json.loads(line) for line in printed] == [record, record | {"offset": 1}]


def test_tls_comes_from_keywords_then_a_file_then_the_environment(tmp_path, monkeypatch):
    recipe = re.search(r"```sh\n(key=.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    subprocess.run(["sh", "-ec", recipe], check=True)
    (tmp_path / "node.toml").write_text("tls_cert = 'node.pem'\ntls_key = 'node.key'")
    for name, file in [("CA", "ca.pem"), ("CERT", "app.pem"), ("KEY", "app.key")]:
        monkeypatch.setenv(f"TIDELOG_TLS_{name}", file)
    with tidelog.Node("data", listen="127.0.0.1:0", config="node.toml") as node:
        with tidelog.connect(node.url) as app:
            assert app.append(b"secret") == 0
            with pytest.raises(ValueError, match="tidelog:admin"):
                app.trim_before(0)
        with tidelog.connect(node.url, tls_cert="admin.pem", tls_key="admin.key") as admin:
            admin.trim_before(0)
