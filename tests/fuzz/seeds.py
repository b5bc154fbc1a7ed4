"""Small good inputs, which the mutations start from."""

import json
from pathlib import Path

import msgspec

from joulebook.core.samples import GPU, HOLD, Series
from tests.managers.cases import hyperqueue, kubernetes, slurm
from tests.support.simulated_node import Work, counter, every, power, sampled

TESTS = Path(__file__).parent.parent
EXAMPLES = TESTS.parent / "examples"

SETTINGS = (EXAMPLES / "config.toml").read_bytes()
FULL_SETTINGS = (
    SETTINGS
    + b"""
[retention]
samples_days = 30
charges_days = 400
[power]
cap_watts = 5000
"""
)

_STEPS = b"""\
JobID|JobName|User|State|ExitCode|Submit|Start|End|Elapsed|Suspended|Timelimit|NNodes|NodeList|AllocCPUS|NTasks|\
AllocTRES|ReqMem|TotalCPU|SystemCPU|MaxRSS|TRESUsageInTot|ConsumedEnergyRaw
7_1|fit|ana|TIMEOUT|0:0|2026-02-16T09:36:00|2026-02-16T10:00:00|2026-02-16T12:00:00|02:00:00|00:00:00|02:00:00|2|\
g[01-02]|64||cpu=64,gres/gpu=4,mem=480G,node=2|480G|1-16:54:47|10:00.5|||8644818
7_1.0|fit||CANCELLED|0:15|2026-02-16T10:00:00|2026-02-16T10:00:00|2026-02-16T12:00:00|02:00:00|00:00:00||2|\
g[01-02]|64|64|cpu=64,gres/gpu=4,mem=480G,node=2||1-16:54:47|10:00.5|2505460K|\
cpu=1-16:54:47,gres/gpuutil=80,gres/gpumem=900M,mem=320698880K|8644818
"""
SLURM_TEXT = [slurm.DUMP.encode(), _STEPS, b"".join((EXAMPLES / "jobs.txt").read_bytes().splitlines(True)[:5])]

_TRES = [
    {"type": "cpu", "count": 4},
    {"type": "mem", "count": 8000},
    {"type": "node", "count": 1},
    {"type": "gres", "name": "gpu", "count": 1},
    {"type": "energy", "count": 900_000},
]
_TIME = slurm.TIMES | {"suspended": 0, "limit": {"set": True, "number": 90}, "total": {"seconds": 900}}
_STEP = {
    "step": {"id": "7.batch", "name": "batch"},
    "time": _TIME,
    "tasks": {"count": 1},
    "nodes": {"count": 1, "range": "n1"},
    "statistics": {"energy": {"consumed": 900_000}},
    "tres": {"allocated": _TRES[:3], "requested": {"max": _TRES[:2], "total": _TRES[:2]}},
}
_JOB = slurm.JOB | {
    "time": _TIME,
    "allocation_nodes": 1,
    "array": {"job_id": 6, "task_id": 1},
    "exit_code": {"return_code": 0},
    "submit_line": "sbatch -n 4 fit.sh",
    "tres": {"allocated": _TRES},
    "steps": [_STEP],
}
SLURM_JSON = [json.dumps({"jobs": [_JOB]}).encode()]


def _captures(manager, *names):
    return [(TESTS / "managers" / manager / "captures" / name).read_bytes() for name in names]


FLUX = _captures("flux", "jobs_recursive.json")
FLUX += [b"".join(journal.splitlines(True)[:14]) for journal in _captures("flux", "journal.ndjson")]
OAR = _captures("oar", "oarstat-2.json", "oarstat-3.json", "rest-2.json", "rest-3.json")
KUBERNETES = list(kubernetes.CASE.listings.values())
HYPERQUEUE = list(hyperqueue.CASE.listings.values())

SWF = b"""\
; UnixStartTime: 1772355000
; MaxProcs: 64
; MaxNodes: 4
1 0 10 3600 16 3000 -1 16 7200 -1 1 1 1 1 1 1 -1 -1
2 60 0 600 64 -1 -1 64 900 -1 0 2 1 2 1 1 -1 -1
3 90 5 100 1 90 -1 1 -1 -1 2 1 1 1 1 1 -1 -1
"""
CARBON = [
    b"time,gCO2eq/kWh\n2026-02-16T09:00:00Z,210\n2026-02-16T10:00:00Z,190.5\n2026-02-16T11:00:00Z,180\n",
    b"from;to;intensity\n16.02.2026 09:00;16.02.2026 10:30;210,5\n16.02.2026 10:30;16.02.2026 13:00;190\n",
]
BUDGETS = b"""\
account,user,kwh,co2e_kg,cost,since,until,renews,carry_over,reason
physics,,50000,,900,2026-01-01,2027-01-01,,,grant 12
,alice,,40,,2026-01-01,,month,yes,student
"""
METERS = [
    b"start,end,kwh\n2026-03-01T00:00:00,2026-03-02T00:00:00,120.5\n2026-03-02T00:00:00,2026-03-03T00:00:00,99\n",
    b"time,register_kwh\n2026-03-01T00:00:00,1000\n2026-03-02T00:00:00,1120\n2026-03-03T00:00:00,1300\n",
]
SCRIPTS = [
    b"#!/bin/sh\n#SBATCH -N 2 --ntasks-per-node=4 -c 2\n#SBATCH --time=1-02:00:00 --mem=4G\n#SBATCH -a 1-9:2%3\nfit\n",
    b"#!/bin/sh\n#SBATCH -n 8 -t 90 --gres=gpu:a100:2 --mem-per-cpu=500M\n#SBATCH -J 'a b' -w g[01-02] --exclusive\n",
    b"#!/bin/sh\n#SBATCH --gpus=4 --cpus-per-gpu=2 --mem-per-gpu=1G -t 10:00\n",
]
HOST_LISTS = [b"n[01-16],gpu3", b"r[1-2]n[1,3-4].ib,a-b_c", b"n[8-11],n9,10.0.0.[1-3]"]


def _blocks():
    meters = [power("node", 400), counter("cpu", 150, wraps_at_j=262_143), counter("memory", 20)]
    blocks = sampled(every(10, 80), meters, [Work("1", 2, 2, start=0, end=1800)])
    for block in blocks:
        length = len(block.times_ms)
        use = {"utilization_percent": [50] * length, "memory_used_bytes": [2**30] * length}
        block.series.append(Series(GPU, ("GPU-0",), 0, length, use, {"model": "A100"}))
        block.series.append(Series(HOLD, ("1", "GPU-0"), 0, length, {"share_ppm": [10**6] * length}))
        block.metrics["inlet_c"] = [21.5] * length
    return msgspec.to_builtins(blocks)


OFFER = {"domains": ["cpu"], "min_watts": 100, "max_watts": 400, "wish_watts": 300, "interval_s": 10}
# As JSON, because a changed byte of the real thing would get no further than its checksum.
BLOCKS = json.dumps({"blocks": _blocks()}).encode()
BATCHES = json.dumps({"blocks": _blocks(), "offer": OFFER, "clock": 1_772_355_000_000}).encode()
