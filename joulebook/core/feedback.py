"""What is handed back to a manager: the priority feed, the values that are moved, and admission's decisions."""

import re
from datetime import datetime
from typing import Literal

from msgspec import Struct

from joulebook.core.jobs import WaitReason
from joulebook.core.units import DAY_S, HOUR_S

PRIORITY_PATH = "/api/v1/priority"
DEFERRALS_PATH = "/api/v1/deferrals"

LeverName = Literal[
    "job_limit",  # of an association: NO_JOBS keeps its jobs pending
    "site_factor",  # of a job in the queue: added to the manager's own priority
    "priority",  # of a job in the queue: a whole number in Abilities.priority_range
    "comment",  # on a job that has ended
    "hold",  # of a job in the queue: HELD or None
    "gate",  # of a job that arrives HELD, for joulebook to let in. It cannot be shut again.
    "start_time",  # of a job in the queue: the earliest start, in whole seconds since the epoch
    "licence",  # of a cluster: the watts that jobs cannot have
    "watts",  # of a job in the queue: how many of those licences it needs
    "drain",  # of a node: DRAINED or None
]
Reason = Literal[
    "budget-held", "budget-deprioritised", "budget-exhausted", "malus", "fair-share", "new-user", "power-cap", "carbon"
]

NO_JOBS = "0"  # the job limit that keeps jobs pending
HELD = "held"
HELD_AT_SUBMISSION = "held at submission"  # by joulebook's script in the manager
DRAINED = "drained"

LONGEST_GREEN_S = 30 * DAY_S
_GREEN = re.compile(r"(?<![^\s,;])green:([^\s,;]*)", re.IGNORECASE)
_SPAN = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)([mhd])", re.IGNORECASE | re.ASCII)
_UNITS_S = {"m": 60, "h": HOUR_S, "d": DAY_S}


class Position(Struct, frozen=True, gc=False):
    """Where a lever stands for one job or association."""

    value: str | None  # None where nothing is set
    user: str | None = None
    account: str | None = None
    readable: bool = True  # False while the manager does not show the value
    address: str = ""  # how the manager's commands name it
    copied_from: str | None = None  # the target whose value it started with
    submit_s: float | None = None  # of a job that is HELD_AT_SUBMISSION
    blocked: bool = False  # of a hold: the job waits for another job or for its start time, held or not
    total: int | None = None  # of a licence
    used: int | None = None


class Move(Struct, frozen=True, gc=False):
    target: str
    position: Position
    value: str | None
    reason: str


class Claim(Struct, frozen=True, gc=False):
    """A value that joulebook has set, and has not yet put back."""

    found: str | None
    value: str | None
    by_hand: bool = False  # Someone has changed it since, so it is theirs.


class SchedulerSetup(Struct, frozen=True, kw_only=True):
    """What in the manager's own settings bears on the levers, as sentences."""

    no_site_factor: str | None = None  # why that lever would do nothing
    no_job_limit: str | None = None
    advice: tuple[str, ...] = ()


class JobPriority(Struct, frozen=True, gc=False):
    id: str
    cluster: str | None
    user: str | None
    account: str | None
    submitted: datetime | None
    factor: float
    site_factor: int
    held: bool
    reasons: tuple[Reason, ...]
    not_before: datetime | None = None  # its green start


class PriorityFeed(Struct, frozen=True, kw_only=True):
    computed: datetime
    data_as_of: datetime | None  # how far the manager has been followed; None where none is
    age_s: int | None  # of that data
    stale: bool  # If so, lower no priority and hold no job on its word.
    jobs: list[JobPriority]


class Delay(Struct, frozen=True, kw_only=True):
    cause: Literal["budget", "malus", "fair-share", "power", "carbon"]
    in_force: bool  # whether joulebook has set it in the manager
    text: str
    until: datetime | None
    remedy: str


class Why(Struct, frozen=True, kw_only=True):
    job: str
    state: str | None
    summary: str
    manager: str | None = None  # its name, as its makers write it
    reason: WaitReason | None = None  # the manager's own
    factor: float | None = None
    delays: list[Delay] = []
    stale: bool = False
    green: str | None = None  # why it has no green start, or what its green start saved


class Waiting(Struct, frozen=True, gc=False, array_like=True):
    """Why the scheduler's core would not let a job start."""

    target: str
    cause: str
    reason: str
    until_s: float | None = None


class Verdicts(Struct, frozen=True):
    """The last round's, for one cluster."""

    decided_s: float
    waiting: dict[str, Waiting] = {}  # by job id, as the queue lists it. An array has its first waiting task's.
    over_since_s: dict[str, float] = {}  # by level
    promised_watts: dict[str, float] = {}  # by level, to jobs that the meters do not show yet


class Deferral(Struct, frozen=True, gc=False, kw_only=True):
    cluster: str
    job_id: str
    submit_ms: int
    decided_s: float  # when it could first have gone instead
    start_s: float
    deadline_s: float
    forecast_saving_g: float | None


class Saving(Struct, frozen=True, gc=False, kw_only=True):
    """What a green start came to. The figures are None until the job has ended and its hours' intensities are known."""

    job: str
    cluster: str
    user: str | None
    account: str | None
    state: str | None
    deferred: datetime
    planned_start: datetime
    start: datetime | None
    deadline: datetime
    forecast_saving_g: float | None
    co2e_g: float | None
    saving_g: float | None  # modelled: against the same run, begun when it was deferred. It may be negative.


class Savings(Struct, frozen=True):
    deferrals: list[Saving]
    saving_g: float | None  # of those that have one


def asks_for_green(comment: str | None) -> bool:
    return bool(comment and _GREEN.search(comment))


def green_span_s(comment: str | None) -> float | None:
    """How long after its submission the job has to have ended. None unless the comment says so, as in green:24h."""
    asked = _GREEN.search(comment or "")
    found = asked and _SPAN.fullmatch(asked[1])
    span_s = float(found[1]) * _UNITS_S[found[2].lower()] if found else 0
    return span_s if 0 < span_s <= LONGEST_GREEN_S else None
