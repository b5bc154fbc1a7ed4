"""GPUs that were used, but hardly ever much."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, at_worst, exact_percent, used_devices
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio


class GpuLowUtilization(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, a GPU that was used but hardly ever much."""

    min_share: Ratio = 0.9  # It fires when this share of a GPU's samples are at 12.5% or less.

    traits = Traits(needs="samples", stake="gpus", replaces=("gpu-underuse",))
    severity = "warning"
    explanation = Explanation(
        title="GPUs nearly always idle",
        cause="The program sends the GPU small pieces of work, or runs most of its code on the CPUs.",
        impact="The GPU draws its baseline throughout and speeds up very little.",
        remedy="Profile a short run, and give the GPU larger batches or more of the code. Time it on CPUs alone too: "
        "that may be as fast.",
        effort="program",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        offenders = [
            (node, gpu)
            for node, gpu in used_devices(evidence)
            if (gpu.zero_ms + gpu.low_ms) / gpu.watched_ms >= self.min_share
        ]
        if not offenders:
            return None
        node, worst = min(offenders, key=lambda offender: offender[1].utilization or 0)
        return Verdict(
            f"{at_worst(offenders, node)} was at zero in {exact_percent(worst.zero_share)} of its samples, and at low "
            f"use (up to 12.5%) in {exact_percent(worst.low_share)}.",
            nodes=tuple(dict.fromkeys(node for node, _ in offenders)),
            devices=tuple(gpu.uuid for _, gpu in offenders),
        )
