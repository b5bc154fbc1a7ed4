"""What the adapters' feeds have in common, the settings of a REST API included."""

import logging
from collections.abc import Iterable
from pathlib import Path

from joulebook.core.accounts import ROOT_ACCOUNT, Association
from joulebook.core.jobs import Job, Wait
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import GIB, HOUR_S
from joulebook.io.backoff import Seldom
from joulebook.io.http import HttpClient
from joulebook.managers.protocol import Feed

log = logging.getLogger(__name__)

TIMEOUT_S = 300
MAX_REPLY_BYTES = GIB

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
    below = sorted({*accounts} - {ROOT_ACCOUNT})
    return [
        Association(account=ROOT_ACCOUNT, cluster=cluster, shares=1),
        *(Association(account=name, cluster=cluster, parent=ROOT_ACCOUNT, shares=1) for name in below),
        *(Association(account=name, user=user, cluster=cluster, shares=1) for name, user in sorted({*members})),
    ]


def token_file(settings: Settings) -> Path | None:
    """To be read for each request, since tokens expire and are replaced."""
    return settings.path(name) if (name := settings.manager.rest_token_file) else None


def http_client(settings: Settings, root_url: str, default_ca_file: Path | None = None) -> HttpClient:
    """Targets are relative to `root_url`."""
    ca_file = settings.path(name) if (name := settings.manager.rest_ca_file) else default_ca_file
    return HttpClient(root_url.rstrip("/") + "/", timeout_s=TIMEOUT_S, max_reply_bytes=MAX_REPLY_BYTES, ca_file=ca_file)
