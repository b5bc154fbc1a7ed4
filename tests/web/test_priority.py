import csv
import json
import time
from functools import partial

import pytest
from msgspec.structs import replace

from joulebook.books.books import Books
from joulebook.core.feedback import Deferral
from joulebook.core.jobs import Wait
from joulebook.core.settings import load_settings
from joulebook.store.accounts import EVERYTHING
from joulebook.store.admission import save_deferrals
from joulebook.store.database import Database
from joulebook.store.shares import read_totals
from joulebook.watcher.feedback.round import Round
from joulebook.watcher.feedback.why import find_job
from tests.support.feedback import SETTINGS, MemoryLevers, fill, followed, set_budget
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

FEED = "/api/v1/priority"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    yield from filled_watcher(tmp_path_factory.mktemp("watcher"))


@pytest.fixture
def own_watcher(tmp_path):
    yield from filled_watcher(tmp_path)


def filled_watcher(folder):
    watcher = Watcher(folder, SETTINGS + "feedback = {every_s = 0.1}")
    with Database(watcher.db) as database:
        watcher.books = Books(database, load_settings(watcher.config))
        fill(watcher.books, int(time.time()))
        with watcher:
            yield watcher


def test_the_feed_has_a_factor_and_reasons_for_each_pending_job_that_the_caller_may_see(watcher):
    feed = watcher.get(FEED, watcher.token("scheduler")).json()
    alice, bob, _ = feed["jobs"]
    assert (alice["id"], alice["reasons"], bob["reasons"]) == ("11", ["malus", "fair-share"], ["fair-share"])
    assert alice["factor"] < bob["factor"]
    assert (feed["stale"], 0 <= feed["age_s"] < 600) == (False, True)
    assert watcher.get(FEED, watcher.token("user", user="bob")).json()["jobs"] == [bob]


def test_a_poll_gets_no_body_until_something_changes(watcher):
    first = watcher.get(FEED)
    known = {"If-None-Match": first.headers["etag"]}
    wait_for(lambda: watcher.get(FEED).json()["computed"] != first.json()["computed"], "it to be worked out anew")
    assert watcher.get(FEED, headers=known).status_code == 304
    followed(watcher.books.database, time.time() - 3600)
    wait_for(lambda: watcher.get(FEED, headers=known).status_code == 200)
    feed = watcher.get(FEED).json()
    assert (feed["stale"], feed["age_s"] >= 3600) == (True, True)
    followed(watcher.books.database, time.time())


def test_why_tells_the_owner_the_cause_its_end_and_the_remedy(watcher, joulebook):
    def why(job, *flags, user="alice"):
        return joulebook("why", job, *watcher.flags("user", user=user), *flags)

    def delays():
        found = watcher.get(f"{FEED}/11").json()["delays"]
        return {delay["cause"]: delay["in_force"] for delay in found}

    levers = MemoryLevers()
    set_budget(watcher.books.database, 0.01, "physics")
    wait_for(lambda: delays() == {"budget": False, "malus": False})
    Round(watcher.books, levers, "test").run(acts=True)
    text = " ".join(why("11").stdout.split())
    assert text.startswith("Job 11 is delayed by a budget and by the malus for waste.")
    for words in ("account physics is exhausted", "Until: 2096-10-02", "top-up", "halves every 7 days"):
        assert words in text

    task = json.loads(why("13_4", "--format=json", user="carol").stdout)
    assert [delay["cause"] for delay in task["delays"]] == ["budget"]
    assert watcher.get(f"{FEED}/13_3").status_code == 404
    assert "is not waiting" in watcher.get(f"{FEED}/1").json()["summary"]
    theirs = why("12")
    assert (theirs.returncode, "no job 12" in theirs.stderr) == (1, True)

    set_budget(watcher.books.database, 100, "physics")
    wait_for(lambda: "still set" in watcher.get(f"{FEED}/11").text)
    Round(watcher.books, levers, "test").run(acts=True)
    assert delays() == {"malus": True}
    listed = joulebook("feedback", "--journal", "--lever=job_limit", "--db", watcher.db, "--format=json").stdout
    assert [(row["new_value"], row["state"]) for row in json.loads(listed)["journal"]] == [
        ("0", "undone"),
        (None, "done"),
    ]


def test_a_round_without_a_watcher_stores_the_usage_for_the_next(tmp_path, joulebook):
    config = tmp_path / "site.toml"
    config.write_text(SETTINGS + 'feedback = {priority_file = "feed.json"}')
    with Database(tmp_path / "site.db") as database:
        fill(Books(database, load_settings(config)), int(time.time()))
        done = joulebook("feedback", "--db", tmp_path / "site.db", "--config", config)
        assert done.returncode == 0, done.stderr
        with database.read() as connection:
            assert {"alice", "bob"} <= {owner.user for owner in read_totals(connection)}


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["why", "../jobs"], 2, "not a job id"),
        (["why", "999"], 1, "holds no job 999"),
        (["feedback", "--apply"], 1, "no manager can be asked"),
        (["feedback", "--last=5"], 2, "Add --journal"),
        (["feedback", "--apply", "--undo"], 2, "not allowed with"),
    ],
)
def test_a_slip_gets_a_clear_error(watcher, joulebook, words, status, message):
    done = joulebook(*words, "--db", watcher.db, "--config", watcher.config)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_green_starts_are_listed_for_those_who_may_see_the_job(watcher):
    with watcher.books.database.read() as connection:
        job = find_job(connection, "12", EVERYTHING)
    now_s = time.time()
    times = {"decided_s": now_s - 2 * 86_400, "start_s": now_s + 3600, "deadline_s": now_s + 7200}
    deferral = Deferral(cluster="lab", job_id="12", submit_ms=round(job.submit_s * 1000), forecast_saving_g=40, **times)
    watcher.books.database.write(partial(save_deferrals, new=[deferral], dropped=[]))

    def listed(user, query=""):
        return watcher.get(f"/api/v1/deferrals{query}", watcher.token("user", user=user)).json()["deferrals"]

    assert [(one["job"], one["forecast_saving_g"], one["saving_g"]) for one in listed("bob")] == [("12", 40, None)]
    assert listed("alice") == listed("bob", "?days=1") == []


def test_energy_is_blamed_only_where_the_job_waits_for_its_turn_and_the_page_agrees(own_watcher, joulebook):
    watcher = own_watcher
    with watcher.books.database.read() as connection:
        job = find_job(connection, "11", EVERYTHING)
    Round(watcher.books, MemoryLevers(), "test").run(acts=True)

    def answer(wait):
        watcher.books.put_jobs([replace(job, wait=wait, partition="main", time_limit_s=7200)])
        return watcher.get(f"{FEED}/11").json()

    assert answer(Wait("Priority"))["summary"].endswith("Waiting helps. It is delayed by the malus for waste.")
    assert answer(Wait("None"))["summary"].endswith("It may be delayed by the malus for waste.")
    for code in ("Resources", "Dependency", "JobHeldUser", "AssocGrpJobsLimit", "Licenses"):
        assert answer(Wait(code))["delays"] == []
    arrived_held = answer(Wait("JobHeldUser", by_joulebook=True))
    assert "joulebook has yet to let it in" in arrived_held["summary"] and not arrived_held["reason"]["command"]

    stuck = answer(Wait("PartitionTimeLimit", limit=3600, limit_of="the partition <main>"))
    assert (stuck["delays"], stuck["reason"]["waiting_helps"]) == ([], False)
    wait_for(lambda: "PartitionTimeLimit" in watcher.get("/jobs/11").text)
    page = watcher.get("/jobs/11").text
    assert all(words in page for words in (stuck["summary"], stuck["reason"]["command"], "partition &lt;main&gt;"))
    assert "malus" not in page
    (row,) = csv.DictReader(joulebook("why", "11", *watcher.flags(), "--format=csv").stdout.splitlines())
    assert (row["manager"], row["reason_code"]) == ("Slurm", "PartitionTimeLimit")
