"""[fairshare]: how energy and waste become a factor."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from joulebook.core.settings.tables import NonNegative, Positive

Malus = Annotated[float, Meta(ge=0, le=1000)]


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
