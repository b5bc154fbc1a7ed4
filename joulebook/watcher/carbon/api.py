"""What the providers share: their settings, a JSON API with typed errors, and its times."""

import re
import time
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from joulebook.core.errors import InputError, JoulebookError, SettingsError
from joulebook.core.settings import Settings
from joulebook.core.settings.site import Carbon
from joulebook.core.text import printable
from joulebook.io.http import HttpClient, Reply, without_secrets
from joulebook.watcher.carbon.protocol import RefusedError, ThrottledError

Shape = TypeVar("Shape")

_TIMEOUT_S = 20
_MAX_REPLY_BYTES = 8 * 2**20
_MAX_QUOTED = 200
_OPTIONAL_SETTINGS = ("token_file", "username", "password_file", "marginal", "forecast_zone")


class Api:
    def __init__(self, title: str, default_url: str, settings: Settings) -> None:
        carbon = settings.carbon
        self._title = title
        ca_file = None if carbon.ca_file is None else settings.path(carbon.ca_file)
        if ca_file is not None and not ca_file.is_file():
            raise SettingsError(f"carbon.ca_file: there is no file {ca_file}")
        try:
            self._client = HttpClient(
                (default_url if carbon.url is None else carbon.url).rstrip("/") + "/",
                headers={"Accept": "application/json"},
                timeout_s=_TIMEOUT_S,
                max_reply_bytes=_MAX_REPLY_BYTES,
                ca_file=ca_file,
            )
        except SettingsError as error:
            raise SettingsError(f"carbon.url: {error}") from None

    def get(
        self,
        path: str,
        shape: type[Shape],
        query: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
    ) -> Shape:
        """`path` is below the base URL, and `credentials` are headers."""
        target = f"{path}?{urlencode(query, quote_via=quote)}" if query else path
        with closing(self._client):
            reply = self._client.request("GET", target, headers=credentials)
        if reply.status != 200:
            message = f"{self._title} answered {reply.status} to {path}: {_quoted(reply, credentials or {})}"
            if reply.status == 429 or (reply.status == 503 and "retry-after" in reply.headers):
                raise ThrottledError(message, _retry_after_s(reply.headers.get("retry-after", "")))
            raise (RefusedError if reply.status in (401, 403) else JoulebookError)(message)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(
                f"the reply of {self._title} to {path} is not what its API describes: {printable(str(error))}. "
                "If this lasts, check carbon.url."
            ) from None

    def expect(self, what: str, given: object, asked: str) -> None:
        """Refuses a reply that is about something else."""
        if str(given).upper() != asked.upper():
            raise InputError(
                f"{self._title} answered with the {what} {printable(str(given))[:40]}, not {asked}, "
                "so nothing was stored. Check the settings in [carbon]."
            )


def check_settings(carbon: Carbon, *, needed: tuple[str, ...] = (), allowed: tuple[str, ...] = ()) -> None:
    if missing := [name for name in needed if not getattr(carbon, name)]:
        raise SettingsError(f"the carbon provider {carbon.provider} needs {' and '.join(missing)} in [carbon]")
    for name in _OPTIONAL_SETTINGS:
        if getattr(carbon, name) and name not in needed + allowed:
            raise SettingsError(f"carbon.{name} means nothing to the provider {carbon.provider}. Remove it.")


def checked_zone(zone: str | None, pattern: str, advice: str, setting: str = "zone") -> str:
    name = (zone or "").strip().upper()
    if not re.fullmatch(pattern, name, re.ASCII):
        raise SettingsError(f"carbon.{setting}: {zone!r} is not a zone of this provider. {advice}")
    return name


def time_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is not None:
            return moment.timestamp()
    except (ValueError, OverflowError):
        pass
    raise InputError(f"the carbon provider sent {text[:40]!r}, which is not a time with an offset")


def _quoted(reply: Reply, credentials: Mapping[str, str]) -> str:
    text = without_secrets(reply.body.decode(errors="replace"), credentials)
    return printable(" ".join(text.split())[:_MAX_QUOTED]) or "no reason given"


def _retry_after_s(header: str) -> float | None:
    try:
        return float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
