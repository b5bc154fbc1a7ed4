"""Work that a smaller card or a slice would hold."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, percent, size, used_devices
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio


class GpuOversized(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, work that a smaller card would hold. Every GPU in use must be under both limits."""

    below: Ratio = 0.3  # The limit on a GPU's mean utilisation.
    memory_below: Ratio = 0.25  # The limit on its peak memory, as a share of all that it has.

    traits = Traits(needs="samples", stake="gpus")
    severity = "hint"
    explanation = Explanation(
        title="A smaller GPU would do",
        cause="The model or the problem is too small to fill this card.",
        impact="A large card draws more when idle than a small one, and has the longest queue.",
        remedy="Ask for a smaller type of GPU or a MIG slice that holds the peak, or run several such programs on "
        "one card.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        devices = used_devices(evidence)
        # A run that was cut short may not have come to its peak.
        if not devices or evidence.job.state not in ("COMPLETED", None):
            return None
        sizes = []
        for _, gpu in devices:
            if gpu.share < 1 or not gpu.peak_memory_bytes or not gpu.memory_bytes:
                return None
            if (gpu.utilization or 0) >= self.below or gpu.peak_memory_bytes >= self.memory_below * gpu.memory_bytes:
                return None
            sizes.append((gpu.peak_memory_bytes, gpu.memory_bytes))
        peak_bytes, memory_bytes = max(sizes)
        utilization = max(gpu.utilization or 0 for _, gpu in devices)
        return Verdict(
            f"No GPU held more than {size(peak_bytes)} of its {size(memory_bytes)} of memory, or was more than "
            f"{percent(utilization)} busy on average. A smaller card or a MIG slice would do.",
            stake_share=1 - max(utilization, peak_bytes / memory_bytes),
        )
