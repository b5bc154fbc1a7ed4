"""Who runs the command, and where their own state is kept."""

import os
import pwd
from pathlib import Path


def own_name() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return None


def login_name() -> str:
    return own_name() or f"uid {os.getuid()}"


def author() -> str:
    """For the record of a change."""
    behind = os.environ.get("SUDO_USER", "")
    return f"{login_name()} (sudo by {behind})" if behind and behind.isprintable() else login_name()


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "joulebook")
