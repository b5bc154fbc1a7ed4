"""Reads carbon intensities from a CSV file or a workbook."""

import re
from datetime import UTC, tzinfo
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.series import Point
from joulebook.analyzer.carbon.units import MAX_G_PER_KWH, to_g_per_kwh
from joulebook.core.errors import InputError, LimitError, SettingsError
from joulebook.core.settings import Settings
from joulebook.core.settings.site import Carbon
from joulebook.core.zones import DAY_FIRST, site_zone
from joulebook.io.cells import (
    DateOrderError,
    TimeReader,
    is_blank,
    may_group_with_points,
    parse_number,
    uses_decimal_comma,
)
from joulebook.io.inputs import open_input
from joulebook.io.tables import Table, header_key, read_table

MAX_ROWS = 1_000_000

# A line's number, its time and its intensity, as written.
_Row = tuple[int, str, str]

_TIME = re.compile(r"datetime|timestamp|^(point|start|local|utc)?(time|date)|^(from|start|hour|period|utc)(utc|gmt)?$")
_INTENSITY = re.compile(r"intensity|co2|carbon|kwh|^(value|actual|ci)$")
_NO_INTENSITY = re.compile(r"percent|lowcarbon|carbonfree|price|cost|index|unit|type|method|source|estimated")
_LIFE_CYCLE = re.compile(r"lifecycle|lca")
_ZONE_TITLES = ("zoneid", "zone", "region", "regionid", "zonename", "country")
_OUT_OF_RANGE = "is not an intensity from 0 to"
_UNIT_TITLES = ("unit", "units")


class _Columns(Struct, frozen=True):
    time: tuple[int, ...]  # a date and a time of day may stand apart
    intensity: int
    zone: int | None
    in_utc: bool
    to_g_per_kwh: float | None  # None where no unit is stated
    basis: str | None
    delimiter: str | None = None


def read_series_file(settings: Settings, assumptions: Assumptions) -> tuple[list[Point], str, str]:
    """The points of carbon.file, a phrase that cites it, and its basis. A fault in the file is one of the settings."""
    path = settings.path(settings.carbon.file or "").absolute()
    try:
        return _read(path, settings, assumptions)
    except DateOrderError as error:
        cause = str(error).partition(" Say which")[0]
        raise SettingsError(f'carbon.file: {cause} Set dates = "dmy" or "mdy" in [carbon].') from None
    except InputError as error:
        raise SettingsError(f"carbon.file: {error}") from None


def _read(path: Path, settings: Settings, assumptions: Assumptions) -> tuple[list[Point], str, str]:
    carbon, name = settings.carbon, path.name
    columns, rows = _titled_rows(path, carbon) or _untitled_rows(path, carbon, assumptions)
    times = TimeReader(name, UTC if columns.in_utc else _zone(settings), DAY_FIRST[carbon.dates])
    times.settle(time for _, time, _ in rows)
    decimal_comma = _has_decimal_comma(rows, columns, name)

    points: list[Point] = []
    faults: list[tuple[int, str]] = []
    for line, time, value in rows:
        try:
            points.append((times.read(time), None))
            if not is_blank(value):
                points[-1] = (points[-1][0], _g_per_kwh(value, decimal_comma, columns))
        except ValueError as error:
            faults.append((line, str(error)))
    if all(value is None for _, value in points):
        cause = f": on line {faults[0][0]}, {faults[0][1]}" if faults else " below its header"
        raise InputError(f"{name} has no usable intensity{cause}. Export it again, or set carbon.intensity instead.")
    too_high = [(line, fault) for line, fault in faults if _OUT_OF_RANGE in fault]
    if len(too_high) > sum(value is not None for _, value in points):
        raise InputError(
            f"{name} seems to be in another unit than it is read in, since most of its values are out of range: on "
            f"line {too_high[0][0]}, {too_high[0][1]}. Put the right unit in the column's title, such as g/kWh."
        )
    _check_unit(points, columns, name)
    if faults:
        more = f", like {len(faults) - 1:,} more" if len(faults) > 1 else ""
        assumptions.add(f"Line {faults[0][0]} of {name} was left out{more}: {faults[0][1]}.")
    if times.saw_local_time and not columns.in_utc:
        points = _with_repeated_hours(points, times)
        if carbon.timezone is None:
            assumptions.add(f"The times in {name} are in {times.zone}. Set timezone in [carbon] if they are not.")
    if twice := len({point for point in points if point[1] is not None}) - len(
        {time_s for time_s, value in points if value is not None}
    ):
        assumptions.add(f"{name} gives another value for a time that it has given, {twice:,} in all. The later counts.")
    if columns.basis not in (None, carbon.basis):
        assumptions.add(f"The intensities from {name} are {columns.basis}, although carbon.basis is {carbon.basis}.")
    basis = {"lifecycle": "life-cycle ", "direct": "direct ", None: ""}[columns.basis]
    return points, f"the {basis}time series in {name}", columns.basis or carbon.basis


def _has_decimal_comma(rows: list[_Row], columns: _Columns, name: str) -> bool:
    values = [value for _, _, value in rows]
    # Only an intensity of a few thousands at most can have a mark for them.
    in_doubt = (
        may_group_with_points(columns.delimiter, (time for _, time, _ in rows))
        and (columns.to_g_per_kwh or 1) <= 1
        and not any(re.match(r"\d\d+\.", value) for value in values)
    )
    return uses_decimal_comma(values, name, doubt_points=in_doubt)


def _check_unit(points: list[Point], columns: _Columns, name: str) -> None:
    """A grid that stays under 2.5 g/kWh all the time is far rarer than a series in kg/kWh."""
    highest = max(value or 0 for _, value in points)
    if columns.to_g_per_kwh is None and 0 < highest <= MAX_G_PER_KWH / 1000:
        raise InputError(
            f"{name} has no intensity above {highest:g}, which looks like kg/kWh and not g/kWh. "
            'Put the unit in the column\'s title: "intensity kg/kWh", or "intensity g/kWh" if the grid is that clean.'
        )


def _titled_rows(path: Path, carbon: Carbon) -> tuple[_Columns, list[_Row]] | None:
    with open_input(str(path)) as stream:
        table = read_table(stream, path.name, lambda titles: _has_both_columns(titles, carbon))
        if table is None:
            return None
        columns = replace(_find_columns(table.header, carbon, path.name), delimiter=table.delimiter)
        if columns.to_g_per_kwh is None:
            # The unit can have a row of its own below the titles, or a column.
            top = list(islice(table.rows, 1))
            places = [columns.intensity, *(at for at, one in enumerate(table.header) if one.lower() in _UNIT_TITLES)]
            columns = replace(columns, to_g_per_kwh=to_g_per_kwh(" ".join(own[at] for _, own in top for at in places)))
            table = replace(table, rows=chain(top, table.rows))
        return columns, _rows(table, columns, carbon, path.name)


def _untitled_rows(path: Path, carbon: Carbon, assumptions: Assumptions) -> tuple[_Columns, list[_Row]]:
    """Two columns under any titles, or none: the table starts at the first time with a number beside it."""
    above: list[list[str]] = []

    def is_first_row(cells: list[str]) -> bool:
        above.append(cells)
        try:
            parse_number(cells[1].replace(",", ".") if len(cells) == 2 else "")
            TimeReader(path.name, UTC).read(cells[0])
        except DateOrderError:
            pass
        except ValueError:
            return False
        return True

    with open_input(str(path)) as stream:
        named = carbon.time_column is not None or carbon.intensity_column is not None
        table = None if named else read_table(stream, path.name, is_first_row)
        if table is None:
            raise InputError(
                f"{path.name} has no header with a time column and an intensity column, such as time,intensity. "
                "Add one, or give their titles as time_column and intensity_column in [carbon]."
            )
        titles = above[-2] if len(above) > 1 and len(above[-2]) == 2 else ["", ""]
        columns = replace(_columns_at(titles, (0,), 1, None), delimiter=table.delimiter)
        assumptions.add(f"The second column of {path.name} is the carbon intensity. Title it intensity to confirm.")
        return columns, [(len(above), table.header[0], table.header[1]), *_rows(table, columns, carbon, path.name)]


def _rows(table: Table, columns: _Columns, carbon: Carbon, name: str) -> list[_Row]:
    by_zone: dict[str, list[_Row]] = {}
    zone_keys: dict[str, str] = {}  # by spelling
    for count, (line, cells) in enumerate(table.rows):
        if count == MAX_ROWS:
            raise LimitError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Keep only the years that you need.")
        if any(cells[len(table.header) :]):
            raise InputError(
                f"{name}, line {line} has more cells than the header. Quote numbers that have a decimal comma."
            )
        time, *clock = (cells[i] for i in columns.time)
        if clock and clock[0]:
            time += f" {clock[0]}:00" if clock[0].isdecimal() else f" {clock[0]}"
        zone = "" if columns.zone is None else cells[columns.zone]
        if zone not in zone_keys:
            zone_keys[zone] = header_key(zone)
        by_zone.setdefault(zone_keys[zone], []).append((line, time, cells[columns.intensity]))
    zones = [zone for zone in by_zone if zone]
    wanted = header_key(carbon.zone or "")
    if zones and (wanted not in zones if wanted else len(zones) > 1):
        raise InputError(
            f"{name} holds the zones {', '.join(islice(filter(None, zone_keys), 8))}. Choose one with carbon.zone."
        )
    if len(zones) > 1:
        return by_zone[wanted]
    return sorted(row for rows in by_zone.values() for row in rows)


def _g_per_kwh(text: str, decimal_comma: bool, columns: _Columns) -> float:
    g_per_kwh = parse_number(text, decimal_comma) * (columns.to_g_per_kwh or 1)
    if not 0 <= g_per_kwh <= MAX_G_PER_KWH:
        raise ValueError(f"{text[:40]!r} {_OUT_OF_RANGE} {MAX_G_PER_KWH:,.0f} g/kWh")
    return g_per_kwh


def _with_repeated_hours(points: list[Point], times: TimeReader) -> list[Point]:
    """When the clocks go back, a local time that comes again is the second pass."""
    seen: set[float] = set()
    resolved = []
    for time_s, value in points if points[0][0] <= points[-1][0] else reversed(points):
        resolved.append((times.second_pass(time_s) if time_s in seen else time_s, value))
        seen.add(time_s)
    return resolved


def _zone(settings: Settings) -> tzinfo:
    if settings.carbon.timezone is None:
        return settings.zone
    try:
        return site_zone(settings.carbon.timezone)
    except SettingsError as error:
        raise SettingsError(str(error).replace("site.timezone", "carbon.timezone")) from None


def _has_both_columns(titles: list[str], carbon: Carbon) -> bool:
    keys = [header_key(title) for title in titles]
    times = _time_columns(keys, carbon)
    return bool(times and _intensity_columns(keys, times, carbon))


def _find_columns(titles: list[str], carbon: Carbon, name: str) -> _Columns:
    keys = [header_key(title) for title in titles]
    times = _time_columns(keys, carbon)
    found = _intensity_columns(keys, times, carbon)
    found = [i for i in found if _basis(keys[i]) == carbon.basis] or found
    found = [i for i in found if "forecast" not in keys[i]] or found
    if len(found) > 1:
        choices = " and ".join(repr(titles[i]) for i in found[:4])
        raise InputError(f"{name}: {choices} could each be the intensity. Name one with carbon.intensity_column.")
    zone = next((keys.index(key) for key in _ZONE_TITLES if key in keys), None)
    return _columns_at(titles, times, found[0], zone)


def _columns_at(titles: list[str], times: tuple[int, ...], intensity: int, zone: int | None) -> _Columns:
    keys = [header_key(title) for title in titles]
    return _Columns(
        times,
        intensity,
        zone,
        in_utc=any("utc" in keys[i] or "gmt" in keys[i] for i in times),
        to_g_per_kwh=to_g_per_kwh(titles[intensity]),
        basis=_basis(keys[intensity]),
    )


def _time_columns(keys: list[str], carbon: Carbon) -> tuple[int, ...]:
    if carbon.time_column is not None:
        return _titled(keys, carbon.time_column)
    found = [i for i, key in enumerate(keys) if _TIME.search(key) and "zone" not in key]
    bare = {keys[i].removesuffix("utc").removesuffix("gmt"): i for i in found}
    for clock in ("time", "hour"):
        if "date" in bare and clock in bare:
            return bare["date"], bare[clock]
    return tuple(sorted(found, key=lambda i: ("utc" not in keys[i], keys[i] == "date"))[:1])


def _intensity_columns(keys: list[str], times: tuple[int, ...], carbon: Carbon) -> list[int]:
    if carbon.intensity_column is not None:
        return list(_titled(keys, carbon.intensity_column))
    found = [i for i, key in enumerate(keys) if i not in times and _INTENSITY.search(key)]
    found = [i for i in found if not _NO_INTENSITY.search(keys[i])]
    return [i for i in found if "intensity" in keys[i]] or found


def _titled(keys: list[str], title: str) -> tuple[int, ...]:
    return (keys.index(header_key(title)),) if header_key(title) in keys else ()


def _basis(key: str) -> str | None:
    return "lifecycle" if _LIFE_CYCLE.search(key) else "direct" if "direct" in key else None
