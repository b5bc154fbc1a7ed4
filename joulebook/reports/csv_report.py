"""The report as CSV: a row for each job, or for each group, under the names that the JSON uses."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TextIO

from msgspec.structs import astuple

from joulebook.analyzer.breakdown import walk
from joulebook.analyzer.totals import Group, LeftOut, group
from joulebook.core.results import ALWAYS, DOMAINS, JobReport, Report, Span
from joulebook.core.text import printable
from joulebook.core.zones import utc_text
from joulebook.reports.json_report import PERIOD_FIGURES, group_fields, job_fields
from joulebook.reports.view import View

_JOB_COLUMNS = (
    *("id", "attempt", "cluster", "user", "account", "partition", "name", "state", "start", "end", "elapsed_s"),
    *("time_limit_s", "nodes", "cpus", "gpus", "cpu_time_s", "cpu_efficiency", "memory_bytes", "peak_memory_bytes"),
    *("memory_efficiency", "energy_j", "energy_basis", "wasted_energy_j", "facility_energy_j", "co2e_g", "findings"),
    *("array_id", "submit", "exit_code", "node_list", "cpu_hours", "gpu_type", "gpu_utilization", "embodied_co2e_g"),
    *("cost", "notes"),
)
_GROUP_COLUMNS = (
    *("jobs", "failed_jobs", "cpu_hours", "gpu_hours", "cpu_efficiency", "memory_efficiency", "energy_j"),
    *("energy_basis", "wasted_energy_j", "failed_energy_j", "facility_energy_j", "co2e_g", "embodied_co2e_g", "cost"),
)
# A part of a job has a row with these, and none of the figures that people add up.
PART_COLUMNS: dict[str, type] = {"part_of": str, "part_manager": str, "part_kind": str, "part_energy_j": float}
_SUGGESTED = tuple(f"suggested_{name}" for name in ("cpus", "memory_bytes", "time_limit_s", "gpus", "flags"))
_BASIS = ("suggested_runs", "suggested_words", "suggested_note")
_basis = attrgetter("runs", "words", "note")
# Only in a report on a period. Its totals are the sums of these.
_PERIOD_COLUMNS = ("crosses_period", *(f"period_{name}" for name in PERIOD_FIGURES))
_period_cells = attrgetter(*PERIOD_FIGURES)
_NO_PART = (None,) * len(PART_COLUMNS)
_job_cells = attrgetter(*_JOB_COLUMNS)
_TEXT_COLUMNS = ("id", "cluster", "user", "account", "partition", "name", "state", "array_id", "node_list", "gpu_type")
_AT = {name: position for position, name in enumerate(_JOB_COLUMNS)}
_TEXT_AT = [*(_AT[name] for name in (*_TEXT_COLUMNS, "findings", "notes")), -1]  # The last has the suggested flags.
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(report: Report, view: View, stream: TextIO) -> None:
    if view.by:
        header = (view.by, *_GROUP_COLUMNS, *(f"jobs_without_{name}" for name in LeftOut.__struct_fields__))
        write_csv_rows(header, map(_group_row, group(report.jobs, view.by, view.zone, report.span)), stream)
    else:
        domains = (f"{domain}_energy_j" for domain in DOMAINS)
        writer = csv.writer(stream, lineterminator="\n")
        header = (*_JOB_COLUMNS, *domains, "sampled_share", *_SUGGESTED, *PART_COLUMNS, *_BASIS)
        header += () if report.span == ALWAYS else _PERIOD_COLUMNS
        writer.writerow(header)
        for entry in report.jobs:
            writer.writerow(_job_row(entry, report.span))
            for fields in part_rows(entry) if entry.breakdowns else ():
                writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in map(fields.get, header))


def part_rows(entry: JobReport) -> Iterator[dict[str, str | float | None]]:
    for breakdown in entry.breakdowns:
        for owner, part in walk(breakdown.parts, entry.job.id):
            named = {name: getattr(part, name) for name in ("id", "user", "name", "state")}
            own = dict(zip(PART_COLUMNS, (owner, breakdown.manager, part.kind, part.energy_j)))
            yield {**named, "cluster": entry.job.cluster, **own}


def write_csv_rows(header: Sequence[str], rows: Iterable[Iterable[object]], stream: TextIO) -> None:
    """None becomes an empty cell, and text stays text in a spreadsheet."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


@lru_cache(maxsize=4096)
def _inert(text: str) -> str:
    if not text.isprintable():
        text = printable(text)
    if ";" in text:
        # Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
        return ";".join(map(_inert, text.split(";")))
    return "'" + text if text.lstrip(' "').startswith(_FORMULA_STARTS) else text


def _job_row(entry: JobReport, span: Span) -> list[object]:
    fields, job = job_fields(entry, span), entry.job
    row = [
        *_job_cells(fields),
        *fields.domains_j.values(),
        job.sampled_share,
        *astuple(fields.suggestion)[: len(_SUGGESTED)],
    ]
    for name, time_s in (("start", job.start_s), ("end", job.end_s), ("submit", job.submit_s)):
        row[_AT[name]] = None if time_s is None else utc_text(time_s)
    row[_AT["findings"]] = " ".join([finding.rule for finding in entry.findings])
    row[_AT["notes"]] = " ".join(job.notes)
    for at in _TEXT_AT:
        row[at] = row[at] and _inert(row[at])
    runs, words, note = _basis(fields.suggestion)
    row += (*_NO_PART, runs, words and _inert(words), note and _inert(note))
    if span != ALWAYS:
        row += (1, *fields.in_period.values()) if fields.in_period else (0, *_period_cells(fields))
    return row


def _group_row(found: Group) -> tuple[object, ...]:
    fields = group_fields(found)
    return (found.key, *(fields[name] for name in _GROUP_COLUMNS), *fields["jobs_left_out"].values())
