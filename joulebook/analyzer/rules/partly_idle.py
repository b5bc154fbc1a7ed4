"""Waste that is worth explaining, in a job that sets off no other rule."""

from typing import ClassVar

from msgspec import Struct

from joulebook.analyzer.rules.evidence import Evidence
from joulebook.analyzer.rules.phrases import counted, duration, percent
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation, Severity

_LITTLE_TO_GAIN = 0.9
_NOTHING_TO_CHANGE = "Nothing, unless a profile shows a wait: the job uses nearly all that it holds, and is just large."


class PartlyIdle(Struct, frozen=True, kw_only=True):
    traits: ClassVar[Traits] = Traits(needs="waste", stake="waste")
    severity: ClassVar[Severity] = "hint"
    explanation: ClassVar[Explanation] = Explanation(
        title="Hardware idle for part of the time",
        cause="The program has serial parts, or waits for files, for the network or for its slowest task.",
        impact="On a job of this size, the idle share comes to real energy.",
        remedy="Profile a short run to see where it waits, and time it on a little less hardware.",
        effort="program",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        job, cpu_use, gpu_use = evidence.job, evidence.cpu_efficiency, evidence.gpu_utilization
        uses = [
            (cpu_use, counted(job.cpus or 1, "CPU")),
            (gpu_use if job.gpus else None, counted(job.gpus or 1, "GPU")),
        ]
        known = [(share, held) for share, held in uses if share is not None]
        used = " and ".join(f"{percent(share)} of {held}" for share, held in known) or "only a part of what it held"
        message = f"The job used {used} over {duration(evidence.elapsed_s)}, and the rest idled."
        if job.exclusive:
            return Verdict(f"{message} It held its nodes whole.")
        is_busy = bool(known) and min(known)[0] >= _LITTLE_TO_GAIN
        return Verdict(message, remedy=_NOTHING_TO_CHANGE if is_busy else None)
