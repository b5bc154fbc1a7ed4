"""[statement]: what a site declares beside its nodes."""

from datetime import date
from typing import Annotated

from msgspec import Meta, Struct


class Load(Struct, frozen=True, kw_only=True):
    """Equipment that is no node, such as storage. Entries with one name add up, and make one line."""

    name: Annotated[str, Meta(min_length=1, max_length=200)]  # The name of its line.
    watts: Annotated[float, Meta(ge=0, le=1e9)]  # Its mean power, before PUE.
    since: date | None = None  # The first day on which it counts. Left out, it always has.
    until: date | None = None  # The first day on which it no longer counts.

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise ValueError(f"since ({self.since}) is not before until ({self.until}), which is exclusive")


class Statement(Struct, frozen=True, kw_only=True):
    """What a site declares in its statements, beside its nodes."""

    organisation: str | None = None  # The name that heads a statement.
    loads: tuple[Load, ...] = ()
