"""What a test needs from outside the project: it skips where that is missing, and under CI it fails."""

import os
import shutil
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
SHARED = PROJECT.parent / "shared"
# Any other program is taken for a server or for a server's client, so that a new one stays out of the quick tier.
TOOLS = {"bash", "gcc", "make", "openssl", "patch"}
is_quick = False  # set by --quick


def server(name):
    """Whatever starts a server calls this first."""
    if is_quick:
        pytest.skip(f"the quick tier runs without {name}")


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def shared(relative):
    """A path below ../shared."""
    path = SHARED / relative
    if not path.exists():
        missing(f"../shared/{relative} is not here")
    return path


def program(name):
    if name not in TOOLS:
        server(name)
    path = shutil.which(name, path=f"{PROJECT}/.tools/bin:{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        missing(f"{name} is not installed")
    return path
