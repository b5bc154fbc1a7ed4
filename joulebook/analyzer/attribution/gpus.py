"""A node's GPUs in one slot: who held each, how busy it was, and what it would draw if it cannot be read."""

import math
from collections.abc import Sequence

from msgspec import Struct

from joulebook.analyzer.attribution.columns import column_sum, product
from joulebook.analyzer.attribution.holdings import DeviceHold, JobColumns
from joulebook.analyzer.attribution.meters import Energies, Metered
from joulebook.analyzer.attribution.sharing import Claim, Sharing
from joulebook.analyzer.attribution.slots import Slot
from joulebook.analyzer.attribution.timeline import Timeline
from joulebook.analyzer.node_model import TYPICAL_GPU_USE
from joulebook.core.samples import GPU

Utilizations = Sequence[float | None]


class Device(Struct, gc=False):
    """One GPU, or all those that have no name together."""

    count: int
    metered_mj: Energies | None
    utilization: Utilizations
    holders: list[JobColumns]
    holds: list[DeviceHold]
    uuid: str | None = None

    def sharing(self) -> Sharing:
        held = self._held()
        claims = [self._claim(hold, held) for hold in self.holds]
        claimed = column_sum([claim.use for claim in claims], len(held))
        # The driver samples processes and devices apart, so a difference is outside work only where there is room.
        system_use = [
            max(busy - used, 0.0) if busy and share < 0.999 else 0.0
            for busy, used, share in zip(self.utilization, claimed, held)
        ]
        return Sharing(claims, system_use)

    def loads(self) -> list[float]:
        """Its utilisation, with a typical one wherever it is held and that is unknown."""
        return [
            TYPICAL_GPU_USE * min(share, 1) if busy is None else busy
            for busy, share in zip(self.utilization, self._held())
        ]

    def busy_shares(self, hold: DeviceHold) -> list[float | None]:
        """How much of its part of the device a holder kept busy."""
        activity = hold.activity or [None] * len(hold.share)
        return [
            min(own / share, 1.0) if own is not None and 0 < share < 0.999 else own if busy is None else busy
            for share, own, busy in zip(hold.share, activity, self.utilization)
        ]

    def _held(self) -> Sequence[float]:
        return column_sum([hold.share for hold in self.holds], len(self.utilization))

    def _claim(self, hold: DeviceHold, held: Sequence[float]) -> Claim:
        activity = hold.activity or [None] * len(held)
        use = [
            0.0 if not share else own if own is not None else share / total * (1.0 if busy is None else busy)
            for share, total, own, busy in zip(hold.share, held, activity, self.utilization)
        ]
        busy_shares = self.busy_shares(hold)
        known = any(busy is not None and share for busy, share in zip(busy_shares, hold.share))
        return Claim(hold.share, use, [1.0 if busy is None else busy for busy in busy_shares] if known else None)


def gpu_utilizations(timeline: Timeline) -> dict[str, Utilizations]:
    """Each device's utilisation over each interval, as the sample at its end gives it."""
    samples = len(timeline.times_ms)
    return {
        trace.name[0]: [
            percent and min(percent / 100, 1.0)
            for percent in trace.between("utilization_percent", 1, samples) or [None] * (samples - 1)
        ]
        for trace in timeline.traces(GPU)
    }


def devices_within(
    slot: Slot,
    metered: Metered,
    utilizations: dict[str, Utilizations],
    holdings: list[JobColumns],
    installed: int | None,
) -> list[Device]:
    unknown = [None] * len(slot)
    devices = {
        uuid: Device(
            1,
            metered.gpus.get(uuid),
            slot.levels(utilizations[uuid], 0, None) if uuid in utilizations else unknown,
            [holding for holding in holdings if uuid in holding.devices],
            [holding.devices[uuid] for holding in holdings if uuid in holding.devices],
            uuid,
        )
        for uuid in sorted({*metered.gpus, *utilizations, *(uuid for holding in holdings for uuid in holding.devices)})
    }
    found = list(devices.values())
    loose = [(holding, holding.unnamed_gpus) for holding in holdings if holding.unnamed_gpus]
    most_held = math.ceil(max(column_sum([counts for _, counts in loose], len(slot))) - 1e-6)
    if (more := max(installed or 0, metered.unnamed_gpu_count, most_held) - len(found)) > 0:
        found.append(Device(more, None, unknown, [], []))
    if metered.unnamed_gpus is not None:
        _divide_evenly(metered.unnamed_gpus, found)
    if loose:
        _hold_free_devices(loose, found, len(slot))
    return found


def _divide_evenly(energy_mj: Energies, devices: list[Device]) -> None:
    whole, before = sum(device.count for device in devices), 0
    for device in devices:
        after = before + device.count
        device.metered_mj = [mj and mj * after // whole - mj * before // whole for mj in energy_mj]
        before = after


def _hold_free_devices(loose: list[tuple[JobColumns, Sequence[float]]], devices: list[Device], pieces: int) -> None:
    """A job that holds GPUs, with nothing to say which, holds an even part of those that nobody is known to hold."""
    free = [[max(1 - share, 0.0) for share in column_sum([hold.share for hold in d.holds], pieces)] for d in devices]
    free_count = column_sum([[part * d.count for part in parts] for d, parts in zip(devices, free)], pieces)
    for holding, counts in loose:
        taken = [count / total if total else 0.0 for count, total in zip(counts, free_count)]
        for device, parts in zip(devices, free):
            if any(share := product(taken, parts)):
                device.holders.append(holding)
                device.holds.append(DeviceHold(share, None))
