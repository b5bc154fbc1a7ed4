"""Builds the rows that Slurm would record of a job, and reads them as `report` does."""

from datetime import UTC, datetime, timedelta

from joulebook.analyzer.analysis import analyse
from joulebook.core.jobs import JobQuery
from joulebook.core.settings import settings_from
from joulebook.managers.lookup import flag_writer
from tests.support.slurm_dumps import dump, read

FIRST = datetime(2026, 5, 4, tzinfo=UTC)


def clock(hours):
    seconds = round(hours * 3600)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def row(job_id, hours, *, at=0, cpus=16, gb=64, nodes=1, busy=None, state="COMPLETED", **cells):
    """`at` and `hours` place it in time, and `busy` is the mean number of CPUs in use."""
    start, end = ((FIRST + timedelta(hours=one)).strftime("%Y-%m-%dT%H:%M:%S") for one in (at, at + hours))
    return {
        "JobID": job_id,
        "State": state,
        "Start": start,
        "End": end,
        "Elapsed": clock(hours),
        "AllocTRES": f"cpu={cpus},mem={gb}G,node={nodes}",
        "NodeList": f"n[1-{nodes}]",
        "TotalCPU": "" if busy is None else clock(busy * hours),
        "MaxRSS": "",
        "NTasks": "",
        **cells,
    }


def job(job_id, hours, *, limit=12, name="work", **fields):
    head = row(job_id, hours, **fields)
    return {
        "Submit": head["Start"],
        "User": "ann",
        "Partition": "main",
        "JobName": name,
        "Timelimit": clock(limit),
    } | head


def step(job_id, hours, rss, *, tasks=1, **fields):
    return row(job_id, hours, MaxRSS=rss, NTasks=tasks, **fields)


def shell(job_id, hours, **fields):
    """A script that only starts steps."""
    return step(f"{job_id}.batch", hours, "8M", **{"TotalCPU": "00:00:01", **fields})


def script(job_id, hours, rss, *, busy, state="COMPLETED", used=None, **fields):
    """A job whose script does the work itself."""
    size = {name: fields[name] for name in ("at", "cpus", "gb") if name in fields}
    own = {"TRESUsageInTot": used} if used else {}
    own_state = "CANCELLED" if state == "TIMEOUT" else state
    return [
        job(job_id, hours, busy=busy, state=state, **fields),
        step(f"{job_id}.batch", hours, rss, busy=busy, state=own_state, **size, **own),
    ]


def reported(*rows, nodes=(), query=None, **tables):
    settings = settings_from({"manager": {"kind": "none"}, **tables})
    reports = [
        analyse(
            read(dump(*rows), keep_steps=keep_steps),
            settings,
            nodes=nodes,
            query=query or JobQuery(),
            flags=flag_writer(settings),
        )
        for keep_steps in (False, True)
    ]
    listed, detailed = ([(one.findings, one.suggestion) for one in report.jobs] for report in reports)
    assert listed == detailed, "a list, which drops the steps, says what --job says"
    return reports[0]


def only(*rows, **options):
    (entry,) = reported(*rows, **options).jobs
    return entry


def rules(entry):
    return [finding.rule for finding in entry.findings]


def changes(entry):
    return bool(entry.suggestion and entry.suggestion.changes_request)
