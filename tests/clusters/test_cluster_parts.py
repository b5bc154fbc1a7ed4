"""Settings, managers, grids and power, cluster by cluster."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.ledger import merged_nodes
from joulebook.analyzer.fleet import Fleet
from joulebook.books.books import Books
from joulebook.books.clusters import cluster_managers
from joulebook.books.statements import issue_statement
from joulebook.cli.doctor import ask_manager
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.jobs import Job
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import settings_from
from joulebook.managers.lookup import local_manager
from joulebook.managers.slurm.commands import order
from joulebook.store import intensities
from joulebook.store.database import Database
from joulebook.store.nodes import save_manager_nodes
from joulebook.watcher import tasks
from joulebook.watcher.alerts import cancelling_levers
from joulebook.watcher.power.signal import power_signal

NOON_S = 1_772_452_800


def two(north=None, south=None, **tables):
    return settings_from({"clusters": [{"name": "north"} | (north or {}), {"name": "south"} | (south or {})], **tables})


def slurm(conf):
    return {"manager": {"kind": "slurm", "environment": {"SLURM_CONF": conf}}}


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "books.db", create=True) as opened:
        yield opened


@pytest.fixture
def slurm_commands(tmp_path, monkeypatch):
    """Each answers with the value of SLURM_CONF as its cluster's name."""
    for name in ("sacct", "scontrol"):
        (tmp_path / name).write_text('#!/bin/sh\necho "ClusterName = $SLURM_CONF"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_cluster_inherits_what_it_leaves_out_but_no_part_of_another_manager_or_grid():
    settings = two(
        {"pue": 1.1, "manager": {"kind": "flux"}, "carbon": {"intensity": 20}, "feedback": {"site_factor_max": 5}},
        site={"pue": 1.3},
        manager={"rest_url": "https://south:1"},
        carbon={"provider": "neso"},
        feedback={"mode": "apply"},
    )
    north, south = settings.each_cluster()
    assert (north.site.pue, north.manager.rest_url, north.carbon.provider) == (1.1, None, None)
    assert (south.site.pue, south.manager.rest_url, south.carbon.provider) == (1.3, "https://south:1", "neso")
    assert (north.feedback.mode, north.feedback.site_factor_max, south.feedback.site_factor_max) == ("apply", 5, 10_000)
    alone = settings_from({})
    assert alone.for_cluster("any") is alone


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"south": {"name": "north"}}, "are named north"),
        ({"south": {"name": "../x"}}, "not a cluster's name"),
        ({"south": {"pu": 1.2}}, "Did you mean pue"),
        ({"south": {"cost": {"currency": "GBP"}}}, "currency is not a setting"),
        ({"south": {"feedback": {"site_factor_max": -1}}}, "cluster south: site_factor_min must be below"),
        ({"site": {"cluster": "west"}}, "none of the"),
        ({"feedback": {"budget_file": "b"}}, "is for one manager"),
        ({"north": {"feedback": {"budget_file": "b"}}, "south": {"admission": {"submit_file": "./b"}}}, "named twice"),
    ],
)
def test_wrong_settings_name_their_fault(arguments, words):
    with pytest.raises(SettingsError, match=words):
        two(**arguments)


def test_two_slurms_are_asked_at_once_each_with_its_own_configuration(slurm_commands):
    managers = [local_manager(own) for own in two(slurm("north"), slurm("south")).each_cluster()] * 4
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda manager: manager.levers().cluster(), managers)) == ["north", "south"] * 4


def test_orders_go_to_the_clusters_own_slurm(slurm_commands, monkeypatch):
    from joulebook.managers.slurm.queue_levers import Holds

    complaining = ["/bin/sh", "-c", 'echo "$SLURM_CONF" >&2; exit 1']
    monkeypatch.setattr(Holds, "read", lambda *_: order(complaining))
    manager = local_manager(two(slurm("north"), slurm("south")).for_cluster("south"))
    assert manager.levers().lever("hold").read(()).endswith("south")


def test_a_slurm_of_another_name_is_not_acted_on(slurm_commands):
    south = two(slurm("north"), slurm("north")).for_cluster("south")
    (check,) = ask_manager(south)()
    assert (check.status, "calls itself north" in check.detail) == ("error", True)
    with pytest.raises(JoulebookError, match="calls itself north"):
        cancelling_levers({"south": local_manager(south).levers()}).cancel(Job(id="7", cluster="south"))


def test_one_manager_is_not_followed_under_two_names(slurm_commands, database):
    with pytest.raises(SettingsError, match="north and south would both ask the same Slurm"):
        cluster_managers(Books(database, two()))


def test_each_grid_is_fetched_once_and_keeps_its_own_forecast(database):
    def grid(zone):
        return {"carbon": {"provider": "neso", "zone": zone, "url": "http://127.0.0.1:9"}}

    assert [task.name for task in tasks.carbon_tasks(Books(database, two(grid("1"), grid("1"))))] == ["carbon of north"]
    books = Books(database, two(grid("1"), grid("13")))
    assert len(tasks.carbon_tasks(books)) == 2
    for zone, value in (("1", 10), ("13", 300)):
        feed = intensities.Feed(provider="neso", zone=zone, basis="direct")
        for put in (intensities.put_history, intensities.put_forecast):
            database.write(partial(put, feed=feed, points=[(NOON_S, value), (NOON_S + 1800, value)], now_s=NOON_S))
    with database.read() as connection:
        for site, value in zip(books.site.clusters(), (10, 300), strict=True):
            assert intensities.stored_forecast(connection, site.settings.carbon).points[0] == (NOON_S, value)
            assert site.intensity(connection, Assumptions()).over(NOON_S, NOON_S + 60) == (value, False)


def test_nodes_of_one_name_keep_their_own_clusters_sizes_even_without_entries():
    listed = [NodeInfo("n1", "north", cores=8), NodeInfo("n1", "south", cores=64)]
    nodes = merged_nodes(listed, [NodeInfo("n1", "south", cpu_model="big")])
    assert {(node.cluster, node.cpu_model) for node in nodes} == {("north", None), ("south", "big")}
    fleet = Fleet(settings_from({}), nodes, Assumptions())
    assert [fleet.job_model(Job(id="7", cluster=name, node_list="n1")).cores for name in ("north", "south")] == [8, 64]


def test_the_power_signal_takes_a_silent_nodes_worst_case_from_its_own_cluster(database):
    books = Books(database, two(*({"hardware": [{"idle_watts": 1, "max_watts": watts}]} for watts in (400, 800))))
    for name in ("north", "south"):
        database.write(partial(save_manager_nodes, cluster=name, listed=[NodeInfo("n1", name, cores=4)]))
    with database.read() as connection:
        for site in (books.site, books.site.of("north")):
            nodes = power_signal(connection, site, NOON_S).nodes
            assert {key: node.watts for key, node in nodes.items()} == {"north/n1": 400, "south/n1": 800}


def test_a_statement_on_part_of_a_day_adds_up_each_clusters_own_figures(database):
    node = {"hardware": [{"cores": 4, "memory_gb": 16, "idle_watts": 100, "max_watts": 400}]}
    north, south = {"pue": 1.1, "carbon": {"intensity": 20}}, {"pue": 1.5, "carbon": {"intensity": 400}}
    books = Books(database, settings := two(north | node, south | node, site={"timezone": "UTC"}))
    times = {"submit_s": NOON_S, "start_s": NOON_S, "end_s": NOON_S + 3600, "elapsed_s": 3600, "cpu_time_s": 14_400}
    held = {"state": "COMPLETED", "node_list": "n1", "nodes": 1, "cpus": 4, "account": "physics"}
    books.put_jobs([Job(id="7", cluster=name, **times, **held) for name in ("north", "south")])
    books.catch_up()
    entries = issue_statement(database, settings, NOON_S, NOON_S + 1800, NOON_S + 10**6).statement.entries
    # Half an hour at 400 W is 0.2 kWh on each.
    by_line = {entry.line: entry.amount.co2e_g for entry in entries}
    assert by_line == pytest.approx({"jobs": 0.2 * 20 + 0.2 * 400, "overhead": 0.02 * 20 + 0.1 * 400})
