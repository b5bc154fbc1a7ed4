"""What a rule is. Register the class in the entry-point group `joulebook.rules`."""

from collections.abc import Callable
from typing import ClassVar, Literal, Protocol

from msgspec import Struct

from joulebook.analyzer.rules.evidence import Evidence
from joulebook.core.results import Explanation, JobReport, Severity

__all__ = ["MANY_STEPS", "MIN_REPEATS", "Evidence", "Needs", "Rule", "Stake", "Traits", "Verdict"]

# What a rule cannot do without. It is not asked about other jobs.
#   samples: `evidence.usage`. It is shown one run at a time.
#   gpus:    the job held some.
#   kills:   a run was killed for memory or time.
#   many:    several runs, or more than MANY_STEPS steps.
#   repeats: several runs. It is also shown MIN_REPEATS or more jobs of one name that failed in a row.
#   waste:   a run wasted more than the mail's floor, and no other finding accounts for that. It is shown that run.
Needs = Literal["samples", "gpus", "kills", "many", "repeats", "waste"]
MANY_STEPS = 10
MIN_REPEATS = 3

# The energy that a finding concerns: what idle CPUs or GPUs wasted, both, what unused memory blocked, or all of it.
Stake = Literal["cpus", "gpus", "waste", "memory", "energy"]


class Traits(Struct, frozen=True, kw_only=True):
    """How a rule stands to jobs and to other rules. A rule may have one as its class variable `traits`."""

    needs: Needs | None = None
    stake: Stake | None = None
    hides: tuple[str, ...] = ()  # rules whose finding and suggestion go where this one fires
    replaces: tuple[str, ...] = ()  # the same, but this one takes over their cut in GPUs
    keeps_cpus: bool = False  # no rule may cut CPUs where this one fires


class Verdict(Struct, frozen=True, gc=False):
    """What a rule found. It may say what to ask for instead, as totals over one job, which the advisor holds to what
    the job's family can have needed.
    """

    message: str
    cpus: int | None = None
    memory_bytes: int | None = None
    time_limit_s: int | None = None
    gpus: int | None = None
    run_lost: bool = False  # the job has to be run again, so its energy is at stake
    concerns: Callable[[JobReport], bool] | None = None  # which of an array's tasks get the finding; None for all
    stake_share: float = 1  # how much of its rule's stake
    nodes: tuple[str, ...] = ()  # the offending ones
    devices: tuple[str, ...] = ()  # the offending GPUs, by UUID
    remedy: str | None = None  # where the rule's own does not fit this job


class Rule(Protocol):
    """A rule is a msgspec Struct, whose fields are the keys of [rules.NAME]."""

    severity: ClassVar[Severity]
    explanation: ClassVar[Explanation]

    def judge(self, evidence: Evidence) -> Verdict | None:
        """None where the rule does not apply, or what it would need to know is unknown."""
