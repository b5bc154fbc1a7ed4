"""[replay]: what a trace does not say, and what the search for power-down settings tries."""

from typing import Annotated

from msgspec import Meta, Struct

from joulebook.core.hostlist import MAX_HOSTS
from joulebook.core.settings.tables import NonNegative, Ratio

MAX_GREEN_HOURS = 24 * 365

_Seconds = Annotated[int, Meta(ge=1, le=10**7)]


class Devices(Struct, frozen=True, kw_only=True):
    """How a replay models power limits on devices."""

    limited: bool = True  # Whether devices can be limited.
    speed_exponent: Ratio = 0.5  # A job held to a share p of its watts above idle runs at p to this power of its speed.
    floor: Annotated[float, Meta(ge=0.01, le=1)] = 0.3  # The lowest such share.
    delay_s: Annotated[float, Meta(ge=0, le=3600)] = 20  # The time until a lower limit holds.


class Tuning(Struct, frozen=True, kw_only=True):
    """What `replay --tune` tries for powering nodes down. Every delay is tried with every reserve."""

    # The delays before an idle node is switched off. There may be up to 20.
    idle_s: Annotated[tuple[_Seconds, ...], Meta(min_length=1, max_length=20)] = (300, 900, 3600, 14400)
    # The reserves that are kept idle and up, as shares of the nodes. There may be up to 20.
    reserve_shares: Annotated[tuple[Ratio, ...], Meta(min_length=1, max_length=20)] = (0, 0.05, 0.2)
    max_added_wait_s: NonNegative = 60  # The most that the chosen settings may add to the mean wait.


class Replay(Struct, frozen=True, kw_only=True):
    """What a replay needs to know, and a trace does not say."""

    # How many nodes there are, where `[[hardware]]` names none. Left out, the manager or the trace says.
    nodes: Annotated[int, Meta(ge=1, le=MAX_HOSTS)] | None = None
    # As `--green`: a job with no deadline of its own is to end this long after its submission.
    green_hours: Annotated[float, Meta(gt=0, le=MAX_GREEN_HOURS)] | None = None
    green_share: Ratio = 1.0  # The share of those jobs, picked by their id, that get that deadline.
    quantile: Annotated[float, Meta(ge=0.5, le=1)] = 0.95  # The quantile of a job's predicted power that has to fit.
    devices: Devices = Devices()
    tuning: Tuning = Tuning()
