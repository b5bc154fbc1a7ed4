import ctypes
import os
import signal
import struct

import pytest
from pyipmi.interfaces import ipmidev

from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.core.errors import SettingsError
from joulebook.core.plugins import load_plugin
from tests.support.bmc import CELSIUS, WATTS, dcmi_bmc, free_port, sdr_bmc
from tests.support.sensors import put, refusal, secret_file, sensor, watts

MEASURING = 0x40


@pytest.fixture
def lan(tmp_path):
    login = {"username": "admin", "password_file": secret_file(tmp_path / "password")}
    return {"host": "127.0.0.1", "port": free_port(), "min_period_s": 0, "timeout_s": 5, **login}


@pytest.fixture
def bmc(tmp_path, lan):
    with dcmi_bmc(lan["port"], put(tmp_path, power=f"448 {MEASURING}") / "power") as process:
        yield process


def read_once(**options):
    ipmi = sensor("ipmi", **options)
    try:
        return ipmi.read()
    finally:
        ipmi.close()


def test_dcmi_follows_the_bmc_and_what_is_unavailable_is_a_gap(bmc, lan, tmp_path):
    ipmi = load_plugin("sensors", "ipmi")(SensorContext(node="1", options=lan | {"host": "127.0.0.{node}"}))
    assert watts(ipmi.read()) == {"node": 448}
    for unavailable in ("0 0", f"0 {MEASURING}", "105 0", f"65535 {MEASURING}", f"{-0xC1} 0"):
        put(tmp_path, power=unavailable)
        with pytest.raises(SensorUnavailableError):
            ipmi.read()
    put(tmp_path, power=f"1320 {MEASURING}")
    assert watts(ipmi.read()) == {"node": 1320}
    ipmi.close()


def test_a_site_can_believe_a_bmc_that_says_it_is_not_measuring(bmc, lan, tmp_path):
    put(tmp_path, power="319 0")
    assert "ignore_dcmi_state" in refusal("ipmi", **lan).remedy
    assert watts(read_once(ignore_dcmi_state=True, **lan)) == {"node": 319}
    put(tmp_path, power="0 0")
    assert "0 W" in refusal("ipmi", ignore_dcmi_state=True, **lan).reason


def test_a_wrong_password_is_reported_and_not_shown(bmc, lan, tmp_path, caplog):
    caplog.set_level("DEBUG")
    assert watts(read_once(**lan)) == {"node": 448}
    secret_file(tmp_path / "password", "mistyped")
    error = refusal("ipmi", **lan)
    assert "password_file" in error.remedy
    assert "mistyped" not in error.reason + caplog.text
    assert "test-only" not in caplog.text


def test_a_hung_bmc_times_out(bmc, lan):
    bmc.send_signal(signal.SIGSTOP)
    assert "no response" in refusal("ipmi", **lan | {"timeout_s": 0.1}).reason


def test_a_restarted_bmc_is_logged_in_to_again(lan, tmp_path):
    ipmi = sensor("ipmi", **lan | {"timeout_s": 1})
    for value in (448, 252):
        with dcmi_bmc(lan["port"], put(tmp_path, power=f"{value} {MEASURING}") / "power"):
            assert watts(ipmi.read()) == {"node": value}
    ipmi.close()


def test_fast_sampling_does_not_reach_the_bmc(bmc, lan):
    ipmi = sensor("ipmi", **lan | {"min_period_s": 600})
    assert (watts(ipmi.read()), ipmi.read()) == ({"node": 448}, Readings())
    ipmi.close()


SUPPLIES = {"PS1 Input Power": (WATTS, 200), "PS1 Output Power": (WATTS, 180), "PSU2_PIN": (WATTS, 240)}
PARTS = {"Inlet Temp": (CELSIUS, 24), "CPU Power": (WATTS, 120)}


@pytest.mark.parametrize(
    ("sensors", "named", "expected"),
    [
        (PARTS | SUPPLIES | {"Pwr Consumption": (WATTS, 448)}, [], 448),
        (PARTS | SUPPLIES, [], 440),
        (PARTS | SUPPLIES | {"PSU2_PIN": (WATTS, None)}, [], None),
        (PARTS | {"HSC0": (WATTS, 100), "HSC1": (WATTS, 204)}, ["HSC0", "HSC1"], 304),
    ],
    ids=["a total", "supplies", "a supply that is not scanned", "named by the site"],
)
def test_a_bmc_without_dcmi_is_read_through_its_sensors(lan, tmp_path, sensors, named, expected):
    with sdr_bmc(lan["port"], tmp_path, sensors):
        assert watts(read_once(sdr_sensors=named, **lan)) == {"node": expected}


def test_sensors_that_are_not_known_to_be_the_nodes_are_listed_for_the_site(lan, tmp_path):
    with sdr_bmc(lan["port"], tmp_path, PARTS):
        error = refusal("ipmi", **lan)
    assert error.reason.endswith("in watts are: CPU Power")
    assert "sdr_sensors" in error.remedy


def test_in_band_is_tried_where_the_device_exists(tmp_path, monkeypatch):
    """A pipe stands for the device, and a function for the kernel's two ioctls."""
    requests = []

    def ioctl(descriptor, operation, block):
        if operation == ipmidev.IPMICTL_SEND_COMMAND:
            requests.append((block.msgid, block.msg.netfn, block.msg.cmd))
            os.write(descriptor, b"\0\xdc" + struct.pack("<4HIIB", 287, 1, 2, 3, 0, 1000, MEASURING))
        else:
            reply = os.read(descriptor, 100)
            block.recv_type, (block.msgid, netfn, block.msg.cmd) = ipmidev.IPMI_RESPONSE_RECV_TYPE, requests[-1]
            block.msg.netfn, block.msg.data_len = netfn + 1, len(reply)
            ctypes.memmove(block.msg.data, reply, len(reply))

    assert refusal("ipmi", tmp_path / "sys").remedy is None
    put(tmp_path / "sys/firmware/dmi/entries/38-0")
    assert "ipmi_devintf" in refusal("ipmi", tmp_path / "sys").remedy
    os.mkfifo(put(tmp_path / "dev") / "ipmi0")
    monkeypatch.setattr(ipmidev.fcntl, "ioctl", ioctl)
    ipmi = sensor("ipmi", tmp_path / "sys")
    assert watts(ipmi.read()) == {"node": 287}
    assert [request[1:] for request in requests] == [(0x2C, 0x02)]
    ipmi.close()


def test_a_login_needs_all_its_settings_and_its_file(lan, tmp_path):
    with pytest.raises(SettingsError, match="password_file"):
        sensor("ipmi", host="127.0.0.1")
    assert "No such file" in refusal("ipmi", **lan | {"password_file": str(tmp_path / "gone")}).reason


def test_a_bmc_that_wants_an_operator_is_read_once_the_site_asks_as_one(bmc, lan, tmp_path):
    put(tmp_path, power=f"448 {MEASURING} 3")
    assert "code 0xd4" in refusal("ipmi", **lan).reason
    assert watts(read_once(privilege="operator", **lan)) == {"node": 448}


def test_no_other_cipher_suite_is_tried_than_the_one_that_is_named(bmc, lan):
    assert watts(read_once(cipher_suite=3, **lan)) == {"node": 448}
    assert "cannot be read" in refusal("ipmi", cipher_suite=17, **lan).reason


def test_a_device_that_is_named_is_looked_for_in_place_of_the_usual_one(tmp_path):
    put(tmp_path / "dev", ipmi0="")
    assert refusal("ipmi", tmp_path / "sys", device="dev/ipmi1").reason.startswith(f"{tmp_path}/dev/ipmi1 does not")
