import pytest
from msgspec.structs import replace
from pytest import approx

from tests.support.simulated_node import NODE, Work, counter, every, hardware, joules, power, reported, sampled

GIB = 2**30
BUSY, SLEEPER = Work("busy", 2, 2), Work("sleeper", 2, 0)


def test_the_busy_job_pays_350_watts_and_the_sleeper_50():
    blocks = sampled(every(10, 100), [power("node", 400)], [BUSY, SLEEPER])
    assert joules(blocks) == {"busy": 35_000, "sleeper": 5_000}
    assert joules(blocks, figure="wasted") == {"busy": 0, "sleeper": 5_000}
    report = reported(blocks)["sleeper"]
    assert (report.energy.basis, report.energy.other_j, report.energy.cpu_j) == ("apportioned", 5_000, None)
    assert (report.job.elapsed_s, report.job.cpus, report.cpu_efficiency) == (100, 2, 0)


def test_component_meters_under_the_node_meter_leave_those_totals_as_they_are():
    for cpu_watts in (150, 300, 380):
        blocks = sampled(every(10, 100), [power("node", 400), counter("cpu", cpu_watts)], [BUSY, SLEEPER])
        assert joules(blocks) == {"busy": 35_000, "sleeper": 5_000}
        assert sum(joules(blocks, figure="cpu").values()) == cpu_watts * 100


def test_unallocated_baseline_goes_to_idle_and_outside_work_to_system():
    blocks = sampled(every(10, 100), [power("node", 300)], [Work("1", 1, 1)], system_cores=1)
    assert joules(blocks) == {"1": 2_500 + 10_000, "idle": 7_500, "system": 10_000}


def test_counters_that_tick_apart_make_no_work_for_system():
    (block,) = sampled(every(10, 40), [power("node", 400)], [BUSY, SLEEPER])
    for odd in (1, 3):
        block.series[0].columns["busy_ms"][odd] += 3000
    assert joules([block]) == {"busy": 14_000, "sleeper": 2_000}


def test_the_baseline_stays_the_same_from_no_load_to_full_load_and_back():
    ramp = [Work(str(cores), 1, 1, start=100 * cores, end=900 - 100 * cores) for cores in range(1, 4)]
    blocks = sampled(
        every(10, 900),
        [counter("node", lambda at: 100 * at + 75 * sum(job.cpu_ms(at) for job in ramp) / 1000)],
        [*ramp, Work("sleeper", 1, 0)],
    )
    assert joules(blocks, [job.listed() for job in ramp])["sleeper"] == approx(25 * 900)


def test_the_baseline_is_at_most_what_was_drawn():
    assert joules(sampled(every(10, 100), [power("node", 60)], [BUSY, SLEEPER])) == {"busy": 3_000, "sleeper": 3_000}


def test_with_nothing_in_use_the_rest_follows_the_baseline():
    assert joules(sampled(every(10, 100), [power("node", 200)], [Work("1", 1, 0)])) == {"1": 5_000, "idle": 15_000}


def test_allocations_that_exceed_the_node_are_scaled_down():
    blocks = sampled(every(10, 100), [power("node", 100)], [Work("1", 4, 0), Work("2", 4, 0)])
    assert joules(blocks) == {"1": 5_000, "2": 5_000}


def test_hardware_threads_are_fractions_of_a_core():
    node = replace(NODE, threads_per_core=2)
    blocks = sampled(every(10, 100), [power("node", 100)], [Work("1", 2, 1)], node=node)
    assert joules(blocks) == {"1": 2_500, "idle": 7_500}
    assert joules(blocks, figure="wasted")["1"] == 0


def test_an_exclusive_job_holds_the_whole_node_and_is_measured():
    job = Work("1", 1, 1, start=0, end=100)
    blocks = sampled(every(10, 100), [power("node", 200)], [job])
    report = reported(blocks, [job.listed(exclusive=True)])["1"]
    assert (report.energy.total_j, report.energy.basis) == (20_000, "measured")


def test_the_memory_baseline_is_shared_by_bytes():
    settings = hardware(cores=4, memory_gb=16, idle_watts=100, max_watts=400, memory_idle_watts=16)
    large = Work("large", 1, 0, reading={"memory_limit_bytes": 12 * GIB}, usage={"resident_bytes": 3 * GIB})
    small = Work("small", 3, 0, reading={"memory_limit_bytes": 2 * GIB}, usage={"resident_bytes": 2 * GIB})
    blocks = sampled(every(10, 100), [counter("memory", 16)], [large, small])
    assert joules(blocks, (), settings, figure="memory") == {"large": 1_200, "small": 200, "idle": 200}
    assert joules(blocks, (), settings, figure="wasted") == approx({"large": 900 + 2_100, "small": 6_300})


def test_a_suspended_job_gives_up_its_cores():
    job = Work("1", 4, 0, usage={"frozen": lambda at: int(25 < at < 75)})
    blocks = sampled(every(10, 100), [power("node", 100)], [job])
    assert joules(blocks) == {"1": 5_000, "idle": 5_000}
    assert (reported(blocks)["1"].job.elapsed_s, reported(blocks)["1"].job.suspended_s) == (50, 50)


def test_steps_share_their_jobs_energy():
    steps = [Work("extern", 4, 0), Work("0", 2, 2), Work("1", 2, 0)]
    report = reported(sampled(every(10, 100), [power("node", 400)], [Work("1", 4, 2, steps=steps)]))["1"]
    assert {step.id: step.energy_j for step in report.job.steps} == {"extern": 0, "0": 35_000, "1": 5_000}
    assert {step.id: step.cpu_time_s for step in report.job.steps} == {"extern": 0, "0": 200, "1": 0}


def test_without_a_meter_the_load_is_modelled():
    blocks = sampled(every(10, 100), [], [BUSY, SLEEPER])
    assert joules(blocks, figure="modelled") == {"busy": 20_000, "sleeper": 5_000}
    assert reported(blocks)["busy"].energy.basis == "modelled"


def test_peak_memory_leaves_out_the_page_cache():
    usage = {"resident_bytes": 2 * GIB, "shared_bytes": GIB, "cache_bytes": 12 * GIB, "peak_bytes": 15 * GIB}
    job = Work("1", 1, 1, start=0, end=100, usage=usage)
    blocks = sampled(every(10, 100), [], [job])
    assert reported(blocks, [job.listed(peak_memory_bytes=15 * GIB)])["1"].job.peak_memory_bytes == 3 * GIB


def test_peak_memory_includes_what_came_and_went_between_samples():
    job = Work("1", 1, 1, usage={"resident_bytes": GIB, "cache_bytes": 0, "peak_bytes": 9 * GIB})
    assert reported(sampled(every(10, 100), [], [job]))["1"].job.peak_memory_bytes == 9 * GIB


@pytest.mark.parametrize("idle_watts", [20, 60])
def test_the_cpus_own_baseline_is_shared_by_cores_and_the_rest_by_use(idle_watts):
    settings = hardware(cores=4, idle_watts=100, max_watts=400, cpu_idle_watts=idle_watts)
    blocks = sampled(every(10, 100), [counter("cpu", 150)], [BUSY, SLEEPER])
    assert joules(blocks, (), settings, figure="cpu") == {"busy": 15_000 - 50 * idle_watts, "sleeper": 50 * idle_watts}
