from datetime import UTC
from zoneinfo import ZoneInfo

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx, mark

from joulebook.analyzer.facility import Facilities
from joulebook.analyzer.footprint import energy_spreads, group, total
from joulebook.analyzer.job_days import split_by_day
from joulebook.core.jobs import Job, Period
from joulebook.core.results import Energy
from joulebook.core.zones import Days
from tests.support.estimates import NODE, fleet_of, job, report_of, settings_of
from tests.support.reports import KWH, at, entry


def kwh_by(jobs, by, zone=UTC):
    return {found.key: found.totals.energy_j / KWH for found in group(jobs, by, zone)}


def test_efficiency_is_weighted_by_what_was_held():
    small = entry(cpus=1, use=1.0, memory_bytes=1, extra={"memory_efficiency": 1.0})
    large = entry(cpus=33, hours=3, use=0.0, memory_bytes=3, extra={"memory_efficiency": 0.0})
    totals = total([small, large, entry(cpus=500, use=None)])
    assert (totals.cpu_efficiency, totals.memory_efficiency) == approx((0.01, 0.1))
    assert totals.jobs_left_out.cpu_efficiency == 1


def test_unknown_is_counted_and_never_zero():
    pending = entry(kwh=None, hours=0, use=None, state="PENDING")
    totals = total([entry(kwh=2), entry(kwh=None), pending])
    assert (totals.jobs, totals.energy_j, totals.jobs_left_out.energy_j) == (3, 2 * KWH, 1)
    assert totals.wasted_energy_j is None
    assert total([entry(kwh=None), pending]).energy_j is None
    assert total([]).energy_j == 0


def test_the_basis_is_the_weakest_that_covers_over_a_twentieth():
    measured = entry(kwh=100, energy={"basis": "measured"})
    assert total([measured, entry(kwh=4)]).energy_basis == "measured"
    assert total([measured, entry(kwh=6)]).energy_basis == "modelled"


def test_groups_include_failed_runs_and_put_the_largest_first():
    jobs = [entry(name="a"), entry(name="b", kwh=2), entry(name="b", kwh=3, state="FAILED"), entry(name=None, kwh=0.5)]
    assert list(kwh_by(jobs, "name").items()) == [("b", 5), ("a", 1), (None, 0.5)]
    largest = group(jobs, "name", UTC)[0].totals
    assert (largest.failed_jobs, largest.failed_energy_j) == (1, 3 * KWH)


def test_arrays_of_two_clusters_stay_apart():
    jobs = [entry(f"7_{task}", array_id="7", cluster=cluster) for task, cluster in enumerate("aab")]
    assert kwh_by(jobs, "array") == {"a:7": 2, "b:7": 1}


def test_months_end_at_the_sites_midnight():
    jobs = [entry(kwh=4, hours=4, start="2026-03-31T21:00Z")]
    assert kwh_by(jobs, "month") == approx({"2026-03": 3, "2026-04": 1})
    assert kwh_by(jobs, "month", ZoneInfo("Europe/Paris")) == approx({"2026-03": 1, "2026-04": 3})
    assert kwh_by([entry(start="2026-12-31T23:00Z")], "month") == {"2026-12": 1}


def test_months_follow_the_profile_for_energy_and_the_clock_for_cpu_hours():
    edge_s = at("2026-04-01T00:00Z")
    profile = ((edge_s - 3600, edge_s, 9 * KWH), (edge_s, edge_s + 3600, KWH))
    march, _ = group([entry(kwh=10, hours=2, start="2026-03-31T23:00Z", energy={"profile": profile})], "month", UTC)
    assert (march.totals.energy_j, march.totals.cpu_hours) == approx((9 * KWH, 4))


def test_a_month_in_suspension_pays_nothing():
    starts_s = (at("2026-01-05T00:00Z"), at("2026-03-05T00:00Z"))
    periods = tuple(Period(start_s, start_s + 60, 60, None, 1, 4, None, 0) for start_s in starts_s)
    assert kwh_by([entry(kwh=2, periods=periods)], "month") == {"2026-01": 1, "2026-03": 1}


@mark.parametrize("given_energy", [None, Energy(total_j=0.54 * KWH, basis="measured")], ids=["model", "total"])
def test_a_resized_job_without_samples_is_spread_by_its_cpu_seconds(given_energy):
    # At 13.125 W a busy CPU, or given as one total: an hour on 32 CPUs in March, then two hours on 8 in April.
    edge_s = at("2026-04-01T00:00Z")
    wide = Period(edge_s - 3600, edge_s, 3600, "n01", 1, 32, None, 0)
    narrow = Period(edge_s, edge_s + 7200, 7200, "n01", 1, 8, None, 0)
    resized = job(8, None, start_s=wide.start_s, elapsed_s=10_800, periods=(wide, narrow), cpu_time_s=48 * 3600)
    (report,) = report_of([resized], NODE, energies=given_energy and [given_energy]).jobs
    march_kwh, april_kwh = (0.36, 0.18) if given_energy else (0.42, 0.21)

    assert kwh_by([report], "month") == approx({"2026-03": march_kwh, "2026-04": april_kwh})
    assert total([report], (edge_s, edge_s + 3600)).energy_j / KWH == approx(april_kwh / 2)
    fleet = fleet_of(NODE)
    facility = Facilities(settings_of(NODE), fleet.assumptions).of(None)
    days = split_by_day(report, Days(UTC), fleet, facility, unsampled_share=1.0, modelled_j=0)
    assert [day.energy_mj / 1000 / KWH for day in days] == approx([march_kwh, april_kwh])
    assert [day.cpu_hours for day in days] == [32, 16]


@given(st.lists(st.floats(0.01, 20_000), min_size=1, max_size=5))
def test_months_add_up_to_the_total(lengths_h):
    jobs = [entry(hours=hours) for hours in lengths_h]
    assert sum(kwh_by(jobs, "month", ZoneInfo("Europe/London")).values()) == approx(len(jobs))


def test_a_running_job_that_was_suspended_has_drawn_its_energy_up_to_its_listing():
    running = Job(id="1", state="RUNNING", start_s=1000, elapsed_s=600, suspended_s=300, cpus=1)
    assert energy_spreads(running, Energy(total_j=50, basis="modelled")) == [(1000, 1900, 50)]
