"""Asks a running Flux instance, through the `flux` command."""

import contextlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.grouping import chunks
from joulebook.core.jobs import Job, JobKey, Skipped, in_cluster
from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table
from joulebook.core.units import DAY_S
from joulebook.managers.commands import CommandRefusedError, output_of, remarks_of
from joulebook.managers.flux.listings import Event, History, listed
from joulebook.managers.flux.records import Allocation, Record, ResourceSet, Share, shares_by_rank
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
