"""Reads the rows of sacct's text output, or of a spreadsheet made from it."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from joulebook.core.errors import InputError
from joulebook.core.jobs import Skipped
from joulebook.io.cells import DateOrderError, TimeReader
from joulebook.io.inputs import head, text_lines
from joulebook.io.tables import MAX_TITLE_LINES, Rows, header_key, is_workbook, split_quoted, workbook_sheets
from joulebook.managers.foreign import refuse_foreign_lines, refuse_foreign_titles
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm import columns as sacct
from joulebook.managers.slurm import layouts
from joulebook.managers.slurm.layouts import BadRowError, Delimited, FixedWidth, Line, Lines
from joulebook.managers.slurm.rows import NAME_IN_DOUBT, Row, RowReader
from joulebook.managers.slurm.values import CUT, JOB_ID


class _Run(NamedTuple):
    """Rows that follow one another and have the same columns."""

    lines: list[Line]  # Only their numbers matter.
    reader: RowReader
    cells: list[list[str]]
    name_in_doubt: bool = False


class _Unreadable(NamedTuple):
    number: int
    text: str
    reason: str


_Record = _Run | _Unreadable


class TextDump:
    """One file. `skipped` and `notes` fill as its rows are read."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self.skipped: list[Skipped] = []
        self.notes: list[str] = []
        self._source = source
        self._named = sacct.named_columns(options.columns) if options.columns else None
        self.times = TimeReader(source.name, source.zone or options.zone, options.day_first)
        self._job: Row | None = None  # the last one read
        self._bad_text = ""  # of the rows that were skipped since

    def rows(self) -> Iterator[Row]:
        return chain.from_iterable(self._runs())

    def _runs(self) -> Iterator[list[Row]]:
        records = self._records()
        while record := next(records, None):
            if isinstance(record, _Unreadable):
                self._skip(record.number, record.reason)
                self._bad_text = f"{self._bad_text[-5000:]} {record.text[:5000]}"
                continue
            lines, reader, cells, name_in_doubt = record
            if rows := reader.read_together(cells):
                yield self._placed(rows, name_in_doubt)
                continue
            at = 0
            while at < len(cells):
                try:
                    yield self._placed([reader.read(cells[at])], name_in_doubt)
                except DateOrderError:
                    # Only now is the rest of the file held in memory.
                    rest = list(records)
                    self.times.settle(_time_cells([record._replace(cells=cells[at:]), *rest]))
                    if self.times.day_first is None:
                        raise
                    records = iter(rest)
                    continue
                except ValueError as error:
                    self._skip(lines[at][0], str(error))
                    self._bad_text = " ".join([self._bad_text[-5000:], *cells[at]])[:10_000]
                at += 1

    def _placed(self, rows: list[Row], name_in_doubt: bool) -> list[Row]:
        """Each row in the light of the job above it."""
        kept, job = [], self._job
        for row in rows:
            if row.step is None:
                if job and job.job_id == row.job_id and _is_step_without_suffix(row, job):
                    row.step = "0"
                else:
                    job, self._bad_text = row, ""
                    if name_in_doubt:
                        row.notes += (NAME_IN_DOUBT,)
            elif self._bad_text and not (job and job.job_id == row.job_id) and _mentions(self._bad_text, row.job_id):
                continue  # Its job was skipped, and that has been said.
            kept.append(row)
        self._job = job
        return kept

    def _skip(self, number: int, reason: str) -> None:
        self.skipped.append(Skipped(self._source.name, number, reason))

    def _records(self) -> Iterator[_Record]:
        stream, name = self._source.stream, self._source.name
        if not is_workbook(head(stream)):
            return self._from_lines(Lines(text_lines(stream, name, self._source.encoding)))
        return self._from_sheets(workbook_sheets(stream, name))

    def _from_sheets(self, sheets: Iterator[Rows]) -> Iterator[_Record]:
        found = False
        for rows in sheets:
            top = list(islice(rows, MAX_TITLE_LINES))
            if any(sacct.header_columns(cells) for _, cells in top):
                yield from self._from_cells(chain(top, rows), None)
            elif any(sacct.delimited_header(cells[0]) for _, cells in top if cells):
                # The dump was opened as if it were CSV, which cut its lines at their commas, if at all.
                lines = ((number, ",".join(cells).rstrip(",")) for number, cells in chain(top, rows))
                yield from self._from_lines(Lines(lines))
            elif self._named and not found:
                yield from self._from_cells(chain(top, rows), self._named)
            else:
                continue
            found = True
        if not found:
            raise self._no_header()

    def _from_cells(self, rows: Rows, columns: list[str] | None) -> Iterator[_Record]:
        reader = self._reader(columns) if columns else None
        for number, cells in rows:
            if header := sacct.header_columns(cells) if any(map(_mentions_job_id, cells)) else None:
                columns, reader = header, self._reader(header)
            elif reader and columns and any(map(str.strip, cells)):
                yield _Run([(number, "")], reader, [cells + [""] * (len(columns) - len(cells))])

    def _from_lines(self, lines: Lines) -> Iterator[_Record]:
        top = lines.peek(MAX_TITLE_LINES)
        texts = [text for _, text in top if not layouts.is_not_data(text, "|")]
        if len(texts) <= 1:  # A header at most.
            for number, text in top:
                if text.startswith(("sacct: error", "sacct: fatal")):
                    self._skip(number, text[:200])
        if not texts:
            self.notes.append(f"{self._source.name} is empty.")
            return
        header_at = next((at for at, (_, text) in enumerate(top) if sacct.delimited_header(text)), None)
        layout = None
        if self._named and header_at != 0:
            above = [text for text in texts if header_at is None or text in [line[1] for line in top[:header_at]]]
            layout = layouts.guess_layout(above, self._named)
        if layout is None:
            if header_at is None:
                refuse_foreign_lines(self._source.name, "\n".join(texts))
                raise self._no_header(texts[0])
            for _ in range(header_at + 1):
                lines.take()
            if _was_opened_as_csv(top[header_at][1]):
                lines = Lines((number, _rejoined(text)) for number, text in iter(lines.take, None))
                top[header_at] = (0, _rejoined(top[header_at][1]))
            layout = _layout_below(top[header_at][1], lines)
            assert layout is not None
            # Rows can be sorted above their header. Titles are passed over.
            width = top[header_at][1].count("|")
            lines.put_back(
                [line for line in top[:header_at] if line[1][:1].isdigit() and line[1].count("|") >= width > 1]
            )
        reader = self._reader(layout.columns)
        last_id = ""
        while True:
            if isinstance(layout, Delimited) and (rows := layout.regular_rows(lines)):
                yield _Run(lines.take_waiting(len(rows)), reader, rows)
                continue
            if not (line := lines.take()):
                return
            number, text = line
            try:
                cells = layout.cells(text, lines)
            except BadRowError as error:
                yield _Unreadable(number, text, str(error))
                continue
            if cells is not None:
                if isinstance(layout, FixedWidth):
                    last_id = _mend_cut_id(cells, layout.columns, last_id)
                yield _Run([line], reader, [cells], layout.name_in_doubt)
            elif joined := _layout_below(text, lines):
                layout, reader = joined, self._reader(joined.columns)

    def _reader(self, columns: list[str]) -> RowReader:
        refuse_foreign_titles(self._source.name, columns)
        has = set(columns)
        lacking = []
        if has.isdisjoint({"elapsed", "elapsedraw", "cputime", "cputimeraw"}) and not has >= {"start", "end"}:
            lacking.append("how long jobs ran")
        if has.isdisjoint({"ncpus", "alloccpus", "alloctres", "reqcpus", "reqtres", "cputime", "cputimeraw"}):
            lacking.append("how many CPUs jobs held")
        if lacking:
            self.notes.append(
                f"{self._source.name} does not say {' or '.join(lacking)}, so their energy is unknown. "
                f"Export it again with: {sacct.EXPORT_COMMAND}"
            )
        return RowReader(columns, self.times)

    def _no_header(self, first_line: str = "") -> InputError:
        name = self._source.name
        if self._named:
            delimiter = max(("|", "\t", ";", ","), key=lambda mark: mark in first_line)
            return InputError(
                f"{name} does not fit the {len(self._named)} fields that --columns names: its first line has "
                f"{first_line.count(delimiter) + 1} if split at {delimiter!r}. Name every field, in the file's order."
            )
        return InputError(
            f"{name} has no header line with a JobID column. Name its fields with --columns JobID,User,..., "
            f"or export it again with:\n  {sacct.EXPORT_COMMAND}"
        )


def _time_cells(records: list[_Record]) -> Iterator[str]:
    for record in records:
        if isinstance(record, _Run):
            for cells in record.cells:
                yield from record.reader.time_cells(cells)


def _layout_below(header: str, lines: Lines) -> Delimited | FixedWidth | None:
    header = header.replace("\xa0", " ")  # As in a table that was copied from a web page.
    if not (found := sacct.delimited_header(header)):
        return None
    columns, delimiter = found
    below = [text.replace("\xa0", " ") for _, text in lines.peek(3) if text.strip()]
    if delimiter == " " and below and layouts.RULE.fullmatch(below[0]):
        ends = layouts.column_ends(below[0])
        titles = [header[start + 1 : end].strip() for start, end in zip([-1, *ends], ends)]
        columns = [_whole_title(title, end - start - 1) for title, start, end in zip(titles, [-1, *ends], ends)]
        if {"jobid", "jobidraw"}.intersection(columns):
            return FixedWidth(columns, ends)
    layout = Delimited(found[0], delimiter)
    layout.always_quoted = '"' in header
    return layout


def _whole_title(title: str, width: int) -> str:
    """sacct cuts a title that is wider than its column."""
    key = header_key(title)
    longer = [column for column in sacct.KNOWN if column.startswith(key)]
    return min(longer) if key not in sacct.KNOWN and len(title) == width and len(longer) == 1 else key


def _mend_cut_id(cells: list[str], columns: list[str], last_id: str) -> str:
    """Gives a step whose id was cut to fit the id of the job above it. Returns the id of the row's job."""
    at = sacct.id_position(columns)
    row = dict(zip(columns, cells))
    stem = cells[at].removesuffix(CUT)
    if stem != cells[at] and "[" not in stem and last_id and (last_id + ".").startswith(stem.partition(".")[0]):
        name = row.get("jobname", "")
        if "." in stem or name in ("batch", "extern") or "" in (row.get("user"), row.get("partition")):
            suffix = next((step for step in ("batch", "extern") if step == name), None)
            cells[at] = f"{last_id}.{suffix or stem.partition('.')[2] + CUT}"
    found = JOB_ID.fullmatch(cells[at])
    return found[1] if found else ""


def _is_step_without_suffix(row: Row, job: Row) -> bool:
    """A spreadsheet takes step 812.0 for the number 812. Only a job's own row has these values."""
    own = (row.user, row.partition, row.time_limit_s)
    return not any(own) and any((job.user, job.partition, job.time_limit_s)) and row.submit_s in (None, row.start_s)


def _mentions(text: str, job_id: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(job_id)}(?![\w.])", text) is not None


def _mentions_job_id(cell: str) -> bool:
    return cell.lstrip()[:3].lower() == "job"


def _was_opened_as_csv(header: str) -> bool:
    """Whether a dump split by | went through a spreadsheet that left it all in the first column."""
    return "|" in header and (header.endswith(",") or (header[:1] == '"' and header.count('"') == 2))


def _rejoined(text: str) -> str:
    return ",".join(split_quoted(text, ",") or [text]).rstrip(",")
