"""Finds a job by the id that someone typed, and says what is delaying it: the manager's reason, and joulebook's."""

import re
from collections.abc import Iterable

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.books.green_starts import saving_remark
from joulebook.books.site import Site
from joulebook.core.errors import UsageError
from joulebook.core.feedback import Delay, Why, asks_for_green, green_span_s
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import Job, WaitReason
from joulebook.core.settings import Settings
from joulebook.core.zones import utc_moment
from joulebook.managers.lookup import manager_reason
from joulebook.reports.priority import Situation, explain
from joulebook.store import journal
from joulebook.store.accounts import Visibility, visible
from joulebook.store.schema.jobs import jobs
from joulebook.watcher.feedback.outlook import Outlook, current_waits

_CLAIMED_ON_JOBS = ("site_factor", "priority", "hold")
_TASKS = re.compile(r"([0-9]+)_(?:([0-9]{1,9})|\[.*)")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+)(?::([1-9][0-9]*))?)?")
_MAX_COMPONENTS = 128  # of a heterogeneous job in Slurm


def find_job(connection: Connection, job_id: str, visibility: Visibility, cluster: str | None = None) -> Job | None:
    """The stored job that `choose_job` picks."""
    allowed = visible(visibility, jobs)
    if cluster is not None:
        allowed &= jobs.c.cluster == cluster
    found = journal.jobs_named(connection, _names(job_id), allowed)
    if not found and (tasks := _TASKS.fullmatch(job_id)):
        found = journal.jobs_named(connection, [tasks[1]], allowed)
    return choose_job(found, job_id)


def choose_job(among: Iterable[Job], job_id: str) -> Job | None:
    """The waiting attempt that the id names, else the latest. Of an array's parts, one that is stuck comes first."""
    among, names = list(among), set(_names(job_id))
    found = [job for job in among if not names.isdisjoint((job.id, job.raw_id, job.array_id))]
    if not found and (tasks := _TASKS.fullmatch(job_id)):
        # A range shrinks as its tasks start, so one that was copied from the queue stands for the whole array.
        found = [job for job in among if job.array_id == tasks[1] and (not tasks[2] or _has_task(job, int(tasks[2])))]
    if len(clusters := sorted({job.cluster for job in found if job.cluster})) > 1:
        raise UsageError(f"there is a job {job_id} on {' and on '.join(clusters)}. Say which, with --cluster.")
    if pending := [job for job in found if job.state == "PENDING"]:
        return max(pending, key=lambda job: (_is_stuck(job), job.submit_s or 0))
    return max(found, key=lambda job: job.submit_s or 0, default=None)


def why(connection: Connection, outlook: Outlook, job: Job, site: Site) -> Why:
    standings, start = outlook.standings, f"{job.cluster}/"
    own = f"{start}{job.account}/{job.user}"
    places = [own, f"{own}/{job.partition}", *(start + account for account in standings.lineage(job.account))]
    is_held = _has_moved(connection, "job_limit", places)
    target = f"{start}{job.raw_id or job.id}"
    claims = {name: journal.read_claims(connection, name, [target]).get(target) for name in _CLAIMED_ON_JOBS}
    claim, hold = claims["site_factor"] or claims["priority"], claims["hold"]
    standing = standings.of(job.user, job.account, job.cluster)
    if standing.held and not is_held:
        is_held = not hold.by_hand if hold else journal.is_gated(connection, job.cluster or "", target)
    if claim:
        is_ranked = not claim.by_hand
    else:  # A job at the foot of the range has no value of its own, and is behind those that do.
        is_ranked = not standing.site_factor and journal.has_ranked_jobs(connection, job.cluster or "")
    delay = _admission_delay(connection, job, site.settings, outlook.time_s)
    manager, reason = manager_reason(job)
    situation = Situation(
        manager=manager,
        reason=reason,
        admission=delay,
        is_held=is_held,
        is_ranked=is_ranked,
        reason_is_ours=reason is not None and _is_ours(connection, job, reason, delay, site, is_held=is_held),
    )
    answer = explain(job, standing, site.settings, situation, stale=outlook.stale)
    if job.state == "PENDING":
        return answer if delay and delay.cause == "carbon" else replace(answer, green=_green_remark(job, site.settings))
    return replace(answer, green=saving_remark(connection, site, job))


def _admission_delay(connection: Connection, job: Job, settings: Settings, now_s: float) -> Delay | None:
    cluster = job.cluster or ""
    waits = current_waits(connection, cluster, settings, now_s)
    waiting = waits.get(job.id)
    if waiting is None and job.blocked and job.array_id:
        # Holding some tasks of an array splits the range that the round saw.
        waiting = next((one for job_id, one in waits.items() if job_id.startswith(f"{job.array_id}_[")), None)
    if waiting is None:
        return None
    is_green = waiting.cause == "carbon"
    places = [("hold", waiting.target), ("start_time", waiting.target)]
    if not is_green:
        places[1] = ("licence", f"{cluster}/{settings.admission.licence}")
    is_claimed = any(_has_moved(connection, name, [target]) for name, target in places)
    in_force = is_claimed or journal.is_gated(connection, cluster, waiting.target)
    until = None if waiting.until_s is None else utc_moment(waiting.until_s)
    if is_green:
        remedy = "Nothing. To have it start as soon as it can, take green: out of its comment."
        return Delay(cause="carbon", in_force=in_force, text=waiting.reason, until=until, remedy=remedy)
    if waiting.cause == "budget":
        remedy = "Ask for a top-up, or for less time. `joulebook budget show` has the figures."
        return Delay(cause="budget", in_force=in_force, text=waiting.reason, until=None, remedy=remedy)
    remedy = "It is let go by itself once it fits, so do not submit it again."
    if until:
        remedy += " Room is kept for it, and it may go sooner if running jobs end early."
    elif waiting.cause == "oversize":
        remedy = "Submit it with fewer CPUs or GPUs, or ask an administrator to raise the cap."
    return Delay(cause="power", in_force=in_force, text=waiting.reason, until=until, remedy=remedy)


def _green_remark(job: Job, settings: Settings) -> str | None:
    """Why a pending job that asks for a green start has none."""
    if not asks_for_green(job.comment):
        return None
    if not settings.admission.green:
        return "Its comment asks for a green start, which this site has turned off."
    if green_span_s(job.comment) is None:
        return "Its comment has green: with no deadline of up to 30 days. Write it as green:90m, green:24h or green:2d."
    if not job.time_limit_s:
        return "It gets no green start, since without a time limit it might not end by its deadline."
    return (
        "It asks for a green start, and is not deferred: its start time has come, there is no fresh forecast, or "
        "no later start before its deadline is cleaner."
    )


def _is_ours(
    connection: Connection, job: Job, reason: WaitReason, admission: Delay | None, site: Site, *, is_held: bool
) -> bool:
    """Whether the manager's reason is the effect of a lever that joulebook has moved."""
    if job.wait is None or job.wait.by_joulebook:
        return job.wait is not None
    if reason.kind == "job_limit":
        return is_held and not job.wait.limit
    if reason.kind == "licence":
        licences = re.findall(r"[\w.@-]+", job.wait.detail or "")
        return admission is not None and admission.in_force and site.settings.admission.licence in licences
    if reason.kind not in ("hold", "start_time"):
        return False
    first_task = re.sub(r"_\[([0-9]+).*", r"_\1", job.id)
    targets = [f"{job.cluster}/{name}" for name in {job.raw_id or job.id, first_task}]
    return _has_moved(connection, reason.kind, targets)


def _has_moved(connection: Connection, lever: str, targets: list[str]) -> bool:
    """Whether any of them is still as joulebook set it."""
    return any(not claim.by_hand for claim in journal.read_claims(connection, lever, targets).values())


def _names(job_id: str) -> list[str]:
    components = range(_MAX_COMPONENTS if job_id.isdecimal() else 0)
    return [*kept_ids([job_id]), *(f"{job_id}+{number}" for number in components)]


def _is_stuck(job: Job) -> bool:
    _, reason = manager_reason(job)
    return reason is not None and reason.waiting_helps is False


def _has_task(job: Job, number: int) -> bool:
    """Whether it is among those of an id such as 812_[4-9:2,12%3]."""
    ranges = _RANGE.findall(job.id.partition("_[")[2].partition("%")[0])
    return any(number in range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in ranges)
