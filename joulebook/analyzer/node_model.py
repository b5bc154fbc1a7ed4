"""What one node is taken to be, once the settings, what was detected and the defaults are put together."""

from collections.abc import Sequence

from msgspec import Struct

from joulebook.core.settings.hardware import Hardware

# Assumed for the energy where use is unknown. Efficiency and waste then stay unknown.
TYPICAL_CPU_USE = 0.7
TYPICAL_GPU_USE = 0.6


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


class NodeSet(Struct, frozen=True, gc=False):
    """The nodes that a job held in one period."""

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
        groups = self.gpu_groups()
        return sum(model.gpu_watts(utilization) * count for model, count in groups) / sum(count for _, count in groups)

    def baseline_watts(self, share: float, gpus: float | None) -> float:
        """What this share of the nodes, and this many of their GPUs, draw when idle."""
        return self.idle_watts * share + (gpus * self.gpu_watts(0) if gpus else 0)


def watts_at(curve_watts: Sequence[float], load: float) -> float:
    """A point on a piecewise linear curve whose values lie at evenly spaced loads from 0 to 1."""
    position = min(max(load, 0.0), 1.0) * (len(curve_watts) - 1)
    below = min(int(position), len(curve_watts) - 2)
    return curve_watts[below] + (curve_watts[below + 1] - curve_watts[below]) * (position - below)
