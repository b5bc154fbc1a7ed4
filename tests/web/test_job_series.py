import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook.books.books import Books
from joulebook.core.jobs import JobQuery
from joulebook.core.results import DOMAINS
from joulebook.core.samples import Sample
from joulebook.store.database import Database
from joulebook.store.summaries import read_reports
from joulebook.watcher import job_series as module
from tests.books.test_books import troubled_node
from tests.support.blocks import pack_samples
from tests.support.simulated_node import FOUR_CORES, NODE, START_S, Work, counter, every, power, sampled

DAY_S = 86_400


@pytest.fixture
def keep(tmp_path):
    with Database(tmp_path / "books.db") as database:

        def kept(blocks, jobs):
            books = Books(database, FOUR_CORES, clock=lambda: START_S)
            books.put_jobs(jobs)
            books.put_blocks(blocks)
            books.catch_up()
            return books

        yield kept


def charted(books, job_id, **options):
    with books.database.read() as connection:
        stored = next(read_reports(connection, JobQuery(ids=(job_id,))))
        return module.job_series(connection, books.site, stored, **options), stored.report


def joules(series, domains=DOMAINS):
    return sum(point.watts.get(domain, 0) * point.covered_s for point in series.points for domain in domains)


def test_a_job_of_a_minute_shows_when_its_power_rose(keep):
    job = Work("1", 4, 3, start=0, end=60.5, usage={"resident_bytes": lambda at: int(at) * 2**20})
    meter = counter("node", lambda at: 1e6 + 200 * at + 150 * max(at - 30, 0) - 250 * max(at - 60.5, 0))
    books = keep(sampled(every(10, 120, -20), [meter], [job]), [job.listed(memory_bytes=2**30)])
    series, report = charted(books, "1")
    assert [point.watts["other"] for point in series.points] == approx([200] * 3 + [350] * 3, rel=0.01)
    assert [point.peak_memory_bytes for point in series.points] == [at * 2**20 for at in range(10, 70, 10)]
    assert {(one.source, round(one.cpus_used), one.cpus, one.memory_bytes, one.gpus) for one in series.points} == {
        ("samples", 3, 4, 2**30, None)
    }
    assert joules(series) == approx(report.energy.total_j)


def test_a_job_is_shown_its_own_power_and_not_its_neighbours(keep):
    jobs = [Work("1", 2, 2, start=0, end=2000), Work("2", 2, 0, start=0, end=2000)]
    books = keep(sampled(every(10, 1990), [power("node", 400)], jobs), [job.listed() for job in jobs])
    for job_id, watts in (("1", 350), ("2", 50)):
        assert [point.watts["other"] for point in charted(books, job_id)[0].points] == approx([watts] * 199)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_points_add_up_to_the_charges_through_outages_and_lagging_meters(keep, monkeypatch, caplog, seed):
    blocks, jobs = troubled_node(seed)
    books = keep(blocks, jobs)
    with books.database.read() as connection:
        stored = list(read_reports(connection, JobQuery()))
        fine = [module.job_series(connection, books.site, one) for one in stored]
        monkeypatch.setattr(module, "_STEPS_S", ())
        coarse = [module.job_series(connection, books.site, one) for one in stored]
    assert sum(bool(series.points) for series in fine) > 3
    assert {point.source for series in fine for point in series.points} == {"samples"}
    assert "cannot be charted" not in caplog.text
    for one, other in zip(fine, coarse):
        assert [joules(one, [name]) for name in DOMAINS] == approx([joules(other, [name]) for name in DOMAINS])


def test_a_job_that_no_manager_has_listed_is_charted_too(keep):
    books = keep(sampled(every(10, 100), [power("node", 400)], [Work("7", 4, 4)]), [])
    assert [point.source for point in charted(books, "7")[0].points] == ["samples"] * 10


def test_charges_stand_in_once_the_samples_have_expired(keep):
    job = Work("1", 4, 4, start=0, end=1800)
    books = keep(sampled(every(10, 1900), [power("node", 400)], [job]), [job.listed()])
    books.compact(2**60, 2**60)
    Books(books.database, FOUR_CORES, clock=lambda: START_S + 40 * DAY_S).expire()
    series, report = charted(books, "1")
    assert [point.source for point in series.points] == ["charges"] * 2
    assert joules(series) == approx(report.energy.total_j)


def test_a_long_job_is_thinned_and_a_part_of_it_is_fine_again(keep, monkeypatch):
    monkeypatch.setattr(module, "MAX_STEPS", 6)
    job = Work("1", 4, 4, start=0, end=10_800)
    books = keep(sampled(every(60, 10_860), [power("node", 400)], [job]), [job.listed()])
    series, report = charted(books, "1")
    assert (len(series.points), series.step_s, series.cut_short) == (6, 1800, False)
    assert joules(series) == approx(report.energy.total_j)
    part, _ = charted(books, "1", since_s=START_S + 1200, until_s=START_S + 1380)
    assert [point.start_s - START_S for point in part.points] == [1200, 1260, 1320]
    assert charted(books, "1", since_s=START_S + DAY_S)[0].points == []
    monkeypatch.setattr(module, "MAX_DAYS", 1 / 24)
    assert charted(books, "1")[0].cut_short


def test_each_node_has_its_own_series_and_metrics_and_the_list_is_capped(keep, monkeypatch):
    monkeypatch.setattr(module, "MAX_NODES_LISTED", 2)
    job = Work("1", 4, 4, start=0, end=60)
    blocks = []
    for number in (1, 2, 3):
        readings = [
            Sample(
                time_ms=(START_S + at) * 1000,
                uptime_ms=(at + 1000) * 1000,
                meters=(power("node", 100 * number)(at),),
                jobs=(job.read(at),),
                metrics=(("inlet_c", number + at),),
            )
            for at in every(10, 50)
        ]
        blocks.append(pack_samples(replace(NODE, name=f"n{number}"), "boot", readings))
    books = keep(blocks, [job.listed(node_list="n[1-3]", nodes=3, cpus=12)])
    series, _ = charted(books, "1", node="n3")
    assert (series.nodes, series.node_count) == (["n1", "n3"], 3)
    assert [point.watts["other"] for point in series.points] == approx([300] * 5)
    assert [point.metrics["inlet_c"] for point in series.points[:4]] == [3, 13, 23, 33]
    assert charted(books, "1", node="elsewhere")[0].points == []
