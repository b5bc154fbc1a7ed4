"""What .ci/run relies on: across its two runs, each test runs once."""

import os
import subprocess
import sys

import pytest

from tests.support.needs import PROJECT

MODULES = {
    "test_mixed.py": """
import os, pytest
ROOT = os.environ["LANE"] == "root"

@pytest.fixture(scope="module")
def lab():
    if not ROOT:
        pytest.skip("needs root")

def test_plain(): print("plain", os.environ["LANE"], file=open("ran", "a"))

@pytest.mark.parametrize("name", ["a b", "c::\\n"])
def test_lab(lab, name): print("lab", os.environ["LANE"], file=open("ran", "a"))
""",
    "test_whole.py": """
import os, pytest
if os.environ["LANE"] != "root":
    pytest.skip("needs root", allow_module_level=True)

def test_whole(): print("whole", os.environ["LANE"], file=open("ran", "a"))
""",
}


def run(folder, lane, flag):
    words = [sys.executable, "-m", "pytest", "-p", "tests.support.lanes", "-n2", "--dist=loadfile", f"{flag}=skipped"]
    environment = {**os.environ, "LANE": lane, "PYTHONPATH": str(PROJECT)}
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_second_run_takes_exactly_what_the_first_skipped_and_fails_if_one_is_gone(tmp_path):
    for name, text in MODULES.items():
        (tmp_path / name).write_text(text)
    assert run(tmp_path, "user", "--write-skipped").returncode == 0
    assert run(tmp_path, "root", "--only-skipped").returncode == 0
    assert sorted((tmp_path / "ran").read_text().splitlines()) == ["lab root", "lab root", "plain user", "whole root"]

    (tmp_path / "test_mixed.py").write_text(MODULES["test_mixed.py"].replace("a b", "renamed"))
    done = run(tmp_path, "root", "--only-skipped")
    assert (done.returncode, "test_lab[a b]" in done.stdout) == (1, True), done.stdout
