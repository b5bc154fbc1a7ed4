"""Asks a live OAR, through its commands or its REST API."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.grouping import chunks
from joulebook.core.settings import Settings
from joulebook.io.http import basic_authorization, with_query
from joulebook.io.secrets import read_secret
from joulebook.managers.commands import output_of
from joulebook.managers.feeds import http_client, token_file
from joulebook.managers.oar.jobs import Contents, contents_of
from joulebook.managers.oar.records import ENDED, UNFINISHED, Event, Record
from joulebook.managers.protocol import Source
from joulebook.managers.saved_json import SavedJson

Part = TypeVar("Part")

QUICK_TIMEOUT_S = 120
_HISTORY_TIMEOUT_S = 1800
IDS_AT_A_TIME = 500
PAGE_ITEMS = 500
_IDS_IN_A_URL = 200
_ADVICE = "Check that OAR's database answers oarstat on this machine."
# OAR 2 prints nothing for no jobs, and also when its query has failed.
_REFUSALS = ("DBD::", "DBI ", "ERROR")
_SAFE_IN_SQL = re.compile(r"[A-Za-z0-9_.@-]+")
# OAR 3 leaves ended jobs out unless it is given dates. They are local times, so the condition does the selecting.
_ALL_TIME = "--gantt=1970-01-03 00:00:00, 2038-01-01 00:00:00"


class Selection(Struct, frozen=True, kw_only=True):
    """With no ids and no period, the jobs that have not ended. A client may return more than was selected."""

    ids: tuple[int, ...] = ()
    whole_arrays: bool = False
    period_s: tuple[int, int] | None = None  # the jobs that waited or ran in it
    only_ended: bool = False  # those that ended in it
    user: str | None = None


class Client(Protocol):
    def jobs(self, selection: Selection) -> Contents: ...

    def resources(self) -> list[dict[str, Any]]: ...


class _LocalEvent(Struct):
    """Its date is a local time of an unstated zone."""

    type: str
    description: str | None = None


class CommandClient:
    def jobs(self, selection: Selection) -> Contents:
        is_history = bool(selection.ids or selection.period_s)
        words = ["oarstat", "--full", "--json", f"--sql={_condition(selection)}"]
        if self._is_version_3 and is_history:
            words.append(_ALL_TIME)
        contents = _contents(words, _HISTORY_TIMEOUT_S if selection.period_s else QUICK_TIMEOUT_S)
        if self._is_version_3:
            _complete(contents.records)
        return contents

    def resources(self) -> list[dict[str, Any]]:
        return _contents(["oarnodes", "--json"], QUICK_TIMEOUT_S).resources

    @cached_property
    def _is_version_3(self) -> bool:
        with output_of(["oarstat", "--version"], QUICK_TIMEOUT_S, _ADVICE) as output:
            found = re.search(rb"OAR version\s*:\s*([23])\.", output.read(4096))
        if not found:
            raise JoulebookError("oarstat --version names neither OAR 2 nor OAR 3, which are those that can be read")
        return found[1] == b"3"


def _condition(selection: Selection) -> str:
    unfinished = f"jobs.state IN ({', '.join(map(repr, UNFINISHED))})"
    if selection.ids:
        columns = ("job_id", "array_id") if selection.whole_arrays else ("job_id",)
        condition = " OR ".join(f"jobs.{column} IN ({', '.join(map(str, selection.ids))})" for column in columns)
    elif selection.period_s and selection.only_ended:
        condition = "jobs.stop_time BETWEEN {} AND {}".format(*selection.period_s)
    elif selection.period_s:
        since_s, until_s = selection.period_s
        is_late = f"jobs.stop_time >= {since_s} OR jobs.submission_time >= {since_s} OR {unfinished}"
        condition = f"jobs.submission_time <= {until_s} AND ({is_late})"
    else:
        condition = unfinished
    if selection.user and _SAFE_IN_SQL.fullmatch(selection.user):
        return f"({condition}) AND jobs.job_user = '{selection.user}'"
    return f"({condition})"


def _environment() -> dict[str, str]:
    # OAR 3 would colour its JSON.
    return {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}


def _contents(words: list[str], timeout_s: float) -> Contents:
    with output_of(words, timeout_s, _ADVICE, environment=_environment(), refusals=_REFUSALS) as output:
        start = output.read(200).strip()
        output.seek(0)
        contents = contents_of(Source(words[0], output))
    if not contents.items and start not in (b"", b"{}", b"[]"):
        raise JoulebookError(f"{words[0]} --json answered with something other than JSON. {_ADVICE}")
    return contents


def _complete(records: list[Record]) -> None:
    """OAR 3's JSON holds the table of jobs alone."""
    placed = [record for record in records if record.has_started]
    for record, rows in _parts(placed, "--properties", dict[str, list[dict[str, Any]]]):
        record.resources = rows
    eventful = [record for record in records if record.state in (ENDED[1], "Hold", "Running")]
    for record, events in _parts(eventful, "--events", dict[str, list[_LocalEvent]]):
        record.events = [Event(event.type, description=event.description) for event in events]


def _parts(records: list[Record], option: str, kind: type[dict[str, Part]]) -> Iterator[tuple[Record, Part]]:
    for some in chunks(records, IDS_AT_A_TIME):
        by_id = {str(record.id): record for record in some}
        words = ["oarstat", option, "--json", *(f"--job={job_id}" for job_id in by_id)]
        with output_of(words, QUICK_TIMEOUT_S, _ADVICE, environment=_environment()) as output:
            saved = SavedJson(Source("oarstat", output), f"oarstat {option} --json")
        document: dict[str, Part]
        for document in saved.documents(kind):
            for job_id in by_id.keys() & document.keys():
                yield by_id[job_id], document[job_id]


class RestClient:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._table = settings, settings.manager
        self._url = self._table.rest_url or ""
        if self._url.startswith("unix:"):
            raise SettingsError("manager.rest_url must look like https://HOST/oarapi for OAR")
        if self._table.rest_user and not self._table.rest_token_file:
            raise SettingsError("manager.rest_user needs rest_token_file, with that user's password in it")
        self._server = http_client(settings, self._url).server

    def jobs(self, selection: Selection) -> Contents:
        path, details = ("jobs", {"details": "true"}) if self._is_version_3 else ("jobs/details.json", {})
        contents = Contents()
        for query in self._queries(selection):
            self._read_pages(path, query | details | ({"user": selection.user} if selection.user else {}), contents)
        return contents

    def resources(self) -> list[dict[str, Any]]:
        path, query = ("resources", {"detailed": "true"}) if self._is_version_3 else ("resources/details.json", {})
        return self._read_pages(path, query, Contents()).resources

    def _queries(self, selection: Selection) -> list[dict[str, Any]]:
        new = self._is_version_3

        def states(names: tuple[str, ...]) -> dict[str, Any]:
            return {"states": names} if new else {"state": ",".join(names)}

        if selection.ids:
            groups = chunks(selection.ids, _IDS_IN_A_URL)
            queries: list[dict[str, Any]] = [
                {"job_ids": ids} if new else {"ids": ":".join(map(str, ids))} for ids in groups
            ]
            return queries + [{"array": job_id} for job_id in selection.ids if selection.whole_arrays]
        # OAR 3 finds no running job once states are named, and lists the queue when none are.
        queue = {} if new else states(UNFINISHED)
        if selection.period_s is None:
            return [queue]
        since_s, until_s = selection.period_s
        period = dict(zip(("start_time", "stop_time") if new else ("from", "to"), (max(since_s, 1), until_s + 1)))
        # The queue comes first, so that a job which ends meanwhile is in one of the two.
        return [*([] if selection.only_ended else [queue]), period | states(ENDED)]

    def _read_pages(self, path: str, query: dict[str, Any], contents: Contents) -> Contents:
        offset, seen = 0, None
        while True:
            body = self._get(with_query(path, query | {"limit": PAGE_ITEMS, "offset": offset}))
            page = contents_of(Source(f"the answer of {self._server}", io.BytesIO(body)))
            if page.total is None:
                raise JoulebookError(f"{self._server} did not answer as OAR's REST API does. Check manager.rest_url.")
            if seen == (seen := ([record.id for record in page.records], page.resources, page.skipped)):
                raise JoulebookError(f"{self._server} answers with the same page, whatever the offset")
            contents.records += page.records
            contents.resources += page.resources
            contents.skipped += page.skipped
            offset += page.items
            if not page.items or offset >= page.total:
                return contents

    @cached_property
    def _is_version_3(self) -> bool:
        found = re.search(rb'"oar(?:_version|_server_version)?"\s*:\s*"([23])\.', self._get("version"))
        if not found:
            raise JoulebookError(f"{self._server} is not the REST API of OAR 2 or 3. Check manager.rest_url.")
        return found[1] == b"3"

    def _get(self, target: str) -> bytes:
        # OAR 2 answers in the type of the request.
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if path := token_file(self._settings):
            user, secret = self._table.rest_user, read_secret(path)
            headers["Authorization"] = basic_authorization(user, secret) if user else f"Bearer {secret}"
        with closing(http_client(self._settings, self._url)) as client:
            reply = client.request("GET", target, headers=headers)
        if reply.status != 200:
            advice = "rest_token_file and rest_user" if reply.status in (401, 403) else "rest_url, and OAR's log"
            raise JoulebookError(
                f"{self._server} answered {reply.status} for {target.partition('?')[0]}. Check manager.{advice}."
            )
        return reply.body
