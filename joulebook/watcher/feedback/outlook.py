"""Reads from the books what feedback rests on, and gives it as the priority feed."""

import os
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from sqlalchemy import Connection

from joulebook.books.budgets import StoredBudgets
from joulebook.books.fairshare import share_list
from joulebook.books.site import Site, known_tree
from joulebook.budget.priority import Standings
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import JobPriority, PriorityFeed, Waiting
from joulebook.core.settings import Settings
from joulebook.core.zones import utc_moment
from joulebook.io.files import replacing
from joulebook.store import journal
from joulebook.store.admission import read_verdicts
from joulebook.store.cluster_names import PLACE_NOTE
from joulebook.store.outdated import count_stale_days
from joulebook.store.schema.jobs import NO_SUBMIT_MS
from joulebook.store.sql import read_note
from joulebook.watcher.following import Place


class Outlook(Struct, frozen=True):
    standings: Standings
    time_s: float
    data_as_of_s: float | None
    stale: bool


def read_outlook(
    connection: Connection, site: Site, now_s: float, cluster: str | None = None, *, with_shares: bool = True
) -> Outlook:
    as_of_s, stale = freshness(connection, site, now_s, cluster)
    own = cluster or site.cluster
    budgets = StoredBudgets(connection, site, now_s).in_force()
    standings = Standings(
        share_list(connection, site, now_s, with_jobs=False).shares if with_shares else [],
        [one for one in budgets if own is None or one.cluster in (None, own)],
        known_tree(connection, site.settings, own)[1],
        site.settings,
    )
    return Outlook(standings, now_s, as_of_s, stale)


def freshness(
    connection: Connection, site: Site, now_s: float, cluster: str | None = None
) -> tuple[float | None, bool]:
    """How far the manager has been followed, and whether that is too long ago or the settings have changed."""
    own, is_reworking = cluster or site.cluster, count_stale_days(connection) > 0
    if own is None:
        notes = journal.notes_starting(connection, PLACE_NOTE)
    else:
        notes = list(filter(None, [read_note(connection, PLACE_NOTE + own)]))
    as_of_s = max((msgspec.json.decode(note, type=Place).read_until_s for note in notes), default=None)
    if as_of_s is None:
        # Imported books have no age, and serve a feed. A cluster that was never followed is not acted against.
        return None, is_reworking or cluster is not None
    return as_of_s, is_reworking or abs(now_s - as_of_s) > site.settings.feedback.max_age_minutes * 60


def current_waits(connection: Connection, cluster: str, settings: Settings, now_s: float) -> dict[str, Waiting]:
    """By job id. None, if the last round is too long ago to go by."""
    verdicts = read_verdicts(connection, cluster)
    oldest_s = (
        now_s - max(settings.feedback.every_s, settings.admission.every_s) - settings.feedback.max_age_minutes * 60
    )
    return verdicts.waiting if verdicts and verdicts.decided_s >= oldest_s else {}


def job_priorities(connection: Connection, outlook: Outlook) -> list[JobPriority]:
    found, standings = [], outlook.standings
    waits = cache(lambda cluster: current_waits(connection, cluster, standings.settings, outlook.time_s))
    for job_id, cluster, user, account, submit_ms in journal.pending_jobs(connection):
        if standings.settings.cluster not in (None, cluster):
            continue
        own = standings.of(user, account, cluster or None)
        submitted = None if submit_ms == NO_SUBMIT_MS else utc_moment(submit_ms / 1000)
        reasons, waiting, not_before = own.reasons, waits(cluster).get(job_id), None
        if waiting and waiting.cause == "carbon" and waiting.until_s:
            reasons, not_before = ("carbon", *reasons), utc_moment(waiting.until_s)
        elif waiting:
            reasons = ("budget-held" if waiting.cause == "budget" else "power-cap", *reasons)
        found.append(
            JobPriority(
                job_id,
                cluster or None,
                user,
                account,
                submitted,
                round(own.factor, 4),
                own.site_factor,
                own.held or waiting is not None,
                reasons,
                not_before,
            )
        )
    return found


def priority_feed(outlook: Outlook, listed: list[JobPriority], now_s: float) -> PriorityFeed:
    as_of_s = outlook.data_as_of_s
    return PriorityFeed(
        computed=utc_moment(outlook.time_s),
        data_as_of=None if as_of_s is None else utc_moment(as_of_s),
        age_s=None if as_of_s is None else max(round(now_s - as_of_s), 0),
        stale=outlook.stale,
        jobs=listed,
    )


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new, never a part. The file keeps the mode and the group that it was given."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise JoulebookError(f"{path} is not a file. Name another under [feedback].")
    try:
        # One name for the draft will do under the lock on feedback.
        with replacing(path, draft=path.with_name(f".{path.name}.new")) as stream:
            if path.exists() and path.stat().st_gid != os.fstat(stream.fileno()).st_gid:
                os.chown(stream.name, -1, path.stat().st_gid)
            stream.write(content)
    except OSError as error:
        raise JoulebookError(
            f"{path} cannot be written: {error.strerror}. Make its folder writable, or name another under [feedback]."
        ) from None
