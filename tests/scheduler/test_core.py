import copy
import random
from math import inf

import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.power import CapChange
from joulebook.core.settings.scheduler import Scheduler
from joulebook.scheduler.core import decide
from joulebook.scheduler.profile import Profile
from joulebook.scheduler.snapshot import Level, Running, Snapshot
from tests.support.scheduling import HOUR, chain, decided, pending, pool, started, waits

HALF_BUSY = {"pools": [pool(4, 8)], "running": [Running(id="r", cpus=4, watts=0, end_s=HOUR)]}
QUEUE = [
    pending("large", 7),
    pending("long", 2, limit_s=2 * HOUR),
    pending("short", 2),
    pending("thin", 1, limit_s=inf),
]


def test_fcfs_lets_no_job_pass():
    decisions = decided("fcfs", QUEUE, **HALF_BUSY)
    assert [(wait.job, wait.cause) for wait in decisions.waits[:2]] == [("large", "cores"), ("long", "queue")]
    assert decisions.starts == []


def test_easy_backfills_what_ends_in_time_or_fits_beside_the_first_job():
    decisions = decided("easy", QUEUE, **HALF_BUSY)
    assert started(decisions) == ["short", "thin"]
    assert waits(decisions)["large"].expected_s == HOUR
    assert waits(decisions)["large"].reason == "It needs 7 CPUs, with 4 free."
    assert "kept for a job ahead" in waits(decisions)["long"].reason


def test_a_job_past_its_estimate_is_expected_to_end_soon():
    assert started(decided("easy", QUEUE, now_s=2 * HOUR, **HALF_BUSY)) == ["thin"]


def test_a_job_that_can_never_start_does_not_take_the_reservation():
    assert started(decided("easy", [pending("huge", 99), *QUEUE], **HALF_BUSY)) == ["short", "thin"]


def test_a_settled_start_time_is_kept():
    assert waits(decided("easy", [pending("a", not_before_s=50)]))["a"].until_s == 50


def test_fairshare_puts_the_least_served_first_until_waiting_outweighs_it():
    factors = {("heavy", None): 0.2, ("light", None): 0.7}
    for waited_days, first in ((3, "light"), (4, "heavy")):
        queue = [pending("heavy", user="heavy", submit_s=-waited_days * 24 * HOUR), pending("light", user="light")]
        decisions = decided("fairshare", queue, pools=[pool(1)], factors=factors)
        assert started(decisions) == [first] == [decisions.priorities[0].job]


def test_named_alone_a_policy_runs_on_top_of_easy():
    assert list(chain("power-cap").policies) == ["power-cap", "easy"]
    assert list(chain("fcfs + carbon").policies) == ["fcfs", "carbon"]


@pytest.mark.parametrize(
    ("name", "tables", "message"),
    [
        ("power_cap", {}, "Did you mean power-cap"),
        ("fcfs+easy", {}, "do not compose"),
        ("easy+", {}, "empty"),
        ("easy", {"carbn": {}}, "Did you mean carbon"),
        ("power-down", {"power_down": {"idle": 5}}, "policies.power-down.idle is not a setting. Did you mean idle_s"),
        ("power-cap", {"power_cap": {"margin": 1}}, "policies.power-cap.margin"),
    ],
)
def test_a_wrong_name_or_setting_is_explained(name, tables, message):
    with pytest.raises(SettingsError, match=message):
        chain(name, **tables)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["fcfs+power-cap", "easy", "fairshare+power-cap"])
def test_a_decision_is_pure_covers_every_job_and_starts_the_same_unexplained(name):
    rng, policies = random.Random(2), chain(name)
    for _ in range(150):
        running = [Running(id=f"r{n}", cpus=4, watts=50, end_s=rng.uniform(-100, 900)) for n in range(3)]
        queue = [
            pending(str(n), rng.randint(1, 12), rng.uniform(0, 350), rng.uniform(1, 900), node_range=rng.choice(sizes))
            for sizes in [(None, None, (1, 3))]
            for n in range(12)
        ]
        level = Level(name="site", cap_watts=400, watts=200, idle_watts=50, changes=(CapChange(500, 350),))
        snapshot = Snapshot(now_s=0, queue=queue, running=running, pools=[pool(10, 22)], levels=[level])
        before = copy.deepcopy(snapshot)
        decisions = decide(snapshot, policies)
        assert snapshot == before and decide(snapshot, policies) == decisions
        assert sorted(one.job for one in decisions.starts + decisions.waits) == sorted(job.id for job in queue)
        assert all(one.reason for one in decisions.starts + decisions.waits)
        assert decide(snapshot, policies, explain=False).starts == decisions.starts


def test_a_profile_agrees_with_counting_second_by_second():
    rng = random.Random(3)
    for _ in range(200):
        returns = [(rng.randint(1, 20), rng.randint(1, 5)) for _ in range(4)]
        profile = Profile(0, 10, lambda returns=returns: returns)
        free = [10 + sum(amount for at_s, amount in returns if at_s <= second) for second in range(40)]
        for _ in range(6):
            amount, start_s = rng.randint(-2, 6), rng.choice([0, rng.randint(1, 20)])
            end_s = start_s + rng.randint(1, 15)
            profile.take(amount, start_s, end_s)
            free[start_s:end_s] = [left - amount for left in free[start_s:end_s]]
            need, until_s = rng.randint(1, 12), rng.randint(1, 40)
            assert profile.fits_now(need, until_s) == (min(free[:until_s]) >= need)
            spans = profile.openings(need)
            assert [any(a <= second < b for a, b in spans) for second in range(40)] == [left >= need for left in free]


def test_a_site_says_how_soon_an_overdue_job_is_expected_to_end():
    decisions = decided(chain("easy", Scheduler(overdue_s=HOUR)), QUEUE, now_s=2 * HOUR, **HALF_BUSY)
    assert (started(decisions), waits(decisions)["large"].expected_s) == (["short", "thin"], 3 * HOUR)


def test_a_second_reservation_keeps_room_for_the_second_job_that_waits():
    queue = [pending("first", 5), pending("second", 8), pending("long", 3, limit_s=3 * HOUR)]
    assert started(decided("easy", queue, **HALF_BUSY)) == ["long"]
    assert started(decided(chain("easy", easy={"reservations": 2}), queue, **HALF_BUSY)) == []


@pytest.mark.parametrize(("age_days", "first"), [(1, "heavy"), (3, "light")])
def test_a_site_says_how_much_waiting_outweighs_the_factors(age_days, first):
    queue = [pending("heavy", user="heavy", submit_s=-24 * HOUR), pending("light", user="light")]
    policies = chain("fairshare", fairshare={"age_days": age_days})
    factors = {("heavy", None): 0.2, ("light", None): 0.7}
    assert started(decided(policies, queue, pools=[pool(1)], factors=factors)) == [first]
