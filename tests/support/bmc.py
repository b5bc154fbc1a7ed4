"""Simulated BMCs on loopback: one of pyghmi's with DCMI, and OpenIPMI's with sensors and no DCMI."""

import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.needs import program, server
from tests.support.waiting import wait_for

WATTS, CELSIUS = 6, 1
STEP = 4  # A reading is one byte, so it is scaled.

_LAN = """name "sim"
set_working_mc 0x20
  startlan 1
    addr 127.0.0.1 {port}
    priv_limit admin
    allowed_auths_user md5
    allowed_auths_admin md5
    guid a123456789abcdefa123456789abcdef
  endlan
  user 2 true "admin" "test-only" admin 10 md5
"""
_PING = bytes.fromhex("0600ff06000011be80000000")


def free_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def dcmi_bmc(port, file):
    return _running([sys.executable, "-P", Path(__file__).with_name("bmc_dcmi.py"), str(port), file], port)


def sdr_bmc(port, folder, sensors):
    """`sensors` is {name: (unit, value)}. A value of None makes a sensor that is not being scanned."""
    lines = ["mc_setbmc 0x20", "mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02", "sel_enable 0x20 1000 0x0a"]
    for number, (name, (unit, value)) in enumerate(sensors.items(), 1):
        scanning = "no-scanning" if value is None else "scanning"
        lines += [
            f"sensor_add 0x20 0 {number} 0x0b 0x01",
            f"sensor_set_value 0x20 0 {number} {(value or 400) // STEP} 0",
            f"sensor_set_event_support 0x20 0 {number} enable {scanning} none" + f" {'0' * 15}" * 4,
            "main_sdr_add 0x20 " + " ".join(map(hex, _full_record(number, name, unit))),
        ]
    (folder / "sim.emu").write_text("\n".join([*lines, "mc_enable 0x20", ""]))
    (folder / "lan.conf").write_text(_LAN.format(port=port))
    (folder / "state").mkdir()
    return _running([program("ipmi_sim"), "-c", "lan.conf", "-f", "sim.emu", "-s", "state", "-n"], port, cwd=folder)


def _full_record(number, name, unit):
    key = [0x20, 0, number, 7, 1, 0x67, 0x40, 0x0B, 1]
    body = [*key, *bytes(7), unit, 0, 0, STEP, *bytes(9), 0xFF, *bytes(12), 0xC0 | len(name), *name.encode()]
    return [0, 0, 0x51, 1, len(body), *body]


@contextmanager
def _running(command, port, **options):
    server("a simulated BMC")
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)
    try:
        _wait_for_pong(process, port)
        yield process
    finally:
        process.kill()
        process.wait()


def _wait_for_pong(process, port):
    def answers():
        assert process.poll() is None, "the simulated BMC has exited"
        probe.sendto(_PING, ("127.0.0.1", port))
        with suppress(TimeoutError):
            return probe.recv(100)

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.settimeout(0.05)
        wait_for(answers, "the simulated BMC")
