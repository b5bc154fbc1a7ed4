"""Why a manager keeps a job pending: as it is stored with the job, and as it is told to the job's owner."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

# "turn" is a wait behind other jobs, and the only one that a priority changes. joulebook's levers give the next four.
WaitKind = Literal["turn", "hold", "start_time", "job_limit", "licence", "other"]


class Wait(Struct, frozen=True, gc=False, omit_defaults=True):
    code: str  # the manager's own word, or its sentence
    detail: str | None = None  # what the code is about, such as the dependency or the licences
    until_s: float | None = None  # the earliest start that was set
    limit: float | None = None  # the one that the code names, as a count, bytes or seconds
    limit_of: str | None = None  # whose it is, as "the QOS short"
    by_joulebook: bool = False  # It arrived held, for joulebook to let in.


class WaitReason(Struct, frozen=True, kw_only=True):
    code: str
    kind: WaitKind = "other"
    text: str
    waiting_helps: bool | None  # None where that rests on something unknown, which the text names
    until: datetime | None = None
    remedy: str
    command: str | None = None  # the remedy's, ready for a shell
