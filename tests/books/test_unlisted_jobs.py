"""A node's word spends no one's budget or share where the manager says whose its jobs are."""

import json

import pytest
from pytest import approx

from joulebook.books.books import Books
from joulebook.core.nodes import NodeInfo
from joulebook.store.dashboard import read_overview
from joulebook.store.database import Database
from joulebook.watcher.following import follow_once
from tests.support import small_site
from tests.support.simulated_node import START_S, Work, every, power, sampled

pytestmark = [pytest.mark.slow, pytest.mark.sqlite_only]

WORK = Work("7", 4, 4, start=0, end=3600, reading={"user": "alice"})
KWH = 0.4 * 1.5


class Manager:
    def __init__(self, node, jobs=()):
        self.nodes, self.ended = lambda: [NodeInfo(node)], lambda *_: list(jobs)

    cluster, queue, accounts = str, list, list


@pytest.mark.parametrize(
    ("manager", "since_s", "is_spent"),
    [
        (Manager("n1"), -60, False),
        (Manager("n1", [WORK.listed(user="alice")]), -60, True),
        (Manager("n2"), -60, True),
        (Manager("n1"), 7000, True),
        (None, 0, True),
    ],
    ids=["unlisted", "listed", "not its node", "before it was followed", "no manager"],
)
def test_a_sampled_job_is_its_users_unless_the_manager_would_have_listed_it(
    manager, since_s, is_spent, tmp_path, joulebook
):
    (tmp_path / "site.toml").write_text(small_site.TOML + "[fairshare]\nhalf_life_days = 3650\n")
    with Database(tmp_path / "site.db") as database:
        books = Books(database, small_site.SETTINGS)
        for now_s in (since_s, 7200) if manager else ():
            follow_once(books, manager, clock=lambda now_s=now_s: START_S + now_s)
        books.put_blocks(sampled(every(60, 3600), [power("node", 400)], [WORK]))
        books.catch_up()
        assert database.fetch(read_overview).by_holder["jobs"].facility_energy_j == approx(KWH * 3.6e6, rel=0.02)
    site = ["--config", tmp_path / "site.toml", "--db", tmp_path / "site.db"]
    joulebook("budget", "set", "--user", "alice", "--kwh", "9", "--since", "2020-01-01", "--until", "2040-01-01", *site)
    (budget,) = json.loads(joulebook("budget", "show", "--format=json", *site).stdout)["budgets"]
    shares = json.loads(joulebook("fairshare", "--format=json", *site).stdout)["shares"]
    assert (budget["used_kwh"], [one["user"] for one in shares]) == (
        approx(KWH * is_spent, rel=0.02),
        ["alice"] * is_spent,
    )
