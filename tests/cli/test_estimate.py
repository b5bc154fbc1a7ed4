import json

import pytest
from pytest import approx

from tests.support.budgets import SETTINGS, books_with, budget, busy, grant

SCRIPT = "#!/bin/bash\n#SBATCH -J fold --cpus-per-task=2\n#SBATCH --time=10:00:00\nsrun fold\n"


@pytest.fixture
def estimate(joulebook, tmp_path):
    (tmp_path / "site.toml").write_text(SETTINGS)
    (tmp_path / "job.sh").write_text(SCRIPT)

    def run(*words):
        done = joulebook("estimate", "--config", "site.toml", "--format", "json", *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def kwh(found):
    return [case["facility_energy_j"] / 3.6e6 for case in found["cases"]]


def test_a_script_is_estimated_without_a_database(estimate):
    found = estimate("job.sh")
    assert kwh(found) == approx([20 * 2 * (0.1 + 0.4 * 0.7), 20])
    assert (found["cases"][1]["co2e_g"], found["cases"][1]["cost"], found["fits"]) == (approx(2000), approx(5), None)


@pytest.mark.parametrize(
    ("flags", "nodes", "full_kwh"),
    [
        ("-t 60 --array=1-3 job.sh", 1, 6),
        ("-n 6 -t 60", 2, 6),
        ("-N 2 --exclusive -t 60", 2, 8),
        ("-N 2 --gres=gpu:2 -t 60", 2, 2 + 4 * 0.6),
    ],
)
def test_flags_size_the_job(estimate, flags, nodes, full_kwh):
    found = estimate("--", *flags.split())
    assert (found["nodes"], kwh(found)[1]) == (nodes, approx(full_kwh))


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "fits"), [(30, "yes"), (22, "at-typical-use"), (18, "no")])
def test_it_says_whether_the_job_fits_and_what_its_past_runs_suggest(estimate, tmp_path, limit, fits):
    with books_with(tmp_path, [busy(1, "2026-03-02", 4, "optics", name="fold")]) as books:
        grant(books, budget("physics", until="2199-01-01", kwh=limit), budget("chemistry", until="2199-01-01", kwh=0))
    found = estimate("job.sh", "--db", "site.db", "--user", "alice")
    assert (found["fits"], [one["budget"]["account"] for one in found["budgets"]]) == (fits, ["physics"])
    assert (found["past_runs"], kwh(found)[2]) == (1, approx(8))


def test_an_unknown_account_is_not_said_to_fit(estimate, tmp_path):
    with books_with(tmp_path, []) as books:
        grant(books, budget(until="2199-01-01", kwh=0))
    assert estimate("job.sh", "--db", "site.db")["fits"] == "unknown"


@pytest.mark.parametrize(("words", "cause"), [((), "name a job script"), (("--", "-t", "soon"), "--time cannot be")])
def test_wrong_usage_is_explained(joulebook, words, cause):
    done = joulebook("estimate", *words)
    assert (done.returncode, cause in done.stderr) == (2, True)
