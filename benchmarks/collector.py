"""The CPU time of a collector's round beside a scrape of prometheus-node-exporter, and the collector's memory.

It needs root: the 32 jobs and their 512 processes live in real cgroups below this process's own.
The collector is the real command, so a round includes its sensors, packing, compression and writing.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
import timeit
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.measure import print_table, print_targets
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.samples import JOB, STEP, Block
from joulebook.io.recording import read_recording
from tests.support.job_cgroups import JobCgroups, own_cgroups

MAX_CPU_RATIO = 0.5
MAX_RESIDENT_MIB = 30

JOBS = 32
PROCESSES_PER_JOB = 16
INTERVAL_S = 0.25
WORKER = "while read -r; do for ((i = 0; i < 1000; i++)); do :; done; done"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="side by side, for each load")
    parser.add_argument("--long-rounds", type=int, default=10_000, help="for the memory")
    parser.add_argument("--steps", type=int, default=1, help="in each job")
    arguments = parser.parse_args()
    version = next((version for version in (1, 2) if own_cgroups(version)), None)
    if version is None:
        sys.exit("This needs leave to make cgroups. Run it as root.")
    with tempfile.TemporaryDirectory() as name, closing(JobCgroups(Path(name, "sys"), version)) as cgroups:
        folder = Path(name)
        _add_rapl(folder / "sys")
        workers = _start_jobs(cgroups, arguments.steps)
        print(f"cgroup v{version}: {JOBS} jobs of {arguments.steps} steps, {JOBS * PROCESSES_PER_JOB} processes\n")
        loads = {"asleep": [], "every step runs": workers}
        if arguments.steps > 1:  # As in most jobs, whose batch and extern steps only wait.
            loads["one step runs"] = workers[:: arguments.steps]
        rows = [(load, *_side_by_side(folder, running, arguments.rounds)) for load, running in loads.items()]
        print_table(("Jobs", "Round, CPU ms", "Scrape, CPU ms", "Ratio"), rows)
        _show_codec(folder / "samples.jbr")
        targets = [(f"a round over a scrape, {load}", ratio, MAX_CPU_RATIO) for load, _, _, ratio in rows]
        if arguments.long_rounds:
            targets.append(("resident MiB", _show_memory(folder, workers, arguments.long_rounds), MAX_RESIDENT_MIB))
    return print_targets(*targets)


def _add_rapl(sys_root: Path) -> None:
    """Two sockets of plain files, so that a sensor's thread is part of each round."""
    for zone, name in (("0", "package-0"), ("0:0", "dram"), ("1", "package-1"), ("1:0", "dram")):
        folder = sys_root / f"class/powercap/intel-rapl:{zone}"
        folder.mkdir(parents=True)
        for file, text in (("name", name), ("energy_uj", 123456789), ("max_energy_range_uj", 262143328850)):
            (folder / file).write_text(f"{text}\n")


def _start_jobs(cgroups: JobCgroups, steps: int) -> list[Any]:
    workers = []
    for job in range(1, JOBS + 1):
        for number in range(PROCESSES_PER_JOB):
            if number < steps:
                workers.append(cgroups.start(job, number, ["bash", "-c", WORKER], stdin=subprocess.PIPE, bufsize=0))
            else:
                cgroups.start(job, number % steps, ["sleep", "3600"])
    return workers


def _wake(workers: list[Any]) -> None:
    for worker in workers:
        worker.stdin.write(b"\n")


@contextmanager
def _running(command: list[Any]) -> Iterator[int]:
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        try:
            yield child.pid
        finally:
            child.terminate()


def _collector(folder: Path, interval_s: float, *flags: str) -> list[Any]:
    (folder / "samples.jbr").unlink(missing_ok=True)
    command = [sys.executable, "-m", "joulebook", "collect", "--config", os.devnull, "--interval", str(interval_s)]
    return [*command, "--sys-root", folder / "sys", "--output", folder / "samples.jbr", *flags]


def _blocks(path: Path) -> Iterator[Block]:
    with path.open("rb") as stream:
        yield from read_recording(stream, path.name)


def _cpu_ms(pid: int) -> float:
    # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it. It counts every thread, in nanoseconds.
    return time.clock_gettime(~pid << 3 | 2) * 1000


def _uptime_ms() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) * 1000


def _side_by_side(folder: Path, workers: list[Any], rounds: int) -> tuple[float, float, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # Debian turns its systemd collector on, which would make the peer slower.
    peer = ["prometheus-node-exporter", f"--web.listen-address={address}", "--no-collector.systemd"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with _running(_collector(folder, INTERVAL_S)) as ours, _running(peer) as theirs:
        time.sleep(6)
        opener.open(f"http://{address}/metrics").read()
        start = _uptime_ms(), _cpu_ms(ours), _cpu_ms(theirs)
        for _ in range(rounds):
            opener.open(f"http://{address}/metrics").read()
            _wake(workers)
            time.sleep(INTERVAL_S)
        end = _uptime_ms(), _cpu_ms(ours), _cpu_ms(theirs)
    blocks = list(_blocks(folder / "samples.jbr"))
    assert all(sum(series.kind == JOB for series in block.series) == JOBS for block in blocks)
    taken = sum(start[0] <= uptime_ms < end[0] for block in blocks for uptime_ms in block.uptimes_ms)
    round_ms, scrape_ms = (end[1] - start[1]) / taken, (end[2] - start[2]) / rounds
    return round_ms, scrape_ms, round_ms / scrape_ms


def _show_codec(path: Path) -> None:
    block = list(_blocks(path))[-2]
    few = [one for one in block.series if one.kind not in (JOB, STEP) or int(one.name[0]) <= 4]
    rows = []
    for jobs, data in ((4, encode_block(replace(block, series=few))), (JOBS, encode_block(block))):
        best_s = min(
            timeit.repeat("decode(data)", number=50, globals={"decode": decode_block, "data": data}, repeat=40)
        )
        rows.append((jobs, len(block.times_ms), len(data), best_s / 50 * 1e6))
    print()
    print_table(("Jobs", "Samples", "Block, bytes", "Decoding, µs"), rows)


def _resident_mib(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def _show_memory(folder: Path, workers: list[Any], rounds: int) -> float:
    """Returns the highest figure."""
    path = folder / "samples.jbr"
    with _running(_collector(folder, INTERVAL_S, "--prometheus", "0")) as pid:
        time.sleep(5)
        rows: list[tuple[str, float]] = [("with --prometheus, which loads http.client and ssl", _resident_mib(pid))]
    with _running(_collector(folder, 0.01)) as pid:
        taken = 0
        for goal in (rounds // 20, rounds // 2, rounds):
            while taken < goal:
                for _ in range(max(1, (goal - taken) // 150)):
                    _wake(workers)
                    time.sleep(1)
                taken = sum(len(block.times_ms) for block in _blocks(path)) if path.exists() else 0
            rows.append((f"after {taken:,} rounds", _resident_mib(pid)))
        rows.append(("at its peak", _resident_mib(pid, "VmHWM")))
    print()
    print_table(("Collector", "Resident, MiB"), rows)
    return max(mib for _, mib in rows)


if __name__ == "__main__":
    sys.exit(main())
