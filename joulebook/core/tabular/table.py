"""Finds the header of a CSV file or a workbook, and the rows below it."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import BinaryIO

from msgspec import Struct

from joulebook.core.errors import InputError
from joulebook.core.inputs import head
from joulebook.core.tabular.text import MAX_LINE_CHARACTERS, text_lines
from joulebook.core.tabular.workbook import Rows, is_workbook, workbook_sheets

DELIMITERS = (",", ";", "\t", "|")
MAX_TITLE_LINES = 100
_SNIFFED_CHARACTERS = 1000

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


def _tidied(rows: Rows, header: list[str]) -> Iterator[tuple[int, list[str]]]:
    for number, cells in rows:
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        if any(cells) and cells != header and not cells[0].startswith("#"):
            yield number, cells
