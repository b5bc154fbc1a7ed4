"""Names that a job's submitter writes. They spend a budget and a share, so they count only if the site checks them."""

import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from joulebook.core.feedback import Position
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.io.backoff import Seldom

log = logging.getLogger(__name__)


class _Label(NamedTuple):
    field: Literal["user", "account"]
    title: str


_LABELS = {
    "kubernetes": _Label("user", "a pod's user label"),
    "oar": _Label("account", "an OAR job's project"),
    "flux": _Label("account", "a Flux job's bank or project"),
}
_told = Seldom(DAY_S, most=20)


def believed_jobs(jobs: Iterable[Job], settings: Settings) -> list[Job]:
    """As the books may have them."""
    enforced = {own.cluster: own.manager.labels_enforced for own in (settings, *settings.each_cluster())}
    return [
        _believed(job, enforced.get(job.cluster, settings.manager.labels_enforced)) if job.manager in _LABELS else job
        for job in jobs
    ]


def believed_position(position: Position, manager: str, settings: Settings) -> Position:
    return position if settings.manager.labels_enforced else replace(position, **{_LABELS[manager].field: None})


def _believed(job: Job, is_enforced: bool) -> Job:
    label = _LABELS[job.manager]
    # A nested instance is its owner's, and none of the site's checks run in it.
    is_nested = job.manager == "flux" and job.parent is not None
    if getattr(job, label.field) is None or (is_enforced and not is_nested):
        return job
    if not is_nested and _told.due((job.manager, job.cluster)):
        log.warning(
            "anyone can write any name as %s, so such jobs are booked to no %s. If your site checks that name, set "
            "labels_enforced = true under [manager].",
            label.title,
            label.field,
        )
    return replace(job, **{label.field: None})
