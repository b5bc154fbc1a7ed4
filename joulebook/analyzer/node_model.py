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

    def gpu_watts(self, utilization: float) -> float:
        return self.gpu_idle_watts + (self.gpu_max_watts - self.gpu_idle_watts) * utilization


def watts_at(curve_watts: Sequence[float], load: float) -> float:
    """A point on a piecewise linear curve whose values lie at evenly spaced loads from 0 to 1."""
    position = min(max(load, 0.0), 1.0) * (len(curve_watts) - 1)
    below = min(int(position), len(curve_watts) - 2)
    return curve_watts[below] + (curve_watts[below + 1] - curve_watts[below]) * (position - below)
