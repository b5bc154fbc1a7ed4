"""Work cut into pieces so small that starting them is much of the cost."""

from statistics import median
from typing import Annotated

from msgspec import Meta

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, duration
from joulebook.analyzer.rules.protocol import MANY_STEPS, Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative, Positive, PositiveInt


class ShortTasks(BuiltInRule, frozen=True, kw_only=True):
    """Finds work that is cut into pieces so small that starting them is much of the cost."""

    min_tasks: PositiveInt = 20  # It looks at an array with at least this many completed tasks.
    task_below_s: Positive = 120  # It fires when their median time is under this.
    min_steps: Annotated[int, Meta(gt=MANY_STEPS)] = 100  # It looks at a job with at least this many steps.
    step_below_s: Positive = 5  # It fires when their median time is under this.
    task_start_s: NonNegative = 10  # What starting a task is assumed to take, for the energy at stake.
    step_start_s: NonNegative = 0.5  # The same for a step.

    traits = Traits(needs="many", stake="energy")
    severity = "hint"
    explanation = Explanation(
        title="Many very short tasks",
        cause="Each small input has an array task or an srun of its own.",
        impact="Cores idle while each one is scheduled, started and cleaned up, and the scheduler slows down for "
        "everyone.",
        remedy="Let each task loop over enough inputs for ten minutes or more, or run them inside one job with xargs "
        "-P, GNU parallel or HyperQueue.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        summary = evidence.job.step_summary
        if len(evidence.runs) > 1:
            # A task that failed at once says nothing of how long its work is.
            lengths_s = [run.job.elapsed_s or 0 for run in evidence.runs if run.job.state == "COMPLETED"]
            count, median_s = len(lengths_s), median(lengths_s) if lengths_s else None
            noun, fewest, below_s, start_s = "task", self.min_tasks, self.task_below_s, self.task_start_s
        else:
            count, median_s = (summary.launched, summary.median_s) if summary else (0, None)
            noun, fewest, below_s, start_s = "step", self.min_steps, self.step_below_s, self.step_start_s
        if count < fewest or median_s is None or median_s >= below_s:
            return None
        return Verdict(
            f"Half of the {counted(count, noun)} took {duration(max(median_s, 1))} or less.",
            stake_share=min(start_s * count / (evidence.elapsed_s or 1), 1),
        )
