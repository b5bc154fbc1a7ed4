"""One node at 400 W for 30 minutes, with a busy job that pays 350 W and a sleeping one that pays 50 W."""

import tomllib

from joulebook.core.settings import settings_from
from tests.support.simulated_node import Work, every, power, sampled

TOML = """\
[site]
pue = 1.5
timezone = "UTC"
[carbon]
intensity = 200
[manager]
kind = "none"
[[hardware]]
nodes = "n1"
cores = 4
memory_gb = 16
idle_watts = 100
max_watts = 400
"""
SETTINGS = settings_from(tomllib.loads(TOML))
ENERGIES_J = {"1": 350 * 1800, "2": 50 * 1800}
WORK = [Work("1", 2, 2, start=0, end=1800), Work("2", 2, 0, start=0, end=1800)]


def blocks():
    return sampled(every(10, 1800), [power("node", 400)], WORK)


def fill(books):
    books.put_jobs([job.listed(user=user) for job, user in zip(WORK, ("alice", "bob"))])
    books.put_blocks(blocks())
    books.catch_up()
