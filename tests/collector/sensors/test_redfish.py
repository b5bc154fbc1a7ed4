from contextlib import closing

import pytest

from joulebook.collector.sensors.protocol import Readings, SensorUnavailableError
from joulebook.collector.sensors.readings import sensor_context
from joulebook.collector.sensors.redfish import Redfish
from joulebook.core.errors import SettingsError
from joulebook.core.settings import load_settings
from tests.support.needs import shared
from tests.support.redfish import never_answering, redfish_pages, self_signed, serving
from tests.support.sensors import joules, refusal, secret_file, sensor, watts

LOGIN = "Basic cmVhZGVyOnRlc3Qtb25seQ=="  # reader:test-only


def vendor(name):
    return shared(f"data/bmc/redfish-{name}.json").read_bytes()


def machine(name):
    """Every captured reply of one machine, each at its own address."""
    chassis = {}
    for file in sorted(shared("data/bmc/redfish-libredfish").glob(f"{name}__*.json")):
        _, chassis_id, resource = file.stem.split("__")
        chassis.setdefault(chassis_id, {})[resource] = file.read_bytes()
    return chassis


def drawing(watts, **chassis):
    return {"": chassis, "Power": {"PowerControl": [{"PowerConsumedWatts": watts}]}}


def read(chassis, /, **options):
    with serving(redfish_pages(chassis)) as server:
        redfish = sensor("redfish", url=server.url, **options)
        try:
            return redfish.read()
        finally:
            redfish.close()


@pytest.mark.parametrize(
    ("name", "expected"), [("dell", 614), ("dell_multi_dpu", 254), ("hpe", 531), ("supermicro", 2161), ("lenovo", 700)]
)
def test_a_vendors_machine_gives_its_watts(name, expected):
    assert watts(read(machine(name))) == {"node": expected}


@pytest.mark.parametrize(
    ("name", "resource", "expected"),
    [
        ("libredfish/lenovo__1__Power", "Power", 708),
        ("libredfish/dell_multi_dpu__System.Embedded.1__Power", "Power", 252),
        ("telegraf/dell_power", "Power", 429),
        ("telegraf/hp_power", "Power", 221),
        ("dmtf/Power", "Power", 344),
        ("dmtf/EnvironmentMetrics", "EnvironmentMetrics", 374),
        ("dmtf/Sensors_TotalPower", "Sensors/TotalPower", 374),
    ],
)
def test_each_kind_of_resource_gives_the_nodes_watts_and_no_part_of_them(name, resource, expected):
    assert watts(read({"1": {resource: vendor(name)}})) == {"node": expected}


def test_a_number_in_quotes_is_read():
    assert watts(read({"1": drawing("344.5")})) == {"node": 344.5}


def test_whole_kilowatt_hours_count_only_where_there_is_nothing_finer():
    sensors = {"Sensors/Energy": vendor("dmtf/Sensors_TotalEnergy")}
    assert joules(read({"1": sensors})) == {"node": 325_675 * 3_600_000}
    sensors["Sensors/Power"] = vendor("dmtf/Sensors_TotalPower")
    assert watts(read({"1": sensors})) == {"node": 374}
    assert joules(read({"1": sensors}, resource="/redfish/v1/Chassis/1/Sensors/Energy"))["node"] == 325_675 * 3_600_000


def test_nvidias_boards_give_their_parts_and_are_not_taken_for_the_node():
    assert joules(read(machine("nvidia_gh200"))) == {"cpu": 300790.919, "gpu": 787447.738}
    dgx = machine("nvidia_viking")
    assert joules(read(dgx)) == {"gpu": 56078524.284}
    assert watts(read(dgx, chassis="HGX_Chassis_0")) == {"node": 825.38}
    del dgx["HGX_GPU_SXM_1"]
    assert watts(read(dgx)) == {"gpu": 825.38}


@pytest.mark.parametrize("name", ["cray/EX235a__Node0__Power", "cray/EX425__Node0__Power", "dmtf/PowerSubsystem"])
def test_a_reply_without_consumption_is_no_reading(name):
    with pytest.raises(SensorUnavailableError, match="no power or energy reading"):
        read({"Node0": {"Power": vendor(name)}})


@pytest.mark.parametrize(
    "reply",
    [
        *(drawing(value)["Power"] for value in (0, None, -1, "N/A", True, 65535, [5], 10**400)),
        {"PowerControl": [{"PowerConsumedWatts": 300, "Status": {"State": "Absent"}}]},
        {"PowerControl": [{"PowerConsumedWatts": None}, {"PowerConsumedWatts": 99, "PhysicalContext": "CPUSubsystem"}]},
        {"PowerControl": 5},
        [],
        b"<html>",
        b"[" * 100_000,
        lambda request: request.reply(503),
    ],
    ids=lambda _: "",
)
def test_a_bad_reply_is_a_gap_and_the_next_good_one_counts(reply):
    with serving(redfish_pages({"1": drawing(300)})) as server:
        redfish = sensor("redfish", url=server.url, min_period_s=0)
        redfish.read()
        server.pages["/redfish/v1/Chassis/1/Power"] = reply
        with pytest.raises(SensorUnavailableError):
            redfish.read()
        server.pages |= redfish_pages({"1": drawing(310)})
        assert watts(redfish.read()) == {"node": 310}
        redfish.close()


def test_an_enclosure_or_a_neighbour_is_never_taken_for_the_node():
    system = {"ComputerSystems": [{"@odata.id": "/redfish/v1/Systems/1"}]}
    chassis = {"Enclosure": drawing(4000), "Node0": drawing(500, Links=system), "Nic": drawing(20, ChassisType="Card")}
    assert watts(read(chassis)) == {"node": 500}
    with pytest.raises(SensorUnavailableError, match="no power"):
        read(chassis | {"Node0": drawing(None, Links=system)})
    chassis["n1"] = drawing(600, Links=system)
    with pytest.raises(SensorUnavailableError, match="Node0, n1"):
        read(chassis)
    assert watts(read(chassis, chassis="{node}")) == {"node": 600}


def test_fast_sampling_does_not_reach_the_bmc():
    with serving(redfish_pages({"1": drawing(300)})) as server:
        redfish = sensor("redfish", url=server.url, min_period_s=600)
        redfish.read()
        asked = len(server.requests)
        assert [redfish.read() for _ in range(3)] == [Readings()] * 3
        assert len(server.requests) == asked
        redfish.close()


def test_a_pause_does_not_hide_a_failure():
    with serving({}) as server:
        redfish = sensor("redfish", url=server.url, min_period_s=600)
        for _ in range(2):
            with pytest.raises(SensorUnavailableError, match="no chassis"):
                redfish.read()
        redfish.close()


def test_a_login_goes_over_trusted_tls_only_and_is_never_shown(tmp_path):
    certificate = self_signed(tmp_path)
    with serving(redfish_pages({"1": drawing(300)}), LOGIN, certificate) as server:
        options = {"url": server.url, "username": "reader", "password_file": secret_file(tmp_path / "password")}
        assert "ca_file" in refusal("redfish", **options).remedy
        assert server.requests == []
        redfish = sensor("redfish", ca_file=str(certificate), **options)
        assert watts(redfish.read()) == {"node": 300}
        redfish.close()
        secret_file(tmp_path / "password", "mistyped")
        error = refusal("redfish", ca_file=str(certificate), **options)
    assert "refuses the login" in error.reason
    assert "mistyped" not in error.reason + error.remedy


def test_a_password_is_not_set_up_to_cross_a_network_in_the_clear(tmp_path):
    with pytest.raises(SettingsError, match="Use https"):
        sensor("redfish", url="http://{node}.invalid", username="reader", password_file=secret_file(tmp_path / "p"))


def test_a_relative_password_file_is_beside_the_settings(tmp_path):
    table = '[sensors.redfish]\nurl = "https://127.0.0.1"\nusername = "reader"\npassword_file = "{node}.password"\n'
    (tmp_path / "site.toml").write_text(table)
    context = sensor_context("redfish", load_settings(str(tmp_path / "site.toml")), "n1")
    with pytest.raises(SensorUnavailableError, match=f"{tmp_path}/n1.password"):
        Redfish(context)
    secret_file(tmp_path / "n1.password")
    Redfish(context).close()


def test_a_site_can_accept_any_certificate(tmp_path):
    with serving(redfish_pages({"1": drawing(300)}), certificate=self_signed(tmp_path)) as server:
        assert "ca_file" in refusal("redfish", url=server.url).remedy
        with closing(sensor("redfish", url=server.url, verify_tls=False)) as redfish:
            assert watts(redfish.read()) == {"node": 300}


def test_a_bmc_that_hangs_is_given_up_after_the_sites_time():
    with serving({"/redfish/v1/a": never_answering}) as server:
        assert "within 0.05 s" in refusal("redfish", url=server.url, resource="/redfish/v1/a", timeout_s=0.05).reason
