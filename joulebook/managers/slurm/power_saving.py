"""Power-down settings as the lines of slurm.conf that make Slurm's own power saving do the same."""

from collections.abc import Sequence
from math import ceil

from joulebook.managers.protocol import PowerSaving

# Slurm marks a node DOWN and requeues its jobs once ResumeTimeout has passed, so a slow boot needs room.
_BOOT_ROOM = 2
_LEAST_RESUME_TIMEOUT_S = 60


def power_saving_lines(saving: PowerSaving) -> list[str]:
    lines = [
        f"SuspendTime={ceil(saving.idle_s)}",
        f"SuspendRate={saving.suspend_rate}",
        f"ResumeRate={saving.resume_rate}",
        f"ResumeTimeout={max(ceil(_BOOT_ROOM * saving.boot_s), _LEAST_RESUME_TIMEOUT_S)}",
    ]
    if saving.warm_nodes and saving.nodes:
        lines.append(f"SuspendExcNodes={_kept_idle(saving.nodes, saving.warm_nodes)}")
    elif saving.warm_nodes:
        lines.append(f"# With the nodes' names: SuspendExcNodes=NODES:{saving.warm_nodes}")
    return [*lines, "# Set SuspendProgram, ResumeProgram and SuspendTimeout too, and restart slurmctld."]


def _kept_idle(nodes: Sequence[str], reserve: int) -> str:
    """Slurm ends a counted set at any comma, even one in brackets, so the count goes on unbroken ranges."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    ranges = sorted(NodeSet(",".join(nodes), resolver=RESOLVER_NOGROUP).contiguous(), key=len, reverse=True)
    counted = []
    for hosts in ranges:
        if reserve > 0:
            counted.append(f"{hosts}:{min(reserve, len(hosts))}")
        reserve -= len(hosts)
    return ",".join(counted)
