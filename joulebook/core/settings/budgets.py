"""[budgets]: what happens as a budget runs out."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Budgets(Struct, frozen=True, kw_only=True):
    """What happens as a budget runs out. The budgets themselves are set with `joulebook budget`."""

    # "hold" keeps its new jobs pending, "deprioritise" puts them last, and "warn" does neither. The first two act only
    # where feedback is applied, and running jobs are left alone.
    when_exhausted: Literal["hold", "deprioritise", "warn"] = "hold"
    # The shares of the limit at which a warning goes out, once each in a period.
    warn_at: tuple[Annotated[float, Meta(gt=0, lt=1)], ...] = (0.8,)
    pace_days: Annotated[int, Meta(ge=1, le=366)] = 14  # The recent past whose pace says when a budget will run out.
    every_s: Annotated[float, Meta(ge=0.1, le=86400)] = 300  # How often the watcher looks for warnings to send.
