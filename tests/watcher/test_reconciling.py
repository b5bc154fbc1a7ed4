"""What a round makes of the manager after a restore."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from joulebook.books.books import Books
from joulebook.core.feedback import DRAINED, HELD, Position
from joulebook.core.settings import Settings, load_settings
from joulebook.reports.mail.records import Period
from joulebook.store.backup import back_up
from joulebook.store.database import Database
from joulebook.store.mail import Issued
from joulebook.store.restore import restore
from joulebook.watcher.feedback.round import Round
from tests.support.feedback import SETTINGS, MemoryLever, MemoryLevers, fill, set_budget
from tests.watcher.test_following import DAY, NOW, Simulated, job

pytestmark = [pytest.mark.sqlite_only, pytest.mark.slow]


class Site:
    def __init__(self, folder, *levers):
        self.folder, self.levers = folder, MemoryLevers(*levers)
        self.levers.feed = lambda: SimpleNamespace(queue=list)
        (folder / "site.toml").write_text(SETTINGS)
        with self.books() as books:
            fill(books, time.time())

    @contextmanager
    def books(self):
        with Database(self.folder / "site.db") as database:
            yield Books(database, load_settings(str(self.folder / "site.toml")))

    def round(self, kwh=None, **how):
        with self.books() as books:
            if kwh is not None:
                set_budget(books.database, kwh, "physics")
            outcome = Round(books, self.levers, "test").run(**how or {"acts": True})
        assert outcome.problems == []
        return outcome

    def back_up(self):
        back_up(self.folder / "site.db", self.folder / "backup.db")

    def restore(self, *, is_deleted):
        for file in self.folder.glob("site.db*") if is_deleted else ():
            file.unlink()
        restore(self.folder / "backup.db", str(self.folder / "site.db"), None, None, Issued(Period(0, 1), True))


def test_holds_and_priorities_from_after_the_backup_are_still_joulebooks(tmp_path):
    site = Site(tmp_path, "hold", "site_factor")
    site.back_up()
    site.round(0.001)
    site.levers.holds.set("lab/12", value=HELD)
    assert site.levers.holds.values.keys() == {"11", "12", "13"} and site.levers.factors.values
    site.restore(is_deleted=False)
    site.round(acts=False, lifts=True)
    assert site.levers.holds.values.keys() == {"12"}
    with site.books() as books:
        Round(books, site.levers, "test").undo()
    assert site.levers.factors.values == {}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_limit_that_was_lifted_since_the_backup_is_set_again_but_only_by_a_round_that_acts(tmp_path, is_deleted):
    site = Site(tmp_path, "job_limit")
    site.round(0.001)
    site.back_up()
    site.round(1000)
    site.restore(is_deleted=is_deleted)
    site.round(acts=False, lifts=True)
    assert site.levers.limits.values == {}
    site.round()
    assert site.levers.limits.values == {"physics": "0"}


def test_a_limit_that_an_administrator_has_changed_since_the_backup_stays_theirs(tmp_path):
    site = Site(tmp_path, "job_limit")
    site.round(0.001)
    site.back_up()
    site.levers.limits.set("lab/physics", value="5")
    site.restore(is_deleted=True)
    site.round()
    assert site.levers.limits.values == {"physics": "5"}


@pytest.mark.parametrize("was_followed", [False, True])
def test_the_jobs_since_an_old_backup_are_read_again(tmp_path, monkeypatch, was_followed):
    def stored_after_following(day):
        monkeypatch.setattr(time, "time", lambda: NOW + day * DAY)
        with Database(path) as database:
            feed = Simulated(Books(database, Settings()))
            feed.accounted = [job("1", "COMPLETED", 9, start_s=NOW + DAY, end_s=NOW + DAY + 9)]
            if was_followed or day:
                feed.follow(day * DAY)
            return [one.id for one in feed.stored()]

    path = tmp_path / "site.db"
    assert stored_after_following(0) == []
    back_up(path, tmp_path / "backup.db")
    assert stored_after_following(2) == stored_after_following(30) == ["1"]
    restore(tmp_path / "backup.db", str(path), None, None, Issued(Period(0, 1), True))
    assert stored_after_following(30) == ["1"]


def test_without_the_old_database_what_bears_joulebooks_name_is_lifted_and_the_rest_is_named_once(tmp_path):
    site = Site(tmp_path, "job_limit", "hold", "drain", "licence")
    site.back_up()
    site.round(0.001)
    site.levers.holds.set("lab/12", value=HELD)
    drains = site.levers.by_name["drain"] = MemoryLever({"lab/n1": Position(DRAINED), "lab/n2": Position("out of use")})
    licence = site.levers.by_name["licence"] = MemoryLever({"lab/watts": Position("500", total=900, used=0)})
    site.restore(is_deleted=True)
    site.restore(is_deleted=False)  # A second one does not make it forget to look.
    notes = site.round().notes
    assert (drains.values, licence.values) == ({"n2": "out of use"}, {})
    assert (site.levers.limits.values, site.levers.holds.values) == ({"physics": "0"}, {"12": HELD})
    assert [note.rpartition(": ")[2] for note in notes if "it is left. Unless" in note] == ["lab/physics", "lab/12"]
    assert not any("Unless" in note for note in site.round().notes)
