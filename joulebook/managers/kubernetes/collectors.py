"""Asks Kubernetes on which node a collector's pod runs, since the pods of a DaemonSet cannot each get a secret."""

import logging

from msgspec import Struct

from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Settings
from joulebook.io.backoff import Seldom
from joulebook.managers.kubernetes.manager import Client
from joulebook.managers.kubernetes.records import options_of

log = logging.getLogger(__name__)

AUDIENCE = "joulebook"
_REVIEWS = "../../apis/authentication.k8s.io/v1/tokenreviews"
_NODE = "authentication.kubernetes.io/node-name"


class _User(Struct):
    username: str = ""
    extra: dict[str, list[str]] = {}


class _Verdict(Struct):
    authenticated: bool = False
    audiences: list[str] = []
    user: _User | None = None


class _Review(Struct):
    status: _Verdict


class CollectorCheck:
    """For one thread at a time."""

    def __init__(self, settings: Settings, account: str) -> None:
        self.cluster = settings.cluster
        self._client, self._username = Client(settings), f"system:serviceaccount:{account}"
        self._warnings = Seldom(600)

    def node_of(self, token: str) -> str | None:
        """None for any token but that of a collector's pod. Raises JoulebookError if Kubernetes does not say."""
        verdict = self._client.post(_REVIEWS, {"spec": {"token": token, "audiences": [AUDIENCE]}}, _Review).status
        if verdict.authenticated and AUDIENCE in verdict.audiences and verdict.user:
            return (
                next(iter(verdict.user.extra.get(_NODE, ())), None) if verdict.user.username == self._username else None
            )
        return None

    def warn(self, error: JoulebookError) -> None:
        if self._warnings.due():
            log.warning("the collectors' tokens cannot be checked: %s", error)


def collector_checks(settings: Settings) -> list[CollectorCheck]:
    """One for each cluster that names its collectors' account."""
    clusters = (own for own in settings.each_cluster() if own.manager.kind == "kubernetes")
    return [CollectorCheck(own, account) for own in clusters if (account := options_of(own).collector_account)]
