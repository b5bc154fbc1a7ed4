"""GPUs at zero in every sample."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, hosts
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import PositiveInt


class GpuUnused(BuiltInRule, frozen=True, kw_only=True):
    """Finds a GPU that was at zero in every sample."""

    min_samples: PositiveInt = 3  # The fewest samples that it takes to say so.

    traits = Traits(needs="samples", stake="gpus", replaces=("gpu-underuse",))
    severity = "warning"
    explanation = Explanation(
        title="GPUs never used",
        cause="The program was built without GPU support, cannot find the driver or its libraries, or drives only "
        "the first GPU.",
        impact="An idle GPU draws tens of watts, and others are queueing for it.",
        remedy="Ask for only the GPUs that the program drives, or for none in a CPU partition. If it should use "
        "them, check in a short job that it sees them.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        usage = evidence.usage
        if usage is None:
            return None
        unused = [(node, gpu) for node, gpu in usage.devices() if gpu.unused and gpu.samples >= self.min_samples]
        if not unused:
            return None
        nodes = tuple(dict.fromkeys(node for node, _ in unused))
        count, known = usage.unused_gpu_count, usage.gpu_count
        which = "its GPU" if known == 1 else f"any of its {known:,} GPUs" if count == known else None
        where = hosts(nodes) + (
            ", among other nodes" if count > len(unused) and len(usage.nodes) < usage.node_count else ""
        )
        idle_gpus = known * (1 - (evidence.gpu_utilization or 0))
        return Verdict(
            f"The job never used {which or f'{count:,} of its {known:,} GPUs'}, on {where}.",
            stake_share=count / max(idle_gpus, count),
            nodes=nodes,
            devices=tuple(gpu.uuid for _, gpu in unused),
        )
