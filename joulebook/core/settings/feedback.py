"""[feedback], [budgets] and [fairshare]: what is handed back to the manager."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from joulebook.core.settings.tables import NonNegative, Positive

SiteFactor = Annotated[int, Meta(ge=-2147483645, le=2147483645)]  # Slurm's own limits
Malus = Annotated[float, Meta(ge=0, le=1000)]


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


class Budgets(Struct, frozen=True, kw_only=True):
    """What happens as a budget runs out. The budgets themselves are set with `joulebook budget`."""

    # "hold" keeps its new jobs pending, "deprioritise" puts them last, and "warn" does neither. The first two act only
    # where feedback is applied, and running jobs are left alone.
    when_exhausted: Literal["hold", "deprioritise", "warn"] = "hold"
    # The shares of the limit at which a warning goes out, once each in a period.
    warn_at: tuple[Annotated[float, Meta(gt=0, lt=1)], ...] = (0.8,)
    pace_days: Annotated[int, Meta(ge=1, le=366)] = 14  # The recent past whose pace says when a budget will run out.
    every_s: Annotated[float, Meta(ge=0.1, le=86400)] = 300  # How often the watcher looks for warnings to send.


class Forced(Struct, frozen=True, kw_only=True):
    """What a partition hands out whether a job wants it or not, and so carries no malus. It is not detected."""

    whole_nodes: bool = False  # Jobs get whole nodes, so only whole nodes that were not needed carry a malus.
    cores_per_gpu: NonNegative = 0  # The cores that come with each GPU that was needed.
    # Slurm's `MaxMemPerCPU`: the cores that a job's peak memory takes at this rate carry no malus.
    max_memory_gb_per_core: Positive | None = None


class FairShare(Struct, frozen=True, kw_only=True):
    """How energy and waste become each user's factor. A change here starts the stored usage over."""

    algorithm: Literal["fair-tree", "classic"] = "fair-tree"  # Slurm's Fair Tree, or its classic formula.
    # What usage is. "energy" adds a malus for waste, "points" also a bonus for efficiency, or name a plug-in.
    policy: str = "energy"
    half_life_days: NonNegative = 7  # The time in which past usage loses half its weight. With 0 it never does.
    # Times what unused cores and GPUs would have drawn beyond idle, which is added to usage. At 1, holding and sleeping
    # costs the same as working.
    waste_malus: Malus = 1.5
    # The most that a job may hold without a malus, as a multiple of what it used.
    max_headroom: Annotated[float, Meta(ge=1, le=1.5)] = 1.5
    # A file from `sacctmgr show assoc -P format=Account,User,ParentName,Share`. Left out, the manager's tree counts,
    # and without one all have equal shares.
    tree: str | None = None
    partitions: dict[str, dict[str, Any]] = {}  # A table for each partition that forces resources on its jobs.
    policies: dict[str, dict[str, Any]] = {}  # A table for each policy that has settings.
