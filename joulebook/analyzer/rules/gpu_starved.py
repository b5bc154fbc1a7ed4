"""GPUs that wait for the job's CPUs or files."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, percent
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio
from joulebook.core.usage import Activity


class GpuStarved(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, GPUs that wait for the job's CPUs or files."""

    below: Ratio = 0.6  # It fires only where the GPUs in use on a node are less busy than this.
    min_cpu_use: Ratio = 0.9  # The CPUs hold them back if the job uses this share of its cores there.
    min_io_wait: Ratio = 0.2  # Files hold them back if the job waits for I/O for this share of the time.

    traits = Traits(
        needs="samples",
        stake="gpus",
        hides=("cpu-underuse", "gpu-oversized"),
        replaces=("gpu-underuse",),
        keeps_cpus=True,
    )
    severity = "warning"
    explanation = Explanation(
        title="GPUs waiting for data",
        cause="The CPUs or the file system cannot prepare data as fast as the GPU takes it.",
        impact="The GPU, which draws the most, sets the job's cost while the CPUs or the files set its pace.",
        remedy="With saturated CPUs, ask for more of them for each GPU and raise the loader's workers. With I/O "
        "waits, copy the data to the node's own disk first, in a few large files.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        starved = []
        for node in evidence.usage.nodes if evidence.usage else ():
            used = [gpu for gpu in node.activity.gpus if gpu.used]
            if (
                used
                and (utilization := sum(gpu.busy_ms for gpu in used) / sum(gpu.watched_ms for gpu in used)) < self.below
            ):
                cpus = evidence.job.cpus if evidence.job.nodes == 1 and evidence.job.cpus else node.cpus
                if reason := self._bottleneck(node.activity, cpus and cpus / evidence.threads_per_core):
                    starved.append((utilization, node.name, reason))
        if not starved:
            return None
        utilization, name, reason = min(starved)
        return Verdict(
            f"GPU use on {name} was {percent(utilization)} while {reason}.", nodes=tuple(name for _, name, _ in starved)
        )

    def _bottleneck(self, activity: Activity, cores: float | None) -> str | None:
        cpu, events = activity.cpu, activity.events
        if cpu is None:
            return None
        if events and events.io_wait_ms and (waiting := events.io_wait_ms / cpu.watched_ms) >= self.min_io_wait:
            return f"the job waited for I/O {percent(min(waiting, 1))} of the time"
        if cores and cpu.mean_cores >= self.min_cpu_use * cores:
            return f"the job kept its {counted(cores, 'core')} there {percent(min(cpu.mean_cores / cores, 1))} busy"
        return None
