"""How close a correction of hardware comes to a clean import once the samples have expired, and what that costs."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.measure import print_table
from joulebook.books.books import Books
from joulebook.core.settings import settings_from
from joulebook.core.units import DAY_S, HOUR_S, SLOT_S
from joulebook.store.database import Database
from tests.support.simulated_node import START_S
from tests.support.stored import ledger_of
from tests.support.varied_nodes import KINDS, varied_node

WRONG = {"idle_watts": 60, "max_watts": 700, "gpu_idle_watts": 20, "gpu_max_watts": 400}
RIGHT = {"idle_watts": 150, "gpu_idle_watts": 50, "gpu_max_watts": 300}
_SMALL_JOB_MJ = 36_000_000  # 10 Wh


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="of each kind")
    parser.add_argument("--hours", type=int, default=8)
    parser.add_argument(
        "--phases", type=int, nargs="+", default=[1800, 60], help="mean seconds between changes of load"
    )
    arguments = parser.parse_args()
    rows = []
    for phase_s in arguments.phases:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as folder:
                rows.append((kind, phase_s, *_measure(Path(folder), kind, phase_s, arguments.nodes, arguments.hours)))
    errors = ["Misplaced before, %", "After, %", "Worst job, %", "Total, %"]
    sizes = ["Samples, B a slot", "Charges", "Thinned", "Added by a correction"]
    print_table(["Node", "Phase, s", *errors, *sizes, "Charging, CPU ms a slot", "Thinning"], rows)
    return 0


def _measure(folder: Path, kind: str, phase_s: int, nodes: int, hours: int) -> list[float]:
    with Database(folder / "old.db") as old, Database(folder / "clean.db") as clean:
        for seed in range(1, nodes + 1):
            blocks, jobs = varied_node(kind, seed, hours * HOUR_S, phase_s)
            for books in (_books(old, WRONG, 1), _books(clean, RIGHT, 1)):
                books.put_jobs(jobs)
                books.put_blocks(blocks)
                books.catch_up()
        wrong_mj, right_mj = _by_holder(_books(old, WRONG, 1)), _by_holder(books)
        charging_s = -time.process_time()
        books.mark_for_recomputing(START_S, START_S + DAY_S, charges_too=True)
        books.charge()
        charging_s += time.process_time()
        sample_bytes, charge_bytes = _bytes(old, "chunks"), _bytes(old, "books", "charges")

        books, thinning_s = _books(old, RIGHT, 40), -time.process_time()
        books.expire()
        thinning_s += time.process_time()
        books.mark_for_recomputing(START_S, START_S + DAY_S, charges_too=True)
        books.catch_up()
        found_mj, total_mj = _by_holder(books), right_mj.total()
        misplaced = [sum(abs(one[key] - right_mj[key]) for key in right_mj) / total_mj for one in (wrong_mj, found_mj)]
        jobs_mj = {key: mj for key, mj in right_mj.items() if isinstance(key, tuple) and mj >= _SMALL_JOB_MJ}
        worst = max(abs(found_mj[key] / mj - 1) for key, mj in jobs_mj.items())
        with old.read() as connection:
            thin_bytes, added_bytes = connection.exec_driver_sql(
                "SELECT (SELECT sum(length(data)) FROM thinned_samples), (SELECT sum(length(original)) FROM books)"
            ).one()
    slots = nodes * hours * HOUR_S / SLOT_S
    return [
        *(100 * error for error in (*misplaced, worst, abs(found_mj.total() / total_mj - 1))),
        *(round(size / slots) for size in (sample_bytes, charge_bytes, thin_bytes, added_bytes)),
        *(1000 * cpu_s / slots for cpu_s in (charging_s, thinning_s)),
    ]


def _books(database: Database, hardware: dict[str, int], day: int) -> Books:
    settings = settings_from({"hardware": [hardware], "site": {"timezone": "America/New_York"}})
    return Books(database, settings, clock=lambda: START_S + day * DAY_S)


def _by_holder(books: Books) -> Counter[object]:
    found: Counter[object] = Counter()
    for (*_, holder), figures in ledger_of(books).items():
        found[holder] += sum(filter(None, figures[:4]))
    return found


def _bytes(database: Database, *tables: str) -> int:
    with database.read() as connection:
        pages = "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1"
        return sum(size for name, size in connection.exec_driver_sql(pages) if name in tables)


if __name__ == "__main__":
    sys.exit(main())
