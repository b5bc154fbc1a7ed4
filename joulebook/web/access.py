"""Who is calling with which token, and who may do what. Every route takes its rule from here."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Generic, Literal, TypeVar

from msgspec import Struct
from sqlalchemy import Connection

from joulebook.books.books import Books
from joulebook.client.local import LocalClient
from joulebook.core.hostlist import expand_hosts
from joulebook.core.settings import Settings
from joulebook.core.wire import WRONG_NODE, Role
from joulebook.store import tokens
from joulebook.store.accounts import EVERYTHING, Visibility, overseen_accounts
from joulebook.store.database import Database
from joulebook.store.tokens import Grant
from joulebook.web.bodies import RefusalError

# A revoked token works for this long at most.
REVOCATION_DELAY_S = 2.0

Proof = Literal["token", "munge", "proxy", "session"]
Value = TypeVar("Value")

SENDERS: tuple[Role, ...] = ("collector", "admin")
JOB_EVENT_SENDERS: tuple[Role, ...] = ("scheduler", *SENDERS)
JOB_READERS: tuple[Role, ...] = ("admin", "user")
NODE_READERS: tuple[Role, ...] = ("admin", "user", "scheduler")
METRICS_READERS: tuple[Role, ...] = ("admin", "scheduler")
FACTOR_READERS: tuple[Role, ...] = (*JOB_READERS, "scheduler")
BUDGET_KEEPERS: tuple[Role, ...] = ("admin",)
CAP_KEEPERS: tuple[Role, ...] = ("admin",)


class Caller(Struct, frozen=True, gc=False):
    role: Role
    user: str | None = None
    nodes: frozenset[str] | None = None  # those it may send for; None: any
    proof: Proof = "token"
    token_id: int | None = None
    cluster: str | None = None  # the one that it may send for; None: any

    @property
    def holder(self) -> object:
        """Whom a limit counts against: the user, however they signed in, or else the token."""
        return self.user or self


class Polled(Generic[Value]):
    """A value that other processes change too, read from the database once in a period at most."""

    def __init__(self, database: Database, read: Callable[[Connection], Value], period_s: float) -> None:
        self._database, self._read, self._period_s = database, read, period_s
        self._until_s = float("-inf")
        self._asking = asyncio.Lock()

    async def value(self) -> Value:
        if time.monotonic() >= self._until_s:
            async with self._asking:
                if time.monotonic() >= self._until_s:
                    self._value = await asyncio.to_thread(self._database.fetch, self._read)
                    self._until_s = time.monotonic() + self._period_s
        return self._value


class Callers:
    """Remembers the tokens that it has seen, so that a batch costs no query. It lives on the event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, tuple[tokens.Token, Caller]] = {}  # by hash
        self._revoked = Polled(database, tokens.revoked_ids, REVOCATION_DELAY_S)

    async def identify(self, authorization: str | None) -> Caller:
        """`authorization` is the header's value. Raises RefusalError."""
        scheme, _, secret = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            raise RefusalError(
                401, "this needs the header Authorization: Bearer TOKEN. `joulebook token create` makes a token."
            )
        key = tokens.hash_of(secret)
        if key not in self._known:
            self._known[key] = await asyncio.to_thread(self._look_up, secret)
        token, caller = self._known[key]
        state = "revoked" if token.id in await self._revoked.value() else token.state(time.time())
        if state != "valid":
            raise RefusalError(401, f"the token is {state}. `joulebook token create` makes a new one.")
        return caller

    def _look_up(self, secret: str) -> tuple[tokens.Token, Caller]:
        token = self._database.fetch(tokens.find_token, secret)
        if token is None:
            raise RefusalError(401, "the token is not one of this watcher's. `joulebook token create` makes one.")
        nodes = None if token.nodes is None else _node_set(token.nodes)
        return token, Caller(token.role, token.user, nodes, token_id=token.id, cluster=token.cluster)


@lru_cache(maxsize=16)
def _node_set(host_list: str) -> frozenset[str]:
    return frozenset(expand_hosts(host_list))


def check_role(caller: Caller, allowed: Collection[Role]) -> None:
    if caller.role not in allowed:
        raise RefusalError(403, f"this needs the role {' or '.join(allowed)}, and not {caller.role}.")


def check_node(caller: Caller, node: str) -> None:
    if caller.nodes is not None and node not in caller.nodes:
        raise RefusalError(
            403, f"the token may not send for the node {node}. Correct --node, or use that node's token.", WRONG_NODE
        )


def sending_cluster(caller: Caller, named: str | None, settings: Settings) -> str | None:
    """The cluster that a batch is booked to. Among several, a node's name alone would match the wrong jobs."""
    if caller.cluster and named and named != caller.cluster:
        raise RefusalError(
            403, f"the token is for the cluster {caller.cluster}, and not {named}. Correct --cluster.", WRONG_NODE
        )
    cluster = named or caller.cluster
    if not settings.clusters:
        return cluster
    if entry := settings.entry_name(cluster):
        return entry
    problem = f"there is no cluster {cluster}" if cluster else "the batch names no cluster"
    raise RefusalError(403, f"{problem}. Give the collector --cluster, one of: {settings.cluster_names()}.", WRONG_NODE)


def author(caller: Caller) -> str:
    """Whom a change is booked to."""
    token = None if caller.token_id is None else f"token {caller.token_id}"
    return f"{caller.user} ({token})" if caller.user and token else caller.user or token or "an administrator"


def client_for(books: Books, caller: Caller) -> LocalClient:
    """It checks no role, and hides nothing unless it is given the caller's `visibility`."""
    return LocalClient(books.database, books.site, caller.user, author(caller))


def visibility(caller: Caller, connection: Connection) -> Visibility:
    """Whose jobs the caller may see. Every route, export and stream asks here."""
    if caller.role == "admin":
        return EVERYTHING
    if caller.role != "user" or caller.user is None:
        return Visibility()
    return Visibility(user=caller.user, accounts=overseen_accounts(connection, caller.user))


def factor_visibility(caller: Caller, connection: Connection) -> Visibility:
    """Whose fair-share and priority factors the caller may see. A scheduler needs everyone's."""
    return EVERYTHING if caller.role == "scheduler" else visibility(caller, connection)


def link_grant(caller: Caller, user: str | None, as_admin: bool) -> Grant:
    """Who a sign-in link that the caller asks for will be. It never sees more than the caller, nor outlasts a token."""
    if caller.proof not in ("token", "munge"):
        raise RefusalError(403, "a sign-in link needs a token or MUNGE. Run `joulebook login`.")
    if caller.role != "admin" and (as_admin or user not in (None, caller.user)):
        raise RefusalError(403, "only an administrator may use --admin, or name another user.")
    if as_admin and caller.user is not None and user not in (None, caller.user):
        # Its changes would be booked to that user, and `token sign-out` of the caller would miss it.
        raise RefusalError(403, "an administrator's link bears their own name. Leave out --user, or --admin.")
    return Grant(caller.role if user is None or as_admin else "user", user or caller.user, caller.token_id)
