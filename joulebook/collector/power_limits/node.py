"""Tells the watcher what this node can take, and keeps its devices at the limit that comes back."""

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from joulebook.collector.power_limits.devices import DOMAINS, Device, Setting
from joulebook.collector.sensors.protocol import SensorUnavailableError
from joulebook.collector.sensors.readings import sensor_context
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.power import Consumer, divide, wish_watts
from joulebook.core.samples import MeterDomain, MeterReading, Sample
from joulebook.core.settings import Settings
from joulebook.core.settings.collector import Kind
from joulebook.core.units import highest
from joulebook.core.wire import Instruction
from joulebook.core.wire.power import LIMIT_KIND, OFFER_HEADER, Lease, Offer
from joulebook.io.backoff import Seldom
from joulebook.io.files import replacing, sync_folder

log = logging.getLogger(__name__)

# A BMC's restart or a driver's reload can drop a limit, so even one that does not change is looked at this often.
CHECK_EVERY_S = 60.0
RETRY_S = 5.0
_ROUNDING_WATTS = 1.0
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


class Saved(Struct, frozen=True, kw_only=True):
    found: Setting
    own_watts: tuple[float, ...]  # What the device may show by joulebook's doing. Anything else is someone else's.
    fallback_watts: float | None  # this device's part


class SavedLimits:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._kinds: dict[Kind, dict[str, Saved]] = {}
        try:
            self._kinds = msgspec.json.decode(path.read_bytes(), type=dict[Kind, dict[str, Saved]])
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            # Going on would take joulebook's own limits for the site's.
            raise SettingsError(
                f"the saved power limits in {path} cannot be read: {error}. Check the devices' limits, then remove it."
            ) from None

    def kinds(self) -> list[Kind]:
        return list(self._kinds)

    def of(self, kind: Kind) -> dict[str, Saved]:
        return self._kinds.get(kind, {})

    def put(self, kind: Kind, name: str, saved: Saved | None) -> None:
        """It is durable when this returns."""
        with self._lock:
            devices = {key: one for key, one in (self.of(kind) | {name: saved}).items() if one}
            kinds = {key: some for key, some in (self._kinds | {kind: devices}).items() if some}
            if kinds != self._kinds:
                try:
                    self._write(kinds)
                except OSError as error:
                    raise JoulebookError(f"{self._path} cannot be written: {error.strerror}") from None
                self._kinds = kinds

    def _write(self, kinds: dict[Kind, dict[str, Saved]]) -> None:
        if kinds:
            with replacing(self._path, draft=self._path.with_suffix(".new"), mode=0o666) as stream:
                stream.write(msgspec.json.encode(kinds))
        else:
            self._path.unlink(missing_ok=True)
        sync_folder(self._path.parent)


class Order(Struct, frozen=True):
    watts: Mapping[str, float] = {}  # A device that is not named gets its own limit back.
    fallback_watts: Mapping[str, float] = {}
    until_s: float = -math.inf  # by the monotonic clock. A collector starts with a lease that has run out.
    node_watts: float | None = None  # the limit that was divided


class DeviceState(Struct, frozen=True):
    min_watts: float
    max_watts: float
    limit_watts: float | None = None  # joulebook's, as the device has taken it
    failures: int = 0  # in a row


class Keeper:
    def __init__(
        self, kind: Kind, open_devices: Callable[[], Sequence[Device]], saved: SavedLimits, fallback_watts: float | None
    ) -> None:
        self.kind = kind
        self.states: dict[str, DeviceState] = {}  # replaced whole, for other threads to read
        self.problem: str | None = None
        self.node_watts: float | None = None  # the last limit or fall-back of which every device has taken its part
        self.has_looked = threading.Event()
        self._open_devices, self._saved, self._fallback_watts = open_devices, saved, fallback_watts
        self._devices: Sequence[Device] = ()
        self._order = Order()
        self._checked_s: dict[str, float] = {}
        self._wake = threading.Event()
        self._stopping = False
        self._warnings = Seldom(600, most=20)
        self._thread = threading.Thread(target=self._keep, name=f"limits {kind}", daemon=True)
        self._thread.start()

    def order(self, order: Order) -> None:
        self._order = order
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def join(self, until_s: float) -> None:
        self._thread.join(max(until_s - time.monotonic(), 0))
        if self._thread.is_alive() and self._saved.of(self.kind):
            log.warning("%s does not answer, so its limit stays until the collector's next start", self.kind)

    def _keep(self) -> None:
        was_leased = False
        while True:
            self._wake.clear()
            is_last, order = self._stopping, self._order
            is_leased = not is_last and time.monotonic() < order.until_s
            if was_leased and not (is_leased or is_last) and self._saved.of(self.kind):
                log.warning("the lease on the %s limit has run out, with no word from the watcher", self.kind)
            was_leased = is_leased
            problems = self._turn(order if is_leased else None)
            self.problem = problems[0] if problems else None
            if not problems and is_leased:
                self.node_watts = order.node_watts
            elif not problems:
                self.node_watts = self._fallback_watts if self._saved.of(self.kind) else None
            self.has_looked.set()
            for problem in problems:
                if self._warnings.due(problem) or is_last:
                    log.warning("power limits through %s: %s", self.kind, problem)
            if is_last:
                for device in self._devices:
                    device.close()
                return
            left_s = order.until_s - time.monotonic() if is_leased else math.inf
            self._wake.wait(max(min(RETRY_S if problems else CHECK_EVERY_S, left_s), 0))

    def _turn(self, order: Order | None) -> list[str]:
        """What went wrong. Whatever that is, the other devices and the next turn go on."""
        try:
            self._devices = self._devices or self._open_devices()
        except Exception as error:
            return [_in_words(error)]
        problems = []
        for device in self._devices:
            try:
                self._bring(device, order)
            except Exception as error:
                problems.append(_in_words(error))
                if state := self.states.get(device.name):
                    self.states = self.states | {device.name: replace(state, failures=state.failures + 1)}
        if missing := self._saved.of(self.kind).keys() - {device.name for device in self._devices}:
            for name in missing if self._stopping else ():
                log.warning("%s is gone, and its saved limit is forgotten", name)
                with suppress(JoulebookError):
                    self._saved.put(self.kind, name, None)
        return problems

    def _bring(self, device: Device, order: Order | None) -> None:
        name, now_s = device.name, time.monotonic()
        saved, state = self._saved.of(self.kind).get(name), self.states.get(name)
        if order is not None:
            watts, fallback_watts = order.watts.get(name), order.fallback_watts.get(name)
        else:
            watts = fallback_watts = saved.fallback_watts if saved and self._fallback_watts else None
        is_due = now_s >= self._checked_s.get(name, -math.inf) + CHECK_EVERY_S
        if state and not state.failures and state.limit_watts == watts and not is_due:
            return
        current = device.read()
        is_ours = saved is not None and any(abs(current.watts - own) <= _ROUNDING_WATTS for own in saved.own_watts)
        found = saved.found if saved and is_ours else current
        if saved and not is_ours and current != saved.found:
            log.warning("someone else has set %s to %g W, which now counts as its own limit", name, current.watts)
        if watts is None:
            if is_ours:
                device.restore(found)
                log.info("%s has its own limit back", name)
            self._saved.put(self.kind, name, None)
        min_watts, max_watts = device.range_watts(found)
        if watts is not None:
            within_watts = min(max(watts, min_watts), max_watts)
            self._limit(device, within_watts, current, found, fallback_watts, is_ours)
        self._checked_s[name] = now_s
        self.states = self.states | {name: DeviceState(min_watts, max_watts, watts)}

    def _limit(
        self,
        device: Device,
        watts: float,
        current: Setting,
        found: Setting,
        fallback_watts: float | None,
        is_ours: bool,
    ) -> None:
        if is_ours and current.active and current.watts == watts:
            known = self._saved.of(self.kind)[device.name]
            self._saved.put(self.kind, device.name, replace(known, fallback_watts=fallback_watts))
            return
        saved = Saved(found=found, own_watts=(current.watts, watts), fallback_watts=fallback_watts)
        self._saved.put(self.kind, device.name, saved)
        device.limit(watts, found)
        if not is_ours:
            log.info("%s is limited to %g W", device.name, watts)
        if abs((shown_watts := device.read().watts) - watts) > _ROUNDING_WATTS:
            self._saved.put(self.kind, device.name, replace(saved, own_watts=(*saved.own_watts, shown_watts)))
            raise SensorUnavailableError(f"{device.name} shows {shown_watts:g} W, not the limit that it was given")


def _in_words(error: Exception) -> str:
    if isinstance(error, SensorUnavailableError) and error.remedy:
        return f"{error.reason}. {error.remedy}"
    return str(error) if isinstance(error, JoulebookError) else repr(error)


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
