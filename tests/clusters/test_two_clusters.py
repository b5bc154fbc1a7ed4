"""A real watcher follows a Flux and a Kubernetes cluster. Both have a node n1."""

import json
import os
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.managers.cases import kubernetes
from tests.support import flux
from tests.support.simulated_node import NODE, Work, counter, every, sampled
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

SETTINGS = """
[site]
timezone = "UTC"
[cost]
currency = "EUR"
[budgets]
when_exhausted = "hold"
[feedback]
mode = "apply"
every_s = 2
[admission]
every_s = 2

[[clusters]]
name = "north"
pue = 1.1
manager = {{ kind = "flux", labels_enforced = true, poll_s = 2, look_back_days = 0.02 }}
carbon = {{ intensity = 20 }}
cost = {{ price_per_kwh = 0.1 }}
feedback = {{ priority_file = "north.json" }}
hardware = [{{ cores = 4, memory_gb = 16, idle_watts = 100, max_watts = 400 }}]

[[clusters]]
name = "south"
pue = 1.5
manager = {{ kind = "kubernetes", labels_enforced = true, rest_url = "{url}", poll_s = 2, look_back_days = 0.02 }}
carbon = {{ intensity = 400 }}
cost = {{ price_per_kwh = 0.3 }}
feedback = {{ priority_file = "south.json" }}
hardware = [{{ cores = 4, memory_gb = 16, idle_watts = 200, max_watts = 800 }}]
"""
YEARS = {"since": "2026-01-01", "until": "2126-01-01"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    with pytest.MonkeyPatch.context() as patch, kubernetes.live(folder, patch) as south:
        north, env = flux.Instance(folder, patch), dict(os.environ)
        patch.undo()
        watcher = Watcher(folder, SETTINGS.format(url=south.settings.manager.rest_url), env=env)
        watcher.token()
        yield SimpleNamespace(watcher=watcher, north=north, south=south)
        if watcher.process:
            watcher.__exit__()


@pytest.fixture
def watcher(site, joulebook):
    """It starts with the budgets of bob's account, and of physics, used up."""
    if site.watcher.process is None:
        for account in ("physics", "biology"):
            run(joulebook, site.watcher, "budget", "set", account, "--kwh=0", *(f"--{k}={v}" for k, v in YEARS.items()))
        site.watcher.start()
    return site.watcher


def run(joulebook, watcher, *words):
    done = joulebook(*words, "--config", watcher.config, "--db", watcher.db)
    assert done.returncode == 0, done.stderr
    return done.stdout


def jobs(watcher, **query):
    return watcher.get("/api/v1/jobs", params=query).json()["jobs"]


def gate_entries(joulebook, watcher):
    return json.loads(run(joulebook, watcher, "feedback", "--journal", "--lever=gate", "--format=json"))["journal"]


def blocks(watts, cluster):
    """A quarter of an hour in which job 7 holds the whole node."""
    return sampled(every(30, 900), [counter("node", watts)], [Work("7", 4, 4)], node=replace(NODE, cluster=cluster))


def test_each_cluster_is_followed_under_its_own_name_and_has_its_own_feed(watcher):
    wait_for(lambda: {job["cluster"] for job in jobs(watcher)} == {"north", "south"}, lambda: watcher.log)
    assert {job["id"] for job in jobs(watcher, cluster="south")} >= {"fold.physics", "scan.physics"}
    assert flux.RUNNING in {job["id"] for job in jobs(watcher, cluster="north")}
    for name in ("north", "south"):
        path = watcher.folder / f"{name}.json"
        listed = wait_for(lambda path=path: path.exists() and json.loads(path.read_text())["jobs"], lambda: watcher.log)
        assert {job["cluster"] for job in listed} == {name}


def test_jobs_of_one_id_on_nodes_of_one_name_get_their_own_clusters_figures(watcher, joulebook):
    for block in blocks(360, "north"):
        assert watcher.post(block).status_code == 200
    for block in blocks(720, None):  # Its token says where it is.
        assert watcher.post(block, watcher.token("collector", cluster="south")).status_code == 200
    watcher.stop()  # A busy watcher rests between its sums, and a new one begins with them.
    watcher.start()

    def figures():
        names = ("energy_j", "facility_energy_j", "co2e_g", "cost")
        return {job["cluster"]: [job[name] for name in names] for job in jobs(watcher, job="7")}

    # 360 W for 900 s are 0.09 kWh, and 0.099 kWh with the PUE. The south's n1 also holds a pod with 2 CPUs, which
    # pays a third of its idle 200 W. That leaves 588 kJ of the 648, and 0.245 kWh with the PUE.
    by_hand = {"north": [324_000, 356_400, 1.98, 0.0099], "south": [588_000, 882_000, 98, 0.0735]}
    wait_for(lambda: figures() == {name: pytest.approx(own, rel=1e-3) for name, own in by_hand.items()}, figures)
    run(joulebook, watcher, "audit")
    for name in by_hand:
        page = watcher.get("/jobs/7", params={"cluster": name}).text
        assert f">{name}</a>" in page
    listed = watcher.get("/jobs?cluster=south").text
    assert ">south</td>" in listed and ">north</td>" not in listed


def test_a_batch_that_could_be_booked_to_the_wrong_cluster_is_refused(watcher):
    for cluster, token, words in (
        (None, None, "names no cluster"),
        ("west", None, "one of: north, south"),
        ("north", watcher.token("collector", cluster="south"), "the token is for the cluster south"),
    ):
        reply = watcher.post(blocks(1, cluster)[0], token)
        assert (reply.status_code, words in reply.text) == (403, True)


def test_a_budget_holds_in_all_clusters_or_in_one_and_a_cluster_that_is_down_stops_no_other(site, watcher, joulebook):
    def scan_is_held():
        reply = watcher.get("/api/v1/priority", params={"cluster": "south"}).json()
        return [job["held"] for job in reply["jobs"]]

    wait_for(lambda: site.north.urgency(flux.WAITING) == 0, lambda: watcher.log)
    wait_for(lambda: scan_is_held() == [True])
    assert gate_entries(joulebook, watcher) == []

    # From here on biology's budget is for the south alone, so bob's job in the north goes free.
    assert watcher.request("PUT", "/api/v1/budgets/biology", json=YEARS | {"kwh": 0, "cluster": "south"}).is_success
    assert watcher.request("DELETE", "/api/v1/budgets/biology").status_code == 204
    wait_for(lambda: site.north.urgency(flux.WAITING) != 0, lambda: watcher.log)

    site.north.set(down=True)
    wait_for(lambda: "north: jobs cannot be followed" in watcher.log, lambda: watcher.log)
    assert watcher.request("PUT", "/api/v1/budgets/physics", json=YEARS | {"kwh": 0, "cluster": "north"}).is_success
    assert watcher.request("DELETE", "/api/v1/budgets/physics").status_code == 204
    wait_for(lambda: [one["state"] for one in gate_entries(joulebook, watcher)] == ["done"], lambda: watcher.log)
    assert watcher.get("/api/v1/priority", params={"cluster": "south"}).json()["stale"] is False


def test_a_collector_is_booked_to_the_cluster_of_its_flag_or_its_token(watcher, joulebook, tmp_path):
    (tmp_path / "node.toml").write_text("")
    (tmp_path / "sys").mkdir()
    for node, binding, flag in (("by-flag", [], ["--cluster=north"]), ("by-token", ["--cluster=south"], [])):
        (token := tmp_path / node).write_text(run(joulebook, watcher, "token", "create", "--role=collector", *binding))
        token.chmod(0o600)
        where = [f"--watcher={watcher.url}", f"--token-file={token}", f"--spool={token}.spool", f"--node={node}", *flag]
        own = [f"--config={tmp_path / 'node.toml'}", f"--sys-root={tmp_path / 'sys'}"]
        # What a slow start leaves in the spool goes with the next run.
        wait_for(
            partial(
                is_heard, watcher, node, partial(joulebook, "collect", *where, *own, "--interval=0.5", "--duration=2")
            )
        )
    nodes = {node["name"]: node["cluster"] for node in watcher.get("/api/v1/nodes").json()["nodes"]}
    assert (nodes["by-flag"], nodes["by-token"]) == ("north", "south")
    done = joulebook(
        "doctor", "--cluster=south", "--format=json", "--config", watcher.config, "--db", watcher.db, own[1]
    )
    assert "by-flag" not in done.stdout and "knows" in done.stdout


def is_heard(watcher, name, collect):
    if name in watcher.get("/api/v1/nodes").text:
        return True
    assert (done := collect()).returncode == 0, done.stderr
    return name in watcher.get("/api/v1/nodes").text
