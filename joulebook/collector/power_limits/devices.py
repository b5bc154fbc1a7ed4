"""What RAPL's packages, NVIDIA's GPUs and a BMC have in common."""

from typing import Protocol

from msgspec import Struct

from joulebook.core.samples import MeterDomain
from joulebook.core.settings.collector import Kind

DOMAINS: dict[Kind, MeterDomain] = {"rapl": "cpu", "nvml": "gpu", "dcmi": "node"}


class Setting(Struct, frozen=True, omit_defaults=True):
    """A device's limit, with all that it takes to put it back."""

    watts: float
    active: bool = True
    exception_action: int = 0
    correction_ms: int = 0
    sampling_s: int = 0


class Device(Protocol):
    """Its methods may block, and raise SensorUnavailableError."""

    name: str  # as its meter is named

    def read(self) -> Setting: ...

    def range_watts(self, found: Setting) -> tuple[float, float]:
        """It ends at the limit that was found in force, which is never exceeded."""

    def limit(self, watts: float, found: Setting) -> None: ...

    def restore(self, found: Setting) -> None: ...

    def check_access(self) -> None:
        """Raises if it is plain, without trying, that this process may not set a limit."""

    def close(self) -> None: ...
