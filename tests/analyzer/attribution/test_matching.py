"""Samples whose ids do not say which listed job they are, and jobs that were listed and sampled at two moments."""

import pytest
from msgspec.structs import replace
from pytest import approx

from tests.support.simulated_node import NODE, Work, every, power, reported, sampled

ALICE = {"user": "alice"}


def task(work, name, **fields):
    return work.listed(id=name, raw_id=None, array_id="812", **ALICE | fields)


def test_an_array_task_without_its_raw_id_is_matched_by_node_user_and_time():
    work = Work("815", 4, 4, start=100, end=1900, reading=ALICE)
    rows = reported(sampled(every(10, 2000), [power("node", 400)], [work]), [task(work, "812_3")])
    assert {name: row.energy.total_j for name, row in rows.items()} == {"812_3": approx(400 * 1800)}


def test_tasks_of_one_user_on_one_node_each_get_their_own_energy():
    # The last task has the array's own id.
    spans = {"813": (100, 1900, 1), "814": (100, 1900, 0.1), "815": (100, 700, 0.5), "812": (710, 1500, 0.8)}
    works = [Work(name, 1, busy, start, end, reading=ALICE) for name, (start, end, busy) in spans.items()]
    blocks = sampled(every(10, 2000), [power("node", 400)], works)
    by_id = reported(blocks, [work.listed(id=f"812_{at}", **ALICE) for at, work in enumerate(works)])
    rows = reported(blocks, [task(work, f"812_{at}") for at, work in enumerate(works)][::-1])
    assert {name: row.energy for name, row in rows.items()} == {name: row.energy for name, row in by_id.items()}


@pytest.mark.parametrize("other", [{"user": "bob"}, {"id": "812", "array_id": None}])
def test_samples_are_not_given_to_another_user_or_to_a_job_with_another_id(other):
    work = Work("815", 2, 2, start=100, end=1900, reading=ALICE)
    listed = work.listed(**{"id": "812_3", "raw_id": None} | ALICE | other)
    assert reported(sampled(every(10, 2000), [power("node", 400)], [work]), [listed]).keys() == {"815", listed.id}


def test_a_job_that_is_sampled_by_its_sluid_is_found_in_a_listing_without_any():
    work = Work("s5K1KKYAYG5D00", 2, 2, start=100, end=1900, reading=ALICE)
    listed = work.listed(id="7", raw_id="7", **ALICE)
    assert reported(sampled(every(10, 2000), [power("node", 400)], [work]), [listed]).keys() == {"7"}


def running(work, at, **fields):
    return work.listed(**{"state": "RUNNING", "end_s": None, "elapsed_s": at, "cpu_time_s": None} | fields)


@pytest.mark.parametrize("listed_at", [300, 700, 1550])
def test_a_running_jobs_use_is_the_same_whenever_it_was_listed(listed_at):
    step = Work("0", 4, 3.8, start=0)
    work = Work("1", 4, 3.8, start=0, steps=[step], usage={"system_ms": lambda at: round(380 * at)})
    row = reported(sampled(every(10, 700), [power("node", 400)], [work]), [running(work, listed_at)])["1"]
    assert row.cpu_efficiency == approx(0.95)
    assert row.job.system_time_s in (None, approx(row.job.cpu_time_s / 10))


def test_each_node_of_a_running_job_counts_up_to_its_own_last_sample():
    work = Work("1", 4, 3.8, start=0)
    blocks = sampled(every(10, 1500), [], [work]) + sampled(every(10, 300), [], [work], node=replace(NODE, name="n2"))
    listed = running(work, 1400, node_list="n[1-2]", nodes=2, cpus=8)
    assert reported(blocks, [listed])["1"].cpu_efficiency == approx(0.95)


def test_a_managers_older_cpu_time_is_not_divided_by_the_samples_later_elapsed_time():
    work = Work("1", 4, 3.8, start=0)
    listed = running(work, 500, node_list="n[1-2]", nodes=2, cpus=8, cpu_time_s=3800)
    assert reported(sampled(every(10, 1500), [], [work]), [listed])["1"].cpu_efficiency == approx(0.95)
