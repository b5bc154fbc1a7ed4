"""[[hardware]]: what the nodes are and what they draw. The first entry that matches counts."""

from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.hostlist import count_hosts
from joulebook.core.settings.tables import NonNegative, Positive, PositiveInt


class Hardware(Struct, frozen=True, kw_only=True):
    """What the nodes are and what they draw. A node takes the first entry whose `nodes`, `partitions`, `since` and
    `until` all match. What the entry leaves out comes from the manager or the machine itself, then from what the node's
    meters have shown, and last from the defaults below. A report lists the defaults that it used.
    """

    nodes: str | None = None  # A host list, such as "n[01-16]". Left out, any node matches.
    partitions: tuple[str, ...] = ()  # The partitions that it is for. Left out, any matches.
    since: date | None = None  # The first day on which it holds.
    until: date | None = None  # The first day on which it no longer holds.

    cores: PositiveInt | None = None  # Physical cores. The default is 64, or what a job held on one node.
    threads_per_core: PositiveInt | None = None  # Hardware threads on each core. The default is 1.
    memory_gb: Positive | None = None  # Memory, in units of 2³⁰ bytes. The default is 4 for each core.
    # CPU sockets. The default is 1 up to 16 cores, else 2, and one more for each 128 cores past 256.
    sockets: PositiveInt | None = None
    cpu_tdp_watts: Positive | None = None  # One socket's rated power. The default is 7 W a core, up to 250.
    # How energy is modelled. "green-algorithms" gives that tool's figures, for comparison, and ignores meters.
    model: Literal["curve", "green-algorithms"] = "curve"

    # The idle node without its GPUs. Waste rests on it, so set it if you can. The default is a curve fitted to
    # SPECpower's servers, which this shifts if `max_watts` is left out.
    idle_watts: NonNegative | None = None
    # The node in full use, without its GPUs. By itself it scales the fitted curve, and with `idle_watts` it replaces
    # the curve by a straight line.
    max_watts: Positive | None = None
    off_watts: NonNegative | None = None  # What the node draws when it is powered down. The default is 10.
    cpu_idle_watts: NonNegative | None = None  # The part of `idle_watts` that the CPUs' meters read.
    memory_idle_watts: NonNegative | None = None  # The part of `idle_watts` that the memory's meters read.

    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None  # How many GPUs a node has.
    gpu_idle_watts: NonNegative | None = None  # One idle GPU. The default is 15% of `gpu_max_watts`.
    gpu_max_watts: Positive | None = None  # One GPU in full use. The default follows its type, or is 300.
    meter_includes_gpus: bool = True  # Whether the node's meter covers its GPUs. If not, their energy is added.

    # The CO₂e of making one node, without its GPUs. The default is 200, and 12.5 for each core.
    embodied_kg: NonNegative | None = None
    gpu_embodied_kg: NonNegative | None = None  # The CO₂e of making one GPU. The default is 150.
    lifetime_years: Positive | None = None  # The time over which those two are spread. The default is 5.

    def __post_init__(self) -> None:
        if self.nodes is not None:
            count_hosts(self.nodes)
        for low, high in (("idle_watts", "max_watts"), ("gpu_idle_watts", "gpu_max_watts"), ("since", "until")):
            if None not in (getattr(self, low), getattr(self, high)) and getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} ({getattr(self, low)}) is past {high} ({getattr(self, high)})")
