"""Long, busy work on few cores."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, duration
from joulebook.analyzer.rules.protocol import Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative, Positive, Ratio
from joulebook.core.units import DAY_S


class LowComputePower(BuiltInRule, frozen=True, kw_only=True):
    """Finds long, busy work on few cores and no GPU, outside an array."""

    max_cores: Positive = 8  # It fires only for a job with at most this many cores.
    min_busy: Ratio = 0.5  # The job must have kept at least this share of them busy.
    min_elapsed_s: NonNegative = DAY_S  # It must have run for at least this long.

    severity = "hint"
    explanation = Explanation(
        title="Long work on few cores",
        cause="The job keeps no more cores busy than a laptop has, for a long time.",
        impact="Results come later than they could, and a failure loses more work.",
        remedy="If the program scales, time a short run on more cores or on a GPU. If it works through independent "
        "inputs, split them into a job array.",
        effort="program",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        job, cores, mean_cores = evidence.job, evidence.cores, evidence.mean_cores
        if evidence.elapsed_s < self.min_elapsed_s or job.array_id is not None or job.gpus:
            return None
        if cores is None or mean_cores is None or cores > self.max_cores or mean_cores < self.min_busy * cores:
            return None
        return Verdict(
            f"The job kept {counted(cores, 'core')} busy for {duration(evidence.elapsed_s)}. More might end it sooner."
        )
