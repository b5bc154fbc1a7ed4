"""[admission]: when jobs may start, given the power caps and the carbon forecast."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

Minutes = Annotated[float, Meta(ge=0, le=10**5)]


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
