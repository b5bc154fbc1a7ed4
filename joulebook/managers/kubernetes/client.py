"""Asks the API server, at a URL from the settings or as the service account of the pod that it runs in."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.io.http import with_query
from joulebook.io.secrets import read_secret
from joulebook.managers.feeds import http_client, token_file, warn_of_unread
from joulebook.managers.kubernetes.records import Event, Page

Record = TypeVar("Record")
Made = TypeVar("Made")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PAGE_ITEMS = 500
_WATCH_S = "1"  # the least that the API takes
_ADVICE = {401: "Check the token.", 403: "deploy/kubernetes/watcher.yaml lists the rights that are needed."}


class RefusedError(JoulebookError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Status(Struct):
    message: str = ""
    code: int = 500


def server_url(settings: Settings) -> str | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    in_cluster = f"https://{f'[{host}]' if ':' in host else host}:{port}" if host else None
    return settings.manager.rest_url or in_cluster


class Client:
    def __init__(self, settings: Settings) -> None:
        in_pod = not settings.manager.rest_url
        self._token_file = token_file(settings) or (SERVICE_ACCOUNT / "token" if in_pod else None)
        root_url = f"{(server_url(settings) or '').rstrip('/')}/api/v1"
        self._http = http_client(settings, root_url, SERVICE_ACCOUNT / "ca.crt" if in_pod else None)

    def pages(self, path: str, **selectors: str | None) -> Iterator[Page]:
        """One consistent list, whose version is in every page."""
        next_page = None
        while next_page != "":
            target = with_query(path, {"limit": PAGE_ITEMS, "continue": next_page, **selectors})
            page = self._decode(self._request("GET", target), Page)
            next_page = page.metadata.next_page
            yield page

    def listed(
        self, path: str, kind: type[Record], make: Callable[[Record], Made], **selectors: str | None
    ) -> list[Made]:
        return [made for page in self.pages(path, **selectors) for made in each(page.items or (), kind, make)]

    def changes(self, path: str, version: str, **selectors: str | None) -> Iterator[Event]:
        """What has happened since that version. Raises RefusedError with 410 if the server no longer remembers."""
        watch = {"watch": "true", "resourceVersion": version, "timeoutSeconds": _WATCH_S, "allowWatchBookmarks": "true"}
        for line in self._request("GET", with_query(path, watch | selectors)).splitlines():
            event = self._decode(line, Event)
            if event.type == "ERROR":
                raise self._refusal(self._decode(event.object, _Status))
            yield event

    def patch(self, path: str, change: object) -> None:
        self._request("PATCH", path, msgspec.json.encode(change))

    def _request(self, method: str, target: str, body: bytes | None = None) -> bytes:
        headers = {"Accept": "application/json", "Content-Type": "application/strategic-merge-patch+json"}
        if self._token_file:
            token = read_secret(self._token_file, may_be_open=self._token_file.parent == SERVICE_ACCOUNT)
            headers["Authorization"] = f"Bearer {token}"
        reply = self._http.request(method, target, body, headers)
        if reply.status != 200:
            try:
                message = self._decode(reply.body, _Status).message
            except InputError:
                message = "this is not the API's reply"
            raise self._refusal(_Status(message, reply.status))
        return reply.body

    def _refusal(self, status: _Status) -> RefusedError:
        said = f"{status.code}: {printable(status.message[:300]).rstrip('.')}. {_ADVICE.get(status.code, '')}"
        return RefusedError(f"Kubernetes at {self._http.server} answered {said}".strip(), status.code)

    def _decode(self, data: bytes | Raw, kind: type[Record]) -> Record:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"the reply of {self._http.server} is not as Kubernetes writes them: {error}") from None


def each(items: Iterable[Raw], kind: type[Record], make: Callable[[Record], Made]) -> Iterator[Made]:
    """One odd object does not hide the rest."""
    for item in items:
        try:
            yield make(msgspec.json.decode(item, type=kind))
        except (msgspec.DecodeError, ValueError) as error:
            warn_of_unread("an object of Kubernetes'", [str(error)])
