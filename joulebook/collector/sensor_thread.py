"""Runs one sensor on a thread of its own, so that nothing it does can hold up the collector."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from msgspec import Struct

from joulebook.collector.sensors.protocol import Readings, Sensor, SensorUnavailableError
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.text import printable
from joulebook.io.backoff import backoff_s

log = logging.getLogger(__name__)

# A single bad read costs a single reading. After this many in a row, the sensor is built anew, ever more rarely.
_FAILURES_BEFORE_BACKOFF = 3
_MAX_BACKOFF_S = 120.0
_ABSENT_RETRY_S = 300.0
_SILENT_AFTER_S = 30.0
_NOTHING_NEW = Readings()


class SensorState(Struct, frozen=True, kw_only=True):
    name: str
    working: bool
    reason: str | None = None  # why it is not working
    remedy: str | None = None  # None where the node simply lacks the hardware
    readings: Readings | None = None  # the latest


class SensorThread:
    """One caller asks for readings and takes them. The thread exists only while the sensor does."""

    def __init__(self, name: str, build: Callable[[], Sensor], interval_s: float) -> None:
        self.name = name
        self.settings_error: SettingsError | None = None  # from the first attempt only
        self.latest: Readings | None = None  # kept through failures
        self.read_s = 0.0  # how long the latest read took
        self._build = build
        self._interval_s = interval_s
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._requests: SimpleQueue[bool] = SimpleQueue()  # False ends the thread
        self._thread: threading.Thread | None = None
        self._untaken: Readings | None = None
        self._failure: SensorUnavailableError | None = None
        self._failures = 0
        self._has_warned = False
        self._asked_s = 0.0
        self._retry_s = 0.0

    def ask(self, now_s: float) -> bool:
        """Starts a read, unless one is under way or the sensor is waiting for its next try."""
        if not self._idle.is_set():
            if now_s - self._asked_s > _SILENT_AFTER_S:
                self._failure = self._silence()
                self._warn_once(self._failure)
            return False
        if now_s < self._retry_s:
            return False
        self._asked_s = now_s
        self._idle.clear()
        self._requests.put(True)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=f"sensor {self.name}", daemon=True)
            self._thread.start()
        return True

    def wait(self, until_s: float) -> None:
        self._idle.wait(max(0.0, until_s - time.monotonic()))

    def busy_for_s(self, now_s: float) -> float:
        return 0.0 if self._idle.is_set() else now_s - self._asked_s

    def take(self) -> Readings | None:
        """The newest reading that no sample holds yet."""
        with self._lock:
            readings, self._untaken = self._untaken, None
        return readings

    def state(self) -> SensorState:
        failure = self._failure or (self._silence() if self.latest is None else None)
        if failure is None:
            return SensorState(name=self.name, working=True, readings=self.latest)
        return SensorState(name=self.name, working=False, reason=failure.reason, remedy=failure.remedy)

    def stop(self) -> None:
        self._retry_s = float("inf")
        self._requests.put(False)

    def join(self, until_s: float) -> None:
        """Lets an idle sensor close its device. One that is stuck in a read is left behind."""
        thread = self._thread
        if thread is not None and self._idle.is_set():
            thread.join(max(0.0, until_s - time.monotonic()))

    def _serve(self) -> None:
        sensor: Sensor | None = None
        while self._requests.get():
            try:
                if sensor is None:
                    sensor = self._build()
                started_s = time.monotonic()
                self._succeed(sensor.read(), started_s)
            except Exception as error:  # A site's plug-in, or a vendor's library, can fail in any way.
                self._fail(error, is_built=sensor is not None)
                if sensor is None or self._failures >= _FAILURES_BEFORE_BACKOFF:
                    _close(sensor)
                    self._thread = None
                    self._idle.set()
                    return
            self._idle.set()
        _close(sensor)

    def _succeed(self, readings: Readings, started_s: float) -> None:
        if not isinstance(readings, Readings):
            raise TypeError(f"read() returned {type(readings).__name__}, not Readings")
        if readings == _NOTHING_NEW and self.latest is not None and self._failure is None:
            return  # A network sensor between two polls. Its devices are still there, and it is as slow as it was.
        self.read_s = time.monotonic() - started_s
        if self._has_warned and self._failures >= _FAILURES_BEFORE_BACKOFF:
            log.info("the sensor %s works again", self.name)
            self._has_warned = False
        self._failure, self._failures = None, 0
        with self._lock:
            self._untaken = self.latest = readings

    def _fail(self, error: Exception, *, is_built: bool) -> None:
        is_first_attempt = self.latest is None and not self._failures
        if isinstance(error, SensorUnavailableError):
            failure = error
        else:
            reason = str(error) if isinstance(error, JoulebookError) else f"it failed with {error!r}"
            failure = SensorUnavailableError(reason, "Correct this, or list it in [collector] disabled_sensors.")
        # A copy, because the traceback would keep the failed sensor alive.
        self._failure = SensorUnavailableError(failure.reason, failure.remedy)
        self._failures += 1
        if isinstance(error, SettingsError) and is_first_attempt:
            self.settings_error = error
        elif not is_built and self.latest is None and failure.remedy is None:
            self._retry_s = time.monotonic() + _ABSENT_RETRY_S
        else:
            self._warn_once(failure)
            if (doublings := self._failures - _FAILURES_BEFORE_BACKOFF) >= 0:
                self._retry_s = time.monotonic() + backoff_s(doublings + 1, self._interval_s, _MAX_BACKOFF_S)

    def _silence(self) -> SensorUnavailableError:
        waited_s = time.monotonic() - self._asked_s
        return SensorUnavailableError(f"it has not answered for {waited_s:.0f} s", "Check the device and its driver.")

    def _warn_once(self, failure: SensorUnavailableError) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = f"{failure.reason.rstrip('.')}. {failure.remedy or ''}".rstrip()
            log.warning("no readings from the sensor %s: %s", self.name, printable(text))


def _close(sensor: Sensor | None) -> None:
    if sensor is not None:
        with suppress(Exception):  # It is being given up anyway.
            sensor.close()
