"""Each NVIDIA GPU's power management limit. Importing this loads the binding."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from joulebook.collector.power_limits.devices import Setting
from joulebook.collector.sensors.nvml_devices import ask
from joulebook.collector.sensors.protocol import SensorUnavailableError

_REMEDY = "Run the collector as root, with CAP_SYS_ADMIN from the drop-in joulebook-collector-limits.conf."


def gpus() -> list["Gpu"]:
    # NVML counts its users. This one never leaves, since a driver that is unloaded forgets its limits.
    _call("NVML does not start", pynvml.nvmlInit)
    handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(ask(pynvml.nvmlDeviceGetCount) or 0)]
    found = [Gpu(uuid, one) for one in handles if one is not None and (uuid := ask(pynvml.nvmlDeviceGetUUID, one))]
    if not found:
        raise SensorUnavailableError("NVML lists no GPU that this process may open")
    return found


class Gpu:
    def __init__(self, uuid: str, handle: Any) -> None:
        self.name: str = uuid
        self._handle = handle

    def read(self) -> Setting:
        # Not the enforced limit, which also reflects what a BMC has asked for.
        return Setting(self._ask("tells no power limit", pynvml.nvmlDeviceGetPowerManagementLimit) / 1000)

    def range_watts(self, found: Setting) -> tuple[float, float]:
        min_mw, max_mw = self._ask("tells no range of limits", pynvml.nvmlDeviceGetPowerManagementLimitConstraints)
        return min(min_mw / 1000, found.watts), min(max_mw / 1000, found.watts)

    def limit(self, watts: float, found: Setting) -> None:
        self._ask("takes no limit", pynvml.nvmlDeviceSetPowerManagementLimit, round(watts * 1000))

    def restore(self, found: Setting) -> None:
        self.limit(found.watts, found)

    def check_access(self) -> None:
        if os.geteuid() != 0:
            raise SensorUnavailableError("only root may set a GPU's limit", _REMEDY)

    def close(self) -> None:
        pass

    def _ask(self, failure: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return _call(f"{self.name} {failure}", function, self._handle, *arguments)


def _call(failure: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        remedy = _REMEDY if error.value == pynvml.NVML_ERROR_NO_PERMISSION else None
        raise SensorUnavailableError(f"{failure}: {error}", remedy) from None
