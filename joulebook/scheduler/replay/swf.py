"""Reads the Standard Workload Format of the Parallel Workloads Archive, also once a spreadsheet has saved it."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from joulebook.core.errors import InputError
from joulebook.core.jobs import Job, Listing, Skipped
from joulebook.io.cells import is_blank, parse_number, uses_decimal_comma
from joulebook.io.inputs import decode, head, text_lines
from joulebook.io.tables import is_workbook, split_quoted, workbook_sheets
from joulebook.scheduler.replay.workload import History

FIELDS = 18
_LARGEST_VALUE = 1e10  # Later than the year 2200 in seconds, and more CPUs than any machine has.

_ROWS_LOOKED_AT = 300
_NUMBER = re.compile(r"[-+−]?\d[\d.,\s'’]*(?:[eE][-+]?\d+)?")
_HEADER = re.compile(r"\b(UnixStartTime|MaxProcs|MaxNodes)\s*:[\s,;\"]*(\d{1,10})\b", re.IGNORECASE)
_STATES = {0: "FAILED", 4: "FAILED", 5: "CANCELLED"}
_STATUSES = frozenset(range(-1, 6))
_PARTIAL_RUNS = (2, 3, 4)
_NO_START = "{} gives no UnixStartTime, so it starts on 1970-01-01. Add the line `; UnixStartTime: SECONDS`."

_Row = tuple[int, list[str], bool]  # the line, its cells, and whether white space parted them


class _Fields(NamedTuple):
    """In the format's order. A negative value is unknown."""

    number: float
    submit_s: float
    wait_s: float
    run_s: float
    cpus: float
    cpu_time_per_cpu_s: float
    used_memory_kb: float
    requested_cpus: float
    time_limit_s: float
    requested_memory_kb: float
    status: float
    user: float
    group: float
    executable: float
    queue: float
    partition: float
    preceding_job: float
    think_time_s: float


def is_swf(stream: BinaryIO, name: str) -> bool:
    """By its header, or by a row of 18 numbers. It reads nothing but a workbook, whose stream must be seekable."""
    start = head(stream)
    if is_workbook(start):
        rows = list(islice(_rows(stream, name), _ROWS_LOOKED_AT))
        stream.seek(0)
    else:
        rows = [(0, *_cells(line)) for line in decode(start).splitlines()[:_ROWS_LOOKED_AT]]
    return any(
        bool(_HEADER.search(" ".join(cells)))
        if _is_comment(cells)
        else len(cells) >= FIELDS and all(map(_NUMBER.fullmatch, cells[:FIELDS]))
        for _, cells, _ in rows
    )


def read_swf(stream: BinaryIO, name: str) -> History:
    header: dict[str, int] = {}
    skipped: list[Skipped] = []
    jobs: list[Job] = []
    parts: dict[str, Job] = {}
    notes = []
    for fields in _numbers(_rows(stream, name), name, header, skipped):
        job = _job(fields, header.get("unixstarttime", 0))
        if fields.status not in _PARTIAL_RUNS:
            jobs.append(job)
        else:
            parts[job.id] = _continued(parts[job.id], job) if job.id in parts else job
    if parts:
        # A log may hold a job's partial runs, a line that sums them up, or both.
        summed = {job.id for job in jobs}
        jobs += [job for job in parts.values() if job.id not in summed]
        notes.append(f"The partial runs of a job in {name} are replayed as one run.")
    if not jobs and skipped:
        raise InputError(f"{name} holds no job that can be read. Line {skipped[0].line}: {skipped[0].reason}.")
    if "unixstarttime" not in header:
        notes.append(_NO_START.format(name))
    listing = Listing(jobs, skipped, notes)
    return History(listing, cpus=header.get("maxprocs") or None, node_count=header.get("maxnodes") or None)


def _rows(stream: BinaryIO, name: str) -> Iterator[_Row]:
    if is_workbook(head(stream)):
        for rows in workbook_sheets(stream, name):
            for number, cells in rows:
                cells = _without_margins(cells)
                # A pasted trace has each line in one cell.
                yield (number, *_cells(cells[0])) if len(cells) == 1 else (number, cells, False)
    else:
        for number, line in text_lines(stream, name):
            yield number, *_cells(line)


def _cells(line: str) -> tuple[list[str], bool]:
    words = line.split()
    if ";" not in line and "," not in line and '"' not in line and line.count("\t") < FIELDS - 1:
        return words, True
    for delimiter in "\t;,":
        if line.count(delimiter) >= FIELDS - 1:
            cells = _without_margins(split_quoted(line, delimiter) or [])
            if len(cells) >= FIELDS or not cells:
                return cells, False
    return line.replace('"', " ").split(), True


def _without_margins(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    filled = [index for index, cell in enumerate(cells) if cell]
    if len(filled) == FIELDS:
        return [cells[index] for index in filled]
    return cells[filled[0] : filled[-1] + 1] if filled else []


def _is_comment(cells: list[str]) -> bool:
    """So are a title and the names of the columns."""
    return not cells or cells[0].startswith((";", "#")) or not any(map(_NUMBER.fullmatch, cells[:2]))


def _numbers(rows: Iterable[_Row], name: str, header: dict[str, int], skipped: list[Skipped]) -> Iterator[_Fields]:
    """Fills `header` as it goes, so that each of several joined files keeps its own start."""
    from_spreadsheet: list[tuple[int, list[str]]] = []
    for number, cells, spaced in rows:
        if _is_comment(cells):
            header.update((key.lower(), int(value)) for key, value in _HEADER.findall(" ".join(cells)))
        elif not spaced:
            from_spreadsheet.append((number, cells))
        elif fields := _parsed(number, cells, None, name, skipped):
            yield fields
    comma = uses_decimal_comma((cell for _, cells in from_spreadsheet for cell in cells if not cell.isdecimal()), name)
    for number, cells in from_spreadsheet:
        if fields := _parsed(number, cells, comma, name, skipped):
            yield fields


def _parsed(line: int, cells: list[str], comma: bool | None, name: str, skipped: list[Skipped]) -> _Fields | None:
    try:
        if len(cells) < FIELDS or (len(cells) > FIELDS and _NUMBER.fullmatch(cells[FIELDS])):
            raise ValueError(f"it has {len(cells)} fields, and SWF has {FIELDS}")
        fields = _Fields._make(_values(cells[:FIELDS], comma))
        if not all(abs(value) < _LARGEST_VALUE for value in (*fields[:6], *fields[7:9], *fields[10:16])):
            raise ValueError(f"a value is not below {_LARGEST_VALUE:g}, the limit. Times must be in seconds")
        if fields.status not in _STATUSES or fields.cpus % 1 or fields.number < 0:
            raise ValueError("its job number, CPUs or status cannot be right. The fields must be in SWF's order")
    except ValueError as error:
        skipped.append(Skipped(name, line, str(error)))
        return None
    return fields


def _values(cells: list[str], comma: bool | None) -> list[float]:
    if not comma:
        try:
            return list(map(float, cells))
        except ValueError:
            pass
    return [-1 if is_blank(cell) else parse_number(cell, comma) for cell in cells]


def _job(fields: _Fields, start_s: int) -> Job:
    cpus = _positive(fields.cpus) or _positive(fields.requested_cpus)
    submit_s = start_s + fields.submit_s if fields.submit_s >= 0 else None
    began_s = submit_s + fields.wait_s if submit_s is not None and fields.wait_s >= 0 else None
    return Job(
        id=f"{fields.number:.0f}",
        user=_label(fields.user),
        account=_label(fields.group),
        name=_label(fields.executable),
        partition=_label(fields.partition) or _label(fields.queue),
        state=_STATES.get(int(fields.status), "COMPLETED"),
        submit_s=submit_s,
        start_s=began_s,
        end_s=began_s + fields.run_s if began_s is not None and fields.run_s >= 0 else None,
        elapsed_s=fields.run_s if fields.run_s >= 0 else None,
        time_limit_s=_positive(fields.time_limit_s),
        cpus=cpus,
        cpu_time_s=fields.cpu_time_per_cpu_s * cpus if cpus and fields.cpu_time_per_cpu_s >= 0 else None,
    )


def _continued(job: Job, part: Job) -> Job:
    cpu_time_s = None if job.cpu_time_s is None or part.cpu_time_s is None else job.cpu_time_s + part.cpu_time_s
    elapsed_s = (job.elapsed_s or 0) + (part.elapsed_s or 0)
    end_s = None if job.start_s is None else job.start_s + elapsed_s
    return replace(job, state=part.state, elapsed_s=elapsed_s, end_s=end_s, cpu_time_s=cpu_time_s)


def _positive(value: float) -> float | None:
    return value if value > 0 else None


def _label(value: float) -> str | None:
    return f"{value:.0f}" if value >= 0 else None
