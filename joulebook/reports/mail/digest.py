"""The digest for administrators and coordinators. It is made of parts, to hold one user's jobs at a time."""

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from heapq import nlargest

from msgspec import Struct

from joulebook.analyzer.footprint import Footprint, add
from joulebook.core import quantities as show
from joulebook.core.accounts import ClusterAccount
from joulebook.core.grouping import gathered, grouped
from joulebook.core.jobs import Job, started_s
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.core.units import known_sum
from joulebook.reports.mail import records, user_report
from joulebook.reports.table import Row, Table

_FIXES = 5
_ROWS = 10


class HotGpu(Struct, frozen=True):
    """A GPU that reached the limit in one job. That is the site's to fix and not the user's, so it is no finding."""

    cluster: str | None
    node: str
    uuid: str
    model: str | None
    hottest_c: float


class Part(Struct, frozen=True, kw_only=True):
    """One user's jobs in one account, that started under one account tree."""

    user: str | None
    account: ClusterAccount
    started_s: float | None  # of one of them
    sums: Footprint
    before: Footprint
    fixes: list[records.Fix]
    problems: list[records.PeriodProblem]
    hot_gpus: list[HotGpu]


def digest_parts(
    user: str | None,
    period: records.Period,
    report: Report,
    settings: Settings,
    shared_names: Container[tuple[str | None, str | None]] = (),
    moves_s: Sequence[int] = (),
) -> list[Part]:
    """`shared_names` are the clusters and job names under which the user has ever run in more than one account.

    `moves_s` are the times at which the account tree changed.
    """

    def place(job: Job) -> tuple[ClusterAccount, int]:
        return (job.cluster, job.account), bisect_right(moves_s, started_s(job) or 0)

    # A family is sized on all its runs. One that spans accounts is left out, since a coordinator may not see them all.
    every = user_report.active_families(report.jobs, period, settings)
    active = [one for one in every if len({run.job.account for run in one.family.runs}) == 1]
    active = [one for one in active if not _goes_by(one.family.latest, shared_names)]
    parts = []
    for (account, era), jobs in grouped(report.jobs, lambda entry: place(entry.job)).items():
        runs = records.ran_in(jobs, period)
        own = [one for one in active if place(one.family.latest) == (account, era)]
        parts.append(
            Part(
                user=user,
                account=account,
                started_s=started_s(jobs[0].job),
                sums=records.footprint_in(runs, period),
                before=records.footprint_in(jobs, records.period_before(period, settings.zone)),
                fixes=user_report.worthwhile_fixes(own, report, settings, _FIXES),
                problems=user_report.period_problems(runs, report.explanations),
                hot_gpus=hot_gpus((run.job for run in runs), settings.mail.hot_gpu_c),
            )
        )
    return parts


def hot_gpus(jobs: Iterable[Job], limit_c: float) -> list[HotGpu]:
    """The hottest first."""
    found = [
        HotGpu(job.cluster, node, gpu.uuid, gpu.model, gpu.temperature_c.highest)
        for job in jobs
        for node, gpu in (job.usage.devices() if job.usage else ())
        if gpu.temperature_c and gpu.temperature_c.highest >= limit_c
    ]
    return sorted(found, key=lambda gpu: (-gpu.hottest_c, gpu.node, gpu.uuid))


def _goes_by(job: Job, names: Container[tuple[str | None, str | None]]) -> bool:
    return bool(job.name or job.script) and (job.cluster, job.name) in names


def digest(
    period: records.Period,
    parts: Sequence[Part],
    accounts: set[ClusterAccount] | None = None,
    remarks: Sequence[str] = (),
) -> records.Digest:
    """Of these accounts, or of the whole site."""
    own = [part for part in parts if accounts is None or _is_among(part.account, accounts)]
    active = [part for part in own if part.sums.jobs]
    users = _ranked(active, lambda part: part.user)
    sheets = [_problem_table(active), *([_hot_gpu_table(active)] if accounts is None else [])]
    return records.Digest(
        accounts=None if accounts is None else tuple(sorted({records.clipped(name or "") for _, name in accounts})),
        period=period,
        sums=add(part.sums for part in own),
        before=add(part.before for part in own),
        user_count=len({part.user for part in active} - {None}),
        users=user_report.first_and_rest(users, _ROWS),
        by_account=user_report.first_and_rest(_ranked(active, lambda part: part.account[1]), _ROWS),
        fixes=tuple(user_report.best_fixes((fix for part in own for fix in part.fixes), _FIXES)),
        sheets=tuple(sheet for sheet in sheets if sheet.rows),
        remarks=tuple(remarks),
    )


def _is_among(account: ClusterAccount, accounts: set[ClusterAccount]) -> bool:
    """A tree that names no cluster is the site's only one."""
    return account in accounts or (None, account[1]) in accounts


def _ranked(parts: Iterable[Part], name: Callable[[Part], str | None]) -> list[tuple[str, Footprint]]:
    by_name = gathered((name(part), part.sums) for part in parts)
    named = [(records.clipped(key or "(unknown)"), add(sums)) for key, sums in by_name.items()]
    return sorted(named, key=lambda pair: (-(pair[1].wasted_energy_j or 0), -(pair[1].energy_j or 0)))


def _problem_table(parts: Iterable[Part]) -> Table:
    by_rule = gathered((problem.rule, (part.user, problem)) for part in parts for problem in part.problems)
    stakes_j = {rule: known_sum(problem.at_stake_j for _, problem in own) for rule, own in by_rule.items()}
    rows = []
    for rule in nlargest(_ROWS, by_rule, key=lambda rule: stakes_j[rule] or 0):
        own = by_rule[rule]
        users, jobs = len({user for user, _ in own}), sum(problem.jobs for _, problem in own)
        rows.append(Row((own[0][1].explanation.title, f"{users:,}", f"{jobs:,}", show.energy(stakes_j[rule])), rule))
    explanation = "One job can have several problems, so the energies at stake do not add up."
    return Table("Problems", ("Problem", "Users", "Jobs", "At stake"), tuple(rows), explanation)


def _hot_gpu_table(parts: Iterable[Part]) -> Table:
    devices = gathered(((gpu.cluster, gpu.node, gpu.uuid), gpu) for part in parts for gpu in part.hot_gpus)
    peaks = [(max(own, key=lambda gpu: gpu.hottest_c), len(own)) for own in devices.values()]
    rows = tuple(
        Row(
            (records.clipped(gpu.node), records.clipped(gpu.model or "?"), f"{gpu.hottest_c:.0f} °C", f"{jobs:,}"),
            records.clipped(gpu.uuid),
        )
        for gpu, jobs in nlargest(_ROWS, peaks, key=lambda pair: pair[0].hottest_c)
    )
    explanation = f"{show.count(len(devices), 'GPU')} reached the limit. A hot GPU slows down: check its cooling."
    return Table("GPUs that ran hot", ("Node", "Model", "Hottest", "Jobs"), rows, explanation, labels=2)
