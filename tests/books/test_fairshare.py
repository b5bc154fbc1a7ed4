from functools import partial

import pytest
from msgspec.structs import replace

from joulebook.books import fairshare as shares_usage
from joulebook.books.books import Books
from joulebook.books.fairshare import ShareFeed, keep_usage, share_list
from joulebook.books.site import Site
from joulebook.core.accounts import Association
from joulebook.core.units import DAY_S
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from joulebook.store.summaries import reports_by_row
from tests.support.estimates import NODE, START_S, job, settings_of

SETTINGS = NODE + '[manager]\nkind = "none"\n[fairshare]\n'
NOW_S = START_S + 20 * DAY_S


@pytest.fixture
def books(tmp_path):
    with Database(tmp_path / "books.db") as database:
        yield Books(database, settings_of(SETTINGS), lambda: NOW_S)


def put(books, *jobs, drop=()):
    books.put_jobs(jobs, drop)
    books.catch_up()


def listed(books, table="", now_s=NOW_S):
    with books.database.read() as connection:
        return share_list(connection, Site(settings_of(SETTINGS + table)), now_s)


def figures(found):
    return [
        (one.user, one.factor, round(one.usage_j, 3), [(job.id, round(job.malus_j, 3)) for job in one.jobs])
        for one in found.shares
    ]


def assert_as_from_scratch(books, now_s=NOW_S):
    """Before and after the changes are stored. Another partition's table makes the stored figures unusable."""
    fresh = figures(listed(books, "[fairshare.partitions.other]", now_s))
    assert figures(listed(books, now_s=now_s)) == fresh
    keep_usage(books.database, books.site, now_s)
    assert figures(listed(books, now_s=now_s)) == fresh
    return fresh


def daily(day, use=0.25, **fields):
    start_s = START_S + day * DAY_S
    return job(32, use, id=str(day), start_s=start_s, submit_s=start_s, **fields)


def test_running_jobs_count_and_pending_nested_and_unknown_ones_do_not(books):
    outer = daily(1, 1)
    running = replace(daily(2, None, user="bob"), state="RUNNING", end_s=None)
    pending = job(8, None, id="9", user="cy", state="PENDING", start_s=None, elapsed_s=0, submit_s=START_S)
    put(books, outer, replace(outer, id="f1", parent=outer.key), running, pending, job(None, None, id="7", user="di"))
    found = listed(books, "half_life_days = 0").shares
    assert {one.user: one.usage_j for one in found} == pytest.approx({"alice": 420 * 3600, "bob": 324 * 3600})


@pytest.mark.slow
def test_the_stored_usage_follows_every_kind_of_change(books, monkeypatch):
    monkeypatch.setattr(shares_usage, "SWEPT_AT_A_TIME", 1)
    running = replace(daily(19, None, user="bob"), state="RUNNING", end_s=None)
    put(books, *map(daily, range(8)), daily(8, None), daily(9, user="cy"), running)
    seen = [assert_as_from_scratch(books)]
    assert [job_id for job_id, _ in seen[0][-1][3]] == ["7", "6", "5", "4", "3"]
    changes = [
        partial(put, books, replace(running, elapsed_s=7200)),
        partial(put, books, daily(19, 0, user="bob", elapsed_s=9000)),
        partial(put, books, daily(-40, user="di")),  # an old job that is listed late
        partial(put, books, daily(8, 0.1)),  # an old job's use becomes known
        partial(put, books, drop=[8, 10]),  # one of alice's heaviest, and cy's only job
    ]
    for change in changes:
        change()
        seen.append(assert_as_from_scratch(books))
        assert seen[-1] != seen[-2]
    assert {row[0] for row in seen[-1]} == {"alice", "bob", "di"}


def test_a_job_that_lay_ahead_decays_once_it_has_passed(books):
    put(books, daily(25))
    assert assert_as_from_scratch(books) != assert_as_from_scratch(books, NOW_S + 30 * DAY_S)


def test_a_round_decodes_only_what_changed(books, monkeypatch):
    put(books, *map(daily, range(10)))
    assert keep_usage(books.database, books.site, NOW_S) == 10
    put(books, daily(11))
    decoded = []
    monkeypatch.setattr(
        shares_usage,
        "reports_by_row",
        lambda connection, ids: decoded.extend(ids) or reports_by_row(connection, ids),
    )
    with books.database.read() as connection:
        share_list(connection, books.site, NOW_S, with_jobs=False)
    assert decoded == [11]
    assert [keep_usage(books.database, books.site, NOW_S + 300) for _ in range(2)] == [1, 0]
    assert keep_usage(books.database, Site(settings_of(SETTINGS + "waste_malus = 2")), NOW_S) == 11


def test_the_tree_comes_from_the_file_else_the_database_else_the_jobs(books, tmp_path):
    def source_and_users(table=""):
        found = listed(books, table)
        return found.tree, {one.user for one in found.shares}

    put(books, daily(1, account="x"))
    assert source_and_users() == ("jobs", {"alice"})
    books.database.write(
        partial(save_account_tree, cluster="", listed=[Association(account="x", user="new", shares=1)])
    )
    assert source_and_users() == ("stored", {"alice", "new"})
    new = listed(books).shares[0]
    assert (new.user, new.usage_j, new.malus_j, new.bonus_j, new.factor) == ("new", 0, 0, 0, 1)
    (tmp_path / "assoc.txt").write_text("Account|User|ParentName|Share\nx|filed||1\n")
    assert source_and_users(f'tree = "{tmp_path}/assoc.txt"') == ("file", {"alice", "filed"})


def test_the_feed_answers_from_memory_for_a_while(books):
    clock = [0.0]
    feed = ShareFeed(books, lambda: clock[0])
    first = feed.latest()
    put(books, daily(1))
    assert feed.latest() is first
    clock[0] = 3
    assert [one.user for one in feed.latest().shares] == ["alice"]
