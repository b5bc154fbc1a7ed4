"""Finds who is calling, by a token, MUNGE, a proxy or a browser's session, and decides what they may see and do."""

import asyncio
import hmac
import logging
import os
import pwd
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Generic, Literal, TypeVar
from urllib.parse import urlsplit

from fastapi import Request
from msgspec import Struct
from sqlalchemy import Connection

from joulebook.books.books import Books
from joulebook.client.local import LocalClient
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.hostlist import expand_hosts
from joulebook.core.settings import Settings, load_settings
from joulebook.core.wire import USER_NAME, WRONG_NODE, Role
from joulebook.io import munge
from joulebook.io.backoff import Seldom
from joulebook.io.secrets import read_secret
from joulebook.managers.kubernetes.collectors import collector_checks
from joulebook.store import tokens
from joulebook.store.accounts import EVERYTHING, Visibility, overseen_accounts
from joulebook.store.database import Database
from joulebook.store.tokens import Grant, find_session
from joulebook.web.bodies import RefusalError

# A revoked token works for this long at most.
REVOCATION_DELAY_S = 2.0
# A pod's token is not asked about again for this long.
_POD_KNOWN_S = 120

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
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
log = logging.getLogger(__name__)
SESSION_COOKIE = "joulebook_session"
_PROXY_SECRET_HEADER = "Joulebook-Proxy-Secret"
_MIN_PROXY_SECRET_CHARACTERS = 16


class Caller(Struct, frozen=True, gc=False):
    role: Role
    user: str | None = None
    nodes: frozenset[str] | None = None  # those it may send for; None: any
    proof: Proof = "token"
    token_id: int | None = None
    cluster: str | None = None  # the one that it may send for; None: any
    listed_admin: str | None = None  # the one of `admins` whose rights these are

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


class Admins:
    """`admins` under [web], as the settings file has it now."""

    def __init__(self, settings: Settings) -> None:
        self._file, self._names = settings.file, settings.web.admins
        self._read: tuple[int, ...] | None = None

    def __contains__(self, user: str) -> bool:
        if self._file is not None and os.path.isfile(self._file):  # A pipe can be read only once.
            with suppress(FileNotFoundError):  # An editor is replacing it.
                self._refresh(self._file.stat())
        return user in self._names

    def still_back(self, held: "Caller | Grant") -> bool:
        return held.listed_admin is None or held.listed_admin in self

    def _refresh(self, found: os.stat_result) -> None:
        if (version := (found.st_ino, found.st_ctime_ns, found.st_size)) != self._read:
            try:
                self._names = load_settings(self._file).web.admins
            except SettingsError as error:
                log.warning("admins under [web] stays as it was: %s", error)
            self._read = version


class _Pods:
    """Collectors that prove their node with the token that Kubernetes gave their pod."""

    def __init__(self, settings: Settings) -> None:
        self.checks = collector_checks(settings)
        self._known: dict[str, tuple[float, Caller]] = {}  # by hash, the oldest first
        self._asking = asyncio.Lock()

    async def identify(self, secret: str) -> Caller:
        while self._known and self._known[oldest := next(iter(self._known))][0] < time.monotonic():
            del self._known[oldest]
        if known := self._known.get(key := tokens.hash_of(secret)):
            return known[1]
        async with self._asking:
            caller = await asyncio.to_thread(self._ask, secret)
        self._known.setdefault(key, (time.monotonic() + _POD_KNOWN_S, caller))
        return caller

    def _ask(self, secret: str) -> Caller:
        refusal = RefusalError(401, "the token is neither this watcher's, nor that of a pod of collector_account.")
        for check in self.checks:
            try:
                if node := check.node_of(secret):
                    return Caller("collector", nodes=frozenset([node]), cluster=check.cluster)
            except JoulebookError as error:
                check.warn(error)
                refusal = RefusalError(503, "the watcher cannot ask Kubernetes about the token. Its log says why.")
        raise refusal


class Callers:
    """Remembers the tokens that it has seen, so that a batch costs no query. It lives on the event loop."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self.admins = Admins(settings)
        self._pods = _Pods(settings)
        self._known: dict[str, tuple[tokens.Token, Caller]] = {}  # by hash
        self._revoked = Polled(database, tokens.revoked_ids, REVOCATION_DELAY_S)

    async def identify(self, authorization: str | None) -> Caller:
        """`authorization` is the header's value. Raises RefusalError."""
        scheme, _, secret = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            raise RefusalError(
                401, "this needs the header Authorization: Bearer TOKEN. `joulebook token create` makes a token."
            )
        if self._pods.checks and not secret.startswith(tokens.PREFIX):
            return await self._pods.identify(secret)
        key = tokens.hash_of(secret)
        if key not in self._known:
            self._known[key] = await asyncio.to_thread(self._look_up, secret)
        token, caller = self._known[key]
        if token.state(time.time()) == "suspended":
            del self._known[key]  # It may be reinstated.
            raise RefusalError(401, "the token is suspended since a restore. `joulebook token reinstate` ends that.")
        state = "revoked" if token.id in await self._revoked.value() else token.state(time.time())
        if state != "valid":
            raise RefusalError(401, f"the token is {state}. `joulebook token create` makes a new one.")
        if not self.admins.still_back(caller):
            raise RefusalError(401, f"the token is {caller.listed_admin}'s, who is no longer in admins under [web].")
        return caller

    def _look_up(self, secret: str) -> tuple[tokens.Token, Caller]:
        token = self._database.fetch(tokens.find_token, secret)
        if token is None:
            raise RefusalError(401, "the token is not one of this watcher's. `joulebook token create` makes one.")
        nodes = None if token.nodes is None else _node_set(token.nodes)
        return token, Caller(token.role, token.user, nodes, "token", token.id, token.cluster, token.listed_admin)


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
    """Who a sign-in link that the caller asks for will be. It never has more rights than the caller still has."""
    if caller.proof not in ("token", "munge"):
        raise RefusalError(403, "a sign-in link needs a token or MUNGE. Run `joulebook login`.")
    if caller.role != "admin" and (as_admin or user not in (None, caller.user)):
        raise RefusalError(403, "only an administrator may use --admin, or name another user.")
    if as_admin and caller.user is not None and user not in (None, caller.user):
        # Its changes would be booked to that user, and `token sign-out` of the caller would miss it.
        raise RefusalError(403, "an administrator's link bears their own name. Leave out --user, or --admin.")
    role = caller.role if user is None or as_admin else "user"
    return Grant(role, user or caller.user, caller.token_id, caller.listed_admin)


def check_same_origin(request: Request, public_url: str | None) -> None:
    """SameSite cookies are not enough: another port of a login node, or another host of the campus, is one site."""
    if request.method not in _SAFE_METHODS and not _is_from_own_page(request, public_url):
        raise RefusalError(
            403,
            "a browser may make changes only from the watcher's own pages, and a script needs a token. "
            "Behind a proxy, check url under [web].",
        )


def _is_from_own_page(request: Request, public_url: str | None) -> bool:
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    # Browsers send that header only to HTTPS and to loopback.
    own = [f"{request.scope['scheme']}://{request.headers.get('host')}"]
    if public_url is not None:
        parts = urlsplit(public_url)
        own.append(f"{parts.scheme}://{parts.netloc.lower()}")
    return request.headers.get("origin") in own


class Identities:
    def __init__(self, database: Database, settings: Settings, tokens: Callers) -> None:
        """Raises SettingsError."""
        self._database = database
        self._tokens = tokens
        self._web = settings.web
        self._proxies = [ip_network(address) for address in settings.web.proxy_addresses]
        self._proxy_secret = _proxy_secret(settings)
        self._warnings = Seldom(600, most=20)
        options = settings.watcher
        self._takes_munge = options.munge_user is not None
        self._munge_socket = options.munge_socket and str(settings.path(options.munge_socket))
        if options.munge_user is not None and munge.uid_of(options.munge_user) != os.geteuid():
            raise SettingsError(
                f"munge_user under [watcher] is {options.munge_user}, and the watcher runs as uid {os.geteuid()}, "
                "so it could read no credential. Name the user that it runs as."
            )

    async def identify(self, request: Request) -> Caller:
        """Raises RefusalError."""
        authorization = request.headers.get("authorization", "")
        scheme, _, credential = authorization.partition(" ")
        if scheme.lower() == "bearer":
            return await self._tokens.identify(authorization)
        if scheme.lower() == "munge":
            payload = munge.request_payload(request.method, request.scope["path"])
            return await asyncio.to_thread(self._by_munge, credential.strip(), payload)
        # Any other scheme, such as Basic, was meant for a proxy.
        caller = self._by_proxy(request) or await self._by_session(request)
        check_same_origin(request, self._web.url)
        return caller

    async def still_holds(self, request: Request, caller: Caller) -> bool:
        """For a request that lasts. MUNGE and a proxy vouch for the user's name at its start alone."""
        if caller.proof not in ("token", "session"):
            return self._tokens.admins.still_back(caller)
        try:
            return await self.identify(request) == caller
        except RefusalError:
            return False

    def _named(self, user: str, proof: Proof) -> Caller:
        if user in self._tokens.admins:
            return Caller("admin", user, proof=proof, listed_admin=user)
        return Caller("user", user, proof=proof)

    def _by_munge(self, text: str, payload: bytes) -> Caller:
        if not self._takes_munge:
            raise RefusalError(401, "this watcher takes no MUNGE, since munge_user is not set. Give --token-file.")
        try:
            credential = munge.decode(text, self._munge_socket)
        except munge.CredentialError as error:
            raise RefusalError(401, f"the credential is refused. {error}") from None
        except munge.MungeError as error:
            if self._warnings.due("munge"):
                log.warning("%s", error)
            raise RefusalError(503, "the watcher cannot reach MUNGE. Its log says why. A token still works.") from None
        if credential.for_uid != os.geteuid() or credential.payload != payload:
            raise RefusalError(401, "the credential must be restricted to the watcher's uid, and made for this route.")
        try:
            return self._named(pwd.getpwuid(credential.uid).pw_name, "munge")
        except KeyError:
            raise RefusalError(401, f"the watcher's machine knows no user with uid {credential.uid}.") from None

    def _by_proxy(self, request: Request) -> Caller | None:
        names = request.headers.getlist(self._web.proxy_user_header)
        if self._proxy_secret is None or not any(names):
            return None
        peer = request.client.host if request.client else ""
        secret = request.headers.get(_PROXY_SECRET_HEADER, "").encode("latin-1")
        user = names[0].encode("latin-1").decode(errors="replace")
        if not self._is_proxy(peer):
            fault = "the address is not in proxy_addresses"
        elif not hmac.compare_digest(secret, self._proxy_secret):
            fault = f"{_PROXY_SECRET_HEADER} is missing or wrong"
        elif len(names) > 1 or not USER_NAME.fullmatch(user):
            # A proxy that adds its header to the browser's own would let the browser choose.
            fault = "it must hold one user's name, and replace any that the browser sent"
        else:
            return self._named(user, "proxy")
        if self._warnings.due((peer, fault)):
            log.warning("%s from %s is not believed: %s", self._web.proxy_user_header, peer, fault)
        raise RefusalError(401, "the proxy's sign-in is not believed. The watcher's log says why.")

    def _is_proxy(self, peer: str) -> bool:
        try:
            address = ip_address(peer)
        except ValueError:
            return False
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return any(address in network for network in self._proxies)

    async def _by_session(self, request: Request) -> Caller:
        if not (secret := request.cookies.get(SESSION_COOKIE)):
            if "text/html" in request.headers.get("accept", ""):
                raise RefusalError(401, "this browser is not signed in.")
            raise RefusalError(
                401,
                "you are not signed in. A browser needs a link from `joulebook login`, and a script the header "
                "Authorization: Bearer TOKEN, with a token from `joulebook token create`.",
            )
        grant = await asyncio.to_thread(self._database.fetch, find_session, secret, time.time())
        if grant is None or not self._tokens.admins.still_back(grant):
            raise RefusalError(401, "your session has ended. Sign in again, with a new link.")
        return Caller(grant.role, grant.user, proof="session", token_id=grant.token_id, listed_admin=grant.listed_admin)


def _proxy_secret(settings: Settings) -> bytes | None:
    if settings.web.proxy_secret_file is None:
        return None
    path = settings.path(settings.web.proxy_secret_file)
    if len(secret := read_secret(path)) < _MIN_PROXY_SECRET_CHARACTERS:
        raise SettingsError(
            f"the secret in {path} is under {_MIN_PROXY_SECRET_CHARACTERS} characters. "
            "Make one with: openssl rand -hex 32"
        )
    return secret.encode()
