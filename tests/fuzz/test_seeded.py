"""A short run of the fuzzer's targets that is the same each time, and needs no atheris."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS, Target
from tests.fuzz.trials import Hang, attempt, mutated

RUNS = 12
HANG_CPU_S = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_good_inputs_are_accepted_and_changed_ones_cause_no_fault(name, folder):
    target, random = TARGETS[name], Random(name)
    assert all(attempt(target, seed, folder, HANG_CPU_S) for seed in target.seeds)
    for _ in range(RUNS):
        attempt(target, mutated(target, random.choice(target.seeds), random), folder, HANG_CPU_S)


def test_a_hang_is_a_fault(folder):
    def spin(trial):
        while True:
            pass

    with pytest.raises(Hang):
        attempt(Target(spin, [], None), b"", folder, 0.05)


def test_a_figure_that_is_not_finite_is_a_fault(folder, monkeypatch):
    monkeypatch.setattr("tests.fuzz.targets.main", lambda words: print("cost,inf,"))
    with pytest.raises(AssertionError, match="not finite"):
        attempt(TARGETS["script"], b"", folder, HANG_CPU_S)
