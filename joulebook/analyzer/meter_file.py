"""Reads a facility meter's readings from a CSV file or a workbook."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, tzinfo
from itertools import islice, pairwise
from statistics import median_low
from typing import Literal, NamedTuple, get_args

from joulebook.analyzer.statement import Reading
from joulebook.core.errors import InputError, LimitError
from joulebook.core.units import HOUR_S, J_PER_KWH
from joulebook.io.cells import TimeReader, is_blank, may_group_with_points, parse_number, uses_decimal_comma
from joulebook.io.inputs import input_name, open_input
from joulebook.io.tables import header_key, read_table

# What a value beside one time is: a count that rises, or the energy of the interval that starts or ends then.
Form = Literal["register", "start", "end"]
FORMS: tuple[Form, ...] = get_args(Form)

MAX_ROWS = 1_000_000
_MAX_KWH = 1e13
_J_PER_PREFIX = {"": HOUR_S, "k": J_PER_KWH, "m": 1e3 * J_PER_KWH, "g": 1e6 * J_PER_KWH}
# The last letter of a word is no prefix: peak_wh, SystemWh and ReadingWh are in Wh.
_ENERGY = re.compile(
    r"(?:(?<![A-Za-z])([kKmMgG])|([kK]|M|m(?=w)|(?<=[a-z])G))?(?i:w[\W_]?h)[\W_]*$|^[\W_]*([kKmMgG])(?i:wh)"
)
_NO_ENERGY = re.compile("perkwh|permwh|co2|price|cost|rate|tariff")
_REGISTER = re.compile("register|cumulative|counter|index")
_START = re.compile(r"(period|interval)?(start|from|begin)(date|time|datetime)?(utc)?")
_END = re.compile(r"(period|interval)?(end|until|to)(date|time|datetime)?(utc)?")
_TIME = re.compile(r"(reading)?(date|time|datetime|timestamp|day)(utc)?")
# Months, and days around a change of the clocks, differ in length.
_STEP_TOLERANCE = 1.25

logger = logging.getLogger(__name__)


class _Row(NamedTuple):
    line: int
    times_s: tuple[float, ...]
    energy_j: float | None


def read_meter_file(file: str, zone: tzinfo, form: Form | None, day_first: bool | None) -> list[Reading]:
    """In order, and without overlaps. One bad row refuses the file, since a statement would be compared with it."""
    name = input_name(file)
    with open_input(file) as stream:
        table = read_table(stream, name, lambda titles: bool(_energy_columns(titles) and _time_columns(titles)))
        if table is None:
            raise InputError(
                f"{name} has no header with a time and an energy in Wh, kWh or MWh. "
                "Give it one such as start,end,kwh or time,register_kwh. Multiply a power in W or kW by its hours."
            )
        cells = list(islice(table.rows, MAX_ROWS + 1))
    if len(cells) > MAX_ROWS:
        raise LimitError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Import it in parts.")
    header, energies, columns = table.header, _energy_columns(table.header), _time_columns(table.header)
    if len(energies) > 1:
        raise InputError(f"{name} has several energy columns: {', '.join(header[at] for at in energies)}. Keep one.")
    [(energy_at, j_per_unit)] = energies.items()
    cells = [(line, own) for line, own in cells if _is_reading(own, columns)]
    texts = [[" ".join(own[at] for at in places).strip() for places in columns.values()] for _, own in cells]
    in_utc = any(header_key(header[at]).endswith("utc") for places in columns.values() for at in places)
    times = TimeReader(name, UTC if in_utc else zone, day_first)
    times.settle(text for own in texts for text in own)
    in_doubt = may_group_with_points(table.delimiter, (own[0] for own in texts))
    comma = uses_decimal_comma((own[energy_at] for _, own in cells), name, doubt_points=in_doubt)

    rows = []
    for (line, own), own_times in zip(cells, texts):
        try:
            if any(own[len(header) :]):
                raise ValueError("it has more cells than the header. Quote numbers that have a decimal comma")
            energy_j = None if is_blank(own[energy_at]) else parse_number(own[energy_at], comma) * j_per_unit
            if energy_j is not None and not 0 <= energy_j <= _MAX_KWH * J_PER_KWH:
                raise ValueError(f"{own[energy_at][:40]!r} is not an energy from 0 to {_MAX_KWH:.0e} kWh")
            rows.append(_Row(line, tuple(map(times.read, own_times)), energy_j))
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {error}. Nothing was imported.") from None
    rows = _in_order(rows, times, name)
    is_register = form == "register" or (form is None and bool(_REGISTER.search(header_key(header[energy_at]))))
    if len(columns) == 2 and not is_register:
        found = [(row.line, _span_s(row, times), row.energy_j) for row in rows]
    elif is_register:
        found = _from_register(rows, name)
    else:
        found = _from_intervals(rows, form or next(iter(columns)), name)
    return _checked(found, name)


_Found = list[tuple[int, tuple[float, float], float | None]]


def _energy_columns(titles: Sequence[str]) -> dict[int, float]:
    return {
        at: _J_PER_PREFIX["".join(found.groups("")).lower()]
        for at, title in enumerate(titles)
        if len(title) < 200
        and (found := _ENERGY.search(unicodedata.normalize("NFKC", title)))
        and not _NO_ENERGY.search(header_key(title))
    }


def _time_columns(titles: Sequence[str]) -> dict[str, list[int]]:
    """A time can be in two columns, of a date and a clock."""
    keys = list(map(header_key, titles))

    def places(pattern: re.Pattern[str]) -> list[int]:
        return sorted((at for at, key in enumerate(keys) if pattern.fullmatch(key)), key=lambda at: "time" in keys[at])

    edges = {edge: own for edge, pattern in (("start", _START), ("end", _END)) if (own := places(pattern))}
    return edges or ({"time": places(_TIME)} if places(_TIME) else {})


def _is_reading(cells: Sequence[str], columns: dict[str, list[int]]) -> bool:
    """A total is none, nor is a row without a digit, such as one of units."""
    is_total = any(header_key(cells[at]) in ("total", "sum") for places in columns.values() for at in places)
    return not is_total and any(map(str.isdigit, "".join(cells)))


def _in_order(rows: list[_Row], times: TimeReader, name: str) -> list[_Row]:
    """When the clocks go back, a local time that comes again is the second pass."""
    seen: dict[float, _Row] = {}
    for row in rows if not rows or rows[0].times_s <= rows[-1].times_s else reversed(rows):
        if row.times_s[0] in seen and times.saw_local_time and times.second_pass(row.times_s[0]) != row.times_s[0]:
            row = row._replace(times_s=tuple(map(times.second_pass, row.times_s)))
        first = seen.setdefault(row.times_s[0], row)
        if first[1:] != row[1:]:
            raise InputError(f"{name}, lines {first.line} and {row.line} differ for one time. Keep one meter's rows.")
    return [seen[time_s] for time_s in sorted(seen)]


def _span_s(row: _Row, times: TimeReader) -> tuple[float, float]:
    start_s, end_s = row.times_s
    return start_s, times.second_pass(end_s) if end_s <= start_s and times.saw_local_time else end_s


def _from_register(rows: list[_Row], name: str) -> _Found:
    found: _Found = []
    known = [(row.line, row.times_s[-1], row.energy_j) for row in rows if row.energy_j is not None]
    for (_, start_s, before_j), (line, end_s, after_j) in pairwise(known):
        if after_j < before_j:
            logger.warning("%s, line %d: the register falls, so the time since the line before is left out", name, line)
        else:
            found.append((line, (start_s, end_s), after_j - before_j))
    return found


def _from_intervals(rows: list[_Row], edge: str, name: str) -> _Found:
    if edge == "time":
        raise InputError(
            f"{name} does not say what its values are. Give --readings register for a count that rises, "
            "or --readings start or end for the energy of the interval that starts or ends at each time."
        )
    if len(rows) < 2:
        raise InputError(f"{name} has under two rows, so its interval is unknown. Give it the columns start,end,kwh.")
    steps_s = [after.times_s[0] - before.times_s[0] for before, after in pairwise(rows)]
    usual_s = median_low(steps_s)
    # A longer step is a gap in the readings.
    lengths_s = [step_s if step_s <= usual_s * _STEP_TOLERANCE else usual_s for step_s in steps_s]
    if edge == "start":
        spans_s = [(row.times_s[0], row.times_s[0] + own_s) for row, own_s in zip(rows, [*lengths_s, usual_s])]
    else:
        spans_s = [(row.times_s[0] - own_s, row.times_s[0]) for row, own_s in zip(rows, [usual_s, *lengths_s])]
    return [(row.line, span_s, row.energy_j) for row, span_s in zip(rows, spans_s)]


def _checked(found: _Found, name: str) -> list[Reading]:
    readings: list[Reading] = []
    for line, (start_s, end_s), energy_j in found:
        if energy_j is None:
            continue
        if round(end_s) <= round(start_s):
            raise InputError(f"{name}, line {line} does not end after its start. An end is exclusive.")
        if readings and round(start_s) < readings[-1].end_s:
            raise InputError(f"{name}, line {line} overlaps the reading before it. Keep one meter's rows.")
        readings.append(Reading(round(start_s), round(end_s), energy_j))
    if not readings:
        raise InputError(f"{name} holds no reading below its header. A register needs two.")
    return readings
