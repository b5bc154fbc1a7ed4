"""What the watcher and its clients say to each other. docs/watcher.md describes the routes."""

import re
from datetime import datetime
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from joulebook.core.text import printable

Role = Literal["admin", "user", "collector", "scheduler"]
ROLES: tuple[Role, ...] = get_args(Role)

BATCHES_PATH = "/api/v1/batches"
SENDER_PATH = "/api/v1/sender"
JOBS_PATH = "/api/v1/jobs"
HARDWARE_PATH = "/api/v1/hardware"
NODES_PATH = "/api/v1/nodes"
LINKS_PATH = "/api/v1/sign-in-links"
SIGN_IN_PATH = "/sign-in"

USER_NAME = re.compile(r"\w[\w.@\\$+ -]{0,255}(?<! )")

BATCH_TYPE = "application/vnd.joulebook.block"
MSGPACK_TYPE = "application/msgpack"
PROBLEM_TYPE = "application/problem+json"

CLOCK_HEADER = "joulebook-clock-ms"  # the sender's clock as the request left, since the epoch
# A request's own time on the way counts as skew, so a smaller difference proves nothing.
MAX_CLOCK_SKEW_MS = 5000

# The types of problem that a collector tells apart.
BAD_BATCH = "urn:joulebook:problem:bad-batch"
NEWER_FORMAT = "urn:joulebook:problem:newer-format"
WRONG_NODE = "urn:joulebook:problem:wrong-node"

_MAX_DETAIL_CHARACTERS = 1000


class Problem(Struct, frozen=True, kw_only=True):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Instruction(Struct, frozen=True):
    """Something that the watcher asks of a node. A collector passes over the kinds that it does not know."""

    kind: str
    arguments: dict[str, Any] = {}


class Receipt(Struct, frozen=True, kw_only=True):
    """Says that a batch is durable. No field has a default, so that no other server's reply can pass for one."""

    samples: int
    clock_skew_ms: int | None  # the node's clock less the watcher's
    instructions: list[Instruction]


class Sender(Struct, frozen=True, kw_only=True):
    """Whom a collector's token may send for. None stands for any."""

    nodes: str | None  # a host list
    cluster: str | None


class NodeStatus(Struct, frozen=True, kw_only=True):
    name: str
    cluster: str | None
    last_heard: datetime | None  # None for a node that only the manager has named
    last_sample: datetime | None  # by the node's own clock
    silent: bool
    clock_skew_ms: int | None
    clock_wrong: bool


class NodeList(Struct, frozen=True, kw_only=True):
    nodes: list[NodeStatus]
    silent_after_s: float


class SignInLink(Struct, frozen=True, kw_only=True):
    url: str  # a path from the watcher's root, unless it knows its own address
    role: Role
    user: str | None
    lasts_s: int


def sign_in_link(watcher_url: str | None, code: str) -> str:
    return f"{(watcher_url or '').rstrip('/')}{SIGN_IN_PATH}?code={code}"


def read_problem(status: int, body: bytes) -> Problem:
    """The problem in an error's body, fit to print. A proxy's own page gives one with the status alone."""
    try:
        problem = msgspec.json.decode(body, type=Problem)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Problem(title="", status=status, detail="this is not a watcher's reply. Check the URL and any proxy.")
    return msgspec.structs.replace(problem, detail=printable(problem.detail[:_MAX_DETAIL_CHARACTERS]))


def clock_is_wrong(skew_ms: int | None) -> bool:
    return skew_ms is not None and abs(skew_ms) > MAX_CLOCK_SKEW_MS


def skew_in_words(skew_ms: int) -> str:
    return f"{abs(skew_ms) / 1000:,.0f} s {'ahead of' if skew_ms > 0 else 'behind'} the watcher's"
