"""Output of a real flux-core 0.88.0, and a stand-in instance with the same jobs, since Flux cannot be installed."""

import fcntl
import json
import os
import re
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.contract import stand_in

CAPTURES = Path(__file__).parents[1] / "managers/flux/captures"
LISTED_S = 1798191897.953  # when jobs_recursive.json was written
WAITING, HELD, RUNNING, BATCH = "181378482176", "193508409344", "168644575232", "147740164096"
TIMED_OUT, FAILED, ENDED, INNER = "122171686912", "108347260928", "79557558272", "147740164096.47529852928"


def capture(name):
    return (CAPTURES / name).read_bytes()


def resources(ranks, hosts, **children):
    return {"version": 1, "execution": {"R_lite": [{"rank": ranks, "children": children}], "nodelist": [hosts]}}


class Instance:
    """Ten minutes after the capture, on the nodes n0 to n3. The running job has GPUs, and the waiting one is bob's."""

    def __init__(self, folder, monkeypatch):
        self._path = folder / "instance.json"
        stand_in(folder, "flux", Path(__file__).with_name("flux_command.py").read_text())
        monkeypatch.setenv("PATH", str(folder))
        for variable in ("FLUX_URI", "SLURM_JOB_ID"):
            monkeypatch.delenv(variable, raising=False)
        shift_s = round(time.time() - 600 - LISTED_S)

        def recent(text):
            return json.loads(re.sub(rb"17981\d{5}", lambda found: b"%d" % (int(found[0]) + shift_s), text))

        jobs, events = recent(capture("jobs_recursive.json"))["jobs"], {}
        for event in map(recent, capture("journal.ndjson").splitlines()):
            if event["timestamp"] < LISTED_S + shift_s:
                events.setdefault(str(event["jobid"]), []).append(event)
        for job in jobs:
            job.update(username="alice", userid=os.getuid(), bank="physics")
            for inner in job.get("jobs", ()):
                inner.update(userid=os.getuid())
            if str(job["id"]) == WAITING:
                job.update(username="bob", userid=4242, bank="biology")
            for event in events[str(job["id"])]:
                if event["R"]:
                    job["nodelist"] = f"n{job['ranks']}"
                    event["R"]["execution"]["nodelist"] = [job["nodelist"]]
                    if str(job["id"]) == RUNNING:
                        event["R"] = resources("2-3", "n[2-3]", core="0-1", gpu="0")
        state = {"jobs": jobs, "events": events, "drained": {}, "asked": [], "owner": os.getuid()}
        self._path.write_text(json.dumps(state | {"R": resources("0-3", "n[0-3]", core="0-1", gpu="0")}))

    @contextmanager
    def changed(self):
        with self._locked():
            state = json.loads(self._path.read_text())
            yield state
            self._path.write_text(json.dumps(state))

    @contextmanager
    def _locked(self):
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def set(self, **facts):
        with self.changed() as state:
            state.update(facts)

    def set_urgency(self, job_id, urgency, user=4242):
        with self.changed() as state:
            next(job for job in state["jobs"] if str(job["id"]) == job_id)["urgency"] = urgency
            context = {"userid": user, "urgency": urgency}
            state["events"][job_id].append({"timestamp": time.time(), "name": "urgency", "context": context})

    def urgency(self, job_id):
        return next(job["urgency"] for job in self.state["jobs"] if str(job["id"]) == job_id)

    @property
    def state(self):
        with self._locked():
            return json.loads(self._path.read_text())
