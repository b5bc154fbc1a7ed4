import gzip
import json

import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import JobReading, MeterReading, Sample, Usage
from joulebook.core.settings import Settings
from tests.support.blocks import pack_samples
from tests.support.needs import shared
from tests.support.simulated_node import (
    NODE,
    START_S,
    Work,
    audited,
    books,
    counter,
    every,
    hardware,
    joules,
    power,
    reported,
    sampled,
)

RAPL_RANGE_J = 262_143.32885
WHOLE = Work("1", 4, 4)


def metered_j(blocks, **options):
    audit = audited(blocks, **options)
    assert audit.balanced
    return audit.metered_mj / 1000


def test_each_zone_wraps_at_its_own_range():
    meters = [counter("cpu", 200, wraps_at_j=RAPL_RANGE_J), counter("memory", 30, wraps_at_j=65_712.999613)]
    assert metered_j(sampled(every(10, 7200), meters)) == approx(230 * 7200, abs=0.01)


def test_a_gap_in_which_a_counter_could_wrap_unseen_is_modelled():
    times = every(10, 600) + every(10, 3000, since=2400)
    blocks = sampled(times, [counter("cpu", 163, wraps_at_j=RAPL_RANGE_J)], [WHOLE])
    assert metered_j(blocks) == approx(163 * 1200, abs=0.01)
    assert joules(blocks, figure="cpu")["1"] == approx(163 * 3000)
    assert audited(blocks).unmetered_ms == 1_800_000


def test_a_counter_that_cannot_wrap_spans_a_gap_by_itself():
    blocks = sampled(every(10, 600) + every(10, 6000, since=5400), [counter("node", 333)], [WHOLE])
    assert joules(blocks) == joules(blocks, figure="measured") == {"1": 333 * 6000}


def test_a_reset_counter_is_neither_negative_nor_a_wrap():
    for wraps_at_j in (None, RAPL_RANGE_J):
        meter = counter("node", lambda at: 200 * (at + 50 if at < 55 else at - 55), wraps_at_j=wraps_at_j)
        blocks = sampled(every(10, 100), [meter], [WHOLE])
        assert metered_j(blocks) == 200 * 90
        assert joules(blocks, figure="modelled") == {"1": 400 * 10}


def test_a_slow_meter_is_spread_over_the_time_it_stood_still():
    first, second = Work("1", 4, 4, start=0, end=10), Work("2", 4, 4, start=10, end=60)
    blocks = sampled(every(1, 60), [counter("node", lambda at: 300 * (at // 30 * 30))], [first, second])
    assert joules(blocks, [first.listed(), second.listed()]) == approx({"1": 3_000, "2": 15_000})


def test_a_counter_that_never_moves_is_not_zero_watts():
    blocks = sampled(every(10, 100), [counter("node", lambda at: 5000)], [WHOLE])
    assert joules(blocks, figure="modelled") == {"1": 40_000}


def test_a_reading_of_zero_watts_is_no_reading():
    assert joules(sampled(every(10, 100), [power("node", 0)], [WHOLE]), figure="modelled") == {"1": 40_000}


def test_an_absurd_reading_is_no_reading():
    blocks = sampled(every(10, 100), [power("node", lambda at: 2**32 - 1 if at == 50 else 300)], [WHOLE])
    assert joules(blocks) == {"1": 30_000}
    blocks = sampled(every(10, 100), [counter("node", lambda at: 300 * (at + 1) + 1e12 * (at >= 50))], [WHOLE])
    assert (metered_j(blocks), joules(blocks, figure="modelled")) == (27_000, {"1": 4_000})


def test_a_short_gap_in_power_is_interpolated_and_marked():
    blocks = sampled(every(10, 100), [power("node", lambda at: None if 20 < at < 80 else 200 + at)], [WHOLE])
    assert joules(blocks, figure="measured") == {"1": 25_000}
    assert (audited(blocks).interpolated_ms, audited(blocks).unmetered_ms) == (60_000, 0)


def test_a_long_gap_in_power_is_modelled_and_marked():
    blocks = sampled(every(10, 800), [power("node", lambda at: None if 100 < at < 700 else 200)], [WHOLE])
    assert joules(blocks, figure="modelled") == {"1": 400 * 600}
    assert (audited(blocks).metered_mj, audited(blocks).unmetered_ms) == (200 * 200_000, 600_000)


def test_two_meters_on_the_node_are_not_added_and_the_lesser_fills_gaps():
    best = power("node", lambda at: 400 if at <= 100 else None, sensor="redfish", priority=2)
    assert metered_j(sampled(every(10, 600), [best, power("node", 300, priority=1)])) == 400 * 100 + 300 * 500


def test_one_failing_zone_makes_the_sum_unknown_and_not_small():
    zones = [counter("cpu", 100, name="0"), counter("cpu", lambda at: None, name="1")]
    assert metered_j(sampled(every(10, 100), zones)) == 0


def test_the_node_meter_wins_over_components_that_exceed_it():
    blocks = sampled(every(10, 100), [power("node", 300), counter("cpu", 320), counter("memory", 80)], [WHOLE])
    energy = reported(blocks)["1"].energy
    assert (energy.total_j, energy.cpu_j, energy.memory_j, energy.other_j) == (30_000, 24_000, 6_000, 0)


def test_a_lagging_node_meter_does_not_shrink_the_components():
    def cpu_j(at):
        return 50 * at + 250 * min(max(at - 100, 0), 100)

    meters = [counter("cpu", cpu_j), counter("node", lambda at: 60 * at + cpu_j(at - 30) + 50 * 30)]
    energy = reported(sampled(every(10, 600), meters, [WHOLE]))["1"].energy
    assert (energy.cpu_j, energy.other_j) == (55_000, 36_000)


def test_with_component_meters_alone_the_rest_is_modelled():
    energy = reported(sampled(every(10, 100), [counter("cpu", 200), counter("memory", 20)], [WHOLE]))["1"].energy
    assert (energy.cpu_j, energy.memory_j) == (20_000, 2_000)
    assert energy.other_j == approx((50 + 0.15 * 300) * 100)


def test_a_stepped_clock_moves_energy_and_changes_no_total():
    for step_s in (3600, -3600, -25):
        blocks = sampled(
            every(10, 1000), [power("node", 250)], [WHOLE], clock=lambda at, step=step_s: at + step * (at > 500)
        )
        assert joules(blocks) == {"1": 250_000}
        assert reported(blocks)["1"].job.elapsed_s == 1000


def test_a_node_draws_its_off_power_until_it_boots():
    settings = hardware(cores=4, idle_watts=100, max_watts=400, off_watts=7)
    before = sampled(every(10, 100), [counter("node", 110)])
    after = sampled(every(10, 800, since=700), [counter("node", lambda at: 110 * at)], boot="next", booted=640)
    assert joules(after + before, (), settings, figure="modelled") == {"idle": 7 * 540 + 100 * 60}
    assert metered_j(before + after) == 110 * 200


def test_recordings_days_apart_say_nothing_of_the_time_between():
    blocks = sampled(every(10, 100) + every(10, 200_100, since=200_000), [counter("node", 150)])
    assert (metered_j(blocks), audited(blocks).modelled_mj) == (30_000, 0)


def test_a_recording_given_twice_or_two_at_once_count_once():
    one, other = (sampled(every(10, 95 + since, since), [counter("node", 400)], [WHOLE]) for since in (0, 3))
    assert books(one + one) == books(one)
    assert joules(one + other) == {"1": 400 * 103}


def test_a_node_learns_its_baseline_from_its_quiet_intervals():
    jobs = [Work("busy", 2, 2, start=300, end=600), Work("sleeper", 2, 0, start=300, end=600)]
    blocks = sampled(every(10, 600), [counter("node", lambda at: 70 * at + 200 * max(at - 300, 0))], jobs)
    paid = joules(blocks, [job.listed() for job in jobs], Settings())
    assert paid == approx({"busy": 235 * 300, "sleeper": 35 * 300, "idle": 70 * 300})


def test_a_node_without_a_meter_uses_the_curve_of_its_kind():
    load = [Work("1", 2, 2, start=300, end=900), Work("2", 2, 2, start=600, end=900)]
    meter = counter("node", lambda at: 70 * at + 150 * max(at - 300, 0) + 30 * max(at - 600, 0))
    teacher = sampled(every(10, 900), [meter], load)

    def pupil_j(node):
        blocks = teacher + sampled(every(10, 100), [], [Work("9", 4, 2)], node=node)
        return joules(blocks, (), Settings(), figure="modelled")["9"]

    assert pupil_j(replace(NODE, name="n2")) == approx(220 * 100)
    assert pupil_j(replace(NODE, name="n2", cpu_model="another")) != approx(220 * 100, rel=0.05)


def test_an_interval_is_divided_at_the_edge_of_a_slot():
    found = books(sampled([893, 903, 913], [counter("node", 100.001)]))
    assert [(book.slot_s - START_S, book.metered_mj) for book in found] == [(0, 700_007), (900, 1_300_013)]


@pytest.mark.slow
def test_a_measured_job_with_a_tenth_of_its_samples_missing():
    folder = shared("data/traces/clustercockpit-fau/archive/emmy/1403/244/1608923076")
    data = json.loads(gzip.decompress((folder / "data.json.gz").read_bytes()))
    loads = {series["hostname"]: series["data"] for series in data["cpu_load"]["node"]["series"]}
    blocks, missing = [], 0
    for series in data["rapl_power"]["node"]["series"]:
        samples, cpu_ms, load = [], 0, 0
        for minute, (watts, new_load) in enumerate(zip(series["data"], loads[series["hostname"]], strict=True)):
            load = load if new_load is None else new_load
            cpu_ms += round(load * 60_000)
            missing += watts is None
            meter = MeterReading(sensor="rapl", name="all", domain="cpu", power_mw=watts and round(watts * 1000))
            job = JobReading(id="1403244", cpus=40, usage=Usage(cpu_ms=cpu_ms))
            at_ms = minute * 60_000
            samples.append(
                Sample(time_ms=1608923076_000 + at_ms, uptime_ms=at_ms, busy_ms=cpu_ms, meters=(meter,), jobs=(job,))
            )
        blocks.append(pack_samples(NodeInfo(series["hostname"], cores=20, threads_per_core=2), "boot", samples))
    report = reported(blocks, (), Settings())["1403244"]
    assert (missing, report.job.nodes) == (4221, 32)
    assert report.energy.cpu_j / 3.6e6 == approx(175.3, rel=0.005)


def test_a_counter_that_is_misread_and_carries_on_gains_nothing_by_it():
    for wraps_at_j in (None, RAPL_RANGE_J):
        for misread in ((50,), (50, 60)):
            meter = counter(
                "node", lambda at, bad=misread: 0 if at in bad else 240_000 + 200 * at, wraps_at_j=wraps_at_j
            )
            assert metered_j(sampled(every(10, 100), [meter], [WHOLE])) == 200 * 100


def test_the_time_in_which_a_meter_changes_its_name_is_not_zero_watts():
    before = sampled(every(10, 100), [counter("node", 400, name="hwmon3")], [WHOLE])
    after = sampled(every(10, 800, since=700), [counter("node", 400, name="hwmon4")], [WHOLE])
    assert joules(before + after) == {"1": 400 * 800}
    assert audited(before + after).unmetered_ms == 600_000


def test_a_bmcs_last_reading_stands_until_it_would_be_asked_again():
    bmc = power("node", lambda at: 300 if at % 5 == 0 and at <= 20 else None)
    assert joules(sampled(every(1, 24), [bmc], [WHOLE]), figure="measured") == {"1": 300 * 24}
    assert joules(sampled(every(1, 40), [bmc], [WHOLE]), figure="modelled") == {"1": 400 * 20}


def test_cpu_time_that_ticks_more_slowly_than_it_is_read_costs_a_sleeper_nothing():
    class Tickless(Work):
        def cpu_ms(self, at):
            return super().cpu_ms(round(at, 3) // 1)

    for meter in (power("node", 400), counter("node", lambda at: 400 * (round(at, 3) // 1))):
        blocks = sampled(every(0.1, 10), [meter], [Tickless("busy", 2, 2), Work("sleeper", 2, 0)])
        assert joules(blocks) == approx({"busy": 3500, "sleeper": 500})


def test_no_cpu_is_modelled_on_top_of_a_module_that_holds_it():
    module = counter("gpu", 500, sensor="nvml", device="GPU-a", includes_cpu=True)
    audit = audited(sampled(every(10, 100), [module], [WHOLE]))
    assert (audit.metered_mj / 1000, audit.modelled_mj / 1000) == approx((500 * 100, (50 + 0.15 * 300) * 100))


def test_the_cpu_is_taken_off_the_modules_alone():
    apu = counter("gpu", 100, name="a", device="GPU-a", includes_cpu=True)
    meters = [apu, counter("gpu", 200, name="b", device="GPU-b"), counter("cpu", 80)]
    assert metered_j(sampled(every(10, 100), meters)) == 300 * 100
