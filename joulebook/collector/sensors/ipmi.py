"""The node's power from its BMC over IPMI, in band or over the LAN."""

from typing import TYPE_CHECKING

from joulebook.collector.sensors.ipmi_options import TABLE, Options
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.remote import PacedSensor, for_node, read_password
from joulebook.core.settings.tables import read_table

if TYPE_CHECKING:
    from joulebook.collector.sensors.ipmi_bmc import Bmc

# How firmware announces one: in SMBIOS and in ACPI.
_SIGNS_OF_A_BMC = ("firmware/dmi/entries/38-*", "bus/acpi/devices/IPI0001:*")
_DRIVER_REMEDY = f"Load the drivers: modprobe -a ipmi_si ipmi_devintf. Or set the BMC's host under [{TABLE}]."


class Ipmi(PacedSensor):
    def __init__(self, context: SensorContext) -> None:
        options = read_table(context.options, Options, TABLE)
        self._bmc = find_bmc(context, options)
        super().__init__(options.min_period_s)

    def _ask(self) -> Readings:
        return Readings(meters=self._bmc.read())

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
