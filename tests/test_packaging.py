import json
import subprocess
import sys

import pytest

from tests.support.needs import PROJECT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `joulebook` command of a base install from a built wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    pip = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, *pip, "wheel", "--no-deps", "-w", folder, PROJECT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (wheel,) = folder.glob("*.whl")
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, *pip, "--python", python, "install", "--no-compile", wheel], check=True)

    def run(*words):
        command = [folder / "venv/bin/joulebook", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

    return run


def test_the_wheel_reports_outside_the_checkout(installed):
    words = ["report", PROJECT / "examples/jobs.txt", "--config", PROJECT / "examples/config.toml", "--format"]
    report = json.loads(installed(*words, "json").stdout)
    assert "cpu-underuse" in {finding["rule"] for job in report["jobs"] for finding in job["findings"]}
    assert "<svg" in installed(*words, "html").stdout


def test_the_wheel_runs_a_command(installed):
    done = installed("run", "--format", "json", "--", "sh", "-c", "exit 3")
    assert (done.returncode, json.loads(done.stderr)["jobs"][0]["state"]) == (3, "FAILED")


def test_the_base_install_completes_every_command(installed):
    done = installed("completion", "bash")
    assert (done.returncode, "--listen" in done.stdout) == (0, True)


@pytest.mark.parametrize("words", [["serve"], ["import", PROJECT / "examples/jobs.txt"]], ids=["serve", "import"])
def test_the_base_install_names_the_extra_that_a_command_needs(installed, words):
    done = installed(*words, "--db", "site.db")
    assert done.returncode == 1
    assert "[server]" in done.stderr
    assert "Traceback" not in done.stderr
