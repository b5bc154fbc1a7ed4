"""How much memory a family needs, as a total that gives each of its nodes the same."""

from math import floor, inf

from joulebook.analyzer.advice.sizing.basis import POLLED_S, Basis
from joulebook.analyzer.needs import memory_seen, node_memory_bytes, ran_out_of_memory
from joulebook.analyzer.rules.evidence import size, whole
from joulebook.analyzer.rules.memory_underuse import MemoryUnderuse
from joulebook.analyzer.rules.out_of_memory import OutOfMemory
from joulebook.core.units import GIB, MIB

_LEAST_BYTES = 256 * MIB
# The system keeps some of a node's memory, unless the figure is the manager's own.
_USABLE = 0.95
# A smaller change than this is not worth typing.
_WORTH_IT = 1.1


def more_memory(basis: Basis, wanted: int | None) -> int | None:
    """`wanted` is what a site's own rule asks for."""
    if not wanted and len(basis.whole) == len(basis.ended):
        return None
    job, rule = basis.job, basis.rule("out-of-memory", OutOfMemory)
    held, needed = node_memory_bytes(job) or 0, (wanted or 0) / basis.nodes
    killed = [run for run in basis.ended if ran_out_of_memory(run) and (node_memory_bytes(run.job) or 0) >= held]
    if rule and held and killed and not basis.is_settled(killed):
        too_little = max(node_memory_bytes(run.job) or 0 for run in killed)
        needed = max(needed, max(too_little, *(memory_seen(run).least for run in basis.ended)) * rule.growth)
        if any(run.job.step_summary and run.job.step_summary.fixed_bytes for run in killed):
            basis.say("Its steps hold only a part of the memory. If srun names that part, raise it there too.")
    if needed <= held:
        return None
    request, most = _rounded(needed), _most_node_bytes(basis)
    if most is None:
        basis.say("Check that the nodes have this much memory, which is not known here.")
    elif request > most:
        way = basis.elsewhere(lambda partition: partition.node_memory_bytes or 0, request, size)
        way = way or "Spread the work over more nodes, or work on smaller pieces"
        basis.say(f"{size(request)} does not fit a node here, which gives a job {size(most)} at most. {way}.")
        # Whole mebibytes for each CPU, so that rounding in that form adds nothing.
        is_round = most > 8 * GIB and basis.request.memory_per != "cpu"
        step = GIB if is_round else MIB * whole((job.cpus or 1) / basis.nodes)
        request = floor(most / step) * step
    return request * basis.nodes if request >= held * _WORTH_IT or (wanted and request > held) else None


def less_memory(basis: Basis, wanted: int | None, cpus: int | None) -> int | None:
    """`cpus` are what the job is to have, where those change."""
    job, nodes, request = basis.job, basis.nodes, basis.request
    rule, held = basis.rule("memory-underuse", MemoryUnderuse), job.memory_bytes
    peak_bytes = max([run.job.peak_memory_bytes or 0 for run in basis.ended])
    rule = rule if rule and held and rule.is_far_below(peak_bytes, held) else None
    if not held or not peak_bytes or not (rule or wanted):
        return None
    killed = list(filter(ran_out_of_memory, basis.ended))
    too_little = max([node_memory_bytes(run.job) or inf for run in killed], default=0)
    # Only a run that went past that mark can have been the same work, done to its end.
    if killed and not (basis.is_settled(killed) and any(memory_seen(run).least > too_little for run in basis.whole)):
        if too_little < held / nodes or basis.is_settled(killed):
            basis.say(
                f"Job {killed[-1].job.id} ran out of memory. A cut can follow once {basis.rulebook.enough.runs} "
                "later runs have completed, one of them with more in use than it had."
            )
        return None
    if not (need := basis.need(memory_seen, "memory")):
        return None
    polled_s = min(POLLED_S, basis.rulebook.min_elapsed_s)
    if not any((run.job.elapsed_s or 0) >= polled_s or run.job.peak_memory_source for run in basis.whole):
        basis.say("The runs are too short for their memory to have been polled. `joulebook run` would measure it.")
        return None
    most = max(need.most, too_little * (basis.rule("out-of-memory", OutOfMemory) or OutOfMemory()).growth)
    if nodes > 1 and not request.node_tasks and (not basis.ranks or basis.ranks % nodes):
        # Nothing pins the ranks, so next time one node may get as many as it can hold.
        held_cpus = job.cpus or nodes
        node_cpus = min(basis.fleet.job_model(job).cpus, held_cpus - nodes + 1)
        most = max(most, min(most * node_cpus * nodes / held_cpus, peak_bytes))
        if request.memory_per == "cpu":  # Or it gets the largest task alone, with only that one's CPUs.
            task_bytes = max([run.job.peak_task_memory_bytes or 0 for run in basis.ended])
            most = max(most, task_bytes * (basis.ranks or held_cpus) / nodes)
    headroom = rule.headroom + max(rule.uncertain_headroom - rule.headroom, 0) * need.doubt if rule else 1
    summaries = basis.summaries()
    if request.memory_per is None and any(one.divides_memory for one in summaries):
        basis.say("Its steps divide the memory in a way that only the script shows, so `joulebook fix` can cut it.")
        return None
    if request.memory_per == "cpu":  # Each step then has the memory of its own CPUs alone.
        counted = (None if request.steps_follow else cpus) or job.cpus or 1
        for_steps = max([one.cpu_bytes for one in summaries], default=0) * headroom * counted / nodes
    else:
        for_steps = max([one.fixed_bytes for one in summaries], default=0) / nodes
    node_bytes = _rounded(max(most * headroom, for_steps, (wanted or 0) / nodes, request.least_memory_bytes or 0))
    if node_bytes * nodes * _WORTH_IT <= held:
        return None if basis.is_exceeded(memory_seen, node_bytes) else node_bytes * nodes
    if for_steps > most * headroom:
        basis.say("Its steps each hold a part of the memory, and one needs its part. Size them one by one.")
    elif _rounded(most * headroom) == node_bytes:
        more = "More runs that agree" if most <= peak_bytes / nodes else "Samples, or a listing with NTasks and Start,"
        basis.say(f"One node may need {size(min(most, held / nodes))}. {more} might allow a cut in memory.")
    return None


def _most_node_bytes(basis: Basis) -> float | None:
    if basis.partition.node_memory_bytes:
        return basis.partition.node_memory_bytes
    model = basis.fleet.job_model(basis.job)
    return max(model.memory_bytes * _USABLE, node_memory_bytes(basis.job) or 0) if model.memory_known else None


def _rounded(needed_bytes: float) -> int:
    """An amount that a person would type, about an eighth above at most."""
    needed_bytes = max(needed_bytes, _LEAST_BYTES)
    step_bytes = min(max(1 << (whole(needed_bytes).bit_length() - 4), 64 * MIB), GIB)
    return whole(needed_bytes / step_bytes) * step_bytes
