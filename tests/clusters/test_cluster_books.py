"""Two clusters with the same job ids and node names, from files and in a database."""

import json
from argparse import Namespace
from email import message_from_bytes, policy
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.cli import replay as replay_sources
from joulebook.cli.progress import Progress
from joulebook.core.jobs import Job, JobKey, JobQuery, Listing
from joulebook.core.settings import load_settings
from joulebook.reports.alerts import cancelled_letter

SETTINGS = """
[site]
timezone = "UTC"
[manager]
kind = "none"
[cost]
currency = "EUR"

[[clusters]]
name = "north"
pue = 1.1
carbon = { intensity = 20 }
cost = { price_per_kwh = 0.1 }
hardware = [{ nodes = "n[1-2]", cores = 4, memory_gb = 16, idle_watts = 100, max_watts = 400 }]

[[clusters]]
name = "south"
pue = 1.5
carbon = { intensity = 400 }
cost = { price_per_kwh = 0.3 }
hardware = [{ nodes = "n[1-3]", cores = 4, memory_gb = 16, idle_watts = 200, max_watts = 800 }]
"""
HEADER = "JobID|User|Account|State|Submit|Start|End|Elapsed|NodeList|AllocCPUS|TotalCPU|ReqMem|ConsumedEnergyRaw"
START = "2026-03-02T10:00:00"
ROW = f"7|alice|physics|COMPLETED|{START}|{START}|" + "2026-03-02T{}:00:00|0{}:00:00|n1|4|0{}:00:00|16G|{}"
FIGURES = ("energy_j", "facility_energy_j", "co2e_g", "cost")
# An hour at 400 W, and two hours at 800 W.
BY_HAND = {"north": [1.44e6, 1.584e6, 8.8, 0.044], "south": [5.76e6, 8.64e6, 960, 0.72]}
MARCH = ("--since=2026-03-01", "--until=2026-04-01")


@pytest.fixture
def run(joulebook, tmp_path):
    (tmp_path / "site.toml").write_text(SETTINGS)
    north, south = ROW.format(11, 1, 4, ""), ROW.format(12, 2, 8, "")
    (tmp_path / "north.txt").write_text(f"{HEADER}\n{north}\n")
    (tmp_path / "south.txt").write_text(f"{HEADER}\n{south}\n")
    (tmp_path / "both.txt").write_text(f"{HEADER}|Cluster\n{north}|north\n{south}|south\n")

    def run(*words, status=0):
        words = [tmp_path / word if word.endswith((".txt", ".db")) else word for word in words]
        done = joulebook(*words, "--config", tmp_path / "site.toml")
        assert done.returncode == status, done.stderr
        return done.stderr if status else json.loads(done.stdout) if "--format=json" in words else done.stdout

    return run


def figures(document):
    return {job["cluster"]: pytest.approx([job[name] for name in FIGURES]) for job in document["jobs"]}


def test_a_report_on_files_uses_each_jobs_own_cluster(run):
    both = run("report", "both.txt", "--format=json")
    assert figures(both) == BY_HAND
    assert not [sentence for sentence in both["assumptions"] if "PUE" in sentence or "world" in sentence]
    assert figures(run("report", "south.txt", "--cluster=south", "--format=json")) == {"south": BY_HAND["south"]}
    assert figures(run("report", "both.txt", "--cluster=north", "--format=json")) == {"north": BY_HAND["north"]}
    assert [line.split(",")[0] for line in run("report", "both.txt", "--by=cluster", "--format=csv").split()[1:]] == [
        "south",
        "north",
    ]


def test_a_listing_without_a_cluster_is_not_imported_until_one_is_named(run, tmp_path):
    assert "Give --cluster, one of: north, south" in run("import", "north.txt", "--db", "b.db", status=2)
    assert "there is no cluster west" in run("import", "north.txt", "--db", "b.db", "--cluster=west", status=2)
    assert not (tmp_path / "b.db").exists()


@pytest.mark.slow
def test_the_books_keep_the_clusters_apart(run, tmp_path):
    db = ("--db", "b.db")
    for name in BY_HAND:
        run("import", f"{name}.txt", f"--cluster={name}", *db)
    assert figures(run("report", *db, "--format=json")) == BY_HAND
    south = run("report", *db, "--cluster=south", "--format=json")
    assert figures(south) == {"south": BY_HAND["south"]}
    assert "north" not in json.dumps(south)

    run("budget", "set", "physics", "--kwh=10", *MARCH, *db)
    run("budget", "set", "physics", "--kwh=1", "--cluster=south", *MARCH, *db)
    run("budget", "set", "physics", "--kwh=1", "--cluster=north", "--since=2026-03-02T10:30", MARCH[1], *db)
    budgets = run("budget", "show", *db, "--format=json")["budgets"]
    assert {one["cluster"]: (one["used_kwh"], one["state"]) for one in budgets} == {
        None: (pytest.approx(2.84), "ok"),
        "south": (pytest.approx(2.4), "exhausted"),
        "north": (pytest.approx(0.22), "ok"),
    }
    assert "there is no cluster west" in run("budget", "set", "x", "--kwh=1", "--cluster=west", *MARCH, *db, status=2)
    run("budget", "delete", "physics", "--cluster=south", *db)
    assert {one["cluster"] for one in run("budget", "show", *db, "--format=json")["budgets"]} == {None, "north"}

    (tmp_path / "site.toml").write_text(SETTINGS.replace("pue = 1.5", "pue = 2"))
    changes = {
        (one["holder"], one["figure"]): (one["before"], one["after"])
        for one in run("recompute", *MARCH, *db, "--format=json")["changes"]
    }
    assert changes["jobs", "facility_j"] == pytest.approx((10.224e6, 13.104e6))
    # One idle node at 100 W for the north's hour, and two at 200 W for the south's two hours.
    assert changes["modelled idle", "energy_j"] == pytest.approx((3.24e6, 3.24e6))
    assert changes["modelled idle", "co2e_g"] == pytest.approx((0.11 * 20 + 1.2 * 400, 0.11 * 20 + 1.6 * 400))


@pytest.mark.slow
def test_a_meter_reading_is_not_shared_with_a_job_of_another_cluster(run, tmp_path):
    for name, joules in (("north", 1_000_000), ("south", 2_000_000)):
        (tmp_path / f"{name}.txt").write_text(f"{HEADER}\n{ROW.format(11, 1, 4, joules)}\n")
        run("import", f"{name}.txt", f"--cluster={name}", "--db", "b.db")
    found = run("report", "--db", "b.db", "--format=json")["jobs"]
    assert {job["cluster"]: job["facility_energy_j"] for job in found} == pytest.approx({"north": 1.1e6, "south": 3e6})


def test_an_estimate_is_for_one_cluster(run, joulebook, tmp_path):
    def estimate(*words):
        return joulebook(
            "estimate", "--config", tmp_path / "site.toml", *words, "--", "-N1", "-n4", "-t60", "--mem=16G"
        )

    assert "say which cluster" in estimate().stderr
    run("import", "both.txt", "--db", "b.db")
    for source in ((), ("--db", tmp_path / "b.db")):
        cases = json.loads(estimate("--cluster=south", "--format=json", *source).stdout)["cases"]
        (full,) = (case for case in cases if case["case"] == "full")
        assert [full[name] for name in FIGURES] == pytest.approx([2.88e6, 4.32e6, 480, 0.36])


@pytest.mark.slow
def test_mail_fair_share_and_replay_go_by_each_jobs_cluster(run, tmp_path):
    db = ("--db", "b.db")
    run("import", "both.txt", *db)
    run("mail", *db, *MARCH, "--user=alice,bob", f"--outbox={tmp_path / 'out'}")
    mail = message_from_bytes((tmp_path / "out" / "alice.eml").read_bytes(), policy=policy.default)
    text = mail.get_body(["plain"]).get_content()
    assert "2 kWh" in text and "969 g" in text
    assert [share["cluster"] for share in run("fairshare", *db, "--cluster=south", "--format=json")["shares"]] == [None]
    (tmp_path / "tree").write_text("Cluster|Account|User|ParentName|Share\nnorth|root|||1\nsouth|root|||1\n")
    (tmp_path / "site.toml").write_text(SETTINGS + '[fairshare]\ntree = "tree"\n')
    shares = run("fairshare", *db, "--cluster=south", "--format=json")["shares"]
    assert [share["cluster"] for share in shares] == ["south"]
    assert "say which cluster" in run("replay", *db, status=2)
    # Its one job, and the two idle nodes beside it at 200 W.
    for source in (db, ("both.txt",)):
        (replayed,) = run("replay", *source, "--cluster=south", "--policy=fcfs", "--format=json")["policies"]
        assert [replayed[name] for name in ("jobs", "peak_watts", "co2e_g")] == pytest.approx([1, 1200, 1440])


def test_replay_leaves_out_an_inner_job_that_names_its_parent_without_a_time(run, tmp_path):
    times = {"submit_s": 1_772_445_600, "start_s": 1_772_445_600, "end_s": 1_772_449_200, "elapsed_s": 3600}
    outer = Job(id="7", cluster="south", state="COMPLETED", nodes=1, cpus=4, **times)
    jobs = [outer, replace(outer, id="8", parent=JobKey("south", "7", None))]
    settings = load_settings(str(tmp_path / "site.toml")).for_cluster("south")
    arguments = Namespace(files=[str(tmp_path / "south.txt")], cluster=None, columns=[], dates=None, timezone=[])
    with patch.object(replay_sources, "read_listings", return_value=Listing(jobs)):
        history, _ = replay_sources.from_files(arguments, settings, JobQuery(), Assumptions(), Progress(""))
    assert [job.id for job in history.listing.jobs] == ["7"]


def test_an_alert_names_the_cluster_in_which_its_job_is(run, tmp_path):
    settings = load_settings(str(tmp_path / "site.toml"))
    letter = cancelled_letter([Job(id="7", cluster="south")], ["It was idle."], settings)
    assert letter.subject.startswith("Your job 7 on south was cancelled")


def test_tokens_are_listed_like_any_other_table_and_never_over_the_database(run, tmp_path):
    db = ("--db", "b.db")
    run("token", *db, "create", "--role=collector", "--cluster=south", "--expires=1h30m")
    assert "there is no cluster west" in run("token", "create", "--role=collector", "--cluster=west", *db, status=2)
    assert "would overwrite an input" in run("token", "list", *db, "-o", "b.db", status=2)
    run("token", "list", *db, "-o", str(tmp_path / "tokens.json"))
    (token,) = json.loads((tmp_path / "tokens.json").read_text())["tokens"]
    assert (token["role"], token["cluster"]) == ("collector", "south")
