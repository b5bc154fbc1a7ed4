"""[collector], [distribute] and [limits]: how a node is sampled, and which of its devices may be limited."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.units import DAY_S

MIN_INTERVAL_S = 0.01
MAX_INTERVAL_S = 120.0
MAX_BATCH_S = 900.0
DEFAULT_BATCH_S = 60.0
SAVED_FILE = "limits.json"  # in the spool's folder

_Seconds = Annotated[float, Meta(ge=0.1, le=DAY_S)]
Kind = Literal["rapl", "nvml", "dcmi"]
Watts = Annotated[float, Meta(ge=1, le=65535)]  # DCMI has 16 bits for them


class Collector(Struct, frozen=True, kw_only=True):
    """How a node is sampled. The flags of `joulebook collect` come before these."""

    node: str | None = None  # The node's name in the manager. Left out, it is the short host name.
    # The time between samples. It has an upper limit because a busy socket's RAPL counter can wrap in four minutes.
    interval_s: Annotated[float, Meta(ge=MIN_INTERVAL_S, le=MAX_INTERVAL_S)] = 10.0
    # The time between two writes or sends. Left out, it is 6 samples, or 60 s if that is less.
    batch_s: Annotated[float, Meta(gt=0, le=MAX_BATCH_S)] | None = None
    sys_root: str = "/sys"  # Where the node's `/sys` is, for a container or a copied tree.
    proc_root: str = "/proc"  # Where the node's `/proc` is.
    manager_user: str | None = None  # The user that Flux or OAR runs as, where that is not `flux` or `oar`.
    disabled_sensors: tuple[str, ...] = ()  # The names of sensors that are not to be used.
    # Serves the latest sample at this `[HOST:]PORT`, on loopback unless a host is given. The page names users and asks
    # for no login.
    prometheus_listen: str | None = None
    # The folder in which batches wait for the watcher, best on a local disk. Left out, it is
    # `~/.local/state/joulebook/spool-NODE`.
    spool: str | None = None
    # The spool's size. When it is full, refused batches are dropped, and then the oldest.
    spool_mib: Annotated[float, Meta(ge=0.01, le=2**20)] = 64.0

    def __post_init__(self) -> None:
        if self.node is not None and not (0 < len(self.node) <= 255 and self.node.isprintable()):
            raise ValueError("a node's name has 1 to 255 printable characters")
        if self.prometheus_listen is not None:
            listen_address(self.prometheus_listen)


def listen_address(text: str) -> tuple[str, int]:
    """The host and the port of `HOST:PORT`. A port alone is on loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError(f"{text!r} is not an address such as 9742, 0.0.0.0:9742 or [::1]:9742")
    return host.strip("[]") or "127.0.0.1", int(port)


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


class PowerLimits(Struct, frozen=True, kw_only=True):
    """Which of its devices a node lets the watcher limit. The node's own collector reads this table."""

    # The kinds that may be limited. With any, the node sends a batch every interval, whatever `batch_s` says.
    allow: tuple[Kind, ...] = ()
    # How long a limit lasts with no word from the watcher: at least 2 sampling intervals. Left out, it is 60, or 6
    # intervals if that is longer.
    lease_s: Annotated[float, Meta(gt=0, le=3600)] | None = None
    # The node's limit once a lease ends. It covers the whole node where DCMI is allowed, and otherwise the allowed
    # devices together. Left out, the devices get their old limits back.
    fallback_watts: Watts | None = None
    # A package's lowest limit as a share of its rated power, where it states none, as most do not.
    rapl_min_ratio: Annotated[float, Meta(ge=0.1, le=1)] = 0.4
    # The lowest limit that the BMC takes. "dcmi" needs it, as it cannot be asked for.
    dcmi_min_watts: Watts | None = None
    dcmi_max_watts: Watts | None = None  # The highest limit that the BMC takes. "dcmi" needs it too.
    # The time that the BMC gets to meet a limit. Left out, it is the BMC's own, else 6000.
    dcmi_correction_ms: Annotated[int, Meta(ge=1, le=2**32 - 1)] | None = None
    # The time over which the BMC averages power. Left out, it is the BMC's own, else 5.
    dcmi_sampling_s: Annotated[int, Meta(ge=1, le=65535)] | None = None

    def __post_init__(self) -> None:
        if "dcmi" in self.allow:
            if self.dcmi_min_watts is None or self.dcmi_max_watts is None:
                raise ValueError(
                    "dcmi needs dcmi_min_watts and dcmi_max_watts: the range that the BMC's own page shows"
                )
            if self.dcmi_min_watts >= self.dcmi_max_watts:
                raise ValueError("dcmi_min_watts must be below dcmi_max_watts")
