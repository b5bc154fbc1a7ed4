"""Cuts sacct's text into rows of cells: delimited, quoted or in fixed widths."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from joulebook.io.tables import DELIMITERS, split_quoted
from joulebook.managers.slurm.columns import FREE_TEXT, SHAPES, delimited_header, id_position
from joulebook.managers.slurm.rows import USED
from joulebook.managers.slurm.values import JOB_ID

RULE = re.compile(r"-+(?: -+)* *")

MAX_STRAY_DELIMITERS = 200
MAX_LINES_IN_A_ROW = 200
_MAX_TRIES = 20
_LINES_AT_ONCE = 400
_NOT_DATA = re.compile(r'[\s,;|"=+-]*$|#|sep=.$|```|sacct: ')
# sacct always fills these, though a spreadsheet's user may have emptied them.
_NEVER_EMPTY = ("submit", "start", "end", "state", "elapsed", "elapsedraw", "ncpus", "nnodes", "totalcpu", "nodelist")

Line = tuple[int, str]


class _AmbiguousRowError(ValueError):
    """The row fits its columns in several ways, which differ in more than free text."""


class Lines:
    """Numbered lines that can be looked at and put back."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self._lines = lines
        self.waiting: list[Line] = []  # the next line is the last

    def take(self) -> Line | None:
        self.refill()
        return self.waiting.pop() if self.waiting else None

    def take_waiting(self, count: int) -> list[Line]:
        taken = self.waiting[: -count - 1 : -1]
        del self.waiting[len(self.waiting) - count :]
        return taken

    def refill(self) -> None:
        # A row is quickest to read when the line after it is in sight.
        if len(self.waiting) < 2:
            self.waiting[:0] = reversed(list(islice(self._lines, _LINES_AT_ONCE)))

    def put_back(self, lines: Sequence[Line]) -> None:
        self.waiting.extend(reversed(lines))

    def peek(self, count: int) -> list[Line]:
        lines = list(islice(iter(self.take, None), count))
        self.put_back(lines)
        return lines


class BadRowError(ValueError):
    """A row does not fit the columns."""


class Delimited:
    def __init__(self, columns: list[str], delimiter: str) -> None:
        self.columns = columns
        self.name_in_doubt = False  # of the last row
        self._delimiter = delimiter
        self._id_at = id_position(columns)
        self._first_free = next((at for at, column in enumerate(columns) if column in FREE_TEXT), len(columns))
        self._ends_free = columns[-1] in FREE_TEXT
        # sacct never quotes. With its own delimiter, quotes are a spreadsheet's only if the header has them too.
        self.always_quoted = False
        self._may_quote = delimiter in DELIMITERS

    def regular_rows(self, lines: Lines) -> list[list[str]]:
        """The cells of the next lines, as far as each is plainly one whole row. The lines are not taken."""
        lines.refill()
        delimiter, width, id_at, quotes_matter = self._delimiter, len(self.columns), self._id_at, self._quotes_matter()
        rows = []
        for _, text in reversed(lines.waiting):
            cells = text.split(delimiter)
            if len(cells) != width or not cells[id_at][:1].isdigit() or (quotes_matter and '"' in text):
                break
            rows.append(cells)
        return rows[:-1]  # The last may go on in the line below it.

    def _quotes_matter(self) -> bool:
        return self._delimiter in ",;\t" or self.always_quoted

    def cells(self, text: str, lines: Lines) -> list[str] | None:
        """The row that begins with this line, taking more lines if it goes on. None if the line begins no row."""
        self.name_in_doubt = False
        cells = text.split(self._delimiter)
        plain = '"' not in text or not self._quotes_matter()
        if not (plain and len(cells) == len(self.columns) and cells[self._id_at][:1].isdigit()):
            if is_not_data(text, self._delimiter) or delimited_header(text):
                return None
            return self._odd_row(text, lines)
        if lines.waiting and lines.waiting[-1][1].count(self._delimiter) + 1 == len(cells):
            return cells
        # A name with both a delimiter and a line break can leave the right number of cells by chance.
        if self._first_free < len(cells) - 1 and not _realign(cells, self.columns, self._delimiter, ()):
            return self._odd_row(text, lines, goes_on=True)
        return self._with_rest_of_last_cell(cells, lines, sure=False) if self._ends_free else cells

    def _odd_row(self, text: str, lines: Lines, *, goes_on: bool = False) -> list[str]:
        first, taken, tries = text, list[Line](), 0
        delimiters = text.count(self._delimiter)
        try:
            while True:
                if delimiters + 1 >= len(self.columns) - (not self.columns[-1]) and (taken or not goes_on):
                    tries += 1
                    if cells := self._quoted(text):
                        return cells
                    if not self._has_open_quote(text) and (cells := self._unquoted(text, whole=not taken)):
                        return (
                            self._with_rest_of_last_cell(cells, lines, sure=bool(taken)) if self._ends_free else cells
                        )
                if tries == _MAX_TRIES or len(taken) == MAX_LINES_IN_A_ROW or not self._may_go_on(text, delimiters):
                    break
                if (line := lines.take()) is None:
                    break
                taken.append(line)
                if self._begins_row(line[1]):
                    break
                text += "\n" + line[1]
                delimiters += line[1].count(self._delimiter)
            lines.put_back(taken)
            if cells := self._unquoted(first, whole=True):  # The quote was only part of a name.
                return cells
        except _AmbiguousRowError as error:
            raise BadRowError(
                f"a value holds the delimiter {self._delimiter!r}, which leaves {error} in doubt; "
                "export again with another --delimiter"
            ) from None
        found = len((self._may_quote and split_quoted(first, self._delimiter)) or first.split(self._delimiter))
        limit = f" (at most {MAX_STRAY_DELIMITERS} stray delimiters are sorted out)" * (
            found > len(self.columns) + MAX_STRAY_DELIMITERS
        )
        raise BadRowError(f"it has {found} field{'s' * (found != 1)} where {len(self.columns)} are expected{limit}")

    def _quoted(self, text: str) -> list[str] | None:
        cells = split_quoted(text, self._delimiter) if self._may_quote and '"' in text else None
        return self._evened(cells) if cells else None

    def _unquoted(self, text: str, *, whole: bool) -> list[str] | None:
        pieces = text.split(self._delimiter)
        if whole and len(pieces) <= len(self.columns):
            return self._evened(pieces)
        if fitted := _realign(pieces, self.columns, self._delimiter, USED):
            cells, self.name_in_doubt = fitted
            return cells
        return self._evened(pieces) if whole else None

    def _evened(self, cells: list[str]) -> list[str] | None:
        """Allows for empty cells at the end, which -p and spreadsheets add and drop."""
        width = len(self.columns)
        if len(cells) == width - 1 and not self.columns[-1]:
            return [*cells, ""]
        return cells[:width] if len(cells) >= width and not any(map(str.strip, cells[width:])) else None

    def _has_open_quote(self, text: str) -> bool:
        return (
            self._delimiter in ",;\t" and text.count('"') % 2 == 1 and self._delimiter + '"' in self._delimiter + text
        )

    def _may_go_on(self, text: str, delimiters: int) -> bool:
        if self._has_open_quote(text) or self.always_quoted:
            return text.count('"') % 2 == 1
        in_reach = self._first_free <= delimiters < len(self.columns) + MAX_STRAY_DELIMITERS
        return in_reach and self._first_free < len(self.columns) and self._has_id(text, default=True)

    def _has_id(self, text: str, *, default: bool) -> bool:
        cells = text.split(self._delimiter, self._id_at + 1)
        if self._id_at > self._first_free or len(cells) <= self._id_at + 1:
            return default
        return JOB_ID.fullmatch(cells[self._id_at].strip('" ')) is not None

    def _begins_row(self, text: str) -> bool:
        pieces = text.split(self._delimiter)
        if len(pieces) < len(self.columns):
            return False
        if JOB_ID.fullmatch(pieces[self._id_at].strip('" ')) or delimited_header(text):
            return True
        return _realign(pieces, self.columns, self._delimiter, ()) is not None

    def _with_rest_of_last_cell(self, cells: list[str], lines: Lines, *, sure: bool) -> list[str]:
        """Stray lines go on with the last cell if the row has a line break already, or if its steps follow them."""
        stray: list[Line] = []
        while (line := lines.take()) is not None:
            text = line[1]
            if (
                text.count(self._delimiter) + 1 >= len(self.columns)
                or len(stray) == MAX_LINES_IN_A_ROW
                or self._has_id(text, default=False)
                or delimited_header(text)
            ):
                lines.put_back((line,))
                break
            stray.append(line)
        if stray:
            job_id = cells[self._id_at]
            steps_follow = line is not None and f"{self._delimiter}{job_id}." in self._delimiter + line[1]
            if sure or steps_follow:
                cells[-1] += "".join("\n" + text for _, text in stray).rstrip()
            else:
                lines.put_back(stray)
        return cells


class FixedWidth:
    name_in_doubt = False

    def __init__(self, columns: list[str], ends: list[int]) -> None:
        self.columns = columns
        self._ends = ends
        self._spans = [slice(start + 1, end) for start, end in zip([-1, *ends], ends)]
        self._id_at = id_position(columns)

    def cells(self, text: str, lines: Lines) -> list[str] | None:
        text = text.replace("\xa0", " ")
        if is_not_data(text, " "):
            return None
        cells = self._cut(text)
        if cells and len(text.encode()) >= self._ends[-1] and cells[self._id_at][:1].isdigit():
            return cells
        if delimited_header(text):
            return None
        # A line break in a name takes the place of one character.
        joined = text
        for count, (_, more) in enumerate(lines.peek(5), 1):
            joined += "\n" + more
            if self._ends[-1] <= len(joined.encode()) <= self._ends[-1] + 1 and more and (whole := self._cut(joined)):
                for _ in range(count):
                    lines.take()
                return whole
        if cells is None:
            raise BadRowError("its values do not line up with the columns; export again with sacct -P")
        return cells

    def _cut(self, text: str) -> list[str] | None:
        # sacct pads to a number of bytes, and an editor to a number of characters.
        if not text.isascii() and (cells := self._cut_evenly(text.encode().decode("latin-1"))):
            return [cell.encode("latin-1").decode(errors="ignore").strip(" ") for cell in cells]
        cells = self._cut_evenly(text)
        return cells and [cell.strip(" ") for cell in cells]

    def _cut_evenly(self, text: str) -> list[str] | None:
        if text[self._ends[-1] :].strip() or any(text[end : end + 1].strip() for end in self._ends):
            return None
        return [text[span] for span in self._spans]


def is_not_data(text: str, delimiter: str) -> bool:
    """Empty rows, rules, comments and sacct's own warnings."""
    return _NOT_DATA.match(text) is not None or not text.replace(delimiter, "").strip()


def column_ends(rule: str) -> list[int]:
    return [dashes.end() for dashes in re.finditer("-+", rule)]


def guess_layout(texts: list[str], columns: list[str]) -> Delimited | FixedWidth | None:
    """The layout in which most of these lines, which have no header, have these columns."""
    marks = Counter(mark for text in texts[:20] for mark in re.findall(r"[^\w\s]+", text[:5000]))
    # The longest first, since ^|^ also splits at |.
    candidates = sorted(
        {*DELIMITERS, *(mark for mark, _ in marks.most_common(12))}, key=lambda mark: (-len(mark), mark)
    )
    best, most = None, 0.0
    for delimiter in candidates:
        for names in (columns, [*columns, ""]):
            layout = Delimited(names, delimiter)
            if (score := sum(_layout_fit(layout, text, delimiter) for text in texts[:50])) > most:
                best, most = layout, score
    if best:
        return best
    # A line break in a name makes shorter lines, which do not line up.
    width = max(Counter(len(text.encode()) for text in texts).most_common(1), default=(0, 0))[0]
    rows = [row for row in map(str.encode, texts) if len(row) == width]
    filled = "".join("-" if any(row[at : at + 1].strip() for row in rows) else " " for at in range(min(width, 5000)))
    starts = [run.start() for run in re.finditer("-+", filled)]
    if len(starts) != len(columns) or len(columns) == 1:
        return None
    # Only the id is set to the left of its column.
    ends = column_ends(filled)
    if id_position(columns) == 0:
        ends[0] = max(ends[0], min(12, starts[1] - 1))
    return FixedWidth(columns, ends)


def _layout_fit(layout: Delimited, text: str, delimiter: str) -> float:
    pieces = ('"' in text and split_quoted(text, delimiter)) or text.split(delimiter)
    if len(pieces) == len(layout.columns):
        has_id = JOB_ID.fullmatch(pieces[id_position(layout.columns)].strip())
        return 1 if has_id and (layout.columns[-1] or not pieces[-1]) else 0
    return 0.5 if _realign(pieces, layout.columns, delimiter, ()) else 0


def _realign(
    pieces: list[str], columns: Sequence[str], delimiter: str, used: Collection[str]
) -> tuple[list[str], bool] | None:
    """The likeliest cells and whether the job's name is in doubt, or None if the pieces fit in no way.

    Every way of fitting must agree on each `used` column that is not free text.
    """
    try:
        return _fit(pieces, columns, delimiter, used, as_sacct_writes=False)
    except _AmbiguousRowError:
        if fitted := _fit(pieces, columns, delimiter, used, as_sacct_writes=True):
            return fitted
        raise


def _fit(
    pieces: list[str], columns: Sequence[str], delimiter: str, used: Collection[str], *, as_sacct_writes: bool
) -> tuple[list[str], bool] | None:
    spare = len(pieces) - len(columns)
    if not 0 <= spare <= MAX_STRAY_DELIMITERS:
        return None
    # For each column, the runs of pieces that it could hold, given those before it.
    runs: list[list[tuple[int, int, str]]] = []
    starts = {0}
    for position, column in enumerate(columns):
        last_end = position + spare + 1
        runs.append([run for start in sorted(starts) for run in _runs(column, pieces, delimiter, start, last_end)])
        if as_sacct_writes:
            runs[-1] = [run for run in runs[-1] if _is_as_sacct_writes(column, run[2])]
        if not (starts := {end for _, end, _ in runs[-1]}):
            return None
    # Backwards, keeping the runs that let the rest of the row fit.
    best: dict[int, tuple[int, list[str]]] = {len(pieces): (0, [])}
    name_in_doubt = False
    for column, candidates in zip(reversed(columns), reversed(runs)):
        fitting = [run for run in candidates if run[1] in best]
        if not fitting:
            return None
        if column in used and len({text for _, _, text in fitting}) > 1:
            if column not in FREE_TEXT:
                raise _AmbiguousRowError(column)
            name_in_doubt = True
        following, best = best, {}
        for start, end, text in fitting:
            cost = following[end][0] + _cost(column, pieces, start, end)
            if start not in best or cost < best[start][0]:
                best[start] = cost, [text, *following[end][1]]
    cost, cells = best[0]
    return cells, name_in_doubt and cost > 0


def _is_as_sacct_writes(column: str, text: str) -> bool:
    if "tres" in column:
        return text.split(",") == sorted(text.split(","))
    return bool(text) or column not in _NEVER_EMPTY


def _runs(column: str, pieces: list[str], delimiter: str, start: int, last_end: int) -> Iterator[tuple[int, int, str]]:
    if column in FREE_TEXT:
        for end in range(start + 1, last_end + 1):
            yield start, end, delimiter.join(pieces[start:end])
    elif shape := SHAPES.get(column):
        # Only lists and ids hold commas, and no other value has more than three of any other delimiter.
        widest = last_end if delimiter in ",=" else min(start + 4, last_end)
        for end in range(start + 1, widest + 1):
            text = delimiter.join(pieces[start:end])
            if "\n" in text:
                return
            if shape.fullmatch(text.strip()) and not (column.startswith("jobid") and "," in text.rpartition("]")[2]):
                yield start, end, text
            elif end > start + 3 and "[" not in text:
                return
    elif "\n" not in pieces[start] and (column or not pieces[start].strip() or start + 1 < len(pieces)):
        yield start, start + 1, pieces[start]


def _cost(column: str, pieces: list[str], start: int, end: int) -> int:
    """How unlikely it is that this value holds delimiters."""
    if end == start + 1 or column not in FREE_TEXT:
        return 0
    # A comment in the form key=value is often a list. People seldom begin or end any text with a delimiter.
    each = 2 if column == "jobname" else 1 if "=" in pieces[start] else 3
    return each * (end - start - 1) + 10 * (not pieces[start]) + 10 * (not pieces[end - 1])
