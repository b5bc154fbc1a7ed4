from collections import Counter
from math import inf
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulebook.cli.main import main
from joulebook.core.errors import JoulebookError
from joulebook.core.settings.collector import Distribute
from joulebook.managers.slurm.distribute.commands import Cluster, read_associations, read_partitions, read_qos
from joulebook.managers.slurm.distribute.distributor import MAX_SILENT_POLLS, Distributor
from joulebook.managers.slurm.distribute.round import Offerings, Round, Route, choose_routes

TREE = "root|\nscience|root\nphysics|science\narts|root"
OWN = "arts||normal|||||\nphysics||normal,short,urgent|||||"
QOS = "normal|||||||\nshort|00:10:00||||||\nurgent||normal|||||"


def rows(text):
    return [line.split("|") for line in text.splitlines()]


def offerings(*partitions, own=OWN, qos=QOS, preempt=False):
    shown = [dict(word.split("=") for word in f"PartitionName={line}".split()) for line in partitions]
    return Offerings(
        partitions=read_partitions(shown, tiers_preempt=preempt, is_root=False),
        associations=None if own is None else read_associations(rows(own), "physics", rows(TREE)),
        qos=read_qos(rows(qos), qos_preempt=True),
        groups=("staff",),
    )


def best(found, **options):
    return next(iter(choose_routes(found, Distribute(**options)).by_node.get("n1", [])), None)


def test_partitions_with_many_nodes_and_then_short_limits_come_first():
    found = offerings(
        "small Nodes=n1 MaxTime=00:30:00",
        "long Nodes=n[1-9] MaxTime=UNLIMITED",
        "day Nodes=n[1-9] MaxTime=1-00:00:00",
        "debug Nodes=n[1-20] MaxTime=00:05:00",
        "empty Nodes=(null)",
        own=None,
    )
    assert choose_routes(found, Distribute()).by_node["n1"] == [
        *(Route(name, None, None, 900, 16) for name in ("day", "long", "small")),
        Route("debug", None, None, 240, 5),
    ]
    assert best(found, visit_s=60) == Route("debug", None, None, 60, 2)
    assert best(found, partitions=("small",)).partition == "small"


@pytest.mark.parametrize(
    ("rule", "options", "chosen"),
    [
        ("AllowAccounts=ALL AllowQos=ALL", {}, ("physics", "normal", 900)),
        ("AllowAccounts=arts", {}, ("arts", "normal", 900)),
        ("AllowAccounts=science", {}, ("physics", "normal", 900)),
        ("DenyAccounts=science", {}, ("arts", "normal", 900)),
        ("DenyQos=normal", {}, ("physics", "short", 540)),
        ("QoS=short", {}, ("physics", "normal", 540)),
        ("MaxTime=00:01:00", {}, ("physics", "normal", 30)),
        ("AllowGroups=staff,other", {"accounts": ("arts", "physics")}, ("arts", "normal", 900)),
        ("", {"qos": ("short",)}, ("physics", "short", 540)),
        ("", {"accounts": ("unknown",)}, None),
        ("AllowQos=urgent", {}, None),
        ("AllowAccounts=other", {}, None),
        ("AllowGroups=other", {}, None),
        *((rule, {}, None) for rule in ("State=DRAIN", "MinNodes=2", "RootOnly=YES", "ReqResv=YES")),
        *((rule, {}, None) for rule in ("OverSubscribe=EXCLUSIVE", "ExclusiveUser=YES")),
        *((f"OverSubscribe=NO Exclusive={kind}", {}, None) for kind in ("NODE", "USER", "TOPO")),
        ("OverSubscribe=NO Exclusive=NO", {}, ("physics", "normal", 900)),
    ],
)
def test_the_account_and_qos_fit_the_partition(rule, options, chosen):
    route = best(offerings(f"main Nodes=n1 {rule}"), **options)
    assert (route and (route.account, route.qos, route.visit_s)) == chosen


def test_an_association_for_the_partition_replaces_the_general_one():
    own = OWN + "\nphysics|gpu|normal|||0||\narts|elsewhere|short|||||"
    assert best(offerings("gpu Nodes=n1", own=own)) == Route("gpu", "arts", "normal", 900, 16)
    assert best(offerings("main Nodes=n1", own=own)).account == "physics"


def test_a_qos_that_admits_no_small_job_is_closed():
    text = "gpu||||gres/gpu=1|||\nspent|||||||0\nbooked|||RequiresReservation||||\nsmall||||cpu=1|||"
    limits = {name: qos.limit_s for name, qos in read_qos(rows(text), qos_preempt=False).items()}
    assert limits == {"gpu": 0, "spent": 0, "booked": 0, "small": inf}


def test_a_collector_never_goes_where_it_could_preempt_a_job():
    partitions = ("high Nodes=n[1-9] PriorityTier=5 PreemptMode=OFF", "low Nodes=n1 PriorityTier=1 PreemptMode=REQUEUE")
    assert best(offerings(*partitions, preempt=True)).partition == "low"
    assert best(offerings(*partitions)).partition == "high"


def offer(current):
    for visit in current.queue[: current.room()]:
        current.offered(visit, visit.node, 0)
    return [visit.node for visit in current.live]


def test_twice_as_many_are_offered_busiest_first_and_the_surplus_is_taken_back():
    current = Round(Distribute(at_once=2))
    current.see_busy_nodes({"a": 1, "b": 5, "c": 4, "d": 3, "e": 2})
    assert [offer(current) for _ in range(3)] == [["b", "c"], ["b", "c", "d", "e"], ["b", "c", "d", "e"]]
    waiting, running = ("waiting", "Resources"), ("running", "")
    assert current.see_jobs({"b": waiting, "c": waiting, "d": waiting, "e": running}, 1) == ["d"]
    assert current.see_jobs({"b": running, "c": running, "e": running}, 2) == ["c"]
    assert offer(current) == ["b", "e"]
    assert [(visit.node, visit.tries) for visit in current.queue] == [("c", 0), ("d", 0), ("a", 0)]
    current.see_busy_nodes({"a": 1, "c": 4, "f": 9})
    assert [visit.node for visit in current.queue] == ["f", "c", "a"]


class SimulatedCluster:
    """A job starts once it has waited as many polls as `delays` says for its node, and runs for two."""

    def __init__(self, delays, *, end="sampled", refused=(), silent=()):
        self.delays, self.end, self.refused, self.silent = delays, end, refused, silent
        self.polls, self.jobs, self.submitted, self.most_kept = 0, {}, [], 0

    def offerings(self):
        return offerings("first Nodes=n[0-20]", "second Nodes=n[0-19]", own=None)

    def busy_nodes(self):
        return dict.fromkeys(self.delays, 1)

    def submit(self, node, route, command, log_path):
        if route.partition in self.refused:
            raise JoulebookError("refused by the site's script")
        self.submitted.append(node)
        self.jobs[str(len(self.submitted))] = self.polls + self.delays[node]
        return str(len(self.submitted))

    def states(self, job_ids):
        if self.polls in self.silent:
            raise JoulebookError("the controller is away")
        ages = {job: self.polls - start for job, start in self.jobs.items()}
        self.jobs = {job: start for job, start in self.jobs.items() if ages[job] <= 2}
        return {job: ("waiting" if age <= 0 else "running" if age <= 2 else self.end, "") for job, age in ages.items()}

    def cancel(self, job_ids):
        for job in job_ids:
            del self.jobs[job]
        self.most_kept = max(self.most_kept, sum(start < self.polls for start in self.jobs.values()))

    def cancel_all(self):
        self.jobs.clear()

    def wait(self, wait_s):
        self.polls += wait_s > 0
        assert self.polls < 2000
        return False

    def distribute(self, rounds=1, **options):
        options = Distribute(wait_s=5, **options)
        return Distributor(self, options, lambda *_: [], Path("logs"), self.wait, lambda: self.polls).run(rounds)


@given(st.lists(st.sampled_from([0, 0, 1, 3, inf]), max_size=20), st.integers(1, 4))
def test_every_node_is_sampled_or_has_all_its_tries_and_no_more_than_n_stay_running(delays, at_once):
    cluster = SimulatedCluster({f"n{number}": delay for number, delay in enumerate(delays)})
    visits = cluster.distribute(at_once=at_once)
    assert {visit.node: (visit.sampled, visit.tries) for visit in visits} == {
        node: (False, 3) if delay == inf else (True, 0) for node, delay in cluster.delays.items()
    }
    assert cluster.most_kept <= at_once


def test_each_round_visits_each_node_by_a_route_that_is_accepted():
    cluster = SimulatedCluster({"n1": 0, "n2": 0, "n20": 0, "outside": 0}, refused=["first"])
    problems = {visit.node: visit.problem for visit in cluster.distribute(rounds=3)}
    assert Counter(cluster.submitted) == {"n1": 3, "n2": 3}
    assert ("site's script" in problems["n20"], "no partition" in problems["outside"]) == (True, True)


def test_a_short_silence_of_the_controller_is_outlasted_and_a_long_one_leaves_no_job():
    assert SimulatedCluster({"n1": 0}, silent=range(5)).distribute()[0].sampled
    cluster = SimulatedCluster({"n1": 0}, silent=range(MAX_SILENT_POLLS + 5))
    with pytest.raises(JoulebookError, match="away"):
        cluster.distribute()
    assert (cluster.submitted, cluster.jobs) == (["n1"], {})


def test_collectors_that_all_fail_end_the_run_early():
    cluster = SimulatedCluster({f"n{number}": 0 for number in range(20)}, end="failed")
    with pytest.raises(JoulebookError, match="collectors all failed"):
        cluster.distribute(rounds=None)
    assert len(cluster.submitted) == 8


def test_a_site_sets_the_tries_and_the_waits():
    cluster, waits_s = SimulatedCluster({"n1": inf}), set()
    pass_a_poll = cluster.wait
    cluster.wait = lambda wait_s: waits_s.add(wait_s) or pass_a_poll(wait_s)
    cluster.distribute(rounds=2, tries=5, poll_s=7, pause_s=11)
    assert (len(cluster.submitted), waits_s) == (10, {0, 7, 11})


def test_a_visit_is_submitted_with_the_sites_memory_flags_and_command(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/words\nexit 1\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Cluster, "offerings", lambda _: offerings("main Nodes=n1", own=None))
    monkeypatch.setattr(Cluster, "busy_nodes", lambda _: {"n1": 1})
    monkeypatch.setattr(Cluster, "cancel_all", lambda _: None)
    table = 'tries = 1\nmemory_mib = 64\nsbatch_flags = ["--nice=9"]\ncommand = ["/opt/jb", "-q"]'
    (config := tmp_path / "site.toml").write_text(f"[distribute]\n{table}")
    assert main(["distribute", "--config", str(config), "--output", str(tmp_path), "--rounds", "1"]) == 1
    words = (tmp_path / "words").read_text().splitlines()
    assert {"--mem=64M", "--nice=9"} < set(words) and words[-1].startswith("--wrap=exec /opt/jb -q collect ")


def test_only_the_nodes_that_are_named_are_visited():
    cluster = SimulatedCluster({"n1": 0, "n2": 0, "n3": 0})
    cluster.distribute(nodes="n[2-3]")
    assert sorted(cluster.submitted) == ["n2", "n3"]
