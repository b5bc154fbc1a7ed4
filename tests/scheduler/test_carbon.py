import random
from math import inf

import pytest

from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.core.power import CapChange
from joulebook.scheduler.replay.comparison import day_before, foresight
from joulebook.scheduler.snapshot import Forecast, Level
from tests.support.scheduling import HOUR, chain, decided, nodes, pending, pool, simulated, started, traced, waits

HOURLY = [400, 400, 300, 400, 100, 100, 400, 50, 400, 400]


def points(values):
    return [(hour * HOUR, value) for hour, value in enumerate(values)]


def planned(queue, values=HOURLY, policies="carbon", **more):
    return decided(policies, queue, forecast=Forecast(points(values)), **more)


def test_a_job_gets_the_start_of_the_cleanest_window_and_is_told_the_saving():
    [wait] = planned([pending("a", watts=1000, deadline_s=7 * HOUR)], pue=1.2, live=True).waits
    assert (wait.cause, wait.until_s, wait.saving_g) == ("carbon", 4 * HOUR, pytest.approx(360))
    assert "100 g/kWh against 400" in wait.reason


def test_the_time_limit_and_the_margin_must_fit_before_the_deadline():
    job = pending("a", limit_s=2 * HOUR, run_s=HOUR, deadline_s=6 * HOUR)
    assert planned([job]).waits[0].until_s == 4 * HOUR
    assert planned([job], policies=chain("carbon", carbon={"margin_s": HOUR})).waits[0].until_s == 2 * HOUR


@pytest.mark.parametrize(
    ("job", "values"),
    [
        (pending("a"), HOURLY),
        (pending("a", deadline_s=HOUR), HOURLY),
        (pending("a", deadline_s=-5), HOURLY),
        (pending("a", deadline_s=9 * HOUR, limit_s=inf), HOURLY),
        (pending("a", deadline_s=9 * HOUR, not_before_s=0), HOURLY),
        (pending("a", deadline_s=9 * HOUR), []),
        (pending("a", deadline_s=9 * HOUR), [400, 399, 398, 399]),
        (pending("a", deadline_s=4 * HOUR), [400, 400, None, 400, 0, 0, 0]),
    ],
)
def test_a_job_is_not_deferred_without_leave_time_or_a_known_gain(job, values):
    assert started(planned([job], values)) == ["a"]


def test_no_start_on_any_minute_is_cleaner():
    rng = random.Random(4)
    for _ in range(40):
        values = [rng.uniform(50, 500) for _ in range(12)]
        run_s, deadline_s = 60 * rng.randint(1, 200), 60 * rng.randint(200, 700)
        policies = chain("carbon", carbon={"min_saving": 0})
        decisions = planned([pending("a", limit_s=run_s, deadline_s=deadline_s)], values, policies)
        start_s = decisions.waits[0].until_s if decisions.waits else 0
        minutes = [value for value in values for _ in range(60)]
        sums = [sum(minutes[first : first + run_s // 60]) for first in range((deadline_s - run_s) // 60 + 1)]
        assert sums[int(start_s) // 60] == pytest.approx(min(sums))


def test_deferred_jobs_do_not_crowd_into_one_window():
    earlier = [pending("earlier", 4, not_before_s=7 * HOUR)]
    queue = [pending(name, 4, deadline_s=9 * HOUR) for name in "abc"]
    decisions = planned(queue, pools=[pool(4)], deferred=earlier)
    assert [wait.until_s / HOUR for wait in decisions.waits] == [4, 5, 2]


def test_a_window_in_which_the_cap_is_too_low_is_dropped():
    level = Level(name="site", cap_watts=500, watts=0, changes=(CapChange(7 * HOUR, 50), CapChange(8 * HOUR, 500)))
    decisions = planned([pending("a", deadline_s=9 * HOUR)], policies="carbon+power-cap", levels=[level])
    assert waits(decisions)["a"].until_s == 4 * HOUR


def test_a_job_whose_window_has_come_goes_first():
    queue = [pending("other"), pending("due", not_before_s=50, deadline_s=9 * HOUR)]
    assert started(planned(queue, now_s=50, pools=[pool(1)])) == ["due"]


def test_the_day_before_knows_nothing_of_the_future():
    known = [100 + hour for hour in range(31)]
    now_s = 30.5 * HOUR
    one, other = (day_before(points(known + [later] * 50))(now_s) for later in (0, 999))
    hours = range(30, 100)
    assert [one.mean(h * HOUR, h * HOUR + 9) for h in hours] == [other.mean(h * HOUR, h * HOUR + 9) for h in hours]
    assert one.mean(31 * HOUR, 32 * HOUR) == known[31 - 24]
    assert day_before(points(known))(-1) is None


def test_a_replay_charges_a_deferred_job_what_the_grid_really_did():
    jobs, cluster = [traced("a", 0, 1, HOUR, watts=1000, deadline_s=7 * HOUR)], [nodes(1, idle_watts=0)]
    actual = Intensity(None, "a series", points([400] * 4 + [250] * 4))
    result = simulated("carbon", jobs, cluster, intensity=actual, forecast=foresight(points(HOURLY)))
    assert (result.schedule[0].start_s, result.schedule[0].deferred_until_s) == (4 * HOUR, 4 * HOUR)
    assert (result.metrics.co2e_g, result.metrics.jobs_deferred) == (pytest.approx(250), 1)


def test_a_deadline_missed_for_want_of_cores_is_counted():
    jobs = [traced("green", 0, 4, HOUR, deadline_s=7 * HOUR), traced("long", 60, 4, 8 * HOUR)]
    assert simulated("carbon", jobs, [nodes(1)], forecast=foresight(points(HOURLY))).metrics.deadlines_missed == 1
