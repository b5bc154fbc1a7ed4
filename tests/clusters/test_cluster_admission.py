"""Two clusters under one cap. Each has a node n1, which idles at 100 W and draws up to 400 W."""

from functools import partial

import pytest

from joulebook.books.books import Books
from joulebook.books.clusters import books_of
from joulebook.books.node_status import node_statuses
from joulebook.core.feedback import HELD, Position
from joulebook.core.jobs import Job
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import settings_from
from joulebook.core.settings.power import Power
from joulebook.store.database import Database
from joulebook.store.nodes import SampledNode, save_manager_nodes, save_sampled_nodes
from joulebook.watcher.admission import inputs as admission_inputs
from joulebook.watcher.feedback.round import Round
from joulebook.watcher.power.signal import power_signal
from tests.support.admission import post_watts
from tests.support.feedback import MemoryLevers

NOW_S = 1_772_452_800
NAMES = ("north", "south")


class Cluster(MemoryLevers):
    """One job of 300 W waits, held since its submission."""

    def __init__(self, name):
        super().__init__("gate")
        self.name = name
        self.holds.positions = {f"{name}/7": Position(HELD, "alice", "physics")}

    def cluster(self):
        return self.name

    def feed(self):
        return self

    def queue(self):
        return [job(self.name, state="PENDING", submit_s=NOW_S, time_limit_s=3600)]


def job(cluster, job_id="7", **facts):
    return Job(id=job_id, raw_id=job_id, cluster=cluster, user="alice", name="fit", nodes=1, cpus=4, **facts)


def site_of(database, power):
    hardware = [{"cores": 4, "idle_watts": 100, "max_watts": 400}]
    tables = {"clusters": [{"name": name} for name in NAMES], "manager": {"kind": "none"}, "hardware": hardware}
    return Books(database, settings_from(tables | {"power": power}), lambda: NOW_S)


def listed(database, *names):
    for name in names:
        database.write(partial(save_manager_nodes, cluster=name, listed=[NodeInfo("n1", name, cores=4)]))


def heard(database, cluster, at_s):
    node = SampledNode(1, NodeInfo("n1", cluster, cores=4), at_s * 1000, at_s * 1000, None)
    database.write(lambda connection: save_sampled_nodes(connection, [node], new_hardware=True))


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "books.db", create=True) as opened:
        yield opened


def test_a_round_that_runs_while_another_is_releasing_is_not_promised_the_same_watts(database):
    books, (north, south) = site_of(database, {"cap_watts": 550, "meters": [{}]}), map(Cluster, NAMES)
    listed(database, *NAMES)
    post_watts(database, 200, NOW_S)

    def run(cluster):
        assert Round(books_of(books, cluster.name), cluster, "test", clock=lambda: NOW_S).run(acts=True).problems == []

    north.holds.before_writing = partial(run, south)
    run(north)
    assert (north.holds.values, south.holds.values) == ({}, {"south/7": HELD})


def test_a_busy_cluster_does_not_crowd_out_what_another_learns_from(database, monkeypatch):
    monkeypatch.setattr(admission_inputs, "JOBS_LEARNT_FROM", 5)
    books = site_of(database, {})
    books.put_jobs(
        job(name, str(number), state="COMPLETED", start_s=end_s - 600, end_s=end_s, elapsed_s=600, cpu_time_s=240)
        for name, end_s in (("south", NOW_S - 9000), ("north", NOW_S - 60))
        for number in range(5)
    )
    books.catch_up()
    with database.read() as connection:
        assert admission_inputs.predictions(connection, books.site.of("south"), NOW_S).of(
            job("south")
        ).watts == pytest.approx(30)


def test_a_node_that_was_never_heard_from_is_not_hidden_by_its_namesake(database):
    listed(database, *NAMES)
    heard(database, "north", NOW_S)
    with database.read() as connection:
        assert {node.cluster: node.silent for node in node_statuses(connection, NOW_S, 60)} == {
            "north": False,
            "south": True,
        }


def test_a_node_that_is_long_gone_is_not_kept_under_the_cap_by_its_namesake(database):
    listed(database, "south")
    heard(database, "north", NOW_S - int(Power().forget_after_days + 1) * 86_400)
    with database.read() as connection:
        assert power_signal(connection, site_of(database, {}).site, NOW_S).site.watts == 400


def test_a_rack_counts_its_unknown_node_though_another_cluster_has_that_name(database):
    listed(database, "north")
    books = site_of(database, {"levels": [{"name": "rack", "nodes": "n1", "cluster": "south"}]})
    with database.read() as connection:
        assert [level.watts for level in power_signal(connection, books.site, NOW_S).levels] == [800, 400]
