"""Finds the script and the request's form in a job's submit line. Arguments are left behind: they can hold secrets.

Slurm joins the words of the command with spaces and keeps no quotes, so the end of a value such as a comment cannot be
seen. Where a word might be anything but the script, the script is unknown.
"""

import re
from functools import lru_cache
from posixpath import basename, normpath
from typing import Literal

from msgspec.structs import replace

from joulebook.core.errors import InputError
from joulebook.core.jobs import Request
from joulebook.managers.slurm.script import flag_options

# Options that take nothing from the next word. Those of the second string take a value only if it is attached.
_SHORT_SWITCHES = {"sbatch": ("HOQsvW", "k"), "srun": ("EHlOQsuvXZ", "IKk"), "salloc": ("HOQsv", "IKk")}
_SHORT_TEXT = "DeiJo"
_SWITCHES = re.compile(
    "bcast|bell|compress|contiguous|disable-status|exact|exclusive|get-user-env|hold|ignore-pbs|immediate|"
    "kill-command|kill-on-bad-exit|label|multi-prog|nice|no-allocate|no-bell|no-kill|no-requeue|no-shell|overcommit|"
    "overlap|oversubscribe|parsable|preserve-env|propagate|pty|quiet|quit-on-interrupt|reboot|requeue|resv-ports|"
    "send-libs|spread-job|unbuffered|use-min-nodes|verbose|x11"
)
_ONE_WORD = re.compile(
    r"account|array|begin|clusters|constraint|deadline|dependency|distribution|exclude|gres(-flags)?|hint|licenses|"
    r"mail-(type|user)|mem|mincpus|mpi|nodelist|nodes|open-mode|partition|qos|reservation|signal|time(-min)?|tmp|wait|"
    r"ntasks|gpus|\w+-per-\w+|\w+-(bind|freq)"
)
_TEXT = re.compile("bb|chdir|comment|error|export|extra|input|job-name|output|wckey")

_PATH = re.compile(r"[\w./~][\w./~+-]{0,254}(?<![+/])")
_SCRIPT_FILE = re.compile(r".+\.(?:(?:ba|c|k|z)?sh|s?batch|slurm|slrm|sl|sb|job|sub|pbs|py|r|jl|pl)", re.IGNORECASE)
_INTERPRETER = re.compile(r"(?:ba|t?c|k|z)?sh|python[\d.]*|Rscript|julia|perl")
# A wrapped command that begins like this has not yet come to its work.
_PRELUDE = re.compile(r"\.|cd|conda|env|eval|export|for|if|ml|module|set|source|while")
_LONGEST_LINE = 8192

_Takes = Literal["nothing", "word", "text", "unknown"]


def script_of(submit_line: str) -> str | None:
    """The script or program that sbatch, srun or salloc was given, or None if that cannot be told safely."""
    if len(submit_line) > _LONGEST_LINE:
        submit_line = submit_line[:_LONGEST_LINE].rpartition(" ")[0]
    return _script_of(submit_line)


def with_submit_line(request: Request | None, submit_line: str, cpus: int | None, nodes: int | None) -> Request | None:
    """Adds what sbatch's own options show of the request's form. Those in the script are not on record."""
    if not submit_line.startswith("sbatch -"):
        return request
    return _with_options(request, submit_line[:_LONGEST_LINE].partition(" --wrap")[0], cpus, nodes)


@lru_cache(maxsize=256)
def _with_options(request: Request | None, line: str, cpus: int | None, nodes: int | None) -> Request | None:
    try:
        given = {option.name: option.value for option in flag_options(line.split()[1:], "")[0].given}
    except InputError:
        return request
    found = request or Request()
    tasks, node_tasks, task_cpus = (
        int(value) if (value := given.get(name, "")).isdecimal() and len(value) < 10 else None
        for name in ("ntasks", "ntasks-per-node", "cpus-per-task")
    )
    if not tasks and task_cpus and cpus and (found.cpus or cpus) % task_cpus == 0:
        tasks = (found.cpus or cpus) // task_cpus
    found = replace(
        found,
        tasks=tasks or (node_tasks or 0) * (nodes or 0) or None,
        node_tasks=node_tasks or None,
        memory_per="cpu" if "mem-per-cpu" in given else "node" if "mem" in given else found.memory_per,
        exclusive=given.get("exclusive") == "" or None,
    )
    return None if found == Request() else found


@lru_cache(maxsize=256)
def _script_of(submit_line: str) -> str | None:
    words = submit_line.split()
    if not words or basename(words[0]) not in _SHORT_SWITCHES:
        return None
    command = _command(words)
    if command and basename(command[0]) == "srun":
        command = _command(command)
    if not command:
        return None
    program, *rest = (word.removesuffix(";") for word in command[:2])
    if not _PATH.fullmatch(program) or _PRELUDE.fullmatch(program):
        return None
    if rest and _INTERPRETER.fullmatch(basename(program)) and _is_script_file(rest[0]):
        program = rest[0]
    return normpath(program)


def _command(words: list[str]) -> list[str]:
    """The words after the options of the Slurm command that is the first word. Empty if their end is in doubt."""
    tool = basename(words[0])
    in_text = False
    at = 1
    while at < len(words):
        word = words[at]
        at += 1
        if word == ":":  # between the parts of a heterogeneous job
            continue
        if word == "--" or not word.startswith("-"):
            command = words[at:] if word == "--" else words[at - 1 :]
            return command if command and (not in_text or _is_unmistakable(command[0])) else []
        if word.partition("=")[0] == "--wrap":
            return [word[7:], *words[at:]] if word[7:] else words[at:]
        takes, attached = option_takes(tool, word)
        # The words of a text can look like options, so the doubt lasts to the end of the line.
        in_text = in_text or takes in ("text", "unknown")
        if not attached and takes in ("word", "text"):
            at += 1
        elif not attached and takes == "unknown" and at < len(words) and not words[at].startswith("-"):
            return []  # the option's value or the script
    return []


def option_takes(tool: str, word: str) -> tuple[_Takes, bool]:
    """What an option of sbatch, srun or salloc takes, and whether that is attached to it."""
    return _long_option(tool, word) if word.startswith("--") else _short_options(tool, word)


def _long_option(tool: str, word: str) -> tuple[_Takes, bool]:
    name, equals, _ = word[2:].partition("=")
    if _SWITCHES.fullmatch(name) or (tool, name) == ("sbatch", "wait"):
        return "nothing", False
    return "word" if _ONE_WORD.fullmatch(name) else "text" if _TEXT.fullmatch(name) else "unknown", bool(equals)


def _short_options(tool: str, word: str) -> tuple[_Takes, bool]:
    plain, optional = _SHORT_SWITCHES[tool]
    rest = word[1:].lstrip(plain)
    if not rest or rest[0] in optional:
        return "nothing", False
    return "text" if rest[0] in _SHORT_TEXT else "word", len(rest) > 1


def _is_script_file(word: str) -> bool:
    return bool(_PATH.fullmatch(word) and _SCRIPT_FILE.fullmatch(word))


def _is_unmistakable(word: str) -> bool:
    return (
        _is_script_file(word) or word.startswith("./") or word == "srun" or bool(_INTERPRETER.fullmatch(basename(word)))
    )
