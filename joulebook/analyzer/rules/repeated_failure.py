"""The same work, failing again and again."""

from typing import Annotated

from msgspec import Meta

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, duration
from joulebook.analyzer.rules.protocol import MIN_REPEATS, Traits, Verdict
from joulebook.core.results import Explanation, JobReport
from joulebook.core.settings.tables import Ratio


def _failed(report: JobReport) -> bool:
    return report.job.state == "FAILED"


class RepeatedFailure(BuiltInRule, frozen=True, kw_only=True):
    """Finds the same work failing again and again."""

    # It fires when this many of a family's runs fail in a row, or this many of an array's tasks.
    min_failures: Annotated[int, Meta(ge=MIN_REPEATS)] = MIN_REPEATS
    min_share: Ratio = 0.5  # In an array, at least this share of the tasks must have failed too.
    # Job names that are left alone. A shell ends with the status of its last command, and sbatch gives every `--wrap`
    # job the same name.
    ignore_names: tuple[str, ...] = ("bash", "sh", "zsh", "tcsh", "interactive", "wrap")

    traits = Traits(needs="repeats", stake="energy")
    severity = "error"
    explanation = Explanation(
        title="Failing again and again",
        cause="The job was submitted again, or as a whole array, before its error was found.",
        impact="Each failed run draws energy and gives no result.",
        remedy="Read the end of one run's output, and try the fix on one small input before submitting the rest.",
        effort="program",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        failed = [run.job for run in evidence.runs if _failed(run)]
        runs = len(evidence.runs)
        if len(failed) < max(self.min_failures, self.min_share * runs) or evidence.job.name in self.ignore_names:
            return None
        codes = {job.exit_code for job in failed}
        how = f", each with exit code {code}" if len(codes) == 1 and (code := codes.pop()) else ""
        if evidence.job.array_id is None and len(failed) == runs:
            what = f"{runs:,} jobs of this name failed in a row"
        else:
            what = f"{len(failed):,} of {counted(runs, 'run' if evidence.job.array_id is None else 'task')} failed"
        lost = duration(sum(job.elapsed_s or 0 for job in failed))
        return Verdict(f"{what}{how}, after {lost} in all.", run_lost=True, concerns=_failed)
