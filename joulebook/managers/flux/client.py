"""Asks a running Flux instance, and acts on it, through the `flux` command."""

import contextlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.feedback import DRAINED, HELD, LeverName, Move, Position, SchedulerSetup
from joulebook.core.grouping import chunks, gathered
from joulebook.core.job_ids import decimal_id
from joulebook.core.jobs import Job, JobKey, Skipped, in_cluster
from joulebook.core.settings import Settings
from joulebook.core.settings.feedback import Feedback
from joulebook.core.settings.tables import read_table
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.managers.commands import CommandRefusedError, output_of, remarks_of
from joulebook.managers.flux.listings import Event, History, listed
from joulebook.managers.flux.records import (
    DEFAULT_URGENCY,
    HOLD_URGENCY,
    Allocation,
    Record,
    ResourceSet,
    Share,
    ids_in,
    shares_by_rank,
)
from joulebook.managers.labels import believed_position
from joulebook.managers.levers import Lever
from joulebook.managers.protocol import Source
from joulebook.managers.saved_json import SavedJson

QUICK_TIMEOUT_S, _LISTING_TIMEOUT_S = 30, 600
_IDS_AT_A_TIME = 1000

# Runs in Flux's own Python. `flux job info` would take two processes for each job.
_LOOK_UP = """\
import json, sys, flux, flux.job
for job in flux.job.JobKVSLookup(flux.Flux(), sys.argv[2:], sys.argv[1].split(",")).data():
    for event in map(json.loads, job["eventlog"].splitlines()):
        print(json.dumps(dict(event, jobid=job["id"], R=job.get("R") if event["name"] == "alloc" else None)))
"""
_UNKNOWN_IDS = re.compile(r"(?:JobID \S+ unknown(?:; )?)+")
# The period is counted back from when the command starts, which is later than now.
_MARGIN_S = 120
# Above the default, which is as far as users can raise their own jobs, and below 31, which expedites.
PRIORITY_RANGE = (17, 30)
_EXPEDITE_URGENCY = 31
_THEIR_HOLD = "held by someone else"
_OUR_DRAIN = "joulebook:"
_OLD_URGENCY = re.compile(r"old urgency: (?:([0-9]+)|job (held)|job expedited)")
_TOO_LATE = ("once resources are allocated", "job is inactive", "unknown job")
_NO_RIGHTS = ("guests can only", "not permitted", "requires owner credentials")
_RIGHTS = "Feedback needs the rights of the instance's owner, who is usually the user flux."


class Options(Struct, frozen=True, kw_only=True):
    """Which instance of Flux is followed."""

    uri: str | None = None  # The instance to ask. Left out, it is `FLUX_URI`, else the system instance.
    recursive: bool = False  # Also lists the jobs inside your own running instances, one level down.


class Answer(Struct):
    """Of `flux jobs`: each record with its job, whose R has yet to be read."""

    pairs: list[tuple[Record, Job]]
    skipped: list[Skipped]


class _Jobs(Struct):
    jobs: list[Raw] | None = None
    t_submit: float | None = None


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.options = read_table(settings.managers.get("flux", {}), Options, "managers.flux")
        self.cluster = settings.site.cluster or "flux"  # An instance has no name of its own.
        self._environment = {**os.environ, "FLUX_URI": self.options.uri} if self.options.uri else None

    def text(self, *words: str) -> str:
        with self._output_of(words, QUICK_TIMEOUT_S) as output:
            return output.read().decode(errors="replace")

    def order(self, *words: str) -> str:
        """What the command remarked on its standard error."""
        return remarks_of(["flux", *words], QUICK_TIMEOUT_S, environment=self._environment)

    def active(self, *, inner: bool = False) -> Answer:
        return self.jobs("--filter=active", "--user=all", "--count=0", *self._recursion(inner))

    def since(self, since_s: float | None, user: str = "all", parent: JobKey | None = None) -> Answer:
        """The jobs that are active, or have ended after that time."""
        words = ["--filter=active,inactive", f"--user={user}", "--count=0", *self._recursion(True)]
        if since_s is not None and since_s > DAY_S:
            # As an offset, since Flux hands anything else to a parser of dates in words.
            words.append(f"--since=-{math.ceil(max(time.time() - since_s, 0)) + _MARGIN_S}s")
        return self.jobs(*words, parent=parent)

    def named(self, numbers: Sequence[str], *, inner: bool = False) -> Answer:
        """Those of these jobs that Flux still has."""
        answer = Answer([], [])
        # The filters are for the inner jobs. They do not apply to those that are named.
        filters = ["--filter=active,inactive", "--user=all", "--count=0"]
        recursion = ["--recursive", *filters] if self._recursion(inner) else []
        for batch in chunks(numbers, _IDS_AT_A_TIME):
            try:
                part = self.jobs(*recursion, *batch)
            except CommandRefusedError as error:
                if not _UNKNOWN_IDS.search(error.said):
                    raise
            else:
                answer = Answer(answer.pairs + part.pairs, answer.skipped + part.skipped)
        return answer

    def jobs(self, *words: str, parent: JobKey | None = None, above: bool = False) -> Answer:
        """`above` asks the instance that this one runs in."""
        with self._output_of([*["--parent"] * above, "jobs", "--json", *words], _LISTING_TIMEOUT_S) as output:
            saved = SavedJson(Source("the answer of flux jobs", output), "flux jobs --json")
        raws = list(saved.values())
        documents = list(saved.records(raws, _Jobs))
        if len(raws) != 1 or not documents or documents[0] == _Jobs():
            raise JoulebookError("flux jobs gave no list of jobs. joulebook needs a Flux that has flux jobs --json.")
        # Asked for one job, it prints that job alone.
        own = raws if documents[0].t_submit else documents[0].jobs or []
        pairs = [(record, in_cluster(job, self.cluster)) for record, job in listed(saved, own, parent)]
        return Answer(pairs, saved.skipped)

    def histories(self, numbers: Sequence[str], *, with_resources: bool = False) -> dict[str, History]:
        """Of the jobs that the caller may read: their own, or all for the instance's owner."""
        histories: dict[str, History] = defaultdict(History)
        for batch in chunks(numbers, _IDS_AT_A_TIME):
            words = ["python", "-c", _LOOK_UP, "eventlog,R" if with_resources else "eventlog", *batch]
            with self._output_of(words, _LISTING_TIMEOUT_S) as output:
                saved = SavedJson(Source("the answer of flux python", output), "Flux")
            for event in saved.records(saved.values(), Event):
                histories[event.number or ""].add(event)
        return dict(histories)

    def holdings(self, numbers: Sequence[str]) -> dict[str, Allocation]:
        holdings = {}
        for number, history in self.histories(numbers, with_resources=True).items():
            with contextlib.suppress(ValueError, InputError):  # The job is then as flux jobs has it.
                if holding := history.holding():
                    holdings[number] = holding
        return holdings

    def shares(self) -> dict[int, Share]:
        """Everything that the instance has."""
        try:
            return shares_by_rank(msgspec.json.decode(self.text("resource", "R"), type=ResourceSet))
        except ValueError as error:
            raise InputError(f"flux resource R gave no resource set: {error}") from None

    def _recursion(self, wanted: bool) -> list[str]:
        return ["--recursive"] if wanted and self.options.recursive else []

    def _output_of(self, words: Sequence[str], timeout_s: float) -> AbstractContextManager[BinaryIO]:
        return output_of(["flux", *words], timeout_s, environment=self._environment)


class FluxLevers:
    def __init__(self, client: Client) -> None:
        self._client = client

    def cluster(self) -> str:
        return self._client.cluster

    def lever(self, name: LeverName) -> Lever:
        if name == "drain":
            return _Drains(self._client)
        return _Holds(self._client) if name == "hold" else _Urgencies(self._client)

    def setup(self, table: Feedback) -> SchedulerSetup:
        if not (owner := self._client.text("getattr", "security.owner").strip()).isdecimal():
            raise InputError("flux getattr security.owner gave no user id")
        # Whether root counts as the owner is the instance's setting, and shows only by trying.
        if os.getuid() not in (0, int(owner)):
            return SchedulerSetup(no_site_factor=f"only the instance's owner, uid {owner}, can raise an urgency.")
        with contextlib.suppress(CommandRefusedError):
            if "mf_priority" in self._client.text("jobtap", "list"):
                advice = (
                    "flux-accounting adds urgency to its own fair share, whose default weight is 100 times as large. "
                    "Change the weights with flux account edit-factor to let energy decide."
                )
                return SchedulerSetup(advice=(advice,))
        return SchedulerSetup()

    def state_of(self, job: Job) -> str | None:
        if (job.manager, job.cluster, job.parent) != ("flux", self.cluster(), None) or decimal_id(job.id) != job.id:
            return None
        # A new instance gives out the same ids again.
        return next((found.state for _, found in self._client.named([job.id]).pairs if found.key == job.key), None)

    def cancel(self, job: Job) -> bool:
        if self.state_of(job) != "RUNNING":
            return False
        try:
            self._client.order("cancel", "--message=cancelled by joulebook", job.id)
        except CommandRefusedError as error:
            if any(sign in error.said for sign in _TOO_LATE):
                return False
            raise JoulebookError(f"{error} Cancelling others' jobs needs the instance owner's rights.") from None
        return True


class _Urgencies(Struct):
    """The lever "priority". A held job is not `readable`, since any urgency that it was given would release it."""

    client: Client

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        return {
            f"{self.client.cluster}/{record.number}": _position(
                self.client,
                record,
                None if record.urgency in (DEFAULT_URGENCY, HOLD_URGENCY, None) else str(record.urgency),
                readable=record.urgency not in (HOLD_URGENCY, None),
            )
            for record in _waiting(self.client).values()
        }

    def write(self, moves: Sequence[Move]) -> str | None:
        waiting, complaints = _waiting(self.client), []
        for move in moves:
            was = int(move.position.value or DEFAULT_URGENCY)
            if (record := waiting.get(move.position.address)) and record.urgency == was:
                complaints.append(_swap_urgency(self.client, record.number, was, int(move.value or DEFAULT_URGENCY)))
            else:
                complaints.append(_changed(move.position.address))
        return next(filter(None, complaints), None)


class _Holds(Struct):
    """The lever "hold". The job's eventlog, which its owner cannot write, says who held it and at which urgency."""

    client: Client

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        waiting, held = self._look()
        positions = {}
        for number, record in waiting.items():
            value = None if number not in held else HELD if held[number].holder() == os.getuid() else _THEIR_HOLD
            is_shown = record.urgency != HOLD_URGENCY or number in held
            positions[f"{self.client.cluster}/{number}"] = _position(self.client, record, value, readable=is_shown)
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        (waiting, held), complaints = self._look(), []
        for move in moves:
            number = move.position.address
            if move.value is not None and number in waiting and (was := waiting[number].urgency):
                complaints.append(_swap_urgency(self.client, number, was, HOLD_URGENCY))
            elif move.value is None and number in held and held[number].holder() == os.getuid():
                complaints.append(_swap_urgency(self.client, number, HOLD_URGENCY, held[number].urgency_before_hold()))
            else:
                complaints.append(_changed(number))
        return next(filter(None, complaints), None)

    def _look(self) -> tuple[dict[str, Record], dict[str, History]]:
        waiting = _waiting(self.client)
        held = [number for number, record in waiting.items() if record.urgency == HOLD_URGENCY]
        return waiting, self.client.histories(held)


class _Drains(Struct):
    """The lever "drain". joulebook knows its own drains by their reason, and neither replaces nor lifts any other."""

    client: Client

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        reasons: dict[int, str] = {}
        for line in self.client.text("resource", "drain", "--no-header", "--format=@{ranks} {reason}").splitlines():
            ranks, _, reason = line.partition(" ")
            with contextlib.suppress(ValueError):  # A reason can run over several lines.
                reasons |= dict.fromkeys(ids_in(ranks[1:]) if ranks.startswith("@") else (), reason.strip())
        by_host = gathered((share.host, rank) for rank, share in self.client.shares().items())
        positions = {}
        for host, own in by_host.items():
            given = [reasons[rank] for rank in own if rank in reasons]
            theirs = [f"drained: {printable(reason[:200])}" for reason in given if not reason.startswith(_OUR_DRAIN)]
            value = theirs[0] if theirs else DRAINED if given else None
            positions[f"{self.client.cluster}/{host}"] = Position(value, address=",".join(map(str, own)))
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        positions, complaints = self.read(()), []
        for move in moves:
            position = positions.get(move.target)
            if position is None or position.value != (DRAINED if move.value is None else None):
                complaints.append(f"someone else has just changed the drain of {printable(move.target)}")
                continue
            # Without --force, Flux refuses to replace a reason that was given in between.
            drain = ["drain", position.address, f"{_OUR_DRAIN} {printable(move.reason)}"]
            try:
                _order(self.client, "resource", *(["undrain", position.address] if move.value is None else drain))
            except CommandRefusedError as error:
                complaints.append(error.said)
        return next(iter(complaints), None)


def _waiting(client: Client) -> dict[str, Record]:
    return {record.number: record for record, _ in client.active().pairs if record.waits}


def _position(client: Client, record: Record, value: str | None, *, readable: bool) -> Position:
    position = Position(
        value, record.user, record.account, readable=readable, address=record.number, blocked=record.state == "DEPEND"
    )
    return believed_position(position, "flux", client.settings)


def _swap_urgency(client: Client, number: str, was: int, wanted: int) -> str | None:
    """Flux has no way to set it only if it is unchanged, but it says what it replaced, which can be put back."""
    try:
        old = _OLD_URGENCY.search(_order(client, "job", "urgency", "--verbose", number, str(wanted)))
        replaced = was if old is None else int(old[1]) if old[1] else HOLD_URGENCY if old[2] else _EXPEDITE_URGENCY
        if replaced == was:
            return None
        if replaced != wanted:
            _order(client, "job", "urgency", number, str(replaced))
    except CommandRefusedError as error:
        if any(sign in error.said for sign in _TOO_LATE):
            return _changed(number)
        if "urgency" not in error.said:  # It is not about this job, as when the instance is down.
            raise
        return error.said
    return _changed(number)


def _order(client: Client, *words: str) -> str:
    try:
        return client.order(*words)
    except CommandRefusedError as error:
        if any(sign in error.said for sign in _NO_RIGHTS):
            raise JoulebookError(f"{error} {_RIGHTS}") from None
        raise


def _changed(number: str) -> str:
    return f"job {number} has just started or ended, or someone else has changed its urgency"
