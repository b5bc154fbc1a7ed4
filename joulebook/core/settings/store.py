"""[store] and [retention]: where the watcher keeps its data, and for how long."""

from typing import Annotated

from msgspec import Meta, Struct

KeptDays = Annotated[float, Meta(ge=0, le=100_000)]


class Store(Struct, frozen=True, kw_only=True):
    """Where the books are kept."""

    # An SQLite file or a PostgreSQL URL. Left out, it is `~/.local/state/joulebook/joulebook.db`, which `report` and
    # `doctor` read only when it is named.
    db: str | None = None
    # Holds PostgreSQL's password. Left out, `~/.pgpass` or `PGPASSWORD` counts. One in the URL comes first.
    password_file: str | None = None


class Retention(Struct, frozen=True, kw_only=True):
    """How long detail is kept. 0 keeps it for ever. Jobs and their totals are always kept."""

    samples_days: KeptDays = 30  # How long raw samples are kept.
    charges_days: KeptDays = 400  # How long the 15-minute charges are kept. It is at least `samples_days`.

    def __post_init__(self) -> None:
        if self.charges_days and not 0 < self.samples_days <= self.charges_days:
            raise ValueError("charges_days must be at least samples_days, since charges outlast their samples")
