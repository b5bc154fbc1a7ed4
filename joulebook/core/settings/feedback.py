"""[feedback]: what is handed back to the manager."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

SiteFactor = Annotated[int, Meta(ge=-2147483645, le=2147483645)]  # Slurm's own limits


class Feedback(Struct, frozen=True, kw_only=True):
    """What is handed back to the manager."""

    # "advise" only says what would be done. "apply" sets priorities, limits, holds and start times, and allows
    # cancelling and limits on devices where those are turned on.
    mode: Literal["advise", "apply"] = "advise"
    every_s: Annotated[float, Meta(ge=0.1, le=3600)] = 60.0  # The time between the watcher's rounds.
    # The books are stale when the manager was last followed longer ago. No job is then held for a budget, and no
    # priority is lowered.
    max_age_minutes: Annotated[float, Meta(gt=0, le=10**6)] = 15.0

    site_factor: bool = True  # Whether priorities are set, under any manager. Budgets are enforced either way.
    site_factor_min: SiteFactor = 0  # The `SiteFactor` that a fair-share factor of 0 becomes.
    site_factor_max: SiteFactor = 10_000  # The `SiteFactor` that a fair-share factor of 1 becomes.
    # A job's value is not rewritten for less than this share of the range, since factors drift as usage decays and each
    # write takes the controller's lock.
    min_change: Annotated[float, Meta(ge=0, le=0.5)] = 0.01

    priority_file: str | None = None  # Gets the priority feed in each round. It names everyone's pending jobs.
    budget_file: str | None = None  # Gets the budgets' notices, for `job_submit.lua` or OAR's admission rule.

    # Writes energy, waste and CO₂e into the `AdminComment` of jobs that ended within the last day and have none.
    admin_comment: bool = False
    # The wait for a job's last samples, since a comment is written once. On a large cluster, totals are up to 20
    # minutes behind the samples.
    admin_comment_after_minutes: Annotated[float, Meta(ge=0, le=720)] = 30.0
    # How long the journal keeps entries on single jobs and on the licence. 0 keeps them for ever. Those on limits,
    # drains and cancelling are always kept.
    journal_days: Annotated[float, Meta(ge=0, le=10**5)] = 90.0

    def __post_init__(self) -> None:
        if self.site_factor_min >= self.site_factor_max:
            raise ValueError("site_factor_min must be below site_factor_max. site_factor = false turns the lever off")
        if "" in (self.priority_file, self.budget_file):
            raise ValueError("priority_file and budget_file must name a file, or be left out")
        if self.priority_file is not None and self.priority_file == self.budget_file:
            raise ValueError("priority_file and budget_file must be different files")
