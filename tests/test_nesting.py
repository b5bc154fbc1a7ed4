"""A nested job's energy appears once in every total.

The allocation holds a whole node for 30 minutes at a mean of 250 W. One inner job keeps two cores busy throughout, and
one sleeps on a third for half of the time.
"""

import csv
import io
import tomllib
from datetime import date

import pytest
from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.footprint import total
from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.books.export import arrow_table
from joulebook.books.fairshare import keep_usage
from joulebook.books.reports import build_report, stored_batches
from joulebook.books.statements import issue_statement
from joulebook.cli.terminal.report import write_table
from joulebook.core.jobs import JobKey, JobQuery, Listing
from joulebook.core.samples import PartReading
from joulebook.core.settings import settings_from
from joulebook.core.units import DAY_S
from joulebook.core.wire import MSGPACK_TYPE
from joulebook.reports.html_report import write_html
from joulebook.reports.json_csv import write_csv
from joulebook.reports.mail.records import Period
from joulebook.reports.view import View
from joulebook.store import admission, alerts, budgets, journal, shares
from joulebook.store.accounts import Visibility
from joulebook.store.dashboard import footprints, read_overview
from joulebook.store.database import Database
from joulebook.store.pivot import Measure, PivotQuery, read_pivot
from tests.support import admission_site
from tests.support.simulated_node import START_S, Work, audited, every, power, sampled
from tests.support.small_site import TOML as SMALL_SITE
from tests.support.stored import report_of
from tests.support.watcher import Watcher

TOML = SMALL_SITE.replace("pue = 1.5", "pue = 1")
SETTINGS = settings_from(tomllib.loads(TOML))
DAY = (START_S // DAY_S * DAY_S, (START_S // DAY_S + 1) * DAY_S)
WHOLE_J = 250 * 1800
EVERYONE = Visibility(everything=True)
OWNER = {"user": "alice", "account": "physics"}

ALL = Work("1", 4, 2, start=0, end=1800)
CONTAINER = Work("1", 4, 0, start=0, end=1800)
BUSY, SLEEPY = Work("2", 2, 2, start=0, end=1800), Work("3", 1, 0, start=0, end=900)
OUTER = ALL.listed(**OWNER)


def inner(work, manager, **fields):
    return work.listed(**{"parent": OUTER.key, "manager": manager, "cpu_time_s": None, "name": "in", **OWNER, **fields})


def blocks_of(*work):
    # The last sample comes just before the jobs' end.
    return sampled([*every(10, 1790), 1799.999], [power("node", 250)], work)


class WithTasks(Work):
    def read(self, at):
        sleepy = [PartReading("hq3", 0, 10_000, None, int(at == 10))] if at <= 900 else []
        busy = [PartReading(name, 20_000, 20_000, None, int(at == 10)) for name in ("hq2", "hq2/0")]
        return replace(
            super().read(at), parts=(PartReading("workers", 0, 10_000, None, 0), *busy, *sleepy) if at else ()
        )


FLUX = [inner(work, "flux", id=f"1.{work.id}", raw_id=None) for work in (BUSY, SLEEPY)]
DEEPER = inner(SLEEPY, "flux", id="1.2.9", raw_id=None, parent=FLUX[0].key)
OAR = [inner(work, "oar", parent=JobKey(None, "1", None)) for work in (BUSY, SLEEPY)]
HQ = [inner(work, "hyperqueue", id=f"1.hq{work.id}", raw_id=None) for work in (BUSY, SLEEPY)]
BY_HOLDING, BY_USE = [WHOLE_J / 2, WHOLE_J / 8], [200 * 1800, 25 * 900]
# The outer record, the inner ones, the samples, and the energy of the first two parts.
CASES = {
    "flux, listed": (OUTER, [DEEPER, *FLUX], [], BY_HOLDING),
    "flux, metered": (replace(OUTER, node_energy_j=WHOLE_J), FLUX, [], BY_HOLDING),
    "flux, sampled": (OUTER, [*FLUX, DEEPER], blocks_of(ALL), BY_HOLDING),
    "oar, sampled": (replace(OUTER, cpu_time_s=None), OAR, blocks_of(CONTAINER, BUSY, SLEEPY), BY_USE),
    "oar, container unseen": (replace(OUTER, cpu_time_s=None), OAR, blocks_of(BUSY, SLEEPY), BY_USE),
    "hyperqueue, sampled": (OUTER, HQ, blocks_of(WithTasks("1", 4, 2, start=0, end=1800)), BY_USE),
}


def about(joules):
    return pytest.approx(joules, rel=0.012)


def assert_divided(report, parts_j):
    (entry,) = report.jobs
    (breakdown,) = entry.breakdowns
    assert total(report.jobs).energy_j == pytest.approx(WHOLE_J, rel=1e-5)
    assert entry.cpu_efficiency == about(0.5)
    assert [part.energy_j for part in breakdown.parts[:2]] == about(parts_j)
    assert sum(part.energy_j for part in breakdown.parts) == pytest.approx(entry.energy.total_j)


def written(write, report):
    write(report, View(), text := io.StringIO())
    return text.getvalue()


def fill(books, *rounds):
    for jobs, blocks in rounds:
        books.put_jobs(jobs)
        books.put_blocks(blocks)
        books.catch_up()
        keep_usage(books.database, books.site, DAY[1])


@pytest.fixture
def books(tmp_path):
    with Database(tmp_path / "joulebook.db") as database:
        yield Books(database, SETTINGS, lambda: DAY[1])


@pytest.mark.parametrize("case", CASES)
def test_a_report_on_files_shows_the_parts_in_every_format_and_counts_the_whole(case):
    outer, within, blocks, parts_j = CASES[case]
    listing = Listing([*within, outer])
    report = analyse(listing, SETTINGS, blocks=blocks)
    assert_divided(report, parts_j)
    rows = list(csv.DictReader(io.StringIO(written(write_csv, report))))
    assert sum(float(row["energy_j"] or 0) for row in rows) == about(WHOLE_J)
    assert sum(float(row["part_energy_j"]) for row in rows if row["part_of"] == "1") == about(WHOLE_J)
    assert all("the rest" in written(write, report) for write in (write_table, write_html))
    busy = next(job.id for job in within if job.cpus == 2)
    for ids, expected_j in (((busy,), parts_j[0]), ((busy, "1"), WHOLE_J)):
        assert total(analyse(listing, SETTINGS, blocks=blocks, query=JobQuery(ids=ids)).jobs).energy_j == about(
            expected_j
        )
    assert not blocks or audited(blocks, listing.jobs, SETTINGS).balanced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "order"),
    [
        *((case, "parent last") for case in CASES),
        ("flux, listed", "together"),
        ("flux, metered", "parent first"),
        ("oar, sampled", "parent first"),
    ],
)
def test_every_stored_total_counts_it_once(books, case, order):
    outer, within, blocks, parts_j = CASES[case]
    rounds = {
        "together": [([*within, outer], blocks)],
        "parent last": [(within, blocks), ([outer], [])],
        "parent first": [([outer], blocks), (within, [])],
    }
    fill(books, *rounds[order])
    assert_divided(report_of(books), parts_j)
    busy = next(job.id for job in within if job.cpus == 2)
    assert total(report_of(books, ids=(busy,)).jobs).energy_j == about(parts_j[0])
    assert [entry.job.id for entry in report_of(books, ids=(busy, "1")).jobs] == ["1"]
    (exported,) = (arrow_table(one.jobs) for one in stored_batches(books.database, SETTINGS, JobQuery()))
    assert exported["part_energy_j"][1].as_py() == about(parts_j[0])
    statement = issue_statement(books.database, SETTINGS, *DAY, DAY[1]).statement
    with books.database.read() as connection:

        def pivot_j(by):
            query = PivotQuery(
                by=[by], measures={"energy_j": Measure("Energy", "energy_mj", 0.001)}, since=date(2026, 3, 2)
            )
            return sum(read_pivot(connection, query, EVERYONE, books.site.days(connection)).columns["energy_j"])

        mail = build_report(connection, SETTINGS, "alice", Period(*DAY)).sums
        totals_j = {
            "export": sum(filter(None, exported["energy_j"].to_pylist())),
            "all holders": sum(one.energy_j for one in read_overview(connection).by_holder.values()),
            "overview": sum(one.energy_j for one in footprints(connection, "jobs", *DAY, ["user"]).values()),
            "pivot on rollups": pivot_j("user"),
            "pivot on jobs": pivot_j("name"),
            "statement": sum(entry.amount.energy_j for entry in statement.entries if entry.line == "jobs"),
            "mail": mail.energy_j,
            "budgets": sum(one.facility_energy_j for one in budgets.use(connection, *DAY, ["user"], None).values()),
        }
        assert totals_j == pytest.approx(dict.fromkeys(totals_j, WHOLE_J), rel=1e-4)
        assert (mail.jobs, sum(one.jobs for one in shares.read_totals(connection).values())) == (1, 1)
        assert len(admission.last_ended_rows(connection, DAY[1], 10)) == 1  # which power is predicted from
    assert not blocks or audit_database(books.database, SETTINGS).balanced


def test_the_api_and_the_job_page_show_it_as_a_part(books, tmp_path):
    outer, within, blocks, _ = CASES["hyperqueue, sampled"]
    fill(books, ([outer, *within], blocks))
    with Watcher(tmp_path, TOML + "[retention]\nsamples_days = 0\ncharges_days = 0\n") as watcher:
        answer = watcher.get("/api/v1/jobs").json()
        assert (answer["totals"]["jobs"], answer["totals"]["energy_j"]) == (1, about(WHOLE_J))
        idle = answer["jobs"][0]["breakdowns"][0]["parts"][2]
        assert (idle["kind"], idle["energy_j"]) == ("idle", about(1.5 * 25 * 1800))
        assert "idle workers" in watcher.get("/jobs/1").text
        assert "It ran inside job 1" in watcher.get("/jobs/1.hq2").text


@pytest.mark.parametrize("manager", ["oar", "flux", "hyperqueue"])
def test_neither_the_outer_nor_an_inner_jobs_owner_sees_the_others_job(books, tmp_path, manager):
    """Bob's job outlives alice's, and has one of carol's in it. The job that names no user is alice's own."""
    outer = Work("1", 4, 0, start=0, end=1200, reading={"programs": ("hushalice",)})
    guest = Work("77123", 2, 2, 0, 1800, [Work("hushbob", 1, 1)], {"programs": ("hushbob",), "user": "hushbob"})
    bobs = inner(guest, manager, user="hushbob", account="hushbobs", name="hushbob")
    carols = inner(Work("88456", 1, 0, 0, 900), manager, user="hushcarol", name="hushcarol", parent=bobs.key)
    own = inner(SLEEPY, manager, user=None, account=None, name="hushalice")
    fill(books, ([outer.listed(**OWNER, name="hushalice"), bobs, carols, own], blocks_of(outer, guest)))
    paths = ["/", "/jobs", "/reports", "/api/v1/reports", "/api/v1/events?after=0&follow=false", "/api/v1/jobs"]
    paths += ["/api/v1/pivot?by=name&by=program&by=job&since=2026-03-01", "/api/v1/fairshare?jobs=true"]
    for job in ("1", "77123", "88456"):
        paths += [f"/jobs/{job}", f"/api/v1/jobs?job={job}", f"/api/v1/jobs/{job}/series"]
    with Watcher(tmp_path, TOML + "[retention]\nsamples_days = 0\ncharges_days = 0\n") as watcher:

        def seen_by(user):
            token = watcher.token("user", user=user)
            replies = [
                watcher.get(path, token, headers={"Accept": kind}) for path in paths for kind in ("*/*", MSGPACK_TYPE)
            ]
            return b" ".join(reply.content for reply in replies if reply.is_success).decode("latin-1")

        def secrets_in(text):
            return [word for word in ("hushalice", "hushbob", "hushcarol") if word in text]

        assert [secrets_in(seen_by(user)) for user in ("hushbob", "hushcarol")] == [["hushbob"], ["hushcarol"]]
        assert secrets_in(hers := seen_by("alice")) == ["hushalice"]
        assert "other users" in hers
        alice = watcher.token("user", user="alice")
        assert b"77123" not in watcher.get("/api/v1/jobs", alice, headers={"Accept": MSGPACK_TYPE}).content
        (shown,), (whole,) = (watcher.get("/api/v1/jobs", token).json()["jobs"] for token in (alice, None))
    parts = shown["breakdowns"][0]["parts"]
    assert [(part["kind"], part["id"]) for part in parts] == [("job", "3"), ("others", None), ("rest", None)]
    assert sum(part["energy_j"] for part in parts) == pytest.approx(whole["energy_j"])
    assert secrets_in(str(whole)) == ["hushalice", "hushbob", "hushcarol"]
    assert secrets_in(repr(books.database.fetch(build_report, SETTINGS, "alice", Period(*DAY)))) in ([], ["hushalice"])


def test_an_inner_job_counts_by_itself_without_its_parent_and_a_circle_is_charged_once(books):
    fill(books, (FLUX, []))
    assert [entry.job.id for entry in report_of(books).jobs if entry.energy.total_j] == ["1.2", "1.3"]
    others = [replace(OUTER, submit_s=START_S - 9000), replace(OUTER, id="5", raw_id="5")]
    circle = [replace(OUTER, id=own, raw_id=own, parent=JobKey(None, other, None)) for own, other in ("78", "87")]
    fill(books, ([*others, *circle], []))
    for report in (report_of(books), analyse(Listing([*FLUX, *others, *circle]), SETTINGS)):
        assert sorted(entry.job.id for entry in report.jobs) == ["1", "1.2", "1.3", "5", "8"]


def test_a_container_pays_for_an_inner_job_that_outlives_it():
    short = Work("1", 4, 0, start=0, end=900)
    jobs, blocks = [short.listed(), OAR[0]], blocks_of(short, BUSY)
    (entry,) = analyse(Listing(jobs), SETTINGS, blocks=blocks).jobs
    assert entry.energy.total_j == about(250 * 900 + 200 * 900)
    assert audited(blocks, jobs, SETTINGS).balanced


def test_running_and_waiting_inner_jobs_are_left_to_their_allocation(books):
    running = [replace(job, state="RUNNING", end_s=None) for job in (OUTER, OAR[0])]
    fill(books, ([*running, replace(OAR[1], state="PENDING", start_s=None, end_s=None, elapsed_s=0)], []))
    with books.database.read() as connection:
        assert [report.job.id for report in budgets.running_jobs(connection)] == ["1"]
        assert [one.report.job.id for one in alerts.running_reports(connection, DAY[1])] == ["1"]
        assert journal.pending_jobs(connection) == []


def test_admission_keeps_no_watts_for_inner_jobs(books, tmp_path):
    site = admission_site.Site(books.database, tmp_path)
    site.cap(550)
    site.manager.submit("1", 4)
    site.manager.start("1")
    for job_id, parent in (("2", site.manager.jobs["1"].key), ("3", None)):
        site.manager.submit(job_id, 4, parent=parent)
    site.apply()
    assert site.held == {"3"}
