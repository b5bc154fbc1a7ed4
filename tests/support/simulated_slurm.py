"""Runs job scripts whose true needs are known, as Slurm would, and writes what sacct would then show.

It shares no code with the advisor, which it is there to judge. Memory is in MiB. A CPU that is asked for is a core.
Scripts follow their header (`OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK`, a plain `srun`), since no record shows otherwise.
"""

import heapq
import re
import time
from dataclasses import dataclass, field, replace
from math import ceil, inf

SHELL_MB = 8
PLACEMENTS = ("even", "lopsided", "scattered")


class RefusedError(Exception):
    """sbatch refuses the request, or it waits for good. The argument is the fault."""


@dataclass(frozen=True, slots=True)
class NodeKind:
    partition: str
    cores: int
    memory_mb: int
    threads_per_core: int = 1
    gpus: int = 0
    gpu_type: str | None = None
    gpus_are_readable: bool = True

    def hosts(self, first, count):
        if count == 1:
            return f"{self.partition}{first:02}"
        return f"{self.partition}[{first:02}-{first + count - 1:02}]"


@dataclass(frozen=True, slots=True)
class Request:
    """The #SBATCH lines. `memory_mb` and `gpus` are for each node."""

    nodes: int | None = None
    tasks: int | None = None
    node_tasks: int | None = None
    task_cpus: int = 1
    memory_mb: int | None = None
    cpu_memory_mb: int | None = None
    limit_s: float = inf
    gpus: int = 0
    gpu_type: str | None = None
    exclusive: bool = False

    @property
    def all_tasks(self):
        return self.tasks or (self.nodes or 1) * (self.node_tasks or 1)

    @property
    def cpus(self):
        return self.all_tasks * self.task_cpus

    def options(self):
        given = {
            "nodes": self.nodes,
            "ntasks": self.tasks,
            "ntasks-per-node": self.node_tasks,
            "cpus-per-task": self.task_cpus > 1 and self.task_cpus,
            "mem": self.memory_mb and f"{self.memory_mb}M",
            "mem-per-cpu": self.cpu_memory_mb and f"{self.cpu_memory_mb}M",
            "time": _clock(self.limit_s),
            "gres": self.gpus and f"gpu:{self.gpu_type}:{self.gpus}",
        }
        words = [f"--{name}={value}" for name, value in given.items() if value]
        return " ".join(words + ["--exclusive"] * self.exclusive)

    def under(self, flags):
        """With these options on the command line.

        One form of memory replaces the other, as `joulebook fix` has it: today's records do not show which was used.
        """
        changes = {}
        for flag in flags.split():
            name, _, value = flag.partition("=")
            changes |= _OPTIONS[name](value)
        if "--mem=" in flags and "--mem-per-cpu=" in flags:
            raise RefusedError("refused")
        return replace(self, **changes)


def _megabytes(text):
    number, unit = re.fullmatch(r"(\d+)([KMGT]?)", text).groups()
    return ceil(int(number) * 1024 ** ("KMGT".index(unit or "M") - 1))


def _limit_s(text):
    days, _, rest = text.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units_s = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 60 * ceil((int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units_s))) / 60)


def _gres(text):
    if text == "none":
        return {"gpus": 0}
    gpu_type, count = re.fullmatch(r"gpu(?::([A-Za-z][\w.-]*))?:(\d+)", text).groups()
    return {"gpus": int(count), "gpu_type": gpu_type}


_OPTIONS = {
    "--nodes": lambda text: {"nodes": int(text)},
    "--ntasks": lambda text: {"tasks": int(text)},
    "--ntasks-per-node": lambda text: {"node_tasks": int(text)},
    "--cpus-per-task": lambda text: {"task_cpus": int(text)},
    "--mem": lambda text: {"memory_mb": _megabytes(text), "cpu_memory_mb": None},
    "--mem-per-cpu": lambda text: {"cpu_memory_mb": _megabytes(text), "memory_mb": None},
    "--time": lambda text: {"limit_s": _limit_s(text)},
    "--gres": _gres,
}


@dataclass(frozen=True, slots=True)
class Phase:
    """What the heaviest rank does for a while. With fewer CPUs than threads, the busy part takes that much longer."""

    seconds: float
    threads: int
    memory_mb: float
    busy: float = 0.98
    gpus: int = 0  # that it drives
    gpu_percent: int = 0  # of each

    def seconds_on(self, cpus):
        return self.seconds * (1 + self.busy * max(self.threads / cpus - 1, 0))


@dataclass(frozen=True, slots=True)
class Command:
    """One line of a script.

    In the batch step: `shell`, `xargs` (on all the node's CPUs) and `mpirun`, whose ranks on other nodes are started
    by `daemon` in a step, or else over ssh. In steps: `srun`, `srun -n1`, and `farm`, an `srun -n1 &` for each phase.
    """

    launcher: str
    phases: tuple[Phase, ...]
    name: str = "solver"
    ranks: int = 1
    heavy: range = range(1)  # These ranks do what the phases say,
    light: float = 1.0  # and the others this share of it.
    daemon: str | None = None
    daemon_holds_one_cpu: bool = False
    step_memory_mb: int | None = None  # srun --mem
    waits_for_memory: bool = True  # A step of a farm starts only once its limit is free, unless it has --overlap.


@dataclass(frozen=True, slots=True)
class Allocation:
    node: NodeKind
    request: Request
    tasks: list[int]  # on each node, as are the others
    cpus: list[int]  # in hardware threads
    memory_mb: list[int]


def allocate(request, node, placement):
    """Slurm is free to place the tasks in any way that the request leaves open."""
    tasks, task_threads = request.all_tasks, request.task_cpus * node.threads_per_core
    if min(tasks, request.task_cpus, request.limit_s) < 1 or request.gpu_type not in (None, node.gpu_type):
        raise RefusedError("refused")
    room = node.cores // request.task_cpus
    if request.cpu_memory_mb:
        room = min(room, node.memory_mb // (request.cpu_memory_mb * task_threads))
    if request.nodes and request.node_tasks and request.nodes * request.node_tasks < tasks:
        raise RefusedError("refused")
    if not room or (request.tasks is None and room < (request.node_tasks or 1)):
        raise RefusedError("fit")
    room = min(room, request.node_tasks or room)
    fewest = ceil(tasks / room)
    nodes = min(request.nodes or fewest + 2 * (placement == "scattered" and not request.node_tasks), tasks)
    if nodes < fewest or request.gpus > node.gpus:
        raise RefusedError("fit")
    if placement == "lopsided":
        placed = []
        for later in reversed(range(nodes)):
            placed.append(min(room, tasks - sum(placed) - later))
    else:
        placed = [tasks // nodes + (index < tasks % nodes) for index in range(nodes)]
    cpus = [node.cores * node.threads_per_core if request.exclusive else count * task_threads for count in placed]
    memory_mb = [request.memory_mb or (request.cpu_memory_mb or 0) * count or node.memory_mb for count in cpus]
    if max(memory_mb) > node.memory_mb:
        raise RefusedError("fit")
    return Allocation(node, request, placed, cpus, memory_mb)


@dataclass(slots=True)
class Step:
    name: str
    start_s: float
    first_node: int
    nodes: int
    tasks: int
    cpus: int
    memory_mb: int
    line: str = ""
    end_s: float = 0
    state: str = "COMPLETED"
    cpu_s: float = 0
    task_peak_mb: float = 0
    total_peak_mb: float = 0
    gpu_percent_s: float = 0
    gpu_memory_mb: int = 0

    def note(self, cpu_s, task_mb, total_mb):
        self.cpu_s += cpu_s
        self.task_peak_mb = max(self.task_peak_mb, task_mb)
        self.total_peak_mb = max(self.total_peak_mb, total_mb)


@dataclass(slots=True)
class Run:
    """One run. Unless it is `enforced`, it goes on past every fault, so that none hides another."""

    allocation: Allocation
    time_scale: float = 1
    memory_scale: float = 1
    enforced: bool = False
    stop_s: float = inf
    stop_state: str = "CANCELLED"
    polled_share: float = 1  # of its limit, the last that was seen of a step that was killed for memory
    now_s: float = 0
    state: str = "COMPLETED"
    faults: set[str] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)  # The first is the batch step.
    peak_mb: list[float] = field(default_factory=list)  # truly needed, on each node

    def through(self, commands):
        held = self.allocation
        if self.enforced and held.request.limit_s < self.stop_s:
            self.stop_s, self.stop_state = held.request.limit_s + 7, "TIMEOUT"
        batch = Step("batch", 0, 0, 1, 1, held.cpus[0], held.memory_mb[0])
        batch.note(0.4, SHELL_MB, SHELL_MB)
        self.steps.append(batch)
        self.peak_mb = [0] * len(held.tasks)
        for command in commands:
            (self._farm if command.launcher == "farm" else self._launch)(command)
            if self.state != "COMPLETED":
                break
        batch.end_s = self.now_s
        if self.state != "COMPLETED" and batch.state == "COMPLETED":
            batch.state = "CANCELLED" if self.state in ("CANCELLED", "TIMEOUT") else "FAILED"
        if self.now_s > held.request.limit_s:
            self.faults.add("time")
        return self

    def _launch(self, command):
        held, batch = self.allocation, self.steps[0]
        ranks, step = self._ranks(command), self._step(command)
        cpus = held.request.task_cpus * (held.tasks[0] if command.launcher == "xargs" else 1)
        weights, first = [], 0
        for count in ranks:
            heavy = len(range(max(first, command.heavy.start), min(first + count, command.heavy.stop)))
            weights.append(heavy + command.light * (count - heavy))
            first += count
        in_batch = not step or step.first_node == 1
        for phase in command.phases:
            rank_mb, seconds = phase.memory_mb * self.memory_scale, phase.seconds_on(cpus) * self.time_scale
            share, fullest = min(1, (self.stop_s - self.now_s) / seconds), 0
            for index, weight in enumerate(weights):
                self.peak_mb[index] = max(self.peak_mb[index], weight * rank_mb + SHELL_MB)
                fullest = max(fullest, (weight * rank_mb + SHELL_MB) / held.memory_mb[index])
            if phase.gpus > held.request.gpus:
                self.faults.add("gpus")
            if fullest > 1:
                self.faults.add("memory")
            if fullest > 1 and self.enforced:
                self.state, share, rank_mb = "OUT_OF_MEMORY", min(share, 0.05), rank_mb / fullest * self.polled_share
            elif share < 1:
                self.state = self.stop_state
            self.now_s += share * seconds
            cpu_s = share * phase.seconds * self.time_scale * phase.threads * phase.busy
            if in_batch:
                batch.note(cpu_s * weights[0], *[rank_mb * weights[0] + SHELL_MB] * 2)
            if step:
                seen = weights[step.first_node :]
                # To Slurm, a daemon and all the ranks under it are one task.
                step.note(cpu_s * sum(seen), rank_mb * (max(seen) if command.daemon else 1), rank_mb * sum(seen))
            if phase.gpus:
                (step or batch).gpu_percent_s += phase.gpus * phase.gpu_percent * share * seconds
                (step or batch).gpu_memory_mb = 9000 * phase.gpus
            if self.state != "COMPLETED":
                (step or batch).state = "CANCELLED" if self.state == "TIMEOUT" else self.state
                break
        if step:
            step.end_s = self.now_s
            self.steps.append(step)

    def _ranks(self, command):
        """How many run on each node."""
        slots = self.allocation.tasks
        if command.launcher == "srun":
            if sum(slots) != command.ranks:
                self.faults.add("ranks")
            return slots
        if sum(slots) < command.ranks:
            self.faults.add("ranks")
        return [max(0, min(count, command.ranks - sum(slots[:index]))) for index, count in enumerate(slots)]

    def _step(self, command):
        held, nodes = self.allocation, len(self.allocation.tasks)
        if command.launcher == "srun":
            first, count, tasks, line = 0, nodes, sum(held.tasks), f"srun {command.name}"
        elif command.launcher == "srun -n1":
            first, count, tasks, line = 0, 1, 1, f"srun -N1 -n1 {command.name}"
        elif command.daemon and nodes > 1:
            first = int(command.daemon in ("orted", "prted"))  # Open MPI starts the first node's ranks itself.
            count = tasks = nodes - first
            line = f"srun --ntasks-per-node=1 --kill-on-bad-exit --nodes={count} --ntasks={count} {command.daemon}"
        else:
            return None
        own = slice(first, first + count)
        cpus = count * held.node.threads_per_core if command.daemon_holds_one_cpu else sum(held.cpus[own])
        name = command.daemon or command.name
        return Step(name, self.now_s, first, count, tasks, cpus, sum(held.memory_mb[own]), line)

    def _farm(self, command):
        held = self.allocation
        request, cpus = held.request, held.request.task_cpus * held.node.threads_per_core
        own_mb = command.step_memory_mb or (request.cpu_memory_mb or 0) * cpus
        free = []  # when, which slot of its node, and which node
        for index, (slots, node_mb) in enumerate(zip(held.tasks, held.memory_mb)):
            if command.waits_for_memory:
                slots = min(slots, node_mb // (own_mb or node_mb))
            free += [(self.now_s, slot, index) for slot in range(slots)]
        if not free:
            self.faults.add("step memory")
            return
        heapq.heapify(free)
        line = f"srun -N1 -n1 {'--exact' if command.waits_for_memory else '--overlap'}"
        line += f" --mem={command.step_memory_mb}M" * bool(command.step_memory_mb) + f" {command.name}"
        started = []
        for phase in command.phases:
            start_s, slot, index = heapq.heappop(free)
            step = Step(command.name, start_s, index, 1, 1, cpus, own_mb or held.memory_mb[index], line)
            step.end_s = start_s + phase.seconds_on(request.task_cpus) * self.time_scale
            step_mb = phase.memory_mb * self.memory_scale
            step.note(phase.seconds * self.time_scale * phase.threads * phase.busy, step_mb, step_mb)
            started.append(step)
            heapq.heappush(free, (step.end_s, slot, index))
            node_mb = sum(one.task_peak_mb for one in started if one.first_node == index and one.end_s > start_s)
            self.peak_mb[index] = max(self.peak_mb[index], node_mb + SHELL_MB)
            if own_mb and step_mb > own_mb:
                self.faults.add("step memory")
        if any(peak_mb > node_mb for peak_mb, node_mb in zip(self.peak_mb, held.memory_mb)):
            self.faults.add("memory")
        self.steps += started
        self.now_s = max(step.end_s for step in started)


def sacct_rows(run, columns, job_id, start_s, first_host, *, old_memory=False, loses_children=False, **job):
    """The lines of `sacct -P --noconvert`. `job` has the cells that only the job's own row has."""
    held = run.allocation
    node, request, nodes = held.node, held.request, len(held.tasks)
    with_times, with_use = "Start" in columns, "TRESUsageInTot" in columns

    def tres(cpus, memory_mb, count):
        gpus = f"gres/gpu:{node.gpu_type}={request.gpus * count},gres/gpu={request.gpus * count},"
        return f"cpu={cpus},{gpus if request.gpus else ''}mem={memory_mb}M,node={count}"

    def cells(step):
        from_s, to_s = round(step.start_s), round(step.end_s)
        found = {
            "Cluster": "lab",
            "Account": "physics",
            "Elapsed": _clock(to_s - from_s),
            "ElapsedRaw": to_s - from_s,
            "NodeList": node.hosts(first_host + step.first_node, step.nodes),
            "NNodes": step.nodes,
            "AllocCPUS": step.cpus,
            "NCPUS": step.cpus,
            "ReqCPUS": step.cpus,
            "AllocTRES": tres(step.cpus, step.memory_mb, step.nodes),
            "ExitCode": _EXIT_CODES[step.state],
            "State": step.state,
        }
        if with_times:
            found["Submit"] = found["Start"] = _moment(start_s + from_s)
            found["End"] = _moment(start_s + to_s)
        if old_memory:
            found["ReqMem"] = f"{request.memory_mb}Mn" if request.memory_mb else f"{request.cpu_memory_mb}Mc"
        return found

    extern = Step("extern", 0, 0, nodes, nodes, sum(held.cpus), sum(held.memory_mb), end_s=run.now_s)
    extern.note(0.002, 0.25, 0.25 * nodes)
    rows, job_cpu_s = [], 0
    for number, step in enumerate([run.steps[0], extern, *run.steps[1:]], -2):
        # The kernel adds a child's time to its parent's only when the parent has waited for it.
        cpu_s = min(step.cpu_s, 12.5) if loses_children and step.state in ("CANCELLED", "OUT_OF_MEMORY") else step.cpu_s
        job_cpu_s += cpu_s
        row = cells(step)
        row["JobID"], row["JobName"] = f"{job_id}.{step.name if number < 0 else number}", step.name
        row["NTasks"], row["SubmitLine"] = step.tasks, step.line
        row["TotalCPU"], row["MaxRSS"] = _cpu_clock(cpu_s), f"{step.task_peak_mb * 1024:.0f}K"
        if with_use:
            percent = round(step.gpu_percent_s / max(step.end_s - step.start_s, 1)) * node.gpus_are_readable
            gpus = f"gres/gpumem={step.gpu_memory_mb * node.gpus_are_readable * 2**20},gres/gpuutil={percent},"
            row["TRESUsageInTot"] = (
                f"cpu={_clock(step.cpu_s)},energy=0,fs/disk=22515,{gpus if node.gpus else ''}"
                f"mem={step.total_peak_mb * 1024:.0f}K,pages=2,vmem=0"
            )
        rows.append(row)
    asked_mb = request.memory_mb * (request.nodes or 1) if request.memory_mb else request.cpu_memory_mb * request.cpus
    own = {"ReqMem": f"{asked_mb}M"} | cells(extern) | job
    own |= {"JobID": job_id, "Partition": node.partition, "ReqCPUS": request.cpus, "TotalCPU": _cpu_clock(job_cpu_s)}
    own["State"] = "CANCELLED by 1001" if run.state == "CANCELLED" else run.state
    own["ExitCode"] = "0:0" if run.state in ("CANCELLED", "TIMEOUT") else _EXIT_CODES[run.state]
    own["Timelimit"] = _clock(request.limit_s)
    own["AllocTRES"] = f"billing={extern.cpus},{own['AllocTRES']}"
    own["ReqTRES"] = f"billing={request.cpus},{tres(request.cpus, asked_mb, request.nodes or 1)}"
    return ["|".join([str(row.get(column, "")) for column in columns]) for row in (own, *rows)]


_EXIT_CODES = {"COMPLETED": "0:0", "FAILED": "1:0", "CANCELLED": "0:15", "OUT_OF_MEMORY": "0:125"}


def _clock(seconds):
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}-{hours:02}:{minutes:02}:{seconds:02}" if days else f"{hours:02}:{minutes:02}:{seconds:02}"


def _cpu_clock(seconds):
    return _clock(seconds) if seconds >= 3600 else f"{int(seconds // 60):02}:{int(seconds % 60 * 1000) / 1000:06.3f}"


def _moment(at_s):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at_s))
