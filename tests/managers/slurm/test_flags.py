import re
import shlex

import pytest

from joulebook.core.jobs import Job, Request
from joulebook.core.results import Suggestion
from joulebook.core.units import GIB, MIB
from joulebook.managers.slurm.flags import sbatch_flags
from tests.support.slurm import slurm_lab


def flags(suggestion, **fields):
    return sbatch_flags(Job(id="1", **fields), suggestion)


def test_no_change_has_no_flags():
    assert flags(Suggestion(), nodes=2) is None


WIDE = {"nodes": 4, "cpus": 128, "memory_bytes": 256 * GIB}
ONE = {"nodes": 1, "cpus": 32, "memory_bytes": 64 * GIB}
BY_CPU = {"request": Request(memory_per="cpu")}


@pytest.mark.parametrize(
    ("suggestion", "job", "text"),
    [
        (Suggestion(cpus=10, tasks=1), ONE, "--ntasks=1 --cpus-per-task=10 --mem=64G"),
        (Suggestion(cpus=10), ONE, None),
        (Suggestion(cpus=1), ONE, "--cpus-per-task=1 --mem=64G"),
        (Suggestion(cpus=1), ONE | BY_CPU, None),
        (Suggestion(cpus=8, tasks=1), ONE | BY_CPU, "--ntasks=1 --cpus-per-task=8 --mem-per-cpu=8G"),
        (Suggestion(memory_bytes=8 * GIB, tasks=32), ONE | BY_CPU, "--nodes=1 --mem-per-cpu=256M"),
        (Suggestion(memory_bytes=8 * GIB), ONE | {"request": Request(cpus=16, memory_per="cpu")}, None),
        (Suggestion(memory_bytes=8 * GIB), ONE | {"gpus": 2, "request": Request(memory_per="gpu")}, "--mem-per-gpu=4G"),
        (Suggestion(cpus=32, tasks=16), WIDE, "--nodes=4 --ntasks=16 --ntasks-per-node=4 --cpus-per-task=2 --mem=64G"),
        (Suggestion(memory_bytes=512 * GIB, tasks=16), WIDE, "--nodes=4 --mem=128G"),
        (Suggestion(cpus=4, memory_bytes=GIB, nodes=1), WIDE, None),
    ],
)
def test_flags_keep_the_jobs_own_form(suggestion, job, text):
    assert flags(suggestion, **job) == text


@pytest.mark.parametrize(("limit_s", "text"), [(0, "00:01:00"), (3601, "01:01:00"), (129_600, "1-12:00:00")])
def test_times_round_up_to_a_minute(limit_s, text):
    assert flags(Suggestion(time_limit_s=limit_s)) == f"--time={text}"


@pytest.mark.parametrize("gpu_type", ["Tesla V100", "a;b", "$(x)"])
def test_a_type_that_is_not_a_plain_word_is_left_out(gpu_type):
    assert flags(Suggestion(gpus=1), gpus=2, gpu_type=gpu_type) == "--gres=gpu:1"


@pytest.fixture(scope="module")
def lab():
    with slurm_lab() as lab:
        yield lab


def granted(lab, words, directives=""):
    """What Slurm gives a script with these directives and flags."""
    script = f"#!/bin/sh\n#SBATCH {directives}\ntrue\n"
    job_id = lab.run(["sbatch", "--parsable", "--wait", *words], user="alice", input=script).stdout.strip()
    text = lab.run(["scontrol", "show", "job", job_id]).stdout
    fields = dict(re.findall(r"(\w+)=(\S+)", text))
    tres = dict(part.split("=") for part in (fields.get("AllocTRES") or fields["TRES"]).split(","))
    return tres | {"time": fields["TimeLimit"]}


@pytest.mark.parametrize(
    ("directives", "job", "suggestion", "expected"),
    [
        ("-c2 --mem=1G", {"cpus": 2, "memory_bytes": GIB}, Suggestion(cpus=1), {"cpu": "1", "mem": "1G"}),
        ("-n2 --mem=1G", {"cpus": 2, "memory_bytes": GIB}, Suggestion(cpus=1), {"cpu": "2", "mem": "1G"}),
        (
            "-c2 --mem-per-cpu=512M",
            {"cpus": 2, "memory_bytes": GIB, **BY_CPU},
            Suggestion(cpus=1, tasks=1),
            {"cpu": "1", "mem": "1G"},
        ),
        (
            "-N2 --ntasks-per-node=1 -c2 --mem=1G",
            {"nodes": 2, "cpus": 4, "tasks": 2, "memory_bytes": 2 * GIB},
            Suggestion(cpus=2, tasks=2),
            {"cpu": "2", "node": "2", "mem": "2G"},
        ),
        (
            "-N2 -n4 --mem=1G",
            {"nodes": 2, "cpus": 4, "tasks": 4, "memory_bytes": 2 * GIB},
            Suggestion(memory_bytes=GIB, tasks=4),
            {"cpu": "4", "node": "2", "mem": "1G"},
        ),
        (
            "-N2 --gres=gpu:2 -t 60 --mem=1G",
            {"nodes": 2, "gpus": 4, "gpu_type": "fake"},
            Suggestion(memory_bytes=1000 * MIB, time_limit_s=86_400, gpus=2),
            {"mem": "1000M", "gres/gpu": "2", "time": "1-00:00:00"},
        ),
        ("--gres=gpu:1", {"gpus": 1}, Suggestion(gpus=0), {"gres/gpu": None}),
    ],
)
def test_real_slurm_grants_what_was_suggested_over_the_scripts_own_request(lab, directives, job, suggestion, expected):
    got = granted(lab, shlex.split(flags(suggestion, **job)), directives)
    assert {name: got.get(name) for name in expected} == expected


def test_a_script_with_memory_by_the_cpu_is_refused_rather_than_starved(lab):
    words = shlex.split(flags(Suggestion(cpus=1), cpus=2, memory_bytes=GIB))
    done = lab.run(["sbatch", *words], user="alice", input="#!/bin/sh\n#SBATCH --mem-per-cpu=512M\n", check=False)
    assert "mutually exclusive" in done.stderr
