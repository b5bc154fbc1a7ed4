"""Makes up job scripts of many kinds, with the runs that accounting has seen of each, and judges advice on them."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil, exp, floor, log

from tests.support.simulated_slurm import PLACEMENTS, Command, NodeKind, Phase, RefusedError, Request, Run, allocate

SPREAD = 0.03  # Runs of the same work differ from their mean by up to this share, in time and in memory.
HOSTS = 16  # of each kind

PLAIN = NodeKind("std", 64, 256 * 1024)
SMALL = NodeKind("old", 24, 96 * 1024)
THREADED = NodeKind("smt", 32, 128 * 1024, threads_per_core=2)
READABLE = NodeKind("nv", 32, 256 * 1024, gpus=4, gpu_type="a100")
UNREADABLE = NodeKind("amd", 32, 256 * 1024, gpus=4, gpu_type="mi100", gpus_are_readable=False)
NODE_KINDS = (PLAIN, SMALL, THREADED, READABLE, UNREADABLE)


@dataclass(slots=True)
class Script:
    kind: str
    node: NodeKind
    request: Request
    commands: tuple[Command, ...]
    traits: set[str]
    runs: list[Run]
    scales: list[tuple[float, float]]  # of time and memory, in the runs to come that need most
    needs: Run  # a run to the end, of the usual size

    def faults(self, request, placement):
        try:
            held = allocate(request, self.node, placement)
        except RefusedError as error:
            return set(error.args)
        return {fault for scales in self.scales for fault in Run(held, *scales).through(self.commands).faults}

    def new_faults(self, request):
        """What goes wrong under that request and not under the script's own, however Slurm places the tasks."""
        found = set()
        for placement in PLACEMENTS if max(request.all_tasks, self.request.all_tasks) > 1 else PLACEMENTS[:1]:
            if faults := self.faults(request, placement):
                found |= faults - self.faults(self.request, placement)
        return found

    def with_cpus(self, request, cpus):
        """As its owner would change it when told a number of CPUs, or None if the owner knows that it is too few."""
        ranks = max(command.ranks for command in self.commands)
        if cpus < ranks:
            return None
        cpus, first = min(cpus, request.cpus), self.commands[0]
        # The owner knows whether it is tasks or threads that the job has too many of.
        counts = {request.all_tasks, ceil(cpus / request.task_cpus)}
        counts.add(len(first.phases) if first.launcher == "farm" else ranks)
        ways = []
        for tasks in sorted(count for count in counts if ranks <= count <= min(cpus, request.all_tasks)):
            node_tasks = request.node_tasks and ceil(tasks / (request.nodes or 1))
            way = replace(request, tasks=tasks, node_tasks=node_tasks)
            way = replace(way, task_cpus=min(ceil(cpus / tasks), request.task_cpus))
            if request.cpu_memory_mb and not request.exclusive:
                cpu_mb = request.cpu_memory_mb * request.cpus / way.cpus
                # Rounded up, it may be more than the node has.
                ways += [replace(way, cpu_memory_mb=rounded(cpu_mb)) for rounded in (ceil, floor)]
            else:
                ways.append(way)
        return min(ways, key=lambda way: (len(self.new_faults(way)), -way.cpus), default=None)


def make_script(random, columns):
    """One of those on which a dump with these columns leaves an advisor a chance."""
    kind = random.choice([kind for kind in KINDS if "AllocTRES" in columns or kind not in _SEEN_ONLY_IN_TRES])
    node = random.choice([PLAIN, PLAIN, SMALL, THREADED if "ReqCPUS" in columns else SMALL])
    if kind.startswith("gpu"):
        node = UNREADABLE if kind == "gpus unreadable" else READABLE
    draw = _Draw(random, node)
    request, *commands = KINDS[kind](draw)
    traits, is_farm = draw.traits, commands[0].launcher == "farm"
    if node is THREADED:
        traits.add("hardware threads")
    if not is_farm and "unpinned" not in traits and random.random() < 0.08:
        request = replace(request, exclusive=True)
        traits.add("exclusive")
    if not is_farm and not request.gpus and len(commands[0].phases) == len(commands) == 1 and random.random() < 0.3:
        commands = [_with_late_peak(commands[0], random)]
        traits.add("late peak")

    ending = "completed" if is_farm else random.choice(["completed"] * 16 + _BAD_ENDINGS)
    if ending == "completed" and request.all_tasks == 1 and random.random() < 0.15:
        traits.add("array")
        sizes = [(random.uniform(0.1, 1), random.uniform(0.2, 1)) for _ in range(random.randint(3, 8))]
        worst = [max(sizes), max(sizes, key=lambda size: size[1])]
    else:
        sizes, worst = [(1, 1)] * random.choice([1, 1, 2, 3, 3, 4]), [(1, 1)]
    traits.add(ending)
    placements = [random.choice(PLACEMENTS) if "unpinned" in traits else "even" for _ in sizes]
    largest = max(size[0] for size in sizes), max(size[1] for size in sizes)
    trials = [Run(allocate(request, node, one), *largest).through(commands) for one in dict.fromkeys(placements)]
    request = _with_limits(request, commands[0], trials, ending, draw)

    runs = []
    for index, (size, placement) in enumerate(zip(sizes, placements)):
        scales = [part * random.uniform(1 - SPREAD, 1 + SPREAD) for part in size]
        run = Run(allocate(request, node, placement), *scales, enforced=True)
        run.polled_share = random.choice([0.2, 0.99])
        if ending in ("cancelled", "failed") and (index == 0 or random.random() < 0.6):
            run.stop_s, run.stop_state = random.uniform(0.02, 0.8) * trials[0].now_s, ending.upper()
        run.through(commands)
        if run.state in ("FAILED", "OUT_OF_MEMORY"):
            _hide_failure(run, traits, random)
        runs.append(run)
    scales = [(time * (1 + SPREAD), memory * (1 + SPREAD)) for time, memory in dict.fromkeys(worst)]
    return Script(kind, node, request, tuple(commands), traits, runs, scales, trials[0])


_BAD_ENDINGS = ["cancelled", "cancelled", "failed", "failed", "timed out", "out of memory"]


def _hide_failure(run, traits, random):
    """A script that does not check its steps goes on to its last line, and ends well."""
    if len(run.steps) > 1 and run.steps[-1].state != "COMPLETED" and random.random() < 0.4:
        run.state = run.steps[0].state = "COMPLETED"
        traits.add("completed with a dead step")


def _with_late_peak(command, random):
    (phase,) = command.phases
    early = replace(phase, seconds=0.9 * phase.seconds, memory_mb=phase.memory_mb * random.uniform(0.05, 0.4))
    return replace(command, phases=(early, replace(phase, seconds=0.1 * phase.seconds)))


def _with_limits(request, command, trials, ending, draw):
    random, node = draw.random, draw.node
    is_tight = random.random() < 0.4
    slack = random.uniform(1.06, 1.3) if is_tight else draw.between(2, 15)
    if ending == "timed out":
        slack = random.uniform(0.3, 0.9)
    else:
        draw.traits.add("tight limit" if is_tight else "loose limit")
    request = replace(request, limit_s=60 * ceil(trials[0].now_s * slack / 60))

    slack = random.uniform(1.06, 1.4) if random.random() < 0.3 else draw.between(2, 16)
    if ending == "out of memory":
        slack = random.uniform(0.5, 0.9)
    nodes = [pair for trial in trials for pair in zip(trial.peak_mb, trial.allocation.cpus)]
    if command.step_memory_mb:
        step_slots_mb = command.step_memory_mb * max(trials[0].allocation.tasks)
        return replace(request, memory_mb=min(step_slots_mb * random.choice([1, 1, 2]), node.memory_mb))
    if command.launcher == "farm" and "memory per CPU" in draw.traits:
        step_mb = max(phase.memory_mb for phase in command.phases) + 8
        nodes = [(step_mb * tasks, cpus) for tasks, cpus in zip(trials[0].allocation.tasks, trials[0].allocation.cpus)]
    elif command.launcher != "farm" and not request.exclusive and (not request.nodes or random.random() < 0.35):
        draw.traits.add("memory per CPU")
    if "memory per CPU" in draw.traits:
        cpu_mb = max(peak_mb / cpus for peak_mb, cpus in nodes) * slack
        # Tasks that are free to move may end up on a full node.
        most = node.cores * node.threads_per_core if "unpinned" in draw.traits else max(cpus for _, cpus in nodes)
        return replace(request, cpu_memory_mb=min(ceil(cpu_mb), node.memory_mb // most))
    node_mb = max(peak_mb for peak_mb, _ in nodes) * slack
    whole_mb = 1024 * ceil(node_mb / 1024) if slack > 2 else ceil(node_mb)
    return replace(request, memory_mb=min(whole_mb, node.memory_mb))


class _Draw:
    """The sizes of one script."""

    def __init__(self, random, node):
        self.random, self.node, self.traits = random, node, set()
        self.seconds = self.between(600, 24 * 3600)
        self.node_mb = node.memory_mb * (self.between(0.01, 0.4) if random.random() < 0.9 else random.uniform(0.6, 0.9))

    def between(self, least, most):
        return exp(self.random.uniform(log(least), log(most)))

    def cpus(self, least=2, most=None):
        choices = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
        return self.random.choice([count for count in choices if least <= count <= (most or self.node.cores)])

    def used(self, cpus):
        return self.random.choice([cpus, self.random.randint(1, cpus), max(cpus // 4, 1), max(cpus // 8, 1)])

    def phase(self, threads=1, node_ranks=1, **fields):
        usual = {"seconds": self.seconds, "memory_mb": self.node_mb / node_ranks, "busy": self.random.uniform(0.9, 1)}
        return Phase(threads=threads, **(usual | fields))

    def waiting_share(self):
        """Some ranks wait for files, or sleep while they wait for each other."""
        return self.random.choice([0.99, 0.97, self.random.uniform(0.1, 0.7)])

    def bursts(self, threads, node_ranks=1):
        """Serial or idle stretches, and after each a wide one."""
        wide_share, rounds = self.random.uniform(0.03, 0.5), self.random.randint(1, 2)
        calm = self.phase(1, node_ranks, busy=self.random.choice([0.01, 0.98]))
        calm = replace(calm, seconds=self.seconds * (1 - wide_share) / rounds, memory_mb=calm.memory_mb / 4)
        return (calm, self.phase(threads, node_ranks, seconds=self.seconds * wide_share / rounds)) * rounds

    def spread(self, task_cpus=1, nodes=None, *, may_move=True):
        """A request for ranks, and the most of them that can share a node."""
        nodes = nodes or self.random.choice([1, 1, 2, 3, 4])
        room = self.node.cores // task_cpus
        node_tasks = self.cpus(2, room)
        request = Request(nodes=nodes, tasks=nodes * node_tasks, task_cpus=task_cpus)
        if nodes > 1 and may_move and self.random.random() < 0.5:
            self.traits.add("unpinned")
            return replace(request, nodes=self.random.choice([nodes, None])), room
        if nodes > 1 or self.random.random() < 0.3:
            request = replace(request, node_tasks=node_tasks, tasks=self.random.choice([request.tasks, None]))
        return request, node_tasks

    def unevenness(self, ranks):
        heavy = self.random.choice([1, max(ranks // 4, 1), ranks // 2])
        where = self.random.choice([range(heavy), range(ranks - heavy, ranks)])
        return {"heavy": where, "light": self.random.uniform(0.05, 0.5)}

    def launcher(self):
        return self.random.choice(["shell", "srun"])


def _serial(draw):
    cpus, phases = draw.cpus(1), (draw.phase(busy=draw.waiting_share()),)
    if draw.random.random() < 0.25:
        return Request(nodes=1, tasks=cpus), Command("shell", phases)
    return Request(nodes=1, task_cpus=cpus), Command(draw.launcher(), phases)


def _threaded(draw):
    cpus = draw.cpus()
    return Request(nodes=1, task_cpus=cpus), Command(draw.launcher(), (draw.phase(draw.used(cpus)),))


def _ranks_under_srun(draw, *, hybrid=False, uneven=False):
    cpus = draw.cpus(2, 8) if hybrid else 1
    request, node_ranks = draw.spread(cpus)
    phase = draw.phase(draw.used(cpus), node_ranks) if hybrid else draw.phase(1, node_ranks, busy=draw.waiting_share())
    unevenness = draw.unevenness(request.all_tasks) if uneven else {}
    return request, Command("srun", (phase,), ranks=request.all_tasks, **unevenness)


def _mpirun_on_one_node(draw):
    cpus = draw.random.choice([1, 1, 1, 2, 4])
    request, slots = draw.spread(cpus, nodes=1)
    ranks = draw.random.choice([slots, max(draw.used(slots), 2)])
    return request, Command("mpirun", (draw.phase(draw.used(cpus), ranks, busy=draw.waiting_share()),), ranks=ranks)


def _mpirun_on_several_nodes(draw, daemons, *, greets=False):
    cpus = draw.random.choice([1, 1, 1, 4])
    request, node_ranks = draw.spread(cpus, draw.random.randint(2, 4), may_move=False)
    ranks, daemon = request.all_tasks, draw.random.choice(daemons)
    phase = draw.phase(draw.used(cpus), node_ranks, busy=draw.waiting_share())
    solver = Command("mpirun", (phase,), ranks=ranks, daemon=daemon)
    solver = replace(solver, daemon_holds_one_cpu=draw.random.random() < 0.5)
    if draw.random.random() < 0.5:
        solver = replace(solver, **draw.unevenness(ranks))
    greeting = Command("srun", (Phase(1, 1, 0.7, busy=0.01),), name="hostname", ranks=ranks)
    return request, *[greeting] * greets, solver


def _srun_farm(draw, memory):
    random = draw.random
    cpus, nodes, slots = random.choice([1, 1, 2, 4]), random.choice([1, 1, 2]), random.choice([2, 3, 4, 6])
    count = random.choice([nodes * slots, max(nodes * slots // 3, 2), nodes * slots + random.randint(1, 4)])
    least, threads, step_mb = random.choice([0.95, 0.2]), draw.used(cpus), min(draw.node_mb, 30_000) / slots
    phases = tuple(
        Phase(draw.seconds * random.uniform(least, 1), threads, step_mb * random.uniform(least, 1))
        for _ in range(count)
    )
    farm = Command("farm", phases, name="task", waits_for_memory=memory != "shared")
    if memory == "inherited":
        draw.traits.add("memory per CPU")
        farm = replace(farm, waits_for_memory=random.random() < 0.7)
    elif memory == "own":
        farm = replace(farm, step_memory_mb=ceil(step_mb * random.uniform(1.1, 3)))
    request = Request(nodes=nodes, node_tasks=slots, task_cpus=cpus)
    if memory == "inherited":
        request = replace(request, cpu_memory_mb=draw.node.memory_mb // (slots * cpus * draw.node.threads_per_core))
    return request, farm


def _xargs_farm(draw):
    cpus = draw.cpus(4)
    workers = max(draw.used(cpus), 2)
    stragglers = draw.phase(1, workers, seconds=draw.seconds * draw.random.uniform(0.02, 2))
    request = draw.random.choice([Request(nodes=1, task_cpus=cpus), Request(nodes=1, tasks=cpus)])
    return request, Command("xargs", (draw.phase(workers), stragglers))


def _phases_as_steps(draw):
    if draw.random.random() < 0.5:
        cpus = draw.cpus(4)
        phases = draw.bursts(draw.random.choice([cpus, cpus // 2]))
        steps = (Command("srun" if phase.threads > 1 else draw.launcher(), (phase,)) for phase in phases)
        return Request(nodes=1, task_cpus=cpus), *steps
    request, node_ranks = draw.spread(may_move=False)
    mesh = Command("srun -n1", (draw.phase(memory_mb=draw.node_mb * draw.random.uniform(0.1, 1)),), name="mesh")
    solve = draw.phase(1, node_ranks * draw.random.choice([1, 4]), seconds=draw.seconds * draw.random.uniform(0.05, 1))
    return request, mesh, Command("srun", (solve,), ranks=request.all_tasks)


def _phases_in_one_step(draw):
    if draw.random.random() < 0.7:
        cpus = draw.cpus(4)
        return Request(nodes=1, task_cpus=cpus), Command(draw.launcher(), draw.bursts(cpus))
    cpus = draw.cpus(4, 8)
    request, node_ranks = draw.spread(cpus)
    return request, Command("srun", draw.bursts(cpus, node_ranks), ranks=request.all_tasks)


def _gpus(draw, use):
    random, cpus = draw.random, draw.cpus(2, 16)
    gpus = random.choice([2, 4] if use == "some" else [1, 2, 4])
    driven = {"none": 0, "some": random.randint(1, gpus - 1) if gpus > 1 else 1}.get(use, gpus)
    # A card that does a little looks like no card in the mean, but it holds memory.
    percent = random.choice([0, 3, 12, 22]) if use == "lightly" else random.randint(60, 98)
    phases = (draw.phase(draw.used(cpus), gpus=driven, gpu_percent=percent),)
    if use == "late":
        phases = (draw.phase(), replace(phases[0], seconds=draw.seconds * random.uniform(0.02, 0.3)))
    request = Request(nodes=1, task_cpus=cpus, gpus=gpus, gpu_type=draw.node.gpu_type)
    return request, Command(draw.launcher(), phases, name="python")


KINDS = {
    "serial": _serial,
    "threaded": _threaded,
    "MPI": _ranks_under_srun,
    "MPI with uneven ranks": partial(_ranks_under_srun, uneven=True),
    "hybrid": partial(_ranks_under_srun, hybrid=True),
    "hybrid with uneven ranks": partial(_ranks_under_srun, hybrid=True, uneven=True),
    "mpirun on one node": _mpirun_on_one_node,
    "mpirun through daemons": partial(_mpirun_on_several_nodes, daemons=["orted", "orted", "prted", "hydra_pmi_proxy"]),
    "mpirun over ssh": partial(_mpirun_on_several_nodes, daemons=[None]),
    "mpirun over ssh after srun hostname": partial(_mpirun_on_several_nodes, daemons=[None], greets=True),
    "farm that inherits --mem-per-cpu": partial(_srun_farm, memory="inherited"),
    "farm by srun --mem": partial(_srun_farm, memory="own"),
    "farm by srun --overlap": partial(_srun_farm, memory="shared"),
    "farm by xargs": _xargs_farm,
    "phases as steps": _phases_as_steps,
    "phases in one step": _phases_in_one_step,
    "gpus unused": partial(_gpus, use="none"),
    "gpus partly used": partial(_gpus, use="some"),
    "gpus all used lightly": partial(_gpus, use="lightly"),
    "gpus used late": partial(_gpus, use="late"),
    "gpus unreadable": partial(_gpus, use="all"),
}
_SEEN_ONLY_IN_TRES = {"farm by srun --mem", *(kind for kind in KINDS if kind.startswith("gpu"))}
