"""Nodes that did nothing while others worked."""

from collections.abc import Sequence

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, hosts
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.analyzer.usage.adding import node_load
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative
from joulebook.core.usage import IDLE_CORES, NodeLoad


class IdleNodes(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, nodes that did nothing while the job's others worked."""

    max_mean_cores: NonNegative = IDLE_CORES  # A node that used no GPU and at most this many cores is idle.

    traits = Traits(needs="samples", stake="cpus")
    severity = "warning"
    explanation = Explanation(
        title="Nodes held and not used",
        cause="The program runs on one node only, or was started without srun or mpirun. Ranks that mpirun starts "
        "over ssh run outside the job and look the same.",
        impact="An idle node draws its whole baseline, and the job waited longer to get it.",
        remedy="Ask for fewer nodes (--nodes=1 for a threaded program), or start the program with srun so that it "
        "reaches them all.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        usage = evidence.usage
        if usage is None:
            return None
        idle = [load for load in usage.loads if self._is_idle(load)]
        if not idle or len(idle) == len(usage.loads):
            return None
        count = sum(load.nodes for load in idle)
        names = tuple(node.name for node in usage.nodes if (load := node_load(node)) and self._is_idle(load))
        doubt = " Work that it started there over ssh would look the same." if evidence.unseen_nodes else ""
        return Verdict(
            f"The job left {count:,} of its {counted(usage.node_count, 'node')} idle: {hosts(names, count)}.{doubt}",
            stake_share=_unused_cpus(idle) / (_unused_cpus(usage.loads) or 1),
            nodes=names,
        )

    def _is_idle(self, load: NodeLoad) -> bool:
        return load.mean_cores <= self.max_mean_cores and not load.gpus_used


def _unused_cpus(loads: Sequence[NodeLoad]) -> float:
    return sum(max((load.cpus or 1) - load.mean_cores, 0) * load.nodes for load in loads)
