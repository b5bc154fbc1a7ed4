"""Fuzzes the parsers, guided by coverage: `python -m tests.fuzz [TARGET...]`. docs/developing.md describes it."""

import os
import resource
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from random import Random

try:
    import atheris
except ImportError:
    sys.exit("This needs atheris: .venv/bin/pip install atheris")

MEMORY_BYTES = 3 * 2**30
HANG_CPU_S = 5


def main():
    parser = ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="default: all")
    parser.add_argument("--seconds", type=float, default=30, help="of CPU time for each target (default: 30)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--finds", type=Path, default=Path("build/fuzz"), help="default: build/fuzz")
    arguments = parser.parse_args()
    os.environ["SLURM_CONF"] = os.devnull
    arguments.finds.mkdir(parents=True, exist_ok=True)
    with (
        atheris.instrument_imports(include=["joulebook"]),
        tempfile.TemporaryDirectory() as folder,
        open(arguments.finds / "instrumented.log", "w") as log,
        redirect_stderr(log),
    ):
        from tests.fuzz.targets import TARGETS
        from tests.fuzz.trials import attempt

        if unknown := set(arguments.targets) - set(TARGETS):
            return f"{', '.join(unknown)} is not among {', '.join(TARGETS)}"
        names = arguments.targets or list(TARGETS)
        # Commands import what they need as they run, and that is instrumented here, once for all targets.
        for name in names:
            for seed in TARGETS[name].seeds:
                attempt(TARGETS[name], seed, Path(folder), 600)
        print(f"{'target':12} {'runs':>8} {'accepted':>8} {'faults':>6}  kinds", flush=True)
        statuses = []
        for name in names:
            # libFuzzer runs once in a process, and never returns.
            if not (child := os.fork()):
                fuzz(name, TARGETS[name], Path(folder), arguments)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            if statuses[-1] not in (0, 1):
                print(f"{name:12} ended with status {statuses[-1]}: see {arguments.finds / name}.log", flush=True)
    return any(statuses)


def fuzz(name, target, folder, arguments):
    from tests.fuzz.trials import attempt, kind_of, mutated

    corpus, counts, kinds = folder / f"corpus-{name}", Counter(), Counter()
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
    os.dup2(os.open(arguments.finds / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))

    def run(data):
        counts["runs"] += 1
        try:
            counts["accepted"] += attempt(target, data, folder, HANG_CPU_S)
        except BaseException as fault:
            kinds[kind := kind_of(fault)] += 1
            if kinds[kind] == 1:
                (arguments.finds / f"{name}-{kind}.input").write_bytes(data)
                (arguments.finds / f"{name}-{kind}.txt").write_text(traceback.format_exc(), errors="replace")
        if time.process_time() > arguments.seconds:
            print(f"{name:12} {counts['runs']:8} {counts['accepted']:8} {kinds.total():6} ", *kinds, flush=True)
            os._exit(bool(kinds))

    def mutate(data, most_bytes, seed):
        random = Random(seed)
        if random.random() < 0.05:
            return atheris.Mutate(data, most_bytes)
        # Inputs that are refused early find new coverage too, and would crowd out those that go all the way.
        return mutated(target, random.choice(target.seeds) if random.random() < 0.5 else data, random)[:most_bytes]

    flags = [f"-seed={arguments.seed}", "-max_len=65536", "-len_control=0", "-cross_over=0", "-mutate_depth=1"]
    atheris.Setup([name, str(corpus), *flags, f"-artifact_prefix={arguments.finds}/"], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
