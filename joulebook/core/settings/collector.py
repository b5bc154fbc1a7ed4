"""[collector]: how a node is sampled."""

from typing import Annotated

from msgspec import Meta, Struct

MIN_INTERVAL_S = 0.01
MAX_INTERVAL_S = 120.0
MAX_BATCH_S = 900.0
DEFAULT_BATCH_S = 60.0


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
