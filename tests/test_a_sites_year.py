"""A site's year of ordinary mistakes, in a seeded order. The books equal the truth, or the step was refused.

After every step the jobs' totals are held to figures that are worked out here. At the end everything, idle energy too,
is held to a clean database that was given the same truth once, with the right zone, name, clock and settings.
"""

import asyncio
import copy
import io
import json
import os
import random
import re
import shlex
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import httpx
import msgspec
import pytest
import time_machine
from pytest import approx

from joulebook.books.books import Books
from joulebook.cli.main import main
from joulebook.core.accounts import Association
from joulebook.core.codec import encode_block
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.core.wire import BATCH_TYPE, BATCHES_PATH, CLOCK_HEADER
from joulebook.io.recording import RecordingWriter
from joulebook.managers.protocol import Feed
from joulebook.store.database import Database
from joulebook.store.tokens import create_token
from joulebook.watcher.following import follow_once
from joulebook.watcher.service import Timers
from joulebook.web.context import Context
from joulebook.web.server import create_app
from tests.support.simulated_node import NODE, START_S, Work, counter, every, sampled

HOUR_S, DAY_S, KWH = 3600, 86_400, 3_600_000
NEW_YEAR_S = int(datetime(2026, 1, 1, 12, tzinfo=UTC).timestamp())
STEPS, STEP_S = 30, 12 * DAY_S
SEEDS = range(int(os.environ.get("YEAR_SEEDS", "3")))

ZONES = ["UTC", "Europe/Paris", "America/New_York", "Asia/Kolkata"]
NAMES = ["lab", "Lab", "hydra"]
CLOCK_ERRORS_S = [HOUR_S, -HOUR_S, 365 * DAY_S, -365 * DAY_S, 7 * 60]
FACULTIES, GROUPS = ["science", "arts"], ["physics", "optics", "music"]
METERED_WATTS = 250
HEADER = "JobID|JobName|User|Account|State|Submit|Start|End|ElapsedRaw|NNodes|NCPUS|NodeList|TotalCPU"


class Run(NamedTuple):
    id: str
    user: str
    account: str
    node: str
    start_s: int
    end_s: int
    busy_cores: int

    @property
    def elapsed_s(self):
        return self.end_s - self.start_s

    def row(self, written, cluster):
        times = map(written, (self.start_s - 600, self.start_s, self.end_s))
        minutes = self.elapsed_s * self.busy_cores // 60
        cpu = f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:00"
        cells = [self.id, "sim", self.user, self.account, "COMPLETED", *times, self.elapsed_s, 1, 4, self.node, cpu]
        return "|".join(map(str, [*cells, cluster] if cluster else cells))

    def record(self, cluster):
        times = {"submit_s": self.start_s - 600.0, "start_s": float(self.start_s), "end_s": float(self.end_s)}
        who = {"id": self.id, "raw_id": self.id, "name": "sim", "user": self.user, "account": self.account}
        held = {"node_list": self.node, "nodes": 1, "cpus": 4, "elapsed_s": float(self.elapsed_s)}
        use = {"state": "COMPLETED", "cpu_time_s": float(self.elapsed_s * self.busy_cores)}
        return Job(cluster=cluster, **who, **times, **held, **use)

    def blocks(self, cluster, clock_error_s=0):
        """From its start to its end."""
        start, end = self.start_s - START_S, self.end_s - START_S
        work = Work(self.id, 4, self.busy_cores, start=start, end=end + 1, reading={"user": self.user})
        meter = counter("node", lambda at: 1 + METERED_WATTS * (at - start), sensor="cray")
        node = msgspec.structs.replace(NODE, cluster=cluster)
        work.cpu_ms = lambda at: round((min(at, end) - start) * self.busy_cores * 1000)
        return sampled(
            every(300, end, start),
            [meter],
            [work],
            node=node,
            booted=NEW_YEAR_S - START_S,
            clock=lambda at: at + clock_error_s,
        )


class Poll(NamedTuple):
    """What the manager said when it was asked."""

    time_s: int
    parents: dict[str, str]
    nodes: tuple[str, ...]


@dataclass
class Truth:
    """What the database has been told."""

    listed: set[Run] = field(default_factory=set)
    sampled: set[Run] = field(default_factory=set)
    polls: list[Poll] = field(default_factory=list)

    def faculty(self, run):
        earlier = [poll for poll in self.polls if poll.time_s <= run.start_s]
        return (earlier[-1] if earlier else self.polls[0]).parents.get(run.account)


@dataclass
class Config:
    zone: str = "Europe/Paris"
    cluster: str = "lab"
    pue: float = 1.5
    g_per_kwh: int = 300
    price: float = 0.2
    idle_watts: int = 100
    sampled_idle_watts: int = 100

    def text(self):
        node = "cores = 4\nmemory_gb = 16\nmax_watts = 400\n"
        return (
            f'[site]\ntimezone = "{self.zone}"\ncluster = "{self.cluster}"\npue = {self.pue}\n'
            f'[manager]\nkind = "none"\nlook_back_days = 1\n'
            f"[carbon]\nintensity = {self.g_per_kwh}\n"
            f'[cost]\ncurrency = "EUR"\nprice_per_kwh = {self.price}\n'
            f'[[hardware]]\nnodes = "n1"\n{node}idle_watts = {self.sampled_idle_watts}\n'
            f"[[hardware]]\n{node}idle_watts = {self.idle_watts}\n"
        )

    def energy_j(self, run, is_sampled):
        idle_watts = self.sampled_idle_watts if run.node == "n1" else self.idle_watts
        return run.elapsed_s * (METERED_WATTS if is_sampled else idle_watts + (400 - idle_watts) * run.busy_cores / 4)


class Manager(Feed):
    def __init__(self, name, poll, runs):
        self.name, self.poll, self.runs, self.told = name, poll, runs, set()

    def cluster(self):
        return self.name

    def queue(self):
        return []

    def ended(self, since_s, until_s):
        self.told |= (found := {run for run in self.runs if since_s <= run.end_s <= until_s})
        return [run.record(self.name) for run in sorted(found)]

    def records(self, jobs):
        return []

    def nodes(self):
        return [msgspec.structs.replace(NODE, name=name, cluster=self.name) for name in self.poll.nodes]

    def accounts(self):
        parents = {"root": None} | dict.fromkeys(FACULTIES, "root") | self.poll.parents
        return [Association(account=name, parent=parent, cluster=self.name) for name, parent in parents.items()]


class Site:
    """A database and its settings file, used as an administrator and a watcher use them."""

    def __init__(self, folder, db, config):
        folder.mkdir()
        self.folder, self.db, self.config, self.file = folder, str(db), config, folder / "site.toml"
        self.save_settings()

    def save_settings(self):
        self.file.write_text(self.config.text())

    def command(self, *words):
        return attempt(*words, "--db", self.db, "--config", self.file)

    def answer(self, *words):
        """If it is refused, the command that the refusal names must be all that is needed."""
        status, out, error = self.command(*words, "--format", "json")
        if status:
            advised = re.search(r"\bjoulebook (recompute [^`\n]*)", error)
            assert advised, error
            assert attempt(*shlex.split(advised[1]))[0] == 0
            status, out, error = self.command(*words, "--format", "json")
        assert status == 0, error
        return json.loads(out)

    @contextmanager
    def watcher(self):
        with Database(self.db) as database:
            books = Books(database, load_settings(self.file))
            yield books
            books.keep()
            books.catch_up()

    def list_jobs(self, runs, written=str, cluster=None):
        rows = [HEADER + "|Cluster" * bool(cluster), *(run.row(written, cluster) for run in runs)]
        (self.folder / "jobs.txt").write_text("\n".join(rows) + "\n")
        return self.command("import", self.folder / "jobs.txt")

    def record(self, runs):
        (path := self.folder / "n1.jbr").unlink(missing_ok=True)
        with RecordingWriter(path) as recording:
            for block in (block for run in runs for block in run.blocks(self.config.cluster)):
                recording.write(block)
        return self.command("import", path)

    def collect(self, run, now_s, clock_error_s):
        with self.watcher() as books:
            token = books.database.write(partial(create_token, role="collector", now_s=now_s))
            clock_ms = str((now_s + clock_error_s) * 1000)
            headers = {"Authorization": f"Bearer {token}", "Content-Type": BATCH_TYPE, CLOCK_HEADER: clock_ms}
            app = httpx.ASGITransport(create_app(Context(books, Timers([], books.database))))

            async def send():
                async with httpx.AsyncClient(transport=app, base_url="http://localhost") as web:
                    for block in run.blocks(self.config.cluster, clock_error_s):
                        (await web.post(BATCHES_PATH, content=encode_block(block), headers=headers)).raise_for_status()

            asyncio.run(send())

    def follow(self, poll, runs):
        """Returns the runs that the manager was asked for."""
        manager = Manager(self.config.cluster, poll, runs)
        with self.watcher() as books:
            follow_once(books, manager, clock=lambda: poll.time_s)
        return manager.told

    def totals(self):
        """Of each line of each quarter's statement."""
        found = {}
        for since, until in pairwise(("2026-01-01", "2026-04-01", "2026-07-01", "2026-10-01", "2027-01-01")):
            for group in self.answer("statement", "--since", since, "--until", until)["groups"]:
                for line in group["lines"]:
                    for figure in ("energy_kwh", "co2e_kg", "cost"):
                        found[since, group["key"], line["line"], figure] = line[figure] or 0
        return {key: value for key, value in found.items() if value}


def attempt(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as error:
        return main(list(map(str, words))), out.getvalue(), error.getvalue()


def in_zone(name):
    return lambda time_s: f"{datetime.fromtimestamp(time_s, ZoneInfo(name)):%Y-%m-%dT%H:%M:%S}"


def is_ambiguous(time_s):
    local = (datetime.fromtimestamp(time_s, ZoneInfo(name)) for name in ZONES)
    return any(one.replace(fold=0).utcoffset() != one.replace(fold=1).utcoffset() for one in local)


class Year:
    def __init__(self, seed, site, clock):
        self.random, self.site, self.clock, self.config = random.Random(seed), site, clock, site.config
        self.now_s, self.runs, self.truth, self.backups = NEW_YEAR_S, [], Truth(), []
        self.parents, self.nodes = {"physics": "science", "optics": "science", "music": "arts"}, ("n1", "n2", "n3")
        self.charges_expired = False

    def steps(self):
        """Every kind at least once."""
        kinds = [self.listing, self.listing_in_another_zone, self.change_zone, self.rename, self.change_settings]
        kinds += [self.change_tree, self.change_nodes, self.recording, self.wrong_clock, self.expire, self.back_up]
        kinds += [self.restore, self.follow]
        steps = kinds + self.random.choices([*kinds, self.listing, self.listing_in_another_zone], k=STEPS - len(kinds))
        self.random.shuffle(steps)
        return steps

    def pass_time(self):
        """Jobs run on each node, a day or more from any step, so that none straddles a change of the tree."""
        for node in ("n1", "n2", "n3"):
            start_s = self.now_s + DAY_S + 900 * self.random.randrange(8 * 96)
            end_s = start_s + 900 * self.random.choice([2, 4, 8] if node == "n1" else [1, 20, 150])
            who = self.random.choice(["ada", "bo"]), self.random.choice(sorted(self.parents))
            if not any(map(is_ambiguous, (start_s - 600, start_s, end_s))):
                self.runs.append(Run(str(100 + len(self.runs)), *who, node, start_s, end_s, self.random.randint(1, 4)))
        self.now_s += STEP_S
        self.clock.move_to(self.now_s)

    def _some_runs(self):
        first = self.random.randrange(len(self.runs))
        return self.runs[first : first + self.random.randint(1, 25)]

    def _list(self, runs, written):
        status, _, error = self.site.list_jobs(runs, written, self.random.choice([None, self.config.cluster]))
        if status == 0:
            self.truth.listed.update(runs)
        return error if status else None

    def listing(self):
        assert self._list(self._some_runs(), self.random.choice([str, in_zone(self.config.zone)])) is None

    def listing_in_another_zone(self):
        """Only a job that is known can show that the zone is wrong."""
        if self.truth.listed:
            runs = sorted({*self._some_runs(), self.random.choice(sorted(self.truth.listed))})
            refusal = self._list(runs, in_zone(self.random.choice([one for one in ZONES if one != self.config.zone])))
            assert refusal is None or "zone" in refusal

    def change_zone(self):
        self.config.zone = self.random.choice([one for one in ZONES if one != self.config.zone])
        self.site.save_settings()

    def rename(self):
        self.config.cluster = self.random.choice([one for one in NAMES if one != self.config.cluster])
        self.site.save_settings()
        self.listing()

    def change_settings(self):
        choices = {"pue": [1.1, 1.3, 1.9], "g_per_kwh": [50, 700], "price": [0.1, 0.4], "idle_watts": [60, 140]}
        if not self.charges_expired:
            choices["sampled_idle_watts"] = [70, 130]
        for name in self.random.sample(sorted(choices), 2):
            setattr(self.config, name, self.random.choice(choices[name]))
        self.site.save_settings()

    def change_tree(self):
        group = self.random.choice(GROUPS)
        self.parents = {name: parent for name, parent in self.parents.items() if name != group}
        if not self.parents or self.random.random() < 0.6:
            self.parents[group] = self.random.choice(FACULTIES)
        self.follow()

    def change_nodes(self):
        self.nodes = ("n1", "n2", "n3", *self.random.sample(["x1", "x2", "x3"], self.random.randint(0, 3)))
        self.follow()

    def follow(self):
        poll = Poll(self.now_s, self.parents, self.nodes)
        self.truth.listed |= self.site.follow(poll, self.runs)
        self.truth.polls.append(poll)

    def _recent_on_sampled_node(self):
        """Samples for a day that has expired are not charged, and the log says so."""
        return [run for run in self.runs if run.node == "n1" and run.start_s > self.now_s - 2 * STEP_S]

    def recording(self):
        runs = self._recent_on_sampled_node()
        status, _, error = self.site.record(runs)
        assert status == 0, error
        self.truth.sampled.update(runs)

    def wrong_clock(self):
        for run in self._recent_on_sampled_node()[-1:]:
            self.site.collect(run, self.now_s, self.random.choice(CLOCK_ERRORS_S))
            self.truth.sampled.add(run)

    def expire(self):
        """The watcher's turns remove samples after 30 days. This removes charges too, after 90."""
        self.charges_expired = True
        self.site.file.write_text(self.config.text() + "[retention]\nsamples_days = 30\ncharges_days = 90\n")
        with self.site.watcher() as books:
            books.expire()
        self.site.save_settings()

    def back_up(self):
        path = self.site.folder / f"backup-{len(self.backups)}.db"
        status, _, error = self.site.command("backup", path)
        assert status == 0, error
        self.backups.append((path, copy.deepcopy(self.truth)))

    def restore(self):
        if not self.backups:
            self.back_up()
        self.follow()  # as a watcher has, up to its stop
        path, truth = self.random.choice(self.backups)
        status, _, error = self.site.command("restore", path)
        assert status == 0, error
        self.truth = replace(copy.deepcopy(truth), polls=self.truth.polls)  # The site's dates are kept.

    def check(self):
        config, truth = self.config, self.truth
        energies_j = {run: config.energy_j(run, run in truth.sampled) for run in truth.listed | truth.sampled}
        report = self.site.answer("report", "--since", "2020-01-01", "--until", "2030-01-01")
        jobs = sorted((job["id"], round(job["energy_j"])) for job in report["jobs"])
        assert jobs == sorted((run.id, round(joules)) for run, joules in energies_j.items())
        kwh = sum(energies_j.values()) * config.pue / KWH
        found = [report["totals"][name] or 0 for name in ("co2e_g", "cost")]
        assert found == approx([kwh * config.g_per_kwh, kwh * config.price])
        for faculty in FACULTIES:
            totals = self.site.answer("report", "--since", "2020-01-01", "--account", faculty)["totals"]
            own_j = sum(energies_j[run] for run in truth.listed if truth.faculty(run) == faculty)
            assert (totals["energy_j"] or 0) == approx(own_j), faculty

    def clean_totals(self, site):
        for poll in self.truth.polls:
            self.clock.move_to(poll.time_s)
            site.follow(poll, [])
        self.clock.move_to(self.now_s)
        assert not self.truth.listed or site.list_jobs(sorted(self.truth.listed))[0] == 0
        assert not self.truth.sampled or site.record(sorted(self.truth.sampled))[0] == 0
        return site.totals()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_books_equal_a_clean_import_of_the_same_truth(seed, tmp_path, database_location):
    def new_site(name, config):
        return Site(tmp_path / name, database_location(tmp_path / f"{name}.db"), config)

    with time_machine.travel(NEW_YEAR_S, tick=False) as clock:
        year = Year(seed, new_site("site", Config()), clock)
        year.follow()
        for step in (*year.steps(), year.follow):
            year.pass_time()
            print(datetime.fromtimestamp(year.now_s, UTC).date(), step.__name__)
            step()
            year.check()
        status, out, error = year.site.command("audit")
        assert status == 0, out + error
        totals = year.site.totals()
        assert {"jobs", "modelled idle"} <= {line for _, _, line, _ in totals}
        clean = year.clean_totals(new_site("clean", year.config))
        both = {key: (totals.get(key, 0), clean.get(key, 0)) for key in totals | clean}
        assert {key: pair for key, pair in both.items() if pair[0] != approx(pair[1])} == {}
