import csv
import gzip
import json
import subprocess
import sys
import time
from importlib.metadata import entry_points

import pytest

from joulebook.cli.main import main
from joulebook.client import jobs as finding
from joulebook.client.files import nodes_of_listing
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Listing
from joulebook.core.nodes import NodeInfo
from tests.support.needs import PROJECT

JOBS = PROJECT / "examples/jobs.txt"
EXAMPLE = ("report", JOBS, "--config", PROJECT / "examples/config.toml")


class StandIn:
    """A manager with no jobs, which remembers what it was asked."""

    def __init__(self, nodes=None):
        self._nodes = nodes

    def jobs(self, query, options, *, all_users=False):
        self.asked = (query, all_users)
        return Listing([])

    def nodes(self):
        if self._nodes is None:
            raise JoulebookError("sinfo timed out")
        return self._nodes


def as_json(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_example_shows_every_finding_on_a_request(joulebook):
    report = as_json(joulebook(*EXAMPLE, "--format", "json", "--strict"))
    found = {finding["rule"] for job in report["jobs"] for finding in job["findings"]}
    rules = {point.name: point.load() for point in entry_points(group="joulebook.rules")}
    from_samples = {name for name, rule in rules.items() if hasattr(rule, "traits") and rule.traits.needs == "samples"}
    assert found == rules.keys() - from_samples - {"short-tasks", "repeated-failure", "interactive-idle"}
    assert report["totals"]["energy_j"] == pytest.approx(sum(job["energy_j"] for job in report["jobs"]))
    table = joulebook(*EXAMPLE).stdout
    assert "--cpus-per-task" in table
    assert max(map(len, table.splitlines())) <= 80


def test_the_documented_job_has_the_documented_figures(joulebook, tmp_path):
    settings = tmp_path / "config.toml"
    settings.write_text(
        "[site]\npue = 1.2\n[carbon]\nintensity = 250\n[[hardware]]\ncores = 64\nidle_watts = 200\nmax_watts = 840\n"
    )
    dump = b"812_3|COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|01:00:00|1|32|08:00:00\n"
    flags = ("--columns", "JobID,State,Start,End,Elapsed,NNodes,AllocCPUS,TotalCPU", "--config", settings)
    totals = as_json(joulebook("report", "-", *flags, "--format", "json", input=gzip.compress(dump)))["totals"]
    expected = {
        "cpu_hours": 32,
        "energy_j": 648e3,
        "facility_energy_j": 777.6e3,
        "wasted_energy_j": 270e3,
        "co2e_g": 54,
    }
    assert {name: totals[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("by", ["name", "array", "user", "account", "month"])
def test_groups_add_up_in_json_and_csv(joulebook, by):
    report = as_json(joulebook(*EXAMPLE, "--by", by, "--format", "json"))
    rows = csv.DictReader(joulebook(*EXAMPLE, "--by", by, "--format", "csv").stdout.splitlines())
    energies_j = {found["key"]: found["energy_j"] for found in report["groups"]}
    assert {row[by]: float(row["energy_j"]) for row in rows} == energies_j
    assert sum(energies_j.values()) == pytest.approx(report["totals"]["energy_j"])


def test_an_experiment_is_cited_with_its_failed_runs(joulebook):
    (paragraph,) = joulebook(*EXAMPLE, "--name", "pre*", "--cite").stdout.splitlines()
    assert "3 jobs (1 of which failed)" in paragraph


def test_one_job_is_shown_with_its_steps(joulebook):
    text = joulebook(*EXAMPLE, "--job", "48088").stdout
    assert all(part in text for part in ("finetune", "batch", "gpu-underuse", "Remedy"))


def test_an_empty_result_names_the_filter(joulebook):
    done = joulebook(*EXAMPLE, "--user", "nobody")
    assert (done.returncode, "none matches --user" in done.stdout) == (0, True)


@pytest.mark.slow
def test_strict_fails_after_reporting_the_rest(joulebook):
    dump = JOBS.read_text() + "49999|cut short\n"
    words = ("report", "-", *EXAMPLE[2:], "--format", "json")
    lax, strict = joulebook(*words, input=dump), joulebook(*words, "--strict", input=dump)
    assert (lax.returncode, strict.returncode, strict.stdout) == (0, 1, lax.stdout)
    assert [row["line"] for row in as_json(lax)["skipped"]] == [dump.count("\n")]


def test_dev_stdout_appends_to_the_shells_file(tmp_path):
    log = tmp_path / "log"
    log.write_text("before\n")
    with log.open("a") as stream:
        subprocess.run([sys.executable, "-m", "joulebook", *EXAMPLE, "-o", "/dev/stdout"], stdout=stream, check=True)
    assert log.read_text().startswith("before\n31 jobs")


@pytest.mark.parametrize("flags", [("--since", "soon"), ("--since", "2026-03-02", "--until", "2026-03-01")])
def test_bad_times_are_wrong_usage(joulebook, flags):
    assert joulebook(*EXAMPLE, *flags).returncode == 2


def test_the_manager_is_asked_for_thirty_days_unless_told_otherwise(monkeypatch, capsys):
    manager = StandIn()
    monkeypatch.setattr(finding, "local_manager", lambda settings: manager)
    assert main(["report", "--all-users"]) == 0
    query, all_users = manager.asked
    assert (query.since_s, all_users) == (pytest.approx(time.time() - 30 * 86400, abs=600), True)
    assert "last 30 days" in capsys.readouterr().out
    main(["report", "--job", "1,2"])
    assert (manager.asked[0].since_s, manager.asked[0].ids) == (None, ("1", "2"))


@pytest.mark.parametrize(("cluster", "names"), [("here", ["n1", "n9"]), (None, ["n1", "n9"]), ("elsewhere", [])])
def test_local_node_sizes_serve_only_their_own_cluster(cluster, names):
    listing = Listing([Job(id="1", cluster=cluster, node_list="n[1-2]")])
    manager = StandIn([NodeInfo("n1", "here"), NodeInfo("n9", "here")])
    assert [node.name for node in nodes_of_listing(listing, manager)] == names
    assert nodes_of_listing(listing, StandIn()) == []
