"""[sensors.ipmi], which the sensor, the BMC's client and the node's power limit share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.collector.sensors.remote import Period, Timeout

TABLE = "sensors.ipmi"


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
