"""What a family's suggestion rests on: its runs, the request that is to change, and what the partition offers."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from joulebook.analyzer.advice.judging import Rulebook
from joulebook.analyzer.fleet import Fleet, Partition
from joulebook.analyzer.needs import Bounds, cores_seen, memory_seen, node_memory_bytes, ranks_of, reached_its_end
from joulebook.analyzer.rules.evidence import ONE_CORE
from joulebook.core.jobs import Job, Request, StepSummary
from joulebook.core.results import JobReport, in_order_of_submission

AnyRule = TypeVar("AnyRule")
Seen = Callable[[JobReport], Bounds]
# The longest limit with which a job of this one's user and account has started in its partition.
Granted = Callable[[Job], float]

# The same work can take this much longer on another day. A run that is longer still is other work.
SLOW_DAY = 1.25
# Slurm polls a job every 30 s by default, so it knows little of a shorter run than this.
POLLED_S = 60
# A run agrees with the neediest if it needs this share of that one's.
_AGREEING = 0.75
_NO_REQUEST, _NO_PARTITION = Request(), Partition()


class Need(NamedTuple):
    """Of the family's neediest run."""

    least: float
    most: float
    doubt: float  # 1 where it rests on one run, and 0 where enough agree


def latest_run(runs: Sequence[JobReport]) -> JobReport | None:
    """The run whose request a suggestion replaces: of those that ran and have ended, the last to be submitted."""
    ended = [run for run in runs if run.job.elapsed_s and run.job.finished]
    return max(ended, key=in_order_of_submission) if len(ended) > 1 else ended[0] if ended else None


class Basis:
    """It also gathers the sentences that say why something is left as it is."""

    def __init__(
        self,
        runs: Sequence[JobReport],
        latest: JobReport,
        rulebook: Rulebook,
        fleet: Fleet,
        script: Request | None,
        granted: Granted,
    ) -> None:
        """`script` is the request's form as the job's script shows it, which says more than the record."""
        self._granted = granted
        self.is_time_in_doubt = False  # A cut needs a longer limit than the partition is known to allow.
        self.job = job = latest.job
        self.ended = [run for run in runs if run.job.elapsed_s and run.job.finished]
        self.running = [run for run in runs if run.job.elapsed_s and not run.job.finished]
        self.whole = [run for run in self.ended if reached_its_end(run)]
        if all(run.ending == "continued" for run in self.whole):
            self.whole = []  # The chain has yet to come to its last part.
        self.longest_whole_s = max([run.job.elapsed_s or 0 for run in self.whole], default=0)
        self.threads_per_core, self.nodes = latest.threads_per_core, job.nodes or 1
        self.rulebook, self.rules, self.fleet = rulebook, rulebook.rules_in(job.partition), fleet.of(job.cluster)
        self.partition = self.fleet.partitions.get(job.partition or "", _NO_PARTITION)
        self.has_script = script is not None
        self.request = recorded = job.request or _NO_REQUEST
        if recorded.memory_per is None and len(self.ended) > 1:
            alike = (run.job.request for run in self.ended if run.job.memory_bytes == job.memory_bytes)
            if memory_per := next((one.memory_per for one in alike if one and one.memory_per), None):
                self.request = recorded = replace(recorded, memory_per=memory_per)
        if script is not None:
            cpus = recorded.cpus or (script.cpus if script.exclusive else None)
            # The record leaves out what was asked for by the GPU or by the node.
            cpus = None if script.cpus == job.cpus else cpus
            self.request = replace(script, cpus=cpus, memory_per=script.memory_per or recorded.memory_per)
        if self.request is not (job.request or _NO_REQUEST):
            self.job = replace(job, request=self.request)
        self.asked_cpus = self.request.cpus or job.cpus or 0
        # A request counts cores where the job was given all their threads beside.
        counts_cores = self.asked_cpus * self.threads_per_core == job.cpus
        self.cpus_per_core = 1 if counts_cores else self.threads_per_core
        self.was_given_more = not counts_cores and self.asked_cpus < (job.cpus or 0)
        self.ranks = self._common_ranks()
        self.notes: list[str] = []

    def say(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def rule(self, name: str, kind: type[AnyRule]) -> AnyRule | None:
        """None where the site has turned it off."""
        rule = self.rules.get(name)
        return rule if isinstance(rule, kind) else None

    def longest_granted_s(self) -> float:
        return max(self._granted(self.job), self.job.time_limit_s or 0)

    def summaries(self) -> list[StepSummary]:
        return [run.job.step_summary for run in self.ended if run.job.step_summary]

    def need(self, seen: Seen, what: str) -> Need | None:
        """None, with a sentence, where it has no upper bound."""
        if obstacle := self.obstacle_to_cuts():
            self.say(obstacle)
            return None
        least = most = 0.0
        measured: list[tuple[Job, Bounds]] = []
        unknown: list[tuple[Job, Bounds]] = []
        for run in self.ended:
            bounds = seen(run)
            least, most = max(least, bounds.least), max(most, bounds.least, bounds.most or 0)
            if reached_its_end(run):
                (unknown if bounds.most is None else measured).append((run.job, bounds))
        longest_s = max([job.elapsed_s or 0 for job, _ in measured], default=0)
        for job, bounds in unknown:
            # A run that ended at once hides nothing. Nor does one like the others, from a listing without any use.
            is_bare = job.cpu_time_s is None and job.peak_memory_bytes is None and job.step_summary is None
            if (job.elapsed_s or 0) > (SLOW_DAY * longest_s if is_bare else min(longest_s / 10, POLLED_S)):
                self.say(
                    f"Job {job.id}'s need of {what} is unknown, because {bounds.why}. Samples from a collector, or "
                    "steps that srun starts and accounting measures, would allow a cut."
                )
                return None
        enough = self.rulebook.enough.runs
        agreeing = sum([(bounds.most or 0) >= _AGREEING * most for _, bounds in measured])
        return Need(least, most, min(max(enough - agreeing, 0) / max(enough - 1, 1), 1))

    def obstacle_to_cuts(self) -> str | None:
        """Why the runs that came to their end do not speak for the next one."""
        job = self.job
        if not self.whole:
            if job.state is None:
                return "The record does not say how the runs ended. A listing with State would allow a cut."
            if any(run.ending == "continued" for run in self.ended):
                return (
                    "The runs that timed out look like a chain of checkpoints, and a cut can follow once one has "
                    "completed. If they leave no checkpoint, ask for more time."
                )
            return "Nothing is cut until a run has completed with all its steps, because a later part may need more."
        if len(self.ended) == 1 and not self.running:
            return None
        if any(run.job.nodes != job.nodes for run in self.whole):
            return "The runs differ in nodes, so no cut fits them all. A job name for each size would allow one."
        for run in (*self.ended, *self.running):
            other = run.job
            if (other.elapsed_s or 0) > SLOW_DAY * self.longest_whole_s + POLLED_S and run.ending != "idled":
                return f"Job {other.id} has outlasted all that completed. A cut can follow once one like it completes."
            if not other.finished and other.held_request != job.held_request:
                return f"Job {other.id} is running with another request. A cut can follow once it has ended."
        if larger := next(filter(self._needs_more, self.whole), None):
            return (
                f"Job {larger.job.id} may have needed more than the latest run asked for, so no cut fits them all. "
                "A job name for each size would allow one."
            )
        for other in (run.job for run in self.whole):
            if (other.cpus or 0) >= (job.cpus or 0) and (other.memory_bytes or 0) >= (job.memory_bytes or 0):
                return None
        return f"Job {job.id} asked for more than any run that completed. A cut can follow once one like it does."

    def is_exceeded(self, seen: Seen, amount: float) -> bool:
        """A run that is under way moves no figure, or that would drift. But one that has used more stops a cut."""
        for run in self.running:
            if run.job.usage and seen(run).least > amount:
                self.say(f"Job {run.job.id} is running, and has used more than the others.")
                return True
        return False

    def is_settled(self, killed: Sequence[JobReport]) -> bool:
        """Enough runs have come to their end since these were killed."""
        last_s = max(run.job.end_s or inf for run in killed)
        later = sum((run.job.submit_s or run.job.start_s or 0) >= last_s for run in self.whole)
        return later >= self.rulebook.enough.runs

    def elsewhere(self, offer: Callable[[Partition], float], needed: float, show: Callable[[float], str]) -> str | None:
        """Names the partition that has enough, and the least to spare."""
        others = [(offer(one), name) for name, one in self.fleet.partitions.items() if name != self.job.partition]
        amount, name = min([pair for pair in others if pair[0] >= needed], default=(0, None))
        return name and f"The partition {name} allows {show(amount)}"

    def _needs_more(self, run: JobReport) -> bool:
        """Flags repeat parts of the latest request, which must then do for this run too."""
        job, other = self.job, run.job
        held_bytes, own_bytes = node_memory_bytes(job) or inf, node_memory_bytes(other) or 0
        if own_bytes > held_bytes and (memory_seen(run).most or inf) > held_bytes:
            return True
        if (other.cpus or 0) <= (job.cpus or inf):
            return False
        cores = cores_seen(run)
        return cores.most is None or cores.least > (job.cpus or 0) / self.threads_per_core * ONE_CORE

    def _common_ranks(self) -> int | None:
        counts = {ranks_of(run.job) for run in self.whole} or {ranks_of(self.job)}
        if self.has_script and self.request.tasks:
            return max(self.request.tasks, *(count or 0 for count in counts))
        ranks = counts.pop() if len(counts) == 1 else None
        return ranks if ranks and ranks >= (ranks_of(self.job) or 0) else None
