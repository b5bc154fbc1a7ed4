"""Tells a user that the power cap or a green start is delaying their job, and what the green start saved."""

from datetime import UTC, datetime

from sqlalchemy import Connection

from joulebook.books.site import Site
from joulebook.core import quantities as show
from joulebook.core.feedback import LONGEST_GREEN_S, Delay, Saving, Waiting, asks_for_green, green_span_s
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.store import journal
from joulebook.store.admission import ended_within, read_verdicts, same_job
from joulebook.watcher.admission.savings import savings


def current_waits(connection: Connection, cluster: str, settings: Settings, now_s: float) -> dict[str, Waiting]:
    """By job id. None, if the last round is too long ago to go by."""
    verdicts = read_verdicts(connection, cluster)
    oldest_s = (
        now_s - max(settings.feedback.every_s, settings.admission.every_s) - settings.feedback.max_age_minutes * 60
    )
    return verdicts.waiting if verdicts and verdicts.decided_s >= oldest_s else {}


def admission_delay(connection: Connection, job: Job, settings: Settings, now_s: float) -> Delay | None:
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
    claims = (claim for name, target in places for claim in journal.read_claims(connection, name, [target]).values())
    in_force = any(not claim.by_hand for claim in claims) or journal.is_gated(connection, cluster, waiting.target)
    until = None if waiting.until_s is None else datetime.fromtimestamp(int(waiting.until_s), UTC)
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


def green_remark(job: Job, settings: Settings) -> str | None:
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


def saving_remark(connection: Connection, site: Site, job: Job) -> str | None:
    """None for a job that was not deferred."""
    return next(map(_of_saving, savings(connection, site, *same_job(job)).deferrals), None)


def period_remark(connection: Connection, site: Site, user: str, since_s: float, until_s: float) -> str | None:
    """For a user's mail, on their deferred jobs that ended in that time."""
    found = savings(connection, site, *ended_within(user, since_s, until_s), since_s=since_s - 2 * LONGEST_GREEN_S)
    if not (ran := [one for one in found.deferrals if one.start is not None]):
        return None
    waited = f"{show.count(len(ran), 'job')} waited for a cleaner grid."
    if found.saving_g is None:
        return f"{waited} What that saved is not known, for want of the grid's figures for those hours."
    unknown = sum(one.saving_g is None for one in ran)
    return f"{waited} {_saved(found.saving_g)}" + (f" That leaves out {unknown:,} with no figures." if unknown else "")


def _saved(saving_g: float) -> str:
    verb = "saved" if saving_g >= 0 else "cost"
    return f"That {verb} {show.mass(abs(saving_g))} of CO₂e, modelled against starting at once."


def _of_saving(saving: Saving) -> str:
    if saving.start is None:
        return "It was given a green start, and did not run."
    later = show.duration((saving.start - saving.deferred).total_seconds())
    delay = f"It was given a green start, and began {later} later."
    if saving.saving_g is None:
        return f"{delay} What that saved is known once it has ended and the grid's figures for those hours are in."
    return f"{delay} {_saved(saving.saving_g)} It emitted {show.mass(saving.co2e_g)}."
