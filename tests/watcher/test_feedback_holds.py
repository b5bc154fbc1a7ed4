"""Feedback under managers that have other levers than Slurm's."""

import pytest

from joulebook.core.feedback import HELD
from joulebook.store.accounts import EVERYTHING
from joulebook.store.database import Database
from joulebook.watcher.feedback.outlook import read_outlook
from joulebook.watcher.feedback.why import find_job, why
from tests.support.feedback import MemoryLevers, set_budget
from tests.watcher.test_feedback import Site


@pytest.fixture
def site(tmp_path):
    with Database(tmp_path / "site.db") as database:
        yield Site(database, tmp_path)


def explained(site, job_id):
    with site.database.read() as connection:
        outlook = read_outlook(connection, site.books.site, site.now_s)
        return why(connection, outlook, find_job(connection, job_id, EVERYTHING), site.books.site)


def test_without_a_job_limit_a_budget_holds_each_job_and_never_releases_anothers_hold(site):
    site.levers = MemoryLevers("hold")
    site.levers.holds.set("lab/13", value=HELD)
    set_budget(site.database, 0.001, "physics")
    site.apply()
    assert site.levers.holds.values == {"11": HELD, "13": HELD}
    assert explained(site, "11").summary == "Job 11 is delayed by a budget."
    set_budget(site.database, 1000, "physics")
    site.apply()
    assert site.levers.holds.values == {"13": HELD}


def test_stale_books_hold_nothing_and_undo_releases(site):
    site.levers = MemoryLevers("hold")
    set_budget(site.database, 0.001, "physics")
    site.apply(stale=True)
    assert site.levers.holds.values == {}
    site.apply()
    site.apply(stale=True)
    assert site.levers.holds.values == {"11": HELD, "13": HELD}
    site.round().undo()
    assert site.levers.holds.values == {}


def test_a_gate_is_lifted_once_the_budget_allows_and_is_never_shut(site):
    site.levers = MemoryLevers("gate")
    for target in site.levers.holds.positions:
        site.levers.holds.set(target, value=HELD)
    set_budget(site.database, 0.001, "physics")
    site.apply()
    assert site.levers.holds.values == {"11": HELD, "13": HELD}
    assert explained(site, "11").summary == "Job 11 is delayed by a budget."
    set_budget(site.database, 1000, "physics")
    site.apply()
    set_budget(site.database, 0.001, "physics")
    assert site.apply().changes == site.round().undo().changes == []
    assert site.levers.holds.values == {}


@pytest.mark.parametrize("ends", [(1, 31), (19, -20)])
def test_factors_map_into_the_managers_own_range(site, ends):
    site.levers = MemoryLevers("priority", priority_range=ends)
    site.apply()
    places = {job: (int(value) - ends[0]) / (ends[1] - ends[0]) for job, value in site.levers.factors.values.items()}
    assert 0 <= places["11"] < min(places["12"], places["13"]) <= max(places.values()) <= 1
    assert site.apply().changes == []
    site.round().undo()
    assert site.levers.factors.values == {}


def test_a_manager_without_levers_is_said_to_enforce_no_budget(site):
    site.levers = MemoryLevers("comment")
    set_budget(site.database, 0.001, "physics")
    assert site.apply().notes == ['a budget is exhausted, but this manager has no lever for "hold".']
