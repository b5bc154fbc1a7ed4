"""A database with two simulated weeks of three users' jobs, for the tests of mail."""

import tomllib
from email import message_from_bytes, policy

from joulebook.books.books import Books
from joulebook.core.jobs import Job, Request
from joulebook.core.settings import settings_from
from joulebook.core.units import GIB
from joulebook.reports.mail.records import Period
from tests.support.reports import at

DAY_S = 86400
WEEK = Period(int(at("2026-03-09T00:00Z")), int(at("2026-03-16T00:00Z")))
WEEK_FLAGS = ("--since", "2026-03-09", "--until", "2026-03-16")
SITE_TOML = """
[site]
cluster = "lab"
timezone = "UTC"
pue = 1.2
[carbon]
intensity = 250
[manager]
kind = "none"
[[hardware]]
cores = 64
memory_gb = 256
idle_watts = 200
max_watts = 840
"""


def settings_with(**mail):
    return settings_from(tomllib.loads(SITE_TOML) | {"mail": mail})


def job(number, user, name, day, *, hours=10.0, cpus=32, use=0.95, week=WEEK, **fields):
    """It starts at 08:00 on that day of the week, which may be below 0. With 32 CPUs it draws 100 W + use x 320 W."""
    start_s, elapsed_s = week.since_s + day * DAY_S + 8 * 3600, hours * 3600
    usual = {"cluster": "lab", "account": "physics", "partition": "main", "state": "COMPLETED", "nodes": 1, "gpus": 0}
    usual |= {"submit_s": start_s - 60, "start_s": start_s, "end_s": start_s + elapsed_s, "elapsed_s": elapsed_s}
    usual |= {"memory_bytes": 64 * GIB, "peak_memory_bytes": 56 * GIB, "time_limit_s": 1.2 * elapsed_s}
    usual |= {"cpus": cpus, "cpu_time_s": cpus * elapsed_s * use, "node_list": "n1", "tasks": 1}
    usual |= {"request": Request(tasks=1)}
    return Job(id=str(number), user=user, name=name, **(usual | fields))


def usual_jobs(week=WEEK):
    return [
        *(job(7100 + day, "alice", "align-reads", day, use=0.25, week=week) for day in (-5, -4, 0, 1, 2, 3)),
        *(job(7200 + day, "bob", "solve-flow", day, account="chemistry", week=week) for day in (0, 1)),
        job(7300, "carol", "fit-spectra", 2, use=0.1, account="optics", week=week),
    ]


def store_jobs(database, jobs, settings=None):
    books = Books(database, settings or settings_with())
    books.put_jobs(jobs)
    books.catch_up()


def parsed(data):
    """The mail, its plain text and its HTML."""
    message = message_from_bytes(data, policy=policy.default)
    return message, *(message.get_body((kind,)).get_content() for kind in ("plain", "html"))
