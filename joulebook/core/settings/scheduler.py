"""[scheduler]: how far the decision core looks, and how it picks among a job's choices."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.settings.tables import NonNegative, Positive, Ratio

Objective = Literal["energy", "co2e", "wait", "fairness"]
Weight = Annotated[float, Meta(ge=0, le=1e9)]


class Weights(Struct, frozen=True, kw_only=True):
    """What each objective counts for. The defaults hold only while this table is left out: once it is given, an
    objective that it does not name counts for nothing.
    """

    energy: Weight = 0  # The job's facility energy, with the idle power of its cores.
    co2e: Weight = 0  # That energy, at the forecast's mean over the run.
    wait: Weight = 0  # The time to its start, plus what it runs longer than in its quickest shape.
    fairness: Weight = 0  # The core-seconds that it takes from others, times 1 less its owner's factor.

    def __post_init__(self) -> None:
        if not self.energy + self.co2e + self.wait + self.fairness:
            raise ValueError("give at least one of energy, co2e, wait and fairness a weight above 0")


class Bounds(Struct, frozen=True, kw_only=True):
    """For "epsilon-constraint": how much worse than the best option's each objective may be. Left out, it is free."""

    energy: NonNegative | None = None  # As a share: 0.1 allows 10% more energy.
    co2e: NonNegative | None = None  # As a share: 0.1 allows 10% more CO₂e.
    wait_s: NonNegative | None = None  # How much longer the job may wait.
    fairness: NonNegative | None = None  # As a share: 0.1 allows 10% more taken from others.


class Choice(Struct, frozen=True, kw_only=True):
    """How one of a job's options of partition, size and start is picked from their Pareto front."""

    # "weighted-sum" takes the least sum by `weights`. "topsis" takes the nearest to the ideal, also by `weights`.
    # "epsilon-constraint" takes the least of `minimise` among those within `epsilon`.
    method: Literal["weighted-sum", "epsilon-constraint", "topsis"] = "weighted-sum"
    weights: Weights = Weights(energy=1, co2e=1, wait=3, fairness=0.5)
    minimise: Objective = "co2e"  # The objective that "epsilon-constraint" makes least.
    epsilon: Bounds = Bounds()


class Scheduler(Struct, frozen=True, kw_only=True):
    """How far the scheduling policies look, in a replay and live."""

    # How many waiting jobs a replay looks at. Live, all are looked at, and this bounds the reservations that are tried
    # and the jobs that are deferred in one round.
    depth: Annotated[int, Meta(ge=1, le=100_000)] = 100
    overdue_s: Positive = 60  # A job that has outrun its estimate is expected to end this soon.
    serial_fraction: Ratio = 0.05  # The share of a moldable job's work that more nodes do not speed up.
    choice: Choice = Choice()
