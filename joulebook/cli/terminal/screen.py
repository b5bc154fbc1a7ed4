"""Lines, paragraphs and tables that fit the terminal. Nothing written here is read as markup or as an escape."""

from collections.abc import Sequence
from typing import NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from joulebook.analyzer.render.quantities import UNKNOWN
from joulebook.core.text import printable

_PIPE_WIDTH = 80
_MIN_WIDTH, _MAX_WIDTH = 40, 110
_MIN_TEXT_CELLS = 8
# One character for one, so that columns stay aligned.
_ASCII = str.maketrans("₂×…–—•█░’", "2x~--*#.'")


class Column(NamedTuple):
    title: str
    right: bool = True
    shrinks: bool = False  # free text, which may be cut
    optional: bool = False  # left out where there is no room, the leftmost first
    wraps: bool = False  # for the last column, where that must be read in full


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
        self.blank()
        self.paragraph(title, style="bold")

    def paragraph(self, text: str, *, lead: str = "", style: str = "", lead_style: str = "") -> None:
        """Wrapped text, which hangs to the right of `lead`."""
        margin = Text.assemble((self._plain(lead), lead_style))
        body = Text(self._plain(text), style)
        for line in body.wrap(self._console, max(self.width - margin.cell_len, _MIN_TEXT_CELLS), overflow="fold"):
            self._print(margin + line)
            margin = Text(" " * margin.cell_len)

    def table(
        self, columns: Sequence[Column], rows: Sequence[Sequence[str]], remarks: Sequence[str | None] = ()
    ) -> None:
        """A line for each row, with its remark below it. Only free text is ever cut."""
        lines = [[self._plain(cell) for cell in row] for row in [[column.title for column in columns], *rows]]
        widths, gap = self._fit(columns, [max(map(cell_len, cells)) for cells in zip(*lines)])
        for index, line in enumerate(lines):
            cells = [self._padded(cell, width, column) for cell, width, column in zip(line, widths, columns) if width]
            if index and columns[-1].wraps:
                self.paragraph(line[-1], lead="  " + gap.join([*cells[:-1], ""]))
            else:
                self._print(Text("  " + gap.join(cells), "" if index else "dim"))
            if index and remarks and (remark := remarks[index - 1]):
                self.paragraph(remark, lead="    ", style="yellow")

    def wrapping_table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """For cells that must be read in full."""
        table = Table(box=None, pad_edge=False, header_style="dim")
        for index, title in enumerate(header):
            numeric = all(isinstance(row[index], int | float | None) for row in rows)
            table.add_column(Text(self._plain(title)), justify="right" if numeric else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(self._plain(_cell_text(cell))) for cell in row))
        self._console.print(table)

    def _fit(self, columns: Sequence[Column], widths: list[int]) -> tuple[list[int], str]:
        """Each column's width, which is 0 where it is left out, and the gap between them."""

        def excess(gap: int, trial: list[int]) -> int:
            return 2 + sum(width + gap for width in trial if width) - gap - self.width

        def narrowest() -> list[int]:
            return [min(width, _MIN_TEXT_CELLS) if column.shrinks else width for column, width in zip(columns, widths)]

        for index, column in enumerate(columns):
            if column.optional and excess(2, narrowest()) > 0:
                widths[index] = 0
        gap = 2 if excess(2, narrowest()) <= 0 else 1
        texts = [index for index, column in enumerate(columns) if column.shrinks]
        for index in texts:
            widths[index] = min(widths[index], self.width)
        while texts and excess(gap, widths) > 0 and widths[widest := max(texts, key=widths.__getitem__)] > 4:
            widths[widest] -= 1
        return widths, " " * gap

    def _padded(self, cell: str, width: int, column: Column) -> str:
        if cell_len(cell) > width:
            return set_cell_size(cell, width - 1) + self._plain("…")
        padding = " " * (width - cell_len(cell))
        return padding + cell if column.right else cell + padding

    def _plain(self, text: str) -> str:
        return printable(text if self._unicode else text.translate(_ASCII))

    def _print(self, line: Text) -> None:
        line.rstrip()
        self._console.print(line, overflow="fold")


def _cell_text(cell: object) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return f"{cell:,.3f}".rstrip("0").rstrip(".")
    return UNKNOWN if cell is None else str(cell)
