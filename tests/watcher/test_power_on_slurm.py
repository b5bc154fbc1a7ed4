import json
import subprocess

from joulebook.store.database import Database
from joulebook.store.history import said_off
from joulebook.store.schema.jobs import OPEN_END_S
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.support.watcher import JOULEBOOK, Watcher

POWER_SAVING = (
    "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=36000\nSuspendTimeout=1\nResumeTimeout=900\n"
)
SETTINGS = """
[manager]
poll_s = 0.5
look_back_days = 0
[[hardware]]
gpus = 0
idle_watts = 100
max_watts = 200
off_watts = 7
[power]
cap_watts = 300
"""


def test_a_node_that_slurm_has_powered_down_no_longer_counts_at_its_worst_case(tmp_path):
    with slurm_lab(POWER_SAVING) as lab, Watcher(tmp_path, SETTINGS, prefix=lab.command([])) as watcher:
        show = [*JOULEBOOK, "power", "show", "--db", watcher.db, "--config", watcher.config, "--format", "json"]

        def reaches(watts):
            def view():
                return json.loads(subprocess.run(show, capture_output=True, check=True).stdout)

            wait_for(lambda: view()["watts"] == watts, lambda: f"{watts} W: {view()}\n{watcher.log}", 180)

        reaches(400)
        lab.run(["scontrol", "update", "NodeName=n2", "State=POWER_DOWN"])
        reaches(207)
        lab.run(["scontrol", "update", "NodeName=n2", "State=POWER_UP"])
        reaches(400)
        with Database(watcher.db) as database, database.read() as connection:
            ((name, (since_s, until_s)),) = said_off(connection, None, 0, OPEN_END_S)
        assert name == "n2" and 0 < since_s <= until_s < OPEN_END_S
