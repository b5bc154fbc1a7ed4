"""Reads passwords and tokens from files. No message holds any part of one."""

import logging
import os
import stat
from functools import cache
from pathlib import Path

from joulebook.core.errors import SettingsError

log = logging.getLogger(__name__)

MAX_SECRET_BYTES = 16 * 1024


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
