"""Small jobs and settings for the tests of energy and carbon."""

import tomllib
from datetime import datetime

from joulebook.analyzer.accounting import estimate_energy
from joulebook.analyzer.analysis import build_report
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.facility import Facilities
from joulebook.analyzer.fleet import Fleet
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.settings import settings_from


def at(text):
    return datetime.fromisoformat(text + "+00:00").timestamp()


START_S = at("2026-03-02T10:00")
NODE = "[[hardware]]\ncores = 64\nmemory_gb = 256\nidle_watts = 200\nmax_watts = 840\n"


def settings_of(text):
    return settings_from(tomllib.loads(text))


def fleet_of(text="", nodes=()):
    return Fleet(settings_of(text), nodes, Assumptions())


def job(cpus=32, use=1.0, *, start_s=START_S, elapsed_s=3600, **fields):
    """A finished job on n01 that kept `use` of its CPUs busy."""
    usual = {"id": "1", "user": "alice", "state": "COMPLETED", "node_list": "n01", "nodes": 1}
    if start_s is not None:
        usual["end_s"] = start_s + (elapsed_s or 0) + fields.get("suspended_s", 0)
    if use is not None:
        usual["cpu_time_s"] = use * cpus * elapsed_s
    return Job(cpus=cpus, start_s=start_s, elapsed_s=elapsed_s, **usual | fields)


def energies_of(jobs, text=NODE):
    return estimate_energy(jobs, fleet_of(text))


def report_of(jobs, text="", *, query=None, energies=None, notes=()):
    fleet, settings = fleet_of(text), settings_of(text)
    return build_report(
        Listing(jobs, notes=list(notes)),
        energies or estimate_energy(jobs, fleet),
        fleet,
        settings,
        facilities=Facilities(settings, fleet.assumptions),
        query=query or JobQuery(),
        flags=lambda job, suggestion: None,
    )


def mentions(sentences, words):
    return any(words in sentence for sentence in sentences)
