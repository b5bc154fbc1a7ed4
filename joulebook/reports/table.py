"""The one record of a table.

`Screen.table` draws it in a terminal, templates/table.html on a page, and the templates mail/parts.* in a mail.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

Kind = Literal[
    "number",
    "part",  # of a sum. Where there is no room the parts go together, since some of them would not add up.
    "bin",  # of a histogram, with a share as its value
    "span",  # with the shares of the whole at which it begins and ends as its value
    "label",  # text that is never cut
    "name",  # text that may be cut
    "prose",  # text that wraps, in the last column
]


class Column(Struct, frozen=True):
    title: str
    kind: Kind = "number"
    optional: bool = False  # left out where there is no room, the leftmost first
    unit: str = ""

    @property
    def is_figure(self) -> bool:
        return self.kind in ("number", "part", "bin")


Headers = tuple[str | Column, ...]


class Row(Struct, frozen=True):
    cells: tuple[str, ...]
    note: str = ""  # shown under the first cell
    rules: tuple[str, ...] = ()  # the findings that mark it
    job_id: str | None = None  # or the array's
    latest_id: str | None = None  # the job's own, or that of the array's latest task
    cluster: str | None = None
    values: tuple[Any, ...] | UnsetType = UNSET  # behind the cells, from which bins and spans are drawn


# Users' reports are stored and served in this form. They have plain headers, and what is unset is not written.
class Table(Struct, frozen=True):
    """A table, ready to be shown. Of the plain headers, the first `labels` are over text, and the others figures."""

    title: str
    headers: Headers
    rows: tuple[Row, ...]
    explanation: str = ""  # above it
    labels: int = 1
    remark: str | UnsetType = UNSET  # below it
    has_total: bool | UnsetType = UNSET  # as its last row
    key: str | UnsetType = UNSET  # by which a caller picks it out

    @property
    def columns(self) -> list[Column]:
        return [
            Column(header, "name" if at < self.labels else "number") if isinstance(header, str) else header
            for at, header in enumerate(self.headers)
        ]


def label(title: str, optional: bool = False) -> Column:
    return Column(title, "label", optional)
