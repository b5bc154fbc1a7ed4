import random

import pytest

from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.power import CapChange
from joulebook.core.settings.scheduler import Scheduler
from joulebook.scheduler.replay.comparison import day_before
from tests.support.scheduling import (
    HOUR,
    PerCpu,
    chain,
    cores_used_twice,
    nodes,
    random_jobs,
    simulated,
    starts_s,
    traced,
)

EVERYTHING = "fairshare+power-cap+carbon+power-down"


def test_the_figures_of_a_trace_worked_out_on_paper():
    jobs = [traced("a", 0, 6, 100), traced("b", 10, 8, 50), traced("c", 20, 2, 5)]
    result = simulated("fcfs", jobs, [nodes(2)], pue=1.5, cap_watts=270)
    metrics = result.metrics
    assert starts_s(result) == {"a": 0, "b": 100, "c": 150}
    assert metrics.energy_j == 200 * 155 + 6000 + 4000 + 100
    assert metrics.co2e_g == pytest.approx(metrics.energy_j * 1.5 / 10_000)
    assert (metrics.peak_watts, metrics.seconds_over_cap, metrics.span_s) == (280, 50, 155)
    assert (metrics.mean_wait_s, metrics.median_wait_s, metrics.p99_wait_s) == (pytest.approx(220 / 3), 90, 130)
    assert metrics.mean_bounded_slowdown == pytest.approx((1 + 140 / 50 + 135 / 10) / 3)
    assert metrics.utilization == pytest.approx(1010 / (8 * 155))
    assert starts_s(simulated("easy", jobs, [nodes(2)]))["c"] == 20


def textbook_easy(jobs, cpus):
    starts, queue, running, now_s = {}, [], [], 0
    coming = list(jobs)
    while coming or queue:
        now_s = min([job.request.submit_s for job in coming[:1]] + [starts[j.request.id] + j.run_s for j in running])
        running = [job for job in running if starts[job.request.id] + job.run_s > now_s]
        while coming and coming[0].request.submit_s <= now_s:
            queue.append(coming.pop(0))
        shadow_s = extra = None
        for job in list(queue):
            free, size = cpus - sum(one.request.cpus for one in running), job.request.cpus
            outlasts = shadow_s is not None and now_s + job.request.limit_s > shadow_s
            if size <= free and not (outlasts and size > extra):
                extra = extra - size if outlasts else extra
                starts[job.request.id] = now_s
                queue.remove(job)
                running.append(job)
            elif shadow_s is None:
                ends = [(starts[one.request.id] + one.request.limit_s, one.request.cpus) for one in running]
                free_at = {at_s: cpus - sum(held for end_s, held in ends if end_s > at_s) for at_s, _ in ends}
                shadow_s = min(at_s for at_s in free_at if free_at[at_s] >= size)
                extra = free_at[shadow_s] - size
    return starts


@pytest.mark.parametrize("seed", range(5))
def test_easy_gives_the_textbook_s_schedule(seed):
    rng = random.Random(seed)
    runs_s = [rng.randint(1, 900) for _ in range(150)]
    jobs = [traced(n, 90 * n, rng.randint(1, 20), s, limit_s=s * rng.randint(1, 4)) for n, s in enumerate(runs_s)]
    assert starts_s(simulated("easy", jobs, [nodes(8)])) == textbook_easy(jobs, 32)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["fcfs", "easy", "power-cap", "carbon", "fcfs+power-down", "power-down", EVERYTHING])
@pytest.mark.parametrize("seed", range(4))
def test_every_job_runs_on_cores_of_its_own_and_the_energy_adds_up(name, seed):
    partitions = ["a", "b"] if seed % 2 else []
    jobs = random_jobs(seed, partitions=partitions)
    cluster = [nodes(4, partition="a"), nodes(2, 8, "m", partition="b", speed=2)] if partitions else [nodes(8)]
    idle_watts = sum(len(group.names) * 100 for group in cluster)
    grid = [(hour * HOUR, 100 + hour * 37 % 300) for hour in range(-24, 400)]
    scenario = {
        "cap_watts": idle_watts + 200,
        "cap_changes": [CapChange(n * 12 * HOUR, idle_watts + 200 + n % 2 * 60) for n in range(1, 9)],
        "intensity": Intensity(None, "a series", grid),
        "forecast": day_before(grid),
    }
    policies = chain(name, Scheduler(depth=10))
    result = simulated(policies, jobs, cluster, **scenario)
    assert result == simulated(policies, jobs, cluster, **scenario)
    assert [job.id for job in result.schedule] == [job.request.id for job in jobs]
    assert cores_used_twice(result.schedule) == []
    for job, placed in zip(jobs, result.schedule):
        assert placed.start_s >= (placed.deferred_until_s or job.request.submit_s)
        assert sum(end - first for first, end in placed.cores) == placed.cpus and placed.cores[-1][1] <= 32
        if not (job.request.node_range or placed.partition == "b"):
            assert placed.end_s - placed.start_s - placed.slowed_s == pytest.approx(job.run_s, abs=1e-6)
    metrics = result.metrics
    jobs_j = sum(job.watts * (job.end_s - job.start_s) for job in result.schedule)
    assert metrics.energy_j == pytest.approx(idle_watts * metrics.span_s - 100 * metrics.node_off_s + jobs_j)
    if "power-cap" in name:
        assert metrics.seconds_over_cap < 0.01 * metrics.span_s


def test_policies_do_not_see_the_true_run_time():
    jobs = [traced("a", 0, 2, 100), traced("b", 1, 4), traced("brief", 2, 2, 5, limit_s=500)]
    assert starts_s(simulated("easy", jobs, [nodes(1)]))["brief"] == 200


def test_the_predictor_hears_of_a_job_when_it_ends():
    predictor = PerCpu()
    simulated("easy", [traced("a"), traced("b", 99), traced("c", 100)], [nodes(1)], predictor)
    assert predictor.told[:4] == [("asked", 0), ("asked", 99), ("ended", "a"), ("asked", 100)]


def test_more_jobs_than_the_depth_start_at_once_and_ids_may_repeat():
    result = simulated(chain("easy", Scheduler(depth=3)), [traced("same")] * 32, [nodes(8)])
    assert (result.metrics.jobs, result.metrics.max_wait_s) == (32, 0)


def test_fairshare_finds_a_light_user_s_job_behind_a_long_queue():
    jobs = [traced(number, 0, 4, 1000, user="heavy") for number in range(50)] + [traced("x", 1500, 4, user="light")]
    assert starts_s(simulated(chain("fairshare", Scheduler(depth=5)), jobs, [nodes(1)]))["x"] == 2000


def test_energy_can_be_counted_to_a_common_end():
    assert simulated("easy", [traced("a")], [nodes(1)], until_s=1000).metrics.energy_j == 100 * 1000 + 10 * 100


@pytest.mark.parametrize(
    ("jobs", "message"),
    [([], "no job"), ([traced("a", cpus=5)], "job a needs 5 CPUs"), ([traced("a", run_s=float("nan"))], "job a has")],
)
def test_what_cannot_be_replayed_is_refused(jobs, message):
    with pytest.raises(InputError, match=message):
        simulated("easy", jobs, [nodes(1)])


def test_a_job_that_the_policy_never_starts_is_named_with_the_reason():
    with pytest.raises(JoulebookError, match=r"job a never starts\. It needs 40 W"):
        simulated(chain("power-cap", power_cap={"oversize": "wait"}), [traced("a", cpus=4)], [nodes(1)], cap_watts=110)
