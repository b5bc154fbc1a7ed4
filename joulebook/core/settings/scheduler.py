"""[scheduler], [admission] and [replay]: when jobs may start, live and in a replay."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.hostlist import MAX_HOSTS
from joulebook.core.settings.tables import NonNegative, Positive, Ratio

Objective = Literal["energy", "co2e", "wait", "fairness"]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Minutes = Annotated[float, Meta(ge=0, le=10**5)]
_Seconds = Annotated[int, Meta(ge=1, le=10**7)]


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


class Admission(Struct, frozen=True, kw_only=True):
    """When jobs may start, given the power caps and the carbon forecast. It acts only where feedback is applied."""

    # How a job waits for power: under a hold, for a licence of Slurm's, or not at all.
    power: Literal["hold", "licence", "off"] = "hold"
    licence: str = "watts"  # The name of that licence in Slurm.
    policy: str = "fairshare+power-cap+carbon"  # The scheduling policies that decide, joined with `+`.
    # The time between the watcher's rounds while it acts under a cap, or while jobs arrive held.
    every_s: Annotated[float, Meta(ge=0.1, le=3600)] = 15.0
    quantile: Annotated[float, Meta(ge=0.5, lt=1)] = 0.95  # The quantile of a job's predicted power that has to fit.
    # How long a job takes to reach its power, and the meters to show it. Until then its prediction counts.
    settle_s: Annotated[float, Meta(ge=0, le=86_400)] = 120.0
    # Gets the orders for `job_submit.lua`, which then submits jobs held. Left out, Slurm can start a job before a round
    # has seen it.
    submit_file: str | None = None
    # What a node without samples counts at. "predicted" is its idle power plus its jobs' predictions, which suits a
    # site without collectors and misses any load that the manager does not know of.
    silent_nodes: Literal["worst-case", "predicted"] = "worst-case"
    # Makes a job wait if its predicted energy or CO₂e is more than its account has left after the running jobs. Budgets
    # of users and of money are not looked at.
    budgets: bool = False

    green: bool = True  # Whether `green:` in a job's comment defers it to a cleaner hour.
    forecast_max_age_hours: Annotated[float, Meta(gt=0, le=10**4)] = 12.0  # An older forecast defers no job.

    # A level that has been over its cap for this long has its idle nodes drained. Left out, none ever is.
    drain_after_minutes: Minutes | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", self.licence):
            raise ValueError(f"{self.licence[:80]!r} is not a licence's name such as watts or power@site")
        if self.submit_file == "":
            raise ValueError("submit_file must name a file, or be left out")


class Devices(Struct, frozen=True, kw_only=True):
    """How a replay models power limits on devices."""

    limited: bool = True  # Whether devices can be limited.
    speed_exponent: Ratio = 0.5  # A job held to a share p of its watts above idle runs at p to this power of its speed.
    floor: Annotated[float, Meta(ge=0.01, le=1)] = 0.3  # The lowest such share.
    delay_s: Annotated[float, Meta(ge=0, le=3600)] = 20  # The time until a lower limit holds.


class Tuning(Struct, frozen=True, kw_only=True):
    """What `replay --tune` tries for powering nodes down. Every delay is tried with every reserve."""

    # The delays before an idle node is switched off. There may be up to 20.
    idle_s: Annotated[tuple[_Seconds, ...], Meta(min_length=1, max_length=20)] = (300, 900, 3600, 14400)
    # The reserves that are kept idle and up, as shares of the nodes. There may be up to 20.
    reserve_shares: Annotated[tuple[Ratio, ...], Meta(min_length=1, max_length=20)] = (0, 0.05, 0.2)
    max_added_wait_s: NonNegative = 60  # The most that the chosen settings may add to the mean wait.


class Replay(Struct, frozen=True, kw_only=True):
    """What a replay needs to know, and a trace does not say."""

    # How many nodes there are, where `[[hardware]]` names none. Left out, the manager or the trace says.
    nodes: Annotated[int, Meta(ge=1, le=MAX_HOSTS)] | None = None
    # As `--green`: a job with no deadline of its own is to end this long after its submission.
    green_hours: Annotated[float, Meta(gt=0, le=24 * 365)] | None = None
    green_share: Ratio = 1.0  # The share of those jobs, picked by their id, that get that deadline.
    quantile: Annotated[float, Meta(ge=0.5, le=1)] = 0.95  # The quantile of a job's predicted power that has to fit.
    devices: Devices = Devices()
    tuning: Tuning = Tuning()
