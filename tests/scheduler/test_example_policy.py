import csv
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from joulebook.core.errors import JoulebookError
from joulebook.core.settings.scheduler import Scheduler
from joulebook.scheduler.core import Chain
from joulebook.scheduler.policies.protocol import Policy
from tests.support.needs import PROJECT, missing
from tests.support.scheduling import decided, nodes, pending, simulated, traced

EXAMPLE = PROJECT / "examples" / "policy"
SETTINGS = """
[[hardware]]
nodes = "n[1-4]"
cores = 8
idle_watts = 100
max_watts = 900

[policies.heavy-jobs]
above_watts = 500
at_once = 1
"""


@pytest.mark.slow
def test_the_installed_example_is_found_reads_its_table_and_composes(tmp_path, joulebook):
    if find_spec("hatchling") is None:
        missing("hatchling is not installed")
    offline = ["--isolated", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", EXAMPLE], check=True
    )
    (tmp_path / "config.toml").write_text(SETTINGS)
    rows = [f"{n} 0 0 100 {cpus} 100 -1 {cpus} 100 -1 1 1 1 1 1 1 -1 -1\n" for n, cpus in enumerate([8, 8, 1], 1)]
    (tmp_path / "trace.swf").write_text("".join(rows))
    words = ["trace.swf", "--config", "config.toml", "--policy", "easy,heavy-jobs+fairshare", "--schedule", "out.csv"]
    done = joulebook("replay", *words, cwd=tmp_path, env={**os.environ, "PYTHONPATH": f"site{os.pathsep}{PROJECT}"})
    assert done.returncode == 0, done.stderr
    schedule = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    waits_s = {(row["policy"], row["id"]): float(row["start"]) - float(row["submit"]) for row in schedule}
    assert [waits_s["easy", job] for job in "123"] == [0, 0, 0]
    assert [waits_s["heavy-jobs+fairshare", job] for job in "123"] == [0, 100, 0]


def test_the_guide_shows_the_example_as_it_is():
    assert (EXAMPLE / "heavy_jobs.py").read_text() in (PROJECT / "docs" / "plug-ins.md").read_text()


class Broken(Policy, frozen=True):
    def order(self, plan):
        raise KeyError("oops")


class Reckless(Policy, frozen=True):
    def start(self, plan):
        for job in plan.queue:
            plan.start(job, "Why not?")


def test_a_policy_that_fails_is_named():
    with pytest.raises(JoulebookError, match="the policy mine failed: KeyError"):
        decided(Chain("mine", {"mine": Broken()}, Scheduler()), [pending("a")])


def test_a_policy_cannot_use_a_core_twice():
    with pytest.raises(JoulebookError, match="mine started job b twice, or without free cores"):
        simulated(Chain("mine", {"mine": Reckless()}, Scheduler()), [traced("a", cpus=4), traced("b")], [nodes(1)])
