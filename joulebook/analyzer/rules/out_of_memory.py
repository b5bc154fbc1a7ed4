"""A job that was killed for memory."""

from joulebook.analyzer.needs import ran_out_of_memory
from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, Headroom, size
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation


class OutOfMemory(BuiltInRule, frozen=True, kw_only=True):
    """Finds a job or a step that was killed for memory."""

    growth: Headroom = 2  # The advice asks for this many times the memory that it had.

    traits = Traits(needs="kills", stake="energy")
    severity = "error"
    explanation = Explanation(
        title="Out of memory",
        cause="The program needed more memory than the job had. The recorded peak may be far lower, because memory "
        "is polled.",
        impact="The energy of the run is lost, unless it left a checkpoint.",
        remedy="Ask for more memory, on more nodes if one has too little, or work on smaller pieces.",
        effort="request",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        if not evidence.out_of_memory:
            return None
        killed = [run.job for run in evidence.runs if ran_out_of_memory(run)]
        held_bytes = max(job.memory_bytes or 0 for job in killed)
        who = "The job" if len(evidence.runs) == 1 else f"{evidence.out_of_memory:,} of {len(evidence.runs):,} tasks"
        # A script that went on to complete has lost only the steps that were killed.
        shares = [
            job.step_summary.killed_share if job.state == "COMPLETED" and job.step_summary else 1 for job in killed
        ]
        if evidence.job.state == "COMPLETED" and len(evidence.runs) == 1:
            who = "The job completed, but at least one of its steps"
        return Verdict(
            f"{who} ran out of memory{f' with {size(held_bytes)}' if held_bytes else ''}.",
            run_lost=True,
            concerns=ran_out_of_memory,
            stake_share=sum(shares) / len(shares),
        )
