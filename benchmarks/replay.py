"""What the policies cost and save on real traces: python -m benchmarks.replay [--month] [--data DIR]

It runs `joulebook replay`, whose results are the same on any machine. The traces record no watts, so those are assumed.
"""

import csv
import gzip
import json
import subprocess
import sys
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.measure import print_table
from joulebook.core import quantities as show

# SURF's trace has no time limits, so each job is given the shortest of these that it fits in.
LIMITS_S = (900, 3600, 4 * 3600, 12 * 3600, 86400, 6 * 86400)
# The most nodes that the jobs hold at once, if each starts when it is submitted.
SURF_NODES, SURF_WEEK_NODES = 228, 169

SETTINGS = """
[site]
timezone = "UTC"
pue = 1.2
[manager]
kind = "none"
[[hardware]]
nodes = "n[001-{nodes:03}]"
cores = {cores}
idle_watts = 100
max_watts = 250
off_watts = 10
[carbon]
{carbon}
"""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--month", action="store_true", help="SURF's month, which has no CPU use, and not its week")
    arguments = parser.parse_args()
    traces, period = arguments.data / "traces", "month" if arguments.month else "week"
    if not traces.is_dir():
        sys.exit(f"{traces} is missing. Name the folder that holds traces/ and carbon/ with --data.")
    dutch = (
        f'file = {json.dumps(str(arguments.data.resolve() / "carbon/opendc-2022/NL_2022.csv.gz"))}\ntimezone = "UTC"'
    )
    with TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:

        def replay(trace: Path, nodes: int, cores: int, *flags: str, carbon: str = "intensity = 300") -> Any:
            settings = Path(folder, f"{trace.name}{nodes}{flags[1]}.toml")
            settings.write_text(SETTINGS.format(nodes=nodes, cores=cores, carbon=carbon))
            command = [sys.executable, "-m", "joulebook", "replay", str(trace), "--config", str(settings)]
            return json.loads(subprocess.check_output([*command, "--format", "json", *flags]))

        surf = Path(folder, "surf.swf")
        convert_surf(traces / "surf-lisa-opendc", period, surf)
        green_flags = ("--policy", "easy,carbon", "--green", "24h", "--foresight")
        green = pool.submit(replay, surf, SURF_NODES, 16, *green_flags, carbon=dutch)
        down = pool.submit(replay, surf, SURF_NODES, 16, "--policy", "easy,power-down", "--tune", carbon=dutch)
        cap_flags = ("--policy", "easy,power-cap", "--cap", "80%")
        capped = {
            "HPC2N": replay(traces / "swf-hpc2n/hpc2n.swf.gz", 120, 2, *cap_flags),
            "Gofree": replay(traces / "swf-oar-gofree/gofree_sample.swf", 44, 8, *cap_flags),
            f"SURF {period}": replay(surf, SURF_NODES, 16, *cap_flags),
        }
        print_cost_of_cap(capped)
        print_prediction(capped)
        print_power_down(down.result())
        if not arguments.month:
            print(f"\nOn {SURF_WEEK_NODES} nodes, none of which the week can do without:")
            print_savings(replay(surf, SURF_WEEK_NODES, 16, "--policy", "easy,power-down", carbon=dutch)["policies"])
        print_carbon(green.result())


def convert_surf(folder: Path, period: str, swf: Path) -> None:
    """The week's fragments give each job's use in MHz, against its cores' capacity."""
    used_mhz_ms = Counter[str]()
    if period == "week":
        with gzip.open(folder / "week_fragments.csv.gz", "rt") as stream:
            rows = csv.reader(stream)
            next(rows)
            for job_id, duration_ms, mhz in rows:
                used_mhz_ms[job_id] += round(int(duration_ms) * float(mhz))
    with gzip.open(folder / f"{period}_tasks.csv.gz", "rt") as stream:
        tasks = list(csv.DictReader(stream))
    start_ms = min(int(task["submission_time"]) for task in tasks)
    lines = [f"; UnixStartTime: {start_ms // 1000}"]
    for task in tasks:
        run_s, cpus = int(task["duration"]) / 1000, task["cpu_count"]
        cpu_s = min(used_mhz_ms[task["id"]] / 1000 / float(task["cpu_capacity"]), run_s) if used_mhz_ms else -1
        limit_s = next(limit_s for limit_s in LIMITS_S if limit_s >= run_s)
        submit_s = (int(task["submission_time"]) - start_ms) // 1000
        lines.append(f"{task['id']} {submit_s} -1 {run_s} {cpus} {cpu_s:.1f} -1 {cpus} {limit_s} -1 1" + " -1" * 7)
    swf.write_text("\n".join(lines) + "\n")


def print_cost_of_cap(results: dict[str, Any]) -> None:
    header = ["Trace", "Jobs", "Policy", "Over the cap", "Alone", "Mean wait", "95%", "99%", "Mean slowdown", "99%"]
    rows = [
        [
            name,
            f"{one['jobs']:,} ({result['skipped_jobs']} skipped)",
            one["policy"],
            f"{one['seconds_over_cap'] / one['span_s']:.3%}",
            f"{one['jobs_over_cap_alone']} ({one['seconds_over_cap_alone'] / one['span_s']:.3%})",
            *(show.duration(one[f"{which}_wait_s"]) for which in ("mean", "p95", "p99")),
            *(show.number(one[f"{which}_bounded_slowdown"]) for which in ("mean", "p99")),
        ]
        for name, result in results.items()
        for one in result["policies"]
    ]
    print_table(header, rows)


def print_prediction(results: dict[str, Any]) -> None:
    rows = []
    for name, result in results.items():
        errors = {one["quantity"]: one for one in result["policies"][0]["prediction"] if one["source"] == "all"}
        cells = product(("watts", "run_s"), ("relative_error", "within_upper"))
        rows.append([name, *(f"{errors[of][key]:.1%}" if of in errors else "unknown" for of, key in cells)])
    print(flush=True)
    print_table(["Trace", "Power: relative error", "Covered", "Run time: relative error", "Covered"], rows)


def print_power_down(result: Any) -> None:
    print_savings(result["policies"])
    search = result["power_down"]
    rows = [
        [trial["idle_s"], trial["warm_nodes"], f"{trial['saved_share']:.1%}", f"{trial['added_wait_s']:+.0f} s"]
        for trial in search["trials"]
    ]
    print()
    print_table(["Off after (s)", "Warm nodes", "Energy saved", "Mean wait"], rows)
    print("", *search["manager_settings"], sep="\n", flush=True)


def print_carbon(result: Any) -> None:
    print_savings([*result["policies"], *result["upper_bounds"]])


def print_savings(policies: list[Any]) -> None:
    def against_first(one: Any, key: str) -> str:
        return f"{1 - one[key] / policies[0][key]:z.2%}"

    rows = [
        [
            one["policy"],
            show.energy(one["shared_span_energy_j"]),
            against_first(one, "shared_span_energy_j"),
            f"{one['shared_span_co2e_g'] / 1000:,.1f} kg",
            against_first(one, "shared_span_co2e_g"),
            show.duration(one["mean_wait_s"]),
            show.duration(one["p99_wait_s"]),
            f"{one['jobs_deferred']:,} ({one['deadlines_missed']:,} late)",
        ]
        for one in policies
    ]
    print()
    print_table(["Policy", "Energy", "Saved", "CO₂e", "Saved", "Mean wait", "99%", "Deferred"], rows)


if __name__ == "__main__":
    main()
