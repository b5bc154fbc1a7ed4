import pytest

from benchmarks.time_limits import back_test, buffalo, eagle, upper_bound
from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S, HOUR_S
from tests.support.needs import shared


def job(submit_s, elapsed_s=HOUR_S, state="COMPLETED"):
    times = {"submit_s": submit_s, "end_s": submit_s + elapsed_s, "elapsed_s": elapsed_s, "time_limit_s": DAY_S}
    return Job(id="1", name="train", state=state, **times)


def test_only_runs_that_had_ended_are_learnt():
    trials = back_test([job(0), job(0), job(0), job(HOUR_S), job(HOUR_S + 1, 4 * HOUR_S)])
    assert [trial.advice and trial.advice.time_limit_s for trial in trials] == [None] * 4 + [3 * HOUR_S]
    assert [trial.killed for trial in trials] == [False] * 4 + [True]


def test_a_job_that_timed_out_is_killed_by_any_lower_limit():
    assert back_test([job(0), job(0), job(0), job(DAY_S, 60, "TIMEOUT")])[-1].killed


def test_the_bound_for_no_kill_has_its_closed_form():
    assert upper_bound(0, 300) == pytest.approx(1 - 0.05 ** (1 / 300))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("read", "counts"), [(buffalo, (10_673, 10_275, 0)), (eagle, (1_000, 6, 0))])
def test_suggested_limits_kill_under_one_job_in_a_hundred(read, counts):
    trials = back_test(read(shared("data")))
    advised, killed = sum(trial.advice is not None for trial in trials), sum(trial.killed for trial in trials)
    assert killed < 0.01 * advised
    assert (len(trials), advised, killed) == counts
