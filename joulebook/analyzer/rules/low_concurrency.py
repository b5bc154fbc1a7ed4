"""A serial program on several cores."""

from joulebook.analyzer.needs import ranks_of
from joulebook.analyzer.rules.evidence import ONE_CORE, ONE_CORE_AT_PEAK, BuiltInRule, Evidence, counted, has_cpu_use
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative, Positive


class LowConcurrency(BuiltInRule, frozen=True, kw_only=True):
    """Finds a serial program that holds several cores, with one task and no GPU."""

    min_mean_cores: NonNegative = 0.5  # A job with fewer busy cores on average is waiting, and not serial.
    max_mean_cores: Positive = ONE_CORE  # A job with more busy cores on average is not serial.
    max_peak_cores: Positive = ONE_CORE_AT_PEAK  # Nor is one with more than this in any step or sample.

    traits = Traits(stake="cpus")
    severity = "warning"
    explanation = Explanation(
        title="One core at work out of several",
        cause="The program is serial, its parallel mode is off, or it was started without srun or mpirun.",
        impact="It ends no sooner than on one core, and pays for all of them.",
        remedy="Ask for one core, or turn on the program's parallel mode. Run independent inputs as a job array.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        mean_cores, cores, peak_cores = evidence.mean_cores, evidence.cores, evidence.peak_cores
        if (
            mean_cores is None
            or mean_cores < self.min_mean_cores
            or (evidence.busiest_cores or 0) > self.max_mean_cores
        ):
            return None
        if cores is None or cores < 2 or evidence.job.gpus or evidence.unseen_nodes:
            return None
        if any(
            ((run.job.step_summary and run.job.step_summary.peak_cores) or 0) > self.max_peak_cores
            for run in evidence.runs
        ):
            return None
        if any((ranks_of(run.job) or 1) > 1 for run in evidence.runs):
            return None  # It runs several tasks, which wait.
        if peak_cores is None:
            seen = f"kept {mean_cores:.2f} busy on average, as a serial program does"
        elif peak_cores <= self.max_peak_cores:
            seen = "never used more than one"
        else:
            return None
        message = f"{evidence.subject} held {counted(cores, 'core')} and {seen}."
        return Verdict(message, concerns=has_cpu_use)
