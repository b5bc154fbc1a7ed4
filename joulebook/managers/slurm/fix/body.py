"""What a script's own commands fix: the least of each resource that does not contradict them, and why."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from math import ceil, inf
from pathlib import Path
from posixpath import basename
from typing import Literal, NamedTuple

from joulebook.managers.slurm.fix.shell import ASSIGNMENT, PRINTERS, Command, Shell, is_shell
from joulebook.managers.slurm.script import MAX_SCRIPT_BYTES, bytes_of, time_limit_s
from joulebook.managers.slurm.submit_line import option_takes

_LAUNCHER = re.compile(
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

# CPUs, tasks and GPUs are counted over the job, memory in bytes on each node, and time in seconds.
Resource = Literal["cpus", "tasks", "nodes", "memory", "gpus", "time"]

_THREAD_VARIABLE = re.compile(r"[A-Z_]+_(?:NUM|MAX|MAXIMUM)_THREADS|SRUN_CPUS_PER_TASK")
_THREAD_OPTION = re.compile(
    r"--?(?:n|num|max|local)?[-_]?(?:threads?|cores|cpus?|jobs|workers|procs?|processes|processors)|--?parallel|"
    r"(?:mc\.|n)?(?:cores|cpus|threads)|--runThreadN|-nt(?:omp)?|-@|-j|%?nproc(?:s|shared)|%nproc|n_jobs|num_(?:threads|workers)",
    re.IGNORECASE,
)
# These mean threads to many programs, and something else to many others.
_MAYBE_THREADS = ("-t", "-T", "-p", "-c")
# A program that takes one of these starts its ranks by itself.
_RANK_OPTION = re.compile(r"--?np|--?n?ranks|-ntmpi|\+p")
_POOL_IN_TEXT = re.compile(r"\blocal\[(\d{1,9})\]|\bparpool\((?:\w+, ?)?(\d{1,9})\)")
_LAUNCHER_IN_LIST = re.compile(rf"(?:^|[\[,])(?:{_LAUNCHER.pattern}),")
_PINNING = re.compile(
    r"\b(?:taskset (?!-\w*p)|likwid-pin|hwloc-bind|numactl\b.* -(?:-physcpubind|-cpunodebind|-membind|[CNm])|"
    r"GOMP_CPU_AFFINITY=|OMP_PLACES=\{|I_MPI_PIN_PROCESSOR_LIST=\d|KMP_AFFINITY=.*proclist)"
)
_POOL_OPTIONS = {"xargs": ("-P", "--max-procs"), "parallel": ("-j", "-P", "--jobs", "--max-procs")}
_GPU_POOL_OPTION = re.compile(r"--nproc[-_]per[-_]node|--num[-_](?:gpus|processes)|--n?gpus|--devices")
_MEMORY_OPTION = re.compile(
    r"(?:--?|%)(?:max|driver|local)?[-_]?mem(?:ory)?|(?:[\w.]+\.)?memory|mem_[mg]b|--buffer-size|-m|-S", re.IGNORECASE
)
_HEAP = re.compile(r"-Xm[xs]([^\s,]+)")
# A program holds more than the heap or the buffer that it is told of.
_BESIDE_HEAP = 1.25

_TASK_VARIABLE = re.compile(r"SLURM_(?:NTASKS|NPROCS|TASKS_PER_NODE)\w*")
_CPU_VARIABLE = re.compile(r"SLURM_(?:CPUS_\w+|JOB_CPUS_PER_NODE)|\bnproc\b")
_ALLOCATED = re.compile(r"SLURM_(?!ARRAY_)")
_NODE_WORDS = re.compile(r"SLURM_(?:JOB_)?(?:NODELIST|NUM_NODES|NNODES)|^(?:ssh|pdsh|clush|--nnodes\b.*|--sshlogin.*)$")
_SCRIPT_NAME = re.compile(r".*\.(?:(?:ba|t?c|k|z)?sh|s?batch|slurm)")
_PROGRAM_NAME = re.compile(r".*\.(?:py|[Rr]|jl|pl)")
_SHELLS = ("bash", "sh", "zsh", "ksh", "dash", "csh", "tcsh", "source", ".")
_SETS_ENVIRONMENT = re.compile(
    r"/etc/.*|.*/init/\w+|(?:.*/)?(?:activate|conda\.sh|mamba\.sh|\.\w+rc|\.\w*profile|\w*vars\.sh|setup-env\.sh|GMXRC)"
)
# These start nothing and take no counts.
_HARMLESS = re.compile(
    r"[][}:<>]+|awk|basename|break|case|cat|cd|chmod|continue|cp|cut|date|declare|dirname|done|echo|esac|exit|export|"
    r"false|fi|for|grep|head|hostname|kill|ln|local|ls|mkdir|mktemp|ml|module|mv|nproc|popd|printf|pushd|pwd|read|"
    r"readonly|return|rm|rsync|sbatch|scontrol|sed|seq|set|setenv|shift|sleep|tail|tee|test|touch|tr|trap|true|ulimit|"
    r"umask|unset|wait|wc|which|df|du|free|nvidia-smi|ps|top|uptime|vmstat"
)
_ACTIVATES = re.compile(r"(?:eval \$\()?\S*(?:conda|mamba) (?:activate|shell)\b")
_LOG_NAME = re.compile(r".*\.(?:log|out|err)|&?[12]")
_MAX_CALLED = 32


class Floor(NamedTuple):
    amount: float  # inf: as much as it has now
    why: str  # a clause, for "because ..."


_ONE = Floor(1, "")


class Shape(NamedTuple):
    """What the script runs in."""

    nodes: int
    tasks: int
    cpus: int
    unset: tuple[str, ...] = ()  # Slurm's variables that it lacks


class _Launch(NamedTuple):
    ranks: float = 1
    nodes: int = 1
    rank_cpus: float = 1
    node_bytes: float = 0
    is_step: bool = False
    end: int = 0  # where its own words end


class Body:
    def __init__(self, text: str, name: str, shape: Shape, called: set[Path] | None = None) -> None:
        self.floors: defaultdict[Resource, Floor] = defaultdict(lambda: Floor(0, ""))
        self.launchers: set[str] = set()
        self.sizes_steps = False  # It gives some launcher a number of CPUs for each rank.
        self.counts_threads_in_tasks = False  # as with OMP_NUM_THREADS=$SLURM_NTASKS
        self.unread_program: str | None = None  # the first that might start ranks by itself, as a clause
        self.hides_ranks = False  # It calls what may well do so.
        self.variables = set(re.findall(r"SLURM_\w+", text))
        self._read_names = set(re.findall(r"\$\{?(\w+)", text))
        self._shell, self._name, self._shape = Shell(text, shape.unset), name, shape
        self._called = {Path(name).resolve()} if called is None else called
        self._prefix = "" if called is None else f"{name}, "
        self._looked_for: set[str] = set()
        self._where = ""
        self._threads = _ONE  # of every process
        if not is_shell(text):
            self._hide_ranks("it is not a shell script, so what it starts cannot be seen")
        for command in self._each_command():
            self._read_calls(command)
            if _HARMLESS.fullmatch(_program(command.words) or ":") or not is_shell(text):
                self._threads = max(self._threads, self._set_threads(command.words))
        self._read_commands()

    def _each_command(self) -> Iterator[Command]:
        for command in self._shell.commands:
            self._where = f"{self._prefix}line {command.line}"
            # What goes to the log alone changes nothing.
            is_kept = ">" in command.words and not _LOG_NAME.fullmatch(command.words[-1])
            if command.words[0] not in PRINTERS or is_kept or command.overlaps:
                yield command

    def _raise(self, resource: Resource, amount: float, why: str) -> None:
        if amount > self.floors[resource].amount:
            self.floors[resource] = Floor(amount, why)

    def _has(self, *words: str) -> str:
        return f"{self._where} has `{' '.join(words)[:60]}`"

    def _hide_ranks(self, why: str) -> None:
        self.hides_ranks = True
        self._raise("tasks", inf, why)

    def _read_calls(self, command: Command) -> None:
        """Reads the scripts that it calls. Another file may have that name when the job runs, so the doubt stays."""
        words = command.words
        program = _program(words)
        if program is None or _HARMLESS.fullmatch(program) or _ACTIVATES.match(" ".join(words)):
            return
        if any(map(_LAUNCHER_IN_LIST.search, words)):
            self._hide_ranks(self._has(*words))
        launched_at = _launcher_at(words)
        for at, word in enumerate(words):
            is_run = at > 0 and basename(words[at - 1]) in _SHELLS and not word.startswith("-")
            if word != program and not is_run and not (at and words[at - 1] != ">" and _may_be_program(word)):
                continue
            word = self._shell.values(word)[0]
            if _SETS_ENVIRONMENT.fullmatch(word) or basename(word) in _SHELLS or at == launched_at:
                continue
            path, text = self._called_file(word)
            # Many an installed program begins with a shell script that only sets it up.
            is_own_shell = "/" in word and text.startswith("#!") and is_shell(text)
            is_script = is_run or is_own_shell or bool(_SCRIPT_NAME.fullmatch(word))
            names_launcher = re.search(rf"\b(?:{_LAUNCHER.pattern})\b", text)
            if path and (is_script or names_launcher) and "\0" not in text:
                as_read = text if is_script else "#!\n" + text.partition("\n")[2]  # not as shell
                self._take_over(called := Body(as_read, path, self._shape, self._called))
                if words[0] in ("source", ".") and self._takes_nothing_from(called):
                    continue
            if launched_at is not None and at > launched_at and not names_launcher:
                continue
            if is_script or names_launcher or (word.startswith("$") and "/" not in word) or word == "eval":
                self._hide_ranks(f"{self._where} runs `{word[:60]}`, which may start ranks")
            elif self.unread_program is None and words[at] == program:
                self.unread_program = f"{self._where} runs `{word[:60]}`, which may start ranks"

    def _takes_nothing_from(self, sourced: "Body") -> bool:
        """It starts no program, and sets no variable that this script reads."""
        if sourced.launchers or sourced.hides_ranks or sourced.unread_program or sourced.floors["tasks"].amount:
            return False
        return self._read_names.isdisjoint(sourced._shell.set_names)

    def _called_file(self, word: str) -> tuple[str | None, str]:
        if word in self._looked_for or len(self._called) > _MAX_CALLED:
            return None, ""
        self._looked_for.add(word)
        name = os.path.expanduser(re.sub(r"^\$\{?HOME\}?/", "~/", re.sub(r"^\$\{?SLURM_SUBMIT_DIR\}?/", "", word)))
        for found in (os.path.join(os.path.dirname(self._name), name), name, shutil.which(name) or name):
            with suppress(OSError):
                if (path := Path(found)).is_file() and path.resolve() not in self._called:
                    self._called.add(path.resolve())
                    with path.open("rb") as stream:
                        return os.path.normpath(found), stream.read(MAX_SCRIPT_BYTES).decode(errors="replace")
        return None, ""

    def _take_over(self, called: "Body") -> None:
        for resource, floor in called.floors.items():
            if resource != "tasks":
                self._raise(resource, *floor)
        if not called.launchers:  # It may be what each rank runs.
            per_node = called.floors["cpus"].amount / self._shape.nodes
            self._threads = max(self._threads, called.floors["cpus"]._replace(amount=per_node))
        self.variables |= called.variables
        self.launchers |= called.launchers

    def _read_commands(self) -> None:
        shape = self._shape
        side_by_side: dict[Resource, list[Floor]] = {"cpus": [], "memory": [], "tasks": []}
        for command in self._each_command():
            words = command.words
            self._read_variables(words)
            if _PINNING.search(" ".join(words)):
                self._raise("cpus", inf, f"{self._has(*words)}, which names CPUs")
            launch = self._launch(words)
            pool, threads, process_bytes = self._own_numbers(words[launch.end :], _program(words))
            if launch.end or not _HARMLESS.fullmatch(_program(words) or ":"):
                threads = max(threads, self._set_threads(words, self._threads))
            # How many steps ran side by side is on record, but not that each insists on its memory.
            copies = dict.fromkeys(side_by_side, 1 if launch.is_step else command.copies)
            if launch.is_step and launch.node_bytes:
                copies["memory"] = max(min(command.copies, shape.tasks / shape.nodes / launch.ranks), 1)
            node_ranks = launch.ranks if launch.ranks == inf else ceil(launch.ranks / launch.nodes)
            node_cpus = node_ranks * max(pool.amount * threads.amount, launch.rank_cpus)
            shown = Floor(1, self._has(*words[: launch.end]) if launch.end else "")
            why = " and ".join(dict.fromkeys(one.why for one in (shown, pool, threads) if one.why))
            # Every node gets the same.
            found: dict[Resource, Floor] = {
                "cpus": Floor(node_cpus * shape.nodes if node_cpus > 1 or launch.end else 0, why),
                "tasks": Floor(launch.ranks * (launch.end > 0), shown.why),
                "memory": max(
                    Floor(launch.node_bytes, shown.why),
                    Floor(process_bytes.amount and process_bytes.amount * node_ranks * pool.amount, process_bytes.why),
                ),
            }
            for resource, floor in found.items():
                self._raise(resource, *floor)
                if floor.amount and command.overlaps:
                    side_by_side[resource].append(Floor(floor.amount * copies[resource], floor.why))
        for resource, floors in side_by_side.items():
            if floors:
                self._raise(resource, sum(floor.amount for floor in floors), f"{max(floors).why}, beside others")
        if self._threads.amount > 1:
            ranks = shape.tasks if self.hides_ranks and not self._prefix else shape.nodes
            self._raise("cpus", self._threads.amount * ranks, self._threads.why)

    def _read_variables(self, words: list[str]) -> None:
        is_local = all(map(ASSIGNMENT.fullmatch, words))  # It counts where the variable is used.
        pools = _pool_options(words)
        counts = {value for key, value in _pairs(words) if key in pools or _counts_threads(key)}
        for word in words:
            for value in self._shell.values(word) if "$" in word else [word]:
                has = self._has(word)
                if _NODE_WORDS.search(value) and self._shape.nodes > 1:
                    self._raise("nodes", inf, has)
                is_sum = bool(re.search(r"\$\(\(|\$\[|\b(?:expr|bc|awk)\b", value)) or words[0] == "let"
                if is_sum and "SLURM_MEM_PER" in value:
                    self._raise("memory", inf, has)
                if (
                    is_sum
                    and (_CPU_VARIABLE.search(value) or _TASK_VARIABLE.search(value))
                    and re.search("[-/]", value)
                ):
                    # What is left must not come to nothing.
                    less = re.fullmatch(r"[^-/]*([-/]) *(\d{1,6})[ )]*", value.partition("$((")[2])
                    self._raise("cpus", (int(less[2]) + (less[1] == "-")) * self._ranks_in(value) if less else inf, has)
                if _TASK_VARIABLE.search(value):
                    if any(own in counts for own in (word, word[2:], word.partition("=")[2])):
                        self.counts_threads_in_tasks = True
                    elif not is_local:
                        self._raise("tasks", inf, has)

    def _ranks_in(self, value: str) -> int:
        return self._shape.tasks if "PER_TASK" in value else self._shape.nodes

    def _count(self, word: str) -> float:
        """The most that it can be: 1 where it follows the allocation, and inf where it cannot be told."""
        counts = [1.0]
        for value in self._shell.values(word):
            if found := re.fullmatch(r"(\d{1,9})(?:,\d+)*", value, re.ASCII):
                counts.append(int(found[1]))
            elif re.search("[$`]", value) and not _CPU_VARIABLE.search(value) and not _ALLOCATED.search(value):
                counts.append(inf)
        return max(counts)

    def _size_bytes(self, word: str) -> float:
        sizes = [0.0]
        for value in self._shell.values(word):
            if found := re.fullmatch(r"(\d{1,15})(\.\d+)?([KMGT]?)i?B?", value, re.ASCII | re.IGNORECASE):
                sizes.append(bytes_of(f"{int(found[1]) + bool(found[2])}{found[3]}"))
            elif re.search(r"^\d|[$`]", value) and "SLURM_MEM_PER" not in value:
                sizes.append(inf)
        return max(sizes)

    def _set_threads(self, words: list[str], otherwise: Floor = _ONE) -> Floor:
        found = [
            Floor(count := self._count(value), self._has(f"{key}={value}") * (count > 1))
            for key, value in _pairs(words)
            if _THREAD_VARIABLE.fullmatch(key)
        ]
        return max(found, default=otherwise)

    def _own_numbers(self, words: list[str], program: str | None) -> tuple[Floor, Floor, Floor]:
        """The processes that a command starts at once, and the threads and the memory of each."""
        pool, threads, memory = _ONE, _ONE, Floor(0, "")
        words = [part for word in words for part in ([word] if "$(" in word else word.split())]  # quoted commands
        pools = _pool_options(words)
        is_harmless = bool(_HARMLESS.fullmatch(program or ":"))
        for word in words:
            for heap in _HEAP.finditer(word):
                memory = max(memory, Floor(self._size_bytes(heap[1]) * _BESIDE_HEAP, self._has(heap[0])))
        if named := _POOL_IN_TEXT.search(" ".join(words)):
            pool = Floor(int(named[1] or named[2]), self._has(named[0]))
        for key, value in _pairs(words):
            has = self._has(key, value)
            if key in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
                indexes = [index for one in self._shell.values(value) for index in one.split(",") if index]
                cards = max((int(one) + 1 if re.fullmatch("[0-9]{1,4}", one) else inf for one in indexes), default=0)
                self._raise("gpus", cards * self._shape.nodes, self._has(f"{key}={value}"))
            elif is_harmless and not key.startswith("%") and "nproc" not in key:
                continue
            elif _RANK_OPTION.fullmatch(key):
                pool = max(pool, Floor(count := self._count(value), has * (count > 1)))
                self._raise("tasks", inf if "SLURM_" in value else count, has)
            elif _GPU_POOL_OPTION.fullmatch(key) or key in pools:
                if (count := self._count(value)) > 1:
                    pool = max(pool, Floor(count, has))
                if _GPU_POOL_OPTION.fullmatch(key) and (count > 1 or value == "1"):
                    self._raise("gpus", count * self._shape.nodes, has)
            elif _THREAD_OPTION.fullmatch(key) or key in _MAYBE_THREADS:
                count = self._count(value)
                if count > 1 and (key not in _MAYBE_THREADS or count <= self._shape.cpus):
                    threads = max(threads, Floor(count, has))
            elif _MEMORY_OPTION.fullmatch(key):
                size_bytes = self._size_bytes(value)
                if value.isdecimal() or size_bytes == inf:  # Its unit is the program's secret.
                    size_bytes = inf if len(key) > 2 else 0
                memory = max(memory, Floor(size_bytes * _BESIDE_HEAP, has))
            elif key == "-maxh":
                self._raise("time", self._duration_s(value + "h"), has)
        if "samtools" in words:  # Its -m is for each thread.
            memory = Floor(memory.amount and memory.amount * threads.amount, memory.why)
        if "timeout" in words:
            rest = words[words.index("timeout") + 1 :][:6]
            lengths = [word for word in rest if re.match(r"\d|\$", word)][: 1 + ("-k" in rest) + ("-s" in rest)]
            for word in lengths:
                self._raise("time", self._duration_s(word), self._has("timeout", word))
        return pool, threads, memory

    def _duration_s(self, word: str) -> float:
        found = [re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", value, re.ASCII) for value in self._shell.values(word)]
        return max(float(one[1]) * {"m": 60, "h": 3600, "d": 86400}.get(one[2], 1) if one else inf for one in found)

    def _launch(self, words: list[str]) -> _Launch:
        if (at := _launcher_at(words)) is None:
            return _Launch()
        launcher, shape = basename(words[at]), self._shape
        self.launchers.add(launcher)
        options, end = (_srun_options if launcher == "srun" else _mpi_options)(words, at + 1)
        has = self._has(*words[at:end])
        counted = {name: self._count(options[name]) for name in ("ntasks", "ntasks-per-node") if name in options}
        values = " ".join(value for name in counted for value in self._shell.values(options[name]))
        nodes = int(min(self._count(options["nodes"].partition("-")[0]), shape.nodes)) if "nodes" in options else 0
        if "SLURM_" in options.get("nodes", ""):
            nodes = shape.nodes
        ranks = counted.get("ntasks", 0)
        if not ranks or "SLURM_" in values or "ntasks-per-node" in counted or "unread" in options:
            ranks = max(ranks, counted.get("ntasks-per-node", 0) * (nodes or shape.nodes))
            ranks = max(ranks, shape.tasks) if "SLURM_" in values or not counted else ranks
            self._raise("tasks", inf, f"{has}, which takes its ranks from the allocation")
        if _CPU_VARIABLE.search(values) or "layout" in options:
            self._raise("cpus", inf, f"{self._has(*words[at:])}, whose ranks may depend on the CPUs")
            self._raise("tasks", inf, has)
        if "ntasks-per-node" in counted or "hosts" in options or "relative" in options:
            self._raise("nodes", inf, has)
        if nodes > 1:
            self._raise("nodes", nodes, has)
        if any("gpu" in name or "gpu" in value for name, value in options.items() if name.startswith(("g", "tres"))):
            self._raise("gpus", inf, has)
        for value in self._shell.values(options["time"]) if "time" in options else ():
            try:
                self._raise("time", time_limit_s(value) or 0, has)
            except ValueError:
                self._raise("time", inf, has)
        nodes = nodes or int(min(ranks, shape.nodes))
        rank_cpus = self._count(options.get("cpus-per-task", "1"))
        self.sizes_steps |= rank_cpus > 1
        node_bytes = self._size_bytes(options.get("mem", "0"))
        if cpu_bytes := self._size_bytes(options.get("mem-per-cpu", "0")):
            # Unless it says otherwise, a step takes all the job's CPUs, or those of --cpus-per-task in the header.
            known = "$" not in options.get("cpus-per-task", "$") or shape.cpus == shape.tasks
            is_exact = known and ranks < inf and not {"exact", "exclusive", "cpus-per-task"}.isdisjoint(options)
            node_bytes = cpu_bytes * rank_cpus * ceil(ranks / nodes) if is_exact else inf
        if "mem-per-gpu" in options:
            node_bytes = inf
        return _Launch(ranks, nodes, rank_cpus, node_bytes, launcher == "srun", end)


def _srun_options(words: list[str], at: int) -> tuple[dict[str, str], int]:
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


def _mpi_options(words: list[str], at: int) -> tuple[dict[str, str], int]:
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


def _program(words: list[str]) -> str | None:
    return next((word for word in words if not ASSIGNMENT.fullmatch(word) and word not in ("while", "until")), None)


def _may_be_program(word: str) -> bool:
    return word.startswith("./") or bool(_SCRIPT_NAME.fullmatch(word) or _PROGRAM_NAME.fullmatch(word))


def _launcher_at(words: list[str]) -> int | None:
    if _program(words) in ("which", "type", "module", "ml"):
        return None
    return next((at for at, word in enumerate(words) if _LAUNCHER.fullmatch(basename(word))), None)


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each word as a name, with what would be its value."""
    for word, following in zip(words, [*words[1:], ""]):
        if word.startswith(("--export=", "--env=")):
            yield from _pairs(word.partition("=")[2].split(","))
        elif re.search(r",[A-Z_]+=", word):
            yield from _pairs(word.split(","))
        elif found := re.fullmatch(r"([^=]+)=(.*)|(-[cjpP@t]|\+p)([\d$].*)", word, re.DOTALL):
            yield found[1] or found[3], found[2] or found[4] or ""
        else:
            yield word, following


def _pool_options(words: list[str]) -> set[str]:
    return {option for word in words for option in _POOL_OPTIONS.get(basename(word), ())}


def _counts_threads(key: str) -> bool:
    return bool(_THREAD_VARIABLE.fullmatch(key) or _THREAD_OPTION.fullmatch(key)) or key in _MAYBE_THREADS
