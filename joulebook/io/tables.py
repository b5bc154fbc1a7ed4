"""Reads a CSV file or a workbook as spreadsheets and Windows save it: its header, and the rows below.

    table = read_table(open_input(name), name, is_header)
    rows = list(table.rows)
    times = TimeReader(name, zone, day_first)
    times.settle(cells[0] for _, cells in rows)
    comma = uses_decimal_comma((cells[1] for _, cells in rows), name)
    values = [(times.read(cells[0]), parse_number(cells[1], comma)) for _, cells in rows]

A cell that cannot be read raises ValueError, and a file that cannot be read raises InputError.
"""

import copy
import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from itertools import islice
from typing import Any, BinaryIO

from msgspec import Struct

from joulebook.core.errors import InputError, LimitError
from joulebook.io.inputs import ANY_RATIO_BYTES, HEAD_BYTES, MAX_LINE_CHARACTERS, head, read_whole, text_lines

MAX_WORKBOOK_BYTES = 2**30
MAX_ZIP_RATIO = 100
MAX_SHEETS = 256
MAX_ROWS = 2**20  # Excel's own limit
MAX_COLUMNS = 1000  # Every row is as wide as its last cell, however few it has.
DELIMITERS = (",", ";", "\t", "|")
MAX_TITLE_LINES = 100
_SNIFFED_CHARACTERS = 1000

Rows = Iterator[tuple[int, list[str]]]

_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
# A length of time in a cell that is formatted as a date lies just after the spreadsheet's day 0.
_DAY_ZERO = datetime.fromisoformat("1899-12-31")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class Table(Struct, frozen=True):
    header: list[str]  # as written; compare through header_key()
    rows: Rows  # (line, cells), stripped and at least as wide as the header; no empty rows or repeated headers
    delimiter: str | None  # None in a workbook


def header_key(title: str) -> str:
    """A column's title without case, spaces or punctuation: "Job ID" is "jobid", and "gCO₂eq/kWh" is "gco2eqkwh"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", title).casefold())


def read_table(stream: BinaryIO, name: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table below the first row that `is_header` accepts, or None if there is none. Keep the stream open."""
    if is_workbook(head(stream)):
        for rows in workbook_sheets(stream, name):
            for _, cells in islice(rows, MAX_TITLE_LINES):
                if is_header(header := [cell.strip() for cell in cells]):
                    return Table(header, _tidied(rows, header), None)
        return None
    lines = text_lines(stream, name)
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]  # A title holds a comma more often than the others.
    for number, line in islice(lines, MAX_TITLE_LINES):
        try:
            delimiter = sniffer.sniff(line[:_SNIFFED_CHARACTERS], "".join(DELIMITERS)).delimiter
        except csv.Error:
            continue
        if is_header(header := [cell.strip() for cell in split_quoted(line, delimiter) or ()]):
            return Table(header, _tidied(_csv_rows(lines, number, delimiter, name), header), delimiter)
    return None


def split_quoted(text: str, delimiter: str) -> list[str] | None:
    """The cells of one CSV record, or None if its quotes do not pair up."""
    if len(delimiter) != 1:
        return None
    try:
        return next(csv.reader([text.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except (csv.Error, ValueError):
        return None


def _csv_rows(lines: Iterable[tuple[int, str]], lines_before: int, delimiter: str, name: str) -> Rows:
    reader = csv.reader((line + "\n" for _, line in lines), delimiter=delimiter, skipinitialspace=True)
    number = lines_before + 1
    try:
        for cells in reader:
            yield number, cells
            number = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: this is not CSV ({error}). Look for an unclosed quote.") from None


def _tidied(rows: Rows, header: list[str]) -> Rows:
    for number, cells in rows:
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        if any(cells) and cells != header and not cells[0].startswith("#"):
            yield number, cells


def is_workbook(start: bytes) -> bool:
    return start.startswith((_ZIP_MAGIC, _XLS_MAGIC))


def workbook_sheets(stream: BinaryIO, name: str) -> Iterator[Rows]:
    """The numbered rows of each sheet. Dates come out as ISO 8601, and lengths of time as H:MM:SS."""
    import openpyxl  # Slow to import, and seldom needed.

    data = read_whole(stream, name)
    if data.startswith(_XLS_MAGIC):
        raise InputError(f"{name} is an old or encrypted Excel workbook. Save it as .xlsx or .csv, with no password.")
    try:
        _check_unpacked_size(data, name)
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    except LimitError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise _unreadable(name, error) from error
    if len(book.worksheets) > MAX_SHEETS:
        raise _past_limit(name, f"has more than {MAX_SHEETS} sheets")
    for sheet in book.worksheets:
        yield _rows(sheet, name)


def _check_unpacked_size(data: bytes, name: str) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        stated_bytes = sum(member.file_size for member in archive.infolist())
        if stated_bytes > MAX_WORKBOOK_BYTES:
            raise _past_limit(name, "unpacks to more than 1 GiB")
        if stated_bytes > max(ANY_RATIO_BYTES, MAX_ZIP_RATIO * len(data)):
            raise _past_limit(name, f"unpacks to over {MAX_ZIP_RATIO} times its size")
        for member in archive.infolist():
            _check_stated_size(archive, member)


def _check_stated_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """openpyxl reads most parts whole, and zipfile then unpacks all there is before it cuts that to the stated size."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("a part is packed in a way that xlsx does not allow")
    longer = copy.copy(member)
    longer.file_size += 1
    with archive.open(longer) as part:
        if sum(map(len, iter(lambda: part.read(HEAD_BYTES), b""))) > member.file_size:
            raise ValueError("a part is larger than it says")


def _rows(sheet: Any, name: str) -> Rows:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    try:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > MAX_ROWS:
                raise _past_limit(name, f"has a sheet of more than {MAX_ROWS:,} rows")
            if len(values) > MAX_COLUMNS and any(values[MAX_COLUMNS:]):
                raise _past_limit(name, f"has more than {MAX_COLUMNS:,} columns in row {number}")
            if values:
                yield number, [_text(value) for value in values[:MAX_COLUMNS]]
    except LimitError:
        raise
    except Exception as error:
        raise _unreadable(name, error) from error


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime):
        if value.year > _DAY_ZERO.year + 1:
            return (value + timedelta(seconds=0.5)).isoformat(timespec="seconds")
        value -= _DAY_ZERO
    if isinstance(value, time):
        value = datetime.combine(_DAY_ZERO, value) - _DAY_ZERO
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds(), 3), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(value)


def _past_limit(name: str, fault: str) -> LimitError:
    return LimitError(f"{name} {fault}, the limit for a workbook. Save it as .csv.")


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is not an xlsx workbook that can be read ({error}). Unzip it, or save it as .csv.")
