"""CPU time that went to the kernel and not to the program."""

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, exact_percent, percent, size
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.quantities import number
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Positive
from joulebook.core.units import MIB
from joulebook.core.usage import CpuActivity, Events

MALLOC_VARIABLES = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000"

# For each second of system time. A fault on a huge page clears 2 MiB, so a few thousand can fill that second.
_MINOR_FAULTS = 2000
_MAJOR_FAULTS = 500
_MOVED_BYTES = 50 * MIB
_IO_WAIT_SHARE = 0.2


class SystemTime(BuiltInRule, frozen=True, kw_only=True):
    """Finds, from samples, CPU time that went to the kernel and not to the program."""

    # It fires from this score, which is the mean weight of the intervals. By its ratio r of system to user time, one
    # weighs 0 up to ⅓, 1 up to ⅔, 2 up to 1, and 3r above that.
    min_score: Positive = 1

    traits = Traits(needs="samples", stake="energy")
    severity = "warning"
    explanation = Explanation(
        title="Much time in the kernel",
        cause="The program keeps getting memory from the kernel and giving it back, pages, reads or writes in small "
        "pieces, or starts many short processes.",
        impact="The cores look busy and draw full power, but that time does none of the program's own work.",
        remedy="Follow the likely cause in the message. To see the calls, run a short case under strace -cf or perf.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        usage = evidence.usage
        cpu = usage.overall.cpu if usage else None
        if usage is None or cpu is None or cpu.system is None or not self._fires(cpu):
            return None
        events = usage.overall.events or Events()
        share = min((events.system_ms or 0) / (cpu.cpu_ms or 1), 1)
        steps = [step_id for step_id, step in usage.steps if self._fires(step)]
        where = f", above all in step {steps[0]}" if steps and len(usage.steps) > 1 else ""
        return Verdict(
            f"The kernel took {percent(share)} of the job's CPU time{where}: the weights of "
            f"{counted(cpu.system.intervals, 'interval')} sum to {exact_percent(cpu.system.score)} of their number. "
            + _likely_cause(events, cpu.watched_ms),
            stake_share=share,
            nodes=tuple(node.name for node in usage.nodes if self._fires(node.activity.cpu)),
        )

    def _fires(self, cpu: CpuActivity | None) -> bool:
        return cpu is not None and cpu.system is not None and cpu.system.score >= self.min_score


def _likely_cause(events: Events, watched_ms: int) -> str:
    """What there was enough of to explain the system time."""
    system_s = (events.system_ms or 0) / 1000
    if not system_s or events.minor_faults is None:
        return "Page faults were not recorded, so the cause is unknown."
    watched_s = watched_ms / 1000
    moved_bytes = (events.read_bytes or 0) + (events.write_bytes or 0)
    if (major_faults := events.major_faults or 0) >= _MAJOR_FAULTS * system_s:
        return (
            f"The likely cause is paging, with {number(major_faults / watched_s)} major page faults a second. Ask for "
            "more memory, or read mapped files in order."
        )
    if moved_bytes >= _MOVED_BYTES * system_s or (events.io_wait_ms or 0) >= _IO_WAIT_SHARE * watched_ms:
        return (
            f"The likely cause is I/O, at {size(moved_bytes / watched_s)} a second. Read and write in larger pieces, "
            "and keep scratch files on the node's own disk."
        )
    if events.minor_faults >= _MINOR_FAULTS * system_s:
        return (
            f"The likely cause is allocator churn, with {number(events.minor_faults / watched_s)} minor page faults a "
            f"second. With glibc, export {MALLOC_VARIABLES} in the script. They cost memory, since what "
            "is freed is then kept."
        )
    return (
        "There were few page faults and little disk I/O, so the likely cause is system calls: polling, locks, or "
        "small reads and writes on a network file system."
    )
