"""One user's report on one period: the changes that are worth their time, those they made, and three analyses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import tzinfo
from heapq import nlargest

from msgspec import Struct

from joulebook.analyzer.families import Family, Problem, Tally, families, tally
from joulebook.analyzer.footprint import Footprint, add, fold_arrays
from joulebook.analyzer.gains import ANSWERED_BY, KILLS, add_gains
from joulebook.core import quantities as show
from joulebook.core.grouping import gathered
from joulebook.core.results import EASIEST_FIRST, Explanation, JobReport, Report, Suggestion
from joulebook.core.settings import Settings
from joulebook.core.units import J_PER_KWH, known_sum
from joulebook.core.usage import SystemTime
from joulebook.reports.mail import records
from joulebook.reports.mail.records import Period, footprint_in, period_before, ran_in, short_date
from joulebook.reports.table import Row, Table
from joulebook.reports.usage import usage_tables

_MAX_EVIDENCE = 2
_TOP_FIXES = 3
_LARGEST_NAMES = 5
_LATEST_ROWS = 6
_MAX_HISTORIES = 2
_MAX_DETAIL_ROWS = 8


class ActiveFamily(Struct, frozen=True):
    family: Family  # with its earlier runs too
    runs: list[JobReport]  # those of the period


def active_families(jobs: Sequence[JobReport], period: Period, settings: Settings) -> list[ActiveFamily]:
    found = (ActiveFamily(family, ran_in(family.runs, period)) for family in families(jobs, settings))
    return [one for one in found if one.runs]


def worthwhile_fixes(
    active: Iterable[ActiveFamily], report: Report, settings: Settings, count: int
) -> list[records.Fix]:
    """Those that would gain most, leaving out any with less at stake than the floor."""
    floor_j = settings.mail.floor_kwh * J_PER_KWH
    fixes = (_fix(one.family, standing, report.explanations) for one in active if (standing := _standing(one)))
    return best_fixes((fix for fix in fixes if fix.at_stake_j and fix.at_stake_j >= floor_j), count)


def best_fixes(fixes: Iterable[records.Fix], count: int) -> list[records.Fix]:
    return nlargest(count, fixes, key=lambda fix: fix.gains.rank)


def fixed_problems(active: Iterable[ActiveFamily], report: Report, news_since_s: float) -> list[records.Fixed]:
    """One for each family: the fixed problem that had the most at stake."""
    found = []
    for one in active:
        if news := [own for own in one.family.problems if own.fixed and (own.since_s or 0) >= news_since_s]:
            title = report.explanations[news[0].rule].title
            found.append(records.Fixed(records.family_name(one.family.latest), title, news[0].clean_runs))
    return found


def period_problems(runs: Iterable[JobReport], explanations: Mapping[str, Explanation]) -> list[records.PeriodProblem]:
    """The easiest to fix first, and of those the one with the most at stake."""
    hits = gathered((finding.rule, (entry, finding)) for entry in runs for finding in entry.findings)
    found = []
    for rule, own in hits.items():
        entry, worst = max(own, key=lambda hit: hit[1].at_stake_j or 0)
        found.append(
            records.PeriodProblem(
                rule=rule,
                explanation=explanations[rule],
                jobs=len(own),
                at_stake_j=known_sum(finding.at_stake_j for _, finding in own),
                example=f"{records.job_name(entry.job)}: {_sentence(entry.job.id, worst.message)}",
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


def _fix(family: Family, standing: Sequence[Problem], explanations: Mapping[str, Explanation]) -> records.Fix:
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
    return records.Fix(
        user=family.key.user,
        name=records.family_name(family.latest),
        runs=family.total.jobs,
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
    return records.clipped(
        f"Job {records.clipped(job_id)}{':' * (rest == message)} {rest}", records.MAX_SENTENCE_CHARACTERS
    )


class _Metric(Struct, frozen=True):
    title: str
    meaning: str
    text: Callable[[Sequence[JobReport], Tally], str]  # of one job, or of an array's tasks
    in_history: bool = False  # it needs the tally alone


class _Subject(Struct, frozen=True):
    key: str
    title: str
    concerns: Callable[[JobReport], object]
    metrics: tuple[_Metric, ...]
    tables: tuple[str, ...]  # of `usage_tables`


def _time_used(runs: Sequence[JobReport], _: Tally) -> str:
    shares = [(run.job.elapsed_s or 0) / run.job.time_limit_s for run in runs if run.job.time_limit_s]
    return show.percent(max(shares, default=None))


def _at_zero(runs: Sequence[JobReport], _: Tally) -> str:
    gpus = [gpu for run in runs if run.job.usage for _, gpu in run.job.usage.devices()]
    return show.share(sum(gpu.zero_ms for gpu in gpus), sum(gpu.watched_ms for gpu in gpus))


def _system_time(run: JobReport) -> SystemTime | None:
    cpu = run.job.usage.overall.cpu if run.job.usage else None
    return cpu.system if cpu else None


def _score(runs: Sequence[JobReport], _: Tally) -> str:
    found = [system for run in runs if (system := _system_time(run))]
    return show.share(sum(system.weight for system in found), sum(system.intervals for system in found))


def _system_share(runs: Sequence[JobReport], _: Tally) -> str:
    jobs = [run.job for run in runs if run.job.system_time_s is not None]
    return show.share(sum(job.system_time_s or 0 for job in jobs), sum(job.cpu_time_s or 0 for job in jobs))


_ENERGY = _Metric("Energy", "what the whole job drew", lambda _, total: show.energy(total.energy_j), True)
_CPU = _Metric("CPU", "CPU time used, of that held", lambda _, total: show.percent(total.cpu_efficiency), True)
_RESOURCES = (
    _CPU,
    _Metric("Memory", "the peak, of the request", lambda _, total: show.percent(total.memory_efficiency), True),
    _Metric("Time", "the time run, of the limit", _time_used),
    _ENERGY,
)
_GPUS = (
    _Metric("GPU-h", "hours of GPU held", lambda _, total: show.number(total.gpu_hours), True),
    _Metric(
        "Use",
        "mean utilisation of the GPUs, or their peak if unsampled",
        lambda _, total: show.percent(total.gpu_utilization),
        True,
    ),
    _Metric("At zero", "the share of samples in which a GPU did nothing", _at_zero),
    _ENERGY,
)
_SYSTEM = (
    _Metric("System", "the share of CPU time spent in the kernel, not in your code", _system_share),
    _Metric("Score", "how often and how far that was high; from 100% it is a problem", _score),
    _ENERGY,
)
_SUBJECTS = (
    _Subject("resources", "Resource usage", lambda run: True, _RESOURCES, ("cores_in_use",)),
    _Subject("gpus", "GPU usage", lambda run: run.job.gpus, _GPUS, ("gpu_use",)),
    _Subject("system", "System time", _system_time, _SYSTEM, ("system_time",)),
)


def user_report(
    user: str, period: Period, report: Report, settings: Settings, news: Sequence[str] = ()
) -> records.UserReport:
    """`report` has the user's advised jobs, back to `history_since_s`."""
    jobs = [entry for entry in report.jobs if entry.job.user == user]
    before = period_before(period, settings.zone)
    active = active_families(jobs, period, settings)
    by_name = gathered((records.job_name(one.family.latest), run) for one in active for run in one.runs)
    named = [(name, footprint_in(runs, period)) for name, runs in by_name.items()]
    named.sort(key=lambda pair: -(pair[1].energy_j or 0))
    return records.UserReport(
        user=user,
        period=period,
        sums=footprint_in(jobs, period),
        before=footprint_in(jobs, before),
        fixes=tuple(worthwhile_fixes(active, report, settings, _TOP_FIXES)),
        # It takes a few clean runs to call a problem fixed, and the first may have been in the period before.
        fixed=tuple(fixed_problems(active, report, before.since_s)[:_TOP_FIXES]),
        largest=first_and_rest(named, _LARGEST_NAMES),
        analyses=_analyses(active, report, settings.zone),
        news=tuple(news),
        carbon_source=report.carbon_source,
    )


def first_and_rest(named: Sequence[tuple[str, Footprint]], count: int) -> tuple[tuple[str, Footprint], ...]:
    if len(named) <= count + 1:
        return tuple(named)
    return (*named[:count], (f"{len(named) - count:,} others", add(sums for _, sums in named[count:])))


def _analysis_key(rule: str) -> str:
    return "gpus" if rule.startswith("gpu-") else "system" if rule == "system-time" else "resources"


def _analyses(active: Sequence[ActiveFamily], report: Report, zone: tzinfo) -> tuple[records.Analysis, ...]:
    """Those that concern one of the period's jobs."""
    runs = [run for one in active for run in one.runs]
    problems = period_problems(runs, report.explanations)
    found = []
    for subject in _SUBJECTS:
        if own := [run for run in runs if subject.concerns(run) or _stake_j(subject, run) is not None]:
            found.append(
                records.Analysis(
                    key=subject.key,
                    title=subject.title,
                    metrics=tuple((metric.title, metric.meaning) for metric in subject.metrics),
                    problems=tuple(problem for problem in problems if _analysis_key(problem.rule) == subject.key),
                    latest=_latest(subject, own, zone),
                    closer_look=_closer_look(subject, own),
                    histories=_histories(subject, active, report, zone),
                )
            )
    return tuple(found)


def _rules(subject: _Subject, total: Tally) -> tuple[str, ...]:
    return tuple(rule for rule in total.rules if _analysis_key(rule) == subject.key)


def _stake_j(subject: _Subject, run: JobReport) -> float | None:
    return max((one.at_stake_j or 0 for one in run.findings if _analysis_key(one.rule) == subject.key), default=None)


def _latest(subject: _Subject, runs: Sequence[JobReport], zone: tzinfo) -> Table:
    shown = nlargest(_LATEST_ROWS, fold_arrays(runs), key=lambda tasks: max(run.job.start_s or 0 for run in tasks))
    rows = []
    for tasks in shown:
        job, total = tasks[0].job, tally(tasks)
        job_id = job.array_id if len(tasks) > 1 and job.array_id else job.id
        if len(tasks) > 1:
            state = f"{len(tasks):,} tasks" + (f", {total.failed_jobs:,} failed" if total.failed_jobs else "")
        else:
            state = "" if job.state == "COMPLETED" else records.clipped(job.state or "").lower().replace("_", " ")
        note = ", ".join(filter(None, (records.clipped(job_id), short_date(total.first_s, zone), state)))
        cells = (records.job_name(job), *(metric.text(tasks, total) for metric in subject.metrics))
        last = max(tasks, key=lambda run: run.job.start_s or 0).job
        rows.append(Row(cells, note, _rules(subject, total), job_id, last.id, last.cluster))
    title = "Latest jobs" if sum(map(len, shown)) == len(runs) else f"The latest of {len(runs):,} jobs"
    return Table(title, ("Job", *(metric.title for metric in subject.metrics)), tuple(rows))


def _closer_look(subject: _Subject, runs: Sequence[JobReport]) -> tuple[Table, ...]:
    sampled = [run for run in runs if run.job.usage and _stake_j(subject, run)]
    if not sampled:
        return ()
    worst = max(sampled, key=lambda run: _stake_j(subject, run) or 0)
    tables = []
    for table in (table for table in usage_tables(worst) if table.key in subject.tables):
        # Further labels go under the first, which leaves a phone room for the figures.
        columns = table.columns
        first, *labels = (at for at, column in enumerate(columns) if not column.is_figure)
        kept = [first, *(at for at, column in enumerate(columns) if column.is_figure and not column.optional)]
        rows = []
        for row in sorted(table.rows, key=lambda row: not row.rules)[:_MAX_DETAIL_ROWS]:
            texts = list(map(records.clipped, row.cells))
            rows.append(Row(tuple(texts[at] for at in kept), ", ".join(texts[at] for at in labels), row.rules))
        more = f"{len(table.rows) - len(rows):,} more rows are left out." if table.rows[len(rows) :] else table.remark
        tables.append(
            Table(
                f"{table.title}: {records.job_name(worst.job)}, job {records.clipped(worst.job.id)}",
                tuple(columns[at].title for at in kept),
                tuple(rows),
                f"{table.explanation} {more or ''}".rstrip(),
            )
        )
    return tuple(tables)


def _histories(subject: _Subject, active: Sequence[ActiveFamily], report: Report, zone: tzinfo) -> tuple[Table, ...]:
    metrics = [metric for metric in subject.metrics if metric.in_history]
    stories = [
        (one.family, own)
        for one in active
        if len(one.family.history) > 1
        and (own := [problem for problem in one.family.problems if _analysis_key(problem.rule) == subject.key])
    ]
    tables = []
    for family, own in nlargest(
        _MAX_HISTORIES, stories, key=lambda story: max(one.at_stake_j or 0 for one in story[1])
    ):
        sentences = [
            f"{report.explanations[problem.rule].title}: "
            + (
                f"fixed since {short_date(problem.since_s, zone)}."
                if problem.fixed
                else f"{problem.runs:,} of {family.total.jobs:,} runs."
            )
            for problem in own
        ]
        rows = tuple(
            Row(
                (short_date(stretch.first_s, zone), f"{stretch.jobs:,}", *(one.text((), stretch) for one in metrics)),
                rules=_rules(subject, stretch),
            )
            for stretch in family.history
        )
        headers = ("From", "Runs", *(metric.title for metric in metrics))
        tables.append(Table(f"History of {records.family_name(family.latest)}", headers, rows, " ".join(sentences)))
    return tuple(tables)
