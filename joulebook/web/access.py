"""Who may do what. Every route takes its rule from here."""

from collections.abc import Collection

from sqlalchemy import Connection

from joulebook.client.local import LocalClient
from joulebook.core.settings import Settings
from joulebook.core.wire import WRONG_NODE, Role
from joulebook.store.sessions import Grant
from joulebook.store.visibility import EVERYTHING, Visibility, overseen_accounts
from joulebook.watcher.books import Books
from joulebook.web.callers import Caller
from joulebook.web.problems import RefusalError

SENDERS: tuple[Role, ...] = ("collector", "admin")
JOB_EVENT_SENDERS: tuple[Role, ...] = ("scheduler", *SENDERS)
JOB_READERS: tuple[Role, ...] = ("admin", "user")
NODE_READERS: tuple[Role, ...] = ("admin", "user", "scheduler")
METRICS_READERS: tuple[Role, ...] = ("admin", "scheduler")
FACTOR_READERS: tuple[Role, ...] = (*JOB_READERS, "scheduler")
BUDGET_KEEPERS: tuple[Role, ...] = ("admin",)
CAP_KEEPERS: tuple[Role, ...] = ("admin",)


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
