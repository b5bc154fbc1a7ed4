"""[limits]: which of its devices a node lets the watcher limit. It is read by that node's collector."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Kind = Literal["rapl", "nvml", "dcmi"]
Watts = Annotated[float, Meta(ge=1, le=65535)]  # DCMI has 16 bits for them

SAVED_FILE = "limits.json"  # in the spool's folder


class Limits(Struct, frozen=True, kw_only=True):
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
