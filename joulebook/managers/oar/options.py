"""[managers.oar]: what the site calls its resources' properties, and how to act with OAR's rights."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table

Property = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]


class Options(Struct, frozen=True, kw_only=True):
    """What the site calls the properties of OAR's resources, and how to act with OAR's rights."""

    socket_property: Property = "cpu"  # The property that numbers a resource's socket.
    core_property: Property = "core"  # The property that numbers its core.
    gpu_property: Property = "gpu"  # The property that numbers its GPU.
    gpu_model_property: Property = "gpu_model"  # The property that names its GPU's model.
    memory_property: Property = "mem"  # The property that gives its node's memory.
    memory_unit: Literal["MiB", "GiB"] = "GiB"  # The unit of that memory.
    resource_level: Property = "core"  # What advice calls one resource. Use "thread" where resources are threads.
    short_names: bool = True  # Drops the domain from `network_address`, as a collector does from its host's name.
    # Words to put before `oarhold`, `oarresume` and `oardel`, such as `["sudo", "-n", "-u", "oar"]`.
    act_through: tuple[str, ...] = ()


def options_of(settings: Settings) -> Options:
    return read_table(settings.managers.get("oar", {}), Options, "managers.oar")


def cluster_name(settings: Settings) -> str:
    """OAR has no name for its cluster."""
    return settings.site.cluster or "oar"
