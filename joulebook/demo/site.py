"""The invented site: its nodes, its accounts, its grid and its settings."""

import math
import random
from pathlib import Path
from typing import NamedTuple

from joulebook.core.accounts import Association
from joulebook.core.nodes import NodeInfo
from joulebook.core.units import DAY_S, GIB, HOUR_S
from joulebook.core.zones import utc_text

CLUSTER = "simulated"
BANNER = "This cluster is simulated. Its users, jobs, meter readings and carbon intensities are all invented."
ZONE = "Europe/London"
SILENT_NODE, SILENT_FOR_S = "cpu08", 9 * HOUR_S
UNMETERED_NODE = "mem01"
GPU_MODEL, GPU_IDLE_WATTS, GPU_MAX_WATTS, GPU_MEMORY_BYTES = "a100", 55, 400, 80 * GIB


class Partition(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    cores: int
    memory_gb: int
    idle_watts: int
    max_watts: int
    gpus: int = 0


PARTITIONS = {
    partition.name: partition
    for partition in (
        Partition("cpu", tuple(f"cpu{number:02}" for number in range(1, 9)), 64, 256, 190, 720),
        Partition("gpu", ("gpu01", "gpu02", "gpu03"), 32, 512, 260, 560, gpus=4),
        Partition("bigmem", (UNMETERED_NODE,), 32, 1024, 240, 520),
    )
}

# Each account's parent and coordinators. The coordinator of `science` oversees the four groups below it.
_ACCOUNTS = {
    "root": (None, ()),
    "science": ("root", ("okafor",)),
    "engineering": ("root", ()),
    "teaching": ("root", ()),
    "chemistry": ("science", ("marta",)),
    "climate": ("science", ()),
    "genomics": ("science", ()),
    "physics": ("science", ()),
    "fluids": ("engineering", ()),
    "vision": ("engineering", ("wei",)),
}

_SETTINGS = f"""\
# {BANNER}
[site]
cluster = "{CLUSTER}"
timezone = "{ZONE}"
pue = 1.25
[manager]
kind = "none"
[store]
db = "cluster.db"
[carbon]
file = "simulated-grid.csv"
[cost]
price_per_kwh = 0.24
currency = "GBP"
[power]
cap_watts = 12000
[mail]
settle_s = 0
[rules.cpu-underuse.partitions.gpu]
below = 0.1
[[rules.site-metric.limits]]
metric = "inlet_c"
statistic = "max"
above = 32
advice = "The node's intake ran hot, which slows it. Tell the help desk."
"""


def listed_nodes() -> list[NodeInfo]:
    return [node_info(name, partition) for partition in PARTITIONS.values() for name in partition.nodes]


def node_info(name: str, partition: Partition) -> NodeInfo:
    return NodeInfo(
        name,
        cluster=CLUSTER,
        cores=partition.cores,
        threads_per_core=1,
        sockets=2,
        memory_bytes=partition.memory_gb * GIB,
        cpu_model="simulated",
        gpus=partition.gpus,
        gpu_type=GPU_MODEL if partition.gpus else None,
        partitions=(partition.name,),
    )


def account_tree(accounts_of_users: dict[str, str]) -> list[Association]:
    return [
        Association(account=name, cluster=CLUSTER, parent=parent, shares=1, coordinators=coordinators)
        for name, (parent, coordinators) in _ACCOUNTS.items()
    ] + [Association(account=own, user=user, cluster=CLUSTER, shares=1) for user, own in accounts_of_users.items()]


def write_settings(folder: Path, since_s: int, until_s: int, silent_after_s: float) -> Path:
    """Writes the settings, with the grid's intensities beside them, and returns their path."""
    (folder / "simulated-grid.csv").write_text("time,intensity\n" + "".join(_grid_rows(since_s, until_s)))
    text = _SETTINGS + f"[watcher]\nsilent_after_s = {silent_after_s}\n" + "".join(map(_hardware, PARTITIONS.values()))
    path = folder / "config.toml"
    path.write_text(text, encoding="utf-8")
    return path


def _hardware(partition: Partition) -> str:
    text = f'[[hardware]]\nnodes = "{",".join(partition.nodes)}"\nembodied_kg = 1300\nlifetime_years = 6\n'
    text += f"idle_watts = {partition.idle_watts}\nmax_watts = {partition.max_watts}\n"
    if partition.gpus:
        text += f"gpu_idle_watts = {GPU_IDLE_WATTS}\ngpu_max_watts = {GPU_MAX_WATTS}\ngpu_embodied_kg = 150\n"
    return text


def _grid_rows(since_s: int, until_s: int) -> list[str]:
    """Dirtiest in the early evening, with windy spells of a few days."""
    noise = random.Random(0)
    rows = []
    for time_s in range(since_s // DAY_S * DAY_S, until_s + DAY_S, HOUR_S // 2):
        daily = math.cos(2 * math.pi * (time_s - 18 * HOUR_S) / DAY_S)
        wind = math.sin(2 * math.pi * (time_s - since_s) / (5.3 * DAY_S))
        rows.append(f"{utc_text(time_s)},{175 + 45 * daily + 65 * wind + noise.gauss(0, 4):.0f}\n")
    return rows
