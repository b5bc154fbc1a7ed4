from math import inf

import pytest

from joulebook.core.power import CapChange
from joulebook.core.settings.scheduler import Devices
from joulebook.scheduler.snapshot import Level, Running
from tests.support.scheduling import (
    HOUR,
    PerCpu,
    chain,
    decided,
    nodes,
    pending,
    simulated,
    started,
    starts_s,
    traced,
    waits,
)


def site(cap_watts=1000, watts=400, **more):
    return Level(name="site", cap_watts=cap_watts, watts=watts, idle_watts=400, **more)


def live(queue, *levels, policies="power-cap", **more):
    return decided(policies, queue, levels=levels, live=True, **more)


def test_jobs_go_until_the_headroom_is_spent():
    decisions = live([pending(name, watts=250) for name in "abc"], site(promised_watts=50))
    assert started(decisions) == ["a", "b"]
    assert waits(decisions)["c"].reason == "It needs 250 W under the cap of site, with 50 free."


def test_a_margin_is_left_free():
    policies = chain("power-cap", power_cap={"margin": 0.1})
    assert started(live([pending(name, watts=300) for name in "ab"], site(), policies=policies)) == ["a"]


def test_easy_ignores_the_cap():
    assert started(live([pending("a", watts=9000)], site(), policies="easy")) == ["a"]


def test_a_job_must_fit_under_every_level_that_it_draws_from():
    gpus = Level(name="gpus", cap_watts=300, watts=200, partitions=("gpu",))
    queue = [
        pending("gpu", watts=150, partitions=("gpu",)),
        pending("either", watts=150, partitions=("gpu", "cpu")),
        pending("cpu", watts=150, partitions=("cpu",)),
        pending("half", watts=150, levels={"site": 1, "gpus": 0.5}),
    ]
    decisions = live(queue, site(), gpus)
    assert started(decisions) == ["cpu", "half"]
    assert {wait.level for wait in decisions.waits} == {"gpus"}


def test_live_a_full_partition_does_not_hide_the_jobs_behind_its_queue():
    gpus = Level(name="gpus", cap_watts=300, watts=300, partitions=("gpu",))
    queue = [*(pending(str(number), partitions=("gpu",)) for number in range(500)), pending("cpu", partitions=("cpu",))]
    assert started(live(queue, site(), gpus)) == ["cpu"]


@pytest.mark.parametrize("end_s", [HOUR, inf])
@pytest.mark.parametrize("predicted_watts", [100, 300, 900])
def test_watts_are_kept_for_a_large_job_however_well_the_running_ones_were_predicted(end_s, predicted_watts):
    running = [Running(id="r", cpus=1, watts=predicted_watts, end_s=end_s)]
    queue = [pending("large", watts=550), pending("endless", limit_s=inf), pending("brief", limit_s=60)]
    assert started(live(queue, site(watts=700), running=running)) == ["brief"]


def test_a_job_must_fit_under_a_cap_that_falls_while_it_runs():
    level = site(changes=(CapChange(HOUR, 500), CapChange(2 * HOUR, None)))
    decisions = live([pending("long", watts=300, limit_s=HOUR + 1), pending("short", watts=300)], level)
    assert started(decisions) == ["short"]
    assert waits(decisions)["long"].expected_s == 2 * HOUR


def test_live_an_oversize_job_waits_for_a_higher_cap_and_blocks_nobody():
    queue = [pending("huge", watts=700), pending("small")]
    decisions = live(queue, site())
    assert (started(decisions), waits(decisions)["huge"].cause) == (["small"], "oversize")
    assert started(live(queue, site(1200))) == ["huge", "small"]


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    jobs = [traced(number, 30 * number, 2, 100) for number in range(200)] + [traced("large", 45, 9, 100)]
    assert starts_s(simulated("power-cap", jobs, [nodes(8)], cap_watts=900))["large"] == 130


def test_in_a_replay_an_oversize_job_runs_alone_and_is_counted_apart():
    jobs = [traced("before", 0, watts=0), traced("huge", 10, 20), traced("after", 20, watts=0)]
    result = simulated("power-cap", jobs, [nodes(8)], cap_watts=900)
    assert starts_s(result) == {"before": 0, "huge": 100, "after": 200}
    metrics = result.metrics
    assert (metrics.jobs_over_cap_alone, metrics.seconds_over_cap_alone, metrics.seconds_over_cap) == (1, 100, 0)
    assert simulated("easy", jobs, [nodes(8)], cap_watts=900).metrics.seconds_over_cap == 100


def test_under_a_cap_below_idle_power_every_job_still_runs():
    result = simulated("power-cap", [traced("a"), traced("b")], [nodes(8)], cap_watts=500)
    assert starts_s(result) == {"a": 0, "b": 100}


def test_a_job_that_draws_more_than_predicted_is_limited_after_the_delay_and_slowed():
    jobs, devices = [traced("a", 0, 8, 100, watts=400)], Devices(floor=0.1)
    result = simulated("power-cap", jobs, [nodes(8)], PerCpu(10), cap_watts=900, devices=devices)
    # A quarter of its power gives half its speed, for the 80 s of work that are left.
    assert [(step.at_s, step.watts) for step in result.power] == [(0, 1200), (20, 900), (180, 800)]
    assert (result.metrics.seconds_over_cap, result.metrics.jobs_limited, result.metrics.slowed_s) == (20, 1, 80)
    assert result.schedule[0].watts == pytest.approx((400 * 20 + 100 * 160) / 180)
    unlimited = simulated("power-cap", jobs, [nodes(8)], cap_watts=900, devices=Devices(limited=False))
    assert unlimited.metrics.seconds_over_cap == 100


def test_a_limit_is_lifted_with_the_cap():
    jobs, devices = [traced("a", 0, 8, 100, watts=400)], Devices(floor=0.1)
    result = simulated("power-cap", jobs, [nodes(8)], cap_watts=900, cap_changes=[CapChange(60, None)], devices=devices)
    assert [(step.at_s, step.watts) for step in result.power] == [(0, 1200), (20, 900), (60, 1200), (120, 800)]
