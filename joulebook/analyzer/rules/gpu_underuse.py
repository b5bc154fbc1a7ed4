"""GPUs that were held and mostly idle."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, Headroom, counted, percent
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation, JobReport
from joulebook.core.settings.tables import Ratio


def _has_gpu_use(report: JobReport) -> bool:
    return report.job.gpu_utilization is not None


class GpuUnderuse(BuiltInRule, frozen=True, kw_only=True):
    """Finds GPUs that were held and mostly idle."""

    # It fires when their mean utilisation is under this. Without samples, Slurm's highest reading counts.
    below: Ratio = 0.25
    headroom: Headroom = 1.25  # The malus allows this many times the busy GPUs.

    traits = Traits(needs="gpus", stake="gpus")
    severity = "warning"
    explanation = Explanation(
        title="GPUs held and not used",
        cause="The program was built without GPU support, drives only one of its GPUs, or leaves them waiting "
        "for data.",
        impact="An idle GPU draws tens of watts, and others are queueing for it.",
        remedy="Check that the program sees its GPUs, and feed them faster (larger batches, more loader workers). "
        "Ask for fewer if the data fits their memory, or for none in a CPU partition.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        utilization, gpus = evidence.gpu_utilization, evidence.job.gpus
        if utilization is None or not gpus or utilization >= self.below:
            return None
        # Accounting keeps each task's highest reading, so only samples give a mean.
        bound = "" if all(run.job.usage for run in evidence.runs) else "at most "
        message = f"{evidence.subject} used {bound}{percent(utilization)} of {counted(gpus, 'GPU')}."
        if evidence.unseen_nodes:
            message += " Some nodes were idle or unmeasured."
        return Verdict(message, concerns=_has_gpu_use)
