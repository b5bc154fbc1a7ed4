"""The same hardware at the same time is paid for once, from files and in a database, in any order."""

import io
import json
from itertools import permutations

import pytest
from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.attribution.presence import stays_by_node
from joulebook.books import job_totals, neighbours
from joulebook.books.audit import job_faults
from joulebook.books.books import Books
from joulebook.core.jobs import Listing
from joulebook.managers.hyperqueue import manager as hyperqueue
from joulebook.managers.kubernetes import pods
from joulebook.managers.kubernetes.records import Metadata, Options
from joulebook.managers.protocol import Source
from joulebook.store.database import Database
from tests.managers.cases.kubernetes import CREATED_S, made
from tests.managers.oar import test_listings as oar
from tests.support import hyperqueue as hq
from tests.support.estimates import job, settings_of
from tests.support.kubernetes import ended_status, stamp
from tests.support.stored import report_of

pytestmark = pytest.mark.slow

# A core draws 25 W idle and 100 W busy, and the one GPU 300 W whatever it does.
SITE = (
    "[[hardware]]\ncores = 4\nthreads_per_core = 1\nidle_watts = 100\nmax_watts = 400\n"
    "gpus = 1\ngpu_idle_watts = 300\ngpu_max_watts = 300\n"
)
HOUR = 3600


def joules(jobs):
    return figures(analyse(Listing(jobs), settings_of(SITE)))


def figures(report):
    return {one.job.id: one.energy.total_j for one in report.jobs}


@pytest.fixture
def stored(tmp_path):
    def store(jobs):
        """The figures after several orders of import, in which the audit must find nothing."""
        for at, order in enumerate([jobs, jobs[::-1], [*jobs[1:], jobs[0]]][: len(jobs)]):
            with Database(tmp_path / f"{at}.db", create=True) as database:
                books = Books(database, settings_of(SITE))
                for one in order:
                    books.put_jobs([one])
                    books.catch_up()
                with database.read() as connection:
                    assert job_faults(connection, books.site, 0, 2**32) == []
                yield figures(report_of(books))

    return store


def check(jobs, stored, expected):
    for found in (joules(jobs), *stored(jobs)):
        assert found == pytest.approx(expected, abs=1)


def slurm(job_id, *sizes, **fields):
    return job(*sizes, id=job_id, submit_s=1e9, **fields)


def sources(*files):
    return [Source("saved", io.BytesIO(data)) for data in files]


def test_oars_time_sharing_jobs_divide_the_resources_that_they_have_in_common(stored):
    sharing = {"types": ["timesharing=*,*"], "startTime": oar.T, "stopTime": oar.T + HOUR}
    held = {1: [1, 2], 2: [2], 3: [3]}
    jobs = oar.read(*(oar.record(at, assigned_resources=own, **sharing) for at, own in held.items())).jobs
    core_j = joules(jobs[2:])["3"]
    check(jobs, stored, {"1": 1.5 * core_j, "2": 0.5 * core_j, "3": core_j})


def test_oversubscribed_jobs_divide_the_baseline_and_each_pays_for_its_own_work(stored):
    check([slurm("1", 4, 0.9), slurm("2", 4, 0.1)], stored, {"1": (50 + 270) * HOUR, "2": (50 + 30) * HOUR})


def test_oversubscribed_jobs_on_different_nodes_divide_the_reading_of_the_one_that_they_share(stored):
    wide = slurm("1", 8, 0.5, node_list="n[01-02]", nodes=2, node_energy_j=600 * HOUR)
    check([wide, slurm("2", 4, 0.5, node_energy_j=300 * HOUR)], stored, {"1": 450 * HOUR, "2": 150 * HOUR})


def test_a_job_pays_in_full_while_it_is_alone(stored):
    first = slurm("1", 4, 0, elapsed_s=3 * HOUR)
    others = [slurm(str(at), 4, 0, start_s=first.start_s + (at - 2) * 2 * HOUR) for at in (2, 3)]
    check([first, *others], stored, {"1": 200 * HOUR, "2": 50 * HOUR, "3": 50 * HOUR})


def test_a_neighbour_that_turns_out_to_have_ended_earlier_leaves_the_node_to_the_other(stored):
    other = slurm("2", 4, 0, start_s=slurm("1").start_s + HOUR)
    running = replace(slurm("1", 4, 0, elapsed_s=2 * HOUR), state="RUNNING", end_s=None)
    for found in stored([running, other, slurm("1", 4, 0)]):
        assert found == pytest.approx({"1": 100 * HOUR, "2": 100 * HOUR})


def running(job_id, cpus, hours):
    return replace(slurm(job_id, cpus, 0, elapsed_s=hours * HOUR), state="RUNNING", end_s=None)


def ended(job_id, cpus, hour):
    return slurm(job_id, cpus, 0, start_s=slurm("1").start_s + hour * HOUR)


@pytest.fixture
def books(tmp_path):
    with Database(tmp_path / "live.db", create=True) as database:
        yield Books(database, settings_of(SITE))


@pytest.mark.parametrize(
    "steps",
    [
        [running("1", 4, 1), ended("2", 4, 1), running("1", 4, 3), running("1", 4, 4)],
        [running("1", 4, 3), ended("2", 4, 0), running("1", 4, 4), ended("3", 4, 4), running("1", 4, 6)],
        [running("1", 2, 3), ended("2", 2, 0), running("1", 2, 4), running("1", 4, 5)],
        [ended("2", 4, 0), replace(running("1", 4, 3), node_list="n02"), running("1", 4, 4)],
        [running("1", 4, 1), running("2", 4, 3), running("1", 4, 2), running("1", 4, 4)],
    ],
)
def test_a_running_job_has_the_figure_of_a_clean_import_after_each_listing(books, steps):
    latest = {}
    for one in steps:
        latest[one.id] = one
        books.put_jobs([one])
        books.catch_up()
        assert figures(report_of(books)) == pytest.approx(joules(list(latest.values())))


@pytest.mark.parametrize("other", [ended("2", 4, 0), running("2", 4, 1)])
def test_a_running_job_is_crowded_once_its_node_turns_out_smaller(books, other):
    jobs = [running("1", 4, 3), other]
    larger = Books(books.database, settings_of(SITE.replace("cores = 4", "cores = 8")))
    larger.put_jobs(jobs)
    larger.catch_up()
    books.follow_settings()
    books.catch_up()
    assert figures(report_of(books)) == pytest.approx(joules(jobs))


def test_a_changed_job_that_is_worked_out_as_a_neighbour_still_reaches_its_own(books, monkeypatch):
    books.put_jobs([ended("3", 4, 2)])
    books.catch_up()
    monkeypatch.setattr(job_totals, "_UNSAMPLED_JOBS_AT_A_TIME", 1)
    books.put_jobs([ended("1", 4, 0), slurm("2", 4, 0, elapsed_s=3 * HOUR)])
    while job_totals.summarise_some(books.database, books.site):
        pass
    assert figures(report_of(books)) == pytest.approx({"1": 50 * HOUR, "2": 200 * HOUR, "3": 50 * HOUR})


def test_a_job_that_runs_on_does_not_have_its_past_neighbours_read_again(books, monkeypatch):
    books.put_jobs([running("1", 2, 3), *(ended(str(10 + hour), 2, hour) for hour in range(4))])
    books.catch_up()
    seen = set()
    monkeypatch.setattr(neighbours, "paid_once", lambda jobs, fleet: seen.update(one.id for one in jobs) or {})
    books.put_jobs([running("1", 2, 5)])
    books.catch_up()
    assert seen == {"1", "13"}


@pytest.mark.parametrize(
    "jobs",
    [
        [slurm("1", 2), slurm("2", 2)],
        [slurm("1", 4, 1, suspended_s=HOUR), slurm("2", 4, 1, suspended_s=HOUR)],  # gang scheduling
        [slurm("1", 5, node_list="n[01-02]", nodes=2), slurm("2", 3)],
        [slurm("1", 4, cluster="a"), slurm("2", 4, cluster="b")],
    ],
)
def test_jobs_that_fit_beside_one_another_pay_as_they_would_alone(jobs):
    assert joules(jobs) == joules(jobs[:1]) | joules(jobs[1:])


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "nvidia.com/gpu.shared"])
def test_pods_on_slices_of_one_gpus_time_divide_it(stored, resource):
    status = ended_status(CREATED_S, CREATED_S + HOUR)
    saved = (json.dumps(made(name, status, nodeName="n1", requests={"cpu": "1", resource: "1"})) for name in "abc")
    jobs = pods.read_saved(sources(*map(str.encode, saved)), "lab", Options()).jobs
    alone_j = joules(jobs[:1])["a.physics"]
    check(jobs, stored, dict.fromkeys((one.id for one in jobs), alone_j - 200 * HOUR))


@pytest.mark.parametrize(("host", "held_s", "left"), [("n01.example.org", 600, 0), ("n01", 450, 0.5), ("n02", 600, 1)])
def test_hyperqueues_jobs_count_only_outside_the_job_that_held_their_node(stored, host, held_s, left):
    (inner,) = hyperqueue.read_saved(sources(hq.printed([hq.worker(1, host, None)], [hq.details(*hq.JOBS[1])]))).jobs
    outer = slurm("812", 4, start_s=hq.START_S, elapsed_s=held_s)
    check([outer, inner], stored, joules([outer]) | {"hq2": left * joules([inner])["hq2"]})


def test_fluxs_jobs_are_not_counted_again_beside_the_allocation_that_they_do_not_name(stored):
    check([slurm("1", 2), slurm("2", 2, manager="flux")], stored, {"1": 200 * HOUR, "2": 0})


def test_a_sampled_allocation_keeps_the_energy_of_hyperqueues_jobs_that_do_not_name_it():
    (inner,) = hyperqueue.read_saved(sources(hq.printed([hq.worker(1, "n1", None)], [hq.details(*hq.JOBS[1])]))).jobs
    outer = slurm("812", 4, start_s=hq.START_S, elapsed_s=600, node_list="n1")
    assert "n1" in stays_by_node([inner], {"n1"})
    assert [stay.job.id for stay in stays_by_node([inner, outer], {"n1"})["n1"]] == ["812"]


def test_a_node_that_slices_its_gpus_time_has_only_its_cards():
    labels = {"nvidia.com/gpu.count": "2", "nvidia.com/gpu.replicas": "4"}
    capacity = pods.amounts({"nvidia.com/gpu": "8"})
    assert [pods.card_count(capacity, Metadata("n1", labels=own)) for own in (labels, {})] == [2, 8]


def pod_at(cpu, after_s, *, has_ended=False, given=None):
    status = {"phase": "Running", "startTime": stamp(CREATED_S)}
    status["conditions"] = [{"type": "Ready", "status": "True", "lastTransitionTime": stamp(CREATED_S + after_s)}]
    if given:
        status["containerStatuses"] = [{"name": "main", "resources": {"requests": {"cpu": given}}}]
    status = ended_status(CREATED_S, CREATED_S + after_s) if has_ended else status
    return made("fit", status, nodeName="n1", requests={"cpu": cpu})


def pods_in(*files):
    return pods.read_saved(sources(*("\n".join(map(json.dumps, own)).encode() for own in files)), "lab", Options()).jobs


def test_a_resized_pod_counts_at_each_size_for_as_long_as_it_was_listed_with_it(stored):
    listings = [[pod_at("1", HOUR)], [pod_at("4", 2 * HOUR)], [pod_at("2", 3 * HOUR, has_ended=True)]]
    cpu_hour_j = joules(pods_in([pod_at("1", HOUR, has_ended=True)]))["fit.physics"]
    expected = pytest.approx({"fit.physics": 7 * cpu_hour_j})
    assert all(joules(pods_in(*order)) == expected for order in permutations(listings))
    assert all(found == expected for found in stored([pods_in(one)[0] for one in listings]))


def test_in_a_saved_watch_a_pod_has_its_new_size_from_when_its_node_gave_it():
    events = [pod_at("1", 0), pod_at("3", 600, given="1"), pod_at("3", 900), pod_at("3", HOUR, has_ended=True)]
    (pod,) = pods_in([{"type": "MODIFIED", "object": one} for one in events])
    assert [(one.cpus, one.elapsed_s) for one in pod.periods] == [(1, 900), (3, 2700)]
