"""A job's flags are its family's, on every surface and under every filter."""

import csv
import gc
import html
import io
import json
import logging
import re
from datetime import UTC, datetime, timedelta

import pandas
import pytest

from joulebook.api import read_jobs
from joulebook.cli.main import main
from joulebook.core.units import GIB
from tests.support.mail_site import SITE_TOML, parsed
from tests.support.slurm_dumps import dump
from tests.support.watcher import Watcher

NOW = datetime.now(UTC).replace(microsecond=0)
# Mondays, since reports are on weeks.
LATELY = NOW.replace(hour=0, minute=0, second=0) - timedelta(days=14 + NOW.weekday())
LONG_AGO = LATELY - timedelta(weeks=17)

# Each has an owner of its own, so that none is crowded out of a mail.
OWNERS = {"assemble": "ana", "solver": "ben", "sweep": "cai", "train": "dev", "render": "eva"}

FLAGS = re.compile(r"(?:--(?:nodes|ntasks[a-z-]*|cpus-per-task|mem[a-z-]*|time|gres)=(?:\d|gpu|none)[\w:-]* ?)+")
NEAR_CHARACTERS = 300


def clock(hours):
    minutes = round(hours * 60)
    return f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:00"


def run_rows(job_id, name, start, hours, *, cpus, busy, asked_gb, peak_gb, limit_hours, **more):
    """A job that is one task under srun. The keywords `state`, `step_state` and `account` may be given too."""
    state = more.get("state", "COMPLETED")
    is_running = state == "RUNNING"
    times = {"Submit": start, "Start": start, "End": start + timedelta(hours=hours)}
    shared = {column: f"{moment:%Y-%m-%dT%H:%M:%S}" for column, moment in times.items()}
    shared |= {"Cluster": "lab", "Account": more.get("account", "physics"), "State": state, "Elapsed": clock(hours)}
    shared |= {"NodeList": "n1", "AllocTRES": f"cpu={cpus},mem={asked_gb}G,node=1"}
    shared |= {"End": "Unknown"} if is_running else {}

    def use(cpu_hours, memory):
        if is_running:
            return {"NTasks": 1, "TotalCPU": "00:00:00"}
        cpu = clock(cpu_hours)
        return {"NTasks": 1, "TotalCPU": cpu, "MaxRSS": memory, "TRESUsageInTot": f"cpu={cpu},mem={memory}"}

    work = use(busy * hours, f"{round(peak_gb * 1024)}M")
    own = {"User": OWNERS[name], "Partition": "main", "Timelimit": clock(limit_hours), "TotalCPU": work["TotalCPU"]}
    return [
        {"JobID": job_id, "JobName": name, **shared, **own},
        {"JobID": f"{job_id}.batch", "JobName": "batch", **shared, **use(0, "8M")},
        {"JobID": f"{job_id}.0", "JobName": "work", **shared, **work, "State": more.get("step_state", state)},
    ]


def all_runs():
    def day(number, monday=LATELY):
        return monday + timedelta(days=number, hours=1)

    asked = {"cpus": 32, "busy": 3.9, "asked_gb": 240, "limit_hours": 96}
    for number in range(2):
        yield run_rows(100 + number, "assemble", day(number, LONG_AGO), 20, peak_gb=110, account="biology", **asked)
    for number in range(4):
        yield run_rows(110 + number, "assemble", day(number), 0.5, peak_gb=4, **asked)

    asked = {"cpus": 16, "busy": 15.5, "asked_gb": 32, "limit_hours": 12}
    yield run_rows(200, "solver", day(1), 10, peak_gb=0.2, step_state="OUT_OF_MEMORY", **asked)

    asked = {"cpus": 16, "busy": 0.98, "asked_gb": 64, "limit_hours": 48}
    for task, (hours, peak_gb) in enumerate([(2, 1), (9, 3), (4, 11), (3, 2), (5, 2)]):
        yield run_rows(f"300_{task}", "sweep", day(task // 3 * 2), hours, peak_gb=peak_gb, **asked)

    asked = {"cpus": 24, "busy": 2, "asked_gb": 128, "limit_hours": 72}
    for number in range(3):
        yield run_rows(400 + number, "train", day(number), 8 + number, peak_gb=14 - number, **asked)
    yield run_rows(403, "train", NOW - timedelta(hours=2), 2, peak_gb=0, state="RUNNING", **asked)

    asked = {"cpus": 48, "busy": 5.8, "asked_gb": 200, "limit_hours": 96}
    for number in range(4):
        yield run_rows(500 + number, "render", day(number), 10 + number / 10, peak_gb=20 - number / 4, **asked)


RUNS = list(all_runs())
NAMES = {str(rows[0]["JobID"]): rows[0]["JobName"] for rows in RUNS}


def ids_of(name):
    return [job_id for job_id in NAMES if NAMES[job_id] == name]


def days_after(monday, days):
    return f"{monday + timedelta(days=days):%Y-%m-%d}"


# Each filter, and the jobs that it leaves. Most cut through a family.
FILTERS = [
    ({}, list(NAMES)),
    *(({"job": job_id}, [job_id]) for job_id in ("100", "113", "200", "300_0", "403", "501")),
    ({"job": "300"}, ids_of("sweep")),
    *(({"name": name}, ids_of(name)) for name in OWNERS),
    ({"account": "biology"}, ["100", "101"]),
    ({"account": "physics", "name": "assemble"}, ["110", "111", "112", "113"]),
    ({"until": days_after(LONG_AGO, 7)}, ["100", "101"]),
    ({"since": days_after(LATELY, 2), "until": days_after(LATELY, 3)}, ["112", "300_3", "300_4", "402", "502"]),
]


def words_of(page):
    page = re.sub(r"<(script|style)\b.*?</\1>", "", page, flags=re.DOTALL)
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


def in_json(document):
    return {job["id"]: (job["suggestion"]["flags"], job["suggestion"].get("runs")) for job in document["jobs"]}


def in_csv(text):
    found = {}
    for row in csv.DictReader(io.StringIO(text)):
        # An apostrophe keeps a spreadsheet from taking the flags for a formula.
        flags, runs = row["suggested_flags"].removeprefix("'"), row.get("suggested_runs")
        found[row["id"]] = flags or None, int(runs) if runs else None
    return found


def in_frame(frame):
    cells = frame.reindex(columns=["id", "suggested_flags", "suggested_runs"]).itertuples(index=False)
    return {job_id: tuple(None if pandas.isna(cell) else cell for cell in rest) for job_id, *rest in cells}


class Comparison:
    """Holds each surface against the families' advice, and keeps every difference so that one run shows them all."""

    def __init__(self, advice):
        self.advice, self.differences = advice, []

    def records(self, surface, found, ids):
        if sorted(found) != sorted(ids):
            self.differences.append(f"{surface}: has the jobs {sorted(found)}, and not {sorted(ids)}")
        for job_id, given in found.items():
            if given != (wanted := self.advice[NAMES[job_id]]):
                self.differences.append(f"{surface}: job {job_id} has {given}, and its family {wanted}")

    def text(self, surface, text, names, at_least=None):
        """It shows the flags of all those families, or of `at_least` so many, and no others."""
        text = " ".join(text.split())
        runs_for = dict(self.advice[name] for name in names)
        around = {}
        for match in FLAGS.finditer(text):
            near = text[max(match.start() - NEAR_CHARACTERS, 0) : match.end() + NEAR_CHARACTERS]
            around.setdefault(match[0].strip(), []).append(near)
        if around.keys() - runs_for.keys() or len(around) < min(at_least or len(names), len(names)):
            self.differences.append(f"{surface}: shows {list(around)}, and the families have {list(runs_for)}")
        for flags in around.keys() & runs_for.keys():
            runs = "1 run" if runs_for[flags] == 1 else f"{runs_for[flags]} runs"
            if not any(re.search(rf"\b{runs}\b", near) for near in around[flags]):
                self.differences.append(f"{surface}: does not say '{runs}' near {flags}")
        if around and "joulebook fix" not in text:
            self.differences.append(f"{surface}: does not name `joulebook fix`")


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs in this process, since some hundreds of commands would spend minutes on starting."""
    monkeypatch.setenv("COLUMNS", "160")
    logger = logging.getLogger("joulebook")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def run(*words):
        status = main([*map(str, words), "--config", str(tmp_path / "site.toml")])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    yield run
    logger.setLevel(level)
    gc.unfreeze()  # `export` freezes what is loaded.


@pytest.mark.slow
def test_every_surface_gives_a_job_the_flags_of_its_family(tmp_path, command, database_location):
    listing, config, db = tmp_path / "jobs.txt", tmp_path / "site.toml", tmp_path / "site.db"
    listing.write_text(dump(*(row for rows in RUNS for row in rows)))
    settings = SITE_TOML + "[mail]\nfloor_kwh = 0\n"
    config.write_text(settings)
    stored = ["--db", database_location(db)]
    command("import", listing, *stored)

    whole = json.loads(command("report", listing, "--format", "json"))
    suggestions = {job["name"]: job["suggestion"] for job in whole["jobs"] if job["state"] != "RUNNING"}
    compare = Comparison({name: (one["flags"], one.get("runs")) for name, one in suggestions.items()})
    memory_gb = {name: one["memory_bytes"] and one["memory_bytes"] / GIB for name, one in suggestions.items()}
    # To agree on silence, or on flags that suit only the latest runs, is not enough.
    expectations = {
        "every family has flags of its own": len({one["flags"] for one in suggestions.values()} - {None}) == 5,
        "the long runs of months ago keep their memory": (memory_gb["assemble"] or 240) >= 110,
        "the long runs of months ago keep their time": (suggestions["assemble"]["time_limit_s"] or 72000) >= 72000,
        "a step that was killed for memory gets more": (memory_gb["solver"] or 0) > 32,
        "the array's largest task keeps its memory": (memory_gb["sweep"] or 64) >= 11,
        "the oversized job is cut": (memory_gb["render"] or 200) < 100 and (suggestions["render"]["cpus"] or 48) < 24,
        "the runs are counted": [suggestions[name].get("runs") for name in ("solver", "render")] == [1, 4],
    }
    compare.differences += [f"JSON: it is not so that {what}" for what, holds in expectations.items() if not holds]

    with Watcher(tmp_path / "watcher", settings, db=db) as watcher:
        sources = {
            "FILE": ([listing], [listing], {}),
            "--db": (stored, [], {"db": stored[1]}),
            "--watcher": (watcher.flags(), [], {"watcher": watcher.url, "token_file": watcher.token_file()}),
        }
        for filters, ids in FILTERS:
            options = [word for name, value in filters.items() for word in (f"--{name}", value)]
            names = {NAMES[job_id] for job_id in ids}
            for source, (words, files, keywords) in sources.items():
                asked, report = " ".join([source, *options]), ["report", *words, *options, "--format"]
                # The list has room for the three best changes.
                compare.text(f"terminal, {asked}", command(*report, "table"), names, at_least=3)
                compare.text(f"HTML report, {asked}", words_of(command(*report, "html")), names)
                compare.records(f"JSON, {asked}", in_json(json.loads(command(*report, "json"))), ids)
                compare.records(f"CSV, {asked}", in_csv(command(*report, "csv")), ids)
                frame = read_jobs(*files, config=config, **keywords, **filters)
                compare.records(f"read_jobs, {asked}", in_frame(frame), ids)
                if not files:
                    compare.records(f"export, {asked}", in_csv(command("export", *words, *options)), ids)
            for paging in ({}, {"limit": 2}):
                compare.records(f"REST, {filters | paging}", all_pages(watcher, filters | paging), ids)

        for job_id, name in NAMES.items():
            compare.text(f"page of job {job_id}", words_of(page(watcher, f"/jobs/{job_id}").text), [name])

        for monday, names in ((LATELY, list(OWNERS)), (LONG_AGO, ["assemble"])):
            since, outbox = days_after(monday, 0), tmp_path / f"outbox-{monday:%m}"
            command("mail", *stored, "--since", since, "--until", days_after(monday, 7), "--outbox", outbox)
            period = f"{monday.timestamp():.0f}-{(monday + timedelta(days=7)).timestamp():.0f}"
            for name in names:
                user = OWNERS[name]
                _, plain, rich = parsed((outbox / f"{user}.eml").read_bytes())
                compare.text(f"mail as text, to {user} from {since}", plain, [name])
                compare.text(f"mail as HTML, to {user} from {since}", words_of(rich), [name])
                mine = page(watcher, "/reports", watcher.token("user", user=user), params={"period": period})
                compare.text(f"my reports, of {user} from {since}", words_of(mine.text), [name])

    if compare.differences:
        pytest.fail("\n".join([f"{len(compare.differences)} differences", *compare.differences]), pytrace=False)


def page(watcher, path, token=None, **options):
    reply = watcher.get(path, token, **options)
    assert reply.status_code == 200, reply.text
    return reply


def all_pages(watcher, parameters):
    reply = page(watcher, "/api/v1/jobs", params=parameters)
    found = in_json(reply.json())
    while "next" in reply.links:
        reply = page(watcher, "/api/v1/jobs" + reply.links["next"]["url"])
        found |= in_json(reply.json())
    return found
