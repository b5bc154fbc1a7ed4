"""The node's power or energy from its BMC over Redfish."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from joulebook.collector.sensors import readings, remote
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.core.errors import SettingsError
from joulebook.core.samples import MeterDomain, MeterReading
from joulebook.core.settings.tables import read_table
from joulebook.core.text import printable
from joulebook.core.units import J_PER_KWH
from joulebook.io.http import HttpClient, basic_authorization

Quantity = Literal["joules", "watts", "kwh"]

# Best first. Many BMCs count whole kilowatt-hours, and a node takes hours to use one.
_QUANTITIES: tuple[Quantity, ...] = ("joules", "watts", "kwh")

_METRICS = {"joules": "EnergyJoules", "watts": "PowerWatts", "kwh": "EnergykWh"}
_READING_TYPES = {"joules": "EnergyJoules", "watts": "Power", "kwh": "EnergykWh"}
_QUOTED_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_PART = re.compile(r"cpu|gpu|processor|memory|sub-?system|fan|storage|accelerator", re.IGNORECASE)
_MAX_MEMBERS = 256
_TABLE = "sensors.redfish"
_CHASSIS = "/redfish/v1/Chassis"
_NO_SUCH_RESOURCE = (400, 404, 405, 410, 501)
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
# Kinds of chassis that are a part of a node, or hold many nodes.
_NOT_A_NODE = ("Card", "Component", "Module", "StorageEnclosure", "Zone", "Rack", "RackGroup", "Row", "Pod")
# NVIDIA's boards show each part as a chassis. In each domain the first pattern with readings counts: they overlap.
_HGX_PARTS: tuple[tuple[MeterDomain, int, tuple[str, ...]], ...] = (
    ("cpu", readings.REDFISH_COMPONENT, (r"HGX_CPU_\d+",)),
    ("gpu", readings.REDFISH_GPU, (r"HGX_GPU_(SXM_)?\d+", r"HGX_Chassis_\d+")),
)


class Options(Struct, frozen=True, kw_only=True):
    """The node's power from its BMC, by Redfish. In `url`, `password_file`, `ca_file`, `chassis` and `resource`,
    `{node}` stands for the node's name.
    """

    # The BMC, such as `https://{node}-bmc`. Left out, the sensor is off. No proxy is used, no redirect or link to
    # another host or port is followed, and a reply may be 1 MiB.
    url: str | None = None
    username: str | None = None  # The login, which is refused over plain `http` except to the node itself.
    password_file: str | None = None  # Holds the password alone. White space around it is ignored.
    ca_file: str | None = None  # The certificates to trust for the BMC, in place of the system's.
    verify_tls: bool = True  # With `false` any certificate is accepted, so whoever answers gets the password.
    # The id of this node's chassis. It is found by itself, unless one BMC serves several nodes.
    chassis: str | None = None
    # The path of one `Power`, `EnvironmentMetrics` or sensor resource that covers the node. Left out, it is found.
    resource: str | None = None
    timeout_s: remote.Timeout = 10  # How long a request may take.
    min_period_s: remote.Period = 5  # The shortest time between readings, however fast the sampling is.

    def __post_init__(self) -> None:
        if (self.username is None) != (self.password_file is None):
            raise ValueError("username and password_file go together")
        if self.chassis is not None and self.resource is not None:
            raise ValueError("set chassis or resource, not both")


class _Source(Struct, frozen=True):
    path: str
    quantity: Quantity | None  # None until it has given a reading
    domain: MeterDomain = "node"
    priority: int = readings.REDFISH_NODE


class Redfish(remote.PacedSensor):
    def __init__(self, context: SensorContext) -> None:
        options = read_table(context.options, Options, _TABLE)
        if options.url is None:
            raise SensorUnavailableError(f"no url is set under [{_TABLE}]")
        headers = {"Accept": "application/json", "OData-Version": "4.0"}
        if options.password_file is not None:
            password = remote.read_password(options.password_file, context, _TABLE)
            headers["Authorization"] = basic_authorization(options.username, password)
        self._client = client = HttpClient(
            remote.for_node(options.url, context),
            headers=headers,
            timeout_s=options.timeout_s,
            ca_file=remote.file_for_node(options.ca_file, context),
            verify_tls=options.verify_tls,
        )
        if options.password_file is not None and client.scheme == "http" and not _LOOPBACK.fullmatch(client.host):
            raise SettingsError(f"{_TABLE}.url: http would send the password in the clear. Use https.")
        self._chassis = options.chassis and remote.for_node(options.chassis, context)
        self._sources = [_Source(remote.for_node(options.resource, context), None)] if options.resource else []
        super().__init__(options.min_period_s)

    def close(self) -> None:
        self._client.close()

    def _ask(self) -> Readings:
        self._sources = self._sources or self._discover()
        meters = tuple(self._read_source(index) for index in range(len(self._sources)))
        if not any(map(readings.has_value, meters)):
            raise SensorUnavailableError(f"{self._client.server}{meters[0].name} has no power or energy reading")
        return Readings(meters=meters)

    def _read_source(self, index: int) -> MeterReading:
        source = self._sources[index]
        resource = self.resource(source.path)
        if source.quantity is None and (found := _best([(source.path, resource)])):
            source = self._sources[index] = replace(source, quantity=found.quantity)
        value = None if source.quantity is None else reading(resource, source.quantity)
        return MeterReading(
            sensor="redfish",
            name=printable(source.path),
            domain=source.domain,
            priority=source.priority,
            power_mw=value if source.quantity == "watts" else None,
            energy_uj=None if source.quantity == "watts" else value,
        )

    def _discover(self) -> list[_Source]:
        paths = {path.rstrip("/").rpartition("/")[2]: path for path in self._members(_CHASSIS)}
        if self._chassis is None:
            sources = self._find_node(paths) or self._find_hgx_parts(paths)
        elif self._chassis in paths and (named := self._find_source(paths[self._chassis])):
            sources = [named]
        else:
            sources = []
        if not sources:
            where = "any chassis that is a node" if self._chassis is None else f"a chassis {self._chassis}"
            raise SensorUnavailableError(
                f"{self._client.server} has no power or energy reading for {where}. "
                f"It lists: {printable(', '.join(paths)) or 'no chassis'}",
                f"If you know where the reading is, set chassis or resource under [{_TABLE}].",
            )
        return sources

    def _find_node(self, paths: dict[str, str]) -> list[_Source]:
        found, with_system = {}, []
        for name, path in paths.items():
            if name.startswith("HGX_"):
                continue
            chassis = self.resource(path)
            if dig(chassis, "ChassisType") in _NOT_A_NODE:
                continue
            systems = len(_items(chassis, "Links", "ComputerSystems"))
            if systems == 1:
                with_system.append(name)
            if systems <= 1 and (source := self._find_source(path, chassis)):
                found[name] = source
        # A blade's BMC may also show the enclosure or the neighbours, whose power is not this node's.
        candidates = with_system or list(found)
        if len(candidates) > 1 and found:
            raise SensorUnavailableError(
                printable(
                    f"{self._client.server} has several chassis that could be this node: {', '.join(candidates)}"
                ),
                f"Set chassis under [{_TABLE}] to this node's.",
            )
        return [found[name] for name in candidates if name in found]

    def _find_hgx_parts(self, paths: dict[str, str]) -> list[_Source]:
        sources = []
        for domain, priority, patterns in _HGX_PARTS:
            for pattern in patterns:
                parts = [f"{path}/EnvironmentMetrics" for name, path in paths.items() if re.fullmatch(pattern, name)]
                if any(_best([(path, self.resource(path))]) for path in parts):
                    sources += [_Source(path, None, domain, priority) for path in parts]
                    break
        return sources

    def _find_source(self, path: str, chassis: Any = None) -> _Source | None:
        def link(name: str) -> str:
            return _link(dig(chassis, name)) or f"{path.rstrip('/')}/{name}"

        if source := _best((where, self.resource(where)) for where in (link("EnvironmentMetrics"), link("Power"))):
            return source
        sensors = ((where, self.resource(where)) for where in self._members(link("Sensors")))
        return _best((where, sensor) for where, sensor in sensors if dig(sensor, "PhysicalContext") == "Chassis")

    def _members(self, path: str) -> list[str]:
        members: list[str] = []
        page = self.resource(path)
        while (found := list(filter(None, map(_link, _items(page, "Members"))))) and len(members) < _MAX_MEMBERS:
            members += found
            more = dig(page, "Members@odata.nextLink")
            page = self.resource(more) if isinstance(more, str) else None
        return members[:_MAX_MEMBERS]

    def resource(self, path: str) -> Any:
        """Its JSON, or None if there is no such resource."""
        reply = remote.fetch(self._client, path, _TABLE)
        where = printable(self._client.server + path)
        if reply.status in _NO_SUCH_RESOURCE:
            return None
        if reply.status in (401, 403):
            raise SensorUnavailableError(
                f"{where} refuses the login (HTTP status {reply.status})",
                f"Check username and password_file under [{_TABLE}]. The role ReadOnly is enough.",
            )
        if reply.status != 200:
            raise SensorUnavailableError(f"{where} answers with HTTP status {reply.status}")
        try:
            return msgspec.json.decode(reply.body.decode("utf-8-sig", errors="replace"))
        except (msgspec.DecodeError, RecursionError):
            raise SensorUnavailableError(f"{where} does not answer in JSON", f"Check url under [{_TABLE}].") from None


def reading(resource: Any, quantity: Quantity) -> int | None:
    """In milliwatts for watts, and otherwise in microjoules."""
    if not is_enabled(resource):
        return None
    if dig(resource, "ReadingType") == _READING_TYPES[quantity]:
        value = dig(resource, "Reading")
    elif quantity == "watts" and dig(resource, "PowerControl") is not None:
        value = _consumed_watts(resource)
    else:
        value = dig(resource, _METRICS[quantity], "Reading")
    if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value):
        value = float(value)
    if quantity == "watts":
        return readings.power_mw(value)
    return readings.energy_uj(value, J_PER_KWH if quantity == "kwh" else 1) or None


def dig(resource: Any, *keys: str) -> Any:
    """None wherever a reply lacks the shape that it should have."""
    for key in keys:
        resource = resource.get(key) if isinstance(resource, dict) else None
    return resource


def _items(resource: Any, *keys: str) -> list[Any]:
    found = dig(resource, *keys)
    return found if isinstance(found, list) else []


def _consumed_watts(power: Any) -> Any:
    # After the server's own entry, Lenovo lists the CPUs and the memory, which are parts of it.
    for control in _items(power, "PowerControl"):
        if not _PART.search(f"{dig(control, 'PhysicalContext')} {dig(control, 'Name')}"):
            return dig(control, "PowerConsumedWatts") if is_enabled(control) else None
    return None


def is_enabled(resource: Any) -> bool:
    return dig(resource, "Status", "State") in (None, "Enabled")


def _best(resources: Iterable[tuple[str, Any]]) -> _Source | None:
    offers = [
        (rank, _Source(path, quantity))
        for path, resource in resources
        for rank, quantity in enumerate(_QUANTITIES)
        if reading(resource, quantity) is not None
    ]
    return min(offers, key=lambda offer: offer[0])[1] if offers else None


def _link(reference: Any) -> str | None:
    path = dig(reference, "@odata.id")
    return path if isinstance(path, str) else None
