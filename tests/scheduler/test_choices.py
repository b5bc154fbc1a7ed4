import random

import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.settings.scheduler import Bounds, Choice, Scheduler, Weights
from joulebook.core.settings.tables import read_table
from joulebook.scheduler.options import pareto_front, pick
from joulebook.scheduler.snapshot import Allowance, Level, Running
from tests.support.scheduling import HOUR, chain, decided, pending, pool, started, waits

# Clean and late, between the two, dirty and at once, and worse than the second in every way.
OPTIONS = [(1, 10, 1000, 1), (1, 12, 200, 1), (1, 30, 0, 1), (2, 13, 300, 1)]
POOLS = [pool(8, name="fast", speed=2, power_factor=4), pool(8, name="lean")]


def weighing(**weights):
    return chain("easy", Scheduler(choice=Choice(weights=Weights(**weights))))


def test_the_front_is_what_the_definition_says():
    rng = random.Random(1)
    for _ in range(200):
        options = [tuple(rng.randrange(4) for _ in range(4)) for _ in range(12)]
        unbeaten = {
            one for one in options if not any(o != one and all(a <= b for a, b in zip(o, one)) for o in options)
        }
        assert pareto_front(options) == sorted(map(options.index, unbeaten))


@pytest.mark.parametrize("method", ["weighted-sum", "topsis"])
@pytest.mark.parametrize(("weights", "best"), [({"co2e": 1}, 0), ({"wait": 1}, 2), ({"co2e": 1, "wait": 1}, 1)])
def test_the_weights_steer_the_pick(method, weights, best):
    assert pick(OPTIONS, Choice(method=method, weights=Weights(**weights))) == best


def test_topsis_heeds_how_large_a_difference_is_and_the_weighted_sum_does_not():
    options, weights = [(100, 0, 900, 0), (101, 0, 0, 0)], Weights(energy=2, wait=1)
    assert pick(options, Choice(weights=weights)) == 0
    assert pick(options, Choice(method="topsis", weights=weights)) == 1


@pytest.mark.parametrize(
    ("epsilon", "best"),
    [({}, 0), ({"wait_s": 200}, 1), ({"wait_s": 199}, 2), ({"wait_s": 100, "co2e": 0.1}, 1)],
)
def test_the_epsilon_constraint_takes_the_least_within_its_bounds_or_the_nearest_to_them(epsilon, best):
    assert pick(OPTIONS, Choice(method="epsilon-constraint", epsilon=Bounds(**epsilon))) == best


def test_weights_that_are_all_zero_are_refused():
    with pytest.raises(SettingsError, match=r"scheduler\.choice\.weights: give at least one"):
        read_table({"choice": {"weights": {"wait": 0}}}, Scheduler, "scheduler")


@pytest.mark.parametrize(("weights", "partition"), [({"energy": 1}, "lean"), ({"wait": 1}, "fast")])
def test_a_partition_is_chosen(weights, partition):
    [start] = decided(weighing(**weights), [pending("a", partitions=("fast", "lean"))], pools=POOLS).starts
    assert start.partition == partition


def test_a_job_takes_the_partition_that_is_free_sooner():
    running = [Running(id="r", cpus=8, watts=0, end_s=9 * HOUR, partitions=("fast",))]
    pools = [pool(0, 8, "fast", speed=2), POOLS[1]]
    decisions = decided(weighing(wait=1), [pending("a", partitions=("fast", "lean"))], pools=pools, running=running)
    assert decisions.starts[0].partition == "lean"


@pytest.mark.parametrize(("weights", "size"), [({"energy": 1}, 1), ({"fairness": 1}, 1), ({"wait": 1}, 4)])
def test_a_moldable_job_is_sized_within_the_cluster(weights, size):
    [start] = decided(weighing(**weights), [pending("a", 2, node_range=(1, 8))], pools=[pool(8)]).starts
    assert (start.nodes, start.cpus, start.watts) == (size, 2 * size, 100 * size)
    assert start.limit_s == pytest.approx(HOUR * (0.05 + 0.95 / size))


def test_a_size_over_the_cap_is_dropped():
    policies = chain("power-cap", Scheduler(choice=Choice(weights=Weights(wait=1))))
    levels = [Level(name="site", cap_watts=350, watts=0)]
    [start] = decided(policies, [pending("a", node_range=(1, 8))], pools=[pool(8)], levels=levels).starts
    assert (start.nodes, start.alone) == (3, False)


def test_a_size_that_misses_the_deadline_is_dropped():
    job = pending("a", node_range=(1, 8), deadline_s=HOUR / 2)
    assert decided(weighing(energy=1), [job], pools=[pool(8)]).starts[0].nodes == 3


def test_a_partition_over_the_budget_is_dropped_and_what_is_left_is_spent_once():
    queue = [pending(name, partitions=("fast", "lean"), account="x") for name in "ab"] + [pending("c", account="y")]
    decisions = decided(weighing(wait=1), queue, pools=POOLS, budgets={"x": Allowance(energy_j=150 * HOUR)})
    assert (started(decisions), decisions.starts[0].partition) == (["a", "c"], "lean")
    assert waits(decisions)["b"].cause == "budget"


def test_the_epsilon_constraint_makes_least_what_the_site_names():
    assert pick(OPTIONS, Choice(method="epsilon-constraint", minimise="wait")) == 2


@pytest.mark.parametrize(("objective", "scores"), [("energy", (12, 1, 0, 10)), ("fairness", (10, 1, 0, 12))])
def test_a_bound_on_energy_or_fairness_is_a_share_above_the_best(objective, scores):
    def picked(share):
        return pick([(10, 5, 0, 10), scores], Choice(method="epsilon-constraint", epsilon=Bounds(**{objective: share})))

    assert (picked(0.1), picked(0.3)) == (0, 1)


def test_the_serial_fraction_sets_how_long_a_wider_job_takes():
    policies = chain("easy", Scheduler(serial_fraction=0.5, choice=Choice(weights=Weights(wait=1))))
    [start] = decided(policies, [pending("a", 2, node_range=(1, 8))], pools=[pool(8)]).starts
    assert (start.nodes, start.limit_s) == (4, pytest.approx(HOUR * (0.5 + 0.5 / 4)))
