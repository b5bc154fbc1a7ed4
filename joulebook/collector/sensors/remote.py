"""What the sensors that ask a BMC or a server have in common."""

import math
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.core.errors import SettingsError
from joulebook.io.http import CertificateError, HttpClient, HttpError, Reply
from joulebook.io.secrets import read_secret

Period = Annotated[float, Meta(ge=0, le=600)]
Timeout = Annotated[float, Meta(gt=0, le=120)]


class PacedSensor(ABC):
    """Keeps fast sampling from hammering a slow device."""

    def __init__(self, min_period_s: float) -> None:
        # With no slack, sampling at that very period would lose a round whenever one came a little early.
        self._period_s = 0.9 * min_period_s
        self._asked_s = -math.inf

    def read(self) -> Readings:
        """A failure starts no pause: the empty readings would hide it from the sampler, which backs off by itself."""
        now_s = time.monotonic()
        if now_s - self._asked_s < self._period_s:
            return Readings()
        readings = self._ask()
        self._asked_s = now_s
        return readings

    @abstractmethod
    def _ask(self) -> Readings: ...


def for_node(template: str, context: SensorContext) -> str:
    return template.replace("{node}", context.node)


def file_for_node(template: str | None, context: SensorContext) -> str | None:
    return template and str(context.settings_folder / Path(for_node(template, context)).expanduser())


def read_password(template: str | None, context: SensorContext, table: str) -> str:
    """A node that lacks the file loses this sensor only."""
    try:
        return "" if (path := file_for_node(template, context)) is None else read_secret(path)
    except SettingsError as error:
        raise SensorUnavailableError(str(error), f"Check password_file under [{table}], and its owner.") from None


def fetch(client: HttpClient, target: str, table: str) -> Reply:
    try:
        return client.get(target)
    except CertificateError as error:
        remedy = f"Set ca_file under [{table}] to the server's certificate or its issuer's, and use the name in it."
        raise SensorUnavailableError(str(error), remedy) from None
    except HttpError as error:
        raise SensorUnavailableError(str(error), f"Check url and timeout_s under [{table}].") from None
