"""A job that was killed at its time limit."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, Headroom, duration, timed_out
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Positive

_HUNG = (
    "Find in its output what it waited for, such as a prompt, a lock or a process that never ends. A longer limit "
    "would only let it idle for longer."
)


class Timeout(BuiltInRule, frozen=True, kw_only=True):
    """Finds a job that was killed at its time limit, and is neither a session nor part of a checkpointed chain."""

    growth: Headroom = 1.5  # The advice asks for this many times the limit that it had.
    # The longest limit to advise. Set it where a QOS allows less than the partition, whose `MaxTime` counts otherwise.
    max_limit_s: Positive | None = None

    traits = Traits(needs="kills", stake="energy")
    severity = "error"
    explanation = Explanation(
        title="Killed at the time limit",
        cause="The work takes longer than the limit, or the program hung.",
        impact="The energy of the run is lost, unless it left a checkpoint.",
        remedy="If it was still at work, raise the limit, or write checkpoints and continue in a second job.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        if not evidence.timed_out:
            return None
        limit_s = max(run.job.time_limit_s or 0 for run in evidence.runs) or evidence.longest_s
        who = "The job" if len(evidence.runs) == 1 else f"{evidence.timed_out:,} of {len(evidence.runs):,} tasks"
        message = f"{who} hit the time limit of {duration(limit_s)}."
        endings = {run.ending for run in evidence.runs if timed_out(run)}
        if endings == {"idled"}:
            return Verdict(f"{message} It did next to nothing until then.", concerns=timed_out, remedy=_HUNG)
        if endings == {"repeated"}:
            return Verdict(f"{message} A later run did its work again.", run_lost=True, concerns=timed_out)
        return Verdict(f"{message} Its work is lost unless it left a checkpoint.", concerns=timed_out)
