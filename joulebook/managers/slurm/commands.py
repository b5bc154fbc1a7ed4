"""Runs Slurm's commands so that they print the same for every user."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import chunks
from joulebook.core.text import printable
from joulebook.managers import commands
from joulebook.managers.commands import CommandTimeoutError, finished

QUICK_TIMEOUT_S = 20
LISTING_TIMEOUT_S = 120

# Users set these to change what the commands print.
_PERSONAL_PREFIXES = ("SACCT_", "SINFO_", "SQUEUE_", "SLURM_JSON", "SLURM_YAML")
# sacct can exit 0 with nothing printed after the database has refused it.
_REFUSALS = ("error", "disabled")
_RIGHTS = "Feedback needs an operator's rights: sacctmgr modify user NAME set AdminLevel=Operator"
_REFUSED = ("permission denied", "Invalid user id")
_UNREACHABLE = ("Unable to contact", "timed out", "Connection refused", "Problem talking to the database")


def output_of(words: list[str], timeout_s: float, advice: str = "") -> AbstractContextManager[BinaryIO]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PERSONAL_PREFIXES)}
    # Times go in as UTC and come out as epoch seconds, so no hour is ambiguous. Lists of tasks are not cut short.
    environment |= {"TZ": "UTC0", "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
    return commands.output_of(words, timeout_s, advice, environment=environment, refusals=_REFUSALS)


def text_of(words: list[str], timeout_s: float = LISTING_TIMEOUT_S, advice: str = "") -> str:
    with output_of(words, timeout_s, advice) as output:
        return output.read().decode(errors="replace")


def lines_of(words: list[str], timeout_s: float = LISTING_TIMEOUT_S) -> list[str]:
    """Split at line feeds alone, since a user's text can hold what else Python takes for a line's end."""
    return text_of(words, timeout_s).split("\n")[:-1]


def configuration(timeout_s: float = LISTING_TIMEOUT_S, advice: str = "") -> dict[str, str]:
    """The controller's, with keys in lower case, since releases spell some differently."""
    listed = text_of(["scontrol", "show", "config"], timeout_s, advice)
    return {key.lower(): printable(value.strip()) for key, value in re.findall(r"(?m)^(\w+)[ \t]*=(.*)$", listed)}


def shown(what: str, *options: str, timeout_s: float = LISTING_TIMEOUT_S) -> list[dict[str, str]]:
    """The fields of each partition, licence or reservation that `scontrol show` lists."""
    lines = text_of(["scontrol", "--oneliner", *options, "show", what], timeout_s).splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]


def queue_rows(fields: Sequence[str], *options: str, timeout_s: float = LISTING_TIMEOUT_S) -> list[list[str]]:
    """squeue's cells for these fields of its --Format, whatever users have put in them. "(null)" is left empty."""
    delimiter = secret_delimiter()
    layout = ",".join(f"{field}:{delimiter}" for field in fields)
    listed = text_of(["squeue", "--all", "--local", "--noheader", *options, f"--Format={layout}"], timeout_s)
    *cells, rest = ("" if cell == "(null)" else cell for cell in map(str.strip, listed.split(delimiter)))
    if rest or len(cells) % len(fields):
        raise JoulebookError("squeue's answer was cut short, or is not in the format that was asked for")
    return list(chunks(cells, len(fields)))


def accounting_rows(*words: str, fields: Sequence[str], timeout_s: float = LISTING_TIMEOUT_S) -> list[list[str]]:
    """Of `sacctmgr show`."""
    lines = lines_of(["sacctmgr", "--noheader", "--parsable2", "show", *words, f"format={','.join(fields)}"], timeout_s)
    return [cells for line in lines if len(cells := line.split("|")) == len(fields)]


def secret_delimiter() -> str:
    """No user can put this in a job's name. It has no %, which squeue would take for a field."""
    return "|" + "".join("!&*<>?@^~"[byte % 9] for byte in os.urandom(10)) + "|"


def order(words: list[str], lines: Sequence[str] = ()) -> str | None:
    """Runs a command with these lines as its input, and returns its first complaint. It goes on after a bad line."""
    done = finished(words, LISTING_TIMEOUT_S, typed="".join(f"{line}\n" for line in lines).encode())
    complaints = [printable(line.strip()[:300]) for line in done.stderr.decode(errors="replace").splitlines()]
    for complaint in complaints:
        if any(sign in complaint for sign in _REFUSED):
            raise JoulebookError(f"{words[0]} failed: {complaint}. {_RIGHTS}")
        if any(sign in complaint for sign in _UNREACHABLE):
            raise CommandTimeoutError(f"{words[0]} failed: {complaint}.")
    if not done.returncode:
        return None
    return f"{words[0]} failed: {next(filter(None, complaints), f'exit status {done.returncode}')}"
