"""What the commands do once the settings have changed."""

import shlex
from pathlib import Path

import pytest
from pytest import approx

import joulebook
from joulebook.books.books import Books
from joulebook.store import outdated
from joulebook.store.database import Database
from tests.cli.test_import import command, listing, row  # noqa: F401
from tests.support import small_site
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

DB = ["--db", "a site.db"]
MARCH = ["--since", "2026-03-01", "--until", "2026-04-01"]
CHANGED = small_site.TOML.replace("pue = 1.5", "pue = 2")


@pytest.fixture
def run(command):  # noqa: F811
    command("import", listing("a.txt", row(1), row(2, 200_000)), *DB)
    return command


def pues(run, *flags):
    return [
        job["facility_energy_j"] / job["energy_j"] for job in run("report", *DB, *flags, "--format", "json")["jobs"]
    ]


def follow_advice(run):
    program, *words = shlex.split(run.err.splitlines()[-1])
    assert program == "joulebook"
    return run(*words, "--format", "json")["changes"]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "words",
    [
        ["report"],
        ["statement", *MARCH, "--close"],
        ["statement", *MARCH],
        ["export", "-o", "out.csv"],
        ["budget", "show"],
        ["fairshare"],
        ["why", "1"],
        ["audit"],
        ["mail", *MARCH, "--outbox", "out"],
    ],
    ids=" ".join,
)
def test_a_command_refuses_stale_books_with_a_command_that_mends_them(run, words):
    Path("config.toml").write_text(CHANGED)
    assert run(*words, *DB, status=1) == ""
    assert "a change of the PUE bears on" in run.err
    follow_advice(run)
    run(*words, *DB)
    assert pues(run) == approx([2, 2])


@pytest.mark.slow
def test_the_python_api_refuses_them_too(run):
    Path("config.toml").write_text(CHANGED)
    with pytest.raises(joulebook.JoulebookError, match="joulebook recompute"):
        joulebook.read_jobs(db=DB[1])


def test_a_reader_without_settings_gets_the_sites_figures_or_the_sites_command(run, monkeypatch):
    monkeypatch.setenv("JOULEBOOK_CONFIG", "/dev/null")
    assert pues(run) == approx([1.5, 1.5]) and not run.err
    Path("config.toml").write_text(CHANGED)
    run("report", *DB, status=1)
    follow_advice(run)
    assert pues(run) == approx([2, 2])
    Path("config.toml").unlink()
    assert pues(run) == approx([2, 2])


def test_a_reader_with_other_settings_changes_nothing(run):
    Path("mine.toml").write_text(CHANGED)
    run("report", *DB, "--config", "mine.toml", status=1)
    assert f"--config {Path('config.toml').resolve()} reads them as they are" in run.err
    assert pues(run) == approx([1.5, 1.5])


def test_an_import_that_forgot_its_settings_uses_the_sites_or_is_refused(run, monkeypatch, tmp_path):
    monkeypatch.setenv("JOULEBOOK_CONFIG", "/dev/null")
    run("import", listing("b.txt", row(3, 9000)), *DB)
    assert "the books keep their settings" in run.err and pues(run) == approx([1.5] * 3)

    monkeypatch.setenv("TZ", "Asia/Tokyo")
    run("import", "b.txt", *DB, status=2)
    run("import", "b.txt", *DB, *run.err.split()[-2:])

    (tmp_path / "joulebook").mkdir()
    (tmp_path / "joulebook/config.toml").write_text(CHANGED)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("JOULEBOOK_CONFIG")
    run("import", "b.txt", *DB, status=1)
    assert pues(run, "--config", "config.toml") == approx([1.5] * 3)


def test_an_import_brings_the_earlier_days_up_to_its_settings(run):
    Path("config.toml").write_text(CHANGED)
    run("import", listing("b.txt", row(3, 9000)), *DB)
    assert "after a change of the PUE" in run.err and pues(run) == approx([2] * 3)


@pytest.mark.parametrize("period", [[], MARCH])
def test_after_an_interruption_the_whole_change_is_told(run, monkeypatch, period):
    Path("config.toml").write_text(CHANGED)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Books, "_note_reworked", interrupt)
        run("recompute", *DB, *period, status=130)
    run("report", *DB, status=1)
    for ratio in (2 / 1.5, 1):
        changes = run("recompute", *DB, *period, "--format", "json")["changes"]
        facility = [one["after"] / one["before"] for one in changes if one["figure"] == "facility_j"]
        assert facility == approx([ratio, ratio])


@pytest.mark.slow
def test_a_watcher_follows_by_itself(run, tmp_path):
    with Watcher(tmp_path, CHANGED, db=tmp_path / DB[1]) as watcher:
        wait_for(lambda: "the books follow the settings" in watcher.log, lambda: watcher.log)
        assert "after a change of the PUE" in watcher.log
        assert pues(run, "--config", watcher.config) == approx([2, 2])

        # With the lock held, the watcher cannot work this day off.
        with Database(watcher.db) as database, database.exclusively("books"):
            database.write(lambda one: outdated.add_outdated(one, [(0, outdated.Need())]))
            run("report", *watcher.flags(), status=1)
            assert "being worked out again" in run.err
            for route in ("pivot", "budgets", "fairshare", "reports"):
                assert watcher.get(f"/api/v1/{route}").status_code == 503
            assert "These figures are out of date" in watcher.get("/").text
        wait_for(lambda: watcher.get("/api/v1/jobs").status_code == 200, lambda: watcher.log)
