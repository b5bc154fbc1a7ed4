"""Adds up what following the advice would have saved and freed, and ranks changes by that."""

from collections.abc import Iterable

from msgspec import Struct

from joulebook.core import quantities as show
from joulebook.core.results import Finding
from joulebook.core.units import J_PER_KWH

# A smaller gain than this does not go before a problem that has more at stake and no figure.
_REAL_GAIN_J = 0.1 * J_PER_KWH
# These concern much energy, of which a change may well save none.
_DOUBTFUL = frozenset({"timeout", "memory-underuse"})
# Each kill, and the finding in other runs that it makes moot.
KILLS = {"out-of-memory": "memory-underuse", "timeout": "time-limit-overestimate"}
# The rules that another request can answer, and the field of the suggestion that does.
ANSWERED_BY = {
    **dict.fromkeys(("cpu-underuse", "low-concurrency"), "cpus"),
    **dict.fromkeys(("memory-underuse", "out-of-memory"), "memory_bytes"),
    **dict.fromkeys(("time-limit-overestimate", "timeout"), "time_limit_s"),
    **dict.fromkeys(("gpu-underuse", "gpu-unused"), "gpus"),
    "idle-nodes": "nodes",
}


class Gains(Struct, frozen=True, gc=False):
    saved_j: float = 0  # energy that would not have been drawn
    freed_j: float = 0  # the baseline of the hardware that is freed
    cpu_hours_freed: float = 0
    gpu_hours_freed: float = 0
    wasted_j: float = 0  # at stake in the largest problem that a change would surely lessen
    at_stake_j: float = 0  # in the largest problem

    @property
    def rank(self) -> tuple[float, float, float]:
        gain_j = self.saved_j + self.freed_j
        return gain_j if gain_j >= _REAL_GAIN_J else 0, max(gain_j, self.wasted_j), self.at_stake_j

    def words(self, co2e_g: float | None = None) -> str | None:
        """Follows "would have". `co2e_g` is that of the energy that is saved."""
        hours = [(self.cpu_hours_freed, "CPU-hour"), (self.gpu_hours_freed, "GPU-hour")]
        freed = " and ".join(show.count(amount, noun) for amount, noun in hours if amount >= 0.05)
        saved = f"saved {show.energy(self.saved_j)}{f' ({show.mass(co2e_g)} CO₂e)' if co2e_g else ''}"
        if not freed:
            return saved if self.saved_j else None
        idle = f", which idled away {show.energy(self.freed_j)}" if self.freed_j and not self.saved_j else ""
        return f"{saved} and freed {freed}" if self.saved_j else f"freed {freed}{idle}"


def add_gains(findings: Iterable[Finding]) -> Gains:
    saved_j = freed_j = cpu_hours = gpu_hours = 0.0
    stakes_j: dict[str, float] = {}
    for finding in findings:
        if finding.freed_j is not None or finding.cpu_hours_freed or finding.gpu_hours_freed:
            saved_j += finding.saved_j or 0
            freed_j += finding.freed_j or 0
            cpu_hours += finding.cpu_hours_freed or 0
            gpu_hours += finding.gpu_hours_freed or 0
        stakes_j[finding.rule] = stakes_j.get(finding.rule, 0) + (finding.at_stake_j or 0)
    # Problems overlap, so their stakes are not added.
    wasted_j = max([stake_j for rule, stake_j in stakes_j.items() if rule not in _DOUBTFUL], default=0)
    return Gains(saved_j, freed_j, cpu_hours, gpu_hours, wasted_j, max(stakes_j.values(), default=0))
