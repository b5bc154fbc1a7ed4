"""Reads each NVIDIA GPU and its MIG slices. Importing this loads the binding."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec.structs import replace

from joulebook.collector.sensors import readings
from joulebook.collector.sensors.protocol import GpuDevice, GpuProcess, GpuSlice, Readings, SensorUnavailableError
from joulebook.core.samples import GpuReading, MeterReading

_ACCESS_REMEDY = "Let the collector open /dev/nvidiactl and /dev/nvidia0, 1, ...: check its unit's DeviceAllow."
_REMEDIES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "If this node has an NVIDIA GPU, load the driver: modprobe nvidia.",
    pynvml.NVML_ERROR_NO_PERMISSION: _ACCESS_REMEDY,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was upgraded while loaded. Reload it, or reboot the node.",
}
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class Driver:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise SensorUnavailableError(f"NVML does not start: {error}", _REMEDIES.get(error.value)) from None
        self._count = ask(pynvml.nvmlDeviceGetCount) or 0
        self._gpus: dict[int, _Gpu] = {}
        self._open_missing()
        if not self._gpus:
            self.close()
            raise SensorUnavailableError("NVML lists no GPU that this process may open", _ACCESS_REMEDY)

    def read(self) -> Readings:
        self._open_missing()
        meters = tuple(gpu.meter() for gpu in self._gpus.values())
        states = tuple(gpu.state() for gpu in self._gpus.values())
        if not any(map(readings.has_value, meters)) and not any(map(_says_something, states)):
            raise SensorUnavailableError("no GPU answers NVML", "Look for a lost GPU with nvidia-smi and dmesg.")
        return Readings(meters=meters, gpus=states)

    def close(self) -> None:
        for gpu in self._gpus.values():
            gpu.mig.close()
        self._gpus = {}
        ask(pynvml.nvmlShutdown)

    def _open_missing(self) -> None:
        # The index serves only to open a device: it differs between NVML, CUDA and /dev, and inside a cgroup.
        for index in range(self._count):
            if index not in self._gpus:
                handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
                if handle is not None and (uuid := ask(pynvml.nvmlDeviceGetUUID, handle)):
                    self._gpus[index] = _Gpu(handle, uuid)


class _Gpu:
    def __init__(self, handle: Any, uuid: str) -> None:
        self._handle = handle
        self._uuid = uuid
        self._model = ask(pynvml.nvmlDeviceGetName, handle)
        self._minor = ask(pynvml.nvmlDeviceGetMinorNumber, handle)
        pci = ask(pynvml.nvmlDeviceGetPciInfo, handle)
        self._pci_bus_id = pci and readings.pci_address(pci.busId)
        self._has_counter = readings.counter_scope_is_known(self._model)
        self._blank = MeterReading(sensor="nvml", name=uuid, domain="gpu", priority=readings.GPU_DRIVER, device=uuid)
        self._sampled_until_us = time.time_ns() // 1000 - 1_000_000
        self._activity: dict[int, int] = {}
        self._activity_s = 0.0
        self.mig = _MigSlices(handle)

    def meter(self) -> MeterReading:
        if self._has_counter:
            blank = replace(self._blank, includes_cpu=readings.counter_includes_cpu(self._model))
            try:
                millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
            except pynvml.NVMLError as error:
                if error.value not in _ABSENT:
                    return blank  # The counter will span the gap.
                self._has_counter = False
            else:
                return replace(blank, energy_uj=readings.energy_uj(millijoules, 0.001))
        milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, self._handle)
        return replace(self._blank, power_mw=readings.power_mw((milliwatts or 0) / 1000))

    def state(self) -> GpuDevice:
        handle = self._handle
        slices: tuple[GpuSlice, ...] = ()
        if self.mig.enabled():
            slices, processes, utilization_percent = self.mig.read()
        else:
            rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
            processes, utilization_percent = self._processes(), None if rates is None else rates.gpu
        # The first version of this call counts what the driver reserves as used.
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or ask(
            pynvml.nvmlDeviceGetMemoryInfo, handle
        )
        reading = GpuReading(
            uuid=self._uuid,
            model=self._model,
            utilization_percent=utilization_percent,
            memory_used_bytes=memory and memory.used,
            memory_total_bytes=memory and memory.total,
            clock_mhz=ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            temperature_c=ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            power_limit_mw=ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
        )
        return GpuDevice(
            reading=reading, minor=self._minor, pci_bus_id=self._pci_bus_id, slices=slices, processes=processes
        )

    def _processes(self) -> tuple[GpuProcess, ...]:
        held_bytes = _running_processes(self._handle)
        activity = self._activity_percent() if held_bytes else None
        return tuple(
            GpuProcess(
                pid=pid, memory_used_bytes=size, activity_percent=None if activity is None else activity.get(pid, 0)
            )
            for pid, size in held_bytes.items()
        )

    def _activity_percent(self) -> dict[int, int] | None:
        """By pid, since the last call. The driver has samples of active processes only."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, self._sampled_until_us)
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return None
            # The driver may take a second to make its next sample, and until then silence is not idleness.
            return self._activity if time.monotonic() - self._activity_s < 1 else {}
        percents = defaultdict(list)
        for sample in samples:
            self._sampled_until_us = max(self._sampled_until_us, sample.timeStamp)
            if sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
        self._activity = {pid: round(sum(values) / len(values)) for pid, values in percents.items()}
        self._activity_s = time.monotonic()
        return self._activity


class _MigSlices:
    """The slices of a GPU in MIG mode. They have no power of their own, and NVML's utilisation does not cover them."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._samples: dict[int, Any] = {}  # the last performance sample of each GPU instance

    def enabled(self) -> bool:
        mode = ask(pynvml.nvmlDeviceGetMigMode, self._handle)
        return mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE

    def read(self) -> tuple[tuple[GpuSlice, ...], tuple[GpuProcess, ...], int | None]:
        """The slices, their processes, and the whole device's utilisation. Slices can change at any time."""
        slices: list[GpuSlice] = []
        processes: dict[int, GpuProcess] = {}
        busy_percent: dict[int | None, float | None] = {}
        device_percent = 0.0
        slots = ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) or 0
        for slot in range(slots):
            part = ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, slot)
            if part is None or not (uuid := ask(pynvml.nvmlDeviceGetUUID, part)):
                continue
            sizes = ask(pynvml.nvmlDeviceGetAttributes, part)
            share = (sizes.computeInstanceSliceCount if sizes else 1) / slots
            slices.append(GpuSlice(uuid=uuid, share_ppm=int(share * readings.WHOLE_DEVICE_PPM)))
            instance = ask(pynvml.nvmlDeviceGetGpuInstanceId, part)
            if instance not in busy_percent:
                busy_percent[instance] = None if instance is None else self._busy_percent(instance)
            busy = busy_percent[instance]
            device_percent += (busy or 0) * share
            held_bytes = _running_processes(part)
            for pid, size in held_bytes.items():
                activity = None if busy is None else round(busy * share / len(held_bytes))
                processes[pid] = GpuProcess(pid=pid, slice_uuid=uuid, activity_percent=activity, memory_used_bytes=size)
        if not slices:
            held_bytes = _running_processes(self._handle)
            processes = {pid: GpuProcess(pid=pid, memory_used_bytes=size) for pid, size in held_bytes.items()}
        for instance in self._samples.keys() - busy_percent.keys():
            ask(pynvml.nvmlGpmSampleFree, self._samples.pop(instance))
        known = slices and None not in busy_percent.values()
        return tuple(slices), tuple(processes.values()), round(device_percent) if known else None

    def close(self) -> None:
        while self._samples:
            ask(pynvml.nvmlGpmSampleFree, self._samples.popitem()[1])

    def _busy_percent(self, instance: int) -> float | None:
        """Since the last call, from the performance monitor (GPM) of Hopper and later GPUs."""
        now = ask(pynvml.nvmlGpmSampleAlloc)
        if now is None:
            return None
        if ask(pynvml.nvmlGpmMigSampleGet, self._handle, instance, now) is None:
            ask(pynvml.nvmlGpmSampleFree, now)
            return None
        before, self._samples[instance] = self._samples.get(instance), now
        if before is None:
            return None
        query = pynvml.c_nvmlGpmMetricsGet_t(
            version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=1, sample1=before, sample2=now
        )
        metric = query.metrics[0]
        metric.metricId = pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL
        answered = ask(pynvml.nvmlGpmMetricsGet, query) is not None and metric.nvmlReturn == pynvml.NVML_SUCCESS
        ask(pynvml.nvmlGpmSampleFree, before)
        return float(metric.value) if answered and 0 <= metric.value <= 100 else None


def ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """The answer, or None if it is unsupported, forbidden or lost."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _running_processes(handle: Any) -> dict[int, int | None]:
    """The bytes that each process holds, by pid."""
    held_bytes = {}
    for kind in ("Graphics", "Compute"):
        # The names without a version raise an error of another family where the driver is older than the binding.
        for version in ("v3", "v2"):
            listing = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
            if listing and (processes := ask(listing, handle)) is not None:
                held_bytes.update({process.pid: process.usedGpuMemory for process in processes})
                break
    return held_bytes


def _says_something(gpu: GpuDevice) -> bool:
    return bool(gpu.processes) or (gpu.reading.utilization_percent, gpu.reading.memory_used_bytes) != (None, None)
