import json
from datetime import UTC

import pytest
from msgspec.structs import replace

from joulebook.budget.budgets_file import read_budget_file
from joulebook.core.errors import InputError
from tests.support.budgets import SETTINGS, budget

MARCH = ("--since", "2026-03-01", "--until", "2026-04-01")
LISTING = """JobID|User|Account|State|Start|End|Elapsed|AllocCPUS|TotalCPU
1|alice|physics|COMPLETED|2026-02-28T22:00:00|2026-03-01T10:00:00|12:00:00|1|12:00:00
"""


@pytest.fixture
def run(joulebook, tmp_path):
    (tmp_path / "site.toml").write_text(SETTINGS)
    return lambda *words: joulebook(*words, "--config", "site.toml", "--db", "site.db", cwd=tmp_path)


def shown(run, action="show"):
    done = run("budget", action, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["budgets" if action == "show" else "changes"]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("words", ["budget show", "budget history", "token list"])
def test_an_empty_table_replaces_an_earlier_one(words, run, tmp_path):
    (tmp_path / "jobs.txt").write_text(LISTING)
    run("import", "jobs.txt")
    (tmp_path / "table.txt").write_text("yesterday's rows")
    assert run(*words.split(), "-o", "table.txt").returncode == 0
    assert (tmp_path / "table.txt").read_text() == ""


@pytest.mark.slow
def test_a_budget_is_set_topped_up_and_deleted_and_each_change_is_recorded(run, tmp_path):
    (tmp_path / "jobs.txt").write_text(LISTING)
    run("import", "jobs.txt")
    run("budget", "set", "physics", "--kwh", 5, *MARCH)
    expected = {"account": "physics", "limit_kwh": 5, "used_kwh": 10, "limit_co2e_kg": None, "used_co2e_kg": 1}
    (first,) = shown(run)
    assert ({key: first[key] for key in expected}, first["state"]) == (pytest.approx(expected), "exhausted")
    run("budget", "set", "physics", "--kwh", 12, *MARCH, "--reason", "second grant")
    assert run("budget", "show").stdout.split("\n")[1].split() == [
        *("physics", "2026-03-01", "2026-04-01", "12", "kWh", "10", "kWh", "2", "kWh", "warning")
    ]
    assert [run("budget", "delete", "physics").returncode for _ in range(2)] == [0, 1]
    changes = shown(run, "history")
    assert [(one["action"], one["previous_kwh"], one["kwh"], one["reason"]) for one in changes] == [
        ("set", None, 5, None),
        ("replace", 5, 12, "second grant"),
        ("delete", 12, None, None),
    ]
    assert all(one["by"] for one in changes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("physics", *MARCH), "needs a limit"),
        (("physics", "--kwh", "nan", *MARCH), "from 0 to"),
        (("physics", "--kwh", "1", "--since", "2026-04-01", "--until", "2026-03-01"), "before until"),
        (("physics", "--kwh", "1", "--since", "2026-04-01"), "needs an end"),
        (("--kwh", "1", *MARCH), "needs an account"),
        (("physics", "--kwh", "50.000", *MARCH), "Write 50000 or 50.0000"),
    ],
)
def test_a_wrong_budget_is_refused_before_a_database_is_made(run, tmp_path, words, cause):
    done = run("budget", "set", *words)
    assert (done.returncode, cause in done.stderr, (tmp_path / "site.db").exists()) == (2, True, False)


def test_a_file_is_loaded_whole_or_not_at_all(run, tmp_path):
    good = "account,kwh,since,until\nphysics,10,2026-03-01,2026-04-01\n"
    (tmp_path / "good.csv").write_text(good)
    (tmp_path / "bad.csv").write_text(good.replace("10", "99") + "optics,lots,2026-03-01,2026-04-01\n")
    assert run("budget", "load", "good.csv").returncode == 0
    assert "bad.csv, line 3" in run("budget", "load", "bad.csv").stderr
    assert [one["limit_kwh"] for one in shown(run)] == [10]


def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path):
    text = "Grants\r\n\r\nAccount;CO₂e (kg);Since;Renews;Carry-over\r\nphysics;1.200,5;15.03.2026;Monthly;TRUE\r\n"
    (tmp_path / "b.csv").write_text(text, encoding="utf-8-sig")
    wanted = budget(since="2026-03-15", until=None, co2e_kg=1200.5, renews="month", carry_over=True)
    assert read_budget_file(str(tmp_path / "b.csv"), UTC) == [(replace(wanted, unstated=("kwh", "cost")), None)]


def test_two_limits_for_one_budget_in_a_file_are_refused(tmp_path):
    (tmp_path / "b.csv").write_text("user,kwh,since,until\na,1,2026-03-01,2026-04-01\na,2,2026-03-01,2026-04-01\n")
    with pytest.raises(InputError, match="line 3: line 2 has another"):
        read_budget_file(str(tmp_path / "b.csv"), UTC)


def terms(run):
    (one,) = shown(run)
    return one["limit_kwh"], one["limit_co2e_kg"], one["limit_cost"], one["renews"], one["carry_over"]


@pytest.mark.slow
def test_what_a_command_does_not_name_stays_as_it_is(run):
    run("budget", "set", "physics", "--kwh", 5, "--co2e-kg", 2, "--cost", 3, "--renews", "year", "--carry-over", *MARCH)
    assert "9 kWh and 2 kg" in run("budget", "set", "physics", "--kwh", 9, *MARCH).stderr
    assert terms(run) == (9, 2, 3, "year", True)
    run("budget", "set", "physics", "--cost", "none", "--renews", "never", *MARCH)
    assert terms(run) == (9, 2, None, None, False)
    refused = run("budget", "set", "physics", "--kwh", "none", "--co2e-kg", "none", *MARCH)
    assert (refused.returncode, "needs a limit" in refused.stderr) == (2, True)
    assert terms(run) == (9, 2, None, None, False)


@pytest.mark.slow
def test_what_a_file_leaves_out_or_empty_stays_as_it_is(run, tmp_path):
    run("budget", "set", "physics", "--kwh", 5, "--co2e-kg", 2, "--cost", 3, "--renews", "year", *MARCH)
    (tmp_path / "b.csv").write_text("account,kwh,cost,renews,since,until\nphysics,9,none,,2026-03-01,2026-04-01\n")
    run("budget", "load", "b.csv")
    assert terms(run) == (9, 2, None, "year", False)


def test_a_cap_whose_point_may_mark_thousands_is_refused(run):
    run("budget", "set", "physics", "--kwh", 5, *MARCH)
    refused = run("power", "set", "15.000")
    assert (refused.returncode, "Write 15000 or" in refused.stderr) == (2, True)


def test_a_change_that_cannot_reach_the_watcher_is_not_called_incomplete(joulebook, tmp_path):
    (tmp_path / "token").write_text("")
    (tmp_path / "site.toml").write_text('[watcher]\nurl = "http://127.0.0.1:1"\ntoken_file = "token"\n')
    done = joulebook("budget", "set", "physics", "--cost", "none", *MARCH, "--config", "site.toml", cwd=tmp_path)
    assert done.returncode and "is empty" in done.stderr and "needs a limit" not in done.stderr
