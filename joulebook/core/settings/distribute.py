"""[distribute]: sampling through short jobs."""

from typing import Annotated

from msgspec import Meta, Struct

from joulebook.core.units import DAY_S

_Seconds = Annotated[float, Meta(ge=0.1, le=DAY_S)]


class Distribute(Struct, frozen=True, kw_only=True):
    """How `joulebook distribute` samples a Slurm cluster through short jobs, which it calls visits."""

    at_once: Annotated[int, Meta(ge=1, le=1000)] = 4  # How many nodes are visited at a time.
    visit_s: _Seconds = 900.0  # How long a visit samples. Its job's time limit is a minute more.
    wait_s: _Seconds = 120.0  # How long a visit's job may wait to start before it is cancelled.
    tries: Annotated[int, Meta(ge=1, le=100)] = 3  # How often a node is tried in one round.
    poll_s: _Seconds = 10.0  # The time between looks at the queue.
    pause_s: _Seconds = 60.0  # The pause between rounds.
    memory_mib: Annotated[int, Meta(ge=32, le=65536)] = 200  # The memory that a visit's job asks for.
    nodes: str | None = None  # A host list of the only nodes to visit. Left out, all busy ones are visited.
    partitions: tuple[str, ...] = ()  # The only partitions to use. Left out, any of yours may be used.
    accounts: tuple[str, ...] = ()  # The only accounts to use. Left out, any of yours may be used.
    qos: tuple[str, ...] = ()  # The only QOS to use. Left out, any of yours may be used.
    # What starts joulebook on a node, such as `["/opt/joulebook/bin/joulebook"]`. Left out, it is this Python.
    command: tuple[str, ...] = ()
    sbatch_flags: tuple[str, ...] = ()  # Flags that are added to each submission.
