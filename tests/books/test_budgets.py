import tempfile
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple, replace
from pytest import approx

from joulebook.books.budgets import StoredBudgets
from joulebook.budget.budgets import periods_up_to
from joulebook.core.accounts import Association
from joulebook.managers import lookup
from joulebook.watcher.budget_warnings import warn_of_budgets, warning_letter
from joulebook.watcher.tasks import all_tasks
from tests.support.budgets import add_jobs, at, books_with, budget, busy, grant, standing
from tests.support.stored import rows_of

MAIL = '[mail]\nsendmail = "/bin/true"\ndomain = "example.org"\nadministrators = ["boss"]\n'
DAY_S = 86_400


def test_use_rolls_up_the_tree_in_every_unit(tmp_path):
    jobs = [
        busy(1, "2026-03-02", 3),
        busy(2, "2026-03-03", 5, "optics", "bobby"),
        busy(3, "2026-03-03", 7, "chemistry"),
    ]
    holders = [budget(name, kwh=10) for name in ("optics", "physics", "root")]
    holders += [budget(None, kwh=10, user="alice"), budget("physics", kwh=10, user="bobby")]
    with books_with(tmp_path, jobs) as books:
        states = standing(books, "2026-03-20", *holders)
    assert [one.used.kwh for one in states] == approx([5, 8, 15, 10, 5])
    assert [one.state for one in states] == ["ok", "warning", "exhausted", "exhausted", "ok"]
    assert states[1].used == approx((8, 0.8, 2))
    assert states[1].accounts.holds(None, "optics")
    assert not states[1].accounts.holds(None, "chemistry")


def test_the_tree_may_come_from_a_file(tmp_path):
    (tmp_path / "tree.txt").write_text("Account|User|ParentName|Share\nroot|||1\nlab||root|1\nphysics||lab|1\n")
    with books_with(tmp_path, [busy(1, "2026-03-02", 3)], '[fairshare]\ntree = "tree.txt"\n', tree=[]) as books:
        assert standing(books, "2026-03-20", budget("lab", kwh=10))[0].used.kwh == approx(3)


def test_with_no_stored_tree_the_manager_is_asked_and_with_none_at_all_a_note_says_so(tmp_path, monkeypatch):
    with books_with(tmp_path, [busy(1, "2026-03-02", 3)], tree=[]) as books:
        assert "No account tree" in grant(books, budget("lab", kwh=10)).notes[0]
        feed = SimpleNamespace(accounts=lambda: [Association(account="physics", parent="lab")])
        monkeypatch.setattr(lookup, "local_manager", lambda _: SimpleNamespace(feed=lambda: feed))
        assert standing(books, "2026-03-20")[0].used.kwh == approx(3)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    parents=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    runs=st.lists(st.tuples(st.integers(0, 9), st.sampled_from("uv"), st.integers(0, 4 * DAY_S), st.integers(1, 60))),
    edges=st.lists(
        st.integers(0, 6 * DAY_S) | st.sampled_from([DAY_S, 3 * DAY_S]), min_size=2, max_size=2, unique=True
    ),
)
def test_an_accounts_use_is_the_sum_of_its_childrens(parents, runs, edges):
    names, first_s = [f"a{n}" for n in range(len(parents) + 1)], at("2026-03-01")
    parent_of = {names[n + 1]: names[parent % (n + 1)] for n, parent in enumerate(parents)}
    tree = [Association(account=name, parent=parent_of.get(name)) for name in names]
    # Each account has users of its own, who are its children too.
    placed = [(names[place % len(names)], *rest) for place, *rest in runs]
    jobs = [busy(n, first_s + start, hours, name, name + who) for n, (name, who, start, hours) in enumerate(placed)]
    since_s, until_s = (first_s + edge for edge in sorted(edges))
    holders = [(name, user) for name in names for user in (None, f"{name}u", f"{name}v")]
    budgets = [replace(budget(name, kwh=1, user=user), since_s=since_s, until_s=until_s) for name, user in holders]
    with tempfile.TemporaryDirectory() as folder, books_with(Path(folder), jobs, tree=tree) as books:
        used = {holder: state.used for holder, state in zip(holders, standing(books, "2026-04-01", *budgets))}
    for name in names:
        children = [(child, None) for child in parent_of if parent_of[child] == name]
        children += [(name, name + who) for who in "uv"]
        assert used[name, None] == approx([sum(unit) for unit in zip(*map(used.get, children))])
    hours_inside = sum(max(min(job.end_s, until_s) - max(job.start_s, since_s), 0) for job in jobs) / 3600
    assert used["a0", None].kwh == approx(hours_inside, abs=1e-6)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("since", "until", "kwh"),
    [
        ("2026-03-01", "2026-04-01", 44),
        ("2026-02-01", "2026-03-01", 4),
        ("2026-02-28T22:30", "2026-03-02T06:00", 31.5),
        ("2026-03-01T10:00", "2026-03-01T10:30", 0.5),
        ("2030-01-01", "2031-01-01", 0),
    ],
)
def test_a_job_is_split_at_the_periods_edges(tmp_path, since, until, kwh):
    with books_with(tmp_path, [busy(1, "2026-02-28T20:00", 48)]) as books:
        assert standing(books, "2026-06-01", budget(since=since, until=until, kwh=100))[0].used.kwh == approx(kwh)


def test_running_jobs_count_and_commit_up_to_their_limit_or_the_periods_end(tmp_path):
    running = {"state": "RUNNING", "end_s": None, "time_limit_s": 20 * 3600}
    jobs = [busy(1, "2026-03-31T10:00", 2, **running), busy(2, "2026-03-31T12:00", 0, "chemistry", **running)]
    with books_with(tmp_path, jobs) as books:
        ours, just_started = standing(books, "2026-03-31T12:00", budget(kwh=8), budget("chemistry", kwh=100))
        (long_after,) = standing(books, "2026-06-01", budget(until="2027-01-01", kwh=8))
    assert (ours.used.kwh, ours.committed.kwh, ours.left.kwh, ours.state) == (approx(2), approx(12), approx(6), "ok")
    assert ours.runs_out_s == approx(at("2026-03-31T18:00"), abs=1)
    assert just_started.committed.kwh == approx(12 * 2 * (0.1 + 0.4 * 0.7))
    assert long_after.committed.kwh == 0


def test_the_recent_pace_gives_the_day_on_which_it_runs_out(tmp_path):
    with books_with(tmp_path, [busy(1, "2026-03-01", 10 * 24)]) as books:
        short, ample = standing(books, "2026-03-11", budget(kwh=360), budget(kwh=1000))
    assert short.runs_out_s == approx(at("2026-03-16"), abs=1)
    assert ample.runs_out_s is None


def test_any_limit_can_exhaust_a_budget(tmp_path):
    budgets = [budget(kwh=100, co2e_kg=1), budget(kwh=100, cost=3), budget("chemistry", kwh=0)]
    with books_with(tmp_path, [busy(1, "2026-03-02", 10)]) as books:
        assert [one.state for one in standing(books, "2026-03-20", *budgets)] == ["exhausted", "warning", "exhausted"]


def test_a_new_period_starts_afresh_and_a_top_up_leaves_the_past_alone(tmp_path):
    def monthly(kwh):
        return budget(since="2026-01-01", until=None, kwh=kwh, renews="month", carry_over=True)

    with books_with(tmp_path, [busy(1, "2026-01-05", 30), busy(2, "2026-02-05", 4)]) as books:
        grant(books, monthly(10))
        assert standing(books, "2026-01-20")[0].state == "exhausted"
        (march,) = standing(books, "2026-03-20")
        assert (march.state, march.since_s, march.limits.kwh) == ("ok", at("2026-03-01"), approx(16))
        grant(books, monthly(50), now="2026-03-20")
        assert standing(books, "2026-03-21")[0].limits.kwh == approx(56)
        assert standing(books, "2026-04-21")[0].limits.kwh == approx(106)


def test_periods_keep_their_day_and_the_sites_midnight():
    renewing = budget(since="2026-01-31", until="2026-05-10", kwh=1, renews="month")
    ends = [end_s for _, end_s in periods_up_to(renewing, at("2030-01-01"), ZoneInfo("Europe/London"))]
    assert ends == list(map(at, ["2026-02-28", "2026-03-31T00:00+01:00", "2026-04-30T00:00+01:00", "2026-05-10"]))


def test_only_budgets_in_force_are_handed_to_feedback(tmp_path):
    with books_with(tmp_path, []) as books:
        grant(books, budget(kwh=0), budget("optics", "2026-04-01", "2026-05-01", kwh=0))
        with books.database.read() as connection:
            for now, accounts in (("2026-02-01", []), ("2026-03-01", ["physics"]), ("2026-04-01", ["optics"])):
                assert [one.account for one in StoredBudgets(connection, books.site, at(now)).in_force()] == accounts


def test_a_warning_goes_once_for_each_threshold_and_period(tmp_path):
    def warned(now):
        return warn_of_budgets(books.database, books.site, at(now))

    def monthly(kwh):
        return budget("optics", until=None, kwh=kwh, renews="month")

    with books_with(tmp_path, [busy(1, "2026-03-02", 7, "optics")], MAIL) as books:
        grant(books, monthly(10))
        assert warned("2026-03-03") == 0
        add_jobs(books, busy(2, "2026-03-03", 1, "optics"))
        assert (warned("2026-03-04"), warned("2026-03-05")) == (1, 0)
        mails = rows_of(books, "outbox")
        assert sorted(row.recipient for row in mails) == ["boss", "prof"]
        add_jobs(books, busy(3, "2026-03-05", 3, "optics"))
        assert (warned("2026-03-06"), warned("2026-03-07")) == (1, 0)
        grant(books, monthly(12), now="2026-03-07")
        assert warned("2026-03-08") == 0
        add_jobs(books, busy(4, "2026-03-08", 3, "optics"), busy(5, "2026-04-02", 10, "optics"))
        assert (warned("2026-03-09"), warned("2026-04-03")) == (1, 1)
        assert len(rows_of(books, "outbox")) == 8


def test_nothing_waits_in_the_outbox_without_a_way_to_send(tmp_path):
    with books_with(tmp_path, [busy(1, "2026-03-02", 9)]) as books:
        grant(books, budget(kwh=10))
        warn_of_budgets(books.database, books.site, at("2026-03-03"))
        assert rows_of(books, "outbox") == []


@pytest.mark.parametrize("mode", ["apply", "advise"])
def test_a_warning_threatens_only_what_the_site_does(tmp_path, mode):
    with books_with(tmp_path, [busy(1, "2026-03-01", 24, "<b>")], f'[feedback]\nmode = "{mode}"\n') as books:
        (state,) = standing(books, "2026-03-02", budget("<b>", kwh=30))
        subject, text, html, _ = astuple(warning_letter(state, books.site.settings, at("2026-03-02")))
    assert subject == "The energy budget of account <b> is 80% used"
    assert "runs out on 2026-03-02" in text
    assert ("stay pending" in html) == (mode == "apply")
    assert "<b>" not in html


def test_a_site_words_its_own_warning_and_a_mistake_in_it_stops_no_mail(tmp_path, caplog):
    (own := tmp_path / "budgets/warning.txt").parent.mkdir()
    own.write_text("Grüße: {{ subject }}", encoding="utf-16")
    with books_with(tmp_path, [busy(1, "2026-03-01", 24)], f'[mail]\ntemplates_dir = "{tmp_path}"\n') as books:
        (state,) = standing(books, "2026-03-02", budget(kwh=30))
    letter = warning_letter(state, books.site.settings, at("2026-03-02"))
    assert letter.text == f"Grüße: {letter.subject}"
    own.write_text("{{ no_such_thing }}")
    text = warning_letter(state, books.site.settings, at("2026-03-02")).text
    assert "left alone" in text and "\\n" not in text and "no_such_thing" in caplog.text


def test_a_site_sets_the_shares_at_which_it_warns_and_how_often_it_looks(tmp_path):
    with books_with(tmp_path, [], "[budgets]\nwarn_at = [0.25, 0.5]\nevery_s = 40\n") as books:
        grant(books, budget(kwh=10))
        seen = []
        for day in range(2, 6):
            add_jobs(books, busy(day, f"2026-03-0{day}", 2.2))
            now = f"2026-03-0{day}T12:00"
            seen.append((standing(books, now)[0].state, warn_of_budgets(books.database, books.site, at(now))))
        assert seen == [("ok", 0), ("warning", 1), ("warning", 1), ("warning", 0)]
        assert [task.every_s for task in all_tasks(books) if task.name == "budgets"] == [40]


@pytest.mark.parametrize(("table", "day"), [("", "2026-03-21"), ("[budgets]\npace_days = 2", "2026-03-13")])
def test_a_site_says_which_days_set_the_pace(tmp_path, table, day):
    with books_with(tmp_path, [busy(1, "2026-03-09", 48)], table) as books:
        assert standing(books, "2026-03-11", budget(kwh=96))[0].runs_out_s == approx(at(day), abs=1)
