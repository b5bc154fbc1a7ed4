import json

import pytest

from tests.support.estimates import NODE

JOBS = """JobID|User|Account|JobName|State|Start|End|Elapsed|AllocCPUS|TotalCPU|NodeList
1|alice|physics|solve|COMPLETED|2001-03-02T10:00:00|2001-03-02T11:00:00|01:00:00|32|1-08:00:00|n01
2|bob|physics|nap\x1b[2J|COMPLETED|2001-03-02T10:00:00|2001-03-02T11:00:00|01:00:00|32|08:00:00|n02
"""
TREE = "Account|User|ParentName|Share\nroot|||1\nphysics||root|1\nphysics|alice||1\nphysics|bob||1\n"


@pytest.fixture
def fairshare(joulebook, tmp_path):
    config, flags = tmp_path / "config.toml", ["--db", tmp_path / "books.db", "--config", tmp_path / "config.toml"]
    (tmp_path / "jobs.txt").write_text(JOBS)
    (tmp_path / "assoc.txt").write_text(TREE)
    config.write_text(NODE)
    assert joulebook("import", tmp_path / "jobs.txt", *flags).returncode == 0

    def run(table, *words):
        config.write_text(f"{NODE}[fairshare]\nhalf_life_days = 0\n{table}")
        return joulebook("fairshare", *flags, *words)

    return run


@pytest.mark.slow
def test_straight_after_an_import_the_efficient_user_comes_first(fairshare):
    def shares(table):
        return json.loads(fairshare(table, "--format", "json").stdout)["shares"]

    alice, bob = shares("")
    assert (alice["user"], alice["account"], alice["usage_j"], alice["factor"]) == ("alice", "physics", 1_512_000, 1)
    assert (bob["usage_j"], bob["factor"], bob["factor_without_malus"]) == (648_000 + 1_188_000, 0.5, 1)
    assert [(job["id"], job["malus_j"]) for job in bob["jobs"]] == [("2", 1_188_000)]
    # Energy alone favours the one who sleeps.
    bob, alice = shares('waste_malus = 0\nalgorithm = "classic"\ntree = "assoc.txt"')
    assert (bob["factor"], alice["factor"]) == pytest.approx((2 ** -(0.65 / 0.5), 2 ** -(0.85 / 0.5)))


@pytest.mark.slow
def test_the_table_explains_a_factor(fairshare):
    text = fairshare("", "--user", "bob").stdout
    assert "bob physics 0.5000 1.0000 510 Wh 180 Wh 330 Wh" in " ".join(text.split())
    assert "25% of 32 CPUs" in text
    assert "alice" not in text
    assert "\x1b" not in text
    missing = fairshare('tree = "gone.txt"')
    assert (missing.returncode, "gone.txt" in missing.stderr, "Traceback" in missing.stderr) == (1, True, False)
