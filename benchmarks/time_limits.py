"""Back-tests the suggested time limits on the jobs of Buffalo and Eagle.

.venv/bin/python -m benchmarks.time_limits [--tune] [FOLDER]
"""

import argparse
import csv
import gzip
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import product
from math import exp, lgamma, log
from pathlib import Path
from statistics import median
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec.structs import astuple, replace

from joulebook.analyzer.advice.judging import Enough, load_rulebook
from joulebook.analyzer.advice.sizing.time import Lengths, ShorterLimit, shorter_limit, similarity
from joulebook.core.jobs import Job
from joulebook.core.results import family_key
from joulebook.core.settings import Settings
from joulebook.core.units import HOUR_S
from joulebook.io.inputs import open_input
from joulebook.managers.lookup import read_listings
from joulebook.managers.protocol import ReadOptions, Source

DATA = Path(__file__).resolve().parents[2] / "shared/data"
OTHERS = {"HPC2N": "traces/swf-hpc2n/hpc2n.swf.gz", "Gofree": "traces/swf-oar-gofree/gofree_sample.swf"}
_BUFFALO_COLUMNS = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,Elapsed,ExitCode,State,"
    "NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)


class Trial(NamedTuple):
    """A job that ran, and what it would have been told when it was submitted."""

    job: Job
    advice: ShorterLimit | None

    @property
    def killed(self) -> bool:
        job = self.job
        return self.advice is not None and (job.state == "TIMEOUT" or (job.elapsed_s or 0) > self.advice.time_limit_s)


def buffalo(folder: Path) -> list[Job]:
    options = ReadOptions(zone=ZoneInfo("America/New_York"), columns=tuple(_BUFFALO_COLUMNS.split(",")))
    with open_input(str(folder / "sacct/xdmod-ub-ccr/pozidriv.log.gz")) as stream:
        return read_listings([Source("Buffalo", stream)], options, Settings()).jobs


def eagle(folder: Path) -> list[Job]:
    def time_s(text: str) -> float:
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()

    with gzip.open(folder / "sacct/nrel-eagle/sample_eagle_data.csv.gz", "rt") as text:
        return [
            Job(
                id=row["job_id"],
                cluster="eagle",
                user=row["user"],
                partition=row["partition"],
                name=row["name"],
                state=row["state"],
                submit_s=time_s(row["submit_time"]),
                end_s=time_s(row["end_time"]),
                elapsed_s=float(row["run_time"]),
                time_limit_s=float(row["wallclock_req"]),
                nodes=int(row["nodes_req"]),
                cpus=int(row["processors_req"]),
                gpus=int(row["gpus_req"]),
            )
            for row in csv.DictReader(text)
        ]


def workload(path: Path) -> list[Job]:
    """A trace in the Standard Workload Format. It has no names, so each job is a family of its own."""
    with open_input(str(path)) as stream:
        rows = [line.split() for line in stream.read().decode(errors="replace").splitlines()]
    jobs = []
    for row in rows:
        if not row or row[0].startswith(";"):
            continue
        submit_s, wait_s, elapsed_s, cpus, limit_s = (float(row[at]) for at in (1, 2, 3, 4, 8))
        state = "TIMEOUT" if 0 < limit_s <= elapsed_s else "COMPLETED" if row[10] in ("1", "-1") else "FAILED"
        jobs.append(
            Job(
                id=row[0],
                cluster=path.name,
                user=row[11],
                partition=row[14],
                name=row[0],
                state=state,
                submit_s=submit_s,
                end_s=submit_s + max(wait_s, 0) + elapsed_s,
                elapsed_s=elapsed_s if elapsed_s >= 0 else None,
                time_limit_s=limit_s if limit_s > 0 else None,
                cpus=cpus,
            )
        )
    return jobs


def back_test(jobs: Sequence[Job], headroom: float | None = None, enough: Enough | None = None) -> list[Trial]:
    """Asks at each job's submission, having learnt only the runs that ended strictly before it."""
    rules = {"time-limit-overestimate": {"headroom": headroom}} if headroom else {}
    rulebook = load_rulebook(Settings(rules=rules))
    rulebook = replace(rulebook, enough=enough or rulebook.enough)
    learnt: defaultdict[Hashable, Lengths] = defaultdict(Lengths)
    ran = [job for job in jobs if job.elapsed_s and job.submit_s is not None and job.end_s is not None]
    to_learn = sorted(ran, key=lambda job: -(job.end_s or 0))
    trials = []
    for job in sorted(ran, key=lambda job: job.submit_s or 0):
        while to_learn and (to_learn[-1].end_s or 0) < (job.submit_s or 0):
            ended = to_learn.pop()
            for key in (family_key(ended), similarity(ended)):
                learnt[key].learn(ended, rulebook.min_elapsed_s)
        advice = shorter_limit(job, learnt[family_key(job)], lambda one: learnt[similarity(one)], rulebook)
        trials.append(Trial(job, advice))
    return trials


def is_held_out(job: Job) -> bool:
    """True for about half of the users."""
    return zlib.crc32((job.user or "").encode()) % 2 == 1


def upper_bound(hits: int, tries: int) -> float:
    """The one-sided 95% Clopper-Pearson bound, which takes the tries to be independent."""
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        chance = sum(
            exp(lgamma(tries + 1) - lgamma(k + 1) - lgamma(tries - k + 1) + k * log(rate) + (tries - k) * log(1 - rate))
            for k in range(hits + 1)
        )
        low, high = (rate, high) if chance > 0.05 else (low, rate)
    return high


def _row(title: str, trials: Sequence[Trial], jobs: int) -> str:
    advised = [(trial.job.time_limit_s or 0, trial.advice.time_limit_s) for trial in trials if trial.advice]
    if not advised:
        return f"| {title} | {jobs:,} | 0 | | | | |"
    killed = sum(trial.killed for trial in trials)
    freed_s = [asked_s - limit_s for asked_s, limit_s in advised]
    return (
        f"| {title} | {jobs:,} | {len(advised):,} ({len(advised) / jobs:.1%}) | {killed} ({killed / len(advised):.2%}) "
        f"| {upper_bound(killed, len(advised)):.2%} "
        f"| {sum(freed_s) / HOUR_S:,.0f} h ({sum(freed_s) / sum(asked_s for asked_s, _ in advised):.0%}) "
        f"| {median(freed_s) / HOUR_S:,.1f} h |"
    )


def _results(sets: dict[str, list[Job]], traces: dict[str, list[Job]]) -> Iterator[str]:
    by_set = {name: back_test(jobs) for name, jobs in sets.items()}
    trials = [trial for own in by_set.values() for trial in own]
    by_user = Counter((trial.job.cluster, trial.job.user) for trial in trials if trial.advice)
    ((busiest, _),) = by_user.most_common(1)
    parts = by_set | {
        "Together": trials,
        "Half of the users": [trial for trial in trials if not is_held_out(trial.job)],
        "The other users": [trial for trial in trials if is_held_out(trial.job)],
        "Without the busiest user": [trial for trial in trials if (trial.job.cluster, trial.job.user) != busiest],
    }
    yield "| | Jobs that ran | Got a suggestion | Killed | 95% bound | Requested time freed | Median freed |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for title, part in parts.items():
        yield _row(title, part, len(part))
    for title, similar in (("From the family's own runs", False), ("From similar runs", True)):
        part = [trial for trial in trials if trial.advice and bool(trial.advice.similar_runs) == similar]
        yield _row(title, part, len(trials))
    others = {name: back_test(jobs) for name, jobs in traces.items()}
    for title, part in others.items():
        yield _row(title, part, len(part))
    yield ""
    for title, part in ({"Together": trials} | others).items():
        advised = Counter((trial.job.cluster, trial.job.user) for trial in part if trial.advice)
        if not advised:
            continue
        kills = Counter((trial.job.cluster, trial.job.user) for trial in part if trial.killed)
        timeouts = sum(trial.killed and trial.job.state == "TIMEOUT" for trial in part)
        yield (
            f"{title}: {len(kills)} of {len(advised)} users would have lost a job (95% bound "
            f"{upper_bound(len(kills), len(advised)):.0%}); kills by user {sorted(kills.values())}; "
            f"{timeouts} of those jobs timed out anyway."
        )


def _tuning(sets: dict[str, list[Job]], others: dict[str, list[Job]]) -> Iterator[str]:
    jobs = [job for own in sets.values() for job in own]
    parts = {
        "Half of the users": [job for job in jobs if not is_held_out(job)],
        "The other users": [job for job in jobs if is_held_out(job)],
        "Eagle": sets["Eagle"],
    } | others
    yield f"| Runs, short runs, similar runs | Headroom | {' | '.join(parts)} |"
    yield "|---|--:|" + "--:|" * len(parts)
    choices = (Enough(1, 1, 1), Enough(3, 3, 3), Enough(3, 10, 10), Enough(), Enough(3, 10, 100))
    for enough, headroom in product(choices, (1.5, 3)):
        cells = []
        for part in parts.values():
            advised = [trial for trial in back_test(part, headroom, enough) if trial.advice]
            cells.append(f"{sum(trial.killed for trial in advised)} of {len(advised):,}")
        yield f"| {', '.join(map(str, astuple(enough)))} | {headroom} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA, help="holds sacct/ and traces/")
    parser.add_argument("--tune", action="store_true", help="try other parameters")
    arguments = parser.parse_args()
    sets = {"Buffalo": buffalo(arguments.folder), "Eagle": eagle(arguments.folder)}
    others = {name: workload(arguments.folder / path) for name, path in OTHERS.items()}
    print(*(_tuning if arguments.tune else _results)(sets, others), sep="\n")


if __name__ == "__main__":
    main()
