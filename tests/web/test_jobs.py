import json

import pytest
from sqlalchemy import true

from joulebook.books.books import Books
from joulebook.client import remote
from joulebook.client.places import Places
from joulebook.core.jobs import JobQuery
from joulebook.core.settings import load_settings
from joulebook.store import summaries
from joulebook.store.database import Database
from joulebook.store.summaries import report_page
from tests.support.simulated_node import Work
from tests.support.watcher import ALONE, Watcher

SETTINGS = ALONE + "[rules]\nmin_elapsed_s = 60\n[[hardware]]\ncores = 8\nidle_watts = 100\nmax_watts = 400\n"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    running = Watcher(tmp_path_factory.mktemp("watcher"), SETTINGS)
    jobs = [
        Work(str(number), 8, 1, number * 1000, number * 1000 + 300).listed(
            user="alice" if number <= 5 else "bob",
            name="sweep" if number <= 5 else f"run-{number}",
            cpu_time_s=100.0 * number,
            **({"id": f"1_{number}", "array_id": "1"} if number <= 5 else {}),
        )
        for number in range(1, 8)
    ]
    with Database(running.db) as database:
        books = Books(database, load_settings(running.config))
        books.put_jobs(jobs)
        books.catch_up()
    with running:
        yield running


def ids(reply):
    return [job["id"] for job in reply.json()["jobs"]]


def test_the_route_gives_the_document_of_the_report(watcher, joulebook):
    local = joulebook(
        "report", "--db", watcher.db, "--config", watcher.config, "--format", "json", "--since", "2000-01-01"
    )
    document = watcher.get("/api/v1/jobs?since=2000-01-01").json()
    assert document == json.loads(local.stdout)
    assert len(document["jobs"]) == 7
    api = watcher.get("/openapi.json").json()
    schema = api["paths"]["/api/v1/jobs"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"].keys() == document.keys()


def test_filters_select_as_the_flags_do(watcher):
    assert ids(watcher.get("/api/v1/jobs?user=bob,carol")) == ["6", "7"]
    assert ids(watcher.get("/api/v1/jobs?job=1_2&job=7")) == ["1_2", "7"]
    assert ids(watcher.get("/api/v1/jobs?name=*-6")) == ["6"]
    start = watcher.get("/api/v1/jobs?job=2").json()["jobs"][0]["start"]
    assert ids(watcher.get(f"/api/v1/jobs?until={start.replace('Z', '+00:00')}")) == ["1_1"]


@pytest.mark.parametrize(
    "query",
    ["since=soon", "since=2026-02-01&until=2026-01-01", "limit=10001", "cursor=x", "user=", "job=" + "1," * 1001],
)
def test_a_wrong_query_is_a_problem(watcher, query):
    reply = watcher.get(f"/api/v1/jobs?{query}")
    assert (reply.status_code, reply.json()["status"]) == (422, 422)


def test_a_user_sees_only_their_own_jobs(watcher):
    token = watcher.token("user", user="bob")
    for query, seen in {"": ["6", "7"], "user=alice": [], "user=alice,bob": ["6", "7"], "job=1": []}.items():
        assert ids(watcher.get(f"/api/v1/jobs?{query}", token)) == seen


def test_links_lead_through_every_job_once(watcher):
    pages, query = [], "?limit=2&user=alice"
    while query:
        reply = watcher.get(f"/api/v1/jobs{query}")
        pages.append(ids(reply))
        query = reply.links.get("next", {}).get("url")
        assert bool(query) == bool(reply.json()["scope"])
    assert pages == [["1_1", "1_2"], ["1_3", "1_4"], ["1_5"]]


def test_the_client_joins_pages_into_the_report_of_a_single_page(watcher, monkeypatch):
    with Places(load_settings(), watcher=watcher.url, token_file=str(watcher.token_file())).open_client() as client:
        whole = client.report(JobQuery()).report
        assert len(whole.jobs) == 7 and whole.jobs[0].findings
        monkeypatch.setattr(remote, "MAX_JOBS_PER_PAGE", 2)
        assert client.report(JobQuery()).report == whole


@pytest.mark.parametrize(
    ("name", "most", "expected"),
    [
        ("run-*", 9, [[], ["6"], ["7"]]),
        ("none", 9, [[], [], []]),
        ("sweep", 2, [["1_1", "1_2"], ["1_3", "1_4"], ["1_5"], []]),
    ],
)
def test_a_search_by_name_reads_few_jobs_a_page_and_misses_none(watcher, monkeypatch, name, most, expected):
    monkeypatch.setattr(summaries, "MAX_ROWS_SEARCHED", 3)
    pages, after = [], 0
    with Database(watcher.db) as database, database.read() as connection:
        while after is not None:
            found, after = report_page(connection, JobQuery(name_glob=name), true(), after, most)
            pages.append([one.report.job.id for one in found])
    assert pages == expected
