"""CPUs that were held and mostly idle."""

from joulebook.analyzer.needs import cores_seen, ranks_of
from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, Headroom, counted, has_cpu_use, percent
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio
from joulebook.core.usage import IDLE_CORES

# A phase that keeps this share of the cores busy needs them all.
_FULL = 0.8
_WAITING = (
    "Find what it waits for: a lock, a server, or many small files, which are quicker from the node's own disk. "
    "If it only waits for other jobs, start it after them with a dependency."
)
_SPLIT = (
    "Split it into a job for each phase, each with the CPUs that it uses, and join them. With Slurm: "
    "first=$(sbatch --parsable first.sh); sbatch --dependency=afterok:$first second.sh"
)
_UNSEEN = (
    "If the program runs on one node only, ask for one. If it spans them, start it with srun, which records its use."
)


class CpuUnderuse(BuiltInRule, frozen=True, kw_only=True):
    """Finds CPUs that were held and mostly idle."""

    below: Ratio = 0.5  # It fires when CPU time is under this share of the allocated time.
    headroom: Headroom = 1.25  # The advice asks for this many times the busy cores, and the malus allows as many.

    traits = Traits(stake="cpus")
    severity = "warning"
    explanation = Explanation(
        title="CPUs held and not used",
        cause="The program runs fewer threads or ranks than the job has CPUs, or it waits for files, the network "
        "or a GPU.",
        impact="An idle core still draws its share of the node's baseline, and nobody else can use it.",
        remedy="Hold as many CPUs as the program keeps busy, and tell it how many it has (OMP_NUM_THREADS, or its "
        "own option).",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        job, efficiency, mean_cores, cores = evidence.job, evidence.cpu_efficiency, evidence.mean_cores, evidence.cores
        if cores is None:
            return None
        if efficiency is None or mean_cores is None:
            return self._of_unseen_nodes(evidence, cores) if evidence.unseen_nodes else None
        if efficiency >= self.below:
            return None
        held = counted(cores, "CPU" if evidence.threads_per_core == 1 else "core")
        message = f"{evidence.subject} used {percent(efficiency)} of {held}, {mean_cores:.1f} on average."
        if cores <= 1:
            return Verdict(f"{message} It cannot ask for fewer.", concerns=has_cpu_use, remedy=_WAITING)
        if (evidence.busiest_cores or 0) < IDLE_CORES and not evidence.gpu_utilization:
            return Verdict(message, concerns=has_cpu_use, remedy=_WAITING)
        if len(evidence.runs) == 1 and (cores_seen(evidence.runs[0]).most or 0) >= _FULL * cores:
            return Verdict(f"{message} One phase, or one node, needed nearly all of them.", remedy=_SPLIT)
        if (ranks_of(job) or 0) >= cores:
            remedy = "Time a run with fewer tasks. If they all have work, find what they wait for."
            return Verdict(f"{message} Each belongs to a task.", concerns=has_cpu_use, remedy=remedy)
        return Verdict(message, concerns=has_cpu_use)

    def _of_unseen_nodes(self, evidence: Evidence, cores: float) -> Verdict | None:
        recorded = sum(run.job.cpu_time_s or 0 for run in evidence.runs) / (cores * evidence.elapsed_s or 1)
        if recorded >= self.below:
            return None
        were = "was" if evidence.unseen_nodes == 1 else "were"
        return Verdict(
            f"{evidence.subject} used at least {percent(recorded)} of {counted(cores, 'CPU')}. "
            f"{counted(evidence.unseen_nodes, 'node')} {were} idle or unmeasured.",
            remedy=_UNSEEN,
        )
