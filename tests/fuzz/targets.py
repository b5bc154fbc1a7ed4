"""What is fuzzed. A target takes an input as far as a user would, and raises whatever is not a clear refusal."""

import asyncio
import io
import json
import math
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from datetime import UTC
from functools import cache, partial
from typing import NamedTuple

import msgspec
import openpyxl
import zstandard

from joulebook.books.books import Books
from joulebook.cli.main import main
from joulebook.client.files import read_files
from joulebook.core.codec import encode_block
from joulebook.core.errors import InputError
from joulebook.core.hostlist import count_hosts, expand_hosts, fold_hosts
from joulebook.core.settings import Settings, settings_from
from joulebook.io.recording import MAGIC
from joulebook.managers.protocol import ReadOptions
from joulebook.managers.slurm.values import STATES
from joulebook.store.database import Database
from joulebook.store.tokens import create_token
from joulebook.watcher.service import Timers
from joulebook.web.context import Context
from joulebook.web.routes.batches import take_batch
from tests.fuzz import seeds
from tests.fuzz.mutations import mutate_json, mutate_text, mutate_toml
from tests.support.simulated_node import NODE, START_S, Work, every, power, sampled
from tests.support.stored import report_of

_NOT_FINITE = re.compile(r"(?<![a-z])(?:nan|inf)(?![a-z])")
SHEET = "xl/worksheets/sheet1.xml"


class Target(NamedTuple):
    run: Callable
    seeds: list[bytes]
    mutate: Callable


class Trial:
    """One input, and a folder for it. `accepted` says whether it got past the parser."""

    def __init__(self, folder, data):
        self.folder, self.data, self.accepted = folder, data, False
        self.config = self.file("config.toml", seeds.SETTINGS)

    def file(self, name, data):
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def one_of(self, *choices):
        """The same for the same input."""
        return choices[zlib.crc32(self.data) % len(choices)]

    def database(self):
        """A copy of one that holds a few jobs."""
        for old in self.folder.glob("books.db*"):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        return shutil.copy(_small_database(self.folder), self.folder / "books.db")

    def joulebook(self, *words):
        """Runs a command in this process, and says whether it did its work."""
        output = io.StringIO()
        with redirect_stdout(output), redirect_stderr(output):
            status = main([words[0], "--config", str(self.config), *map(str, words[1:])])
        said = output.getvalue()
        assert "Traceback" not in said, f"a traceback is logged: {said[-600:]}"
        if not status and "html" not in words and not _NOT_FINITE.search(self.data.decode("latin-1")):
            found = _NOT_FINITE.search(said)
            assert not found, f"a figure is not finite: {said[max(found.start() - 80, 0) : found.end() + 20]}"
        self.accepted |= not status
        return not status


@cache
def _small_database(folder):
    config, listing, path = folder / "small.toml", folder / "small.txt", folder / "small.db"
    config.write_bytes(seeds.SETTINGS)
    listing.write_bytes(seeds.SLURM_TEXT[0])
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert main(["import", "--config", str(config), "--db", str(path), str(listing)]) == 0
    return path


def _report_and_import(trial, path):
    if not trial.joulebook("report", path, "--format", "csv"):
        return
    trial.joulebook("report", path, "--format", trial.one_of("table", "json", "html"))
    database = trial.database()
    assert trial.joulebook("import", path, "--db", database), "what `report` reads, `import` refuses"
    assert trial.joulebook("report", "--db", database, "--format", "csv"), "the import has spoilt the database"


def _listing_at(trial, path):
    """The later stages take a hundred times as long as reading, so they get only jobs with something new in them."""
    with suppress(InputError):
        found, _ = read_files([str(path)], ReadOptions(zone=UTC), Settings())
        trial.accepted = True
        traits = {(name, _trait(value)) for job in found.jobs for name, value in msgspec.structs.asdict(job).items()}
        if not traits <= (seen := _traits_seen(trial.folder)):
            seen |= traits
            _report_and_import(trial, path)


@cache
def _traits_seen(folder):
    return set()


def _trait(value):
    """Roughly how large a number is, or what is odd about a text."""
    if isinstance(value, int | float) and value:
        return value < 0, max(min(int(math.log10(abs(value))), 20), -9)
    if isinstance(value, str):
        return len(value) > 255, value.isascii(), value.isprintable(), "[" in value, value in STATES and value
    return bool(value), value is None


def listing(trial):
    _listing_at(trial, trial.file("listing", trial.data))


def workbook(trial):
    """The input is the XML of the sheet."""
    path = trial.folder / "listing.xlsx"
    with zipfile.ZipFile(path, "w") as archive:
        for name, member in (workbook_members() | {SHEET: trial.data}).items():
            archive.writestr(name, member)
    _listing_at(trial, path)


@cache
def workbook_members():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for line in seeds.SLURM_TEXT[0].decode().splitlines()[:3]:
        book.active.append([int(cell) if cell.isdecimal() else cell for cell in line.split("|")])
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def swf(trial):
    policy = trial.one_of("fcfs", "easy", "power-down", "carbon")
    trial.joulebook("replay", trial.file("trace.swf", trial.data), "--policy", policy, "--format", "csv")


def payload(packed, form=0):
    return bytes((1, form)) + zstandard.compress(packed)


def frame(data):
    return struct.pack(">8sII", MAGIC, len(data), zlib.crc32(data)) + data


def _payloads(data):
    """The document and its blocks as they are sent. What describes no blocks is sent as it is."""
    try:
        document = json.loads(data)
        return document, [payload(msgspec.msgpack.encode(block)) for block in document["blocks"]]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return {}, [data, payload(data), payload(data, form=1)]


def recording(trial):
    path = trial.file("node.jbk", b"".join(map(frame, [b"\1", *_payloads(trial.data)[1]])))
    trial.joulebook("audit", path)
    trial.joulebook("report", path, "--job", "1")
    _report_and_import(trial, path)


def batch(trial):
    """Whatever one node sends, another's job must still be charged in full."""
    document, payloads = _payloads(trial.data)
    headers = {b"joulebook-limits": document.get("offer"), b"joulebook-clock-ms": document.get("clock")}
    headers = {name: json.dumps(value).encode() for name, value in headers.items()}
    settings = settings_from({"manager": {"kind": "none"}, "power": {"cap_watts": 500}})
    with Database(trial.database()) as database:
        books = Books(database, settings, lambda: START_S + 3600)
        token = database.write(partial(create_token, role="collector", now_s=0))
        signed = {b"authorization": f"Bearer {token}".encode()}
        requests = [*((data, signed | headers) for data in payloads), (_good_batch(), signed)]
        *odd, good = asyncio.run(_send(Context(books, Timers([])), requests))
        assert good == 200 and {*odd} <= {200, 400, 403, 413}, f"the replies are {odd} and {good}"
        trial.accepted = 200 in odd
        books.keep()
        books.catch_up()
        (row,) = report_of(books, ids=("424242",)).jobs
        assert round(row.energy.total_j) == 400 * 50, "the good node's job is not charged in full"
    assert trial.joulebook("report", "--db", trial.folder / "books.db", "--format", "csv")


@cache
def _good_batch():
    work = [Work("424242", 4, 4, start=0, end=1800)]
    node = msgspec.structs.replace(NODE, name="the-good-node")
    return encode_block(sampled(every(10, 50), [power("node", 400)], work, node=node)[0])


async def _send(context, requests):
    async def send(body, headers):
        async def receive():
            return {"type": "http.request", "body": body}

        return (await take_batch(context, {"headers": list(headers.items())}, receive)).status_code

    return await asyncio.gather(*(send(*request) for request in requests))


def carbon(trial):
    trial.file("carbon.csv", trial.data)
    trial.file("config.toml", seeds.SETTINGS.replace(b"intensity = 200", b'file = "carbon.csv"'))
    trial.joulebook("report", trial.file("listing", seeds.SLURM_TEXT[1]), "--format", "csv")


def budgets(trial):
    database = trial.database()
    if trial.joulebook("budget", "load", trial.file("budgets.csv", trial.data), "--db", database):
        assert trial.joulebook("budget", "show", "--db", database), "the budgets cannot be listed"


def meter(trial):
    period = ("--since", "2026-03-01", "--until", "2026-03-03")
    trial.joulebook("statement", "--db", trial.database(), "--import-meter", trial.file("m.csv", trial.data), *period)


def script(trial):
    trial.joulebook("estimate", trial.file("job.sh", trial.data))


def host_list(trial):
    text = trial.data.decode(errors="replace")
    with suppress(InputError):
        hosts = expand_hosts(text)
        trial.accepted = True
        assert len(hosts) <= count_hosts(text), "the list names more hosts than were counted"
        if 0 < len(hosts) < 1000:
            assert set(expand_hosts(fold_hosts(list(hosts)))) == set(hosts), "folding changes the hosts"


def settings(trial):
    trial.file("config.toml", trial.data)
    path = trial.file("listing", seeds.SLURM_TEXT[1] + seeds.SLURM_TEXT[2])
    if trial.joulebook("report", path, "--format", trial.one_of("csv", "csv", "table", "json", "html")):
        trial.joulebook("import", path, "--db", trial.database())


TARGETS = {
    "slurm-text": Target(listing, seeds.SLURM_TEXT, mutate_text),
    "slurm-json": Target(listing, seeds.SLURM_JSON, mutate_json),
    "slurm-xlsx": Target(workbook, [workbook_members()[SHEET]], mutate_text),
    "flux": Target(listing, seeds.FLUX, mutate_json),
    "oar": Target(listing, seeds.OAR, mutate_json),
    "kubernetes": Target(listing, seeds.KUBERNETES, mutate_json),
    "hyperqueue": Target(listing, seeds.HYPERQUEUE, mutate_json),
    "swf": Target(swf, [seeds.SWF], mutate_text),
    "recording": Target(recording, [seeds.BLOCKS], mutate_json),
    "batch": Target(batch, [seeds.BATCHES], mutate_json),
    "carbon": Target(carbon, seeds.CARBON, mutate_text),
    "budgets": Target(budgets, [seeds.BUDGETS], mutate_text),
    "meter": Target(meter, seeds.METERS, mutate_text),
    "script": Target(script, seeds.SCRIPTS, mutate_text),
    "host-list": Target(host_list, seeds.HOST_LISTS, mutate_text),
    "settings": Target(settings, [seeds.FULL_SETTINGS], mutate_toml),
}
