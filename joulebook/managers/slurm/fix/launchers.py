"""Reads the options of srun, mpirun and their like, as they stand in a script."""

import re

from joulebook.managers.slurm.submit_line import option_takes

LAUNCHER = re.compile(
    r"srun|mpi(?:run|exec)(?:[._][\w.]+)?|(?:orte|prte|osh|ap|ib|js|charm|mpp|horovod|caf|upc|upcxx-)run"
)
_MPI_RANKS = ("n", "np", "c")
_MPI_NODE_RANKS = ("N", "npernode", "ppn", "perhost")
_MPI_VALUES = {
    **dict.fromkeys((*_MPI_RANKS, *_MPI_NODE_RANKS, "bind-to", "map-by", "rank-by", "x", "wdir", "prefix"), 1),
    **dict.fromkeys(("cpus-per-proc", "cpus-per-rank", "bootstrap", "launcher", "iface", "output-filename"), 1),
    **dict.fromkeys(("mca", "gmca", "env", "genv"), 2),
}
_MPI_HOSTS = ("H", "f", "host", "hostfile", "hosts", "machinefile")
_MPI_LAYOUTS = ("app", "configfile", "cpu-list", "cpu-set", "npersocket", "rankfile", "rf", "use-hwthread-cpus")
_SRUN_SHORT = {"c": "cpus-per-task", "G": "gpus", "N": "nodes", "n": "ntasks", "r": "relative", "t": "time"}


def srun_options(words: list[str], at: int) -> tuple[dict[str, str], int]:
    """By their long names, and where they end.

    "unread" is added if that end is in doubt, "hosts" if nodes are named, and "layout" if CPUs may be.
    """
    options: dict[str, str] = {}
    while at < len(words) and words[at].startswith("-"):
        word, following = words[at], words[at + 1] if at + 1 < len(words) else ""
        takes, attached = option_takes("srun", word)
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
        else:
            rest = word[1:].lstrip("EHlOQsuvXZ")
            name, value = _SRUN_SHORT.get(rest[:1], "hosts" if rest[:1] == "w" else ""), rest[1:]
        if not attached and takes != "nothing" and not following.startswith("-"):
            value, at = following, at + 1
            options |= {"unread": ""} if takes == "unknown" else {}
        name = {"tasks-per-node": "ntasks-per-node", "nodelist": "hosts", "multi-prog": "hosts"}.get(name, name)
        is_map = name in ("cpu-bind", "cpu_bind") and ("map" in value or "mask" in value)
        options["layout" if is_map else name] = value
        at += 1
    if ":" in words[at:] or _may_be_options("".join(words[at : at + 1])):
        options["layout"] = ""
    return options, min(at, len(words))


def mpi_options(words: list[str], at: int) -> tuple[dict[str, str], int]:
    """The same, under srun's names."""
    options: dict[str, str] = {}
    while at < len(words) and words[at].startswith("-"):
        name, equals, value = words[at].lstrip("-").partition("=")
        skipped = 0 if equals else _MPI_VALUES.get(name, int(name in _MPI_HOSTS))
        value = value or "".join(words[at + 1 : at + 1 + skipped])
        at += 1 + skipped
        if name in _MPI_RANKS:
            options["ntasks"] = value
        elif name in _MPI_NODE_RANKS:
            options["ntasks-per-node"] = value
        elif name.startswith("cpus-per-"):
            options["cpus-per-task"] = value
        elif name in _MPI_HOSTS:
            options |= {"hosts": value, "unread": ""}
        elif name in _MPI_LAYOUTS:
            options["layout"] = value
        elif name == "map-by":
            if found := re.search(r"ppr:([^:]+):(\w+)", value):
                options["ntasks-per-node" if found[2] == "node" else "layout"] = found[1]
            if found := re.search(r"pe=([^:,]+)", value, re.IGNORECASE):
                options["cpus-per-task"] = found[1]
    rest = words[at:]
    if ":" in rest or ("ntasks" not in options and ("-np" in rest or _may_be_options("".join(rest[:1])))):
        options["layout"] = ""
    return options, min(at, len(words))


def _may_be_options(word: str) -> bool:
    return word.startswith("$") and "/" not in word
