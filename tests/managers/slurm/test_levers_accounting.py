import pytest

from joulebook.core.feedback import Move, Position
from joulebook.managers.slurm.levers import GrpJobs


@pytest.fixture
def sacctmgr(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "sacctmgr").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "sacctmgr").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_a_list_of_only_the_callers_own_associations_is_not_taken_for_all(sacctmgr):
    sacctmgr("echo 'root|||'; echo 'root|joulebook||'")
    assert not GrpJobs("lab").read(["lab/physics"])["lab/physics"].readable
    sacctmgr("echo 'root|||'; echo 'root|joulebook||'; echo 'root|root||'")
    assert "lab/physics" not in GrpJobs("lab").read(["lab/physics"])


def test_a_lost_answer_is_told_from_a_refusal(sacctmgr):
    sacctmgr("echo 'error: Problem talking to the database' >&2; exit 1")
    with pytest.raises(TimeoutError, match="talking to the database"):
        GrpJobs("lab").write([Move("lab/physics", Position(None, address="physics||"), "0", "")])
