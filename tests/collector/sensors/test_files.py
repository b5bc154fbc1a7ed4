import os

import pytest

from joulebook.core.errors import SettingsError
from tests.support.sensors import joules, put, refusal, sensor, watts


def test_a_metric_needs_only_a_name_and_a_path(tmp_path):
    put(tmp_path / "class/thermal", n1=-2500)
    files = sensor("files", tmp_path, name="inlet_c", path="/sys/class/thermal/{node}", scale=0.001)
    assert files.read().metrics == (("inlet_c", -2.5),)
    put(tmp_path / "class/thermal", n1=0)
    assert files.read().metrics == (("inlet_c", 0),)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_is_not_utf_8_says_so(tmp_path, encoding):
    (tmp_path / "f").write_text("3 °C", encoding)
    assert "is not UTF-8 text" in refusal("files", tmp_path, name="inlet_c", path="f").reason


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_pattern_picks_the_number_however_the_file_was_saved(tmp_path, encoding, newline):
    (tmp_path / "f").write_text("flow: 12.5\n" + "x: 3 °C\n" * 2000 + "last: 7\n", encoding, newline=newline)
    entries = [{"name": name, "path": "f", "pattern": rf"^{name}: (\S+)$"} for name in ("flow", "last")]
    assert sensor("files", tmp_path, metrics=entries).read().metrics == (("flow", 12.5), ("last", 7))


def test_a_file_can_be_a_meter(tmp_path):
    put(tmp_path, pdu="0.412 kW", counter=1500)
    power = {"name": "pdu", "path": "pdu", "scale": 1000, "meter": "power", "domain": "node"}
    energy = {"name": "wh", "path": "counter", "scale": 3600, "meter": "energy", "domain": "cpu", "wraps_at": 65536}
    files = sensor("files", tmp_path, metrics=[power, energy])
    readings = files.read()
    assert (watts(readings)["node"], joules(readings)["cpu"]) == (412, 5_400_000)
    assert readings.meters[1].wraps_at_uj == 65536 * 3600 * 10**6
    put(tmp_path, pdu=0)
    assert watts(files.read())["node"] is None


@pytest.mark.parametrize("text", ["", "n/a", "nan", "1e999", "1,5", "1 500", "12\n13", "0x1f", "9" * 300_000], ids=len)
def test_what_is_not_one_number_is_left_out_with_one_warning(tmp_path, caplog, text):
    put(tmp_path, good=1, bad=text)
    files = sensor("files", tmp_path, metrics=[{"name": name, "path": name} for name in ("good", "bad")])
    assert files.read().metrics == files.read().metrics == (("good", 1),)
    assert len(caplog.records) == 1


def test_a_stale_file_a_missing_one_and_a_silent_pipe_give_nothing(tmp_path):
    os.utime(put(tmp_path, old=5) / "old", (0, 0))
    os.mkfifo(tmp_path / "pipe")
    assert "over 60 s ago" in refusal("files", tmp_path, name="x", path="old", max_age_s=60).reason
    assert "No such file" in refusal("files", tmp_path, name="x", path="gone").reason
    assert "one number" in refusal("files", tmp_path, name="x", path="pipe").reason


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"pattern": "("}, "regular expression"),
        ({"pattern": "(a)(b)"}, "one group"),
        ({"meter": "power"}, "domain"),
        ({"name": 'a"b'}, "name"),
        ({"name": "y"}, "twice"),
        ({"scael": 2}, "Did you mean scale"),
    ],
)
def test_wrong_settings_are_named(wrong, message):
    with pytest.raises(SettingsError, match=message):
        sensor("files", metrics=[{"name": "y", "path": "y"}, {"name": "x", "path": "x"} | wrong])
