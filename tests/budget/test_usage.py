from functools import cache
from math import log

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from joulebook.analyzer.accounting import estimate_energy
from joulebook.analyzer.analysis import job_report
from joulebook.analyzer.carbon.intensity import load_intensity
from joulebook.analyzer.facility import Facility
from joulebook.budget.fairshare.usage import Assessor, Usage
from joulebook.core.errors import SettingsError
from joulebook.core.jobs import Period
from joulebook.core.units import DAY_S, GIB
from tests.support.estimates import NODE, START_S, fleet_of, job, report_of, settings_of

# A core draws 10 W above idle, and a GPU 250 W.
LINE = NODE + "gpus = 4\ngpu_idle_watts = 50\ngpu_max_watts = 300\n"
CURVE = "[[hardware]]\ncores = 64\nsockets = 2\ncpu_tdp_watts = 225\n"
NOW_S = START_S + 30 * DAY_S
CORE_HOUR_J, GPU_HOUR_J = 36_000, 900_000


@cache
def parts(text):
    settings, fleet = settings_of(text), fleet_of(text)
    return Assessor(settings), fleet, Facility(settings, load_intensity(settings, fleet.assumptions), fleet.assumptions)


def usage(*jobs, table="half_life_days = 0\nwaste_malus = 1", hardware=LINE, now_s=NOW_S):
    assessor, fleet, facility = parts(f"{hardware}[fairshare]\n{table}")
    total = Usage(now_s)
    for one, energy in zip(jobs, estimate_energy(jobs, fleet)):
        total = assessor.decay.add(total, assessor.usage(job_report(one, energy, fleet, facility), fleet, now_s))
    return total


def test_usage_is_energy_before_pue_and_the_malus_on_what_lies_beyond_the_suggestion():
    found = usage(job(32, 0.25), table="half_life_days = 0\n[site]\npue = 2")
    assert (found.energy_j, found.malus_j) == pytest.approx((648_000, 1.5 * 22 * CORE_HOUR_J))


@pytest.mark.parametrize(
    ("one", "malus_j"),
    [
        (job(32, 1), 0),
        (job(32, None, gpus=2), 0),
        (job(32, 5), 0),  # a CPU time that cannot be true
        (job(1, 0), CORE_HOUR_J),
        (job(4, 0.05), 3.7 * CORE_HOUR_J),
        (job(8, 1, exclusive=True), 54 * CORE_HOUR_J),
        (job(128, 0.5, nodes=2, node_list="n[01-02]", unseen_nodes=1), 0),
        (job(8, 1, gpus=4, gpu_utilization=0), 4 * GPU_HOUR_J),
        (job(8, 1, gpus=4, gpu_utilization=0.4), 2 * GPU_HOUR_J),
    ],
)
def test_the_malus(one, malus_j):
    assert usage(one).malus_j == pytest.approx(malus_j)


def test_a_job_that_leaves_the_second_thread_of_each_core_idle_has_no_malus():
    assert usage(job(32, 0.5), hardware=LINE + "threads_per_core = 2\n").malus_j == 0


@pytest.mark.parametrize(
    ("forced", "one", "cores"),
    [
        ("whole_nodes = true", job(64, 0.01, gpus=4, gpu_utilization=0.1), 0),
        ("whole_nodes = true", job(192, 0.01, nodes=3, node_list="n[01-03]"), 128),
        ("whole_nodes = true", job(192, 0.01, nodes=3, node_list="n[01-03]", peak_memory_bytes=600 * GIB), 0),
        ("cores_per_gpu = 8", job(20, 0.05, gpus=2, gpu_utilization=1), 4),
        ("max_memory_gb_per_core = 2", job(20, 0.05, peak_memory_bytes=32 * GIB), 4),
    ],
)
def test_what_a_partition_forces_carries_no_malus(forced, one, cores):
    table = f"half_life_days = 0\nwaste_malus = 1\n[fairshare.partitions.big]\n{forced}"
    assert usage(replace(one, partition="big"), table=table).malus_j == pytest.approx(cores * CORE_HOUR_J)
    assert usage(one, table=table).malus_j > cores * CORE_HOUR_J


@pytest.mark.slow
@given(st.floats(2, 30), st.sampled_from([None, 1, 2]))
def test_following_the_suggestion_removes_the_malus(cores, tasks):
    entry, *_ = report_of([job(64, cores / 64, tasks=tasks, id=id_, name="a") for id_ in "123"], LINE).jobs
    cpus = entry.suggestion.cpus
    beyond_the_cap = max(cpus - 1.5 * cores, 0)
    assert usage(job(cpus, cores / cpus, tasks=tasks)).malus_j == pytest.approx(beyond_the_cap * CORE_HOUR_J, abs=1e-3)


def test_cores_that_a_jobs_memory_blocks_anyway_carry_no_malus():
    def malus_j(peak_gb, held_gb):
        return usage(job(64, 8 / 64, memory_bytes=held_gb * GIB, peak_memory_bytes=peak_gb * GIB)).malus_j

    assert malus_j(245, 250) == 0
    assert malus_j(128, 128) == pytest.approx(32 * CORE_HOUR_J)
    assert malus_j(8, 250) == pytest.approx(54 * CORE_HOUR_J), "memory that is held and not needed excuses nothing"


def test_use_that_accounting_cannot_see_carries_no_malus():
    killed = job(64, 0.01, state="TIMEOUT", unseen_cpu_s=63 * 3600)
    over_ssh = job(128, 0.1, nodes=2, node_list="n[01-02]", unseen_nodes=1, unseen_cpu_s=64 * 3600)
    assert (usage(killed).malus_j, usage(over_ssh).malus_j) == (0, 0)


def test_usage_decays_over_the_jobs_own_time():
    week = job(64, 1, elapsed_s=7 * DAY_S)
    assert usage(week, table="", now_s=week.end_s).energy_j == pytest.approx(840 * 7 * DAY_S / 2 / log(2))
    assert usage(week, table="", now_s=week.end_s + 7 * DAY_S).energy_j == pytest.approx(840 * 7 * DAY_S / 4 / log(2))
    assert usage(week, now_s=week.end_s + 1e10).energy_j == 840 * 7 * DAY_S


@pytest.mark.parametrize("start_s", [None, NOW_S + 1e9])
def test_a_job_whose_times_are_unknown_or_lie_ahead_counts_in_full(start_s):
    assert usage(job(64, 1, start_s=start_s), table="").energy_j == 840 * 3600


def test_a_suspended_job_decays_by_its_periods():
    halves = [job(8, 0.25, start_s=START_S + offset_s) for offset_s in (0, 9 * DAY_S)]
    periods = tuple(Period(one.start_s, one.end_s, 3600, "n01", 1, 8, None, None) for one in halves)
    suspended = replace(job(8, 0.25, elapsed_s=7200), end_s=halves[1].end_s, periods=periods)
    assert usage(suspended, table="").total_j == pytest.approx(usage(*halves, table="").total_j)


def test_points_are_in_proportion_to_what_was_held():
    table = 'half_life_days = 0\nwaste_malus = 1\npolicy = "points"'
    for cpus in (4, 40):
        busy, at_par, asleep = (usage(job(cpus, use), table=table) for use in (1, 0.75, 0))
        assert (busy.bonus_j, busy.malus_j) == pytest.approx((0.25 * cpus * CORE_HOUR_J, 0))
        assert (at_par.bonus_j, at_par.malus_j) == pytest.approx((0, 0), abs=1e-6)
        assert (asleep.bonus_j, asleep.malus_j) == pytest.approx((0, cpus * CORE_HOUR_J))
    assert usage(job(4, None), table=table).bonus_j == 0


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('policy = "point"', "Did you mean points"),
        ("[fairshare.policies.points]\npar = 1", "fairshare.policies.points.par"),
        ("[fairshare.partitions.a]\nwhole_node = true", "Did you mean whole_nodes"),
    ],
)
def test_wrong_settings_are_named(table, message):
    with pytest.raises(SettingsError, match=message):
        usage(table=table)


TABLES = st.builds(
    'policy = "{}"\nwaste_malus = {}\nhalf_life_days = {}'.format,
    st.sampled_from(["energy", "points"]),
    st.sampled_from([0, 1, 1.5]),
    st.sampled_from([0, 7]),
)
HARDWARE = st.sampled_from([LINE, CURVE])
CPUS = st.integers(1, 64) | st.just(64)
USE = st.floats(0, 1)


@given(CPUS, CPUS, USE, st.integers(1, 4), st.integers(0, 3), USE, st.sampled_from([None, 1, 4]), TABLES, HARDWARE)
def test_for_the_same_work_holding_more_never_lowers_usage(
    one, other, use, gpus, more, gpu_use, tasks, table, hardware
):
    few, many = sorted((one, other))
    less, greater = (
        usage(
            job(cpus, use * few / cpus, gpus=held, gpu_utilization=gpu_use * gpus / held, tasks=tasks),
            table=table,
            hardware=hardware,
        )
        for cpus, held in ((few, gpus), (many, gpus + more))
    )
    assert greater.total_j >= less.total_j * (1 - 1e-9)


@given(CPUS, USE, USE, HARDWARE)
def test_at_a_malus_of_one_a_busy_loop_gains_nothing(cpus, use, gpu_use, hardware):
    honest = usage(job(cpus, use, gpus=2, gpu_utilization=gpu_use), hardware=hardware)
    looping = usage(job(cpus, 1, gpus=2, gpu_utilization=1), hardware=hardware)
    assert looping.total_j >= honest.total_j * (1 - 1e-9)


@given(CPUS, USE, USE, HARDWARE)
def test_without_headroom_no_partial_loop_gains_either(cpus, use, looped_use, hardware):
    table = "half_life_days = 0\nwaste_malus = 1\nmax_headroom = 1"
    honest, looping = (usage(job(cpus, one), table=table, hardware=hardware) for one in (use, looped_use))
    assert looping.total_j == pytest.approx(honest.total_j)


@given(CPUS, USE, st.integers(1, 10 * DAY_S), st.integers(1, 10 * DAY_S), TABLES, HARDWARE)
def test_splitting_a_job_in_two_changes_nothing(cpus, use, first_s, second_s, table, hardware):
    whole = usage(job(cpus, use, elapsed_s=first_s + second_s), table=table, hardware=hardware)
    halves = job(cpus, use, elapsed_s=first_s), job(cpus, use, start_s=START_S + first_s, elapsed_s=second_s)
    assert usage(*halves, table=table, hardware=hardware).total_j == pytest.approx(whole.total_j, rel=1e-9)


def test_a_site_sets_the_par_and_the_bonus():
    table = 'half_life_days = 0\npolicy = "points"\n[fairshare.policies.points]\npar = 0.5\nbonus = 0.1'
    assert usage(job(4, 0.75), table=table).bonus_j == pytest.approx(0.1 / 2 * 4 * CORE_HOUR_J)


def test_the_headroom_of_gpu_underuse_carries_no_malus():
    one, table = job(8, 1, gpus=4, gpu_utilization=0.5), "half_life_days = 0\nwaste_malus = 1"
    assert usage(one, table=table).malus_j == pytest.approx(GPU_HOUR_J)
    assert usage(one, table=f"{table}\n[rules.gpu-underuse]\nheadroom = 1").malus_j == pytest.approx(2 * GPU_HOUR_J)
