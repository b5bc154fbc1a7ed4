"""NVIDIA GPUs, through the driver's management library."""

from pathlib import Path

from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.readings import refuse_options

_LIBRARY = "libnvidia-ml.so.1"


class Nvml:
    def __init__(self, context: SensorContext) -> None:
        refuse_options(context, "nvml")
        _check_library(context.sys_root)
        # The binding takes over 3 MiB, which a node without the driver is spared.
        from joulebook.collector.sensors.nvml_devices import Driver

        self._driver = Driver()

    def read(self) -> Readings:
        return self._driver.read()

    def close(self) -> None:
        self._driver.close()


def _check_library(sys_root: Path) -> None:
    import ctypes

    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        if not (sys_root / "module/nvidia").exists():
            raise SensorUnavailableError("NVIDIA's driver is not installed") from None
        raise SensorUnavailableError(
            f"NVIDIA's driver is loaded, but its library {_LIBRARY} is not found",
            "Install the driver's user-space libraries, or add their folder to LD_LIBRARY_PATH. "
            "Or read a DCGM exporter instead: set url under [sensors.dcgm].",
        ) from None
