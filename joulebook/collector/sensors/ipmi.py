"""The node's power from its BMC over IPMI, in band or over the LAN."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.remote import Pace, Period, Timeout, for_node, read_password
from joulebook.core.settings.tables import read_table

if TYPE_CHECKING:
    from joulebook.collector.sensors.ipmi_bmc import Bmc

TABLE = "sensors.ipmi"

# How firmware announces one: in SMBIOS and in ACPI.
_SIGNS_OF_A_BMC = ("firmware/dmi/entries/38-*", "bus/acpi/devices/IPI0001:*")
_DRIVER_REMEDY = f"Load the drivers: modprobe -a ipmi_si ipmi_devintf. Or set the BMC's host under [{TABLE}]."


class Options(Struct, frozen=True, kw_only=True):
    """The node's power from its BMC, by IPMI. In `host` and `password_file`, `{node}` stands for the node's name."""

    # The BMC, over the LAN and IPv4. It needs `username` and `password_file`. Left out, it is asked in band.
    host: Annotated[str, Meta(min_length=1)] | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] = 623  # The BMC's port.
    username: str | None = None  # The login at the BMC.
    password_file: str | None = None  # Holds the password alone. White space around it is ignored.
    # The level to ask for. Raise it if the BMC wants more.
    privilege: Literal["user", "operator", "administrator"] = "user"
    cipher_suite: Literal[3, 17] | None = None  # The cipher suite. Left out, 17 is tried, and then 3.
    device: str | None = None  # The device for in band. Left out, it is `dev/ipmi0` beside `sys_root`.
    sdr_sensors: tuple[str, ...] = ()  # Sensors in watts that add up to the node, to use in place of DCMI.
    ignore_dcmi_state: bool = False  # Believes a BMC that gives watts while it says that it is not measuring.
    timeout_s: Timeout = 2  # How long a request may take.
    min_period_s: Period = 5  # The shortest time between readings, however fast the sampling is.

    def __post_init__(self) -> None:
        if len({self.host is None, self.username is None, self.password_file is None}) > 1:
            raise ValueError("IPMI over the LAN needs all of host, username and password_file")
        if self.host is not None and self.device is not None:
            raise ValueError("set host for the LAN or device for in band, not both")


class Ipmi:
    def __init__(self, context: SensorContext) -> None:
        options = read_table(context.options, Options, TABLE)
        self._bmc = find_bmc(context, options)
        self._pace = Pace(options.min_period_s)

    def read(self) -> Readings:
        return self._pace.read(lambda: Readings(meters=self._bmc.read()))

    def close(self) -> None:
        self._bmc.close()


def find_bmc(context: SensorContext, options: Options) -> "Bmc":
    if options.host is not None:
        address = for_node(options.host, context)
    else:
        device = context.sys_root.parent / (options.device or "dev/ipmi0")
        if not device.exists():
            has_bmc = options.device or any(any(context.sys_root.glob(sign)) for sign in _SIGNS_OF_A_BMC)
            raise SensorUnavailableError(
                f"{device} does not exist, and no host is set under [{TABLE}]", _DRIVER_REMEDY if has_bmc else None
            )
        address = str(device)
    password = read_password(options.password_file, context, TABLE)
    try:
        from joulebook.collector.sensors.ipmi_bmc import Bmc
    except ImportError:
        raise SensorUnavailableError("python-ipmi is not installed", "pip install 'joulebook[ipmi]'") from None
    return Bmc(address, password, options)
