"""Admission on a real Slurm, as an operator. A CPU adds 190 W in full use, and the site's meter is posted."""

import pwd
import sys
import time

import pytest

from joulebook.core.feedback import DRAINED, HELD
from joulebook.store.database import Database
from tests.support import needs
from tests.support.admission import hourly, post_watts, put_forecast, set_cap
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.watcher.test_feedback_on_slurm import CONF, OPERATOR, Site

SETTINGS = """site_factor = false
[carbon]
provider = "neso"
[power]
meters = [{silent_after_s = 3600}]
[admission]
submit_file = "admission"
settle_s = 3600
quantile = 0.9999  # so that the earlier tests' sleeping jobs teach it next to nothing
"""
IDLE_WATTS = 40


class CappedSite(Site):
    def apply(self, settings=""):
        return self.feedback("--apply", settings=SETTINGS + settings)

    def undo(self):
        return self.feedback("--undo", settings=SETTINGS)

    def cap(self, watts):
        set_cap(self.database, watts, time.time() - 0.001)

    def shown(self, job, field):
        squeue = ["env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "--array", "-j", job, "-O", f"{field}:100"]
        return " ".join(self.text(*squeue).split())

    def move(self, lever, name, value, *prefix):
        """Moves one lever by itself, and prints where it then stands."""
        code = (
            "from joulebook.core.feedback import Move; from joulebook.managers.slurm.levers import SlurmLevers\n"
            f"lever, target = SlurmLevers().lever({lever!r}), 'lab/{name}'\n"
            f"lever.write([Move(target, lever.read([target])[target], {value!r}, '')])\n"
            "print([position.value for position in lever.read([target]).values()])"
        )
        return self.lab.run([*prefix, sys.executable, "-c", code], check=False)

    def wait_until_running(self, *jobs):
        wait_for(lambda: self.queue("RUNNING") == set(jobs), f"{jobs} to run")


@pytest.fixture(scope="module")
def used_site(tmp_path_factory):
    files = tmp_path_factory.mktemp("etc")
    script = (needs.PROJECT / "deploy/slurm/job_submit.lua").read_text()
    # The file is written by root here, and Slurm's commands are the operator's.
    script = script.replace("[0] = true", f"[0] = true, [{pwd.getpwnam(OPERATOR).pw_uid}] = true")
    (files / "job_submit.lua").write_text(script.replace("/var/lib/joulebook-slurm/", "/run/lab/site/"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_LAB_FILES", str(files))
        with slurm_lab(CONF.replace("\n", "\nLicenses=watts:1000,matlab:5\n", 1)) as lab:
            lab.run(["sacctmgr", "-i", "add", "user", OPERATOR, "account=root", "adminlevel=operator"])
            site = CappedSite(lab)
            with Database(site.folder / "joulebook.db") as site.database:
                yield site


@pytest.fixture
def site(used_site):
    post_watts(used_site.database, IDLE_WATTS, time.time())
    yield used_site
    used_site.lab.run(["scancel", "--partition=main"])
    wait_for(lambda: not used_site.queue("PENDING,RUNNING,COMPLETING"), "an empty queue")


def test_a_job_that_does_not_fit_is_held_and_starts_when_the_cap_is_raised(site):
    site.cap(300)
    site.apply()
    array = site.lab.submit("sleep 600", "--array=1-3")
    theirs = site.lab.submit("sleep 600", "--hold", user="bob")
    after = site.lab.submit("sleep 600", f"--dependency=afterany:{array}_1", user="bob")
    first, second, third = (f"{array}_{task}" for task in (1, 2, 3))
    assert site.shown(array, "PriorityLong") == "0 0 0"
    assert "joulebook has yet to let it in" in " ".join(site.joulebook("why", second, settings=SETTINGS).stdout.split())

    assert site.apply()["notes"] == []
    site.wait_until_running(first)
    assert [site.shown(job, "Reason") for job in (second, third, after)] == ["JobHeldAdmin"] * 3
    assert site.lab.run(["scontrol", "release", second], user="alice", check=False).returncode
    told = site.joulebook("why", second, settings=SETTINGS).stdout
    assert "Slurm says JobHeldAdmin. It is delayed by the power cap" in told and "scontrol" not in told

    # The meter still reads idle, and the first task counts all the same.
    site.joulebook("power", "set", "450", settings=SETTINGS)
    site.apply()
    site.wait_until_running(first, second)
    assert site.shown(third, "Reason") == "JobHeldAdmin"

    late = site.lab.submit("sleep 600", user="bob")
    site.undo()
    site.wait_until_running(first, second, third, late)
    assert site.shown(theirs, "Reason") == "JobHeldUser"
    assert site.shown(after, "PriorityLong") != "0"
    assert site.shown(site.lab.submit("sleep 600"), "PriorityLong") != "0"


def test_a_job_that_does_not_fit_lacks_licences_and_starts_when_the_cap_is_raised(site):
    by_licence = 'power = "licence"'
    site.cap(300)
    site.apply(by_licence)
    assert "Licenses=watts:740 " in site.text("scontrol", "show", "reservation")
    job = site.lab.submit("sleep 600", "-c2", "--licenses=watts:1,matlab:2")
    assert site.shown(job, "Licenses") == "matlab:2,watts:380"
    wait_for(lambda: site.shown(job, "Reason") == "Licenses", "Slurm to find too few licences")

    for licences in ("", "watts:1", "matlab:2"):
        refused = site.lab.run(["scontrol", "update", f"job={job}", f"Licenses={licences}"], user="alice", check=False)
        assert refused.returncode
    site.lab.run(["scontrol", "update", f"job={job}", "Licenses=watts:380"], user="alice")

    # The round has to bring this down to the prediction.
    site.lab.run(["scontrol", "update", f"job={job}", "Licenses=watts:900"])
    site.cap(420)
    site.apply(by_licence)
    site.wait_until_running(job)
    site.undo()
    assert "No reservations" in site.text("scontrol", "show", "reservation")
    assert site.shown(site.lab.submit("sleep 600"), "Licenses") == "(null)"


def test_a_deferred_job_gets_the_clean_windows_start_time(site):
    site.cap(10_000)
    hour_s = int(time.time()) // 3600 * 3600
    put_forecast(site.database, hourly(hour_s, [300, 300, 280, 100, 120, 300, 300, 300, 300, 20, 300]), time.time())
    site.apply()
    green = site.lab.submit("sleep 600", "--time=60", "--comment=a|b\n\x1b[31m green:6h")
    plain = site.lab.submit("sleep 600", "--time=60", user="bob")
    site.wait_until_running(plain)
    site.apply()
    assert site.shown(green, "StartTime") == str(hour_s + 3 * 3600)
    assert site.shown(green, "PriorityLong") != "0"
    assert "BeginTime. It is delayed by its green start" in site.joulebook("why", green, settings=SETTINGS).stdout
    site.undo()
    site.wait_until_running(plain, green)


def test_a_hold_that_came_after_the_start_is_seen_and_released(site):
    job = site.lab.submit("sleep 600")
    site.wait_until_running(job)
    assert site.move("hold", job, HELD, *site.prefix).stdout == "['held']\n"
    assert site.move("hold", job, None, *site.prefix).stdout == "[None]\n"


def test_a_drain_is_known_by_its_reason_and_needs_an_administrator(site):
    assert "AdminLevel=Administrator" in site.move("drain", "n1", DRAINED, *site.prefix).stderr
    site.lab.run(["scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=a fan"])
    assert site.move("drain", "n1", DRAINED).stdout == "['drained', 'out of use']\n"
    assert site.move("drain", "n1", None).stdout == "[None, 'out of use']\n"
    site.lab.run(["scontrol", "update", "NodeName=n2", "State=UNDRAIN"])
