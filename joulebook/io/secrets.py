"""Passwords and tokens, in files and in a database's URL. No message holds any part of one."""

import logging
import os
import re
import stat
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from joulebook.core.errors import SettingsError, UsageError

log = logging.getLogger(__name__)

MAX_SECRET_BYTES = 16 * 1024

# Near misses count too, or a mistyped URL would become a file's name, with the password in it.
_MEANT = re.compile(r"\s*postgres(ql)?(\+\w+)?:|(.*\s)?(password|dbname|host)=", re.IGNORECASE)
_URL = re.compile(
    r"postgres(?:ql)?(?:\+psycopg)?://(?P<rest>(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?"
    r"(?P<place>(?>(?:(?:\[[^]@/]*\]|[^:@/?,[]*)(?::\d*)?,?)*)(?:/[^@?]*)?)(?:\?[^@]*)?)",
    re.IGNORECASE,
)
FORM = (
    "A database's URL looks like postgresql://USER@HOST:PORT/NAME. In a password, write @ / ? % & and a space as "
    "%40 %2F %3F %25 %26 and %20, or better, name a file that holds it with password_file under [store]."
)


def read_secret(path: str | Path, *, may_be_open: bool = False) -> str:
    """The file's one line, without the white space around it. In a container's own mount, it `may_be_open` to all."""
    try:
        with open(path, "rb") as stream:
            mode = os.fstat(stream.fileno()).st_mode
            data = stream.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"the secret's file {path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_SECRET_BYTES:
        raise SettingsError(f"{path} is over {MAX_SECRET_BYTES // 1024} KiB, too large for a password or a token")
    try:
        secret = data.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not secret:
        raise SettingsError(f"{path} is empty. Write the password or token in it.")
    if not secret.isprintable():
        raise SettingsError(f"{path} must hold the password or token alone, on one line")
    if stat.S_ISREG(mode) and mode & stat.S_IROTH and not may_be_open:
        _warn_once(str(path))
    return secret


@cache
def _warn_once(path: str) -> None:
    log.warning("Every user can read the secret in %s. Close it with: chmod o-r %s", path, path)


def is_postgresql(location: str) -> bool:
    return _MEANT.match(location) is not None


def libpq_url(location: str) -> str:
    return f"postgresql://{_parts(location)['rest']}"


def shown_location(location: str) -> str:
    """A URL loses its password, and its parameters, which can hold one too."""
    if not is_postgresql(location):
        return location
    parts = _parts(location)
    return f"postgresql://{parts['user'] + '@' if parts['user'] else ''}{parts['place']}"


def without_password(url: str) -> str:
    """With its other parameters, which it may need to reach the server."""
    given = _parts(url)["rest"].partition("?")[2].split("&")
    kept = "&".join(one for one in given if one and "password" not in unquote(one.partition("=")[0]).lower())
    return shown_location(url) + (kept and f"?{kept}")


def _parts(location: str) -> re.Match[str]:
    parts = _URL.fullmatch(location.strip())
    if parts is None or "=" in parts["place"] or not parts["rest"].isprintable():
        raise UsageError(f"the database's URL cannot be read. {FORM}")
    return parts
