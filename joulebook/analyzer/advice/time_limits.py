"""Learns how long work takes, one run at a time, so that a back-test can ask at any moment of the past."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from joulebook.analyzer.advice.rulebook import Rulebook
from joulebook.analyzer.rules.thresholds import whole
from joulebook.analyzer.rules.time_limit_overestimate import TimeLimitOverestimate
from joulebook.core.jobs import Job
from joulebook.core.units import HOUR_S

_SIMILAR = attrgetter("cluster", "user", "account", "script", "partition", "nodes", "cpus", "gpus", "time_limit_s")
Size = tuple[int | None, float | None, float]


class ShorterLimit(NamedTuple):
    time_limit_s: int
    similar_runs: int  # 0 where the family's own runs were enough


class Lengths(Struct, gc=False):
    completed: int = 0
    completed_long: int = 0
    longest_s: float = 0
    timed_out: bool = False
    sizes: set[Size] = set()  # of the completed ones

    def learn(self, job: Job, min_elapsed_s: float) -> None:
        """A run that failed shows only that the work takes at least so long."""
        elapsed_s = job.elapsed_s or 0
        self.longest_s = max(self.longest_s, elapsed_s)
        self.timed_out |= job.state == "TIMEOUT"
        summary = job.step_summary
        # A later attempt may have begun at a checkpoint.
        if (
            job.state == "COMPLETED"
            and not job.attempt
            and not (summary and (summary.has_failed or summary.killed_share))
        ):
            self.completed += 1
            self.completed_long += elapsed_s >= min_elapsed_s
            self.sizes.add(size_of(job))


def size_of(job: Job) -> Size:
    return job.nodes, job.cpus, job.gpus or 0


def similarity(job: Job) -> Hashable:
    """Many sweeps give each run a name of its own, but keep the script and the request."""
    return _SIMILAR(job)


def overestimate_rule(job: Job, own: Lengths, rulebook: Rulebook) -> TimeLimitOverestimate | None:
    """The rule, if it finds the job's limit too long for its family's runs."""
    rule = rulebook.rules_in(job.partition).get("time-limit-overestimate")
    if isinstance(rule, TimeLimitOverestimate) and not own.timed_out and rule.is_far_below(own.longest_s, job):
        return rule
    return None


def shorter_limit(
    job: Job, own: Lengths, similar: Callable[[Job], Lengths | None], rulebook: Rulebook, slowdown: float = 1
) -> ShorterLimit | None:
    """A limit below the job's own. It reads only what is known at submission. `slowdown` is that of another cut."""
    rule, enough = overestimate_rule(job, own, rulebook), rulebook.enough
    if rule is None or any(nodes != job.nodes for nodes, _, _ in own.sizes):
        return None
    longest_s, similar_runs = own.longest_s, 0
    if size_of(job) not in own.sizes or (own.completed_long < enough.runs and own.completed < enough.short_runs):
        others = similar(job)
        if others is None or others.completed < enough.similar_runs or others.timed_out:
            return None
        longest_s, similar_runs = max(longest_s, others.longest_s), others.completed
    limit_s = time_request(longest_s * slowdown * rule.headroom)
    return ShorterLimit(limit_s, similar_runs) if limit_s < (job.time_limit_s or 0) else None


def time_request(needed_s: float) -> int:
    """A limit that a person would type."""
    step_s = HOUR_S if needed_s > 4 * HOUR_S else HOUR_S // 4
    return (whole(needed_s / step_s) or 1) * step_s
