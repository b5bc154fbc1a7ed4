"""Real jobs under a real OAR 2, through the real commands."""

import csv
import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.support import needs
from tests.support.oar import API, oar_lab
from tests.support.waiting import wait_for

HARDWARE = "hardware = [{cores = 4, idle_watts = 100, max_watts = 400, gpus = 0}]\n"
CORE = ("-l", "/core=1,walltime=0:30")
PERIOD = ("--since", "2020-01-01", "--until", "2037-01-01")


def until(name):
    """A job's command, which ends when the test makes that file."""
    return f"touch /run/lab/{name}.began.$OAR_JOB_ID; until test -e /run/lab/{name}; do sleep 0.2; done"


@pytest.fixture(scope="module")
def lab():
    with oar_lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def ran(lab):
    """Ids by name, of jobs that have all ended."""
    ids = {"spare": lab.submit(until("box"), "-t", "besteffort", "-t", "idempotent", "-l", "/host=2,walltime=1")}
    # OAR calls a job running a moment before it can be killed cleanly.
    wait_for((lab.dir / f"box.began.{ids['spare']}").exists, timeout_s=240)
    ids["box"] = lab.submit(until("box"), "--project", "physics", "-t", "container", "-l", "/host=1,walltime=1")
    lab.wait(ids["box"], state="Running")
    ids["again"] = str(int(ids["box"]) + 1)
    lab.wait(ids["again"], state="Waiting")
    inner = ("--project", "physics", "-t", f"inner={ids['box']}", "-l", "/gpu=1,walltime=0:05")
    ids["inner"] = lab.submit("sleep 2", *inner, user="bob")
    ids["array"] = lab.submit("sleep 1; exit 3", "--array", "2", "-n", "sweep", *CORE, user="bob")
    ids["second"] = str(int(ids["array"]) + 1)
    # The first of its requests would end later.
    ids["moldable"] = lab.submit("sleep 1", "-l", "/core=1,walltime=9", "-l", "/core=2,walltime=0:10", user="bob")
    ids["deleted"] = lab.submit("true", "--hold", *CORE, user="bob")
    lab.run(["oardel", ids["deleted"]], user="bob")
    lab.wait(*(ids[name] for name in ("inner", "array", "second", "moldable")))
    (lab.dir / "box").touch()
    lab.wait(*ids.values())
    return ids


class Site:
    def __init__(self, lab, folder, more=""):
        self.lab, self.config, self.db = lab, folder / "config.toml", folder / "books.db"
        table = "labels_enforced = true\npoll_s = 0.5\nlook_back_days = 0.04\n"
        self.config.write_text(f'{HARDWARE}[manager]\nkind = "oar"\n{table}{more}')

    def joulebook(self, *words, **options):
        return self.lab.joulebook(*words, "--config", self.config, **options)

    def stored(self, *words, **options):
        return self.joulebook(*words, "--db", self.db, **options)

    def report(self, *words):
        return json.loads(self.joulebook("report", *words, "--format", "json").stdout)

    def python(self, source):
        """What the source prints, given `settings` and the adapter as `oar`."""
        start = (
            "from joulebook.core.settings import load_settings\n"
            "from joulebook.managers.oar.manager import Oar\n"
            f"settings = load_settings({str(self.config)!r})\n"
            "oar = Oar(settings)\n"
        )
        return self.lab.run([sys.executable, "-c", start + source]).stdout.strip()


def by_id(report):
    return {job["id"]: job for job in report["jobs"]}


def facts(report):
    names = ("state", "user", "account", "partition", "start", "end", "node_list", "cpus", "gpus", "time_limit_s")
    return {job["id"]: [job[name] for name in names] for job in report["jobs"] if job["start"]}


def test_real_jobs_are_accounted(lab, ran, tmp_path):
    site = Site(lab, tmp_path)
    jobs = by_id(site.report("--user", "alice,bob"))
    assert ran["inner"] not in jobs
    assert ran["inner"] in [part["id"] for one in jobs[ran["box"]]["breakdowns"] for part in one["parts"]]
    jobs |= by_id(site.report("--job", ran["inner"]))
    job = {name: jobs[job_id] for name, job_id in ran.items()}
    assert {name: one["state"] for name, one in job.items()} == {
        **dict.fromkeys(("box", "again", "inner", "moldable"), "COMPLETED"),
        "spare": "PREEMPTED",
        "array": "FAILED",
        "second": "FAILED",
        "deleted": "CANCELLED",
    }
    assert (job["spare"]["node_list"], job["spare"]["cpus"], job["spare"]["gpus"]) == ("n[1-2]", 8, 4)
    assert (job["inner"]["cpus"], job["inner"]["gpus"], job["inner"]["account"]) == (2, 1, "physics")
    assert (job["moldable"]["cpus"], job["moldable"]["time_limit_s"]) == (2, 600)
    assert (job["deleted"]["start"], job["deleted"]["elapsed_s"]) == (None, 0)
    assert job["box"]["elapsed_s"] >= 2 and job["box"]["energy_j"] > 0


def test_an_arrays_id_selects_its_jobs_and_an_inner_job_finds_its_container(lab, ran, tmp_path):
    said = Site(lab, tmp_path).python(
        "from joulebook.core.jobs import JobQuery\n"
        f"for job in oar.jobs(JobQuery(ids={(ran['inner'], ran['array'])}), None).jobs:\n"
        "    print(job.id, job.array_id, job.exit_code, job.parent and job.parent.submit_s and job.parent.id)"
    )
    array = ran["array"]
    assert said.splitlines() == [
        f"{ran['inner']} None 0 {ran['box']}",
        f"{array} {array} 3 None",
        f"{ran['second']} {array} 3 None",
    ]


def test_the_rest_api_and_saved_listings_give_what_the_commands_give(lab, ran, tmp_path):
    site = Site(lab, tmp_path)
    expected = facts(site.report("--user", "alice,bob"))
    assert len(expected) >= 6
    (tmp_path / "jobs").write_text(lab.run(["sh", "-c", site.python("print(oar.abilities.export_command)")]).stdout)
    (tmp_path / "nodes").write_text(lab.run(["oarnodes", "-J"]).stdout)
    assert facts(site.report(tmp_path / "jobs", tmp_path / "nodes")) == expected
    site.stored("import", tmp_path / "jobs", tmp_path / "nodes")
    assert facts(site.report("--user", "alice,bob", "--db", site.db)) == expected
    assert facts(Site(lab, tmp_path, f'rest_url = "{API}"\n').report("--user", "alice,bob")) == expected


@contextmanager
def watcher(site):
    serve = [
        sys.executable,
        "-m",
        "joulebook",
        "serve",
        "--config",
        site.config,
        "--db",
        site.db,
        "--listen",
        "127.0.0.1:0",
    ]
    # nsenter passes no signal on, so a shell ends the watcher once its own input closes.
    command = site.lab.command(["sh", "-c", '"$@" & read _; kill $!; wait', "sh", *serve])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        yield


def test_the_watcher_follows_a_job_until_it_is_cancelled(lab, tmp_path):
    site = Site(lab, tmp_path)
    job_id = lab.submit(until("never"), *CORE)

    def is_stored_as(state):
        done = site.stored("report", "--job", job_id, "--format", "csv", check=False)
        return [row["state"] for row in csv.DictReader(io.StringIO(done.stdout))] == [state]

    with watcher(site):
        wait_for((lab.dir / f"never.began.{job_id}").exists, timeout_s=240)
        wait_for(lambda: is_stored_as("RUNNING"), timeout_s=240)
        cancel = (
            f"(job,) = [job for job in oar.feed().queue() if job.id == '{job_id}']; print(oar.levers().cancel(job))"
        )
        assert site.python(cancel) == "True"
        wait_for(lambda: is_stored_as("CANCELLED"), timeout_s=240)


def test_the_collector_finds_a_job_by_its_oarexec(lab, tmp_path):
    job_id = lab.submit("touch /run/lab/spinning; until test -e /run/lab/spun; do :; done", *CORE)
    wait_for((lab.dir / "spinning").exists, timeout_s=240)
    try:
        said = Site(lab, tmp_path).python(
            "import time\n"
            "from joulebook.collector.jobs.node_jobs import NodeJobs\n"
            "jobs = NodeJobs(settings)\n"
            "while not (busy := [job for job in jobs.read(()) if job.usage.cpu_ms >= 500]):\n"
            "    time.sleep(0.1)\n"
            "print([(job.id, job.user) for job in busy])"
        )
    finally:
        (lab.dir / "spun").touch()
    assert said == str([(job_id, "alice")])
    lab.wait(job_id)


@contextmanager
def admission_rule(lab, **changes):
    """The rule as it is shipped, with its files in /run/lab."""
    rule = (needs.PROJECT / "deploy/oar/joulebook.pl").read_text().replace("/var/lib/joulebook-oar", "/run/lab")
    if queue := changes.get("low_queue"):
        rule = rule.replace('$low_queue = ""', f'$low_queue = "{queue}"')
    (lab.dir / "rule.pl").write_text(rule)
    lab.run(["oaradmissionrules", "--new", "--priority", "90", "--from-file", "/run/lab/rule.pl"])
    try:
        yield
    finally:
        lab.run(["psql", "-h", "127.0.0.1", "-U", "oar", "-c", "delete from admission_rules where priority = 90"])


def test_an_exhausted_budget_holds_jobs_and_a_top_up_releases_them(lab, tmp_path):
    site = Site(lab, tmp_path, '[feedback]\nbudget_file = "/run/lab/budgets"\n')
    physics = ("--project", "physics", *CORE)
    lab.wait(lab.submit("sleep 2", *physics))
    full = lab.submit(until("full"), "-l", "/host=2,walltime=1", user="bob")
    lab.wait(full, state="Running")
    waiting, own_hold = lab.submit("true", *physics), lab.submit("true", "--hold", *physics)
    other = lab.submit("true", *CORE, user="bob")

    site.stored("feedback")
    site.stored("budget", "set", "physics", "--kwh", 0.000001, *PERIOD)
    site.stored("feedback", "--apply")
    assert lab.states(waiting, other) == ["Hold", "Waiting"]
    with admission_rule(lab):
        said = lab.run(["oarsub", *physics, "true"], user="alice").stdout
    late = said.rpartition("OAR_JOB_ID=")[2].strip()
    assert "[ENERGY] The budget of account physics is exhausted" in said

    (lab.dir / "full").touch()
    lab.wait(other)
    site.stored("feedback", "--apply")
    assert lab.states(waiting, late, own_hold) == ["Hold"] * 3

    site.stored("budget", "set", "physics", "--kwh", 1000, *PERIOD)
    site.stored("feedback", "--apply")
    lab.wait(waiting, late, state="Terminated")
    assert lab.states(own_hold) == ["Hold"]
    entries = json.loads(site.stored("feedback", "--journal", "--format", "json").stdout)
    (entries,) = entries.values()
    assert sorted((one["lever"], one["target"], one["new_value"] or "", one["state"]) for one in entries) == sorted(
        ("hold", f"oar/{job_id}", *move) for job_id in (waiting, late) for move in (("held", "undone"), ("", "done"))
    )


def test_a_watcher_without_oars_rights_is_told_how_to_get_them(lab, tmp_path):
    site = Site(lab, tmp_path, '[managers.oar]\nact_through = ["runuser", "-u", "bob", "--"]\n')
    job_id = lab.submit("true", "--hold", *CORE)
    said = site.python(
        "from joulebook.core.feedback import Move; from joulebook.core.errors import JoulebookError\n"
        f"lever, target = oar.levers().lever('hold'), 'oar/{job_id}'\n"
        "try: lever.write([Move(target, lever.read(())[target], None, '')])\n"
        "except JoulebookError as error: print(error)"
    )
    assert "act_through" in said and lab.states(job_id) == ["Hold"]


def test_the_admission_rule_acts_only_on_fresh_files(lab):
    def outcome(budgets=None, feed=None):
        for name, text in (("budgets", budgets), ("priority.json", feed)):
            (lab.dir / name).unlink(missing_ok=True)
            if text is not None:
                (lab.dir / name).write_text(text)
        # It waits for a job that is held, and so never runs.
        job_id = lab.submit("true", "--anterior", first, *CORE)
        job = json.loads(lab.run(["oarstat", "-J", "-j", job_id]).stdout)[job_id]
        return job["state"], job["queue"]

    def budgets(left_s, ending=" New jobs stay pending."):
        return f"joulebook-budgets 1 {time.time() + left_s:.0f}\nalice\t*\tIt is exhausted.{ending}\n"

    def feed(age_s=0, stale=False, factor=0.1):
        computed = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - age_s))
        jobs = [{"user": "alice", "account": "default", "factor": factor}]
        return json.dumps({"computed": computed, "stale": stale, "jobs": jobs})

    first = lab.submit("true", "--hold", *CORE)
    lab.run(["oarnotify", "--add-queue", "low,1,oar_sched_gantt_with_timesharing"])
    untouched = ("Waiting", "default")
    with admission_rule(lab, low_queue="low"):
        assert outcome(budgets(3600), feed()) == ("Hold", "low")
        assert outcome(budgets(3600, " Jobs get the lowest priority.")) == ("Waiting", "low")
        assert outcome() == untouched
        assert outcome(budgets(-60), feed(age_s=3600)) == untouched
        assert outcome("\0damaged", feed()[:-9]) == untouched
        assert outcome(budgets(3600, ""), feed(stale=True)) == untouched
        assert outcome(feed=feed(factor=0.9)) == untouched
