"""The whole node's limit, held by its BMC."""

import logging
import struct
from contextlib import suppress

from msgspec.structs import replace

from joulebook.collector.power_limits.devices import Setting
from joulebook.collector.sensors.ipmi import find_bmc
from joulebook.collector.sensors.ipmi_options import TABLE, Options
from joulebook.collector.sensors.protocol import SensorContext, SensorUnavailableError
from joulebook.core.settings.collector import PowerLimits
from joulebook.core.settings.tables import read_table

log = logging.getLogger(__name__)

_GROUP_EXTENSION, _DCMI = 0x2C, 0xDC
_GET, _SET, _ACTIVATE = 0x03, 0x04, 0x05
_LIMIT = struct.Struct("<BHI2xH")  # exception action, watts, correction time, sampling period
_NOT_ACTIVE = 0x80
# What a BMC does when it cannot hold the limit. 0x01 is power-off, and a vendor's own 0x02 to 0x10 may be too.
_NO_ACTION, _LOG_EVENT = 0x00, 0x11
_DEFAULT_CORRECTION_MS, _DEFAULT_SAMPLING_S = 6000, 5
_REMEDIES = {
    0x84: "Correct dcmi_min_watts and dcmi_max_watts under [limits].",
    0x85: "Set dcmi_correction_ms under [limits] to a time that the BMC takes.",
    0x89: "Set dcmi_sampling_s under [limits] to a period that the BMC takes.",
    0xD4: f"Give the user under [{TABLE}] the operator's privilege on the BMC.",
}


class Chassis:
    name = "dcmi"

    def __init__(self, context: SensorContext, table: PowerLimits) -> None:
        options = read_table(context.options, Options, TABLE)
        self._bmc = find_bmc(
            context, replace(options, privilege="operator") if options.privilege == "user" else options
        )
        self._table = table

    def read(self) -> Setting:
        # Sent raw, because the reply that says "not active" still holds the limit, and pyipmi would drop it.
        reply = self._send("tell its power limit", _GET, bytes(2), _NOT_ACTIVE)
        if len(reply) < 4 + _LIMIT.size:
            if reply[0] == _NOT_ACTIVE:
                return Setting(0, active=False)
            raise SensorUnavailableError("the BMC's power limit is cut short")
        action, watts, correction_ms, sampling_s = _LIMIT.unpack_from(reply, 4)
        return Setting(watts, reply[0] == 0, action, correction_ms, sampling_s)

    def range_watts(self, found: Setting) -> tuple[float, float]:
        max_watts = self._table.dcmi_max_watts or found.watts
        if found.active and found.watts:
            max_watts = min(max_watts, found.watts)
        return min(self._table.dcmi_min_watts or max_watts, max_watts), max_watts

    def limit(self, watts: float, found: Setting) -> None:
        correction_ms = self._table.dcmi_correction_ms or found.correction_ms or _DEFAULT_CORRECTION_MS
        sampling_s = self._table.dcmi_sampling_s or found.sampling_s or _DEFAULT_SAMPLING_S
        self._set(Setting(watts, True, found.exception_action, correction_ms, sampling_s))
        self._activate(True)

    def restore(self, found: Setting) -> None:
        if found.active and found.watts:
            self._set(found)
            self._activate(True)
        else:
            self._activate(False)
            with suppress(SensorUnavailableError):  # A limit that was never set reads as values that no BMC takes.
                self._set(found)
        if found.exception_action not in (_NO_ACTION, _LOG_EVENT):
            log.warning("the BMC's exception action was %#04x, and is left at logging an event", found.exception_action)

    def check_access(self) -> None:
        """A session that opens has the privilege."""

    def close(self) -> None:
        self._bmc.close()

    def _set(self, setting: Setting) -> None:
        action = _NO_ACTION if setting.exception_action == _NO_ACTION else _LOG_EVENT
        limit = _LIMIT.pack(action, int(setting.watts), setting.correction_ms, setting.sampling_s)
        self._send(f"take a limit of {setting.watts:.0f} W", _SET, bytes(3) + limit)

    def _activate(self, active: bool) -> None:
        self._send(f"{'' if active else 'de'}activate its power limit", _ACTIVATE, bytes([active, 0, 0]))

    def _send(self, purpose: str, command: int, data: bytes, also_good: int = 0) -> bytes:
        reply = self._bmc.send(_GROUP_EXTENSION, bytes([command, _DCMI]) + data)
        if not reply or reply[0] not in (0, also_good):
            code = f"code {reply[0]:#x}" if reply else "an empty reply"
            raise SensorUnavailableError(
                f"the BMC does not {purpose} ({code})", _REMEDIES.get(reply[0] if reply else 0)
            )
        return reply
