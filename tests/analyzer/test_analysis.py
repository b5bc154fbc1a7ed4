import pytest
from pytest import approx

from joulebook.core.results import Energy
from joulebook.core.units import GIB, J_PER_KWH, MIB, YEAR_S
from joulebook.reports.summary import equivalents
from tests.support.estimates import NODE, at, job, mentions, report_of

SITE = "site.pue = 1.2\ncarbon.intensity = 250\n"
KILOWATT = "[[hardware]]\ncores = 32\nidle_watts = 1000\nmax_watts = 1000\n"


def test_the_worked_example_is_exact():
    [row] = report_of([job(32, 0.25, memory_bytes=64 * GIB, peak_memory_bytes=56 * GIB)], SITE + NODE).jobs
    assert row.energy == Energy(total_j=648_000, basis="modelled", other_j=648_000, wasted_j=270_000)
    assert (row.cpu_hours, row.cpu_efficiency, row.memory_efficiency) == (32, 0.25, 0.875)
    assert (row.facility_energy_j, row.co2e_g, row.cost) == (777_600, 54, None)
    assert ([finding.rule for finding in row.findings], row.suggestion.cpus) == (["cpu-underuse"], 12)


@pytest.mark.parametrize("reading_j", [None, 37_100 * YEAR_S])
def test_a_year_of_wpis_turing_cluster(reading_j):
    text = "site.pue = 1\ncarbon.intensity = 485\n[[hardware]]\ncores = 10\nidle_watts = 100\nmax_watts = 371"
    year = job(1000, elapsed_s=YEAR_S, nodes=100, node_list="n[1-100]", node_energy_j=reading_j)
    [row] = report_of([year], text).jobs
    assert row.facility_energy_j / J_PER_KWH / 1000 == approx(324.996)
    assert row.co2e_g / 1e6 == approx(157.62, abs=0.005)


def test_wpis_job_used_a_quarter_of_its_cpus():
    use = {"cpu_time_s": 20 * 3600 + 14 * 60 + 27, "memory_bytes": 32_768 * MIB, "peak_memory_bytes": 3560 * MIB}
    [row] = report_of([job(16, None, elapsed_s=4 * 3600 + 53 * 60 + 10, time_limit_s=86_400, **use)]).jobs
    assert row.cpu_efficiency == approx(0.2589, abs=0.00005)
    assert {"cpu-underuse", "memory-underuse"} <= {finding.rule for finding in row.findings}


@pytest.mark.parametrize("use", [1, 0, None])
def test_green_algorithms_mode_gives_that_tools_figures(use):
    text = """site.pue = 1.15
        carbon.intensity = 231.12
        hardware = [{model = "green-algorithms", cores = 32, sockets = 2, cpu_tdp_watts = 150.4}]"""
    [row] = report_of([job(8, use, elapsed_s=10_200, memory_bytes=16 * GIB, node_energy_j=3e6)], text).jobs
    assert row.facility_energy_j / J_PER_KWH == approx(0.264446, abs=5e-7)
    assert row.co2e_g == approx(61.119, abs=5e-4)


def test_with_no_settings_each_default_is_listed_with_its_setting():
    report = report_of([job(id=str(n), node_list=f"n{n}", gpus=1) for n in range(300)], notes=["Times are local."])
    assert report.jobs[0].co2e_g == approx(report.jobs[0].energy.total_j * 1.56 * 475 / J_PER_KWH)
    assert report.assumptions[0] == "Times are local."
    assert len(report.assumptions) <= 13
    for key in ("cores", "idle_watts", "gpu_max_watts", "pue", "country", "embodied_kg", "lifetime_years"):
        assert mentions(report.assumptions, key)


def test_with_full_settings_nothing_is_assumed():
    report = report_of([job()], SITE + NODE + "embodied_kg = 1000\nlifetime_years = 4")
    assert report.assumptions == []


def test_impossible_use_is_unknown_and_named():
    jobs = [job(2, 46.29, id=str(n), memory_bytes=GIB, peak_memory_bytes=9 * GIB) for n in range(9)]
    report = report_of(jobs, NODE)
    assert (report.jobs[0].cpu_efficiency, report.jobs[0].memory_efficiency) == (None, None)
    assert mentions(report.assumptions, "job 0, 1, 2, 3 and 5 more is more than")


def test_use_a_little_over_the_allocation_is_full_use():
    [row] = report_of([job(2, 1.01, memory_bytes=1000, peak_memory_bytes=1010)], NODE).jobs
    assert (row.cpu_efficiency, row.memory_efficiency) == (1, 1)


DATED = """
site.timezone = "Europe/Paris"
site.pue = [{since = 2026-03-03, value = 1.1}, {since = 2026-01-01, value = 1.5}]
carbon.intensity = 100
cost = {currency = "EUR", price_per_kwh = [{since = 2026-01-01, value = 0.2}, {since = 2026-03-03, value = 0.3}]}
"""


def test_pue_and_price_change_at_the_sites_midnight():
    report = report_of([job(start_s=at("2026-03-02T22:00"), elapsed_s=3 * 3600)], DATED + KILOWATT)
    [row] = report.jobs
    assert (row.facility_energy_j / J_PER_KWH, row.co2e_g) == approx((1.5 + 2 * 1.1, 370))
    assert (row.cost, report.currency) == (approx(1.5 * 0.2 + 2.2 * 0.3), "EUR")


def test_a_profile_says_when_the_energy_was_drawn():
    start_s = at("2026-03-02T22:00")
    profile = ((start_s, start_s + 3600, 3 * J_PER_KWH), (start_s + 3600, start_s + 7200, J_PER_KWH))
    energy = Energy(total_j=4 * J_PER_KWH, basis="measured", profile=profile)
    [row] = report_of([job(start_s=start_s, elapsed_s=7200)], DATED, energies=[energy]).jobs
    assert row.facility_energy_j / J_PER_KWH == approx(3 * 1.5 + 1.1)


def test_jobs_outside_the_dates_are_reported():
    report = report_of([job(start_s=at("2025-06-01T00:00")), job(start_s=None)], DATED + KILOWATT)
    assert [row.facility_energy_j / J_PER_KWH for row in report.jobs] == approx([1.5, 1.1])
    assert mentions(report.assumptions, "Before its first date, site.pue")
    assert mentions(report.assumptions, "without times gets the latest site.pue")


def test_embodied_carbon_is_shared_by_allocation_and_kept_apart():
    text = SITE + NODE + "embodied_kg = 1200\ngpu_embodied_kg = 200\nlifetime_years = 4"
    [row] = report_of([job(16, elapsed_s=YEAR_S, gpus=2)], text).jobs
    assert row.embodied_co2e_g == approx((300 + 400) * 1000 / 4)
    assert row.co2e_g == approx(row.facility_energy_j * 250 / J_PER_KWH)


@pytest.mark.parametrize(
    ("co2e_g", "kwh", "phrases"),
    [
        (0, 0, []),
        (None, 0.0001, ["a 10 W lamp for 36 seconds"]),
        (54, 0.216, ["310 m by car", "what a tree absorbs in 1.8 days", "boiling 2.2 litres of water"]),
        (
            50_000,
            100,
            [
                "290 km by car",
                "1 flight from Paris to London",
                "what a tree absorbs in 4.5 years",
                "a home's electricity for 10 days",
            ],
        ),
    ],
)
def test_equivalents_suit_the_amount(co2e_g, kwh, phrases):
    assert equivalents(co2e_g, kwh * J_PER_KWH) == phrases
