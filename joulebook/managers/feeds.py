"""What the adapters' feeds have in common."""

import logging
from collections.abc import Iterable

from joulebook.core.accounts import Association
from joulebook.core.jobs import Job
from joulebook.core.seldom import Seldom
from joulebook.core.text import printable
from joulebook.core.units import HOUR_S
from joulebook.core.waits import Wait
from joulebook.managers.protocol import Feed

log = logging.getLogger(__name__)

_ROOT = "root"
_MAX_COMMENT_CHARACTERS = 1024
_MAX_WAIT_CHARACTERS = 400

_unread = Seldom(HOUR_S, most=20)


def warn_of_unread(what: str, reasons: Iterable[str]) -> None:
    """A record that cannot be read comes again in every round, so it is named only now and then."""
    for reason in reasons:
        if _unread.due((what, reason)):
            log.warning("%s was left out: %s", what, printable(reason[:300]))


def kept_comment(text: str | None) -> str | None:
    return printable((text or "")[:_MAX_COMMENT_CHARACTERS]) or None


def kept_wait(code: str, detail: str | None = None, *, until_s: float | None = None, ours: bool = False) -> Wait:
    """Users choose some of what a manager quotes, and a list of dependencies has no bound."""

    def kept(text: str) -> str:
        return printable(text[:_MAX_WAIT_CHARACTERS]) + "..." * (len(text) > _MAX_WAIT_CHARACTERS)

    return Wait(kept(code), kept(detail) if detail else None, until_s, by_joulebook=ours)


def with_limits(feed: Feed, jobs: list[Job]) -> list[Job]:
    """Adds the limits that the jobs wait for, where the feed can look them up."""
    add = getattr(feed, "with_limits", None)
    return add(jobs) if add else jobs


def flat_tree(cluster: str, accounts: Iterable[str], members: Iterable[tuple[str, str]]) -> list[Association]:
    """For a manager with no tree and no shares: one share for each account, and for each (account, user)."""
    return [
        Association(account=_ROOT, cluster=cluster, shares=1),
        *(Association(account=name, cluster=cluster, parent=_ROOT, shares=1) for name in sorted({*accounts} - {_ROOT})),
        *(Association(account=name, user=user, cluster=cluster, shares=1) for name, user in sorted({*members})),
    ]
