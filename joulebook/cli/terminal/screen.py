"""Lines, paragraphs and tables that fit the terminal. Nothing written here is read as markup or as an escape."""

from collections.abc import Collection, Mapping, Sequence
from typing import TextIO

import rich.table
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.segment import Segment
from rich.text import Text

from joulebook.core.quantities import UNKNOWN
from joulebook.core.text import printable
from joulebook.reports.table import Column, Row, Table

_PIPE_WIDTH = 80
_MIN_WIDTH, _MAX_WIDTH = 40, 110
_MIN_TEXT_CELLS, _MIN_CUT_CELLS = 8, 4
_SPAN_CELLS = 10
# One character for one, so that columns stay aligned.
_ASCII = str.maketrans("₂×…–—•█░’", "2x~--*#.'")


class _Cells:
    """A whole column as one of rich's cells. With a cell for each, a long table takes five times as long."""

    def __init__(self, column: Column, cells: list[str], ellipsis: str) -> None:
        self.column, self._cells, self._ellipsis = column, cells, ellipsis
        self.widest, self.gap = max(map(cell_len, cells)), 2

    def least(self, name_cells: int) -> int:
        return self.gap + (min(self.widest, name_cells) if self.column.kind == "name" else self.widest)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(self.least(_MIN_CUT_CELLS), self.gap + self.widest)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room, is_figure = options.max_width - self.gap, self.column.is_figure
        for cell in self._cells:
            spare = room - cell_len(cell)
            shown = cell if spare >= 0 else set_cell_size(cell, room - 1) + self._ellipsis
            yield Segment(" " * (self.gap + spare * is_figure) + shown + "\n")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1 here, which `| head` does not deserve.
        raise BrokenPipeError


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._console = _Console(file=stream, markup=False, emoji=False, highlight=False)
        self.width = max(_MIN_WIDTH, min(self._console.width, _MAX_WIDTH)) if stream.isatty() else _PIPE_WIDTH
        self._console.size = (self.width, self._console.height)
        self._unicode = self._console.encoding.startswith("utf")

    def blank(self) -> None:
        self._console.print()

    def heading(self, title: str) -> None:
        self.apart(title, style="bold")

    def apart(self, text: str, style: str = "") -> None:
        """A paragraph below a blank line."""
        self.blank()
        self.paragraph(text, style=style)

    def bullets(self, title: str, sentences: Sequence[str], style: str = "", mark: str = "•") -> None:
        """With no sentences there is no title either."""
        if sentences:
            self.heading(title)
        for sentence in sentences:
            self.paragraph(sentence, lead=f"  {mark} ", style=style)

    def command(self, text: str, indent: int) -> None:
        """On one line, however long, so that it can be pasted."""
        self._console.file.write(f"{' ' * indent}{printable(text)}\n")

    def paragraph(self, text: str, *, lead: str = "", style: str = "", lead_style: str = "") -> None:
        """Wrapped text, which hangs to the right of `lead`."""
        margin = Text.assemble((self._plain(lead), lead_style))
        body = Text(self._plain(text), style)
        for line in body.wrap(self._console, max(self.width - margin.cell_len, _MIN_TEXT_CELLS), overflow="fold"):
            whole = margin + line
            whole.rstrip()
            self._console.print(whole, overflow="fold")
            margin = Text(" " * margin.cell_len)

    def table(self, table: Table, margin: int = 2) -> None:
        """A line for each row, with its note below it. Only names are ever cut, and only prose is wrapped.

        A table that is too wide has its columns drawn closer, unless it has no margin.
        """
        columns = table.columns
        rows = [Row(tuple(column.title for column in columns)), *table.rows]
        if any(column.unit for column in columns):
            rows.insert(1, Row(tuple(column.unit for column in columns)))
        if table.title:
            self.heading(table.title)
        if table.explanation:
            self.paragraph(table.explanation, lead="  ", style="dim")
        for index, (row, line) in enumerate(zip(rows, self._lines(columns, rows, margin))):
            style = "" if index else "dim"
            if columns[-1].kind == "prose":
                self.paragraph(row.cells[-1], lead=line + "  ", style=style, lead_style=style)
            elif index:
                self._console.file.write(line.rstrip() + "\n")
            else:
                self._console.out(line.rstrip(), style=style)
            if row.note or row.rules:
                self.paragraph(row.note or f"^ {', '.join(row.rules)}", lead="    ", style="yellow")
        if table.remark:
            self.paragraph(table.remark, lead="  ", style="dim")

    def records(self, rows: Sequence[Mapping[str, object]], figures: Collection[str] = ()) -> None:
        """Rows with the same keys, in full and without the empty columns. `figures` names those given as text."""
        titles = [title for title in (rows[0] if rows else ()) if any(row[title] != "" for row in rows)]
        numbers = [title for title in titles if all(isinstance(row[title], int | float | None) for row in rows)]
        columns = tuple(Column(title, "number" if title in (*figures, *numbers) else "label") for title in titles)
        if columns:
            self.table(Table("", columns, tuple(Row(tuple(_text(row[key]) for key in titles)) for row in rows)), 0)

    def _lines(self, columns: Sequence[Column], rows: Sequence[Row], margin: int) -> list[str]:
        """Chooses the columns for which there is room, and has rich lay them out."""
        shown = [
            _Cells(column, [self._plain(_cell(row, at, column)) for row in rows], self._plain("…"))
            for at, column in enumerate(columns)
            if column.kind != "prose"
        ]

        def least(name_cells: int) -> int:
            return sum(one.least(name_cells) for one in shown)

        shown[0].gap = margin
        if least(self.width) > self.width:
            shown = [one for one in shown if one.column.kind != "part"]
        for optional in [one for one in shown if one.column.optional]:
            if least(_MIN_TEXT_CELLS) > self.width:
                shown.remove(optional)
        if margin and least(_MIN_TEXT_CELLS) > self.width:
            for one in shown[1:]:
                one.gap = 1
        grid = rich.table.Table.grid(*(rich.table.Column(no_wrap=one.column.kind != "name") for one in shown))
        grid.add_row(*shown)
        # A figure that is cut cannot be read, so a table that cannot be made to fit runs over the edge.
        options = self._console.options.update_width(max(self.width, least(_MIN_CUT_CELLS)))
        return "".join(segment.text for segment in self._console.render(grid, options)).split("\n")

    def _plain(self, text: str) -> str:
        return printable(text if self._unicode else text.translate(_ASCII))


def _cell(row: Row, at: int, column: Column) -> str:
    if column.kind != "span" or not row.values or not (span := row.values[at]):
        return row.cells[at]
    first: int = min(round(span[0] * _SPAN_CELLS), _SPAN_CELLS - 1)
    stop: int = max(round(span[1] * _SPAN_CELLS), first + 1)
    return "░" * first + "█" * (stop - first) + "░" * (_SPAN_CELLS - stop)


def _text(cell: object) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return f"{cell:,.3f}".rstrip("0").rstrip(".")
    return UNKNOWN if cell is None else str(cell)
