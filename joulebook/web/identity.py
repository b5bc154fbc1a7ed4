"""Finds who sent a request: by a token, by MUNGE, by a proxy's word or by a browser's session, in that order."""

import asyncio
import hmac
import logging
import os
import pwd
import time
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from fastapi import Request

from joulebook.core.errors import SettingsError
from joulebook.core.settings import Settings
from joulebook.core.wire import USER_NAME
from joulebook.io import munge
from joulebook.io.backoff import Seldom
from joulebook.io.secrets import read_secret
from joulebook.store.database import Database
from joulebook.store.tokens import find_session
from joulebook.web.access import Caller, Callers, Proof
from joulebook.web.bodies import RefusalError

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
log = logging.getLogger(__name__)

SESSION_COOKIE = "joulebook_session"
_PROXY_SECRET_HEADER = "Joulebook-Proxy-Secret"
_MIN_PROXY_SECRET_CHARACTERS = 16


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
        """For a request that lasts. MUNGE and a proxy vouch for its start alone."""
        if caller.proof not in ("token", "session"):
            return True
        try:
            return await self.identify(request) == caller
        except RefusalError:
            return False

    def _named(self, user: str, proof: Proof) -> Caller:
        return Caller("admin" if user in self._web.admins else "user", user, proof=proof)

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
        if grant is None:
            raise RefusalError(401, "your session has ended. Sign in again, with a new link.")
        return Caller(grant.role, grant.user, proof="session", token_id=grant.token_id)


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
