"""Keeps the devices of one kind at their leased limits, on a thread of its own, and ends the lease on time."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from joulebook.collector.power_limits.devices import Device, Setting
from joulebook.collector.sensors.protocol import SensorUnavailableError
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.settings.collector import Kind
from joulebook.io.backoff import Seldom
from joulebook.io.files import replacing, sync_folder

log = logging.getLogger(__name__)

# A BMC's restart or a driver's reload can drop a limit, so even one that does not change is looked at this often.
CHECK_EVERY_S = 60.0
RETRY_S = 5.0
_ROUNDING_WATTS = 1.0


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
