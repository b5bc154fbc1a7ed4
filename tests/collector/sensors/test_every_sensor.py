import importlib
import subprocess
import sys

import msgspec
import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.plugins import load_plugin, plugin_names
from tests.support.needs import PROJECT
from tests.support.sensors import sensor

ON_A_BARE_NODE = """
import ctypes, pathlib, sys
from joulebook.collector.sensors import nvml
from joulebook.collector.sensors.protocol import SensorContext, SensorUnavailableError
from joulebook.core.plugins import load_plugin, plugin_names
nvml._LIBRARY = sys.argv[1] + "/absent.so"
for name in plugin_names("sensors"):
    try:
        load_plugin("sensors", name)(SensorContext(node="n1", sys_root=pathlib.Path(sys.argv[1], "sys")))
        print(name, "was found")
    except SensorUnavailableError:
        pass
print(sorted({"pynvml", "pyipmi", "http.client", "ssl"} & sys.modules.keys()))
"""


def test_a_bare_node_finds_nothing_and_loads_no_heavy_library(tmp_path):
    done = subprocess.run([sys.executable, "-c", ON_A_BARE_NODE, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"


@pytest.mark.parametrize("name", plugin_names("sensors"))
def test_an_unknown_setting_is_refused(name):
    with pytest.raises(SettingsError, match=rf"sensors\.{name}\.colour is not a setting"):
        sensor(name, colour="red")


@pytest.mark.parametrize("name", plugin_names("sensors"))
def test_each_sensor_and_setting_is_in_the_manual(name):
    manual = (PROJECT / "docs/collector.md").read_text()
    module = importlib.import_module(load_plugin("sensors", name).__module__)
    tables = [getattr(module, table) for table in ("Options", "Entry", "NamedMeter") if hasattr(module, table)]
    words = [name, *(field.name for table in tables for field in msgspec.structs.fields(table))]
    assert [word for word in words if f"`{word}`" not in manual and f".{word}]]" not in manual] == []
