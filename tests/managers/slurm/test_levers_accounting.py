import pytest

from joulebook.core.feedback import Claim, Move, Position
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


SIGNED = "grp_jobs=0, grp_jobs_accrue=NULL"


@pytest.mark.parametrize(
    ("log", "traced"),
    [
        ([SIGNED], {"lab/physics": Claim(None, "0")}),
        (["grp_jobs=7", SIGNED, "shares=5"], {"lab/physics": Claim("7", "0")}),
        ([SIGNED, "grp_jobs=NULL", "grp_jobs=0"], {"lab/physics": None}),
        (["grp_jobs=0"], {}),
        (["grp_jobs=0, grp_jobs_accrue=0"], {}),
        ([], {}),
    ],
)
def test_a_limit_is_known_as_joulebooks_only_by_its_signature_in_the_log(sacctmgr, log, traced):
    lines = [f"{number}|lab|(id_assoc=3 || id_assoc=4)|{change}" for number, change in enumerate(log, 9)]
    lines += [f"90|other|(id_assoc=4)|{SIGNED}", f"91|lab|(id_assoc=44)|{SIGNED}"]
    listed = "\n".join(lines)
    sacctmgr(f"case $* in *transactions*) echo '{listed}';; *) echo 'physics|||lab|4';; esac")
    assert GrpJobs("lab").trace({"lab/physics": Position("0", address="physics||")}) == traced
