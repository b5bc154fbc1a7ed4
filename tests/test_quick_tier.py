"""What `make test-quick` leaves out, and that it starts no server."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.needs import PROJECT

MODULE = """
import subprocess, pytest
from tests.support import needs
from tests.support.watcher import JOULEBOOK, Watcher

def test_tool(): needs.program("bash")
def test_new_server(): needs.program("a-server-of-the-future")
def test_watcher(tmp_path): Watcher(tmp_path).start()
def test_undeclared(): subprocess.run([*JOULEBOOK, "serve", "--help"])

@pytest.mark.slow
def test_slow(): pass

@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("case", "ab")
def test_cases(case): pass
"""


@pytest.mark.slow
def test_servers_and_slow_tests_are_skipped_and_an_undeclared_server_fails(tmp_path):
    (tmp_path / "test_some.py").write_text(MODULE)
    words = [sys.executable, "-m", "pytest", "-p", "tests.support.quick", "--quick", "--verbose"]
    environment = {**os.environ, "PYTHONPATH": str(PROJECT), "CI": "true"}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert dict(re.findall(r"^test_some.py::test_(\S+) ([A-Z]+)", done.stdout, re.MULTILINE)) == {
        "tool": "PASSED",
        "new_server": "SKIPPED",
        "watcher": "SKIPPED",
        "undeclared": "FAILED",
        "slow": "SKIPPED",
        "cases[a]": "PASSED",
        "cases[b]": "SKIPPED",
    }, done.stdout
    assert "the quick tier starts no server" in done.stdout
