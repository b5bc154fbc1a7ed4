"""Looks at each user's repeated work as a whole: its history, and the problems that stand or were fixed."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import asdict

from joulebook.analyzer.advice.judging import Rulebook, load_rulebook, traits_of
from joulebook.analyzer.efficiency import gpu_efficiency
from joulebook.analyzer.footprint import Totals, time_span_s, total
from joulebook.core.grouping import gathered
from joulebook.core.jobs import Job
from joulebook.core.results import FamilyKey, Finding, JobReport, Suggestion, family_key, in_families
from joulebook.core.settings import Settings
from joulebook.core.units import known_sum

HISTORY_ROWS = 6

_Hits = list[tuple[int, Finding]]  # with the position of the run


class Tally(Totals, frozen=True, gc=False, kw_only=True):
    """Some runs of a family, added up."""

    first_s: float | None  # the first start
    gpu_utilization: float | None  # weighted by the GPUs that each run held, and for how long
    rules: tuple[str, ...]  # those that found something


class Problem(Struct, frozen=True, gc=False, kw_only=True):
    """One rule's findings across a family."""

    rule: str
    message: str  # of the last run that had it
    job_id: str  # that run
    runs: int  # how many had it
    clean_runs: int  # later ones that could have had it and did not
    fixed: bool
    since_s: float | None  # when the first clean run started if it is fixed, else the first run that had it
    at_stake_j: float | None  # over the runs that had it


class Family(Struct, frozen=True, kw_only=True):
    key: FamilyKey
    runs: Sequence[JobReport]  # in the order of their submission
    total: Tally
    history: tuple[Tally, ...]  # a few stretches of consecutive runs, the oldest first
    problems: tuple[Problem, ...]  # those that stand first, then by the energy at stake

    @property
    def latest(self) -> Job:
        return self.runs[-1].job

    @property
    def suggestion(self) -> Suggestion | None:
        """All its runs have the same, but one with no finding has it only if it changes the request."""
        return next((run.suggestion for run in self.runs if run.suggestion), None)


def families(reports: Iterable[JobReport], settings: Settings) -> list[Family]:
    """With the most energy first. A job that never ran is in none."""
    rulebook = load_rulebook(settings)
    found = []
    for runs in in_families(report for report in reports if _ran(report.job)):
        whole = tally(runs)
        found.append(
            Family(
                key=family_key(next((run.job for run in runs if run.job.script), runs[0].job)),
                runs=runs,
                total=whole,
                history=_history(runs) if len(runs) > 1 else (whole,),
                problems=problems(runs, rulebook, rulebook.enough.runs),
            )
        )
    return sorted(found, key=lambda family: -(family.total.energy_j or 0))


def tally(runs: Sequence[JobReport]) -> Tally:
    first_s, _ = time_span_s(runs) or (None, None)
    return Tally(
        **asdict(total(runs)),
        first_s=first_s,
        gpu_utilization=_gpu_utilization(runs),
        rules=tuple(dict.fromkeys(finding.rule for run in runs for finding in run.findings)),
    )


def _history(runs: Sequence[JobReport]) -> tuple[Tally, ...]:
    """A row for each run, or for equal stretches of them where there are too many."""
    rows = min(len(runs), HISTORY_ROWS)
    edges = [len(runs) * row // rows for row in range(rows + 1)]
    return tuple(tally(runs[start:end]) for start, end in pairwise(edges))


def _gpu_utilization(runs: Sequence[JobReport]) -> float | None:
    held_s = used_s = 0.0
    for run in runs:
        job = run.job
        if job.gpus and job.elapsed_s and (utilization := gpu_efficiency(job)) is not None:
            held_s += job.gpus * job.elapsed_s
            used_s += job.gpus * job.elapsed_s * utilization
    return used_s / held_s if held_s else None


def _may_be_hidden(rule: str, run: JobReport, rulebook: Rulebook) -> bool:
    """Whether another of the run's findings would stand in this rule's place."""
    rules = rulebook.rules_in(run.job.partition)
    own = traits_of(rules.get(rule))
    return any(
        rule in other.hides or rule in other.replaces or (other.keeps_cpus and own.stake == "cpus")
        for other in (traits_of(rules.get(finding.rule)) for finding in run.findings)
    )


def problems(runs: Sequence[JobReport], rulebook: Rulebook, min_runs: int) -> tuple[Problem, ...]:
    """`runs` are in the order of their submission."""
    hits = gathered((finding.rule, (index, finding)) for index, run in enumerate(runs) for finding in run.findings)
    found = [_problem(runs, own, rulebook, min_runs) for own in hits.values()]
    return tuple(sorted(found, key=lambda problem: (problem.fixed, -(problem.at_stake_j or 0))))


def _problem(runs: Sequence[JobReport], hits: _Hits, rulebook: Rulebook, min_runs: int) -> Problem:
    last_at, finding = hits[-1]
    last = runs[last_at]
    affected = [runs[index] for index, _ in hits]
    shortest_s = min(rulebook.min_elapsed_s, *(run.job.elapsed_s or 0 for run in affected))

    def could_have_had_it(run: JobReport) -> bool:
        job = run.job
        return (
            job.state == "COMPLETED"
            and (job.elapsed_s or 0) >= shortest_s
            and _shows_as_much(run, last)
            and not _may_be_hidden(finding.rule, run, rulebook)
        )

    # The rest of a sweep that was already queued is no fix.
    seen_s = last.job.end_s or last.job.start_s or 0
    clean = [
        run
        for run in runs[last_at + 1 :]
        if could_have_had_it(run) and (run.job.submit_s or run.job.start_s or seen_s) >= seen_s
    ]
    # A problem that comes and goes has to stay away for longer than it ever did.
    longest_lull = max(
        (sum(map(could_have_had_it, runs[before + 1 : after])) for (before, _), (after, _) in pairwise(hits)), default=0
    )
    fixed = len(clean) >= min_runs and len(clean) > longest_lull
    return Problem(
        rule=finding.rule,
        message=finding.message,
        job_id=last.job.id,
        runs=len({index for index, _ in hits}),
        clean_runs=len(clean),
        fixed=fixed,
        since_s=(clean if fixed else affected)[0].job.start_s,
        at_stake_j=known_sum(finding.at_stake_j for _, finding in hits),
    )


def _shows_as_much(run: JobReport, affected: JobReport) -> bool:
    """A finding that is absent because the use was not recorded proves nothing, whichever rule it came from."""
    job, other = run.job, affected.job
    return (
        (run.cpu_efficiency is not None or affected.cpu_efficiency is None)
        and (bool(job.peak_memory_bytes) or not other.peak_memory_bytes)
        and (job.gpu_utilization is not None or job.gpus == 0 or other.gpu_utilization is None)
        and (bool(job.sampled_share) or not other.sampled_share)
    )


def _ran(job: Job) -> bool:
    return bool(job.elapsed_s or (job.elapsed_s == 0 and job.start_s is not None and job.node_list))
