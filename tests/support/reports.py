"""Finished reports, made by hand, for the tests of totals and output."""

import io
from datetime import datetime

from joulebook.analyzer.advice import Advisor, jobs_by_user
from joulebook.core.jobs import Job
from joulebook.core.results import Energy, JobReport
from joulebook.reports.view import View

KWH = 3_600_000


def at(text):
    return datetime.fromisoformat(text).timestamp()


def entry(id="1", *, kwh=1.0, hours=1.0, cpus=4, use=0.5, start="2026-03-02T10:00Z", energy=None, extra=None, **fields):
    """A job at PUE 1.5 and 100 g/kWh. `fields` go to the Job, `energy` to its Energy and `extra` to the JobReport."""
    job = {"name": "train", "user": "alice", "state": "COMPLETED", "gpus": 0, "cpus": cpus, "elapsed_s": hours * 3600}
    job |= {"start_s": at(start), "end_s": at(start) + hours * 3600}
    known = kwh is not None
    return JobReport(
        job=Job(id=id, **(job | fields)),
        energy=Energy(**({"total_j": kwh * KWH, "basis": "modelled"} | (energy or {}))) if known else None,
        cpu_hours=cpus * hours,
        cpu_efficiency=use,
        facility_energy_j=kwh * KWH * 1.5 if known else None,
        co2e_g=kwh * 150 if known else None,
        **(extra or {}),
    )


def advise(reports, settings, flags):
    """For reports that hold all the runs that are known."""
    return Advisor(settings, flags, user_jobs=jobs_by_user(report.job for report in reports)).advise(reports)


def written(writer, report, **view):
    stream = io.StringIO()
    writer(report, View(**view), stream)
    return stream.getvalue()
