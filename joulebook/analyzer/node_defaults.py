"""Makes a node's model: the settings first, then what was detected, then typical hardware."""

from math import ceil

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.gpu_power import GPU_IDLE_SHARE, TYPICAL_GPU_MAX_WATTS, board_power
from joulebook.analyzer.node_model import NodeModel
from joulebook.analyzer.power_curve import fitted_curve, green_algorithms_curve
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings.hardware import Hardware
from joulebook.core.units import GIB

TYPICAL_CORES = 64
TYPICAL_GB_PER_CORE = 4
# By the core, so that a laptop or a small virtual machine is not given a server's watts.
TYPICAL_TDP_WATTS_PER_CORE = 7.0
TYPICAL_MAX_TDP_WATTS = 250.0
_MOST_CORES_IN_ONE_SOCKET_NODE = 16
_MOST_CORES_IN_A_SOCKET = 128


def make_model(
    entry: Hardware, info: NodeInfo, assumptions: Assumptions, *, gpu_type: str | None, least_cpus: int
) -> NodeModel:
    """`least_cpus` is what a job was seen to hold there, which enlarges a node of unknown size."""
    threads_per_core = entry.threads_per_core or info.threads_per_core or 1
    known_cores = entry.cores or info.cores
    cores = known_cores or max(TYPICAL_CORES, ceil(least_cpus / threads_per_core))
    if known_cores is None:
        assumptions.add(
            f"A node of unknown size has {TYPICAL_CORES} cores, or as many as the job held on it. "
            "Set cores and threads_per_core in [[hardware]]."
        )
    known_bytes = round(entry.memory_gb * GIB) if entry.memory_gb else info.memory_bytes
    memory_bytes = known_bytes or cores * TYPICAL_GB_PER_CORE * GIB

    if entry.model == "curve" and entry.idle_watts is not None and entry.max_watts is not None:
        curve_watts: tuple[float, ...] = (entry.idle_watts, entry.max_watts)
    elif entry.model == "green-algorithms":
        curve_watts = green_algorithms_curve(_tdp_watts(entry, info, cores, assumptions), memory_bytes / GIB)
    else:
        fitted = fitted_curve(_tdp_watts(entry, info, cores, assumptions), memory_bytes / GIB)
        curve_watts = _through_given_end(fitted, entry)
        if not known_bytes:
            assumptions.add(f"A node has {TYPICAL_GB_PER_CORE} GB for each core. Set memory_gb in [[hardware]].")
        assumptions.add(
            "A node's watts follow a curve fitted to SPECpower results. "
            "Set both idle_watts and max_watts in [[hardware]]."
        )

    board = board_power(gpu_type)
    gpu_max_watts = entry.gpu_max_watts or max(board[1] if board else TYPICAL_GPU_MAX_WATTS, entry.gpu_idle_watts or 0)
    return NodeModel(
        cores=cores,
        threads_per_core=threads_per_core,
        memory_bytes=memory_bytes,
        size_known=known_cores is not None,
        threads_known=bool(entry.threads_per_core or info.threads_per_core),
        memory_known=bool(known_bytes),
        curve_watts=curve_watts,
        gpus=info.gpus if entry.gpus is None else entry.gpus,
        gpu_idle_watts=GPU_IDLE_SHARE * gpu_max_watts if entry.gpu_idle_watts is None else entry.gpu_idle_watts,
        gpu_max_watts=gpu_max_watts,
        entry=entry,
    )


def note_gpu_defaults(entry: Hardware, gpu_type: str | None, assumptions: Assumptions) -> None:
    """Apart from the model, because a report without GPUs should not speak of them."""
    if entry.gpu_max_watts is None:
        name, watts = board_power(gpu_type) or ("unknown type", TYPICAL_GPU_MAX_WATTS)
        assumptions.add_about(
            "A busy GPU draws its type's usual board power ({}). Set gpu_max_watts in [[hardware]].",
            f"{name} {watts:g} W",
        )
    if entry.gpu_idle_watts is None and entry.model == "curve":
        assumptions.add(f"An idle GPU draws {GPU_IDLE_SHARE:.0%} of its maximum. Set gpu_idle_watts in [[hardware]].")


def _tdp_watts(entry: Hardware, info: NodeInfo, cores: int, assumptions: Assumptions) -> float:
    """The sum over the sockets."""
    sockets = entry.sockets or info.sockets
    if sockets is None:
        sockets = 1 if cores <= _MOST_CORES_IN_ONE_SOCKET_NODE else max(2, ceil(cores / _MOST_CORES_IN_A_SOCKET))
        if entry.cpu_tdp_watts is not None:
            assumptions.add(
                f"A node has one socket up to {_MOST_CORES_IN_ONE_SOCKET_NODE} cores, and two or more beyond. "
                "Set sockets in [[hardware]]."
            )
    if entry.cpu_tdp_watts is not None:
        return sockets * entry.cpu_tdp_watts
    assumptions.add(
        f"A CPU's TDP is {TYPICAL_TDP_WATTS_PER_CORE:g} W a core, up to {TYPICAL_MAX_TDP_WATTS:g} W a socket. "
        "Set sockets and cpu_tdp_watts in [[hardware]]."
    )
    return min(TYPICAL_TDP_WATTS_PER_CORE * cores, TYPICAL_MAX_TDP_WATTS * sockets)


def _through_given_end(curve_watts: tuple[float, ...], entry: Hardware) -> tuple[float, ...]:
    if entry.max_watts is not None:
        return tuple(watts * entry.max_watts / curve_watts[-1] for watts in curve_watts)
    if entry.idle_watts is not None:
        # Shifted, not scaled: a high idle figure says nothing about what work adds.
        return tuple(watts - curve_watts[0] + entry.idle_watts for watts in curve_watts)
    return curve_watts
