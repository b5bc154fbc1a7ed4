"""Nodes that worked far less than the job's busiest."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, hosts, percent
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.analyzer.usage.adding import node_load
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative, Ratio
from joulebook.core.usage import NodeLoad


class NodeImbalance(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, nodes that worked far less than the job's busiest, where no GPU was used."""

    below: Ratio = 0.5  # It fires when a node's load is under this share of the busiest's.
    min_busiest: Ratio = 0.25  # The busiest must have used at least this share of its CPUs.
    idle_cores: NonNegative = 0.05  # A node with at most this many busy cores is left to `idle-nodes`.

    traits = Traits(needs="samples", stake="cpus")
    severity = "warning"
    explanation = Explanation(
        title="Nodes loaded unevenly",
        cause="The ranks are spread unevenly, or some have much more of the work than others.",
        impact="The lightly loaded nodes wait for the busiest, and draw their baseline meanwhile.",
        remedy="Place the same number of ranks on each node (--ntasks-per-node), and check how the program divides "
        "its work. Fewer nodes may end it as soon.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        usage = evidence.usage
        # Where GPUs do the work, the cores say little of its balance.
        if usage is None or any(load.gpus_used for load in usage.loads):
            return None
        shares = [share for load in usage.loads if (share := self._share(load)) is not None]
        if not shares or max(shares) < self.min_busiest or min(shares) >= self.below * max(shares):
            return None

        def lags(load: NodeLoad | None) -> bool:
            share = self._share(load) if load else None
            return share is not None and share < self.below * max(shares)

        names = tuple(node.name for node in usage.nodes if lags(node_load(node)))
        count = sum(load.nodes for load in usage.loads if lags(load))
        where = hosts(names, count) if names else counted(count, "node")
        return Verdict(
            f"The busiest node used {percent(max(shares))} of its CPUs, and {where} as little as "
            f"{percent(min(shares))}.",
            nodes=names,
        )

    def _share(self, load: NodeLoad) -> float | None:
        return min(load.mean_cores / load.cpus, 1) if load.cpus and load.mean_cores > self.idle_cores else None
