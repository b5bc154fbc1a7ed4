"""Talks to a BMC: DCMI's power reading, else the sensors of its data repository (SDR). Importing this loads pyipmi."""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import pyipmi
import pyipmi.interfaces
from pyipmi.errors import CompletionCodeError

from joulebook.collector.sensors.ipmi_options import TABLE, Options
from joulebook.collector.sensors.protocol import SensorUnavailableError
from joulebook.collector.sensors.readings import IPMI_DCMI, IPMI_SDR, SITE, has_value, power_mw
from joulebook.core.samples import MeterReading
from joulebook.core.text import printable

# At the debug level, pyipmi logs the password when it closes a session.
logging.getLogger("pyipmi").setLevel(logging.WARNING)

Result = TypeVar("Result")

MAX_SDR_RECORDS = 4096

_BMC_ADDRESS = 0x20
_SYSTEM_POWER_STATISTICS = 1
_MEASURING = 0x40
_WATTS = 6
# Names are compared in lower case, with letters and digits only.
_TOTAL = re.compile(
    r"(total|sys|system|node|platform)(input)?(power|pwr)|(pwr|power|pw)(consumption|meter)|systemlevel"
)
_SUPPLY_INPUT = re.compile(r"psu?(\d+)(inputpower|inputpwr|powerin|pwrin|pin)")


class Bmc:
    def __init__(self, address: str, password: str, options: Options) -> None:
        self._address = address
        self._password = password
        self._options = options
        self._connection: Any = None
        self._dcmi_has_worked = False
        self._watt_sensors: dict[str, Any] | None = None

    def read(self) -> tuple[MeterReading, ...]:
        return self._in_session(self._read)

    def send(self, network_function: int, request: bytes) -> bytes:
        """The request begins with the command, and the reply with the completion code."""
        return self._in_session(lambda: bytes(self._connection.send_raw(0, network_function, request)))

    def _in_session(self, work: Callable[[], Result]) -> Result:
        retry = self._connection is not None  # A BMC drops idle sessions, and all of them when it restarts.
        while True:
            try:
                if self._connection is None:
                    self._connect()
                return work()
            except SensorUnavailableError:
                raise
            except Exception as error:  # pyipmi's errors share no base, and a garbled reply can raise any other.
                self.close(say_goodbye=not retry)
                if not retry:
                    raise self._explain(error) from None
                retry = False

    def close(self, *, say_goodbye: bool = True) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            if say_goodbye:  # A BMC has few sessions to give.
                with contextlib.suppress(Exception):
                    connection.session.close()
            connection.interface.close()

    def _connect(self) -> None:
        options = self._options
        if options.host is None:
            interface = pyipmi.interfaces.create_interface("ipmidev", port=self._address, timeout=options.timeout_s)
        else:
            interface = pyipmi.interfaces.create_interface(
                "rmcpplus", keep_alive_interval=0, max_retries=1, cipher_suite=options.cipher_suite
            )
        self._connection = connection = pyipmi.create_connection(interface)
        connection.target = pyipmi.Target(_BMC_ADDRESS)
        interface.open()
        if options.host is not None:
            interface.set_timeout(options.timeout_s)
            connection.session.set_session_type_rmcp(self._address, options.port)
            connection.session.set_auth_type_user(options.username, self._password)
            connection.session.set_priv_level(options.privilege)
            connection.session.establish()

    def _read(self) -> tuple[MeterReading, ...]:
        if self._options.sdr_sensors:
            return self._read_sdr()
        try:
            return (self._read_dcmi(),)
        except SensorUnavailableError as dcmi:
            if self._dcmi_has_worked:  # A passing fault is a gap, not a reason to change meters.
                raise
            try:
                return self._read_sdr()
            except SensorUnavailableError as sdr:
                raise SensorUnavailableError(f"{dcmi.reason}, and {sdr.reason}", dcmi.remedy or sdr.remedy) from None

    def _read_dcmi(self) -> MeterReading:
        try:
            reply = self._connection.get_power_reading(_SYSTEM_POWER_STATISTICS)
        except CompletionCodeError as error:
            raise SensorUnavailableError(f"the BMC refuses DCMI's power reading (code {error.cc:#x})") from None
        milliwatts = power_mw(reply.current_power)
        if milliwatts is None:
            raise SensorUnavailableError(f"DCMI gives {reply.current_power} W, which is no reading")
        if not (reply.reading_state & _MEASURING or self._options.ignore_dcmi_state):
            raise SensorUnavailableError(
                f"DCMI gives {reply.current_power} W but says that it is not measuring",
                f"If that figure follows the node's load, set ignore_dcmi_state = true under [{TABLE}].",
            )
        self._dcmi_has_worked = True
        return MeterReading(sensor="ipmi", name="dcmi", domain="node", priority=IPMI_DCMI, power_mw=milliwatts)

    def _read_sdr(self) -> tuple[MeterReading, ...]:
        if self._watt_sensors is None:
            self._watt_sensors = self._find_watt_sensors()
        sensors = self._watt_sensors
        names = list(dict.fromkeys(self._options.sdr_sensors)) or node_sensors(list(sensors))
        if not sensors:
            raise SensorUnavailableError("the BMC lists no sensor in watts")
        if not names or not sensors.keys() >= set(names):
            raise SensorUnavailableError(
                f"the BMC's sensors in watts are: {', '.join(sensors)}",
                f"Name those that add up to the node's power in sdr_sensors under [{TABLE}].",
            )
        readings = tuple(
            MeterReading(
                sensor="ipmi",
                name=name,
                domain="node",
                priority=SITE if self._options.sdr_sensors else IPMI_SDR,
                power_mw=power_mw(self._read_watts(sensors[name])),
            )
            for name in names
        )
        if not any(map(has_value, readings)):
            raise SensorUnavailableError(f"the BMC's sensor {names[0]} has no reading")
        return readings

    def _find_watt_sensors(self) -> dict[str, Any]:
        try:
            return {
                printable(record.device_id_string.strip("\0 ")): record
                for record in itertools.islice(self._connection.sdr_repository_entries(), MAX_SDR_RECORDS)
                if isinstance(record, pyipmi.sdr.SdrFullSensorRecord)
                and record.units_2 == _WATTS
                and record.owner_id == _BMC_ADDRESS
            }
        except CompletionCodeError as error:
            raise SensorUnavailableError(f"the BMC does not list its sensors (code {error.cc:#x})") from None

    def _read_watts(self, record: Any) -> float | None:
        try:
            reply = self._connection.send_message_by_name(
                "GetSensorReading", sensor_number=record.number, lun=record.owner_lun
            )
        except CompletionCodeError:
            return None
        # Despite pyipmi's name for it, this bit is set while the sensor is being scanned.
        if reply.config.initial_update_in_progress or not reply.config.sensor_scanning_disabled:
            return None
        return float(record.convert_sensor_raw_to_value(reply.sensor_reading))

    def _explain(self, error: Exception) -> SensorUnavailableError:
        reason = printable(f"the BMC at {self._address} cannot be read: {str(error) or type(error).__name__}")
        if self._options.host is not None:
            remedy = f"Check host, username, password_file and privilege under [{TABLE}], and that IPMI over LAN is on."
        elif isinstance(error, PermissionError):
            remedy = "Run the collector as root, with the device in its unit's DeviceAllow. Keep it closed to users."
        else:
            remedy = "See whether the BMC answers: ipmitool dcmi power reading."
        return SensorUnavailableError(reason, remedy)


def node_sensors(names: list[str]) -> list[str]:
    """The one total, else each power supply's input. Other sensors in watts are parts of these."""
    plain = {name: re.sub(r"[^a-z0-9]", "", name.lower()) for name in names}
    totals = [name for name in names if _TOTAL.fullmatch(plain[name])]
    supplies = {found[1]: name for name in names if (found := _SUPPLY_INPUT.fullmatch(plain[name]))}
    return totals[:1] or list(supplies.values())
