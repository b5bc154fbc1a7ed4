"""The account tree and the node list have dates."""

import os
from datetime import UTC
from functools import partial

import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook.books.books import Books
from joulebook.books.budgets import StoredBudgets
from joulebook.books.fairshare import keep_usage, share_list
from joulebook.books.history import keep_accounts, keep_nodes
from joulebook.books.site import known_subtree, with_known_subtrees
from joulebook.core.accounts import Association
from joulebook.core.jobs import JobQuery
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import settings_from
from joulebook.core.zones import Days
from joulebook.reports.mail.records import Period
from joulebook.store.accounts import EVERYTHING, overseen_accounts
from joulebook.store.database import Database
from joulebook.store.nodes import manager_nodes
from joulebook.store.pivot import Measure, PivotQuery, read_pivot
from joulebook.store.summaries import read_reports
from joulebook.watcher.mail import edition
from tests.support.budgets import add_jobs, at, books_with, budget, busy, standing
from tests.support.simulated_node import NODE, Work, every, sampled

MOVE = "2026-03-10T12:00"
NOW = "2026-03-20"
EARLY = [busy(1, "2026-03-02", 80, "optics"), busy(2, "2026-03-10T09:00", 4, "optics")]
LATE = [busy(3, "2026-03-10T13:00", 2, "optics"), busy(4, "2026-03-15", 5, "optics")]


def tree(**parents):
    parents = {"physics": "root", "arts": "root"} | parents
    accounts = [Association(account=a, parent=p, shares=1, coordinators=(f"{a}-head",)) for a, p in parents.items()]
    return accounts + [Association(account=name, user=f"{name}-user", shares=1) for name in parents]


def told(books, listed, when, cluster=""):
    books.database.write(partial(keep_accounts, site=books.site, cluster=cluster, listed=listed, now_s=at(when)))


def edited(books, listed, when):
    path = books.site.settings.path("tree.txt")
    rows = [f"{one.account}|{one.user or ''}|{one.parent or ''}|1" for one in listed]
    path.write_text("\n".join(["Account|User|ParentName|Share", *rows]) + "\n")
    os.utime(path, (at(when), at(when)))


@pytest.fixture(params=[told, edited])
def site(request, tmp_path):
    """Optics has used 84 kWh below physics. `change` gives the site another tree."""
    settings = "[fairshare]\nhalf_life_days = 0\n" + 'tree = "tree.txt"\n' * (request.param is edited)
    with books_with(tmp_path, [], settings, tree=[]) as books:
        request.param(books, tree(optics="physics"), "2026-03-05")
        add_jobs(books, *EARLY)
        books.change = partial(request.param, books)
        yield books


@pytest.fixture
def followed(tmp_path):
    with books_with(tmp_path, EARLY + LATE, tree=[]) as books:
        told(books, tree(optics="physics"), "2026-03-05")
        yield books


def used_kwh(books, **period):
    return [one.used.kwh for one in standing(books, NOW, budget("physics", **period), budget("arts", **period))]


def test_a_deleted_account_keeps_its_use_in_its_parent(site):
    site.change(tree(), MOVE)
    assert used_kwh(site) == approx([84, 0])
    site.catch_up()
    assert used_kwh(site) == approx([84, 0])


def test_a_moved_account_counts_where_it_was_when_each_job_started(site):
    add_jobs(site, *LATE)
    site.change(tree(optics="arts"), MOVE)
    assert used_kwh(site) == approx([84, 7])
    site.catch_up()
    assert used_kwh(site, since="2026-03-10T10:00") == approx([3, 7])
    with site.database.read() as connection:
        for account, ids, kwh, days in (("physics", "12", 84, 5), ("arts", "34", 7, 2), ("optics", "1234", 91, 6)):
            query = with_known_subtrees(connection, site.site.settings, JobQuery(accounts=(account,)))
            assert "".join(one.report.job.id for one in read_reports(connection, query)) == ids
            subtree = known_subtree(connection, site.site.settings, [account])
            for by in ("week", "day", "job"):
                measures = {"mj": Measure("", "facility_mj"), "found": Measure("", "finding:timeout")}
                asked = PivotQuery(by=[by], measures=measures, subtree=subtree)
                assert sum(read_pivot(connection, asked, EVERYTHING, Days(UTC)).columns["mj"]) == approx(kwh * 3.6e9)
            daily = StoredBudgets(connection, site.site, at(NOW)).use.daily(subtree, None, (at("2026-03-01"), at(NOW)))
            assert sum(amounts.kwh > 0 for _, amounts in daily) == days


def test_an_account_that_moves_back_leaves_only_the_time_between(site):
    add_jobs(site, *LATE)
    site.change(tree(optics="arts"), MOVE)
    site.catch_up()
    site.change(tree(optics="physics"), "2026-03-12")
    assert used_kwh(site) == approx([89, 2])


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("parents", [{"optics": "arts"}, {}])
def test_the_former_parent_keeps_the_usage_in_fair_share(site, parents, stored):
    site.change(tree(**parents), MOVE)
    if stored:
        keep_usage(site.database, site.site, at(NOW))
    factors = {one.user: one.factor for one in site.database.fetch(share_list, site.site, at(NOW)).shares}
    assert factors["arts-user"] > factors["physics-user"]


@pytest.mark.parametrize(("first", "second"), [(told, edited), (edited, told)])
def test_the_past_outlasts_a_change_between_the_file_and_the_managers_tree(tmp_path, first, second):
    for source, parent, when, jobs in ((first, "physics", "2026-03-05", EARLY), (second, "arts", MOVE, LATE)):
        with books_with(tmp_path, [], '[fairshare]\ntree = "tree.txt"\n' * (source is edited), tree=[]) as books:
            source(books, tree(optics=parent), when)
            add_jobs(books, *jobs)
            assert used_kwh(books) == approx([84, 7 * (jobs is LATE)])


def test_a_managers_tree_that_was_never_in_use_is_no_past_of_the_file(tmp_path):
    with books_with(tmp_path, [], '[fairshare]\ntree = "tree.txt"\n', tree=[]) as books:
        told(books, tree(optics="arts"), "2026-03-01")
        edited(books, tree(optics="physics"), MOVE)
        add_jobs(books, *EARLY)
        assert used_kwh(books) == approx([84, 0])


def test_an_old_copy_of_the_file_that_is_put_back_rewrites_no_past(tmp_path):
    with books_with(tmp_path, [], '[fairshare]\ntree = "tree.txt"\n', tree=[]) as books:
        edited(books, tree(optics="physics"), "2026-03-05")
        add_jobs(books, *EARLY)
        edited(books, tree(optics="arts"), "2026-01-01")
        assert used_kwh(books) == approx([84, 0])


def test_an_empty_answer_ends_no_account(followed):
    told(followed, [], MOVE)
    assert followed.database.fetch(overseen_accounts, "physics-head") == {"physics", "optics"}


def test_the_right_to_see_jobs_follows_the_present_tree(followed):
    def overseen():
        return [followed.database.fetch(overseen_accounts, f"{name}-head") for name in ("physics", "arts", "optics")]

    told(followed, tree(optics="arts"), MOVE)
    assert overseen() == [{"physics"}, {"arts", "optics"}, {"optics"}]
    told(followed, tree(), "2026-03-18")
    assert overseen() == [{"physics"}, {"arts", "optics"}, set()]


def test_a_renamed_cluster_keeps_its_past_and_no_former_rights(followed):
    told(followed, tree(optics="arts"), MOVE, cluster="Lab")
    assert used_kwh(followed) == approx([84, 7])
    assert followed.database.fetch(overseen_accounts, "physics-head") == {"physics"}


@pytest.mark.slow
def test_a_digest_has_what_its_reader_may_see_and_was_theirs(followed, monkeypatch):
    told(followed, tree(optics="arts"), MOVE)
    monkeypatch.setattr(edition.Edition, "_piece", lambda _, reader, content: (reader, content.sums.jobs))
    pieces = edition.Edition(followed.database, followed.site.settings, Period(at("2026-03-01"), at(NOW))).pieces()
    assert dict(pieces) == {"alice": 4, "arts-head": 2, "optics-head": 4}


def listed(books, when, cluster="lab", **cores):
    nodes = [NodeInfo(name, cluster or None, cores=count, threads_per_core=1) for name, count in cores.items()]
    books.database.write(partial(keep_nodes, site=books.site, cluster=cluster, listed=nodes, now_s=at(when)))
    books.catch_up()


@pytest.fixture
def sized(tmp_path):
    """The manager alone says how large nodes are. One busy core draws 2000 W over the number of cores."""
    settings = {"site": {"timezone": "UTC", "pue": 2}, "manager": {"kind": "none"}}
    with Database(tmp_path / "site.db", create=True) as database:
        yield Books(database, settings_from(settings | {"hardware": [{"idle_watts": 400, "max_watts": 2000}]}))


def job_kwh(books):
    books.mark_for_recomputing(at("2026-03-01"), at(NOW), charges_too=False)
    books.catch_up()
    with books.database.read() as connection:
        return [one.report.energy.total_j / 3.6e6 for one in read_reports(connection, JobQuery())]


def on_n1(job_id, start, cluster="lab"):
    return busy(job_id, start, 1, node_list="n1", cluster=cluster)


@pytest.mark.parametrize(("later", "kwh"), [({"n1": 8}, 0.25), ({"n2": 8}, 0.5)])
def test_a_resized_or_retired_node_keeps_its_size_for_earlier_jobs(sized, later, kwh):
    listed(sized, "2026-03-05", n1=4)
    listed(sized, MOVE, **later)
    add_jobs(sized, on_n1(1, "2026-03-02"), on_n1(2, "2026-03-15"))
    assert job_kwh(sized) == approx([0.5, kwh])


def test_nodes_follow_their_jobs_to_the_clusters_new_name(sized):
    listed(sized, "2026-03-01", n1=4)
    add_jobs(sized, on_n1(1, "2026-03-02"))
    add_jobs(sized, on_n1(1, "2026-03-02", "Lab"), on_n1(2, "2026-03-03", "Lab"))
    assert [node.cluster for node in sized.database.fetch(manager_nodes)] == ["Lab"]
    assert job_kwh(sized) == approx([0.5, 0.5])


def test_a_replay_has_the_nodes_of_its_time(sized):
    listed(sized, "2026-03-05", n1=4, n2=4)
    listed(sized, MOVE, n1=8, n3=8)
    found = [sized.database.fetch(sized.site.hardware_at, at(when)) for when in ("2026-03-01", NOW)]
    assert [{node.name: node.cores for node in own} for own in found] == [{"n1": 4, "n2": 4}, {"n1": 8, "n3": 8}]


@pytest.mark.parametrize("earlier", [{}, {"n2": 8}])
def test_jobs_that_were_stored_before_their_node_was_listed_get_its_size(sized, earlier):
    if earlier:
        listed(sized, "2026-03-01", **earlier)
    add_jobs(sized, on_n1(1, "2026-03-02"))
    listed(sized, MOVE, n1=4, **earlier)
    assert standing(sized, NOW, budget())[0].used.kwh == approx(1)


@pytest.mark.parametrize("name", ["Lab", "other", ""])
def test_a_renamed_cluster_lists_its_nodes_once_and_keeps_their_past(sized, name):
    listed(sized, "2026-03-01", n1=4, n2=4)
    listed(sized, "2026-03-05", n1=8, n2=4)
    listed(sized, MOVE, name, n1=8, n2=4)
    assert [node.name for node in sized.database.fetch(manager_nodes)] == ["n1", "n2"]
    add_jobs(sized, on_n1(1, "2026-03-02"), on_n1(2, "2026-03-06"), on_n1(3, "2026-03-15", name or None))
    assert job_kwh(sized) == approx([0.5, 0.25, 0.25])


@pytest.mark.parametrize("imports", [[(0,), (1,)], [(1,), (0,)], [(0, 1)]])
def test_a_node_that_only_its_collector_describes_keeps_its_size_for_earlier_jobs(sized, imports):
    def boot(day):
        """An hour in which a job keeps one core busy, and no meter is read."""
        since, node = day * 86_400, replace(NODE, cores=(4, 8)[day])
        work = Work(str(day), 1, 1, start=since, end=since + 3601)
        return sampled(every(300, since + 3600, since), work=[work], node=node, boot=str(day), booted=since - 60)

    for days in imports:
        sized.put_blocks([block for day in days for block in boot(day)])
        sized.catch_up()
    first = sorted(job_kwh(sized))
    sized.mark_for_recomputing(at("2026-03-01"), at(NOW), charges_too=True)
    assert first == sorted(job_kwh(sized)) == approx([0.25, 0.5])
