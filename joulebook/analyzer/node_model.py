"""A node's power model, from the settings, then what was detected, then typical hardware."""

import re
from collections.abc import Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct

from joulebook.analyzer.assumptions import Assumptions
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings.site import Hardware
from joulebook.core.units import GIB

# Assumed for the energy where use is unknown. Efficiency and waste then stay unknown.
TYPICAL_CPU_USE = 0.7
TYPICAL_GPU_USE = 0.6

# At 0%, 10% ... 100% load: wall watts for each watt of the sockets' TDP, and for each GB of memory.
# A least-squares fit to SPECpower results; `python -m benchmarks.power_model` repeats it.
COEFFICIENTS = (
    (0.0778, 0.2129),
    (0.23, 0.2246),
    (0.2789, 0.2381),
    (0.3311, 0.2419),
    (0.384, 0.2433),
    (0.4429, 0.2406),
    (0.5152, 0.2315),
    (0.5983, 0.226),
    (0.7058, 0.2103),
    (0.843, 0.1746),
    (0.9771, 0.1526),
)

# Green Algorithms' figure, for each GB that a job asked for.
GREEN_ALGORITHMS_WATTS_PER_GB = 0.3725

TYPICAL_GPU_MAX_WATTS = 300.0
GPU_IDLE_SHARE = 0.15  # of the board power

# The words that a type's name must hold, the most specific first.
_BOARD_WATTS = {
    "H200": 700.0,
    "H100 PCIe": 350.0,
    "H100 NVL": 400.0,
    "H100": 700.0,
    "A100 PCIe 80GB": 300.0,
    "A100 PCIe": 250.0,
    "A100": 400.0,
    "L40S": 350.0,
    "A40": 300.0,
    "A30": 165.0,
    "L4": 72.0,
    "V100S": 250.0,
    "V100 PCIe": 250.0,
    "V100": 300.0,
    "P100": 250.0,
    "T4": 70.0,
    "P4": 75.0,
    "MI100": 290.0,
    "2080 Ti": 250.0,
    "1080 Ti": 250.0,
}

TYPICAL_CORES = 64
TYPICAL_GB_PER_CORE = 4
# By the core, so that a laptop or a small virtual machine is not given a server's watts.
TYPICAL_TDP_WATTS_PER_CORE = 7.0
TYPICAL_MAX_TDP_WATTS = 250.0
ASSUMED_TDP = (
    f"A CPU's TDP is {TYPICAL_TDP_WATTS_PER_CORE:g} W a core, up to {TYPICAL_MAX_TDP_WATTS:g} W a socket. "
    "Set sockets and cpu_tdp_watts in [[hardware]]."
)
_MOST_CORES_IN_ONE_SOCKET_NODE = 16
_MOST_CORES_IN_A_SOCKET = 128


class NodeModel(Struct, frozen=True, kw_only=True):
    cores: int  # physical
    threads_per_core: int
    memory_bytes: int
    size_known: bool  # False where `cores` is a default
    threads_known: bool = False
    memory_known: bool = False
    curve_watts: tuple[float, ...]  # the node without its GPUs, at evenly spaced loads from 0 to 1
    gpus: int | None  # None where nobody said how many
    gpu_idle_watts: float  # for one device
    gpu_max_watts: float
    entry: Hardware  # the [[hardware]] entry that matched, or an empty one

    @property
    def cpus(self) -> int:
        """As the manager counts them."""
        return self.cores * self.threads_per_core

    @property
    def idle_watts(self) -> float:
        return self.curve_watts[0]

    @property
    def max_watts(self) -> float:
        return self.curve_watts[-1]

    def idle_watts_with(self, gpus: float | None) -> float:
        return self.idle_watts + (gpus or 0) * self.gpu_idle_watts

    def max_watts_with(self, gpus: float | None) -> float:
        return self.max_watts + (gpus or 0) * self.gpu_max_watts

    def host_watts(self, load: float, whole: bool) -> float:
        """A whole node follows the curve. A part of one follows the line between its ends, so that parts add up."""
        curve = self.curve_watts
        return watts_at(curve, load) if whole else curve[0] + (curve[-1] - curve[0]) * load

    def gpu_watts(self, utilization: float) -> float:
        return self.gpu_idle_watts + (self.gpu_max_watts - self.gpu_idle_watts) * utilization


class NodeSet(Struct, frozen=True, gc=False, eq=False):
    """The nodes that a job held in one period. A fleet makes each once, so it is hashed by identity."""

    groups: tuple[tuple[NodeModel, int], ...]  # each model with its number of nodes, the commonest first
    nodes: int
    cores: int
    cpus: int
    size_known: bool
    idle_watts: float  # of them all, without their GPUs

    def gpu_groups(self) -> tuple[tuple[NodeModel, int], ...]:
        """Those that are known to have GPUs, or all where none is."""
        return tuple(group for group in self.groups if group[0].gpus) or self.groups

    def host_watts(self, load: float, whole: bool = False) -> float:
        """Of them all, without their GPUs."""
        watts = 0.0
        for model, count in self.groups:
            watts += count * model.host_watts(load, whole)
        return watts

    def gpu_watts(self, utilization: float) -> float:
        """The mean of one device."""
        watts, nodes = 0.0, 0
        for model, count in self.groups if len(self.groups) == 1 else self.gpu_groups():
            watts += model.gpu_watts(utilization) * count
            nodes += count
        return watts / nodes

    def baseline_watts(self, share: float, gpus: float | None) -> float:
        """What this share of the nodes, and this many of their GPUs, draw when idle."""
        return self.idle_watts * share + (gpus * self.gpu_watts(0) if gpus else 0)


def watts_at(curve_watts: Sequence[float], load: float) -> float:
    """A point on a piecewise linear curve whose values lie at evenly spaced loads from 0 to 1."""
    position = min(max(load, 0.0), 1.0) * (len(curve_watts) - 1)
    below = min(int(position), len(curve_watts) - 2)
    return curve_watts[below] + (curve_watts[below + 1] - curve_watts[below]) * (position - below)


def fitted_curve(
    tdp_watts: float, memory_gb: float, coefficients: Sequence[tuple[float, float]] = COEFFICIENTS
) -> tuple[float, ...]:
    """Watts at evenly spaced loads. `tdp_watts` is the sum over the sockets."""
    # The levels are fitted one by one, so much memory beside a small CPU could make the curve dip.
    return tuple(accumulate((per_tdp * tdp_watts + per_gb * memory_gb for per_tdp, per_gb in coefficients), max))


def green_algorithms_curve(tdp_watts: float, memory_gb: float) -> tuple[float, float]:
    """Memory draws all the time, and a core only while it is busy."""
    memory_watts = GREEN_ALGORITHMS_WATTS_PER_GB * memory_gb
    return memory_watts, memory_watts + tdp_watts


def board_power(gpu_type: str | None) -> tuple[str, float] | None:
    """The table's name and watts for a type as a site or a driver spells it: "a100_80gb", "Tesla V100-PCIE-32GB"."""
    spelled = (gpu_type or "").lower()
    for name, watts in _BOARD_WATTS.items():
        # A digit after the word makes it another model: an A4000 is no A40.
        if all(re.search(rf"{word}(?!\d)", spelled) for word in name.lower().split()):
            return name, watts
    return None


def make_model(
    entry: Hardware, info: NodeInfo, assumptions: Assumptions, *, gpu_type: str | None, least_cpus: int
) -> NodeModel:
    """`least_cpus` is what a job was seen to hold there, which enlarges a node of unknown size."""
    threads_per_core = entry.threads_per_core or info.threads_per_core or 1
    known_cores = entry.cores or info.cores
    cores = known_cores or max(TYPICAL_CORES, ceil(least_cpus / threads_per_core))
    if known_cores is None:
        assumptions.add(
            f"A node of unknown size has {TYPICAL_CORES} cores, or as many as the job held on it. "
            "Set cores and threads_per_core in [[hardware]]."
        )
    known_bytes = round(entry.memory_gb * GIB) if entry.memory_gb else info.memory_bytes
    memory_bytes = known_bytes or cores * TYPICAL_GB_PER_CORE * GIB

    if entry.model == "curve" and entry.idle_watts is not None and entry.max_watts is not None:
        curve_watts: tuple[float, ...] = (entry.idle_watts, entry.max_watts)
    elif entry.model == "green-algorithms":
        curve_watts = green_algorithms_curve(_tdp_watts(entry, info, cores, assumptions), memory_bytes / GIB)
    else:
        fitted = fitted_curve(_tdp_watts(entry, info, cores, assumptions), memory_bytes / GIB)
        curve_watts = _through_given_end(fitted, entry)
        if not known_bytes:
            assumptions.add(f"A node has {TYPICAL_GB_PER_CORE} GB for each core. Set memory_gb in [[hardware]].")
        assumptions.add(
            "A node's watts follow a curve fitted to SPECpower results. "
            "Set both idle_watts and max_watts in [[hardware]]."
        )

    board = board_power(gpu_type)
    gpu_max_watts = entry.gpu_max_watts or max(board[1] if board else TYPICAL_GPU_MAX_WATTS, entry.gpu_idle_watts or 0)
    return NodeModel(
        cores=cores,
        threads_per_core=threads_per_core,
        memory_bytes=memory_bytes,
        size_known=known_cores is not None,
        threads_known=bool(entry.threads_per_core or info.threads_per_core),
        memory_known=bool(known_bytes),
        curve_watts=curve_watts,
        gpus=info.gpus if entry.gpus is None else entry.gpus,
        gpu_idle_watts=GPU_IDLE_SHARE * gpu_max_watts if entry.gpu_idle_watts is None else entry.gpu_idle_watts,
        gpu_max_watts=gpu_max_watts,
        entry=entry,
    )


def note_gpu_defaults(entry: Hardware, gpu_type: str | None, assumptions: Assumptions) -> None:
    """Apart from the model, because a report without GPUs should not speak of them."""
    if entry.gpu_max_watts is None:
        name, watts = board_power(gpu_type) or ("unknown type", TYPICAL_GPU_MAX_WATTS)
        assumptions.add_about(
            "A busy GPU draws its type's usual board power ({}). Set gpu_max_watts in [[hardware]].",
            f"{name} {watts:g} W",
        )
    if entry.gpu_idle_watts is None and entry.model == "curve":
        assumptions.add(f"An idle GPU draws {GPU_IDLE_SHARE:.0%} of its maximum. Set gpu_idle_watts in [[hardware]].")


def _tdp_watts(entry: Hardware, info: NodeInfo, cores: int, assumptions: Assumptions) -> float:
    """The sum over the sockets."""
    sockets = entry.sockets or info.sockets
    if sockets is None:
        sockets = 1 if cores <= _MOST_CORES_IN_ONE_SOCKET_NODE else max(2, ceil(cores / _MOST_CORES_IN_A_SOCKET))
        if entry.cpu_tdp_watts is not None:
            assumptions.add(
                f"A node has one socket up to {_MOST_CORES_IN_ONE_SOCKET_NODE} cores, and two or more beyond. "
                "Set sockets in [[hardware]]."
            )
    if entry.cpu_tdp_watts is not None:
        return sockets * entry.cpu_tdp_watts
    assumptions.add(ASSUMED_TDP)
    return min(TYPICAL_TDP_WATTS_PER_CORE * cores, TYPICAL_MAX_TDP_WATTS * sockets)


def _through_given_end(curve_watts: tuple[float, ...], entry: Hardware) -> tuple[float, ...]:
    if entry.max_watts is not None:
        return tuple(watts * entry.max_watts / curve_watts[-1] for watts in curve_watts)
    if entry.idle_watts is not None:
        # Shifted, not scaled: a high idle figure says nothing about what work adds.
        return tuple(watts - curve_watts[0] + entry.idle_watts for watts in curve_watts)
    return curve_watts
