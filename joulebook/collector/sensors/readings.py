"""What the sensors share: their context, the units of a sample, and which sensor counts where two overlap.

What a device reports becomes None where it cannot be a reading.

The order follows three rules: a counter misses nothing between samples, so it beats a power reading; a fine, fresh
reading beats a coarse or relayed one; and a meter that names its GPU beats one that cannot.
"""

import re

from msgspec import Struct

from joulebook.collector.sensors.protocol import SensorContext
from joulebook.core.samples import MeterReading
from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table

MAX_WHOLE = 2**63 - 1
# No node draws this much. Devices say "unknown" with numbers such as 0xFFFF.
MAX_WATTS = 65_000

WHOLE_DEVICE_PPM = 1_000_000

# Which sensor counts where several cover one domain or one GPU. The highest wins, and the others fill its gaps.
# The site declared it for this very machine.
SITE = 100

# The whole node.
CRAY_NODE = 90  # the vendor's own counter, sampled at 10 Hz
HWMON_NODE_COUNTER = 80
REDFISH_NODE = 70  # runs only where a site set it up
IPMI_DCMI = 60  # whole watts
HWMON_NODE_POWER = 50  # usually the BMC's figure again, averaged by the firmware
IPMI_SDR = 40  # one byte, so in steps of several watts
RAPL_PSYS = 10  # what it covers is up to the board's maker

# CPUs and memory.
CRAY_COMPONENT = 80  # measured on the board, where RAPL may be the processor's estimate
RAPL = 70
HWMON_COMPONENT = 50
REDFISH_COMPONENT = 20

# GPUs.
GPU_DRIVER = 90  # NVML and amdgpu
DCGM = 60  # NVML's figures, as old as the exporter's last collection
CRAY_GPU = 50  # by slot, with no UUID
HWMON_MODULE = 30  # the CPU must be subtracted, and there is no UUID
REDFISH_GPU = 20


def power_mw(watts: object) -> int | None:
    """Hardware that is on draws something, so 0 W is a meter's way to say that it does not know."""
    if isinstance(watts, bool) or not isinstance(watts, int | float) or not 0 < watts < MAX_WATTS:
        return None
    return round(watts * 1000) or None


def energy_uj(amount: object, joules_each: float = 1) -> int | None:
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        return None
    microjoules = amount * round(joules_each * 1_000_000)
    return round(microjoules) if 0 <= microjoules <= MAX_WHOLE else None


def has_value(reading: MeterReading) -> bool:
    return reading.energy_uj is not None or reading.power_mw is not None


def pci_address(text: str) -> str:
    """As the kernel writes it: NVIDIA's 00000000:3B:00.0 is 0000:3b:00.0."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}"


def counter_includes_cpu(model: str | None) -> bool:
    """A Grace Hopper's counter is the whole module's. Its power reading is the GPU's alone."""
    return "GH200" in (model or "")


def counter_scope_is_known(model: str | None) -> bool:
    """Two Blackwell GPUs can share one Grace, so a module-wide counter could count it twice. Their power is used."""
    return not re.search(r"\bGB\d", model or "")


def sensor_context(name: str, settings: Settings, node: str) -> SensorContext:
    return SensorContext(
        node=node,
        sys_root=settings.path(settings.collector.sys_root),
        settings_folder=settings.path("."),
        options=settings.sensors.get(name, {}),
    )


def refuse_options(context: SensorContext, name: str) -> None:
    """For a sensor that has none."""
    read_table(context.options, Struct, f"sensors.{name}")
