"""Makes and reads MUNGE credentials, through libmunge. The numbers are those of its munge.h."""

import ctypes
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from msgspec import Struct

from joulebook.core.errors import JoulebookError, SettingsError

_OPT_TTL, _OPT_SOCKET, _OPT_UID_RESTRICTION = 4, 8, 9
_UID_ANY = 0xFFFF_FFFF
# From EMUNGE_BAD_CRED to EMUNGE_CRED_UNAUTHORIZED, with EMUNGE_BAD_ARG and EMUNGE_BAD_LENGTH.
_FAULTS_OF_A_CREDENTIAL = frozenset({2, 3, *range(8, 19)})
_LASTS_S = 60


class MungeError(JoulebookError):
    """MUNGE cannot be used on this machine just now."""


class CredentialError(MungeError):
    """The credential is invalid, expired, replayed or for someone else."""


class Credential(Struct, frozen=True):
    uid: int  # who made it
    for_uid: int | None  # who alone may read it
    payload: bytes


def uid_of(name_or_uid: str | int) -> int:
    user = str(name_or_uid)
    if user.isascii() and user.isdigit() and int(user) < _UID_ANY:
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise SettingsError(f"munge_user under [watcher]: there is no user {user!r} here. Give its uid.") from None


def request_payload(method: str, path: str) -> bytes:
    """Ties a credential to one route of a watcher, so that one made for anything else is of no use."""
    return f"joulebook {method} {path}".encode(errors="replace")


def encode(payload: bytes, for_uid: int, socket: str | None = None) -> str:
    library, made = _library(), ctypes.c_char_p()
    with _context(socket) as context:
        _check(context, library.munge_ctx_set(context, _OPT_UID_RESTRICTION, ctypes.c_uint(for_uid)))
        _check(context, library.munge_ctx_set(context, _OPT_TTL, _LASTS_S))
        try:
            _check(context, library.munge_encode(ctypes.byref(made), context, payload, len(payload)))
            return (made.value or b"").decode()
        finally:
            _free(made)


def decode(credential: str, socket: str | None = None) -> Credential:
    """munged reads each credential once, and refuses it after that."""
    library, payload, size = _library(), ctypes.c_void_p(), ctypes.c_int()
    uid, for_uid = ctypes.c_uint(_UID_ANY), ctypes.c_uint(_UID_ANY)
    with _context(socket) as context:
        try:
            outputs = map(ctypes.byref, (payload, size, uid))
            status = library.munge_decode(credential.encode(errors="replace"), context, *outputs, None)
            _check(context, status, CredentialError if status in _FAULTS_OF_A_CREDENTIAL else MungeError)
            _check(context, library.munge_ctx_get(context, _OPT_UID_RESTRICTION, ctypes.byref(for_uid)))
            content = ctypes.string_at(payload, size.value) if payload else b""
        finally:
            _free(payload)
    return Credential(uid.value, None if for_uid.value == _UID_ANY else for_uid.value, content)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError:
        raise MungeError("MUNGE's library, libmunge.so.2, is not installed. Install it, or use a token.") from None
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_ctx_destroy.restype = None
    library.munge_ctx_strerror.restype = library.munge_strerror.restype = ctypes.c_char_p
    return library


@contextmanager
def _context(socket: str | None) -> Iterator[ctypes.c_void_p]:
    library = _library()
    if not (context := ctypes.c_void_p(library.munge_ctx_create())):
        raise MemoryError
    try:
        if socket is not None:
            _check(context, library.munge_ctx_set(context, _OPT_SOCKET, socket.encode(errors="surrogateescape")))
        yield context
    finally:
        library.munge_ctx_destroy(context)


def _check(context: ctypes.c_void_p, status: int, kind: type[MungeError] = MungeError) -> None:
    if status:
        cause = _library().munge_ctx_strerror(context) or _library().munge_strerror(status)
        advice = "" if kind is CredentialError else " Check that munged runs, or use a token."
        raise kind(f"MUNGE: {cause.decode(errors='replace')}.{advice}")


def _free(pointer: ctypes.c_char_p | ctypes.c_void_p) -> None:
    ctypes.CDLL(None).free(pointer)
