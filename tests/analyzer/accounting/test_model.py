import pytest
from pytest import approx

from joulebook.analyzer.node_model import fitted_curve
from joulebook.core.jobs import Job, Period
from tests.support.estimates import NODE, START_S, energies_of, job, mentions, report_of

GPUS = "gpus = 4\ngpu_idle_watts = 50\ngpu_max_watts = 350\n"


def test_a_whole_node_follows_the_curve_and_a_part_follows_the_line():
    curve = fitted_curve(450, 256)
    whole, half = energies_of(
        [job(64, 0.3), job(32, 0.3)], "[[hardware]]\ncores = 64\nsockets = 2\ncpu_tdp_watts = 225\nmemory_gb = 256"
    )
    assert whole.total_j == approx(curve[3] * 3600)
    assert half.total_j == approx((curve[0] + 0.3 * (curve[10] - curve[0])) * 1800)


def test_unknown_use_gets_typical_energy_and_no_waste():
    report = report_of([job(32, None)], NODE)
    [row] = report.jobs
    assert row.energy.total_j == approx((100 + 320 * 0.7) * 3600)
    assert (row.energy.wasted_j, row.cpu_efficiency) == (None, None)
    assert mentions(report.assumptions, "70% use")


def test_a_core_with_two_threads_is_charged_once_and_is_not_half_wasted():
    one, both = report_of([job(2, 0.5), job(2, 1.0)], NODE + "threads_per_core = 2").jobs
    assert one.energy.total_j == both.energy.total_j == approx(840 / 64 * 3600)
    assert (one.cpu_efficiency, one.energy.wasted_j, one.findings) == (1, 0, ())
    assert one.cpu_hours == 2


def test_a_suspended_job_pays_for_the_time_it_ran():
    [energy] = energies_of([job(64, suspended_s=7200)])
    assert energy.total_j == approx(840 * 3600)


def test_an_exclusive_job_pays_for_the_cores_it_left_idle():
    [energy] = energies_of([job(16, exclusive=True)])
    assert (energy.total_j, energy.wasted_j) == approx(((200 + 160) * 3600, 150 * 3600))


def test_each_period_is_charged_for_what_it_held():
    periods = (
        Period(START_S, START_S + 100, 100, "n[01-02]", 2, 128, None, None),
        Period(START_S + 100, START_S + 400, 300, "n01", 1, 64, None, None),
    )
    [energy] = energies_of([job(64, None, elapsed_s=400, periods=periods, cpu_time_s=128 * 100 + 64 * 300)])
    assert energy.total_j == approx(840 * 500)
    assert [joules for _, _, joules in energy.profile] == approx([840 * 200, 840 * 300])


def test_a_job_may_span_nodes_of_different_entries():
    small = '[[hardware]]\nnodes = "s1"\ncores = 16\nidle_watts = 50\nmax_watts = 150\n'
    [energy] = energies_of([job(80, node_list="n01,s1", nodes=2)], small + NODE)
    assert energy.total_j == approx((840 + 150) * 3600)


def test_gpus_are_modelled_by_their_use():
    known, unknown = energies_of([job(gpus=2, gpu_utilization=0.25), job(gpus=2)], NODE + GPUS)
    assert (known.gpu_j, known.wasted_gpu_j) == approx((250 * 3600, 75 * 3600))
    assert (known.total_j, known.wasted_j) == approx((670 * 3600, 75 * 3600))
    assert (unknown.gpu_j, unknown.wasted_gpu_j) == (approx(460 * 3600), None)


def test_more_cpus_than_the_node_has_pay_for_one_node():
    report = report_of([job(128)], NODE)
    assert report.jobs[0].energy.total_j == approx(840 * 3600)
    assert mentions(report.assumptions, "threads_per_core")


@pytest.mark.parametrize("waiting", [Job(id="1", state="PENDING", cpus=8), Job(id="1", state="CANCELLED", elapsed_s=0)])
def test_a_job_that_never_started_drew_nothing(waiting):
    [row] = report_of([waiting]).jobs
    assert (row.energy.total_j, row.co2e_g, row.cpu_hours, row.embodied_co2e_g) == (0, 0, 0, 0)


@pytest.mark.parametrize("thin", [Job(id="7", state="COMPLETED", cpus=8), Job(id="7", elapsed_s=60)])
def test_a_thin_record_has_unknown_energy(thin):
    report = report_of([thin])
    assert (report.jobs[0].energy, report.jobs[0].co2e_g, report.jobs[0].cpu_hours) == (None, None, None)
    assert mentions(report.assumptions, "missing for job 7")
