"""Flux's case: output of a real instance, and a stand-in for the command."""

import json
from contextlib import contextmanager

from joulebook.core.jobs import JobKey
from joulebook.core.settings import Settings
from joulebook.core.settings.clusters import ManagerSettings
from tests.support import flux
from tests.support.contract import Case, Live

JOBS = flux.capture("jobs_recursive.json")
ONE_JOB = json.dumps(json.loads(JOBS)["jobs"][-1], indent=2).encode()


@contextmanager
def live(folder, monkeypatch):
    instance = flux.Instance(folder, monkeypatch)
    yield Live(
        settings=Settings(manager=ManagerSettings(kind="flux")),
        waiting=flux.WAITING,
        running=flux.RUNNING,
        ended=flux.ENDED,
        fail=lambda: instance.set(down=True),
    )


CASE = Case(
    listings={
        "flux jobs": JOBS,
        "journal": flux.capture("journal.ndjson"),
        "one job, its eventlog and R": b"\n".join([ONE_JOB, flux.capture("eventlog.ndjson"), flux.capture("R.json")]),
    },
    jobs={
        flux.ENDED: {"state": "COMPLETED", "user": "root", "cpus": 2, "tasks": 2, "time_limit_s": None, "gpus": None},
        flux.FAILED: {"state": "FAILED", "exit_code": 1, "cpu_time_s": None, "account": None},
        flux.TIMED_OUT: {"state": "TIMEOUT", "exit_code": 142, "time_limit_s": 1},
        flux.RUNNING: {"state": "RUNNING", "node_list": "vm", "cpus": 4, "elapsed_s": 5.14500880241394},
        flux.WAITING: {"state": "PENDING", "nodes": 4, "cpus": None, "blocked": False},
        flux.HELD: {"state": "PENDING", "blocked": True},
        flux.INNER: {"parent": JobKey(None, flux.BATCH, 1798191891.5219164), "raw_id": None},
    },
    with_a_bad_job=JOBS.replace(b'"t_submit": 1798191889.1731286', b'"t_submit": "noon"'),
    flags="-n 1 -c 2 -t 90m",
    live=live,
    moves={"priority": (flux.WAITING, "25"), "hold": (flux.WAITING, "held"), "drain": ("n3", "drained")},
)
