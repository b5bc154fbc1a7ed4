"""Reads PDUs and facility meters over Redfish."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from joulebook.collector.sensors.protocol import SensorContext, SensorUnavailableError
from joulebook.collector.sensors.redfish import Redfish, dig, is_enabled, reading
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.settings import Settings
from joulebook.core.settings.power import MAX_WATTS, Meter
from joulebook.core.text import printable
from joulebook.io.backoff import Seldom
from joulebook.store.database import Database
from joulebook.store.power import save_meter_reading

log = logging.getLogger(__name__)

_AT_A_TIME = 32
_REPEAT_WARNING_S = 600


class RedfishMeter(Redfish):
    """Logs in and asks as a collector asks its BMC."""

    def __init__(self, level: str, url: str, meter: Meter, settings: Settings) -> None:
        self.level, self.url = level, url
        options = {"url": url, "username": meter.username, "verify_tls": meter.verify_tls, "timeout_s": meter.timeout_s}
        files = {"password_file": meter.password_file, "ca_file": meter.ca_file}
        paths = {key: str(settings.path(name)) for key, name in files.items() if name}
        try:
            super().__init__(SensorContext(node=level, options=options | paths))
        except JoulebookError as error:
            raise SettingsError(self.problem(error)) from None

    def watts(self) -> float:
        resource = self.resource(urlsplit(self.url).path)
        if (power_mw := reading(resource, "watts")) is not None:
            return power_mw / 1000
        # What is impossible for a node is not for a feed: it may carry megawatts, or be the spare and carry nothing.
        watts = (
            dig(resource, "Reading")
            if dig(resource, "ReadingType") == "Power"
            else dig(resource, "PowerWatts", "Reading")
        )
        if is_enabled(resource) and type(watts) in (int, float) and 0 <= watts <= MAX_WATTS:
            return float(watts)
        raise SensorUnavailableError(f"{self.url} has no reading of power", "Name a resource that has PowerWatts.")

    def problem(self, error: JoulebookError) -> str:
        text = f"{str(error).rstrip('.')}. {getattr(error, 'remedy', None) or ''}".strip()
        text = text.replace("under [sensors.redfish]", "in its `meters`").replace("sensors.redfish.", "")
        return printable(f"the meter of {self.level}: {text}")


class Meters:
    def __init__(self, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        """Asks nothing yet. Raises SettingsError for wrong settings."""
        self.polled = [
            RedfishMeter(name, meter.url, meter, settings)
            for name, level in settings.power.by_name().items()
            for meter in level.meters
            if meter.url
        ]
        self._clock = clock
        self._warnings = Seldom(_REPEAT_WARNING_S, most=20)

    def read(self, database: Database, stopping: Callable[[], bool] = bool) -> None:
        """Each reading is stored as it comes, so that a meter that hangs does not age the others'."""

        def read_one(meter: RedfishMeter) -> str | None:
            if stopping():
                return None
            try:
                watts, read_s = meter.watts(), self._clock()
            except JoulebookError as error:
                return meter.problem(error)
            database.write(lambda connection: save_meter_reading(connection, meter.level, meter.url, watts, read_s))
            return None

        with ThreadPoolExecutor(_AT_A_TIME, "meter") as pool:
            for meter, problem in zip(self.polled, pool.map(read_one, self.polled)):
                if problem and self._warnings.due(meter.url):
                    log.warning("%s", problem)
