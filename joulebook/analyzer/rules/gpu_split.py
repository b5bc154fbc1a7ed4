"""A long stretch in which a GPU did nothing."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, at_worst, duration, exact_percent, used_devices
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio


class GpuSplit(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, a long stretch in which a GPU did nothing."""

    min_share: Ratio = 0.25  # It fires when a GPU's longest run at zero is this share of its samples.

    traits = Traits(needs="samples", stake="gpus", hides=("gpu-underuse", "gpu-oversized"))
    severity = "warning"
    explanation = Explanation(
        title="A long stretch without GPU work",
        cause="The job prepares its data or analyses its results on CPUs while it holds a GPU.",
        impact="The GPU idles for that whole stretch, and others are queueing for it.",
        remedy="Split it into a CPU job and a GPU job, and join them. With Slurm: "
        "first=$(sbatch --parsable first.sh); sbatch --dependency=afterok:$first second.sh",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        devices = used_devices(evidence)
        offenders = [(node, gpu) for node, gpu in devices if (gpu.longest_zero_share or 0) >= self.min_share]
        runs_ms = [gpu.zero_runs.longest_ms if gpu.zero_runs else 0 for _, gpu in offenders]
        if not any(runs_ms):
            return None
        node, worst = offenders[runs_ms.index(max(runs_ms))]
        idle_ms = sum(gpu.watched_ms - gpu.busy_ms for _, gpu in evidence.usage.devices()) if evidence.usage else 0
        return Verdict(
            f"{at_worst(offenders, node)} stood at zero for {duration(max(runs_ms) / 1000)} on end, "
            f"{exact_percent(worst.longest_zero_share)} of its samples. Two jobs joined by --dependency=afterok "
            "would free it.",
            stake_share=sum(runs_ms) / max(idle_ms, sum(runs_ms)),
            nodes=tuple(dict.fromkeys(node for node, _ in offenders)),
            devices=tuple(gpu.uuid for _, gpu in offenders),
        )
