import random

import pytest
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Fleet
from joulebook.core.jobs import Job
from joulebook.core.results import Energy, JobReport
from joulebook.core.settings import Settings
from joulebook.core.settings.site import Hardware
from joulebook.scheduler.prediction import RUNS_KEPT, ErrorTally, Predictor, power_span

# A core idles at 10 W, and adds 20 W when it is busy.
FLEET = Fleet(Settings(hardware=(Hardware(cores=10, idle_watts=100, max_watts=300),)), (), Assumptions())
JOB = Job(id="1", user="ann", partition="main", name="train", cpus=5, time_limit_s=1000, state="PENDING")


def ended(use, run_s=100, job=JOB, basis="measured"):
    job = replace(job, state="COMPLETED", elapsed_s=run_s)
    return JobReport(job=job, energy=Energy(total_j=job.cpus * (10 + 20 * use) * run_s, basis=basis))


def taught(*reports):
    predictor = Predictor(FLEET)
    for report in reports:
        predictor.learn(report)
    return predictor


def test_with_no_history_the_hardware_and_the_limit_speak():
    predicted = taught().predict(JOB)
    assert (predicted.idle_watts, predicted.watts, predicted.upper_watts) == pytest.approx((50, 70, 100))
    assert (predicted.source, predicted.run_s, predicted.upper_run_s) == ("hardware", 1000, 1000)
    assert taught().predict(replace(JOB, time_limit_s=None)).run_s is None


def test_the_family_comes_first_then_the_user_in_that_partition():
    predictor = taught(*[ended(0.2)] * 3, *[ended(0.9, 500, replace(JOB, name="other"))] * 4)
    asked = (JOB, replace(JOB, name="new"), replace(JOB, name="new", partition="big"), replace(JOB, user="bob"))
    assert [(one.source, round(one.watts), one.run_s) for one in map(predictor.predict, asked)] == [
        ("family", 20, 100),
        ("user", 90, 500),
        ("hardware", 70, 1000),
        ("hardware", 70, 1000),
    ]


def test_power_scales_with_the_size_and_time_stops_at_the_limit():
    predicted = taught(*[ended(0.5, 900)] * 3).predict(replace(JOB, cpus=40, time_limit_s=600))
    assert (predicted.watts, predicted.run_s, predicted.upper_run_s) == pytest.approx((400, 600, 600))


def test_a_short_history_keeps_the_upper_figure_near_the_hardwares():
    uppers = [taught(*[ended(0.2)] * runs).predict(JOB).upper_watts for runs in (3, 10, 19)]
    assert uppers == pytest.approx([84, 56, 20])


def test_old_habits_are_forgotten():
    predicted = taught(*[ended(1.0)] * 500, *[ended(0.1)] * RUNS_KEPT).predict(JOB)
    assert predicted.upper_watts == pytest.approx(10)


def test_an_energy_modelled_without_any_use_teaches_only_the_run_time():
    predicted = taught(*[ended(0.7, basis="modelled")] * 30).predict(JOB)
    assert (predicted.source, predicted.upper_watts, predicted.run_source) == ("hardware", 100, "family")


def test_the_upper_quantile_covers_its_share_and_the_error_is_reported():
    numbers, predictor, tally = random.Random(1), Predictor(FLEET), ErrorTally()
    for _ in range(3000):
        use, run_s = numbers.random(), numbers.uniform(1, 900)
        tally.add(predictor.predict(JOB), 100 * use, run_s)
        predictor.learn(ended(use, run_s))
    power, time = (error for error in tally.errors() if error.source == "all")
    assert 0.94 < power.within_upper < 0.965
    assert 0.94 < time.within_upper < 0.965
    # The median of an even spread is a quarter of its width off, on average.
    assert (power.mean_absolute_error, power.relative_error) == pytest.approx((25, 0.5), rel=0.06)


def test_the_green_algorithms_model_leaves_a_job_its_watts():
    hardware = Hardware(cores=10, sockets=1, cpu_tdp_watts=100, memory_gb=40, model="green-algorithms")
    assert power_span(JOB, Fleet(Settings(hardware=(hardware,)), (), Assumptions())).full_watts == pytest.approx(50)
