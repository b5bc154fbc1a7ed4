import csv
import io
import json
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from joulebook.books.books import Books
from joulebook.core.errors import LimitError
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.store import pivot as stored_pivot
from joulebook.store.accounts import EVERYTHING, save_account_tree
from joulebook.store.database import Database
from joulebook.store.pivot import DIMENSION_TITLES, all_measures, node_shares, weighted_nodes
from tests.support.departments import TREE
from tests.support.watcher import ALONE, Watcher

SETTINGS = ALONE + '[site]\ntimezone = "Europe/Berlin"\n[[hardware]]\ncores = 8\nidle_watts = 100\nmax_watts = 400\n'
# The clocks went forward that Sunday, and the next day began a week and a month.
SUNDAY_S = datetime(2024, 3, 31, 23, tzinfo=ZoneInfo("Europe/Berlin")).timestamp()


def job(id_, user, hours, used, start_s=SUNDAY_S - 20 * 86_400, **fields):
    elapsed_s = hours * 3600
    times = {"submit_s": start_s, "start_s": start_s, "end_s": start_s + elapsed_s, "elapsed_s": elapsed_s}
    usual = {"name": "run", "state": "COMPLETED", "node_list": "n1", "nodes": 1, "account": "lab"}
    return Job(id=id_, user=user, cpus=8, cpu_time_s=8 * elapsed_s * used, **times, **usual | fields)


OUTER = job("1", "ann", 9, 1.0, script="fit.sh", gpus=1, gpu_utilization=0.9)
# The first task is fine alone, and the array is not. The failures are in a row only when taken together.
FIRST = [
    OUTER,
    job("2", "ann", 1, 0.1, name="=1+1", gpus=1, gpu_utilization=0.1),
    job("3", "bob", 2, 0.9, SUNDAY_S, node_list="n[1-2]", nodes=2),
    job("4_1", "cy", 1, 0.6, array_id="4"),
    job("5", "dee", 1, 0.9, state="FAILED", exit_code=1),
]
LATER = [
    *(job(f"4_{task}", "cy", 1, 0.05, array_id="4") for task in (2, 3, 4)),
    *(job(str(n), "dee", 1, 0.9, SUNDAY_S - 20 * 86_400 + n * 4000, state="FAILED", exit_code=1) for n in (6, 7)),
    job("inner", "ann", 1, 1.0, parent=OUTER.key, manager="flux"),
]


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    running = Watcher(tmp_path_factory.mktemp("watcher"), SETTINGS)
    with Database(running.db) as database:
        books = Books(database, load_settings(running.config))
        for jobs in (FIRST, LATER):
            books.put_jobs(jobs)
            books.catch_up()
    with running:
        yield running


def table(watcher, query, token=None):
    columns = watcher.get(f"/api/v1/pivot?{query}", token).raise_for_status().json()["columns"]
    return list(zip(*(column["values"] for column in columns)))


@pytest.mark.parametrize("dimension", DIMENSION_TITLES)
def test_every_dimension_adds_up_to_the_jobs_without_the_nested_one(watcher, dimension):
    outer = [one for one in watcher.get("/api/v1/jobs").json()["jobs"] if one["id"] != "inner"]
    _, jobs, energies_kwh = zip(*table(watcher, f"by={dimension}&measure=jobs&measure=energy_kwh"))
    assert sum(jobs) == pytest.approx(10)
    assert sum(energies_kwh) * 3.6e6 == pytest.approx(sum(one["energy_j"] for one in outer))


def test_efficiencies_are_ratios_of_sums_and_unknown_is_not_zero(watcher):
    rows = table(watcher, "by=user&measure=cpu_percent&measure=gpu_percent")
    assert rows[0] == pytest.approx(("ann", 91, 82, 80, 10))
    assert rows[1][2] is None


@pytest.mark.parametrize("narrowed", ["", "&state=COMPLETED", "&name=run"])
@pytest.mark.parametrize(
    ("period", "labels"),
    [("day", ["2024-03-31", "2024-04-01"]), ("week", ["2024-W13", "2024-W14"]), ("month", ["2024-03", "2024-04"])],
)
def test_periods_end_at_the_sites_midnight_in_every_table(watcher, period, labels, narrowed):
    assert table(watcher, f"by={period}&user=bob&measure=cpu_hours{narrowed}") == [(label, 8) for label in labels]


@pytest.mark.parametrize(
    ("bound", "hours"), [("since=2024-04-01", 8), ("until=2024-04-01", 8), ("since=2024-03-31", 16)]
)
def test_bounds_are_whole_days(watcher, bound, hours):
    assert table(watcher, f"user=bob&measure=cpu_hours&{bound}") == [(hours,)]


def test_a_job_is_divided_among_its_nodes(watcher):
    assert table(watcher, "by=node&user=bob&measure=cpu_hours") == [("n1", 8), ("n2", 8)]
    assert node_shares(weighted_nodes({"a": 1, "b": 3})) == {"a": 0.25, "b": 0.75}
    assert node_shares("n[1-") == node_shares(None) == {None: 1}


@pytest.mark.parametrize("rule", ["cpu-underuse", "repeated-failure"])
def test_findings_are_the_reports_even_when_the_jobs_arrived_apart(watcher, rule):
    listed = watcher.get("/api/v1/jobs").json()["jobs"]
    expected = {one["id"] for one in listed if rule in [finding["rule"] for finding in one["findings"]]}
    assert expected & {"4_1", "5"}
    assert {id_ for id_, percent, _ in table(watcher, f"by=job&measure=finding:{rule}") if percent} == expected
    assert table(watcher, f"measure=finding:{rule}") == [(10 * len(expected), 10)]


@pytest.mark.parametrize("other", ["week", "day", "program"])
def test_a_user_sees_only_their_own(watcher, other):
    token = watcher.token("user", user="bob")
    assert {row[0] for row in table(watcher, f"by=user&by={other}", token)} == {"bob"}
    assert table(watcher, f"by={other}&user=ann", token) == table(watcher, "user=ann", token) == []


def test_a_formula_stays_text_in_the_csv(watcher):
    reply = watcher.get("/api/v1/pivot?by=name&measure=jobs&format=csv")
    rows = list(csv.reader(io.StringIO(reply.content.decode("utf-8-sig"))))
    assert rows == [["Job name", "Jobs"], ["'=1+1", "1"], ["run", "9"]]


@pytest.mark.parametrize("query", ["by=record", "measure=x", "since=0001-01-01", "since=2024-02-01&until=2024-01-01"])
def test_a_bad_query_is_refused(watcher, query):
    reply = watcher.get(f"/api/v1/pivot?{query}")
    assert (reply.status_code, json.loads(reply.text)["status"]) == (422, 422)


def test_limits_on_rows_and_time_are_kept(watcher, monkeypatch):
    monkeypatch.setattr(stored_pivot, "MAX_ROWS", 3)
    query = stored_pivot.PivotQuery(by=["job"], measures={"jobs": all_measures(None, {})["jobs"]})
    with Database(watcher.db) as database, database.read() as connection:
        days = Books(database, load_settings(watcher.config)).site.days(connection)
        with pytest.raises(LimitError, match="more than 3 rows"):
            stored_pivot.read_pivot(connection, query, EVERYTHING, days)
        monkeypatch.setattr(stored_pivot, "MAX_QUERY_S", 0.5)
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
        with pytest.raises(LimitError, match="takes more than"), stored_pivot._time_limit(connection):
            connection.exec_driver_sql(endless)


def test_the_time_limit_holds_between_statements_and_while_nodes_are_divided(watcher, monkeypatch):
    def slow_shares(label):
        time.sleep(0.3)  # longer than the limit
        return node_shares(label)

    monkeypatch.setattr(stored_pivot, "MAX_QUERY_S", 0.2)
    monkeypatch.setattr(stored_pivot, "node_shares", slow_shares)
    query = stored_pivot.PivotQuery(by=["node"], measures={"jobs": all_measures(None, {})["jobs"]})
    long = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000000) SELECT max(i) FROM n"
    with Database(watcher.db) as database, database.read() as connection:
        days = Books(database, load_settings(watcher.config)).site.days(connection)
        with pytest.raises(LimitError, match="takes more than"):
            stored_pivot.read_pivot(connection, query, EVERYTHING, days)
        with pytest.raises(LimitError, match="takes more than"), stored_pivot._time_limit(connection):
            slow_shares(None)
            connection.exec_driver_sql(long)


def test_a_coordinator_sums_their_accounts_and_their_own_jobs_in_every_table(tmp_path):
    running = Watcher(tmp_path, SETTINGS)
    held = [("ann", "physics", 1), ("bob", "optics", 2), ("bob", "chemistry", 4), ("prof", "chemistry", 8)]
    with Database(running.db) as database:
        books = Books(database, load_settings(running.config))
        database.write(lambda connection: save_account_tree(connection, "", TREE))
        books.put_jobs([job(str(hours), user, hours, 0.1, account=account) for user, account, hours in held])
        books.catch_up()
    with running:
        token = running.token("user", user="prof")
        for narrowed in ("", "&since=2024-01-02", "&name=run"):
            rows = table(running, f"by=user&measure=cpu_hours&measure=finding:cpu-underuse{narrowed}", token)
            assert rows == [("ann", 8, 100, 1), ("bob", 16, 100, 1), ("prof", 64, 100, 1)]


def test_the_viewer_is_sent_compressed_and_once(watcher):
    reply = watcher.get("/static/perspective-anywidget.js", "", headers={"Accept-Encoding": "gzip"})
    assert reply.num_bytes_downloaded < 0.8 * len(reply.content)
    assert watcher.get(reply.url.path, "", headers={"If-None-Match": reply.headers["etag"]}).status_code == 304
