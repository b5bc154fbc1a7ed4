"""What a round of `joulebook feedback --apply` costs, and what it writes, against stand-ins for Slurm's commands."""

import os
import random
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.measure import measure, print_table
from joulebook.books.books import Books
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.store.database import Database

JOBS_PER_USER, USERS_PER_ACCOUNT = 10, 20
SETTINGS = """
manager = {kind = "slurm", look_back_days = 0}
feedback = {priority_file = "priority.json"}
[[hardware]]
cores = 64
idle_watts = 200
max_watts = 840
"""
CONFIG = """ClusterName = bench
PriorityType = priority/multifactor
PriorityWeightAge = 10000
PriorityWeightFairShare = 0
AccountingStorageEnforce = associations,limits
"""
QUEUE_FIELDS = (
    "JobArrayID|JobID|UserName|Account|Partition|State|SubmitTime|StartTime|TimeUsed|TimeLimit|tres-alloc|RestartCnt|"
    "Name|Reason"
)
# Each notes its call. scontrol keeps its input, which sprio then shows as the jobs' values.
COMMANDS = {
    "scontrol": "if [ $# = 0 ]; then echo >>batches; cat >>writes; else cat config; fi",
    "sprio": """awk -F'[ =|]' 'FILENAME == "writes" { value[$3] = $5; next }
        { print $1 "|" value[$1] + 0 "|" value[$1] + 1 "|1|0|0|0|0|0|0|" }' writes jobs""",
    # It gives the fields that --Format names, by the first line of the file, and leaves any other empty.
    "squeue": """case "$*" in --version) echo slurm 24.05.0 ;; *--Format=*) for last; do :; done
        FORMAT=${last#*=} awk -F'|' 'NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i
            count = split(ENVIRON["FORMAT"], asked, /[:,]/); next }
            { for (i = 1; i < count; i += 2) printf "%s%s", (asked[i] in at ? $at[asked[i]] : ""), asked[i + 1]
            print "" }' queue ;; *) cat jobs ;; esac""",
    "sacctmgr": """case "$*" in *modify*) echo "$*" >>writes ;; *withcoord*) ;; *GrpJobs*) cat limits ;;
        *) cat tree ;; esac""",
    "sacct": """case "$*" in *--helpformat*) echo JobID ;; esac""",
    "sinfo": ":",
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[1000, 10_000])
    rows = []
    for users in parser.parse_args().users:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _make_site(folder, users)
            rows += [_round(folder, users, which) for which in ("first", "nothing changed")]
            first, second = rows[-2:]
            assert first[-2] > 0.99 * users * JOBS_PER_USER, "the first round left jobs out"
            assert second[-2:] == [0, 0], "a round wrote to Slurm though nothing had changed"
    header = ["Users", "Pending jobs", "Round", "CPU s", "CPU µs a job", "Peak MiB", "Commands", "Writes", "Batches"]
    print_table(header, rows)


def _round(folder: Path, users: int, which: str) -> list:
    def counts() -> list[int]:
        return [(folder / name).read_text().count("\n") for name in ("calls", "writes", "batches")]

    before, jobs = counts(), users * JOBS_PER_USER
    environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "SLURM_CONF": os.devnull}
    command = [sys.executable, "-m", "joulebook", "feedback", "--apply", "--format=csv"]
    cost = measure([*command, f"--config={folder / 'site.toml'}", f"--db={folder / 'site.db'}"], env=environment)
    made = [after - earlier for after, earlier in zip(counts(), before)]
    return [users, jobs, which, cost.cpu_s, round(cost.cpu_s / jobs * 1e6), round(cost.peak_rss_mib), *made]


def _make_site(folder: Path, users: int) -> None:
    """Each user has run one job, of a random size and efficiency, and has ten waiting."""
    now_s, chance = int(time.time()), random.Random(1)
    owners = [(f"u{index}", f"a{index // USERS_PER_ACCOUNT}") for index in range(users)]
    accounts = sorted({account for _, account in owners})
    waiting = [(10**6 + index, *owners[index % users]) for index in range(users * JOBS_PER_USER)]
    pending = f"main|PENDING|{now_s - 7200}|N/A|0:00|1:00:00|cpu=8,mem=8G,node=1|0|work|Priority"
    files = {
        "site.toml": [SETTINGS],
        "config": [CONFIG],
        "jobs": [f"{id_}|{id_}|{user}|{account}" for id_, user, account in waiting],
        "queue": [QUEUE_FIELDS, *(f"{id_}|{id_}|{user}|{account}|{pending}" for id_, user, account in waiting)],
        "tree": ["root||||1", *(f"{one}|||root|1" for one in accounts), *(f"{a}|{u}|||1" for u, a in owners)],
        "limits": ["root|||", *(f"{one}|||" for one in accounts), *(f"{a}|{u}||" for u, a in owners)],
        **{name: [] for name in ("calls", "writes", "batches")},
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    (folder / "bin").mkdir()
    for name, script in COMMANDS.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\ncd {folder}\necho {name} >>calls\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    ran = []
    for index, (user, account) in enumerate(owners):
        cpus, start_s = chance.choice((4, 16, 64)), now_s - chance.randrange(20_000, 500_000)
        times = {"submit_s": start_s, "start_s": start_s, "end_s": start_s + 3600, "elapsed_s": 3600}
        used = {"nodes": 1, "cpus": cpus, "cpu_time_s": chance.random() * cpus * 3600}
        ran.append(Job(id=str(index), cluster="bench", user=user, account=account, state="COMPLETED", **times, **used))
    with Database(folder / "site.db") as database:
        books = Books(database, load_settings(str(folder / "site.toml")))
        books.put_jobs(ran)
        books.catch_up()


if __name__ == "__main__":
    main()
