import json
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from tomllib import loads

import pytest

from joulebook.collector.power_limits.node import NodeLimits
from joulebook.core.errors import SettingsError
from joulebook.core.samples import MeterReading, Sample
from joulebook.core.settings import settings_from
from joulebook.core.wire import Instruction
from joulebook.core.wire.power import read_offer
from tests.support import limits as devices
from tests.support.sensors import put
from tests.support.waiting import wait_for

RAPL = 'allow = ["rapl"]\n'
DCMI = f'allow = ["dcmi"]\n{devices.DCMI_RANGE}'


@pytest.fixture
def start(tmp_path):
    devices.make_packages(tmp_path)
    with ExitStack() as stack:

        def started(table=RAPL):
            text = f'[collector]\nsys_root = "{tmp_path}/sys"\n[limits]\nlease_s = 3600\n{table}'
            limits = NodeLimits(settings_from(loads(text)), "n1", tmp_path / "limits.json")
            stack.enter_context(closing(limits))
            kinds = len(loads(text)["limits"].get("allow", ()))
            wait_for(lambda: all(one.has_looked.is_set() for one in limits._every_keeper[:kinds]))
            return limits

        yield started


def tell(limits, watts):
    limits.heed([Instruction("of-a-later-version"), Instruction("power-limit", {"watts": watts})])


def lease(limits, watts):
    tell(limits, watts)
    wait_for(lambda: limits.offer().limit_watts == watts, lambda: limits.offer())


def draw(limits, *package_watts, node_watts=None, since_s=0):
    for second in (since_s, since_s + 1):
        meters = [
            MeterReading(sensor="rapl", name=f"package-{number}", domain="cpu", energy_uj=second * watts * 10**6)
            for number, watts in enumerate(package_watts)
        ]
        if node_watts:
            meters.append(MeterReading(sensor="ipmi", name="dcmi", domain="node", power_mw=node_watts * 1000))
        limits.observe(Sample(time_ms=0, uptime_ms=second * 1000, meters=tuple(meters)))


def test_a_node_offers_its_range_and_gives_an_idle_packages_headroom_to_a_busy_one(start, tmp_path):
    limits = start()
    draw(limits, 175, 50)
    offer = read_offer(limits.headers()["joulebook-limits"].encode())
    assert (offer.domains, offer.min_watts, offer.max_watts, offer.wish_watts) == (("cpu",), 134, 360, 234)
    lease(limits, 204)
    assert devices.package_watts(tmp_path) == [150, 80]
    assert (devices.package(tmp_path) / "constraint_1_power_limit_uw").read_text() == "240000000\n"


@pytest.mark.parametrize(("asked", "taken"), [(0, 80), (900_000, 180)])
def test_no_limit_is_below_the_range_or_above_the_sites_own(start, tmp_path, asked, taken):
    lease(start(), asked)
    assert devices.package_watts(tmp_path) == [taken, taken]


@pytest.mark.parametrize("watts", [-5, "low", float("nan"), [1]])
def test_a_limit_that_makes_no_sense_is_passed_over(start, tmp_path, watts, caplog):
    tell(start(), watts)
    assert "passed over" in caplog.text
    assert devices.package_watts(tmp_path) == [180, 180]


def test_a_disabled_zone_is_enabled_for_the_lease_alone(start, tmp_path):
    devices.make_packages(tmp_path, enabled=0)
    limits, enabled = start(), devices.package(tmp_path) / "enabled"
    lease(limits, 200)
    assert enabled.read_text() == "1\n"
    lease(limits, None)
    assert (enabled.read_text(), devices.package_watts(tmp_path)) == ("0\n", [180, 180])


def test_a_limit_that_someone_else_has_set_since_is_left(start, tmp_path):
    limits = start()
    lease(limits, 200)
    put(devices.package(tmp_path), constraint_0_power_limit_uw=150_000_000)
    limits.close()
    assert devices.package_watts(tmp_path) == [150, 180]


def test_nothing_is_limited_unless_the_old_value_can_be_saved(start, tmp_path):
    (tmp_path / "limits.new").mkdir()
    limits = start()
    tell(limits, 200)
    assert "limits.json cannot be written" in wait_for(lambda: limits.offer().problem)
    assert devices.package_watts(tmp_path) == [180, 180]


def test_the_fall_back_outlasts_the_collector_until_limits_are_no_longer_allowed(start, tmp_path):
    limits = start(RAPL + "fallback_watts = 300")
    draw(limits, 175, 10)
    lease(limits, 170)
    limits.close()
    assert devices.package_watts(tmp_path) == [150, 150]
    limits = start("")
    tell(limits, 170)
    limits.close()
    assert (devices.package_watts(tmp_path), limits.headers()) == ([180, 180], {})
    assert not (tmp_path / "limits.json").exists()


def test_damaged_saved_limits_are_not_taken_for_none(start, tmp_path):
    (tmp_path / "limits.json").write_text("{")
    with pytest.raises(SettingsError, match="Check the devices' limits"):
        start()


@pytest.mark.parametrize(("action", "written"), [(0, 0), (1, 0x11), (2, 0x11), (0x11, 0x11)])
def test_an_active_dcmi_limit_comes_back_and_never_powers_the_node_off(start, tmp_path, action, written):
    with devices.limiting_bmc(tmp_path, active=True, watts=700, action=action) as (_, ipmi):
        limits = start(DCMI + ipmi)
        wait_for(lambda: limits.offer().max_watts == 700)
        lease(limits, 400)
        assert devices.bmc_limit(tmp_path)["watts"] == 400
        limits.close()
    limit = devices.bmc_limit(tmp_path)
    assert (limit["active"], limit["watts"], set(limit["actions"])) == (True, 700, {written})


def test_a_bmc_that_refuses_says_which_setting_to_change(start, tmp_path):
    with devices.limiting_bmc(tmp_path) as (_, ipmi):
        limits = start(f"{DCMI}dcmi_correction_ms = 10\n{ipmi}")
        wait_for(lambda: limits.offer().domains)
        tell(limits, 400)
        assert "dcmi_correction_ms" in wait_for(lambda: limits.offer().problem)
        limits.close()
    assert not devices.bmc_limit(tmp_path)["active"]


def test_a_bmc_holds_the_node_and_its_packages_get_what_the_rest_leaves_even_while_it_hangs(start, tmp_path):
    with devices.limiting_bmc(tmp_path) as (bmc, ipmi):
        limits = start(f'allow = ["dcmi", "rapl"]\n{devices.DCMI_RANGE}{ipmi}')
        draw(limits, 175, 175, node_watts=500)
        lease(limits, 450)
        assert (devices.bmc_limit(tmp_path)["watts"], devices.package_watts(tmp_path)) == (450, [150, 150])
        bmc.send_signal(signal.SIGSTOP)
        tell(limits, 350)
        wait_for(lambda: devices.package_watts(tmp_path) == [100, 100])
        limits.stop()
        wait_for(lambda: devices.package_watts(tmp_path) == [180, 180])
        assert devices.bmc_limit(tmp_path)["watts"] == 450
        bmc.send_signal(signal.SIGCONT)
        wait_for(lambda: not devices.bmc_limit(tmp_path)["active"])
        limits.close()


def test_a_package_that_keeps_failing_counts_at_its_draw(start, tmp_path):
    limits = start()
    draw(limits, 175, 175)
    (devices.package(tmp_path, 1) / "constraint_0_power_limit_uw").unlink()
    wait_for(
        lambda: tell(limits, 275) or (limits.offer().min_watts == 255 and devices.package_watts(tmp_path, 1) == [100])
    )
    assert "there is no limit" in limits.offer().problem


def test_a_collector_that_allows_no_limits_loads_none_of_this():
    code = "import sys, joulebook.cli.collect, joulebook.collector.sender; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in modules if "limits" in name or name == "joulebook.core.wire.power"] == []


def test_doctor_shows_each_range_and_what_is_missing(joulebook, tmp_path):
    devices.make_packages(tmp_path, 1)
    config = tmp_path / "node.toml"
    config.write_text(f'[manager]\nkind = "none"\n[limits]\nallow = ["rapl", "dcmi"]\n{devices.DCMI_RANGE}')
    done = joulebook("doctor", "--config", config, "--sys-root", tmp_path / "sys", "--format", "json")
    rapl, dcmi = [check for check in json.loads(done.stdout)["checks"] if check["part"] == "limits"]
    assert rapl["detail"] == "package-0 takes 80 to 180 W, on a lease of 60 s."
    assert (done.returncode, dcmi["status"]) == (1, "error")
    assert devices.package_watts(tmp_path, 1) == [180]


def test_a_site_sets_the_lowest_limit_of_a_package_that_states_none(start, tmp_path):
    lease(start(RAPL + "rapl_min_ratio = 0.6"), 0)
    assert devices.package_watts(tmp_path) == [120, 120]


def test_the_bmcs_range_and_its_sampling_time_come_from_the_settings(start, tmp_path):
    with devices.limiting_bmc(tmp_path) as (_, ipmi):
        limits = start(f'allow = ["dcmi"]\ndcmi_min_watts = 250\ndcmi_max_watts = 850\ndcmi_sampling_s = 3\n{ipmi}')
        wait_for(lambda: limits.offer().domains)
        assert limits.offer().max_watts == 850
        lease(limits, 0)
        assert (devices.bmc_limit(tmp_path)["watts"], devices.bmc_limit(tmp_path)["sampling_s"]) == (250, 3)
        limits.close()
