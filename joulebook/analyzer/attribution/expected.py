"""What each domain of a node is expected to draw: its baseline, and its power where no meter says."""

from collections.abc import Sequence

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.calibration import LoadTable, learned_baseline_watts, learned_curve_watts
from joulebook.analyzer.node_model import TYPICAL_GPU_USE, NodeModel

# Assumed parts of a node's idle power, and of its power above idle. The rest is fans, boards and conversion losses.
IDLE_SHARES = {"cpu": 0.40, "memory": 0.10}
BUSY_SHARES = {"cpu": 0.75, "memory": 0.10}
OFF_WATTS = 10.0


class Expected:
    """The settings come first, then the node's own readings, then those of its kind, then the model."""

    def __init__(self, model: NodeModel, tables: Sequence[LoadTable], assumptions: Assumptions) -> None:
        self.model = model
        self._tables = tables
        self._assumptions = assumptions

    def node_baseline_watts(self) -> float:
        return _first_known(self.model.entry.idle_watts, self._learned_baseline("node"), self.model.idle_watts)

    def component_baseline_watts(self, domain: str) -> float | None:
        """None where only an assumed share of the node's is to be had."""
        entry = self.model.entry
        given = entry.cpu_idle_watts if domain == "cpu" else entry.memory_idle_watts
        return self._learned_baseline(domain) if given is None else given

    def assumed_baseline_watts(self, domain: str) -> float:
        self._assumptions.add(
            f"The {domain} meters were not seen idle, so their baseline is taken as {IDLE_SHARES[domain]:.0%} of the "
            f"node's idle power. Set {domain}_idle_watts in [[hardware]]."
        )
        return IDLE_SHARES[domain] * self.node_baseline_watts()

    def gpu_baseline_watts(self) -> float:
        model = self.model
        return _first_known(model.entry.gpu_idle_watts, self._learned_baseline("gpu"), model.gpu_idle_watts)

    def note_unread_gpu(self) -> None:
        self._assumptions.add(
            f"A GPU that could not be read is modelled from its utilisation, or at {TYPICAL_GPU_USE:.0%} while held "
            "where that is unknown too. `joulebook doctor` says why it could not be read."
        )

    def off_watts(self) -> float:
        if self.model.entry.off_watts is not None:
            return self.model.entry.off_watts
        self._assumptions.add(f"A node is taken to draw {OFF_WATTS:.0f} W while off. Set off_watts in [[hardware]].")
        return OFF_WATTS

    def node_curve_watts(self) -> Sequence[float]:
        entry = self.model.entry
        if entry.idle_watts is not None and entry.max_watts is not None:
            return self.model.curve_watts
        return self._learned_curve("node", self.model.curve_watts)

    def component_curve_watts(self, domain: str) -> Sequence[float]:
        idle_watts, *_ = node_watts = self.node_curve_watts()
        shares = [IDLE_SHARES[domain] * idle_watts + BUSY_SHARES[domain] * (watts - idle_watts) for watts in node_watts]
        return self._learned_curve(domain, shares)

    def other_curve_watts(self, baseline_watts: float, metered_domains: Sequence[str]) -> Sequence[float]:
        """The node's curve without the domains that have meters of their own."""
        node_watts = self.node_curve_watts()
        if not metered_domains:
            return node_watts
        share = 1 - sum(BUSY_SHARES[domain] for domain in metered_domains)
        return [baseline_watts + share * max(watts - node_watts[0], 0) for watts in node_watts]

    def _learned_baseline(self, meter: str) -> float | None:
        return next((watts for table in self._tables if (watts := learned_baseline_watts(table, meter))), None)

    def _learned_curve(self, meter: str, modelled_watts: Sequence[float]) -> Sequence[float]:
        curves = (learned_curve_watts(table, meter, modelled_watts) for table in self._tables)
        return next(filter(None, curves), modelled_watts)


def _first_known(given: float | None, learned: float | None, modelled: float) -> float:
    return given if given is not None else learned if learned is not None else modelled
