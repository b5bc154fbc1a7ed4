"""What a round of fair share costs, beside one that works out every stored job."""

import random
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import print_table
from joulebook.books.books import Books
from joulebook.books.fairshare import keep_usage, share_list
from joulebook.core.jobs import Job
from joulebook.core.settings import settings_from
from joulebook.core.units import DAY_S
from joulebook.store.database import Database

_DAYS = 90
_NEW_JOBS = 200


def _jobs(ids: range, users: int, since_s: float, until_s: float) -> Iterator[Job]:
    chance = random.Random(ids.start)
    for place, number in enumerate(ids):
        user, end_s = chance.randrange(users), int(since_s + (until_s - since_s) * place / len(ids))
        yield Job(
            id=str(number),
            user=f"u{user}",
            account=f"a{user // 20}",
            state="COMPLETED",
            submit_s=end_s - 3600,
            start_s=end_s - 3600,
            end_s=end_s,
            elapsed_s=3600,
            nodes=1,
            cpus=16,
            cpu_time_s=16 * 3600 * chance.random(),
        )


def _cpu_s(work: Callable[[], object]) -> float:
    started_s = time.process_time()
    work()
    return time.process_time() - started_s


def _row(users: int, jobs: int) -> list[object]:
    now_s = time.time()
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder) / "books.db") as database:
        books = Books(database, settings_from({"manager": {"kind": "none"}}))

        def read(with_jobs: bool) -> None:
            with database.read() as connection:
                share_list(connection, books.site, now_s, with_jobs=with_jobs)

        books.put_jobs(_jobs(range(jobs), users, now_s - _DAYS * DAY_S, now_s - 300))
        books.catch_up()
        whole_s = _cpu_s(partial(read, False))
        keep_usage(database, books.site, now_s - 300)
        books.put_jobs(_jobs(range(jobs, jobs + _NEW_JOBS), users, now_s - 300, now_s))
        books.catch_up()
        round_s, explained_s = _cpu_s(partial(read, False)), _cpu_s(partial(read, True))
    return [f"{users:,}", f"{jobs:,}", whole_s, round_s, whole_s / round_s, explained_s]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, nargs="+", default=[20_000, 80_000])
    arguments = parser.parse_args()
    header = ["Users", "Stored jobs", "From nothing, CPU s", "A round, CPU s", "Ratio", "With jobs named, CPU s"]
    print_table(header, [_row(arguments.users, jobs) for jobs in arguments.jobs])


if __name__ == "__main__":
    main()
