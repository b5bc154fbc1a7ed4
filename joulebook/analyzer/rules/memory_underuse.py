"""Memory that was held and never touched."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, Headroom, percent, size
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core import quantities
from joulebook.core.results import Explanation, JobReport
from joulebook.core.settings.tables import NonNegative, Ratio
from joulebook.core.units import GIB


def _has_peak(report: JobReport) -> bool:
    return bool(report.job.peak_memory_bytes)


class MemoryUnderuse(BuiltInRule, frozen=True, kw_only=True):
    """Finds memory that was held and never touched."""

    below: Ratio = 0.5  # It fires when the peak is under this share of the request.
    min_unused_gb: NonNegative = 2  # At least this much must have been unused.
    headroom: Headroom = 1.25  # The advice asks for this many times the peak, once enough runs agree.
    uncertain_headroom: Headroom = 2  # The same, where the advice rests on one run.

    traits = Traits(stake="memory")
    severity = "warning"
    explanation = Explanation(
        title="Memory held and not used",
        cause="The request is a guess, a default or left over from a larger input.",
        impact="The job waits longer to start, and keeps other jobs off cores that then idle.",
        remedy="Ask for a little more than the highest peak of the runs that came to their end.",
        effort="request",
    )

    def is_far_below(self, peak_bytes: float, held_bytes: float) -> bool:
        return peak_bytes < self.below * held_bytes and held_bytes - peak_bytes >= self.min_unused_gb * GIB

    def judge(self, evidence: Evidence) -> Verdict | None:
        job, peak_bytes = evidence.job, evidence.peak_memory_bytes
        held_bytes = job.memory_bytes
        # A kill for memory comes faster than the poll that would have seen the peak.
        if peak_bytes is None or not held_bytes or evidence.out_of_memory or evidence.unseen_nodes:
            return None
        if not self.is_far_below(peak_bytes, held_bytes):
            return None
        return Verdict(
            f"{evidence.subject} used at most {quantities.size(peak_bytes)} of {size(held_bytes)} of memory "
            f"({percent(peak_bytes / held_bytes)}){'' if job.finished else ' so far'}.",
            concerns=_has_peak,
        )
