import random

import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.attribution.timeline import merge_blocks
from joulebook.books import charging
from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Listing
from joulebook.core.settings import settings_from
from joulebook.store.database import Database
from joulebook.store.schema.ledger import charges
from tests.support.simulated_node import FOUR_CORES, NODE, START_S, Work, audited, counter, every, power, sampled
from tests.support.stored import ledger_of, receive, report_of, rows_of, stored_blocks

DAY = 86_400
FOREVER_MS = 2**60
HARDWARE = {"nodes": "n[1-2]", "cores": 4, "idle_watts": 100, "max_watts": 400}


@pytest.fixture
def open_books(tmp_path):
    opened = []

    def make(settings=FOUR_CORES, name=None, now_s=START_S):
        opened.append(Database(tmp_path / f"{name or len(opened)}.db"))
        return Books(opened[-1], settings, clock=lambda: now_s)

    yield make
    for database in opened:
        database.close()


def busy_and_sleeper(until=2000):
    jobs = [Work("1", 2, 2, start=0, end=until), Work("2", 2, 0, start=0, end=until)]
    listed = [job.listed(user=user) for job, user in zip(jobs, ("alice", "bob"))]
    return sampled(every(10, until), [power("node", 400)], jobs), listed


def energies(books, **query):
    return {row.job.id: row.energy.total_j for row in report_of(books, **query).jobs}


def troubled_node(seed):
    """Two hours with an outage, a slow meter, a meter that is away for a while, a clock step and a reboot."""
    rng = random.Random(seed)
    jobs = []
    for number in range(8):
        start = rng.randrange(-500, 7000)
        jobs.append(Work(str(number), rng.choice([1, 2]), rng.random(), start, start + rng.choice([4, 300, 2500])))
    away, outage, step_at, reboot = (rng.randrange(7200) for _ in range(4))
    tick, step_s = rng.choice([1, 45, 200]), rng.choice([0, 0, -1500, 2000])
    meters = [
        counter("node", lambda at: None if away < at < away + 2000 else 311.7 * ((at + 1000) // tick * tick)),
        counter("cpu", 120.3, wraps_at_j=262_143.32885),
        power("memory", lambda at: None if at % 70 < 30 else 20 + at % 7),
    ]
    times = [at + 3 for at in every(10, 7200) if not outage < at < outage + 1000]
    shared = {"meters": meters, "work": jobs, "clock": lambda at: at + step_s * (at > step_at)}
    reboot = reboot if seed % 2 and not step_s else 1e9
    blocks = sampled([at for at in times if at < reboot], **shared)
    blocks += sampled([at for at in times if at > reboot + 200], boot="next", booted=reboot + 100, **shared)
    return blocks, [job.listed() for job in jobs[:6]]


def test_the_database_gives_the_figures_of_a_report_on_the_files(open_books):
    blocks, jobs = busy_and_sleeper()
    books = open_books()
    books.put_jobs(jobs)
    books.put_blocks(blocks)
    books.catch_up()
    assert energies(books) == {"1": 350 * 2000, "2": 50 * 2000}
    assert report_of(books).jobs == analyse(Listing(jobs), FOUR_CORES, blocks=blocks).jobs
    assert energies(books, users=("bob",)) == {"2": 50 * 2000}
    assert energies(books, since_s=START_S + 2001) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_arrival_gives_the_same_ledger(open_books, seed):
    blocks, jobs = troubled_node(seed)
    tidy, shuffled = open_books(), open_books()
    tidy.put_jobs(jobs)
    receive(tidy, *blocks)
    tidy.catch_up()

    rng = random.Random(seed)
    arrivals = blocks + rng.sample(blocks, 20) + jobs
    if seed % 3:
        rng.shuffle(arrivals)
    for arrival in arrivals:
        shuffled.put_jobs([arrival]) if isinstance(arrival, Job) else receive(shuffled, arrival)
        if rng.random() < 0.3:
            shuffled.charge()
        if rng.random() < 0.03:
            shuffled.compact(FOREVER_MS, FOREVER_MS)
            shuffled.sum_up()
    shuffled.catch_up()

    assert ledger_of(shuffled) == ledger_of(tidy)
    assert energies(shuffled) == energies(tidy)
    audit = audit_database(shuffled.database, FOUR_CORES)
    assert audit.balanced
    assert audit.metered_mj == audited(blocks, jobs).metered_mj

    shuffled.compact(FOREVER_MS, FOREVER_MS)
    assert sum(chunk.samples for chunk in rows_of(shuffled, "chunks")) == sum(len(block.times_ms) for block in blocks)
    assert audit_database(shuffled.database, FOUR_CORES).balanced


@pytest.mark.slow
def test_a_large_cluster_charges_each_batch_at_once_and_ends_with_the_same_ledger(open_books, monkeypatch):
    blocks, jobs = busy_and_sleeper()
    small, large = open_books(), open_books()
    small.put_jobs(jobs)
    small.put_blocks(blocks)
    small.catch_up()

    monkeypatch.setattr(charging, "LARGE_CLUSTER_NODES", 0)
    large.put_jobs(jobs)
    for block in blocks:
        receive(large, block)
        large.charge()
        assert sum(row.other_mj for row in rows_of(large, "charges")) == 400 * (block.times_ms[-1] - START_S * 1000)
    assert {row.slot_s for row in rows_of(large, "books") if row.part} == {START_S, START_S + 900, START_S + 1800}
    large.sum_up()
    assert energies(large) == energies(small)
    large.catch_up()
    assert audit_database(large.database, FOUR_CORES).balanced
    assert ledger_of(large) == ledger_of(small)


def test_compaction_loses_nothing(open_books):
    blocks, _ = busy_and_sleeper()
    blocks[3].metrics["inlet_c"] = [21.5, None, -3.0, 1e30, 0.0, 22.0]
    books = open_books()
    receive(books, *blocks)
    books.charge()
    books.compact(FOREVER_MS, FOREVER_MS)
    with books.database.read() as connection:
        stored = stored_blocks(connection, ("", "n1"))
    assert (len(stored), rows_of(books, "batches")) == (3, [])
    assert merge_blocks(stored) == merge_blocks(blocks)


def test_sampled_energy_replaces_modelled_energy(open_books):
    blocks, jobs = busy_and_sleeper()
    books = open_books()
    books.put_jobs(jobs)
    books.catch_up()
    assert energies(books) == {"1": 200 * 2000, "2": 50 * 2000}
    books.put_blocks(blocks[:17])
    books.catch_up()
    assert energies(books)["1"] == approx(350 * 1010 + 200 * 990)
    books.put_blocks(blocks)
    books.catch_up()
    assert energies(books) == {"1": 350 * 2000, "2": 50 * 2000}
    assert sum(row.energy_mj for row in rows_of(books, "rollups")) == 400 * 2_000_000


def test_a_job_known_from_samples_takes_on_its_record_when_that_comes(open_books):
    blocks, jobs = busy_and_sleeper()
    books = open_books()
    books.put_blocks(blocks)
    books.catch_up()
    assert [row.job.user for row in report_of(books).jobs] == [None, None]
    books.put_jobs([replace(jobs[0], id="7_1", array_id="7"), jobs[1]])
    books.catch_up()
    assert energies(books) == {"7_1": 350 * 2000, "2": 50 * 2000}
    assert list(energies(books, ids=("7",))) == ["7_1"]


def test_putting_jobs_again_or_a_poorer_record_changes_nothing(open_books):
    _, jobs = busy_and_sleeper()
    books = open_books()
    assert books.put_jobs(jobs) == 2
    earlier = replace(jobs[0], state="RUNNING", end_s=None, elapsed_s=5, cpu_time_s=None)
    assert books.put_jobs([*jobs, earlier, replace(jobs[1], cpu_time_s=None, submit_s=None)]) == 0


def test_a_requeue_seen_in_a_later_listing_is_the_next_attempt(open_books):
    books = open_books()
    books.put_jobs([Work("1", 1, 1, 0, 50).listed(state="REQUEUED")])
    books.put_jobs([Work("1", 1, 1, 60, 90).listed()])
    books.catch_up()
    assert [(row.job.attempt, row.job.elapsed_s) for row in report_of(books).jobs] == [(0, 50), (1, 30)]


def test_neighbours_listed_at_different_times_share_their_nodes_reading(open_books):
    books = open_books()
    for number, user in enumerate(("alice", "bob")):
        books.put_jobs([Work(str(number), 2, 2 * number, 0, 1000).listed(user=user, node_energy_j=400_000)])
        books.catch_up()
    assert energies(books) == approx({"0": 50_000, "1": 350_000})


def test_rollups_split_a_job_at_the_sites_midnight_and_model_the_idle_nodes(open_books):
    books = open_books(settings_from({"hardware": [HARDWARE], "site": {"timezone": "Asia/Kolkata", "pue": 1.5}}))
    books.put_jobs([Work("1", 2, 2, 0, DAY).listed(user="alice")])
    books.catch_up()
    hours = (8.5, 15.5)
    assert [(row.jobs, row.energy_mj, row.facility_mj) for row in rows_of(books, "rollups")] == [
        (jobs, 200 * part * 3_600_000, 300 * part * 3_600_000) for jobs, part in zip((1, 0), hours)
    ]
    idle = [row.energy_mj for row in rows_of(books, "unsampled_idle_days")]
    assert idle == [150 * part * 3_600_000 for part in hours]


def test_samples_replace_modelled_idle_energy_too(open_books):
    books = open_books(settings_from({"hardware": [HARDWARE]}))
    job = Work("1", 2, 2, 0, 2000)
    books.put_jobs([job.listed()])
    books.put_blocks(sampled(every(10, 2000), [power("node", 300)], [job]))
    books.catch_up()
    assert [row.idle_mj for row in rows_of(books, "node_days")] == [50 * 2_000_000]
    assert [row.energy_mj for row in rows_of(books, "unsampled_idle_days")] == [100 * 2_000_000]


def test_yesterdays_readings_teach_the_baseline_even_when_they_come_late(open_books):
    quiet = sampled(every(10, 300), [power("node", 70)])
    jobs = [Work("1", 2, 2), Work("2", 2, 0)]
    today = sampled(every(10, DAY + 100, since=DAY), [power("node", 270)], jobs)
    twin = sampled(every(10, DAY + 100, since=DAY), [], [Work("3", 4, 0)], node=replace(NODE, name="n2"))
    books = open_books(settings_from({}))
    for blocks in (today + twin, quiet):
        books.put_blocks(blocks)
        books.catch_up()
    assert energies(books) == {"1": 235 * 100, "2": 35 * 100, "3": 70 * 100}


@pytest.mark.slow
def test_the_audit_finds_a_lost_charge_and_leaves_out_what_is_not_charged_yet(open_books):
    blocks, _ = busy_and_sleeper()
    books = open_books()
    receive(books, *blocks[:20])
    books.charge()
    receive(books, *blocks[20:])
    audit = audit_database(books.database, FOUR_CORES)
    assert (audit.balanced, audit.metered_mj) == (True, 400 * 1_190_000)
    books.database.write(lambda connection: connection.execute(charges.delete().where(charges.c.holder == 2)))
    audit = audit_database(books.database, FOUR_CORES)
    assert (audit.balanced, audit.metered_mj, audit.jobs_mj) == (False, 400 * 1_190_000, 350 * 1_190_000)


def test_recomputing_applies_new_settings(open_books):
    blocks, jobs = busy_and_sleeper()
    books = open_books(name="site")
    books.put_jobs(jobs)
    books.put_blocks(blocks)
    books.catch_up()
    books = open_books(settings_from({"hardware": [HARDWARE | {"idle_watts": 200}], "site": {"pue": 2}}), name="site")
    books.mark_for_recomputing(START_S, START_S + 1, charges_too=True)
    books.catch_up()
    assert [row.facility_energy_j for row in report_of(books).jobs] == [2 * 300 * 2000, 2 * 100 * 2000]


def test_totals_outlast_samples_and_charges_and_expired_charges_are_not_recomputed(open_books):
    settings = settings_from({"hardware": [HARDWARE], "retention": {"samples_days": 2, "charges_days": 5}})
    blocks, jobs = busy_and_sleeper()
    books = open_books(settings, name="site", now_s=START_S + 3 * 3600)
    books.put_jobs(jobs)
    books.put_blocks(blocks)
    books.catch_up()
    totals = (energies(books), rows_of(books, "rollups"))

    # PostgreSQL waits for the end of the charges' week.
    for days, kept in ((4, (False, True, True)), (7 if books.database.path else 10, (False, False, False))):
        books = open_books(settings, name="site", now_s=START_S + days * DAY)
        books.keep()
        assert tuple(bool(rows_of(books, table)) for table in ("chunks", "thinned_samples", "charges")) == kept
        assert audit_database(books.database, settings).balanced
        assert (energies(books), rows_of(books, "rollups")) == totals

    with pytest.raises(JoulebookError, match=r"charges of 2026-03-02 have expired.*--since 2026-03-03"):
        books.mark_for_recomputing(0, START_S + DAY, charges_too=False)
    books.put_blocks(blocks[:2])
    books.catch_up()
    assert (energies(books), rows_of(books, "rollups")) == totals
