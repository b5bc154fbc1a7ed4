"""What several rules' thresholds share."""

from math import ceil
from typing import Annotated

from msgspec import Meta

Headroom = Annotated[float, Meta(ge=1, le=100)]

# A serial program's helper threads and a counter's ticks read as a little over one core.
ONE_CORE = 1.05
ONE_CORE_AT_PEAK = 1.25


def whole(amount: float) -> int:
    """Rounds up, but not for an error in a float's last digit."""
    return ceil(amount - 1e-9)
