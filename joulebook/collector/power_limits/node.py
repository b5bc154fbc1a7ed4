"""Tells the watcher what this node can take, and divides the limit that comes back among its devices."""

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from joulebook.collector.power_limits.devices import DOMAINS, Device
from joulebook.collector.power_limits.keeper import Keeper, Order, SavedLimits
from joulebook.collector.sensors.readings import sensor_context
from joulebook.core.errors import SettingsError
from joulebook.core.power import Consumer, divide, wish_watts
from joulebook.core.samples import MeterDomain, MeterReading, Sample
from joulebook.core.settings import Settings
from joulebook.core.settings.collector import Kind
from joulebook.core.units import highest
from joulebook.core.wire import Instruction
from joulebook.core.wire.power import LIMIT_KIND, OFFER_HEADER, Lease, Offer
from joulebook.io.backoff import Seldom

log = logging.getLogger(__name__)

_OPENING_WAIT_S = 1.0
_CLOSING_WAIT_S = 10.0  # within the unit's TimeoutStopSec
_FAILURES_BORNE = 2  # A device that goes on failing is counted at what it draws.
# A reading lags a raised limit, so it is held against the lowest of this many rounds.
_LAGGING_ROUNDS = 3
_REST_STEP = 0.15  # The BMC lags the devices too, so what it reads beyond them is followed slowly.
_MAX_PROBLEM_CHARACTERS = 150  # Escaped, they still fit in an offer.
# A slow sensor misses rounds, and its last reading stands for this many.
_STANDS_ROUNDS = 3
_STANDS_AT_LEAST_MS = 15_000

_Meter = tuple[MeterDomain, int, str, str]  # with its priority, sensor and name


def lease_s(settings: Settings) -> float:
    interval_s, chosen_s = settings.collector.interval_s, settings.limits.lease_s
    if chosen_s is not None and chosen_s < 2 * interval_s:
        raise SettingsError(f"lease_s under [limits] must be at least two sampling intervals, {2 * interval_s:g} s.")
    return chosen_s or max(6 * interval_s, 60)


class NodeLimits:
    """No method waits for a device, except at the start and the end."""

    def __init__(self, settings: Settings, node: str, saved_file: Path) -> None:
        self._table, self._interval_s, self._lease_s = settings.limits, settings.collector.interval_s, lease_s(settings)
        saved, allowed = SavedLimits(saved_file), self._table.allow
        fallbacks = dict.fromkeys(allowed, self._table.fallback_watts)
        self._every_keeper = [
            Keeper(kind, partial(open_devices, kind, settings, node), saved, fallbacks.get(kind))
            for kind in dict.fromkeys([*allowed, *saved.kinds()])
        ]
        self._keepers = [keeper for keeper in self._every_keeper if keeper.kind in allowed]
        self._lock = threading.Lock()
        self._draws = _Draws(self._interval_s)
        self._past_limits: deque[dict[str, float]] = deque(maxlen=_LAGGING_ROUNDS)
        self._rest_watts: float | None = None
        self._given: dict[str, float] = {}
        self._closing_s = math.inf
        self._warnings = Seldom(600)
        until_s = time.monotonic() + _OPENING_WAIT_S
        for keeper in self._every_keeper:
            keeper.has_looked.wait(max(until_s - time.monotonic(), 0))

    def observe(self, sample: Sample) -> None:
        with self._lock:
            self._draws.add(sample)
            states = [item for keeper in self._keepers for item in keeper.states.items()]
            self._past_limits.append({name: one.limit_watts for name, one in states if one.limit_watts is not None})
            parts, fixed_watts, _ = self._consumers()
            node_watts, watts = self._draws.node_watts(), [one.watts for one in parts]
            if node_watts is not None and None not in watts:
                rest_watts = max(node_watts - fixed_watts - sum(filter(None, watts)), 0)
                if self._rest_watts is not None and self._past_limits[-1]:
                    rest_watts = self._rest_watts + _REST_STEP * (rest_watts - self._rest_watts)
                self._rest_watts = rest_watts

    def headers(self) -> dict[str, str]:
        return {OFFER_HEADER: json.dumps(msgspec.to_builtins(self.offer()))} if self._keepers else {}

    def offer(self) -> Offer:
        with self._lock:
            parts, fixed_watts, chassis = self._consumers()
            wishes = [wish_watts(one) for one in parts]
            # An idle device draws less than its lowest limit, and the difference is free for others.
            min_watts = fixed_watts + sum(min(one.min_watts, wish) for one, wish in zip(parts, wishes))
            max_watts, wished_watts = fixed_watts + sum(one.max_watts for one in parts), fixed_watts + sum(wishes)
            domains = tuple(DOMAINS[one.kind] for one in self._keepers if one.states and one.kind != "dcmi")
            if chassis:
                rest_watts, has_parts = self._rest_watts or 0, parts and self._rest_watts is not None
                wished_watts = max(wish_watts(chassis), rest_watts + wished_watts if has_parts else 0)
                min_watts = min(chassis.min_watts, rest_watts + min_watts) if has_parts else chassis.min_watts
                domains, max_watts = ("node",), chassis.max_watts
            problem = next((f"{one.kind}: {one.problem}" for one in self._keepers if one.problem), None)
            return Offer(
                domains=domains if parts or chassis else (),
                min_watts=round(min(min_watts, max_watts), 1),
                max_watts=round(max_watts, 1),
                wish_watts=round(min(wished_watts, max_watts), 1),
                interval_s=self._interval_s,
                limit_watts=self._taken_watts(),
                problem=problem and problem[:_MAX_PROBLEM_CHARACTERS],
            )

    def heed(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            if instruction.kind == LIMIT_KIND:
                try:
                    self._lease(msgspec.convert(instruction.arguments, Lease).watts)
                except msgspec.ValidationError as error:
                    if self._warnings.due():
                        log.warning("a power limit from the watcher is passed over: %s", error)

    def stop(self) -> None:
        self._closing_s = min(self._closing_s, time.monotonic() + _CLOSING_WAIT_S)
        for keeper in self._every_keeper:
            keeper.stop()

    def close(self) -> None:
        self.stop()
        for keeper in self._every_keeper:
            keeper.join(self._closing_s)

    def _lease(self, watts: float | None) -> None:
        with self._lock:
            fallback_watts, fallbacks = self._table.fallback_watts, {}
            self._given = {} if watts is None else self._given | self._divide(watts)
            if watts is not None and fallback_watts is not None:
                fallbacks = self._divide(fallback_watts, by_range=True)
            order = Order(self._given, fallbacks, time.monotonic() + self._lease_s, watts)
            for keeper in self._keepers:
                keeper.order(order)

    def _divide(self, watts: float, *, by_range: bool = False) -> dict[str, float]:
        """A fall-back goes `by_range`, since it must hold whatever the load comes to be."""
        parts, fixed_watts, chassis = self._consumers(with_failing=by_range)
        if by_range:
            parts, fixed_watts = [replace(one, watts=None, limit_watts=None) for one in parts], 0
        if chassis is None:
            return divide(watts - fixed_watts, parts)
        # Until the rest of the node is known, the BMC alone holds the limit.
        left_watts = math.inf if self._rest_watts is None else watts - self._rest_watts - fixed_watts
        return divide(left_watts, parts) | {chassis.name: min(max(int(watts), chassis.min_watts), chassis.max_watts)}

    def _consumers(self, *, with_failing: bool = False) -> tuple[list[Consumer], float, Consumer | None]:
        """The packages and GPUs that take limits, what the others of their kinds draw, and the BMC."""
        parts, fixed_watts, chassis = [], 0.0, None
        for keeper in self._keepers:
            states = keeper.states
            drawn = self._draws.watts(DOMAINS[keeper.kind], keeper.kind) if states else {}
            for name, state in states.items():
                if state.failures > _FAILURES_BORNE and not with_failing:
                    continue
                past = [limits[name] for limits in self._past_limits if name in limits]
                consumer = Consumer(
                    name=name,
                    watts=self._draws.node_watts() if keeper.kind == "dcmi" else drawn.pop(name, None),
                    min_watts=state.min_watts,
                    max_watts=state.max_watts,
                    limit_watts=state.limit_watts,
                )
                if state.limit_watts is not None:
                    lagging = replace(consumer, limit_watts=min([state.limit_watts, *past]))
                    consumer = consumer if with_failing else replace(consumer, wish_watts=wish_watts(lagging))
                if keeper.kind == "dcmi":
                    chassis = consumer
                else:
                    parts.append(consumer)
            fixed_watts += sum(drawn.values())
        return parts, fixed_watts, chassis

    def _taken_watts(self) -> float | None:
        """The node's limit as far as all its devices have taken it: the highest that any kind still holds."""
        watts = [keeper.node_watts for keeper in self._keepers if keeper.states]
        return None if None in watts else highest(watts)


class _Draws:
    def __init__(self, interval_s: float) -> None:
        self._stands_ms = max(_STANDS_ROUNDS * interval_s * 1000, _STANDS_AT_LEAST_MS)
        self._counts: dict[_Meter, tuple[int, int]] = {}
        self._watts: dict[_Meter, tuple[int, float]] = {}

    def add(self, sample: Sample) -> None:
        now_ms = sample.uptime_ms
        self._watts = {key: one for key, one in self._watts.items() if now_ms - one[0] <= self._stands_ms}
        for meter in sample.meters:
            key = meter.domain, meter.priority, meter.sensor, meter.name
            if (watts := self._read(key, meter, now_ms)) is not None:
                self._watts[key] = now_ms, watts

    def watts(self, domain: MeterDomain, sensor: str) -> dict[str, float]:
        return {key[3]: watts for key, (_, watts) in self._watts.items() if (key[0], key[2]) == (domain, sensor)}

    def node_watts(self) -> float | None:
        best = max((key[1:3] for key in self._watts if key[0] == "node"), default=None)
        return None if best is None else sum(self.watts("node", best[1]).values())

    def _read(self, key: _Meter, meter: MeterReading, now_ms: int) -> float | None:
        if meter.energy_uj is None:
            return None if meter.power_mw is None else meter.power_mw / 1000
        before_ms, before_uj = self._counts.get(key, (now_ms, 0))
        self._counts[key] = now_ms, meter.energy_uj
        used_uj = meter.energy_uj - before_uj
        used_uj += (meter.wraps_at_uj or 0) if used_uj < 0 else 0
        return used_uj / (now_ms - before_ms) / 1000 if used_uj >= 0 and now_ms > before_ms else None


def open_devices(kind: Kind, settings: Settings, node: str) -> Sequence[Device]:
    """Raises SensorUnavailableError where there are none. Each kind's library is loaded only when it is named."""
    if kind == "rapl":
        from joulebook.collector.power_limits.rapl import packages

        return packages(settings.path(settings.collector.sys_root), settings.limits)
    if kind == "nvml":
        from joulebook.collector.power_limits.nvml import gpus

        return gpus()
    from joulebook.collector.power_limits.dcmi import Chassis

    return [Chassis(sensor_context("ipmi", settings, node), settings.limits)]
