"""Reads what a job asks for from its #SBATCH lines, the environment and sbatch's flags, as sbatch does."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import NamedTuple

from joulebook.core.errors import InputError

MAX_HEAD_LINES = 10_000
MAX_SCRIPT_BYTES = 4 * 2**20  # Slurm's own default

_SHORT = {
    "A": "account",
    "a": "array",
    "c": "cpus-per-task",
    "G": "gpus",
    "J": "job-name",
    "N": "nodes",
    "n": "ntasks",
    "p": "partition",
    "t": "time",
    "w": "nodelist",
}
_OTHER_SHORT = {
    "B": "extra-node-info",
    "C": "constraint",
    "F": "nodefile",
    "M": "clusters",
    "m": "distribution",
    "q": "qos",
    "S": "core-spec",
}
SHORT_SWITCHES = "hHkOQsvVW"
_WANTED = (
    *_SHORT.values(),
    *("cpus-per-gpu", "exclusive", "gpus-per-node", "gpus-per-task", "gres", "mem", "mem-per-cpu", "mincpus"),
    *("ntasks-per-gpu", "ntasks-per-node"),
)
_NOT_MODELLED = (
    *("constraint", "cpu-freq", "gpu-freq", "gpus-per-socket", "nodefile", "ntasks-per-socket", "segment"),
    "tres-per-task",
)
# These take a value only if it is attached.
_SWITCHES = (
    *("contiguous", "exclusive", "get-user-env", "hold", "ignore-pbs", "nice", "no-kill", "no-requeue", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job", "test-only"),
    *("use-min-nodes", "verbose", "wait"),
)
_OTHERS = (
    *("acctg-freq", "batch", "bb", "bbf", "begin", "chdir", "cluster", "cluster-constraint", "clusters", "comment"),
    *("container", "container-id", "core-spec", "cores-per-socket", "deadline", "delay-boot", "dependency"),
    *("distribution", "error", "exclude", "export", "export-file", "extra", "extra-node-info", "gid", "gpu-bind"),
    *("gres-flags", "hint", "input", "kill-on-invalid-dep", "licenses", "mail-type", "mail-user", "mcs-label"),
    *("mem-bind", "mem-per-gpu", "network", "ntasks-per-core", "open-mode", "output", "power", "prefer", "priority"),
    *("profile", "qos", "reservation", "signal", "sockets-per-node", "switches", "thread-spec", "threads-per-core"),
    *("time-min", "tmp", "tres-bind", "uid", "wait-all-nodes", "wckey", "wrap"),
)
_KNOWN = frozenset({*_WANTED, *_SWITCHES, *_NOT_MODELLED, *_OTHERS, "tasks-per-node"})
# Unlike a shell's, sbatch's words end at any bare #, and a backslash escapes within single quotes too.
# The groups are atomic, since before Python 3.11.5 a possessive one keeps what its failed last round had matched.
_WORD = re.compile(r"""\s*+((?>(?:\\.?|"(?>(?:\\.|[^"\\])*)"|'(?>(?:\\.|[^'\\])*)'|[^\s"'\\#])*))""", re.ASCII)
_QUOTING = re.compile(r"""\\(.?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
    **{
        f"SBATCH_{name.upper().replace('-', '_')}": name
        for name in (
            *("account", "cpus-per-gpu", "exclusive", "gpus", "gpus-per-node", "gpus-per-task", "gres", "job-name"),
            *("mem-per-cpu", "partition"),
        )
    },
}
_HETEROGENEOUS = "a heterogeneous job cannot be taken as a whole. Give one part at a time, as a job of its own."


class Place(NamedTuple):
    """Where some words stand in a script."""

    line: int  # from 1
    start: int
    end: int


class Option(NamedTuple):
    name: str  # the long one
    value: str
    where: str
    place: Place | None = None


class Options(NamedTuple):
    given: list[Option]  # a later one overrides an earlier one
    notes: list[str]
    others: list[Option]  # those that an estimate has no use for


def script_options(lines: Iterable[tuple[int, str]], name: str) -> Options:
    found, has_begun = Options([], [], []), False
    for number, line in lines:
        where = f"{name}, line {number}"
        if number > MAX_HEAD_LINES:
            break
        if "\0" in line:
            raise InputError(f"{name} is not a job script. Name the file that you would give to sbatch.")
        if not line.startswith("#SBATCH"):
            has_begun = has_begun or line.strip()[:1] not in ("", "#")
            if line.lstrip().startswith("#SBATCH"):
                found.notes.append(f"{where} is indented, so sbatch passes over it.")
        elif has_begun:
            found.notes.append(f"{where} comes after the first command, so sbatch passes over it and those below.")
            break
        else:
            words, places = _words(line, number, where)
            options, rest = flag_options(words, where, places)
            if rest:
                is_separator = rest[0].lower() in ("hetjob", "packjob")
                problem = _HETEROGENEOUS if is_separator else f"{rest[0][:40]!r} is no option."
                raise InputError(f"{where}: {problem}")
            found.given.extend(options.given)
            found.notes.extend(options.notes)
            found.others.extend(options.others)
    return found


def environment_options(environment: Mapping[str, str]) -> list[Option]:
    return [Option(name, environment[key], key) for key, name in _VARIABLES.items() if key in environment]


def flag_options(words: Sequence[str], where: str, places: Sequence[Place] = ()) -> tuple[Options, list[str]]:
    """The options, and the words after them: the script and its arguments. `places` are those of the words."""
    found, remaining = Options([], [], []), iter(list(words))
    for word in remaining:
        if word == ":":
            raise InputError(f"{where}: {_HETEROGENEOUS}")
        if word in ("-", "--") or not word.startswith("-"):
            return found, [*([] if word == "--" else [word]), *remaining]
        first = -1 - length_hint(remaining)
        name, value = _long(word, remaining, where) if word.startswith("--") else _short(word, remaining, where)
        place = places[first]._replace(end=places[-1 - length_hint(remaining)].end) if places else None
        (found.given if name in _WANTED else found.others).append(Option(name, value, where, place))
        if name in _NOT_MODELLED:
            found.notes.append(f"--{name} is not taken into account.")
        elif word.startswith("--") and name not in _KNOWN:
            found.notes.append(f"{where}: --{name[:40]} is not known here, and is passed over.")
    return found, []


def _words(line: str, number: int, where: str) -> tuple[list[str], list[Place]]:
    words, places, at = [], [], len("#SBATCH")
    while (found := _WORD.match(line, at)) and found[1]:
        words.append(_QUOTING.sub(_unquoted, found[1]))
        places.append(Place(number, *found.span(1)))
        at = found.end()
    if line[at:].lstrip().startswith(("'", '"')):
        raise InputError(f"{where}: a quote is not closed.")
    return words, places


def _unquoted(found: re.Match[str]) -> str:
    return found[1] or re.sub(r"\\(.)", r"\1", found[2] or found[3] or "")


def _long(word: str, remaining: Iterator[str], where: str) -> tuple[str, str]:
    name, equals, value = word[2:].partition("=")
    if name not in _KNOWN:
        starting = [one for one in _KNOWN if one.startswith(name)]
        if len(starting) != 1:  # It may be a plug-in's, and nothing says whether the next word is its value.
            return name, value
        name = starting[0]
    name = "ntasks-per-node" if name == "tasks-per-node" else name
    return name, value if equals or name in _SWITCHES else _next(word, remaining, where)


def _short(word: str, remaining: Iterator[str], where: str) -> tuple[str, str]:
    rest = word[1:].lstrip(SHORT_SWITCHES)
    if not rest or "k" in word[: -len(rest)]:
        return "overcommit" if "O" in word.partition("k")[0] else "", ""
    return _SHORT.get(rest[0]) or _OTHER_SHORT.get(rest[0], ""), rest[1:] or _next(word, remaining, where)


def _next(word: str, remaining: Iterator[str], where: str) -> str:
    if (value := next(remaining, None)) is None:
        raise InputError(f"{where}: {word[:40]} needs a value.")
    return value
