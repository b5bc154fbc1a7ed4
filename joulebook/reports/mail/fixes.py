"""Picks the changes that are worth a reader's time, and the ones that they have made."""

from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest

from msgspec import Struct

from joulebook.analyzer.families import families
from joulebook.analyzer.gains import ANSWERED_BY, KILLS, add_gains
from joulebook.core.families import Family, Problem
from joulebook.core.grouping import gathered
from joulebook.core.results import EASIEST_FIRST, Explanation, JobReport, Report, Suggestion
from joulebook.core.settings import Settings
from joulebook.core.units import J_PER_KWH, known_sum
from joulebook.reports.mail.periods import Period, ran_in
from joulebook.reports.mail.records import (
    MAX_SENTENCE_CHARACTERS,
    Fix,
    Fixed,
    PeriodProblem,
    clipped,
    family_name,
    job_name,
)

_MAX_EVIDENCE = 2


class ActiveFamily(Struct, frozen=True):
    family: Family  # with its earlier runs too
    runs: list[JobReport]  # those of the period


def active_families(jobs: Sequence[JobReport], period: Period, settings: Settings) -> list[ActiveFamily]:
    found = (ActiveFamily(family, ran_in(family.runs, period)) for family in families(jobs, settings))
    return [one for one in found if one.runs]


def worthwhile_fixes(active: Iterable[ActiveFamily], report: Report, settings: Settings, count: int) -> list[Fix]:
    """Those that would gain most, leaving out any with less at stake than the floor."""
    floor_j = settings.mail.floor_kwh * J_PER_KWH
    fixes = (_fix(one.family, standing, report.explanations) for one in active if (standing := _standing(one)))
    return best_fixes((fix for fix in fixes if fix.at_stake_j and fix.at_stake_j >= floor_j), count)


def best_fixes(fixes: Iterable[Fix], count: int) -> list[Fix]:
    return nlargest(count, fixes, key=lambda fix: fix.gains.rank)


def fixed_problems(active: Iterable[ActiveFamily], report: Report, news_since_s: float) -> list[Fixed]:
    """One for each family: the fixed problem that had the most at stake."""
    found = []
    for one in active:
        if news := [own for own in one.family.problems if own.fixed and (own.since_s or 0) >= news_since_s]:
            title = report.explanations[news[0].rule].title
            found.append(Fixed(family_name(one.family.latest), title, news[0].clean_runs))
    return found


def period_problems(runs: Iterable[JobReport], explanations: Mapping[str, Explanation]) -> list[PeriodProblem]:
    """The easiest to fix first, and of those the one with the most at stake."""
    hits = gathered((finding.rule, (entry, finding)) for entry in runs for finding in entry.findings)
    found = []
    for rule, own in hits.items():
        entry, worst = max(own, key=lambda hit: hit[1].at_stake_j or 0)
        found.append(
            PeriodProblem(
                rule=rule,
                explanation=explanations[rule],
                jobs=len(own),
                at_stake_j=known_sum(finding.at_stake_j for _, finding in own),
                example=f"{job_name(entry.job)}: {_sentence(entry.job.id, worst.message)}",
            )
        )
    return sorted(found, key=lambda one: (EASIEST_FIRST.index(one.explanation.effort), -(one.at_stake_j or 0)))


def _standing(active: ActiveFamily) -> list[Problem]:
    """The problems that the period's runs had, less those that the user has since acted on."""
    family = active.family
    last_hits = {(finding.rule, run.job.id): run.job for run in active.runs for finding in run.findings}
    moot = {KILLS[rule] for rule in family.total.rules if rule in KILLS}
    return [
        problem
        for problem in family.problems
        if (job := last_hits.get((problem.rule, problem.job_id)))
        and not problem.fixed
        and problem.rule not in moot
        and not (problem.clean_runs and job.held_request != family.latest.held_request)
    ]


def _fix(family: Family, standing: Sequence[Problem], explanations: Mapping[str, Explanation]) -> Fix:
    rules = {problem.rule for problem in standing}
    hits = [(run, finding) for run in family.runs for finding in run.findings if finding.rule in rules]
    ranks = {rule: add_gains(finding for _, finding in hits if finding.rule == rule).rank for rule in rules}
    first, *others = sorted(standing, key=lambda problem: ranks[problem.rule], reverse=True)
    # A kill is always shown, since it is why the flags ask for more.
    shown = [first, *sorted(others, key=lambda problem: problem.rule not in KILLS)][:_MAX_EVIDENCE]
    own_remedies = {finding.rule: finding.remedy for _, finding in hits}
    suggestion = family.suggestion or Suggestion()
    is_answered = first.rule in ANSWERED_BY and getattr(suggestion, ANSWERED_BY[first.rule]) is not None
    remedies = [
        own_remedies[one.rule] or explanations[one.rule].remedy
        for one in shown
        if own_remedies[one.rule]
        or one.rule not in ANSWERED_BY
        or one.rule in KILLS
        or (one is first and not is_answered)
    ]
    gains = add_gains(finding for _, finding in hits)
    # Each run saves the same share of its CO₂e as of its energy, so its own PUE and hours count.
    co2e_g = known_sum(
        run.co2e_g * finding.saved_j / run.energy.total_j
        for run, finding in hits
        if finding.saved_j and run.co2e_g and run.energy
    )
    return Fix(
        user=family.key.user,
        name=family_name(family.latest),
        runs=family.total.runs,
        first_s=family.total.first_s,
        title=explanations[first.rule].title,
        rule=first.rule,
        job_id=first.job_id,
        cluster=family.key.cluster,
        evidence=tuple(_sentence(one.job_id, one.message) for one in shown),
        remedy=" ".join(filter(None, (*remedies, suggestion.words))) or None,
        flags=suggestion.flags,
        grounds=suggestion.note,
        saving_j=gains.saved_j or None,
        saving_co2e_g=co2e_g,
        at_stake_j=max(gains.at_stake_j, gains.saved_j + gains.freed_j),
        gains=gains,
    )


def _sentence(job_id: str, message: str) -> str:
    rest = message.removeprefix("The job ")
    return clipped(f"Job {clipped(job_id)}{':' * (rest == message)} {rest}", MAX_SENTENCE_CHARACTERS)
